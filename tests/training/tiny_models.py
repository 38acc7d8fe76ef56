"""Settings for a tiny version of every model, and a run's first `StepRequest`."""

from contextlib import closing

from emojax.config.loading import load_config
from emojax.runtime.devices import create_data_mesh
from emojax.runtime.process_group import SINGLE_PROCESS
from emojax.storage.workdir import Workdir
from emojax.training.experiment import train_or_resume
from emojax.training.fold_data import FoldData
from tests.encoders.seeded_bert import write_bert
from tests.encoders.seeded_whisper import write_whisper
from tests.runs import TINY_SPEECH, TINY_TEXT, read_rows, write_rows

MODELS = "cad", "higru", "speech_lstm", "dialogue", "speech", "conversation"


def write_tiny_settings(directory, tones):
    """Writes a manifest and encoders to `directory`, and returns each model's overrides."""
    rows = [row | {"dialogue": index // 6} for index, row in enumerate(read_rows(tones))]
    data = {"data.path": str(write_rows(directory / "calls.csv", rows))}
    text = {"features.text_encoder": str(write_bert(directory / "roberta"))}
    speech = data | text | {"features.speech_encoder": str(write_whisper(directory / "whisper"))}
    speech |= {"features.detect_speech": False, "features.augment": ()}  # The clips are tones.
    return {
        "cad": TINY_TEXT,
        "higru": TINY_TEXT,
        "speech_lstm": TINY_SPEECH | data,
        "dialogue": text | {"model.tuned_layers": 1, "train.precision": "float32"},
        "speech": speech | {"model.tuned_layers": 1},
        "conversation": speech | {"model.hidden": 8},
    }


def get_first_request(model, settings, workdir):
    config = load_config(model, settings | {"train.batch_size": 8})
    fold = FoldData(config, create_data_mesh(), SINGLE_PROCESS)
    with closing(train_or_resume(config, fold, Workdir(workdir))) as training:
        return next(training)
