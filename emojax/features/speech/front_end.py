"""Finds the speech in a clip, and cuts it into short windows that the encoder reads separately.

Whisper adds absolute positions to its states, so their mean depends on the input's length. In windows of a few seconds,
a long turn has only the positions that training has seen.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float32

from emojax.features.audio import is_silent
from emojax.features.audio.vad import FRAME_SAMPLES, compute_speech_probabilities, contains_speech, find_speech_segments
from emojax.waveform import SAMPLE_RATE, Waveform, split_at_pauses

FRONT_END_VERSION = 2
"""Part of the shards' cache key. Increment it when the windows or the voice detector change."""
TARGET_RMS = 0.05
"""Whisper is sensitive to gain, which depends more on the microphone than on the emotion."""
SILENCE_DECIBELS = 35
MAX_WINDOW_SAMPLES = 7 * SAMPLE_RATE // 2

_TARGET_WINDOW_SAMPLES, _MIN_WINDOW_SAMPLES = 5 * SAMPLE_RATE // 2, SAMPLE_RATE
_MIN_PAUSE_FRAMES, _PADDING_FRAMES = 16, 6  # The padding is under half of the pause, so segments never overlap.
_TRIM_FRAME_SAMPLES, _TRIM_MARGIN_FRAMES, _CLICK_FRAMES = SAMPLE_RATE // 50, 5, 4


def extract_speech_windows(clip: Waveform, detect_speech: bool = True) -> list[Float32[np.ndarray, " _"]]:
    """The speech of an audible `clip` without its long pauses, in windows of at most `MAX_WINDOW_SAMPLES`.

    The result is empty if there is no speech. Without `detect_speech`, every sound counts as speech.
    """
    if detect_speech:
        segments = next(filter(None, map(_cut_speech_segments, _generate_audible_parts(clip))), [])
    else:
        segments = [trim_silence(clip)]
    return [window for segment in _merge_short_segments(segments) for window in _split_evenly(segment)]


def has_speech(clip: Waveform) -> bool:
    """Whether `extract_speech_windows` finds any, but faster."""
    return any(map(contains_speech, _generate_audible_parts(clip)))


def trim_silence(clip: Waveform) -> Float32[np.ndarray, " _"]:
    """Remove leading and trailing silence. The threshold follows the loudest 100 ms, so it ignores gain and clicks."""
    return clip[_find_loud_span(clip)]


def normalise_rms(window: Waveform) -> Waveform:
    """Remove the DC offset and scale to `TARGET_RMS`. A constant window gives zeros."""
    return (window - window.mean()) * np.float32(TARGET_RMS / max(window.std(dtype=np.float64), 1e-7))


def _find_loud_span(clip: Waveform) -> slice:
    frames = clip[: len(clip) // _TRIM_FRAME_SAMPLES * _TRIM_FRAME_SAMPLES].reshape(-1, _TRIM_FRAME_SAMPLES)
    power = frames.var(axis=1, dtype=np.float64)
    reference_power = np.sort(power)[-1 - _CLICK_FRAMES :][0]
    first, last = np.flatnonzero(power >= reference_power * 10 ** (-SILENCE_DECIBELS / 10))[[0, -1]]
    start, stop = max(first - _TRIM_MARGIN_FRAMES, 0), last + 1 + _TRIM_MARGIN_FRAMES
    return slice(start * _TRIM_FRAME_SAMPLES, stop * _TRIM_FRAME_SAMPLES)


def _generate_audible_parts(clip: Waveform) -> Iterator[Float32[np.ndarray, " _"]]:
    """Yields the trimmed clip, then any longer part that trimming removed: beside a bang, speech counts as silence."""
    span = _find_loud_span(clip)
    yield clip[span]
    for rest in (clip[span.stop :], clip[: span.start]):
        if len(rest) >= max(_MIN_WINDOW_SAMPLES, span.stop - span.start) and not is_silent(rest):
            yield trim_silence(rest)


def _cut_speech_segments(clip: Waveform) -> list[Float32[np.ndarray, " _"]]:
    return [
        trim_silence(clip[max(start - _PADDING_FRAMES, 0) * FRAME_SAMPLES : (stop + _PADDING_FRAMES) * FRAME_SAMPLES])
        for start, stop in find_speech_segments(compute_speech_probabilities(clip), _MIN_PAUSE_FRAMES)
    ]


def _merge_short_segments(segments: list[Float32[np.ndarray, " _"]]) -> list[Float32[np.ndarray, " _"]]:
    """Joins a segment of under `_MIN_WINDOW_SAMPLES` to the next one, or the last to the previous one."""
    merged: list[Float32[np.ndarray, " _"]] = []
    for index, segment in enumerate(segments):
        is_short_tail = index == len(segments) - 1 and len(segment) < _MIN_WINDOW_SAMPLES
        if merged and (is_short_tail or len(merged[-1]) < _MIN_WINDOW_SAMPLES):
            segment = np.concatenate([merged.pop(), segment])
        merged.append(segment)
    return merged


def _split_evenly(segment: Waveform) -> list[Float32[np.ndarray, " _"]]:
    """Windows of about `_TARGET_WINDOW_SAMPLES`, each ending at the lowest energy within 20% of an equal split."""
    windows = []
    while len(segment) > MAX_WINDOW_SAMPLES:
        window_count = max(round(len(segment) / _TARGET_WINDOW_SAMPLES), 2)
        max_samples = min(len(segment) * 6 // (5 * window_count), MAX_WINDOW_SAMPLES)
        windows.append(split_at_pauses(segment[: max_samples + 1], max_samples)[0])
        segment = segment[len(windows[-1]) :]
    return [*windows, segment]
