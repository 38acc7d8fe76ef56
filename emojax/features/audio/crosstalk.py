"""Compares the voice activity of a recording's channels, to detect duplicates and suppress crosstalk."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32
from scipy.ndimage import maximum_filter1d

from emojax.features.audio.vad import SPEECH_THRESHOLD

_DUPLICATE_CHANNEL_DECIBELS = 3
_CROSSTALK_MARGIN_DECIBELS = 4
_CROSSTALK_WINDOW_FRAMES = 17  # Crosstalk may lead or lag its source by 0.25 s.


class VoiceActivity(NamedTuple):
    probabilities: Float32[np.ndarray, "channels frames"]
    levels: Float32[np.ndarray, "channels frames"]
    """In dBFS."""


def has_duplicate_channels(activity: VoiceActivity) -> bool:
    """Whether all channels have the same level during speech, as in a mono recording saved as stereo."""
    levels = activity.levels[:, (activity.probabilities >= SPEECH_THRESHOLD).any(axis=0)]
    if not levels.size:
        return False
    loud_levels = levels[:, levels.max(axis=0) >= np.median(levels.max(axis=0))]
    return bool(np.percentile(np.ptp(loud_levels, axis=0), 99) < _DUPLICATE_CHANNEL_DECIBELS)


def suppress_crosstalk(activity: VoiceActivity) -> Float32[np.ndarray, "channels frames"]:
    """The speech probabilities, zeroed where a channel's level is explained by crosstalk from another.

    The crosstalk gain is estimated from the recording, so well separated channels may have overlapping speech.
    """
    probabilities, levels = activity
    suppressed, peaks = probabilities.copy(), maximum_filter1d(levels, _CROSSTALK_WINDOW_FRAMES, axis=1)
    for source, target in permutations(range(len(probabilities)), 2):
        is_dominant = (probabilities[source] >= SPEECH_THRESHOLD) & (peaks[source] > peaks[target])
        if not is_dominant.any():
            continue
        # A low quantile, because the target's speaker can only raise its level.
        gain = np.percentile((peaks[target] - peaks[source])[is_dominant], 25)
        is_source_active = maximum_filter1d(probabilities[source], _CROSSTALK_WINDOW_FRAMES) >= SPEECH_THRESHOLD
        max_crosstalk_levels = peaks[source] + min(gain + _CROSSTALK_MARGIN_DECIBELS, -1)
        suppressed[target, is_source_active & (levels[target] < max_crosstalk_levels)] = 0
    return suppressed
