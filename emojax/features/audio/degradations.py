"""Simulated recording conditions. SciPy's signal package is slow to import, so each function imports it on use."""

import numpy as np

from emojax.waveform import SAMPLE_RATE, Waveform

_TELEPHONE_BAND_HERTZ = 300, 3400
_TELEPHONE_RATE = 8000
_MU, _MU_LAW_LEVELS = 255, 127
_TELEPHONE_PEAK = 0.7


def add_noise(clip: Waveform, noise: Waveform, snr_decibels: float) -> Waveform:
    """`noise` has the length of `clip`. The ratio is that of their powers over the whole clip."""
    gain = clip.std() / max(float(noise.std()), 1e-12) * 10 ** (-snr_decibels / 20)
    return (clip + gain * (noise - noise.mean())).astype(np.float32)


def pad_with_hiss(
    clip: Waveform, before_seconds: float, after_seconds: float, snr_decibels: float, rng: np.random.Generator
) -> Waveform:
    """Adds white noise before and after `clip`, at `snr_decibels` below its power."""
    deviation = clip.std() * 10 ** (-snr_decibels / 20)
    before, after = (
        rng.normal(0, deviation, round(seconds * SAMPLE_RATE)) for seconds in (before_seconds, after_seconds)
    )
    return np.concatenate([before, clip, after], dtype=np.float32)


def add_reverberation(
    clip: Waveform, rt60_seconds: float, rng: np.random.Generator, direct_decibels: float = 0
) -> Waveform:
    """Convolves with an impulse and a noise tail that decays by 60 dB in `rt60_seconds`. The length is unchanged.

    `direct_decibels` is the impulse's energy relative to the tail's, which falls with the microphone's distance.
    """
    from scipy.signal import oaconvolve

    length = round(rt60_seconds * SAMPLE_RATE)
    tail = rng.normal(size=length) * np.logspace(0, -3, length)
    response = np.concatenate([[10 ** (direct_decibels / 20)], tail / np.linalg.norm(tail)])
    return oaconvolve(clip, response / np.linalg.norm(response))[: len(clip)].astype(np.float32)


def filter_telephone_band(clip: Waveform) -> Waveform:
    from scipy.signal import ellip, sosfilt

    sections = ellip(6, 0.5, 70, _TELEPHONE_BAND_HERTZ, "bandpass", output="sos", fs=SAMPLE_RATE)
    return sosfilt(sections, clip).astype(np.float32)


def apply_mu_law_codec(clip: Waveform) -> Waveform:
    """A round trip through 8 kHz and 8-bit mu-law, at a level that does not clip. Length and level are unchanged."""
    from scipy.signal import resample_poly

    narrowband = resample_poly(clip, _TELEPHONE_RATE, SAMPLE_RATE)
    full_scale = max(float(np.abs(narrowband).max(initial=0)), 1e-12) / _TELEPHONE_PEAK
    codes = np.round(_MU_LAW_LEVELS * np.log1p(_MU * np.abs(narrowband) / full_scale) / np.log1p(_MU))
    decoded = np.sign(narrowband) * full_scale * np.expm1(codes / _MU_LAW_LEVELS * np.log1p(_MU)) / _MU
    return resample_poly(decoded, SAMPLE_RATE, _TELEPHONE_RATE)[: len(clip)].astype(np.float32)


def apply_telephone_codec(clip: Waveform) -> Waveform:
    """A landline call: 300 to 3,400 Hz, in 8 kHz mu-law."""
    return apply_mu_law_codec(filter_telephone_band(clip))
