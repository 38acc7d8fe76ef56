"""The model card. It is distributed with the model, so it holds only counts and class names from the data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from emojax.artifacts.model_card import DATA_HEADING, TITLE_PREFIX, format_code_block, remove_corpus_names
from emojax.config.schema import Config
from emojax.corpora import summarise_corpus
from emojax.inference.predictor import Predictor
from emojax.scoring.calibration import CALIBRATION_MEASURE
from emojax.scoring.formatting import SCORE_NAMES, format_metrics
from emojax.scoring.metrics import UNSCORED
from emojax.training.data import LabelledData, uses_sample
from emojax.training.fold_data import PreparedFeatures
from emojax.training.run_record import list_model_notes


def render_model_card(
    model: Predictor, config: Config, prepared: PreparedFeatures, record: Mapping[str, Any], metrics: Mapping[str, Any]
) -> str:
    """Markdown. `record` and `metrics` are the contents of `run.json` and `metrics.json`."""
    train_settings = config.train.model_dump(exclude={"checkpoint_seconds", "start_from"})
    settings = config.model.model_dump() | train_settings | {"seed": config.seed}
    references = filter(None, (stream.get_references() for stream in model.streams))
    pretrained = dict.fromkeys(f"{reference['name']} ({reference['sha256']})" for reference in references)
    settings |= {
        **{key: record[key] for key in ("epochs", "batch_size")},
        "streams": ", ".join(stream.name for stream in model.streams),
        "pretrained": ", ".join(pretrained) or "nothing",
    }
    example = "CLIP.wav" if "audio" in config.model.modalities else '--text="We won!" --text="Oh no."'
    if config.features.needs_enrolment(config.model):
        example += " --enrol=NEUTRAL_CLIPS"
    averaging = "a moving average up to" if config.train.average_epochs else "from"
    metric_name = SCORE_NAMES[config.train.select_by]
    selection = f"the best by validation {metric_name}" if config.train.keep == "best" else "the last"
    has_vocabulary = any(spec.vocabulary for spec in model.network.inputs)
    vocabulary_note = " The learned vocabulary lists words of the training text." * has_vocabulary
    return f"""\
{TITLE_PREFIX} {config.model.name} model

It gives each turn a probability for each class, from the turn's {" and ".join(sorted(config.model.modalities))}.

    python -m emojax.predict --model=THIS_FOLDER {example}

{DATA_HEADING}

{format_code_block([*_summarise_counts(config, prepared.data), *list_model_notes(config, prepared)])}

## Training

The weights are {averaging} epoch {record["best_epoch"]}, {selection}.
Probabilities assume the `{model.priors.default}` prior unless another is given. They are calibrated under that prior
by a temperature of {model.priors.temperature:.2f}, fitted on the validation turns, which changes no predicted class.

{format_code_block([f"{key}: {value}" for key, value in settings.items()])}

## Scores

In percent, from one run. Calibration error is the {CALIBRATION_MEASURE}.

{format_code_block([remove_corpus_names(record["protocol"]), "", format_metrics(metrics)])}

## Limits

Emotion labels record how a turn was perceived, not what its speaker felt. Scores on other people, topics or languages
may be far lower. The licences of the training data and of any pretrained weights may limit how this model is used, and
some uses of emotion recognition are regulated.{vocabulary_note}
"""


def _summarise_counts(config: Config, data: LabelledData) -> list[str]:
    """The corpus summary, with its file name and its unscored labels anonymised."""
    settings = config.data
    name = settings.corpus or ("bundled sample" if uses_sample(settings) else "own data")
    name = " + ".join([name, *settings.extra_corpus_names])
    if settings.test_corpus or settings.test_path:
        name += f", tested on {settings.test_corpus or 'other data'}"
    turns = tuple(
        replace(turn, label="other labels") if turn.label and class_id == UNSCORED else turn
        for turn, class_id in zip(data.corpus.turns, data.labels, strict=True)
    )
    return summarise_corpus(replace(data.corpus, name=name, turns=turns), data.classes, data.audio_seconds)
