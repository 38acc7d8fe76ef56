"""Emotion recognition for speech and conversation.

Importing this package is fast: JAX is imported when a model is first trained or loaded. Invalid input to any of these
functions raises `UserError`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.runtime.malloc import configure_malloc

if TYPE_CHECKING:
    from emojax.inference.predictor import Predictor
    from emojax.studies.runner import FinishedStudy
    from emojax.training.experiment import FinishedRun

__all__ = ["UserError", "Utterance", "join_cluster", "load", "run_study", "train_model"]


def load(
    model_dir: str | Path,
    *,
    transcripts: str = "auto",
    whisper: str = "",
    precision: str = "",
    all_sounds: bool = False,
) -> "Predictor":
    """Loads a saved model, as in `load(DIR).predict(["We won!", "Oh no."])`.

    Args:
        model_dir: A model directory or a run directory, local or `gs://`.
        transcripts: The source of text for audio. "auto" transcribes locally the turns that have none.
        whisper: A Whisper model's name or directory, to transcribe with instead of the model's own.
        precision: The precision of matrix multiplications, such as "bfloat16". By default, the model's own.
        all_sounds: Classify any audible clip, without the voice detector, as for a model of laughs or cries.
    """
    from emojax.inference.saved_model import load_model

    configure_malloc()
    return load_model(model_dir, transcripts, whisper, precision, all_sounds)


def train_model(
    config: str | Path,
    workdir: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> "FinishedRun":
    """Trains, evaluates and saves a model, as `emojax train` does. An interrupted run resumes.

    Args:
        config: A config file or a bundled config's name, with an optional `:variant`.
        workdir: The run directory. By default, one under `runs/`.
        overrides: Settings by dotted key, such as `{"data.path": "chats.csv"}`. A manifest may be a data frame.
        overwrite: Replace result files that emojax did not write, but never an input or another experiment.
    """
    from emojax.config.loading import load_config
    from emojax.training.data_frames import store_data_frames

    settings = load_config(config, store_data_frames(config, overrides))
    configure_malloc()

    from emojax.storage.workdir import open_workdir
    from emojax.training.experiment import run_experiment

    return run_experiment(settings, open_workdir(workdir) if workdir else None, config, overwrite)


def run_study(
    config: str | Path,
    workdir: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> "FinishedStudy":
    """Trains every arm, fold and seed of a config and writes a report, as `emojax study` does.

    The arguments are those of `train_model`.
    """
    from emojax.studies.plan import plan_study
    from emojax.training.data_frames import store_data_frames

    plan = plan_study(config, store_data_frames(config, overrides))
    configure_malloc()

    from emojax.storage.workdir import open_workdir
    from emojax.studies.runner import run_plan

    return run_plan(plan, open_workdir(workdir) if workdir else None, overwrite)


def join_cluster(address: str, hosts: int | None = None, host: int | None = None) -> None:
    """Joins a multi-process training job, as `--cluster` does. Call it before anything uses JAX.

    Args:
        address: The coordinator's address, such as `node1:8476`, or `auto` on a TPU pod or under a scheduler.
        hosts: The number of processes.
        host: This process's index, from 0.
    """
    from emojax.runtime import cluster

    configure_malloc()
    cluster.join_cluster(address, hosts, host)
