"""Resemble AI's speaker encoder (Apache-2.0), trained as in Wan et al. (2018), "Generalized end-to-end loss..."."""

from emojax.encoders.resemblyzer.model import MEL_BINS, TARGET_DECIBELS, SpeakerEncoder
from emojax.encoders.resemblyzer.weights import load_speaker_encoder

__all__ = ["MEL_BINS", "TARGET_DECIBELS", "SpeakerEncoder", "load_speaker_encoder"]
