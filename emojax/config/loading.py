"""Loading a config from `FILE[:VARIANT]`, applying overrides, and validating the result."""

import difflib
import json
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from pydantic import ValidationError

from emojax.artifacts.json_files import read_json
from emojax.artifacts.model_files import CORRUPT_MODEL_HINT, METADATA_FILE, find_model
from emojax.config.registry import list_encoder_keys
from emojax.config.schema import Config
from emojax.errors import UserError
from emojax.paths import get_bundled_path

_INHERITED_FEATURE_KEYS = (
    "tune_glove",
    "embedding_width",
    "speech_layers",
    "acoustics",
    "normalisation",
    "detect_speech",
)


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Load `source` and apply `overrides`, such as `{"train.epochs": 5}`.

    `source` is `FILE[:VARIANT]`, where FILE is a Python config, a bundled config's name or a run's `config.json`.
    Raises `UserError` if it cannot be read, or if a key or value is invalid.
    """
    settings = _read_config(*_resolve_source(str(source)))
    return apply_overrides(_validate_config(flatten_settings(settings)), overrides or {})


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """`config` with `overrides`, and with the settings that the model in `train.start_from`, if any, determines."""
    settings = flatten_settings(config.model_dump())
    for key, value in overrides.items():
        if key not in settings:
            matches = difflib.get_close_matches(key, settings, n=1)
            hint = f"Did you mean {matches[0]}?" if matches else f"Its keys are {', '.join(sorted(settings))}."
            raise UserError(f"The config has no key {key}. {hint}")
        settings[key] = str(value) if isinstance(value, Path) else value
    config = _validate_config(settings)
    if not (start_from := config.train.start_from):
        return config
    saved = _read_inherited_settings(start_from, config.model.name)
    inherited = {key: value for key, value in saved.items() if key in settings}
    result = _validate_config(settings | inherited)
    requested, actual = flatten_settings(config.model_dump()), flatten_settings(result.model_dump())
    if conflicts := [key for key in overrides if key in inherited and requested[key] != actual[key]]:
        heading = f"A run that starts from {start_from} inherits these settings. Remove their overrides:"
        raise UserError("\n".join([heading, *(f"  {key} is {actual[key]!r} there" for key in conflicts)]))
    return result


def get_config_name(source: str | Path) -> str:
    return _resolve_source(str(source))[0].stem


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to one dictionary with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _resolve_source(source: str) -> tuple[Path, str]:
    """The path and the variant. A local file takes precedence over a bundled config."""
    name, variant = re.fullmatch(r"(.*?)(?::(\w*))?", source, re.DOTALL).groups("")  # type: ignore[union-attr]
    if (local_path := Path(name).expanduser()).is_file():
        return local_path, variant
    directory = get_bundled_path("configs")
    bundled = {path.relative_to(directory).with_suffix("").as_posix(): path for path in directory.rglob("*.py")}
    if path := bundled.get(local_path.as_posix().removeprefix("configs/").removesuffix(".py")):
        return path, variant
    raise UserError(f"There is no config {name!r}. Name a file, or one of: {', '.join(sorted(bundled))}.")


def _read_config(path: Path, variant: str) -> dict[str, Any]:
    try:
        if path.suffix == ".json" and not variant:
            return dict(json.loads(path.read_bytes()))
        get_config = runpy.run_path(str(path))["get_config"]
        return ConfigDict(get_config(variant) if variant else get_config()).to_dict()
    except UserError:
        raise
    except Exception as error:  # A config is user code, and can raise anything.
        raise UserError(
            f"Cannot read the config {path}: {type(error).__name__}: {error}\n"
            "A config is a Python file that defines get_config(variant), or a run's config.json."
        ) from error


def _read_inherited_settings(start_from: str, model_name: str) -> dict[str, Any]:
    """The settings, by dotted key, on which the weights of the saved model at `start_from` depend."""
    path = find_model(start_from, METADATA_FILE).path / METADATA_FILE
    metadata = read_json(path, CORRUPT_MODEL_HINT, ("architecture", "features"))
    if (name := metadata["architecture"]["name"]) != model_name:
        raise UserError(
            f"{start_from} is a {name} model, so a {model_name} model cannot start from it. Use --config={name}"
        )
    model = {key: value for key, value in metadata["architecture"].items() if not key.endswith("dropout")}
    encoders = {key: metadata["features"].get(key, "") for key in list_encoder_keys()}
    features = {key: value for key, value in metadata["features"].items() if key in _INHERITED_FEATURE_KEYS}
    return flatten_settings({"model": model, "features": encoders | features})


def _validate_config(flat: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        lines = ["The config is not valid:"]
        for detail in error.errors():
            key = ".".join(map(str, detail["loc"][:2]))
            position = "".join(f"[{part}]" for part in detail["loc"][2:])
            lines.append(f"  {key}{position}={detail['input'] if position else flat.get(key, '')}: {detail['msg']}")
        raise UserError("\n".join(lines)) from None
