"""The interface of a stream: one kind of feature of a turn, such as its words or its acoustic frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int

from emojax.config.schema import FeatureSettings, ModelSettings
from emojax.corpora.utterance import Utterance
from emojax.encoders.checkpoints.hub import ModelFiles, open_model
from emojax.encoders.checkpoints.readers import CheckpointReader
from emojax.errors import UserError
from emojax.features.audio.augmentation import Augmentation
from emojax.models.inputs import TURNS, InputSpec
from emojax.storage.shards import Field


class StreamExample(NamedTuple):
    """A turn and one stream's values for it, limited to `Stream.max_rows` rows."""

    turn: Utterance
    values: Any


@dataclass(frozen=True)
class StreamContext:
    """The argument of a registered stream factory."""

    settings: FeatureSettings
    model: ModelSettings
    model_directory: Path | None = None
    """Set when a saved model is loaded. Pretrained files must then match `references`."""
    references: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The saved result of `Stream.get_references`, by stream name."""

    def get_encoder_name(self, key: str) -> str:
        """The value of `features.<key>`. Raises `UserError` if it is empty."""
        if not (name := getattr(self.settings, key)):
            raise UserError(f"This model needs features.{key}: the name or the path of a pretrained encoder.")
        return name

    def open_hub_encoder(self, key: str, stream_name: str) -> ModelFiles:
        """The Hugging Face checkpoint that `features.<key>` names, or the one that the saved stream references."""
        if self.model_directory is None:
            return open_model(self.get_encoder_name(key))
        reference = self.references[stream_name]
        return open_model(reference["name"], reference["sha256"], model_directory=self.model_directory)


class Stream(ABC):
    """`extract` depends only on the turn, so shards can cache it. Whatever depends on the split belongs in `fit`."""

    name: str
    level: str
    """One of the levels in `models.inputs`. Audio streams must use `FRAMES`, and text streams must not."""
    field: Field
    """The stored type of one turn's values: one vector at the turn level, and a sequence of rows at any other."""
    cache_key: str
    """The extractor's version and settings. A different value invalidates the cached shards."""
    storage_name = ""
    """The name of the shards, if different from `name`. Streams with the same value share their records."""
    per_shard = 4096
    """Turns per shard, which is the most that an interrupted extraction loses."""
    runs_on_device = False
    """If true, `extract` is called concurrently from one thread per device, and keeps its encoder in a `PerDevice`."""
    max_rows = 1
    """The maximum rows per turn in one forward pass."""
    windowed = False
    """Whether evaluation and prediction split a longer turn into windows. If false, it is truncated."""
    max_dialogue_rows = 0
    """The maximum rows per dialogue in one forward pass, or 0 for no limit."""
    uses_transformer = False
    """Whether the model applies a transformer to the rows. If true, prediction uses finer shape buckets."""
    min_bucket_rows = 64
    """The smallest shape bucket. A smaller one would save too little time to justify its compilation."""
    max_step_rows = 2**17
    """The approximate limit on rows per step for `train.batch_size=auto`, which bounds memory use."""
    compile_cost_rows = 75_000
    """The number of rows whose training time equals the time to compile the step for another shape."""
    licence = ""
    """Terms that apply to a model trained on this stream."""

    def get_input_key(self, turn: Utterance) -> str:
        """A string that identifies everything that `extract` reads of `turn`. It is hashed into the shards' key."""
        return turn.text

    @abstractmethod
    def extract(self, turns: Sequence[Utterance]) -> Iterable[Any]:
        """Yield the values of each turn, with the type given by `field`."""

    @abstractmethod
    def encode(self, examples: Sequence[StreamExample]) -> np.ndarray:
        """The model input for zero or more turns, concatenated along the first axis."""

    def encode_dialogues(self, dialogues: Sequence[Sequence[StreamExample]]) -> np.ndarray:
        return self.encode([example for dialogue in dialogues for example in dialogue])

    @abstractmethod
    def get_input_spec(self) -> InputSpec:
        """Describe the output of `encode`. Valid after `fit` or `load`."""

    def fit(self, training: Iterable[StreamExample]) -> None:  # noqa: B027
        """Compute the state that `encode` needs, such as a vocabulary, from the training split."""

    def extend(self, training: Iterable[StreamExample]) -> None:  # noqa: B027
        """Replaces `fit` for `train.start_from`. It may add to the loaded state, but must not change it."""

    def save(self, directory: Path) -> None:  # noqa: B027
        """Write the fitted state into a saved model's directory."""

    def load(self, directory: Path) -> None:  # noqa: B027
        """Restore the state that `save` wrote."""

    def get_truncation_mask(
        self, turns: Sequence[Utterance], row_counts: Int[np.ndarray, " turns"]
    ) -> Bool[np.ndarray, " turns"]:
        """Which of `turns`, whose records have `row_counts` rows, are truncated."""
        return (row_counts > self.max_rows) & (self.level != TURNS and not self.windowed)

    def warm_up(self) -> None:  # noqa: B027
        """Load any encoder, and compile every program that `extract` can need."""

    def load_pretrained(self) -> Float32[np.ndarray, "vocabulary width"] | CheckpointReader | None:
        """The initial values of the model's parameters for this stream: an embedding table or a checkpoint."""
        return None

    def with_augmentation(self, augmentation: Augmentation) -> "Stream":
        """A stream that extracts from augmented audio, or this stream if it does not support augmentation."""
        return self

    def for_prediction(self) -> "Stream":
        """The stream that extracts from a trained model's input, if that differs from its training data's."""
        return self

    def get_references(self) -> dict[str, str]:
        """The `name` and `sha256` of the pretrained files that the stream reads, if any."""
        return {}

    def copy_pretrained_files(self, directory: Path) -> None:  # noqa: B027
        """Copy the pretrained files into a saved model's directory, which is searched first when it is loaded."""


class HubEncoderStream(Stream):
    """Base class of the streams that read a Hugging Face checkpoint."""

    files: ModelFiles
    extra_files: tuple[str, ...] = ()
    """The files that the stream needs besides the checkpoint's config and weights."""

    def get_references(self) -> dict[str, str]:
        return {"name": self.files.name, "sha256": self.files.revision}

    def copy_pretrained_files(self, directory: Path) -> None:
        self.files.copy_into(directory, *self.extra_files)
