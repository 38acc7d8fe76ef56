"""Finds the clips that hold several turns, such as whole calls, for which one label would mislead."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from emojax.corpora.utterance import Utterance
from emojax.features.audio import estimate_total_seconds
from emojax.features.extraction import FeatureDataset, RecordSequence
from emojax.models.inputs import FRAMES
from emojax.storage.shards import Record

SEVERAL_TURNS = "several turns"
MIN_RECORDING_SECONDS, LONG_TURN_SECONDS, MAX_SPEECH_SECONDS = 5, 15, 30

_EXCERPT_SECONDS, _HOP_SECONDS = 2.0, 1.0
_MIN_EXCERPT_PROBABILITY, _MAX_OVERALL_PROBABILITY = 0.6, 0.1

_Probabilities = Float[np.ndarray, "turns classes"]


def find_whole_recordings(
    dataset: FeatureDataset,
    indices: Sequence[int],
    probabilities: _Probabilities,
    max_seconds: float,
    classify: Callable[[FeatureDataset], _Probabilities],
    count_speakers: Callable[[Utterance], int],
) -> list[int]:
    """Those of `indices` whose clip is not one turn. `max_seconds` is the duration of a stream's `max_rows`.

    The criteria are a second speaker, and an excerpt with a confident class that `probabilities` hides. A clip with
    over `MIN_RECORDING_SECONDS` of speech needs both, over `LONG_TURN_SECONDS` one, over `MAX_SPEECH_SECONDS` none.
    A model that reads only text cannot classify excerpts, so there the second speaker suffices.
    `count_speakers` returns 0 if it cannot tell, and a hidden emotion then suffices.
    """
    frame_streams = [stream for stream in dataset.streams if stream.level == FRAMES]
    if frame_streams:
        rows_per_second = frame_streams[0].max_rows / max_seconds
        row_counts = dataset.count_rows(frame_streams[0])
        seconds = {index: row_counts[index] / rows_per_second for index in indices}
    else:
        seconds = {index: estimate_total_seconds([dataset.turns[index]]) for index in indices}
    uncertain = [index for index in indices if MIN_RECORDING_SECONDS < seconds[index] <= MAX_SPEECH_SECONDS]
    hides_emotion = set[int]()
    if frame_streams and uncertain:
        excerpt_rows = min(round(_EXCERPT_SECONDS * rows_per_second), frame_streams[0].max_rows)
        excerpts = [
            (index, start)
            for index in uncertain
            for start in range(0, row_counts[index] - excerpt_rows + 1, math.ceil(_HOP_SECONDS * rows_per_second))
        ]
        turn_indices = np.array([index for index, _ in excerpts])
        is_clear = classify(_select_excerpts(dataset, excerpts, excerpt_rows)) >= _MIN_EXCERPT_PROBABILITY
        is_hidden = probabilities[turn_indices] < _MAX_OVERALL_PROBABILITY
        hides_emotion = set(turn_indices[(is_clear & is_hidden).any(1)].tolist())

    def holds_several_turns(index: int) -> bool:
        if not MIN_RECORDING_SECONDS < seconds[index] <= MAX_SPEECH_SECONDS:
            return seconds[index] > MAX_SPEECH_SECONDS
        is_long = seconds[index] > LONG_TURN_SECONDS
        if index in hides_emotion:
            return is_long or count_speakers(dataset.turns[index]) != 1
        return (is_long or not frame_streams) and count_speakers(dataset.turns[index]) > 1

    return list(filter(holds_several_turns, indices))


def may_hold_several_turns(turn: Utterance) -> bool:
    """A `start` or a `label` states that the clip is one turn."""
    return turn.audio is not None and turn.start is None and turn.label is None


@dataclass(frozen=True)
class _ExcerptRecords:
    source: RecordSequence
    excerpts: Sequence[tuple[int, int]]
    row_count: int | None
    """None for a stream that is not divided, such as the transcript's."""

    def __len__(self) -> int:
        return len(self.excerpts)

    def __getitem__(self, index: int) -> Record:
        turn_index, start = self.excerpts[index]
        record = self.source[turn_index]
        return record if self.row_count is None else {"values": record["values"][start : start + self.row_count]}


def _select_excerpts(dataset: FeatureDataset, excerpts: Sequence[tuple[int, int]], row_count: int) -> FeatureDataset:
    """A dataset with one turn for each pair of a turn index and a start row. No encoder runs again."""
    indices = [index for index, _ in excerpts]
    records = {
        stream.name: _ExcerptRecords(
            dataset.records[stream.name], excerpts, row_count if stream.level == FRAMES else None
        )
        for stream in dataset.streams
    }
    lengths = {level: counts[indices] for level, counts in dataset.lengths.items()}
    lengths[FRAMES] = np.full(len(indices), row_count)
    turns = [dataset.turns[index] for index in indices]
    return FeatureDataset(dataset.streams, turns, records, lengths, dataset.extra_windows[:0])
