"""Speaker diarisation of one channel."""

from emojax.features.speakers.diarisation import MAX_SPEAKERS, Diariser, count_speakers

__all__ = ["MAX_SPEAKERS", "Diariser", "count_speakers"]
