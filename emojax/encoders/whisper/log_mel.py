"""Whisper's input: a log-mel spectrogram of 16 kHz audio, at 100 frames per second."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxtyping import Float32
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array

from emojax.nn.kernel_path import uses_accelerator_kernels
from emojax.runtime.parallel import map_in_threads
from emojax.waveform import SAMPLE_RATE

WINDOW_SAMPLES, HOP_SAMPLES = 400, 160
MAX_CLIP_SAMPLES = 30 * SAMPLE_RATE
"""The longest input of the encoder."""
_HANN_WINDOW = np.hanning(WINDOW_SAMPLES + 1)[:-1].astype(np.float32)
_MIN_POWER, _DYNAMIC_RANGE_DECADES = 1e-10, 8


def log_mel(clip: Float32[np.ndarray, " samples"], bins: int, frames: int) -> Float32[np.ndarray, "frames bins"]:
    """The spectrogram of `clip`, truncated or zero-padded to `frames` frames. No FFT is computed for the padding."""
    signal_frames = min(frames, (len(clip) + WINDOW_SAMPLES // 2) // HOP_SAMPLES + 1)
    clip = clip[: frames * HOP_SAMPLES]
    samples = np.pad(clip, (0, min(frames * HOP_SAMPLES - len(clip), 2 * WINDOW_SAMPLES)))
    power = apply_mel_filters(compute_power_spectrogram(samples, signal_frames), bins)
    log_power = np.full((frames, bins), np.log10(_MIN_POWER), np.float32)
    log_power[:signal_frames] = np.log10(np.maximum(power, _MIN_POWER))
    return (np.maximum(log_power, log_power.max() - _DYNAMIC_RANGE_DECADES) + 4) / 4


def write_log_mels(
    clips: Sequence[Float32[np.ndarray, " samples"]], outputs: Sequence[Float32[np.ndarray, "frames bins"]]
) -> None:
    """Fill each of `outputs` with its clip's `log_mel`. Beside an accelerator, the idle cores share the clips."""

    def write_log_mel(index: int) -> None:
        if len(output := outputs[index]):
            output[:] = log_mel(clips[index], output.shape[1], len(output))

    list((map_in_threads if uses_accelerator_kernels() else map)(write_log_mel, range(len(clips))))


def compute_power_spectrogram(
    samples: Float32[np.ndarray, " samples"], max_frames: int | None = None
) -> Float32[np.ndarray, "frames frequencies"]:
    """Frame i is centred on sample `i * HOP_SAMPLES`."""
    windows = sliding_window_view(np.pad(samples, WINDOW_SAMPLES // 2, "reflect"), WINDOW_SAMPLES)[::HOP_SAMPLES]
    spectrum = np.fft.rfft(windows[:max_frames] * _HANN_WINDOW)
    return spectrum.real**2 + spectrum.imag**2


def apply_mel_filters(power: Float32[np.ndarray, "frames frequencies"], bins: int) -> Float32[np.ndarray, "frames _"]:
    # The filters are 97% zeros. A sparse matmul also avoids BLAS, whose spinning threads take cores from XLA.
    return (_build_mel_filters(bins) @ power.T).T


@cache
def _build_mel_filters(bin_count: int) -> csr_array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mel) and logarithmic above."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, bin_count + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp(log_step * (mels - 15)))
    frequencies = np.fft.rfftfreq(WINDOW_SAMPLES, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(frequencies, corners, [0, 2 / (corners[2] - corners[0]), 0])
        for corners in sliding_window_view(edges, 3)
    ]
    return csr_array(np.array(triangles, np.float32))
