"""Writes emojax/features/speakers/projection.safetensors, from EmoDB under EMOJAX_DATA_DIR.

    python -m data.make_speaker_projection

The projection is within-class covariance normalisation (Hatch et al., 2006): it shrinks the directions in which one
speaker's features vary with emotion, wording and channel. EmoDB (Burkhardt et al., 2005) allows commercial use.
The published file was estimated from its 339 angry, happy, neutral and sad clips.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from scipy.linalg import eigh
from scipy.signal import lfilter, resample_poly

from emojax.corpora import Utterance, read_corpus
from emojax.encoders.resemblyzer import load_speaker_encoder
from emojax.features import speakers
from emojax.features.audio import read_clip
from emojax.features.audio.degradations import add_noise, apply_telephone_codec
from emojax.features.audio.segmentation import Fragments, find_fragments
from emojax.features.audio.vad import FRAME_SAMPLES, compute_levels
from emojax.features.speakers.diarisation import pool_fragments, read_fragments
from emojax.features.speakers.embedding import (
    EMBEDDING_WIDTH,
    FEATURE_GROUP_WIDTHS,
    PROJECTION_FILE,
    extract_speaker_features,
)
from emojax.waveform import Waveform

SPEED_TENTHS = 10, 9, 11
"""Resampling shifts pitch and formants, so each speed counts as another speaker."""
GROUP_WEIGHTS = 1, 1, 2, 2
"""For each of `FEATURE_GROUP_WIDTHS`, after scaling it to unit variance."""
REGULARISATION = 0.5
"""Added to the within-speaker variances, as a multiple of their mean."""
SPEECH_RANGE_DECIBELS = 30


def simulate_channels(clip: Waveform, rng: np.random.Generator) -> Iterator[Waveform]:
    """Yields a telephone copy, and a copy that is wideband, noisy or both. Each is trimmed to the speech."""
    levels = compute_levels(clip)
    first, last = np.flatnonzero(levels >= np.sort(levels)[-3] - SPEECH_RANGE_DECIBELS)[[0, -1]]
    clip = clip[first * FRAME_SAMPLES : (last + 1) * FRAME_SAMPLES]
    yield apply_telephone_codec(clip)
    noisy = add_noise(clip, lfilter([1], [1, -rng.uniform(0, 0.98)], rng.normal(size=len(clip))), rng.uniform(10, 30))
    choice = rng.integers(3)
    yield apply_telephone_codec(noisy) if choice == 2 else (clip, noisy)[choice]


def extract_features(clips: Sequence[Utterance], speed_tenths: int) -> np.ndarray:
    """A row for each copy of each clip: the mean over its fragments."""
    rng, fragments_by_copy = np.random.default_rng(0), list[Fragments]()

    def read_all_fragments() -> Iterator[Waveform]:
        for clip in clips:
            for samples in simulate_channels(resample_poly(read_clip(clip), 10, speed_tenths).astype(np.float32), rng):
                levels = compute_levels(samples)
                fragments_by_copy.append(find_fragments(np.ones_like(levels), levels))
                yield from read_fragments(samples.__getitem__, fragments_by_copy[-1])

    features = np.array([*extract_speaker_features(load_speaker_encoder(), read_all_fragments())])
    boundaries = np.cumsum([0, *map(len, fragments_by_copy)])
    return pool_fragments(features, np.concatenate(fragments_by_copy), boundaries[:-1], boundaries[1:])


def fit_projection(features: np.ndarray, speaker_names: np.ndarray) -> dict[str, np.ndarray]:
    """`features` has a row for each copy of each clip."""
    mean, groups = features.mean(axis=0), np.split(features, np.cumsum(FEATURE_GROUP_WIDTHS)[:-1], axis=1)
    scales = np.repeat(GROUP_WEIGHTS / np.sqrt([group.var(axis=0).sum() for group in groups]), FEATURE_GROUP_WIDTHS)
    scaled = (features - mean) * scales
    components = eigh(np.cov(scaled.T))[1][:, -EMBEDDING_WIDTH:]
    for name in set(speaker_names):
        scaled[speaker_names == name] -= scaled[speaker_names == name].mean(axis=0)
    variances, directions = eigh(np.cov((scaled @ components).T))
    kernel = scales[:, None] * components @ directions / np.sqrt(variances + REGULARISATION * scaled.var(axis=0).mean())
    return {"mean": mean.astype(np.float32), "kernel": np.ascontiguousarray(kernel, np.float16)}


def main() -> None:
    clips = read_corpus("emodb").turns
    features = np.concatenate([extract_features(clips, speed) for speed in SPEED_TENTHS])
    speaker_names = np.repeat([f"{clip.speaker} at {speed}" for speed in SPEED_TENTHS for clip in clips], 2)
    content = safetensors.numpy.save(fit_projection(features, speaker_names))
    Path(speakers.__file__).with_name(PROJECTION_FILE).write_bytes(content)


if __name__ == "__main__":
    main()
