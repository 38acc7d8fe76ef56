"""Parallel extraction of acoustic descriptors. Worker processes import this module, so it does not import JAX."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from emojax.corpora.utterance import Utterance
from emojax.features import pyaudio_features
from emojax.features.audio import read_audible_clip
from emojax.features.speech import egemaps
from emojax.features.speech.front_end import has_speech
from emojax.runtime.parallel import map_in_processes, map_in_threads

FRAMES_PER_SECOND = 10
MIN_CLIPS_FOR_PROCESSES = 128
DescriptorFrames = Float32[np.ndarray, "frames descriptors"]


class FeatureSet(NamedTuple):
    compute: Callable[[Float32[np.ndarray, " samples"]], DescriptorFrames]
    width: int
    licence: str = ""


FEATURE_SETS = {
    "pyaudio": FeatureSet(pyaudio_features.pyaudio_features, len(pyaudio_features.NAMES)),
    "egemaps": FeatureSet(egemaps.compute_egemaps, len(egemaps.NAMES), egemaps.LICENCE),
}


def extract_descriptors(
    turns: Sequence[Utterance], feature_set: str, detect_speech: bool = False
) -> Iterable[DescriptorFrames]:
    """The frames of each turn, in order. A turn whose audio is missing, unreadable or silent has no frames.

    With `detect_speech`, neither has a turn without speech.
    """
    # openSMILE's long calls release the GIL. NumPy's short ones mostly wait for it, so they need processes.
    use_processes = feature_set == "pyaudio" and sum(bool(turn.audio) for turn in turns) >= MIN_CLIPS_FOR_PROCESSES
    turns = [replace(turn, audio=turn.audio and turn.audio.absolute()) for turn in turns]
    compute = partial(_compute_frames, feature_set=FEATURE_SETS[feature_set], detect_speech=detect_speech)
    return map_in_processes(compute, turns) if use_processes else map_in_threads(compute, turns)


def _compute_frames(turn: Utterance, feature_set: FeatureSet, detect_speech: bool) -> DescriptorFrames:
    samples = read_audible_clip(turn)
    if samples is None or (detect_speech and not has_speech(samples)):
        return np.zeros((0, feature_set.width), np.float32)
    return feature_set.compute(samples)
