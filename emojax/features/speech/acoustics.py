"""The frame-level acoustic descriptors of a turn, as z-scores."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from emojax.config.schema import FeatureSettings
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.features.audio import compute_clip_checksum
from emojax.features.audio.vad import load_detector
from emojax.features.extraction import FeatureDataset
from emojax.features.speech.descriptors import FEATURE_SETS, FRAMES_PER_SECOND, DescriptorFrames, extract_descriptors
from emojax.features.statistics import FeatureStatistics, compute_statistics
from emojax.features.stream import Stream, StreamContext, StreamExample
from emojax.models.inputs import FRAMES, InputSpec
from emojax.storage.shards import Field

ACOUSTIC_STATISTICS_FILE = "acoustics.safetensors"
MIN_SPEAKER_STD_FRACTION = 0.05
"""Of the training set's standard deviation. A descriptor can be almost constant over a few neutral clips."""


class Acoustics(Stream):
    """Normalised by the training set or, in the paper's protocol, by each speaker's enrolled neutral speech."""

    level = FRAMES
    per_shard = 256
    windowed = True
    statistics: FeatureStatistics

    def __init__(self, settings: FeatureSettings) -> None:
        self.name, self.cache_key = settings.acoustics, f"{settings.acoustics} 1"
        self.width, self.licence = FEATURE_SETS[self.name].width, FEATURE_SETS[self.name].licence
        self.field = Field("float32", (None, self.width))
        self.max_rows = round(settings.max_seconds * FRAMES_PER_SECOND)
        self.by_speaker = settings.normalisation == "neutral"
        self._detect_speech, self._is_gated = settings.detect_speech, False
        self.speaker_statistics: dict[str | None, FeatureStatistics] = {}

    @classmethod
    def create(cls, context: StreamContext) -> list[Self]:
        return [cls(context.settings)]

    def get_input_key(self, turn: Utterance) -> str:
        return compute_clip_checksum(turn) if turn.audio else ""

    def extract(self, turns: Sequence[Utterance]) -> Iterable[DescriptorFrames]:
        return extract_descriptors(turns, self.name, self._is_gated)

    def for_prediction(self) -> Self:
        """Training reads every clip whole, as in the paper. Prediction rejects a clip without speech."""
        stream = copy.copy(self)
        stream._is_gated = self._detect_speech
        return stream

    def warm_up(self) -> None:
        if self._detect_speech:
            load_detector()

    def fit(self, training: Iterable[StreamExample]) -> None:
        if not (statistics := compute_statistics(example.values for example in training)):
            raise UserError("No training turn has audible audio, but this model reads audio. Check the `audio` column.")
        self.statistics = statistics

    def with_speakers(self, neutral_examples: Iterable[StreamExample]) -> Self:
        """A copy with statistics for the speakers of `neutral_examples`. Turns with no speaker count as one speaker."""
        clips_by_speaker: dict[str | None, list[DescriptorFrames]] = defaultdict(list)
        for turn, frames in neutral_examples:
            clips_by_speaker[turn.speaker].append(frames)
        stream, min_std = copy.copy(self), MIN_SPEAKER_STD_FRACTION * self.statistics.deviation
        stream.speaker_statistics = self.speaker_statistics | {
            speaker: statistics
            for speaker, clips in clips_by_speaker.items()
            if (statistics := compute_statistics(clips, min_std))
        }
        return stream

    def encode(self, examples: Sequence[StreamExample]) -> DescriptorFrames:
        rows = [np.zeros((0, self.width), np.float32)]
        for turn, frames in examples:
            if len(frames):
                statistics = self.speaker_statistics[turn.speaker] if self.by_speaker else self.statistics
                rows.append(statistics.standardise(frames))
        return np.concatenate(rows)

    def get_input_spec(self) -> InputSpec:
        return InputSpec(self.name, self.level, self.width)

    def save(self, directory: Path) -> None:
        """`speaker_statistics` is not saved: in other data, the same name may be a different speaker."""
        self.statistics.save(directory / ACOUSTIC_STATISTICS_FILE)

    def load(self, directory: Path) -> None:
        self.statistics = FeatureStatistics.load(directory / ACOUSTIC_STATISTICS_FILE)


def enrol_speakers(dataset: FeatureDataset, neutral_indices: Sequence[int]) -> list[Stream]:
    """The streams of `dataset`, with statistics for the speakers of the turns at `neutral_indices`."""
    return [
        stream.with_speakers(dataset.iter_examples(stream, neutral_indices))
        if isinstance(stream, Acoustics)
        else stream
        for stream in dataset.streams
    ]


def check_speakers_enrolled(dataset: FeatureDataset, indices: Iterable[int], hint: str) -> None:
    """Raise `UserError`, ending with `hint`, if a turn at `indices` needs speaker statistics that are missing."""
    for stream in dataset.streams:
        if isinstance(stream, Acoustics) and stream.by_speaker:
            speakers = {dataset.turns[index].speaker for index in indices if dataset.lengths[FRAMES][index]}
            if missing := sorted(name or "turns with no speaker" for name in speakers - set(stream.speaker_statistics)):
                raise UserError(
                    "This model normalises each speaker by their neutral speech, and has none for: "
                    f"{', '.join(missing[:10])}{', ...' * (len(missing) > 10)}. {hint}"
                )
