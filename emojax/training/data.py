"""A config's corpus: read, combined, split and validated, before any feature extraction."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from emojax.batching.dialogues import group_model_dialogues
from emojax.config.schema import Config, DataSettings, ModelSettings, parse_column_mapping
from emojax.corpora import (
    SPLITS,
    Corpus,
    Folds,
    Split,
    audit_leakage,
    choose_classes,
    cross_corpus,
    make_folds,
    read_corpus,
    relabel,
    summarise_corpus,
    with_extra_training,
)
from emojax.corpora.utterance import select_active_turns
from emojax.errors import UserError
from emojax.features.audio import compute_clip_checksum, estimate_total_seconds
from emojax.hashing import compute_json_digest
from emojax.scoring.metrics import UNSCORED, get_class_ids


@dataclass(frozen=True)
class LabelledData:
    """One fold of a corpus. Turns that the fold does not use have `split=None`."""

    corpus: Corpus
    classes: tuple[str, ...]
    background: str
    protocol: str

    @cached_property
    def labels(self) -> Int[np.ndarray, " turns"]:
        """Class ids, or `UNSCORED`."""
        return get_class_ids([turn.label for turn in self.corpus.turns], self.classes)

    @cached_property
    def has_label(self) -> Bool[np.ndarray, " turns"]:
        """True for unscored labels too."""
        return np.array([turn.label is not None for turn in self.corpus.turns])

    @cached_property
    def audio_seconds(self) -> float:
        return estimate_total_seconds(select_active_turns(self.corpus.turns))

    def get_turn_indices(self, split: Split) -> list[int]:
        return [index for index, turn in enumerate(self.corpus.turns) if turn.split == split]

    def get_labels(self, split: Split) -> Int[np.ndarray, " turns"]:
        return self.labels[self.get_turn_indices(split)]

    def get_dialogues(self, split: Split, model: ModelSettings) -> list[list[int]]:
        """Turn indices, grouped as `model` reads them. A model without context trains on scored turns only."""
        indices = self.get_turn_indices(split)
        if split == "train" and "context" not in model.modalities:
            indices = [index for index in indices if self.labels[index] != UNSCORED]
        dialogues = group_model_dialogues([self.corpus.turns[index] for index in indices], model)
        return [[indices[position] for position in dialogue] for dialogue in dialogues]

    def count_training_classes(self) -> tuple[int, ...]:
        labels = self.get_labels("train")
        return tuple(np.bincount(labels[labels != UNSCORED], minlength=len(self.classes)).tolist())

    def exclude_turns(self, indices: Collection[int], reason: str) -> "LabelledData":
        """`reason` completes "turns ...". Raises `UserError` if too few turns remain to train and score."""
        if not indices:
            return self
        turns = tuple(
            replace(turn, split=None) if index in indices else turn for index, turn in enumerate(self.corpus.turns)
        )
        notes = (*self.corpus.notes, f"Left out {len(indices):,} turns {reason}.")
        corpus = replace(self.corpus, turns=turns, notes=notes)
        if empty_splits := [split for split in SPLITS if not any(turn.split == split for turn in turns)]:
            raise UserError(f"The {empty_splits[0]} split has only turns {reason}.")
        choose_classes(corpus, self.classes)
        return replace(self, corpus=corpus)

    def summarise(self) -> list[str]:
        return summarise_corpus(self.corpus, self.classes, self.audio_seconds)

    def describe_leakage(self) -> list[str]:
        overlaps = audit_leakage(self.corpus.turns, private_speakers=self.corpus.private_speakers)
        return [overlap.describe() for overlap in overlaps]

    def compute_checksum(self, include_votes: bool) -> str:
        """Stored in `run.json`, so the fields and their order must not change."""
        return compute_json_digest(
            (
                *(turn.votes if include_votes else ()),
                *(turn.id, turn.dialogue, turn.speaker, turn.split, turn.label, turn.text),
                turn.audio and compute_clip_checksum(turn),
            )
            for turn in self.corpus.turns
        )


def uses_sample(settings: DataSettings) -> bool:
    return not (settings.corpus or settings.path)


def uses_speech_sample(config: Config) -> bool:
    return uses_sample(config.data) and config.model.modalities != {"text", "context"}


def read_folds(config: Config) -> Folds:
    """All folds of the config's corpus, or of the bundled sample if it names none."""
    settings, columns = config.data, parse_column_mapping(config.data.columns)
    sample_name = "speech_sample" if uses_speech_sample(config) else ""
    corpus = read_corpus(settings.corpus or sample_name, settings.path, columns=columns)
    if settings.test_corpus or settings.test_path:
        corpus = cross_corpus(corpus, read_corpus(settings.test_corpus, settings.test_path, columns=columns))
    folds = make_folds(corpus, settings.protocol, settings.folds)
    if settings.folds not in (DataSettings().folds, len(folds)) and "script" not in settings.protocol:
        raise UserError(f"data.folds has no effect on this protocol ({folds.description}). Set data.protocol=kfold.")
    return folds


def prepare_data(config: Config) -> LabelledData:
    """Fold `data.fold`, with its classes. Raises `UserError` if the model cannot train on it."""
    folds, settings = read_folds(config), config.data
    corpus = folds.split(settings.fold)
    for name in settings.extra_corpus_names:
        corpus = _add_extra_corpus(corpus, name, settings)
    if "audio" in config.model.modalities and not any(turn.audio for turn in corpus.turns):
        raise UserError(
            f"No row of {corpus.name} has audio, which this model reads. Check the `audio` column, or for text alone "
            "use --config=dialogue."
        )
    if "audio" not in config.model.modalities and not any(turn.text or turn.audio for turn in corpus.turns):
        raise UserError(f"No row of {corpus.name} has text. Name its column, as in --config.data.columns=text=Message.")
    corpus = relabel(corpus, settings.class_map)
    # Sorted, so that results do not depend on the order of `data.classes`.
    classes = tuple(sorted(choose_classes(corpus, settings.classes), key=str.casefold))
    (background_id,) = get_class_ids([settings.background], classes)
    if settings.background and background_id == UNSCORED:
        raise UserError(f"data.background is {settings.background!r}, which is not one of {', '.join(classes)}.")
    protocol = folds.description
    if config.features.needs_enrolment(config.model):
        protocol += "; each speaker normalised by their neutral speech, which reads test labels"
    group_model_dialogues(corpus.turns, config.model)  # Raises now if a dialogue is too long.
    return LabelledData(corpus, classes, classes[background_id] if settings.background else "", protocol)


def _add_extra_corpus(corpus: Corpus, name: str, settings: DataSettings) -> Corpus:
    try:
        return with_extra_training(corpus, _read_extra_corpus(name, settings))
    except UserError as error:  # A preset may have set `extra_corpus` without the user's knowledge.
        other_names = ",".join(other for other in settings.extra_corpus_names if other != name)
        raise UserError(f"{error}\nTo train without {name}: --config.data.extra_corpus={other_names}") from error


def _read_extra_corpus(name: str, settings: DataSettings) -> Corpus:
    if settings.corpus and settings.path:
        with suppress(UserError):  # A publisher's directory or archive may hold both corpora, as EmotionLines' does.
            return read_corpus(name, settings.path)
    return read_corpus(name)
