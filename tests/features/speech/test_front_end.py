"""Speech detection and windowing, on the bundled synthetic speech."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emojax.corpora import Utterance
from emojax.features.audio import read_clip
from emojax.features.audio.degradations import pad_with_hiss
from emojax.features.audio.noise import synthesise_noise
from emojax.features.speech.front_end import (
    MAX_WINDOW_SAMPLES,
    extract_speech_windows,
    has_speech,
    normalise_rms,
    trim_silence,
)
from emojax.waveform import SAMPLE_RATE
from tests.inference.timeline.synthetic_calls import load_phrase


def count_seconds(windows):
    return sum(map(len, windows)) / SAMPLE_RATE


def make_ring_tone(seconds):
    times = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    return (0.2 * (np.sin(2 * np.pi * 440 * times) + np.sin(2 * np.pi * 480 * times)) * (times % 3 < 2)).astype("f")


@pytest.mark.parametrize("snr_decibels", [15, 30])
def test_windows_exclude_hiss_around_speech(snr_decibels):
    padded = pad_with_hiss(load_phrase(0), 5, 3, snr_decibels, np.random.default_rng(0))
    assert count_seconds(extract_speech_windows(padded)) == pytest.approx(
        count_seconds([load_phrase(0)]) + 0.5, abs=0.4
    )


def test_windows_exclude_ring_tone_before_speech():
    windows = extract_speech_windows(np.concatenate([make_ring_tone(6), load_phrase(0)]))
    assert count_seconds(windows) == pytest.approx(count_seconds([load_phrase(0)]), abs=0.4)


def test_noise_and_tones_have_no_windows():
    clips = [make_ring_tone(4), *(synthesise_noise(2 * SAMPLE_RATE, np.random.default_rng(seed)) for seed in range(20))]
    assert sum(bool(extract_speech_windows(clip)) for clip in clips) <= 1
    assert extract_speech_windows(clips[0], detect_speech=False)


@pytest.mark.parametrize("order", [1, -1])
def test_speech_beside_loud_bang_is_found(order):
    bang = np.pad(np.random.default_rng(0).normal(0, 0.3, 4000).astype(np.float32), 8000)
    clip = np.concatenate([bang, load_phrase(0) / 200][::order])
    assert count_seconds(extract_speech_windows(clip)) == pytest.approx(count_seconds([load_phrase(0)]), abs=0.4)
    assert has_speech(clip)
    assert not has_speech(bang)


def test_short_segments_share_a_window():
    word = np.pad(load_phrase(0)[:6400], (0, SAMPLE_RATE))
    windows = extract_speech_windows(np.tile(word, 5))
    assert windows
    assert min(map(len, windows)) >= SAMPLE_RATE


@settings(max_examples=25)
@given(sample_count=st.integers(800, 40 * SAMPLE_RATE), seed=st.integers(0, 100))
def test_windows_partition_continuous_sound_within_length_limits(sample_count, seed):
    clip = np.random.default_rng(seed).normal(0, 0.1, sample_count).astype(np.float32)
    windows = extract_speech_windows(clip, detect_speech=False)
    assert np.array_equal(np.concatenate(windows), clip)
    assert all(min(SAMPLE_RATE, sample_count) <= len(window) <= MAX_WINDOW_SAMPLES for window in windows)


def test_trim_silence_keeps_quiet_speech_despite_click():
    clip = np.pad(load_phrase(0) / 500, SAMPLE_RATE)
    clip[SAMPLE_RATE + 8000 : SAMPLE_RATE + 8100] = np.sin(np.arange(100))
    assert len(trim_silence(clip)) == pytest.approx(len(load_phrase(0)), abs=0.25 * SAMPLE_RATE)


def test_normalise_rms_sets_level_and_accepts_constant_window():
    assert normalise_rms(load_phrase(0) / 100 + 0.1).std() == pytest.approx(0.05, rel=1e-3)
    assert not normalise_rms(np.zeros(100, np.float32)).any()


@pytest.mark.slow
def test_front_end_keeps_real_speech_and_rejects_real_noise(real_data):
    def compute_pass_rate(paths):
        return np.mean([bool(extract_speech_windows(read_clip(Utterance(audio=path)))) for path in paths])

    assert compute_pass_rate(sorted(real_data.glob("emodb/wav/*"))) >= 0.99
    assert compute_pass_rate(sorted(real_data.glob("esc10/*.opus"))) <= 0.05
