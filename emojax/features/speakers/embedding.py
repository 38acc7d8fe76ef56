"""Speaker embeddings of short fragments of speech, with the effect of emotion and channel reduced."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from itertools import tee

import numpy as np
import safetensors.numpy
from jaxtyping import Float32

from emojax.encoders.resemblyzer import MEL_BINS, TARGET_DECIBELS, SpeakerEncoder
from emojax.encoders.whisper.log_mel import apply_mel_filters, compute_power_spectrogram
from emojax.waveform import Waveform

PROJECTION_FILE = "projection.safetensors"
"""Written by data/make_speaker_projection.py, which must be run again if the features change."""
FEATURE_GROUP_WIDTHS = 256, 256, 80, 96
"""The encoder's embedding, its middle layer's mean, log-mel means and deviations, and the mean log spectrum."""
EMBEDDING_WIDTH = 256

_ACTIVE_POWER_RATIO = 3e-3  # Frames within 25 dB of the loudest.
_MEL_POWER_FLOOR, _SPECTRUM_POWER_FLOOR = 1e-5, 1e-3


def embed_fragments(encoder: SpeakerEncoder, clips: Iterable[Waveform]) -> Iterator[Float32[np.ndarray, " width"]]:
    """The embeddings are not normalised, so that those of consecutive fragments can be averaged."""
    mean, kernel = _load_projection()
    return (np.einsum("i,io->o", features - mean, kernel) for features in extract_speaker_features(encoder, clips))


def extract_speaker_features(
    encoder: SpeakerEncoder, clips: Iterable[Waveform]
) -> Iterator[Float32[np.ndarray, " features"]]:
    """Spectral statistics complement the encoder, which was trained on wideband speech with little emotion."""
    for_encoder, for_output = tee(map(_analyse_spectrum, clips))
    for states, (_, statistics) in zip(encoder.embed(mel for mel, _ in for_encoder), for_output, strict=True):
        yield np.concatenate([*states, statistics])


def _analyse_spectrum(clip: Waveform) -> tuple[Float32[np.ndarray, "frames bins"], Float32[np.ndarray, " statistics"]]:
    """The mel power spectrogram at the encoder's level, and the last two of `FEATURE_GROUP_WIDTHS`."""
    gain = 10 ** (TARGET_DECIBELS / 20) / max(float(clip.std()), 1e-9)
    power = compute_power_spectrogram((clip - clip.mean()) * gain)
    mel = apply_mel_filters(power, MEL_BINS)
    is_active = mel.sum(axis=1) >= _ACTIVE_POWER_RATIO * mel.sum(axis=1).max()
    log_mel = np.log(mel[is_active] + _MEL_POWER_FLOOR)
    log_spectrum = np.log(power[is_active, : FEATURE_GROUP_WIDTHS[-1]] + _SPECTRUM_POWER_FLOOR).mean(axis=0)
    return mel, np.concatenate([log_mel.mean(axis=0), log_mel.std(axis=0), log_spectrum - log_spectrum.mean()])


@cache
def _load_projection() -> tuple[Float32[np.ndarray, " features"], Float32[np.ndarray, "features width"]]:
    tensors = safetensors.numpy.load(files(__package__).joinpath(PROJECTION_FILE).read_bytes())
    return tensors["mean"], tensors["kernel"].astype(np.float32)
