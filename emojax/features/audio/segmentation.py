"""Splits one channel's speech into fragments at every pause, and groups the fragments into turns.

A pause of 0.1 s may end a turn or precede a plosive, so no threshold separates the two. `find_turns` finds the most
probable turns given each pause's length, the turns' durations and, if there is any, evidence about the speakers.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int
from scipy.ndimage import grey_closing, minimum_filter1d, percentile_filter

from emojax.features.audio.vad import (
    FRAME_SECONDS,
    HYSTERESIS_THRESHOLD,
    find_runs,
    find_speech_segments,
)

MAX_TURN_SECONDS = 15

_LONG_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.6, 1.0  # No turn holds a pause of the maximum.
_MIN_SPEECH_SECONDS = 0.16
_PADDING_SECONDS = 0.23  # Beside a long pause, where the detector may have missed a quiet sound.
_SHORT_PAUSE_PADDING_FRAMES = 1

# The detector's probability decays too slowly to show a short pause, so pauses are found by level.
_PAUSE_DEPTH_DECIBELS, _NOISY_PAUSE_DEPTH_DECIBELS, _NOISE_MARGIN_DECIBELS = 20, 8, 4
_PEAK_WINDOW_FRAMES, _NOISE_WINDOW_FRAMES = 25, 125
_MIN_PAUSE_FRAMES = 3
_MAX_FRAGMENT_SECONDS, _MIN_SPLIT_FRAGMENT_SECONDS = 2, 0.5

_TYPICAL_TURN_SECONDS, _DURATION_WEIGHT = 2.2, 3.0
_EVEN_ODDS_PAUSE_SECONDS, _PAUSE_WEIGHT = 0.09, 3.0
_FLOOR_PERCENTILE, _FLOOR_WINDOW_PAUSES = 15, 15
_EXCESS_WEIGHT, _MAX_EXCESS_DECIBELS = 0.8, 10

FrameValues = Float32[np.ndarray, " frames"]
Fragments = Int[np.ndarray, "fragments 2"]
"""Start and stop frames, in order."""
BoundaryScores = Float[np.ndarray, " fragments"]
"""The log-odds that a turn starts at each fragment."""


class SpeakerEvidence(NamedTuple):
    log_likelihoods: Float[np.ndarray, "fragments speakers"]
    log_transitions: Float[np.ndarray, "speakers speakers"]
    """From one turn's speaker to the next turn's."""


class FragmentTurns(NamedTuple):
    """Turn i is the fragments `range(boundaries[i], boundaries[i + 1])`."""

    boundaries: Int[np.ndarray, " turns+1"]
    speaker_ids: Int[np.ndarray, " turns"]


def find_fragments(probabilities: FrameValues, levels: FrameValues) -> Fragments:
    """The speech between pauses. Speech with no pause is split at its lowest levels, where the speaker may change."""
    depths = grey_closing(levels, _PEAK_WINDOW_FRAMES, mode="nearest") - levels  # Below the lower adjacent peak.
    is_noise = levels <= minimum_filter1d(levels, _NOISE_WINDOW_FRAMES) + _NOISE_MARGIN_DECIBELS
    is_speech = probabilities >= HYSTERESIS_THRESHOLD
    is_quiet = depths >= np.where(is_noise | ~is_speech, _NOISY_PAUSE_DEPTH_DECIBELS, _PAUSE_DEPTH_DECIBELS)
    fragments: list[tuple[int, int]] = []
    for start, stop in find_speech_segments(probabilities, _count_frames(_LONG_PAUSE_SECONDS)):
        if is_speech[start:stop].sum() >= _count_frames(_MIN_SPEECH_SECONDS):
            pauses = start + find_runs(is_quiet[start:stop])
            edges = np.r_[start, pauses[np.diff(pauses)[:, 0] >= _MIN_PAUSE_FRAMES].ravel(), stop].reshape(-1, 2)
            for first, last in edges[edges[:, 0] < edges[:, 1]].tolist() or [(start, stop)]:
                fragments += pairwise(_split_at_lowest_levels(levels, first, last))
    return np.array(fragments, int).reshape(-1, 2)


def score_pauses(fragments: Fragments, levels: FrameValues) -> BoundaryScores:
    """A pause between turns is longer than one within a word, and falls to the level of the quietest nearby pauses."""
    if len(fragments) < 2:
        return np.zeros(len(fragments))
    starts, stops = fragments[:-1, 1], fragments[1:, 0]
    seconds = np.maximum(stops - starts, _MIN_PAUSE_FRAMES - 1) * FRAME_SECONDS
    min_levels = np.array([levels[start : stop + 1].min() for start, stop in zip(starts, stops, strict=True)])
    floors = percentile_filter(min_levels, _FLOOR_PERCENTILE, _FLOOR_WINDOW_PAUSES)
    excess = (min_levels - floors).clip(0, _MAX_EXCESS_DECIBELS)
    return np.r_[0, _PAUSE_WEIGHT * np.log(seconds / _EVEN_ODDS_PAUSE_SECONDS) - _EXCESS_WEIGHT * excess]


def find_turns(
    fragments: Fragments, boundary_scores: BoundaryScores, evidence: SpeakerEvidence | None = None
) -> FragmentTurns:
    """Viterbi decoding of a semi-Markov model, in linear time. Without `evidence`, every speaker id is 0."""
    count = len(fragments)
    if not count:
        return FragmentTurns(np.zeros(1, int), np.zeros(0, int))
    evidence = evidence or SpeakerEvidence(np.zeros((count, 1)), np.zeros((1, 1)))
    starts, stops = fragments.T
    pauses = np.r_[starts[0], starts[1:] - stops[:-1]]
    max_frames = _count_frames(MAX_TURN_SECONDS) - 2 * _count_frames(_PADDING_SECONDS)
    after_max_pause = np.maximum.accumulate(np.arange(count) * (pauses >= _count_frames(_MAX_PAUSE_SECONDS)))
    earliest_starts = np.maximum(np.searchsorted(starts, stops - max_frames), after_max_pause)
    # `entry_scores[i, s]` is the best score of the fragments before i, if speaker s starts a turn at i. It excludes
    # the cumulative log-likelihood at i, so that a turn's log-likelihood is the cumulative value at its end.
    cumulative = evidence.log_likelihoods.cumsum(axis=0, dtype=float)
    entry_scores = np.zeros((count + 1, cumulative.shape[1]))
    turn_starts, previous_speakers = np.zeros((2, *entry_scores.shape), int)
    for index, first in enumerate(earliest_starts.tolist()):
        seconds = (stops[index] - starts[first : index + 1]) * FRAME_SECONDS
        priors = boundary_scores[first : index + 1] - _DURATION_WEIGHT * np.log(seconds / _TYPICAL_TURN_SECONDS) ** 2
        candidates = entry_scores[first : index + 1] + priors[:, None]
        turn_starts[index + 1], exit_scores = first + candidates.argmax(axis=0), candidates.max(axis=0)
        exit_scores += cumulative[index]
        transitions = exit_scores[:, None] + evidence.log_transitions
        previous_speakers[index + 1] = transitions.argmax(axis=0)
        entry_scores[index + 1] = transitions.max(axis=0) - cumulative[index]
    boundaries, speaker_ids = [count], [exit_scores.argmax()]
    while boundaries[-1]:
        boundaries.append(turn_starts[boundaries[-1], speaker_ids[-1]])
        speaker_ids.append(previous_speakers[boundaries[-1], speaker_ids[-1]])
    return FragmentTurns(np.array(boundaries[::-1]), np.array(speaker_ids[-2::-1]))


def compute_turn_times(fragments: Fragments, turns: FragmentTurns, frame_count: int) -> list[tuple[float, float]]:
    """Each turn's padded start and end in seconds. Turns do not overlap."""
    starts, stops = fragments[turns.boundaries[:-1], 0], fragments[turns.boundaries[1:] - 1, 1]
    pauses, padding = starts[1:] - stops[:-1], _count_frames(_PADDING_SECONDS)
    short_paddings = np.minimum(pauses // 2, _SHORT_PAUSE_PADDING_FRAMES)
    paddings = np.where(pauses >= _count_frames(_LONG_PAUSE_SECONDS), padding, short_paddings)
    starts, stops = starts - np.r_[padding, paddings], stops + np.r_[paddings, padding]
    return [*map(tuple, (np.c_[starts, stops].clip(0, frame_count) * FRAME_SECONDS).round(3).tolist())]


def _split_at_lowest_levels(levels: FrameValues, start: int, stop: int) -> Iterator[int]:
    """Yields `start`, the frames that split the range into fragments of allowed length, and `stop`."""
    max_frames, min_frames = _count_frames(_MAX_FRAGMENT_SECONDS), _count_frames(_MIN_SPLIT_FRAGMENT_SECONDS)
    yield start
    while stop - start > max_frames:
        start += min_frames + int(levels[start + min_frames : min(start + max_frames, stop - min_frames)].argmin())
        yield start
    yield stop


def _count_frames(seconds: float) -> int:
    return int(seconds / FRAME_SECONDS + 1e-6)
