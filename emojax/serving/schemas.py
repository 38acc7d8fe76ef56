"""Request and response models. Their fields, docstrings and descriptions make the OpenAPI document."""

import json
from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, FailFast, Field

from emojax.features.speakers import MAX_SPEAKERS
from emojax.serving.limits import Limits


def _validate_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the string has a lone surrogate, as when text is truncated inside an emoji") from None
    return text


def _validate_prior_weight(weight: float) -> float:
    if weight and not 1e-100 <= weight <= 1e100:  # Ratios of weights must neither overflow nor underflow.
        raise ValueError("a weight must be 0, or from 1e-100 to 1e100")
    return weight


def _parse_form_prior(prior: Any) -> Any:
    if not (isinstance(prior, str) and prior.lstrip().startswith("{")):
        return prior
    try:
        return json.loads(prior)
    except (ValueError, RecursionError):
        raise ValueError('weights must be a JSON object, such as {"joy": 1, "neutral": 4}') from None


TextField = Annotated[str, AfterValidator(_validate_unicode)]
PriorWeight = Annotated[float, Field(strict=True, ge=0), AfterValidator(_validate_prior_weight)]
PriorField = Literal["equal", "training"] | dict[str, PriorWeight]
ConfidenceField = Annotated[float, Field(ge=0, le=1)]

_PRIOR = "The class prior: equal, training, or a JSON object with a weight for each class."
_MIN_CONFIDENCE = "A turn whose highest probability is below this is marked as abstained."


class _BaseSchema(BaseModel):
    def __init_subclass__(cls, schema_name: str = "") -> None:
        """`schema_name` is the public name in the OpenAPI document, which Pydantic takes from the class's name."""
        super().__init_subclass__()
        cls.__name__ = cls.__qualname__ = schema_name or cls.__name__


class _BaseRequest(_BaseSchema):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class RequestTurn(_BaseRequest, schema_name="Turn"):
    text: TextField
    speaker: TextField | None = None


_TEXT_TO_TURN = BeforeValidator(
    lambda turn: {"text": turn} if isinstance(turn, str) else turn, json_schema_input_type=str | RequestTurn
)
DialogueField = Annotated[list[Annotated[RequestTurn, _TEXT_TO_TURN]], FailFast()]


class RequestOptions(_BaseRequest):
    prior: PriorField | None = Field(None, description=_PRIOR)
    min_confidence: Annotated[ConfidenceField, Field(strict=True)] | None = Field(None, description=_MIN_CONFIDENCE)


class PredictRequest(RequestOptions, schema_name="OneDialogue"):
    turns: DialogueField = Field(
        description="In spoken order.", examples=[["We won!", {"text": "Oh no.", "speaker": "Bo"}]]
    )


class PredictManyRequest(RequestOptions, schema_name="ManyDialogues"):
    dialogues: Annotated[list[DialogueField], FailFast()] = Field(examples=[[["We won!", "Oh no."], ["Hello."]]])


class ChatRequest(RequestOptions, schema_name="Chat"):
    text: TextField = Field(description="A typed or copied chat log.", examples=["Ann: We won!\nBo: Oh no."])


class _FormOptions(RequestOptions):
    """Parses the options from strings."""

    prior: Annotated[PriorField | None, BeforeValidator(_parse_form_prior, json_schema_input_type=str)] = Field(
        None, description=_PRIOR
    )
    min_confidence: ConfidenceField | None = Field(None, description=_MIN_CONFIDENCE)


class ClipsForm(_FormOptions, schema_name="Clips"):
    audio: list[UploadFile] = Field(description="One clip, or a clip for each turn of one dialogue, in spoken order.")
    text: list[TextField] = Field([], description="Each clip's transcript. A clip with an empty one is transcribed.")
    speaker: list[TextField] = Field([], description="Each clip's speaker.")


class TimelineForm(_FormOptions, schema_name="Recording"):
    audio: UploadFile
    turns: UploadFile | None = Field(None, description="The turns' times, as RTTM, SRT or WebVTT.")
    channels: bool = Field(False, description="Treat each channel as a speaker.")
    speakers: int | None = Field(
        None,
        ge=1,
        le=MAX_SPEAKERS,
        description="The number of speakers, without `turns` or `channels`. Default: estimated.",
    )


class ResponseTurn(_BaseSchema, schema_name="Emotion"):
    """One turn's most probable class, and the probability of each."""

    text: str = Field(description="The turn's text, as sent or transcribed.")
    label: str = Field(description="Empty if the turn has no text and no speech. `note` then says why.")
    probabilities: dict[str, float] = Field(description="Empty if `label` is.")
    note: str = Field(description='Which input the model lacked, such as "no speech".')
    abstained: bool | None = Field(description="Null unless there is a minimum confidence.")
    cut: bool = Field(description="Whether the turn was truncated to the model's maximum length.")


class PredictResponse(_BaseSchema, schema_name="Emotions"):
    turns: list[ResponseTurn]


class PredictManyResponse(_BaseSchema, schema_name="ManyEmotions"):
    dialogues: list[list[ResponseTurn]]


class ChatResponseTurn(ResponseTurn, schema_name="ChatEmotion"):
    speaker: str = Field(description="Empty if the chat names none.")


class ChatResponse(_BaseSchema, schema_name="ChatEmotions"):
    turns: list[ChatResponseTurn]
    warnings: list[str]


class TimelineResponseTurn(ResponseTurn, schema_name="TimedEmotion"):
    start: float
    end: float
    speaker: str
    error: str = Field(description="Why the turn could not be read. Its label and probabilities are then empty.")


class TimelineResponse(_BaseSchema, schema_name="Timeline"):
    recording: str = Field(description="The upload's name.")
    seconds: float
    classes: list[str]
    turns: list[TimelineResponseTurn]
    warnings: list[str]


class ModelResponse(_BaseSchema, schema_name="Model"):
    architecture: str
    classes: list[str]
    reads: list[Literal["audio", "context", "text"]] = Field(description="The network's input modalities.")
    accepts: list[Literal["text", "clips", "recordings"]] = Field(description="The supported kinds of request.")
    transcripts: str | None = Field(description="What transcribes audio: whisper on the server, or a cloud service.")
    prior: str | dict[str, float] = Field(description="The default prior.")
    min_confidence: float | None
    limits: Limits


class HealthResponse(_BaseSchema, schema_name="Health"):
    status: Literal["ready"]


class ErrorResponse(_BaseSchema, schema_name="Refusal"):
    error: str = Field(description="The cause, and what to do about it.")
