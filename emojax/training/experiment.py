"""One run, from a config to an evaluated and saved model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from emojax.artifacts.json_files import read_json
from emojax.artifacts.run_files import METRICS_FILE, MODEL_DIRECTORY
from emojax.config.loading import get_config_name
from emojax.config.schema import Config, TrainSettings
from emojax.corpora import Split
from emojax.features.stream import Stream
from emojax.features.text.words import Words
from emojax.hashing import compute_json_digest
from emojax.inference.predictor import Predictor
from emojax.models.network import Network, Params
from emojax.runtime.cancellation import handle_sigterm
from emojax.runtime.compilation import enable_compilation_cache, ignore_cache_read_warnings
from emojax.runtime.devices import create_data_mesh, get_local_device_indices
from emojax.runtime.process_group import get_process_group
from emojax.scoring.priors import Priors
from emojax.storage.cache import translate_cache_errors
from emojax.storage.workdir import Workdir
from emojax.training.data import uses_sample, uses_speech_sample
from emojax.training.driver import TrainingGenerator, run_trainings
from emojax.training.finished_run import (
    complete_report,
    download_finished_run,
    has_predictions_and_model,
    load_finished_params,
)
from emojax.training.fold_data import FoldData
from emojax.training.loop import epoch_log, fit, make_divergence_error, select_epoch
from emojax.training.result_files import list_input_paths, read_finished_history
from emojax.training.run_directory import (
    RunFingerprint,
    compute_fingerprint,
    get_default_workdir,
    is_finished,
    lock_run_directory,
)
from emojax.training.run_record import list_notes
from emojax.training.run_results import compute_split_metrics, write_run_results
from emojax.training.sampler import TrainingBatches
from emojax.training.schedule import get_max_batch_size, resolve_auto_settings
from emojax.training.targets import compute_loss_targets
from emojax.training.warm_start import init_params, init_transcriber

log = logging.getLogger("emojax")


@dataclass(frozen=True)
class FinishedRun:
    """`storage` is the run's directory or bucket, and `metrics` is the content of its `metrics.json`."""

    storage: Workdir
    metrics: dict[str, Any]

    @property
    def workdir(self) -> Path:
        """For a run in a bucket, its local mirror."""
        return self.storage.path

    @property
    def model_dir(self) -> Path:
        return self.workdir / MODEL_DIRECTORY


def run_experiment(config: Config, workdir: Workdir | None, source: str | Path, overwrite: bool = False) -> FinishedRun:
    """Train on every device of every host. `source` is the name or path that `config` was loaded from.

    `workdir` defaults to a directory under `runs/`. `overwrite` allows replacing result files that were edited.
    """
    process_group = get_process_group()
    with handle_sigterm(), translate_cache_errors(), ignore_cache_read_warnings():
        fold = FoldData(config, create_data_mesh(), process_group)
        if workdir is None:
            fingerprint = compute_fingerprint(config, fold.data, fold.streams)
            workdir = get_default_workdir(get_config_name(source), fold.data.corpus.name, fingerprint)
        workdir = replace(workdir, overwrite=overwrite, inputs=list_input_paths(source, [config]))
        (run,) = run_trainings([train_or_resume(config, fold, workdir)])
    return run


def train_or_resume(
    config: Config, fold: FoldData, workdir: Workdir, study_workdir: Workdir | None = None
) -> TrainingGenerator[FinishedRun]:
    """One run, for `run_trainings` to drive. For a finished run, only missing files are written."""
    enable_compilation_cache()
    fingerprint, process_group = compute_fingerprint(config, fold.data, fold.streams), fold.process_group
    process_group.check_equal("settings or data", compute_json_digest([fingerprint, config.train.accumulate]))
    if not process_group.run_on_primary(lambda: is_finished(workdir, fingerprint)):
        yield from _train_and_evaluate(config, fold, fingerprint, workdir, study_workdir)
    elif not study_workdir:
        step = process_group.run_on_primary(lambda: download_finished_run(workdir))
        log.info("Resuming from step %d, where the run in %s finished: there is nothing left to do.", step, workdir)
    if uses_sample(config.data):
        log.warning(_format_sample_warning(config, fold.streams))
    return FinishedRun(workdir, process_group.run_on_primary(lambda: read_metrics(workdir)))


def read_metrics(workdir: Workdir) -> dict[str, Any]:
    workdir.download(METRICS_FILE)
    return read_json(workdir.path / METRICS_FILE, "Delete it, and the same command writes it again.")


def _train_and_evaluate(
    config: Config, fold: FoldData, fingerprint: RunFingerprint, workdir: Workdir, study_workdir: Workdir | None
) -> TrainingGenerator[None]:
    process_group = fold.process_group
    with lock_run_directory(workdir, fingerprint, process_group, in_study=bool(study_workdir)) as init_directory:
        if process_group.run_on_primary(lambda: has_predictions_and_model(workdir)):
            init_directory(config)
            process_group.run_on_primary(lambda: complete_report(workdir))
            return
        for line in (*fold.data.summarise(), f"Protocol: {fold.data.protocol}"):
            log.info("%s", line)
        for line in (*fold.data.corpus.notes, *fold.leakage):  # Before feature extraction, which can take hours.
            log.warning("%s", line)
        epoch_log.info("Run directory: %s", workdir)
        prepared = fold.prepare(study_workdir or workdir)
        for line in list_notes(config, prepared)[len(fold.data.corpus.notes) :]:
            log.warning("%s", line)
        init_directory(config)
        model, training_record = yield from _train(config, fold, workdir)
        logits = {split: _compute_split_logits(model, model.params, fold, split) for split in fold.evaluation_batches}
        priors = model.priors.calibrate(logits["validation"], prepared.data.get_labels("validation"))
        model = replace(model, priors=priors)
        process_group.run_on_primary(
            lambda: write_run_results(config, fold, model, logits, training_record, workdir, fingerprint)
        )


def _train(config: Config, fold: FoldData, workdir: Workdir) -> TrainingGenerator[tuple[Predictor, dict[str, Any]]]:
    """Returns the model with the selected epoch's parameters, and the training fields of `run.json`."""
    data, mesh, process_group = fold.prepared.data, fold.mesh, fold.process_group
    # Hosts whose batch shapes differ would deadlock.
    process_group.check_equal("features", compute_json_digest([fold.dialogues.row_counts.tolist()]))
    settings = _resolve_train_settings(config.train, fold)
    _log_devices(fold, settings)
    model = _init_model(config, fold)
    loss_targets, device_indices = compute_loss_targets(data, model.priors, settings), get_local_device_indices(mesh)
    batches = TrainingBatches(
        fold.dialogues, loss_targets, settings, config.seed, mesh.size, device_indices, fold.device_dataset
    )
    _ = fold.evaluation_batches  # Before the first step, so that their memory is counted.

    def validate(params: Params) -> dict[str, Any]:
        logits = _compute_split_logits(model, params, fold, "validation")
        return compute_split_metrics(model, logits, data.get_labels("validation"))

    if params := load_finished_params(model, workdir, process_group):
        history = process_group.run_on_primary(lambda: read_finished_history(workdir))
        log.info("Resuming from step %d, with the saved model: writing the run's missing files.", history[-1]["step"])
    else:
        params, history = yield from fit(model, batches, validate, settings, workdir, process_group)
    record = settings.model_dump(include={"epochs", "batch_size"})
    record |= {"best_epoch": select_epoch(history, settings) + 1, "history": history}
    return replace(model, params=params), record


def _resolve_train_settings(settings: TrainSettings, fold: FoldData) -> TrainSettings:
    dialogues = fold.dialogues
    unaugmented = range(len(dialogues) // dialogues.features.copy_count)
    target_turns = dialogues.get_turn_indices(unaugmented)[dialogues.get_target_mask(unaugmented)]
    labelled_turn_count = int(fold.prepared.data.has_label[target_turns].sum())
    resolved = resolve_auto_settings(settings, len(unaugmented), labelled_turn_count, get_max_batch_size(dialogues))
    if resolved != settings:
        log.info("For this much data: train.epochs=%d, train.batch_size=%d.", resolved.epochs, resolved.batch_size)
    return resolved


def _init_model(config: Config, fold: FoldData) -> Predictor:
    data, streams, features = fold.prepared.data, fold.prepared.features.streams, config.features
    network = Network(config.model, tuple(stream.get_input_spec() for stream in streams), len(data.classes))
    default_prior = "equal" if config.train.select_by == "uwa" else "training"
    priors = Priors(data.classes, data.count_training_classes(), config.train.class_weight_power, default_prior)
    params = init_params(config, network, streams, data.classes)
    revision = fold.prepared.recogniser.get("revision", "") if features.transcripts in ("auto", "whisper") else ""
    revision = revision or init_transcriber(config).revision
    clip_count = sum(bool(turn.audio and turn.split) for turn in data.corpus.turns)
    mean_clip_seconds = round(data.audio_seconds / max(clip_count, 1), 1)
    return Predictor(
        network,
        params,
        features,
        streams,
        priors,
        data.background,
        fold.mesh,
        revision,
        config.data.class_map,
        mean_clip_seconds,
    )


def _compute_split_logits(
    model: Predictor, params: Params, fold: FoldData, split: Split
) -> Float[np.ndarray, "turns classes"]:
    """NaN for a turn with no speech and no text, which gets no emotion here as at inference."""
    logits = fold.evaluation_batches[split].compute_logits(model.network, params)
    if not np.isfinite(logits).all():
        raise make_divergence_error("the model's outputs are not finite")
    return np.where(fold.input_masks[split][:, None], logits, np.nan)


def _log_devices(fold: FoldData, settings: TrainSettings) -> None:
    mesh, host_count = fold.mesh, fold.process_group.count
    suffix = f", on {host_count} hosts" if host_count > 1 else ""
    epoch_log.info("Devices: %d x %s%s.", mesh.size, mesh.devices.flat[0].device_kind, suffix)
    if settings.batch_size < (microbatch_count := mesh.size * settings.accumulate):
        unit = "devices" if settings.accumulate == 1 else "microbatches of a step"
        log.warning(
            f"A batch of {settings.batch_size} leaves {microbatch_count - settings.batch_size} of the "
            f"{microbatch_count} {unit} with only masked dialogues. "
            f"--config.train.batch_size={microbatch_count}, or a multiple of it, would use them all."
        )


def _format_sample_warning(config: Config, streams: Sequence[Stream]) -> str:
    origin, variant = ("synthetic", "iemocap") if uses_speech_sample(config) else ("model-written", "friends")
    if any(isinstance(stream, Words) for stream in streams):
        origin += f", and {config.features.glove or 'learned embeddings'}"
    command = f"python -m emojax.train --config=configs/{config.model.name}.py"
    return (
        f"This used the bundled sample, which is {origin}: its scores say nothing about real data.\n"
        f"A published corpus:  {command}:{variant}\n"
        f"Your own data:       {command} --config.data.path=FILE"
    )
