"""Combining two corpora, and mapping labels between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from emojax.corpora.classes import get_labels
from emojax.corpora.duplicates import find_identical_files
from emojax.corpora.loading import CORPORA
from emojax.corpora.names import casefold_name, merge_label_spellings, normalise_name
from emojax.corpora.splits import assign_splits, clear_splits, infer_splits, replace_splits, select_validation_turns
from emojax.corpora.utterance import CROSS_CORPUS, SPLITS, Corpus, Split, Utterance
from emojax.errors import UserError
from emojax.formatting import escape_name, format_count, format_list, quote_text

_FRIENDS_CORPORA = {"friends", "meld", "meld_clips", "emorynlp"}


def relabel(corpus: Corpus, class_map: Sequence[str]) -> Corpus:
    """Rename or merge labels by `class_map` entries such as `calm=neutral`. `other=` makes those turns context only.

    Entries apply simultaneously. Call after combining corpora: an entry with an unknown label raises `UserError`.
    """
    if not class_map:
        return corpus
    changes = parse_class_map(class_map, get_labels(corpus))

    def relabel_turn(turn: Utterance) -> Utterance:
        if turn.label not in changes and not any(label in changes for label, _ in turn.votes):
            return turn
        votes: Counter[str] = Counter()
        for label, count in turn.votes:
            votes[changes.get(label) or label] += count
        return replace(turn, label=changes.get(turn.label, turn.label), votes=tuple(votes.items()))

    pairs = [f"{old} as {new or 'no label'}" for old, new in changes.items()]
    note = f"By data.class_map, read {format_list(pairs)}."
    return replace(corpus, turns=tuple(map(relabel_turn, corpus.turns)), notes=(*corpus.notes, note))


def parse_class_map(
    class_map: Sequence[str], labels: Sequence[str], setting: str = "data.class_map"
) -> dict[str | None, str | None]:
    """Return the new name, or None, for each of `labels` that `class_map` names. `setting` is for error messages."""
    labels_by_key = {casefold_name(label): label for label in labels}
    targets: dict[str, str] = {}
    for entry in class_map:
        old, separator, new = entry.partition("=")
        if not separator or "=" in new:
            raise UserError(f"{setting} has {quote_text(entry)}. Write each entry as old=new, such as calm=neutral.")
        if (label := labels_by_key.get(casefold_name(old))) is None:
            raise UserError(
                f"{setting} names {quote_text(old)}, but no turn has that label. "
                f"The labels are {format_list(labels, 50)}."
            )
        if casefold_name(targets.setdefault(label, normalise_name(new))) != casefold_name(new):
            raise UserError(f"{setting} gives {quote_text(label)} two new names. Keep one.")
    # A new name takes the spelling of a label that stays, or else that of its first entry.
    spellings = {name: label for name, label in labels_by_key.items() if label not in targets}
    return {old: spellings.setdefault(casefold_name(new), new) or None for old, new in targets.items()}


def cross_corpus(source: Corpus, target: Corpus) -> Corpus:
    """Train and validate on all of `source`, and test on the test split of `target`, or on all of it if it has none.

    Ids and names in `source` get a prefix. Raises `UserError` if the corpora contain the same data.
    """
    _check_pair(source, target)
    source_splits = infer_splits(source.turns)
    turns = clear_splits(source.turns)
    if "validation" in source_splits:
        holdout = {index for index, split in enumerate(source_splits) if split == "validation"}
    elif not (holdout := set(select_validation_turns(turns))):
        raise UserError(f"{source.name} is too small to give a validation split. Add data, or a split column.")
    splits: list[Split] = ["validation" if index in holdout else "train" for index in range(len(turns))]
    test_turns = _select_split(target, "test") or clear_splits(target.turns)
    test_turns = replace_splits(test_turns, ["test"] * len(test_turns))
    validation_source = (
        "its own validation split"
        if "validation" in source_splits
        else f"{format_count(len(holdout), 'turn')} held out"
    )
    test_source = "all" if len(test_turns) == len(target.turns) else "the test split"
    note = (
        f"Training on all of {escape_name(source.name)}, "
        f"with {validation_source} for validation; testing on {test_source} of "
    )
    return merge_label_spellings(
        Corpus(
            f"{source.name} to {target.name}",
            (*_prefix_names(replace_splits(turns, splits), source.name, test_turns), *test_turns),
            (*_prefix_notes(source), *_prefix_notes(target), f"{note}{escape_name(target.name)}."),
            private_speakers=source.private_speakers or target.private_speakers,
            protocol=CROSS_CORPUS,
            parts=(source.name, target.name, *source.parts, *target.parts),
            part_starts=(*source.part_starts, len(turns)),
        )
    )


def with_extra_training(corpus: Corpus, extra: Corpus) -> Corpus:
    """Append the training turns of `extra` (all, if it has no splits) to `corpus`, whose splits are preserved."""
    _check_pair(extra, corpus)
    if not {turn.split for turn in corpus.turns}.issuperset(SPLITS):
        corpus = assign_splits(corpus)
    added = _select_split(extra, "train")
    if not added:
        raise UserError(f"No row of {extra.name} is in train, so it has nothing to add to training.")
    _check_scored_clips_excluded(corpus, added, extra.name)
    note = f"Training also uses {format_count(len(added), 'turn')} of {escape_name(extra.name)}."
    combined = replace(
        corpus,
        name=f"{corpus.name} + {extra.name}",
        turns=(*corpus.turns, *_prefix_names(added, extra.name, corpus.turns)),
        notes=(*corpus.notes, *_prefix_notes(extra), note),
        private_speakers=corpus.private_speakers or extra.private_speakers,
        parts=(*(corpus.parts or [corpus.name]), extra.name, *extra.parts),
        extra_turns=corpus.extra_turns + len(added),
        part_starts=(*corpus.part_starts, len(corpus.turns)),
    )
    return merge_label_spellings(combined, preferred=get_labels(corpus))


def _check_pair(source: Corpus, target: Corpus) -> None:
    get_labels(source)
    get_labels(target)
    first, second = ({corpus.name, *corpus.parts} for corpus in (source, target))
    if first & second & CORPORA.keys() or _get_content_keys(source) == _get_content_keys(target):
        raise UserError(
            f"{source.name} and {target.name} hold the same data, so test turns would be trained on. "
            "Name another corpus, or use data.protocol to test within one."
        )
    if first & _FRIENDS_CORPORA and second & _FRIENDS_CORPORA:
        raise UserError(
            f"{min(first & _FRIENDS_CORPORA)} and {min(second & _FRIENDS_CORPORA)} share their text, "
            "the scripts of Friends, "
            "so training on one and testing on the other is no test. Choose a corpus with other dialogues."
        )


def _check_scored_clips_excluded(corpus: Corpus, added: Sequence[Utterance], extra_name: str) -> None:
    """A user's manifest may list the extra corpus's clips, or copies of them, under another name."""
    added_files = dict.fromkeys(turn.audio for turn in added if turn.audio)
    scored_files = dict.fromkeys(turn.audio for turn in corpus.turns if turn.audio and turn.split in SPLITS[1:])
    if not (added_files and scored_files):
        return
    shared_files = added_files.keys() & scored_files.keys()
    for group in find_identical_files(added_files | scored_files):
        if any(file in added_files for file in group):
            shared_files.update(file for file in group if file in scored_files)
    if shared_files:
        raise UserError(
            f"{extra_name} holds {format_count(len(shared_files), 'validation or test clip')} of {corpus.name}, "
            f"such as {min(shared_files).name}, which would be trained on."
        )


def _get_content_keys(corpus: Corpus) -> list[object]:
    return [(turn.text, turn.audio, turn.start, turn.channel) for turn in corpus.turns]


def _select_split(corpus: Corpus, split: Split) -> tuple[Utterance, ...]:
    return tuple(turn for turn in replace_splits(corpus.turns, infer_splits(corpus.turns)) if turn.split == split)


def _prefix_notes(corpus: Corpus) -> list[str]:
    return [f"{escape_name(corpus.name)}: {note}" for note in corpus.notes]


def _prefix_names(turns: Sequence[Utterance], name: str, others: Sequence[Utterance]) -> list[Utterance]:
    """Prefix ids and group names with `name:`, extended until no name in `others` starts with the prefix."""
    existing_names = {
        value for turn in others for value in (turn.id, turn.dialogue, turn.speaker, turn.session, turn.script)
    }
    prefix = f"{name}:"
    while any(value and value.startswith(prefix) for value in existing_names):
        prefix += ":"

    def add_prefix(value: str | None) -> str | None:
        return None if value is None else prefix + value

    return [
        replace(
            turn,
            id=prefix + turn.id,
            dialogue=add_prefix(turn.dialogue),
            speaker=add_prefix(turn.speaker),
            session=add_prefix(turn.session),
            script=add_prefix(turn.script),
        )
        for turn in turns
    ]
