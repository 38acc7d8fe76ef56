"""Settings that the bundled configs share: each paper's recipe, and each corpus's classes and metric."""

from typing import Any

from ml_collections import ConfigDict

from emojax.config.schema import Config, ConversationSettings, ModelSettings, SpeechLSTMSettings, SpeechSettings
from emojax.errors import UserError

_EMOTIONLINES = {"data.classes": ("anger", "joy", "neutral", "sadness")}
# F1 rewards the frequent classes, so these corpora are trained without class weights.
_SELECT_BY_F1 = {"train.select_by": "weighted_f1", "train.class_weight_power": 0.0}
DIALOGUE_CORPORA: dict[str, dict[str, Any]] = {
    "friends": _EMOTIONLINES,
    "emotionpush": _EMOTIONLINES,
    "meld": _SELECT_BY_F1,
    "emorynlp": _SELECT_BY_F1,
    "dailydialog": _SELECT_BY_F1 | {"train.select_by": "micro_f1", "data.background": "neutral"},
}
OTHER_HALF = {"friends": "emotionpush", "emotionpush": "friends"}
"""The other corpus of EmotionLines. The two have the same labels."""
TUNED_SCHEDULE = {"train.batch_size": 8, "train.learning_rate": 2e-3, "train.average_epochs": 2.0}
"""Chosen on Friends' validation set, where it beats the paper's schedule in half the time."""

_SPEECH_RECIPE = {
    "train.batch_size": 32,
    "train.learning_rate": 1e-3,
    "train.epochs": 100,
    "train.halve_every": 100,
    "train.patience": 20,
    "features.tune_glove": True,
    "features.embedding_width": 100,
    "study.seeds": 4,
}
_FOUR_CLASSES = {"data.classes": ("angry", "happy", "neutral", "sad")}
# These actors say the same few sentences in every emotion, so the text carries no information.
_FIXED_SENTENCES = {"model.inputs": "audio"}
SPEECH_CORPORA: dict[str, dict[str, Any]] = {
    "iemocap": _FOUR_CLASSES,
    "msp_improv": _FOUR_CLASSES,
    "meld": _SELECT_BY_F1 | {"data.corpus": "meld_clips"},
    "ravdess": _FIXED_SENTENCES,
    "emodb": _FIXED_SENTENCES,
    "nemo": _FIXED_SENTENCES,
    "crema_d": _FIXED_SENTENCES,
    "tess": _FIXED_SENTENCES,
}
_GLOVE_100D = {"features.glove": "glove.6B.100d"}
_LSTM_SETTINGS_BY_CORPUS = {
    "iemocap": _GLOVE_100D | {"features.normalisation": "neutral"},
    "msp_improv": _GLOVE_100D,
    "meld": _GLOVE_100D,
}
"""The LSTM settings for corpora with unconstrained text. The others use `_ACTED_SCHEDULE`."""
_ACTED_SCHEDULE = {
    "model.input_dropout": 0.3,
    "train.learning_rate": 3e-3,
    "train.average_epochs": 5.0,
    "train.patience": 15,
}
"""The LSTMs soon overfit the small corpora of fixed sentences. Chosen on RAVDESS's validation actors."""

TO_THE_END = {
    "train.epochs": "auto",
    "train.batch_size": "auto",
    "train.schedule": "linear",
    "train.warm_up": 0.1,
    "train.average_epochs": 0.0,
    "train.keep": "last",
}
"""For models on pretrained encoders: automatic epochs and batch size, with linear warm-up and decay to zero."""
_WHISPER_RECIPE = TO_THE_END | {
    "features.speech_encoder": "openai/whisper-small",
    "features.text_encoder": "FacebookAI/roberta-base",
    "features.max_seconds": 15.0,
    "features.augment": ("mixed",),
    "train.least_steps": 500,
    "train.learning_rate": 3e-3,
    "train.pretrained_rate_factor": 0.03,
    "train.label_smoothing": 0.1,
    "train.class_weight_power": 1.0,
}


def dialogue_config(model: ModelSettings, corpus: str) -> ConfigDict:
    """The dialogue paper's recipe for `model` on a corpus; with no corpus, on the sample or the user's manifest."""
    return _build_config(model, corpus, _get_variant(DIALOGUE_CORPORA, corpus) if corpus else TUNED_SCHEDULE)


def speech_config(corpus: str) -> ConfigDict:
    """The speech paper's model and recipe on a corpus; with no corpus, on the sample or the user's manifest."""
    settings = (
        _get_variant(SPEECH_CORPORA, corpus) | _LSTM_SETTINGS_BY_CORPUS.get(corpus, _ACTED_SCHEDULE) if corpus else {}
    )
    return _build_config(SpeechLSTMSettings(), corpus, _SPEECH_RECIPE | settings)


def voice_config(model: SpeechSettings | ConversationSettings, corpus: str) -> ConfigDict:
    """The recipe of the Whisper-based models. `speech.py` also reads text, except on corpora of fixed sentences."""
    if isinstance(model, ConversationSettings):
        corpora = {name: SPEECH_CORPORA[name] for name in ("iemocap", "meld")}
    else:
        corpora = {name: {"model.inputs": "audio+text"} | settings for name, settings in SPEECH_CORPORA.items()}
    return _build_config(model, corpus, _WHISPER_RECIPE | (_get_variant(corpora, corpus) if corpus else {}))


def speech_study(corpus: str) -> ConfigDict:
    """The base of the speech paper's studies, with its normalisation. `manifest` is the sample or the user's data."""
    if corpus == "manifest":
        return speech_config("")
    config = speech_config(corpus)
    config.features.normalisation = "neutral"
    return config


def _get_variant(corpora: dict[str, dict[str, Any]], corpus: str) -> dict[str, Any]:
    if corpus not in corpora:
        raise UserError(f"This config has no variant {corpus!r}. Its variants are {', '.join(corpora)}.")
    return corpora[corpus]


def _build_config(model: ModelSettings, corpus: str, settings: dict[str, Any]) -> ConfigDict:
    config = ConfigDict(Config(model=model).model_dump(), type_safe=False)  # The schema checks types.
    config.update_from_flattened_dict({"data.corpus": corpus} | settings)
    return config
