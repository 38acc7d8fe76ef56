"""Background noise for augmentation and robustness tests: synthesised, or excerpts of the user's recordings."""

from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float

from emojax.corpora.audio_files import read_audio_directory
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.features.audio.container import AudioError
from emojax.features.audio.decoding import is_silent, read_clip
from emojax.features.audio.probing import compute_clip_checksum, probe_duration
from emojax.hashing import compute_json_digest
from emojax.waveform import SAMPLE_RATE, Waveform

_MAX_EXCERPT_ATTEMPTS = 100
_MAX_USED_SECONDS = 3600
"""Only this much of each noise recording is sampled."""
_MAX_LAYERS = 3

_Signal = Float[np.ndarray, " samples"]


class NoiseSource:
    """Excerpts of the audio files under `directory`, or synthesised noise if it is None."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory, self._durations = directory, dict[Path, float]()
        if directory is not None:
            if not directory.is_dir():
                raise UserError(f"{directory} is not a directory of noise recordings.")
            paths = (turn.audio for turn in read_audio_directory(directory).turns if turn.audio)
            self._durations = {path: min(probe_duration(path, _MAX_USED_SECONDS), _MAX_USED_SECONDS) for path in paths}

    @cached_property
    def checksum(self) -> str:
        """Identifies the recordings by content. It is "" for synthesised noise."""
        checksums = [compute_clip_checksum(Utterance(audio=path)) for path in self._durations]
        return compute_json_digest(checksums) if checksums else ""

    def sample(self, sample_count: int, rng: np.random.Generator) -> Waveform:
        """`sample_count` samples at an arbitrary level. A shorter recording is repeated."""
        if self._directory is None:
            return synthesise_noise(sample_count, rng)
        paths, seconds = list(self._durations), max(sample_count / SAMPLE_RATE, 1)
        for _ in range(_MAX_EXCERPT_ATTEMPTS):
            path = paths[rng.integers(len(paths))]
            spare_seconds = self._durations[path] - seconds
            start = rng.uniform(0, max(spare_seconds, 0))
            excerpt = read_clip(Utterance(audio=path, start=start, end=start + seconds if spare_seconds > 0 else None))
            if not is_silent(excerpt):
                return np.resize(excerpt, sample_count)
        raise AudioError(f"The noise recordings in {self._directory} are silent.")


def synthesise_noise(sample_count: int, rng: np.random.Generator) -> Waveform:
    """A random mixture that resembles wind, machines, clatter, alarms or music."""
    length = max(sample_count, SAMPLE_RATE)
    generators = _generate_steady_noise, _generate_fluctuating_noise, _generate_impacts, _generate_tones
    layers = (generators[index](length, rng) for index in rng.integers(4, size=rng.integers(1, _MAX_LAYERS + 1)))
    mixture = np.sum([layer / layer.std() * 10 ** rng.uniform(-0.75, 0) for layer in layers], axis=0)
    return (0.1 * mixture[:sample_count] / np.abs(mixture).max()).astype(np.float32)


def _generate_steady_noise(length: int, rng: np.random.Generator) -> _Signal:
    """Gaussian noise with a random spectral tilt and random resonances."""
    from scipy.fft import irfft, next_fast_len, rfft, rfftfreq

    fft_length = next_fast_len(length, real=True)
    octaves = np.log2(np.maximum(rfftfreq(fft_length, 1 / SAMPLE_RATE), 60))
    resonances = np.interp(octaves, np.linspace(octaves[0], octaves[-1], 12), rng.normal(0, rng.uniform(0, 8), 12))
    decibels = resonances + rng.uniform(-6, 1) * octaves
    return irfft(rfft(rng.normal(size=fft_length)) * 10 ** (decibels / 20), fft_length)[:length]


def _generate_fluctuating_noise(length: int, rng: np.random.Generator) -> _Signal:
    return _generate_steady_noise(length, rng) * 10 ** (0.3 * _generate_curve(length, 10 ** rng.uniform(0, 1.5), rng))


def _generate_impacts(length: int, rng: np.random.Generator) -> _Signal:
    """Noise bursts that decay exponentially."""
    from scipy.signal import lfilter

    onsets, count = np.zeros(length), 1 + rng.poisson(10 ** rng.uniform(0, 1.3) * length / SAMPLE_RATE)
    onsets[rng.integers(length - 1, size=count)] = rng.exponential(size=count)
    decay_samples = SAMPLE_RATE * 10 ** rng.uniform(-2.7, -0.8)
    return _generate_steady_noise(length, rng) * lfilter([1], [1, -np.exp(-1 / decay_samples)], onsets)


def _generate_tones(length: int, rng: np.random.Generator) -> _Signal:
    """A harmonic series whose pitch is steady, glides or steps, and which may switch on and off."""
    semitones = rng.choice([0, 1, 4]) * _generate_curve(length, rng.uniform(1, 6), rng)
    hertz = 50 * 2 ** (rng.uniform(0, 4.5) + (semitones.round() if rng.random() < 0.5 else semitones) / 12)
    phases = (2 * np.pi * (hertz.cumsum() / SAMPLE_RATE % 1)).astype(np.float32)
    harmonics = np.arange(1, np.clip(SAMPLE_RATE / 2 // hertz.max(), 1, 24) + 1, dtype=np.float32)
    amplitudes = rng.exponential(size=len(harmonics)) * harmonics ** -rng.uniform(0, 2)
    tone = sum(amplitude * np.sin(harmonic * phases) for harmonic, amplitude in zip(harmonics, amplitudes, strict=True))
    return tone * (rng.choice([0.5, 10]) + 10 * _generate_curve(length, rng.uniform(1, 6), rng)).clip(0.02, 1)


def _generate_curve(length: int, points_per_second: float, rng: np.random.Generator) -> _Signal:
    """A linear interpolation of standard normal values."""
    positions = np.arange(length) * (points_per_second / SAMPLE_RATE)
    point_count = int(positions[-1]) + 2
    return np.interp(positions, np.arange(point_count), rng.normal(size=point_count))
