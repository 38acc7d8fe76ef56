"""Hidden states of several layers of Whisper's encoder, for the windows of speech in a clip."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float16, Float32

from emojax.config.schema import FeatureSettings
from emojax.corpora.utterance import Utterance
from emojax.encoders.checkpoints.hub import CONFIG_FILE, ModelFiles
from emojax.encoders.checkpoints.readers import CheckpointReader
from emojax.encoders.whisper.embedding import STATES_PER_SECOND, WhisperEmbedder
from emojax.encoders.whisper.model import WhisperConfig
from emojax.errors import UserError
from emojax.features.audio import compute_clip_checksum, read_audible_clip
from emojax.features.audio.augmentation import Augmentation
from emojax.features.audio.vad import load_detector
from emojax.features.diagnostics import NON_SPEECH_HINT
from emojax.features.speech.front_end import FRONT_END_VERSION, extract_speech_windows, normalise_rms
from emojax.features.statistics import FeatureStatistics, compute_statistics
from emojax.features.stream import HubEncoderStream, StreamContext, StreamExample
from emojax.models.inputs import FRAMES, InputSpec
from emojax.runtime.parallel import map_in_threads
from emojax.runtime.per_device import PerDevice
from emojax.storage.shards import Field

SPEECH_STATISTICS_FILE = "speech_states.safetensors"
STRIDE = 4
"""A frozen encoder's states are averaged in groups of this size, which is 80 ms."""
_MAX_DEFAULT_LAYERS = 5
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class SpeechStates(HubEncoderStream):
    """With `tuned_layers` 0, a row is the concatenated outputs of `features.speech_layers`, as z-scores.

    Otherwise the model contains the top `tuned_layers` layers, and a row is one state of their input.
    """

    name = "speech_states"
    level = FRAMES
    per_shard = 128
    runs_on_device = True
    windowed = True
    min_bucket_rows = 256
    compile_cost_rows = 200_000
    augmentation: Augmentation | None = None
    statistics: FeatureStatistics

    def __init__(self, settings: FeatureSettings, files: ModelFiles, tuned_layers: int) -> None:
        config = files.read_config(CONFIG_FILE, WhisperConfig)
        layers = sorted(set(settings.speech_layers)) or select_middle_layers(config.encoder_layers)
        if layers[-1] > config.encoder_layers:
            raise UserError(
                f"features.speech_layers has {layers[-1]}, but {files.name} has layers 1 to {config.encoder_layers}."
            )
        self.files, self.encoder_config = files, config.truncate_encoder(layers[-1])
        self.is_fine_tuned, stride = tuned_layers > 0, STRIDE
        if self.is_fine_tuned:
            layers, stride, self.uses_transformer = [max(layers[-1] - tuned_layers, 0)], 1, True
            self.max_step_rows, self.compile_cost_rows = 32_768 // tuned_layers, 20_000
        self.layers, self.width, self.detect_speech = layers, len(layers) * config.d_model, settings.detect_speech
        self.field = Field("float16", (None, self.width))
        self.cache_key = (
            f"speech states {FRONT_END_VERSION} {files.revision} {settings.precision} {layers} {stride} "
            f"{settings.detect_speech}"
        )
        self.max_rows = math.ceil(settings.max_seconds * STATES_PER_SECOND / stride)
        self.max_dialogue_rows = max(8192, 4 * self.max_rows)
        # Shared with the copies that `with_augmentation` makes.
        self._encoder = PerDevice(partial(WhisperEmbedder, files, layers, stride, settings.precision))

    @classmethod
    def create(cls, context: StreamContext) -> list[Self]:
        files = context.open_hub_encoder("speech_encoder", cls.name)
        return [cls(context.settings, files, getattr(context.model, "tuned_layers", 0))]

    def get_input_key(self, turn: Utterance) -> str:
        return compute_clip_checksum(turn) if turn.audio else ""

    def extract(self, turns: Sequence[Utterance]) -> Iterator[Float16[np.ndarray, "rows width"]]:
        if not any(turn.audio for turn in turns):  # Text-only input should not wait for Whisper to load.
            return (np.zeros((0, self.width), np.float16) for _ in turns)
        return self._embed_turns(turns)

    def read_windows(self, turn: Utterance) -> list[Float32[np.ndarray, " _"]]:
        """The encoder's inputs for `turn`. There are none if its audio is missing, unreadable or not speech."""
        if (clip := read_audible_clip(turn)) is None:
            return []
        if self.augmentation is None:
            return list(map(normalise_rms, extract_speech_windows(clip, self.detect_speech)))
        windows = extract_speech_windows(self.augmentation.apply_to_clip(clip), self.detect_speech)
        windows = windows or extract_speech_windows(clip, self.detect_speech)  # Noise can hide the speech.
        return [normalise_rms(self.augmentation.apply_to_window(window)) for window in windows]

    def warm_up(self) -> None:
        self._encoder().warm_up()
        if self.detect_speech:
            load_detector()

    def with_augmentation(self, augmentation: Augmentation) -> Self:
        stream = copy.copy(self)
        stream.augmentation, stream.cache_key = augmentation, f"{self.cache_key} {augmentation.cache_key}"
        return stream

    def fit(self, training: Iterable[StreamExample]) -> None:
        if not (statistics := compute_statistics(example.values for example in training)):
            hint = f" {NON_SPEECH_HINT}" * self.detect_speech
            raise UserError(
                f"No training turn has audible speech, which this model reads. Check the `audio` column.{hint}"
            )
        self.statistics = statistics

    def encode(self, examples: Sequence[StreamExample]) -> Float32[np.ndarray, "rows width"]:
        rows = np.concatenate([np.zeros((0, self.width)), *(values for _, values in examples)], dtype=np.float32)
        return rows if self.is_fine_tuned else self.statistics.standardise(rows)

    def get_input_spec(self) -> InputSpec:
        return InputSpec(self.name, self.level, self.width, encoder=self.encoder_config)

    def load_pretrained(self) -> CheckpointReader | None:
        return CheckpointReader.open(self.files, "model") / "encoder" if self.is_fine_tuned else None

    def save(self, directory: Path) -> None:
        self.statistics.save(directory / SPEECH_STATISTICS_FILE)

    def load(self, directory: Path) -> None:
        self.statistics = FeatureStatistics.load(directory / SPEECH_STATISTICS_FILE)

    def _embed_turns(self, turns: Sequence[Utterance]) -> Iterator[Float16[np.ndarray, "rows width"]]:
        """Yields the concatenated states of each turn's windows."""
        window_counts = deque[int]()

        def generate_windows() -> Iterator[Float32[np.ndarray, " _"]]:
            for windows in map_in_threads(self.read_windows, turns):
                window_counts.append(max(len(windows), 1))
                yield from windows or [np.zeros(0, np.float32)]

        embeddings = (
            states.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16).reshape(-1, self.width)
            for states in self._encoder().embed(generate_windows())
        )
        for first in embeddings:
            yield np.concatenate([first, *islice(embeddings, window_counts.popleft() - 1)])


def select_middle_layers(depth: int) -> list[int]:
    """Layers from one third to two thirds of `depth`. Lower layers are more acoustic, and higher ones more lexical."""
    layers = np.linspace(max(1, depth // 3), math.ceil(2 * depth / 3), _MAX_DEFAULT_LAYERS)
    return np.unique(layers.round()).astype(int).tolist()
