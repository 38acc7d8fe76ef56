"""The directory of a run or a study, which belongs to one experiment, and to one process at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from emojax.artifacts.json_files import save_json
from emojax.artifacts.model_files import RUN_MODEL_CARD_FILE
from emojax.artifacts.run_files import (
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    MODEL_DIRECTORY,
    RUN_RECORD_FILE,
    RUN_RESULT_FILES,
    STUDY_RECORD_FILE,
    STUDY_RESULT_FILES,
)
from emojax.config.loading import flatten_settings
from emojax.config.registry import list_encoder_keys
from emojax.config.schema import Config
from emojax.errors import UserError
from emojax.features.audio.augmentation import create_noise_source
from emojax.features.stream import Stream
from emojax.hashing import compute_json_digest
from emojax.runtime.process_group import ProcessGroup
from emojax.storage.atomic import STAGING_NAME, remove_partial_files
from emojax.storage.replacement import is_input
from emojax.storage.workdir import Workdir, open_workdir
from emojax.training.data import LabelledData
from emojax.training.fold_data import hash_if_file
from emojax.training.result_files import check_results_replaceable, list_missing_results, read_finished_history
from emojax.training.warm_start import compute_warm_start_checksum

FORMAT_VERSION = 1
_MAX_SLUG_LENGTH = 60
_KEYS_EXCLUDED_FROM_FINGERPRINT = (
    # The data's checksum replaces these.
    *("data.path", "data.test_path"),
    # These change no result, beyond rounding.
    *("train.checkpoint_seconds", "train.accumulate", "features.requests_per_minute", "study."),
)

RunFingerprint = dict[str, Any]
"""Equal for runs of the same experiment. It is stored as `identity` in `run.json` and `study.json`."""


def compute_fingerprint(config: Config, data: LabelledData, streams: Sequence[Stream]) -> RunFingerprint:
    """The settings, with checksums in place of the paths of data and pretrained files."""
    excluded = (*_KEYS_EXCLUDED_FROM_FINGERPRINT, *(f"features.{key}" for key in list_encoder_keys()))
    settings = flatten_settings(config.model_dump(mode="json"))
    fingerprint = {key: value for key, value in settings.items() if not key.startswith(excluded)}
    fingerprint |= {key: hash_if_file(settings[key]) for key in ("features.transcripts", "data.only_transcribed_by")}
    fingerprint["features.noise"] = create_noise_source(config.features).checksum
    fingerprint["train.start_from"] = compute_warm_start_checksum(config)
    for stream in streams:
        if references := stream.get_references():
            fingerprint[f"checksum of {stream.name}"] = references["sha256"]
    return fingerprint | {"checksum of the data": data.compute_checksum(include_votes=config.train.vote_power > 0)}


def get_default_workdir(config_name: str, corpus_name: str, fingerprint: RunFingerprint) -> Workdir:
    defaults = _get_default_settings(fingerprint)
    changed = sorted(item for item in fingerprint.items() if item not in defaults.items() or item[0] == "model.name")
    name = f"{slugify(config_name)}-{slugify(Path(corpus_name).stem)}-{compute_json_digest(changed)[:8]}"
    return open_workdir("runs") / name


def slugify(name: str) -> str:
    """A name that is safe in a path and on a command line."""
    words = "".join(character if character.isalnum() or character == "_" else " " for character in name).split()
    return "-".join(words)[:_MAX_SLUG_LENGTH].lower()


def is_finished(workdir: Workdir, fingerprint: RunFingerprint) -> bool:
    """Whether all result files exist. Raises `UserError` if `workdir` holds another experiment."""
    _check_same_experiment(workdir, fingerprint, RUN_RECORD_FILE)
    return bool(read_finished_history(workdir)) and not list_missing_results(workdir)


@contextmanager
def lock_run_directory(
    workdir: Workdir,
    fingerprint: RunFingerprint,
    process_group: ProcessGroup,
    record_name: str = RUN_RECORD_FILE,
    in_study: bool = False,
) -> Iterator[Callable[[Config], None]]:
    """Lock `workdir`. Raises `UserError` if it is locked, or holds another experiment or a foreign result file.

    Yields a function that writes the record and `config.json`. Until it is called the directory has no fingerprint,
    so a user who corrects a rejected input can rerun the same command.
    """

    def acquire_lock() -> None:
        _check_same_experiment(workdir, fingerprint, record_name)
        exit_stack.enter_context(workdir.lock(parent_is_locked=in_study))
        _check_same_experiment(workdir, fingerprint, record_name)  # Another job may have run before the lock was taken.
        for name in {
            CHECKPOINTS_DIRECTORY,
            f"{MODEL_DIRECTORY}/{STAGING_NAME}",
            *RUN_RESULT_FILES,
            *STUDY_RESULT_FILES,
        }:
            remove_partial_files(workdir.path / name)
        has_record, is_run = (workdir.path / record_name).exists(), record_name == RUN_RECORD_FILE
        # Fail before training. A finished run replaces nothing, and a study checks once it knows which runs remain.
        if not has_record or (is_run and not read_finished_history(workdir)):
            names = (*RUN_RESULT_FILES, RUN_MODEL_CARD_FILE) if is_run else STUDY_RESULT_FILES
            check_results_replaceable(workdir, (name for name in names if name != CONFIG_FILE), has_record)
        if not has_record or _must_write_config(workdir):
            check_results_replaceable(workdir, [CONFIG_FILE], has_record)

    def init_directory(config: Config) -> None:
        if not (workdir.path / record_name).exists():
            save_record(workdir.path, fingerprint, record_name)
            workdir.upload(record_name)
        if _must_write_config(workdir):
            save_json(config.model_dump(mode="json"), workdir.path / CONFIG_FILE)
            workdir.upload(CONFIG_FILE)

    with ExitStack() as exit_stack:
        process_group.run_on_primary(acquire_lock)
        yield lambda config: process_group.run_on_primary(lambda: init_directory(config))


def save_record(
    directory: Path, fingerprint: RunFingerprint, record_name: str = RUN_RECORD_FILE, **fields: Any
) -> None:
    save_json({"format_version": FORMAT_VERSION, "identity": fingerprint, **fields}, directory / record_name)


def _must_write_config(workdir: Workdir) -> bool:
    """A finished run's `config.json` is not rewritten, and neither is one that `--config` names."""
    if not workdir.exists(CONFIG_FILE):
        return True
    return not (is_input(workdir.path / CONFIG_FILE, workdir.inputs) or read_finished_history(workdir))


def _get_default_settings(fingerprint: RunFingerprint) -> RunFingerprint:
    """A setting that was added after a run was made counts as its default, so that an upgrade still resumes the run."""
    config = Config.model_validate({"model": {"name": fingerprint["model.name"]}})
    return {key: value for key, value in flatten_settings(config.model_dump(mode="json")).items() if key in fingerprint}


def _check_same_experiment(workdir: Workdir, fingerprint: RunFingerprint, record_name: str) -> None:
    hint = "Name another --workdir."
    workdir.download(record_name)
    if not (workdir.path / record_name).exists():
        # `--overwrite` replaces files, but never these directories or the other kind of record.
        reserved_names = RUN_RECORD_FILE, STUDY_RECORD_FILE, CHECKPOINTS_DIRECTORY, MODEL_DIRECTORY
        if existing := list(filter(workdir.exists, reserved_names)):
            raise UserError(f"{workdir} already holds {existing[0]}, which belongs to something else. {hint}")
        return
    try:
        stored = dict(json.loads((workdir.path / record_name).read_bytes())["identity"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{workdir / record_name} is damaged, or is not emojax's. {hint}") from None
    stored = _get_default_settings(fingerprint) | stored
    differences = [
        f"  {key}: {stored.get(key)} there, {fingerprint.get(key)} here"
        for key in sorted(stored.keys() | fingerprint.keys())
        if stored.get(key) != fingerprint.get(key)
    ]
    if differences:
        raise UserError("\n".join([f"{workdir} holds another experiment:", *differences, hint]))
