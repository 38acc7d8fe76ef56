"""The type and range of every config key, and the registry of models."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializeAsAny,
    ValidationError,
    WrapValidator,
    model_validator,
)

from emojax.config.registry import STREAMS, StreamEntry, list_encoder_keys
from emojax.errors import UserError

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
LayerWidth = Annotated[int, Field(ge=1, le=8192)]
PositiveFloat = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["float32", "tensorfloat32", "bfloat16"]
MetricName = Literal["uwa", "wa", "weighted_f1", "macro_f1", "micro_f1"]
HiGRUVariant = Literal["higru", "higru-f", "higru-sf"]
AugmentationKind = Literal["mixed", "noise", "slower", "faster", "telephone"]
ContextMode = Literal["whole", "past"]
"""Bidirectional or causal."""
Modalities = frozenset[Literal["text", "audio", "context"]]


def _parse_list(value: object) -> object:
    """Parse a flag value of the form `joy,anger` or, as ml_collections writes it, `('joy', 'anger')`."""
    if not isinstance(value, str):
        return value
    items = value[1:-1] if value[:1] + value[-1:] in ("()", "[]") else value
    return [item.strip().strip("'\"") for item in items.split(",") if item.strip()]


def _join_names(value: object) -> object:
    names = _parse_list(value)
    return ",".join(dict.fromkeys(map(str, names))) if isinstance(names, list | tuple) else value


def _parse_sweep(value: object) -> object:
    """Parse a flag value of the form `KEY=a,b;KEY=[c,d],[e]`, where brackets enclose a value that is a list."""
    if isinstance(value, Mapping):
        return list(value.items())
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(";") if pair.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("write it as KEY=VALUE,VALUE")
    return [(key.strip(), [item.strip() for item in re.split(r",(?![^\[]*])", items)]) for key, _, items in pairs]


def parse_column_mapping(pairs: Sequence[str]) -> dict[str, str]:
    """Convert `("text=Message",)` to `{"text": "Message"}`. Raises `UserError` for an item without `=`."""
    if invalid := [pair for pair in pairs if "=" not in pair]:
        raise UserError(f"Name a column as in text=Message, not {invalid[0]!r}.")
    return {field.strip(): column.strip() for field, _, column in (pair.partition("=") for pair in pairs)}


def _parse_auto(value: object, validate_int: Callable[[object], int]) -> int:
    return 0 if value == "auto" else validate_int(value)


PositiveIntOrAuto = Annotated[PositiveInt, WrapValidator(_parse_auto), PlainSerializer(lambda count: count or "auto")]
"""`auto` is stored as 0 until it is resolved from the dataset size or the hardware."""
NameList = Annotated[tuple[str, ...], BeforeValidator(_parse_list)]
CommaSeparatedNames = Annotated[str, BeforeValidator(_join_names)]
"""A list stored as `a,b`. Keys that once held one name use it, so that stored configs and fingerprints stay valid."""
SweepSpec = Annotated[
    tuple[tuple[str, Annotated[tuple[Any, ...], Field(min_length=1)]], ...], BeforeValidator(_parse_sweep)
]
"""Pairs of a config key and the values to try."""


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataSettings(Settings):
    corpus: str = ""
    path: str = ""
    columns: NameList = ()
    classes: NameList = ()
    class_map: NameList = ()
    background: str = ""
    protocol: str = ""
    folds: Annotated[int, Field(ge=2)] = 5
    fold: Annotated[int, Field(ge=0)] = 0
    test_corpus: str = ""
    test_path: str = ""
    extra_corpus: CommaSeparatedNames = ""
    skip_bad_clips: bool = False
    only_transcribed_by: str = ""

    @property
    def extra_corpus_names(self) -> list[str]:
        return self.extra_corpus.split(",") if self.extra_corpus else []


class FeatureSettings(Settings):
    model_config = ConfigDict(extra="allow")  # Only for encoder keys: see `_add_encoder_keys`.

    glove: str = ""
    tune_glove: bool = False
    elmo: str = ""
    deepmoji: str = ""
    text_encoder: str = ""
    speech_encoder: str = ""
    speech_layers: Annotated[tuple[PositiveInt, ...], BeforeValidator(_parse_list)] = ()
    precision: Precision = "float32"
    detect_speech: bool = True
    augment: Annotated[tuple[AugmentationKind, ...], BeforeValidator(_parse_list)] = ()
    mixed_copies: Annotated[int, Field(ge=1, le=16)] = 2
    noise: str = ""
    max_tokens: Annotated[int, Field(ge=4, le=512)] = 256
    max_words: Annotated[int, Field(ge=1, le=1024)] = 50
    embedding_width: LayerWidth = 300
    min_count: PositiveInt = 2
    max_vocabulary: PositiveInt = 50_000
    acoustics: Literal["pyaudio", "egemaps"] = "pyaudio"
    max_seconds: Annotated[float, Field(ge=0.1, le=120)] = 7.5
    normalisation: Literal["training", "neutral"] = "training"
    neutral_label: str = "neutral"
    transcripts: Annotated[str, Field(min_length=1)] = "auto"
    whisper: str = "openai/whisper-base"
    language: str = ""
    requests_per_minute: PositiveFloat = 60.0

    @model_validator(mode="before")
    @classmethod
    def _add_encoder_keys(cls, values: Any) -> Any:
        """Give each registered encoder a key that defaults to "", and reject any other undeclared key."""
        if not isinstance(values, Mapping):
            return values
        values = dict.fromkeys(list_encoder_keys(), "") | dict(values)
        for key in values.keys() - {*cls.model_fields, *list_encoder_keys()}:
            raise ValidationError.from_exception_data(
                cls.__name__, [{"type": "extra_forbidden", "loc": (key,), "input": values[key]}]
            )
        return values

    def needs_enrolment(self, model: "BaseModelSettings") -> bool:
        return self.normalisation == "neutral" and "audio" in model.modalities


class BaseModelSettings(Settings):
    """A model's registry entry: its class variables declare the model, and its fields are the `model.*` keys.

    Every field except `name` and `inputs` is passed to the model's constructor by keyword.
    """

    architecture: ClassVar[str]
    """The `nnx.Module`, as `module:Class`."""
    streams: ClassVar[tuple[str, ...]]
    """Keys of `registry.STREAMS`, in the order of the model's inputs."""
    uses_context: ClassVar[bool]
    """Whether the input is a dialogue. If false, each turn is classified separately."""
    accepts_auxiliary_streams: ClassVar[bool] = False

    if TYPE_CHECKING:
        name: str  # Each subclass declares this field itself, which keeps the order of serialised keys.

    @classmethod
    def list_supported_streams(cls) -> list[StreamEntry]:
        """The declared streams, followed by the auxiliary streams of the same modalities if the model accepts them."""
        declared = [STREAMS[name] for name in cls.streams]
        modalities = {entry.modality for entry in declared if cls.accepts_auxiliary_streams}
        auxiliary = [entry for entry in STREAMS.values() if entry.is_auxiliary and entry.modality in modalities]
        return list(dict.fromkeys([*declared, *auxiliary]))

    @property
    def modalities(self) -> Modalities:
        """The modalities of the declared streams, restricted by `model.inputs` if the model has that key."""
        declared = frozenset(STREAMS[name].modality for name in self.streams)
        enabled: Modalities = frozenset(name for name in declared if name in getattr(self, "inputs", declared))
        return enabled | {"context"} if self.uses_context else enabled

    @property
    def is_fine_tuned(self) -> bool:
        return getattr(self, "tuned_layers", 0) > 0

    @property
    def is_causal(self) -> bool:
        """Whether a turn's probabilities are independent of later turns."""
        return not self.uses_context or getattr(self, "context", "") == "past"


MODELS: dict[str, type[BaseModelSettings]] = {}
"""Each model's settings class, by `model.name`."""

_ModelT = TypeVar("_ModelT", bound=BaseModelSettings)


def register_model(settings_class: type[_ModelT]) -> type[_ModelT]:
    """Class decorator that adds an entry to `MODELS`. Raises `ValueError` if it is incomplete or a duplicate."""
    name = settings_class.model_fields["name"].default
    if name in MODELS:
        raise ValueError(f"A model named {name!r} is already registered.")
    if missing := [key for key in ("architecture", "streams", "uses_context") if not hasattr(settings_class, key)]:
        raise ValueError(f"{settings_class.__name__} must declare {', '.join(missing)}.")
    if not settings_class.streams or not set(settings_class.streams) <= STREAMS.keys():
        raise ValueError(f"{settings_class.__name__}.streams is {settings_class.streams}. Choose from {list(STREAMS)}.")
    MODELS[name] = settings_class
    return settings_class


def _parse_model_settings(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    if (name := str(value.get("name"))) not in MODELS:
        raise ValueError(f"model.name is {name!r}, but the registered models are {', '.join(MODELS)}")
    return MODELS[name].model_validate(value)


ModelSettings = Annotated[SerializeAsAny[BaseModelSettings], BeforeValidator(_parse_model_settings)]
"""The settings of any registered model. As a pydantic field, it selects the class by `name`."""


@register_model
class CADSettings(BaseModelSettings):
    architecture = "emojax.models.cad:CAD"
    streams = ("words",)
    uses_context = True
    accepts_auxiliary_streams = True

    input_dropout: Probability = 0.0
    name: Literal["cad"] = "cad"
    word_hidden: LayerWidth = 300
    dialogue_hidden: LayerWidth = 300
    dropout: Probability = 0.5


@register_model
class HiGRUSettings(BaseModelSettings):
    architecture = "emojax.models.higru:HiGRU"
    streams = ("words",)
    uses_context = True

    input_dropout: Probability = 0.0
    name: Literal["higru"] = "higru"
    variant: HiGRUVariant = "higru-sf"
    word_hidden: LayerWidth = 300
    dialogue_hidden: LayerWidth = 300
    head: LayerWidth = 100
    dropout: Probability = 0.5


@register_model
class SpeechLSTMSettings(BaseModelSettings):
    architecture = "emojax.models.speech_lstm:SpeechLSTM"
    streams = ("acoustics", "words")
    uses_context = False

    inputs: Literal["audio", "text", "audio+text"] = "audio+text"
    input_dropout: Probability = 0.0
    name: Literal["speech_lstm"] = "speech_lstm"
    first_hidden: LayerWidth = 256
    second_hidden: LayerWidth = 128
    head: LayerWidth = 64
    recurrent_dropout: Probability = 0.3
    stream_dropout: Probability = 0.1


@register_model
class DialogueSettings(BaseModelSettings):
    architecture = "emojax.models.dialogue:Dialogue"
    streams = ("dialogue_tokens",)
    uses_context = True

    name: Literal["dialogue"] = "dialogue"
    context: ContextMode = "whole"
    tuned_layers: NonNegativeInt = 8
    dropout: Probability = 0.1


@register_model
class SpeechSettings(BaseModelSettings):
    architecture = "emojax.models.speech:Speech"
    streams = ("speech_states", "text_states")
    uses_context = False

    inputs: Literal["audio", "audio+text"] = "audio"
    name: Literal["speech"] = "speech"
    tuned_layers: NonNegativeInt = 0
    dropout: Probability = 0.5
    stream_dropout: Probability = 0.15


@register_model
class ConversationSettings(BaseModelSettings):
    architecture = "emojax.models.conversation:Conversation"
    streams = ("speech_states", "text_states")
    uses_context = True

    name: Literal["conversation"] = "conversation"
    context: ContextMode = "whole"
    tuned_layers: NonNegativeInt = 0
    hidden: LayerWidth = 128
    dropout: Probability = 0.5
    stream_dropout: Probability = 0.1
    dialogue_stream_dropout: Probability = 0.15


class TrainSettings(Settings):
    start_from: str = ""
    epochs: PositiveIntOrAuto = 50
    least_steps: PositiveInt = 200
    batch_size: PositiveIntOrAuto = 1
    accumulate: Annotated[int, Field(ge=1, le=1024)] = 1
    even_batches: bool = False
    learning_rate: PositiveFloat = 2.5e-4
    pretrained_rate_factor: PositiveFloat = 1.0
    new_rate_factor: PositiveFloat = 1.0
    schedule: Literal["halving", "linear"] = "halving"
    halve_every: PositiveInt = 15
    warm_up: Probability = 0.0
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    clip_norm: PositiveFloat = 5.0
    average_epochs: Annotated[float, Field(ge=0)] = 0.0
    class_weight_power: Annotated[float, Field(ge=0, le=1)] = 0.75
    balance: Literal["weights", "logits"] = "weights"
    vote_power: Annotated[float, Field(ge=0, le=10)] = 0.0
    label_smoothing: Probability = 0.0
    select_by: MetricName = "uwa"
    keep: Literal["best", "last"] = "best"
    patience: PositiveInt = 10
    precision: Precision = "float32"
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0


class Arm(Settings):
    """One experimental condition of a study, and one row of its table."""

    name: Annotated[str, Field(min_length=1)]
    config: str = ""
    """The base config, as `FILE[:VARIANT]`. The default is the study's config."""
    settings: dict[str, Any] = {}
    published: dict[MetricName, float] = {}
    compare_with: str = ""
    cloud: Literal["", "google", "wit"] = ""
    """The service that this arm sends audio to. The arm runs only if `study.cloud` names it."""


class StudySettings(Settings):
    seeds: Annotated[int, Field(ge=1, le=1000)] = 3
    sweep: SweepSpec = ()
    workers: PositiveIntOrAuto = 0
    together: PositiveIntOrAuto = 0
    title: str = ""
    description: str = ""
    arms: tuple[Arm, ...] = ()
    only: NameList = ()
    cloud: Annotated[tuple[Literal["google", "wit"], ...], BeforeValidator(_parse_list)] = ()


class Config(Settings):
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: DataSettings = DataSettings()
    features: FeatureSettings = Field(default_factory=FeatureSettings)
    model: ModelSettings
    train: TrainSettings = TrainSettings()
    study: StudySettings = StudySettings()
