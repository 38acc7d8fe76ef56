"""The records that every reader returns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
CROSS_CORPUS = "cross-corpus"


@dataclass(frozen=True, slots=True)
class Utterance:
    """One turn of a dialogue. Without a `dialogue` it has no context; without a `label` it is context only."""

    text: str = ""
    audio: Path | None = None
    label: str | None = None
    id: str = ""
    dialogue: str | None = None
    speaker: str | None = None
    session: str | None = None
    split: Split | None = None
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    votes: tuple[tuple[str, int], ...] = ()
    """How many raters chose each label, where the corpus records it."""
    valence: float | None = None
    arousal: float | None = None
    """`valence` and `arousal` are on the corpus's scale, in ascending order."""
    script: str | None = None
    """The script, scenario or fixed sentence, which other speakers may perform too."""
    origin: str = field(default="", compare=False)
    """The source location, for messages: "calls.csv row 7". May be empty."""
    extra_cells: tuple[tuple[str, str], ...] = ()
    """The case-folded name and the cell of each of `read_turns`'s `extra_columns`."""


@dataclass(frozen=True)
class Corpus:
    """Turns in source order, which within a dialogue is spoken order."""

    name: str
    turns: tuple[Utterance, ...]
    notes: tuple[str, ...] = ()
    """Warnings for the user: repairs, subsets, and counts that differ from the published ones."""
    private_speakers: bool = False
    """Speaker names look like account ids, and are never printed."""
    protocol: str = "official"
    """The default evaluation protocol."""
    parts: tuple[str, ...] = ()
    """The names of the corpora it was combined from. Across corpora, the source and the target come first."""
    extra_turns: int = 0
    """How many of the last turns were added from other corpora, for training alone."""
    part_starts: tuple[int, ...] = ()
    """The index in `turns` at which each corpus after the first starts."""

    def get_part_slices(self) -> list[slice]:
        """Return the slice of `turns` for each corpus that this one was combined from."""
        return _slice_at(self.part_starts)

    def get_primary_and_extra_slices(self) -> list[slice]:
        """Return the slices of `turns` for this corpus and for each one added by `with_extra_training`."""
        end = len(self.turns) - self.extra_turns
        return _slice_at([end, *(start for start in self.part_starts if start > end)])


def _slice_at(starts: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *starts, None])]


def select_active_turns(turns: Sequence[Utterance]) -> Sequence[Utterance]:
    """Return the turns that have a split, so not those that a fold excludes. If none has one, return all."""
    return [turn for turn in turns if turn.split] or turns


def group_dialogues(turns: Sequence[Utterance]) -> list[list[int]]:
    """Return the turn indices of each dialogue in spoken order, with dialogues in order of first appearance.

    A turn with no `dialogue` is its own group. A name in two splits gives two groups: context never crosses splits.
    """
    dialogues: dict[Hashable, list[int]] = {}
    for index, turn in enumerate(turns):
        key = index if turn.dialogue is None else (turn.split, turn.dialogue)
        dialogues.setdefault(key, []).append(index)
    return list(dialogues.values())
