from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from emojax.features.audio.segmentation import (
    MAX_TURN_SECONDS,
    compute_turn_times,
    find_fragments,
    find_turns,
    score_pauses,
)
from emojax.features.audio.vad import FRAME_SECONDS


def build_frames(*segments):
    return np.concatenate([np.full(round(seconds / FRAME_SECONDS), value, np.float32) for seconds, value in segments])


def find_turn_times(probabilities, levels):
    fragments = find_fragments(probabilities, levels)
    return compute_turn_times(fragments, find_turns(fragments, score_pauses(fragments, levels)), len(levels))


def test_short_pauses_are_merged_and_weak_segments_dropped():
    probabilities = build_frames(
        (1, 0), (1, 1), (0.3, 0), (1, 1), (1, 0), (0.07, 1), (1, 0), (1, 0.4), (1, 0), (1, 0.4), (1, 1)
    )
    times = find_turn_times(probabilities, np.zeros_like(probabilities))
    np.testing.assert_allclose(times, [(0.78, 3.52), (7.15, 9.37)], atol=0.1)


def test_gaps_of_a_tenth_of_a_second_end_turns_but_plosives_do_not():
    utterance = (0.8, -20), (0.13, -45), (1.2, -20), (0.1, -70)
    levels = build_frames(*utterance * 7)[:-3]
    times = find_turn_times(np.ones_like(levels), levels)
    np.testing.assert_allclose(times, 2.24 * np.arange(7)[:, None] + [0, 2.14], atol=0.05)


def test_speech_without_pauses_is_split_into_short_turns():
    levels = np.random.default_rng(0).normal(-20, 2, round(60 / FRAME_SECONDS))
    assert 2 < np.diff(find_turn_times(np.ones_like(levels), levels)).mean() < 8


@given(st.lists(st.tuples(st.floats(0.04, 40), st.sampled_from([0, 0.4, 1])), min_size=1, max_size=12))
def test_turns_are_ordered_bounded_and_cover_speech(segments):
    probabilities = build_frames(*segments)
    levels = np.random.default_rng(0).normal(size=len(probabilities))
    turns = [
        (round(start / FRAME_SECONDS), round(end / FRAME_SECONDS))
        for start, end in find_turn_times(probabilities, levels)
    ]
    assert all(first <= second for first, second in pairwise([0, *np.ravel(turns), len(probabilities)]))
    assert all(0 < (stop - first) * FRAME_SECONDS <= MAX_TURN_SECONDS for first, stop in turns)
    covered = np.zeros(len(probabilities), bool)
    for first, stop in turns:
        covered[first:stop] = True
    assert covered[np.convolve(probabilities == 1, np.ones(7))[3:-3] == 7].all()
