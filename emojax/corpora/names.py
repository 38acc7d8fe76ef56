"""Normalisation and comparison of column, label and speaker names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from emojax.corpora.utterance import Corpus, Utterance
from emojax.formatting import format_count, format_list

INVISIBLE_CHARACTERS = "\ufeff\u200b"

_ACCOUNT_PATTERN = re.compile(r"\d(?:[ ().-]{0,2}\d){6}|@\w")


def normalise_name(name: str) -> str:
    """Strip invisible characters, collapse whitespace and apply Unicode NFC."""
    return unicodedata.normalize("NFC", " ".join(name.strip(INVISIBLE_CHARACTERS).split()))


def casefold_name(name: str) -> str:
    """Return a comparison key, under which `Label ` equals `label`, `joy.` equals `Joy`, and `1.0` equals `1`."""
    return re.sub(r"(?<=\w)\.$|(?<=\d)\.0+$", "", unicodedata.normalize("NFKC", normalise_name(name)).casefold())


def merge_label_spellings(corpus: Corpus, preferred: Sequence[str] = ()) -> Corpus:
    """Respell labels with equal `casefold_name`: as in `preferred`, else by the most frequent, else the first."""
    canonical_spellings = {casefold_name(label): label for label in preferred}
    changes: dict[str | None, str] = {}
    for label, _ in Counter(turn.label for turn in corpus.turns if turn.label).most_common():
        if (spelling := canonical_spellings.setdefault(casefold_name(label), label)) != label:
            changes[label] = spelling
    if not changes:
        return corpus
    turns = tuple(replace(turn, label=changes[turn.label]) if turn.label in changes else turn for turn in corpus.turns)
    pairs = [f"{label} as {spelling}" for label, spelling in changes.items()]
    return replace(
        corpus, turns=turns, notes=(*corpus.notes, f"Merged the spellings of labels: read {format_list(pairs)}.")
    )


def has_private_speakers(turns: Iterable[Utterance]) -> bool:
    """Return whether any speaker name resembles an account number, phone number, email address or handle."""
    return any(_ACCOUNT_PATTERN.search(speaker) for speaker in {turn.speaker for turn in turns} if speaker)


def assign_pseudonyms(turns: Iterable[Utterance]) -> dict[str | None, str]:
    """Number the speakers in order of first appearance."""
    speakers = dict.fromkeys(turn.speaker for turn in turns if turn.speaker)
    return {speaker: f"speaker {ordinal}" for ordinal, speaker in enumerate(speakers, start=1)}


def describe_similar_speakers(turns: Sequence[Utterance]) -> list[str]:
    """Return a note on names such as `Ann` and `ann`. They are not merged, because ids may differ only in case."""
    spellings: dict[str, list[str]] = {}
    for speaker in dict.fromkeys(turn.speaker for turn in turns if turn.speaker):
        spellings.setdefault(casefold_name(speaker), []).append(speaker)
    if not (similar_pairs := [" and ".join(names[:2]) for names in spellings.values() if len(names) > 1]):
        return []
    examples = (
        format_count(len(similar_pairs), "pair") if has_private_speakers(turns) else format_list(similar_pairs, 5)
    )
    return [f"Similar names count as two speakers, who may be in two splits: {examples}. Spell each person one way."]
