"""A fixed set of clips that contain no speech."""

from collections.abc import Iterator

import numpy as np

from emojax.features.audio.noise import NoiseSource
from emojax.waveform import SAMPLE_RATE, Waveform

NOISE_CLIP_COUNT, TONE_CLIP_COUNT = 80, 20
_SECONDS_RANGE = 2, 6
_RMS_DECIBELS_RANGE = -40, -20
_TONES = (
    ((440, 480), 2, 4),  # North American ringback.
    ((400, 450), 0.4, 0.2),
    ((425,), 1, 4),  # European ringback.
    ((350, 440), 1, 0),  # Dial tone.
    ((480, 620), 0.5, 0.5),  # Busy signal.
    ((770, 1336), 0.1, 0.1),  # DTMF.
    ((1000,), 0.3, 1),
    ((50, 100, 150, 250), 1, 0),  # Mains hum.
    ((262, 330, 392, 523), 0.9, 0.1),
    ((1319, 1661, 1976), 0.12, 0.05),
)
"""The frequencies in hertz, the seconds on and the seconds off."""


def generate_non_speech_clips(noise: NoiseSource) -> Iterator[Waveform]:
    """Yields excerpts of `noise`, then call-progress tones, beeps and chords, at seeded lengths and levels."""
    for index in range(NOISE_CLIP_COUNT + TONE_CLIP_COUNT):
        rng = np.random.default_rng(index)
        sample_count = round(rng.uniform(*_SECONDS_RANGE) * SAMPLE_RATE)
        rms = 10 ** (rng.uniform(*_RMS_DECIBELS_RANGE) / 20)
        clip = noise.sample(sample_count, rng) if index < NOISE_CLIP_COUNT else _generate_tone(index, sample_count)
        yield (clip * (rms / clip.std())).astype(np.float32)


def _generate_tone(index: int, sample_count: int) -> Waveform:
    frequencies, on_seconds, off_seconds = _TONES[index % len(_TONES)]
    times = np.arange(sample_count) / SAMPLE_RATE
    is_on = times % (on_seconds + off_seconds) < on_seconds
    return (np.sin(2 * np.pi * np.outer(frequencies, times)).sum(0) * is_on).astype(np.float32)
