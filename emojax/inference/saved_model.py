"""Saves and loads a model directory: JSON, safetensors and checksums, with no code and no absolute path."""

import json
import shutil
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import jax
import safetensors.numpy
from pydantic import BaseModel

from emojax.artifacts.json_files import read_json
from emojax.artifacts.model_files import (
    CHECKSUMS_FILE,
    CORRUPT_MODEL_HINT,
    METADATA_FILE,
    WEIGHTS_FILE,
    find_model,
    list_model_files,
)
from emojax.config.registry import list_encoder_keys
from emojax.config.schema import FeatureSettings, ModelSettings, Precision
from emojax.encoders.checkpoints.hub import find_bundled_model
from emojax.encoders.resemblyzer.weights import find_bundled_weights
from emojax.errors import UserError
from emojax.features.selection import get_pretrained_sources, load_streams
from emojax.hashing import compute_file_sha256
from emojax.inference.predictor import Predictor
from emojax.models.network import Network, Params
from emojax.runtime.compilation import enable_compilation_cache
from emojax.runtime.devices import create_data_mesh, get_replicated_sharding
from emojax.scoring.priors import Priors
from emojax.storage.replacement import is_recognised, merge_directory

FORMAT_VERSION = 3


class ModelMetadata(BaseModel):
    """The content of `model.json`. The field names are its keys."""

    format_version: int
    emojax_version: str
    architecture: ModelSettings
    precision: Precision
    classes: tuple[str, ...]
    class_map: tuple[str, ...]
    background: str
    prior: str
    training_counts: tuple[int, ...]
    class_weight_power: float
    temperature: float = 1.0
    """Absent in format 1."""
    features: FeatureSettings
    references: dict[str, dict[str, str]]
    """The name and checksum of each stream's pretrained weights."""
    whisper_revision: str
    mean_clip_seconds: float = 0.0
    """Absent before format 3."""


def save_model(model: Predictor, directory: Path, bundled_paths: Iterable[Path] = (), overwrite: bool = False) -> None:
    """Writes `model` to `directory`, with a copy of each file or directory of pretrained weights in `bundled_paths`.

    Other files in `directory` are kept. Replacing one that is not part of a saved model needs `overwrite`.
    """
    metadata = ModelMetadata(
        format_version=FORMAT_VERSION,
        emojax_version=version("emojax"),
        architecture=model.network.settings,
        precision=model.network.precision,
        classes=model.classes,
        class_map=model.class_map,
        background=model.background,
        prior=model.priors.default,
        training_counts=model.priors.counts,
        class_weight_power=model.priors.weight_power,
        temperature=model.priors.temperature,
        features=_remove_local_settings(model.features),
        whisper_revision=model.whisper_revision,
        mean_clip_seconds=model.mean_clip_seconds,
        references={stream.name: stream.get_references() for stream in model.streams},
    )
    trainable_params, _ = model.network.split_params(model.params)
    with merge_directory(directory, list_model_files(directory), overwrite=overwrite) as staging:
        (staging / METADATA_FILE).write_text(metadata.model_dump_json(indent=2), encoding="utf-8")
        (staging / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(jax.device_get(trainable_params)))
        for stream in model.streams:
            stream.save(staging)
        for path in bundled_paths:
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)
        write_checksums(staging)


def load_model(
    path: str | Path, transcripts: str = "auto", whisper: str = "", precision: str = "", all_sounds: bool = False
) -> Predictor:
    """Loads a saved model, or a run directory's, from a local path or a `gs://` URI. See `emojax.load`."""
    directory = find_model(path).path
    metadata = _override_precision(load_model_metadata(directory), precision)
    if all_sounds:
        metadata.features = metadata.features.model_copy(update={"detect_speech": False})
    enable_compilation_cache()
    streams = load_streams(metadata.architecture, metadata.features, metadata.references, directory)
    input_specs = tuple(stream.get_input_spec() for stream in streams)
    network = Network(metadata.architecture, input_specs, len(metadata.classes), metadata.precision)
    params = read_weights(directory)
    _check_param_shapes(params, network, directory)
    params = network.cast_kernels(network.merge_frozen_params(params, get_pretrained_sources(streams)))
    priors = Priors(
        metadata.classes, metadata.training_counts, metadata.class_weight_power, metadata.prior, metadata.temperature
    )
    mesh = create_data_mesh(jax.local_devices()[:1])
    params = jax.device_put(params, get_replicated_sharding(mesh))
    name, revision = (whisper, "") if whisper else (metadata.features.whisper, metadata.whisper_revision)
    whisper = str(find_bundled_model(directory, name, revision) or name)
    features = metadata.features.model_copy(update={"transcripts": transcripts, "whisper": whisper})
    return Predictor(
        network,
        params,
        features,
        streams,
        priors,
        metadata.background,
        mesh,
        revision,
        metadata.class_map,
        metadata.mean_clip_seconds,
        speaker_encoder_path=find_bundled_weights(directory),
    )


def load_model_metadata(directory: Path) -> ModelMetadata:
    """Reads `model.json`. Raises `UserError` if its format is newer, or if any file fails its checksum."""
    content = read_json(directory / METADATA_FILE, CORRUPT_MODEL_HINT)
    if isinstance(format_version := content.get("format_version"), int) and format_version > FORMAT_VERSION:
        raise UserError(
            f"{directory / METADATA_FILE} has format version {format_version}, but this emojax reads "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    checksums = dict.fromkeys((METADATA_FILE, WEIGHTS_FILE)) | read_json(directory / CHECKSUMS_FILE, CORRUPT_MODEL_HINT)
    for name, checksum in checksums.items():
        if not (directory / name).is_file() or compute_file_sha256(directory / name) != checksum:
            raise UserError(f"{directory / name} is missing, or does not match {CHECKSUMS_FILE}. {CORRUPT_MODEL_HINT}")
    return ModelMetadata.model_validate(content)


def read_weights(directory: Path) -> dict[str, Any]:
    """The trainable parameters, as NumPy arrays by name."""
    return safetensors.numpy.load_file(directory / WEIGHTS_FILE)


def has_valid_weights(directory: Path) -> bool:
    def matches_checksum(path: Path) -> bool:
        return json.loads((directory / CHECKSUMS_FILE).read_bytes())[WEIGHTS_FILE] == compute_file_sha256(path)

    return is_recognised(directory / WEIGHTS_FILE, matches_checksum)


def write_checksums(directory: Path) -> None:
    paths = filter(Path.is_file, sorted(directory.rglob("*")))
    checksums = {path.relative_to(directory).as_posix(): compute_file_sha256(path) for path in paths}
    (directory / CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=2))


def find_export_source(model_dir: str | Path, output: Path) -> Path:
    """The local directory of the saved model. Raises `UserError` if `output` is inside it."""
    directory = find_model(model_dir).path
    if output.resolve().is_relative_to(directory.resolve()):
        raise UserError(f"Writing {output} would change the model itself. Name an --output outside {directory}.")
    return directory


def _remove_local_settings(features: FeatureSettings) -> FeatureSettings:
    """Reduces paths to file names, and resets `transcripts`, so that loading never sends audio to a cloud service."""
    sources = features.model_dump(include={*list_encoder_keys(), "whisper"})
    paths = {key: Path(source).expanduser() for key, source in sources.items() if source}
    # A path that is set but unused, such as `whisper` for a text corpus, need not exist.
    names = {key: path.resolve().name for key, path in paths.items() if path.exists() or path.is_absolute()}
    # GloVe may be FILE.zip:MEMBER, which contains a path although no such file exists.
    return features.model_copy(update=names | {"glove": Path(features.glove).name, "noise": "", "transcripts": "auto"})


def _override_precision(metadata: ModelMetadata, precision: str) -> ModelMetadata:
    if not precision:
        return metadata
    if precision not in get_args(Precision):
        raise UserError(f"precision must be {' or '.join(get_args(Precision))}, not {precision!r}.")
    features = metadata.features.model_copy(update={"precision": precision})
    return metadata.model_copy(update={"precision": precision, "features": features})


def _check_param_shapes(params: Params, network: Network, directory: Path) -> None:
    actual, expected = {name: param.shape for name, param in params.items()}, network.get_trainable_shapes()
    for name in sorted(actual.keys() | expected.keys()):
        if actual.get(name) != expected.get(name):
            path = directory / WEIGHTS_FILE
            raise UserError(f"{path}: {name} has shape {actual.get(name)}, not {expected.get(name)}.")
