"""Waveform augmentations for training."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Float32

from emojax.config.schema import AugmentationKind, FeatureSettings
from emojax.errors import UserError
from emojax.features.audio.degradations import (
    add_noise,
    add_reverberation,
    apply_mu_law_codec,
    apply_telephone_codec,
    filter_telephone_band,
    pad_with_hiss,
)
from emojax.features.audio.noise import NoiseSource
from emojax.waveform import Waveform

_MILD_SNR_DECIBELS, _MIXED_SNR_DECIBELS = (15, 35), (3, 25)
_RT60_SECONDS, _DIRECT_DECIBELS = (0.15, 0.9), (-12, 8)
_SPEED_RATE, _REVERBERATION_RATE, _NOISE_RATE, _TELEPHONE_RATE = 0.3, 0.4, 0.55, 0.4
_CROP_RATE, _MIN_CROP_FRACTION = 0.3, 0.55
_PADDING_RATE, _MAX_PADDING_SECONDS, _PADDING_SNR_DECIBELS = 0.25, 0.4, (20, 45)


@dataclass(frozen=True)
class Augmentation:
    """One altered copy of each clip. Its seed is the clip's content, so the result is independent of other clips."""

    kind: AugmentationKind
    copy_index: int = 0
    noise: NoiseSource = field(default_factory=NoiseSource)

    @property
    def cache_key(self) -> str:
        return f"{self.kind} 1 {self.copy_index} {self.noise.checksum}"

    def apply_to_clip(self, clip: Waveform) -> Float32[np.ndarray, " _"]:
        """Simulates a recording condition. It precedes speech detection, as real conditions do."""
        rng = self._create_rng(clip)
        match self.kind:
            case "mixed":
                return self._mix_conditions(clip, rng)
            case "noise":
                return add_noise(clip, self.noise.sample(len(clip), rng), rng.uniform(*_MILD_SNR_DECIBELS))
            case "telephone":
                return filter_telephone_band(clip)
            case "slower" | "faster":
                return _perturb_speed(clip, 9 if self.kind == "slower" else 11)

    def apply_to_window(self, window: Waveform) -> Float32[np.ndarray, " _"]:
        """Simulates another segmentation: a random crop, or padding that speech detection has left."""
        if self.kind != "mixed":
            return window
        rng = self._create_rng(window)
        if rng.random() < _CROP_RATE:
            length = round(len(window) * rng.uniform(_MIN_CROP_FRACTION, 1))
            window = window[rng.integers(len(window) - length + 1) :][:length]
        if rng.random() < _PADDING_RATE:
            before_seconds, after_seconds = rng.uniform(0, _MAX_PADDING_SECONDS, 2)
            window = pad_with_hiss(window, before_seconds, after_seconds, rng.uniform(*_PADDING_SNR_DECIBELS), rng)
        return window

    def _mix_conditions(self, clip: Waveform, rng: np.random.Generator) -> Float32[np.ndarray, " _"]:
        """A random subset of the conditions, in their physical order: speaker, room, background, line."""
        if rng.random() < _SPEED_RATE:
            clip = _perturb_speed(clip, rng.choice([9, 11]))
        if rng.random() < _REVERBERATION_RATE:
            clip = add_reverberation(clip, rng.uniform(*_RT60_SECONDS), rng, rng.uniform(*_DIRECT_DECIBELS))
        if rng.random() < _NOISE_RATE:
            clip = add_noise(clip, self.noise.sample(len(clip), rng), rng.uniform(*_MIXED_SNR_DECIBELS))
        if rng.random() < _TELEPHONE_RATE:
            clip = apply_mu_law_codec(clip) if rng.random() < 1 / 3 else apply_telephone_codec(clip)
        return clip

    def _create_rng(self, samples: Waveform) -> np.random.Generator:
        return np.random.default_rng([zlib.crc32(samples.tobytes()), self.copy_index])


def create_augmentations(settings: FeatureSettings) -> list[Augmentation]:
    """One for each copy that `features.augment` asks for. Raises `UserError` if `features.noise` is unusable."""
    noise = create_noise_source(settings)
    return [
        Augmentation(kind, copy_index, noise)
        for kind in settings.augment
        for copy_index in range(settings.mixed_copies if kind == "mixed" else 1)
    ]


def create_noise_source(settings: FeatureSettings) -> NoiseSource:
    if settings.noise and not {"mixed", "noise"} & set(settings.augment):
        raise UserError("features.noise is used only if features.augment includes mixed or noise.")
    return NoiseSource(Path(settings.noise).expanduser() if settings.noise else None)


def _perturb_speed(clip: Waveform, speed_tenths: int) -> Float32[np.ndarray, " _"]:
    """Resampling shifts pitch and formants too, which simulates another speaker."""
    from scipy.signal import resample_poly  # A slow import.

    return resample_poly(clip, 10, speed_tenths).astype(np.float32)
