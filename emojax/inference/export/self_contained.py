"""Copies a saved model together with all the pretrained weights that it refers to."""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from emojax.artifacts.json_files import read_json
from emojax.artifacts.model_card import DATA_HEADING, FINE_TUNING_NOTE, format_code_block, remove_corpus_names
from emojax.artifacts.model_files import CARD_FILE, CHECKSUMS_FILE, METADATA_FILE, WEIGHTS_FILE, list_model_files
from emojax.artifacts.run_files import check_not_run_result
from emojax.encoders.checkpoints.hub import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    TOKENIZER_FILE,
    ModelFiles,
    find_bundled_model,
    open_model,
)
from emojax.encoders.resemblyzer import weights as resemblyzer
from emojax.encoders.whisper.model import GenerationConfig, WhisperConfig
from emojax.errors import UserError
from emojax.inference.saved_model import (
    ModelMetadata,
    find_export_source,
    load_model,
    load_model_metadata,
    write_checksums,
)
from emojax.storage.replacement import check_parent_writable, merge_directory

log = logging.getLogger("emojax")

_WEIGHTS_HEADING = "## Included weights"
# Earlier cards have the heading "Data", over a block that names files, speakers and columns.
_LEGACY_DATA_SECTION = re.compile(r"^## Data\n(.*?)(?=^## |\Z)", re.DOTALL | re.MULTILINE)
_LICENCES = {
    "FacebookAI/roberta-base": "MIT",
    "distilbert/distilroberta-base": "Apache-2.0",
    "sentence-transformers/all-MiniLM-L6-v2": "Apache-2.0",
    **{f"openai/whisper-{size}": "Apache-2.0" for size in ("tiny", "base", "small", "medium")},
    resemblyzer.RELEASE: "Apache-2.0",
}
"""From each model's page on Hugging Face, at the pinned commit, or from its package."""


def write_self_contained(
    model_dir: str | Path, output: str | Path, whisper: str | bool = False, overwrite: bool = False
) -> None:
    """Copies a saved model to the directory `output`, from which it loads with no network and no cache.

    A model that reads text and audio includes its Whisper recogniser. `whisper=True` includes it for any model, and a
    name or directory selects another. A copy that reads audio includes the speaker encoder.

    Raises `UserError` if `output` holds anything but a copy of the same model,
    unless `overwrite`: then files with the names of the copy's files are replaced, and no other is deleted.
    """
    output = Path(output).expanduser()
    directory = find_export_source(model_dir, output)
    metadata, checksums = load_model_metadata(directory), _read_checksums(directory)
    earlier_files = _check_output_directory(output, checksums[WEIGHTS_FILE], overwrite)
    inputs = _list_files(directory)
    if isinstance(whisper, str) and whisper:
        inputs += _list_files(Path(whisper).expanduser())
    recogniser, streams = _open_recogniser(metadata, directory, whisper), load_model(directory).streams
    included = {source["sha256"]: source["name"] for stream in streams if (source := stream.get_references())}
    speaker_encoder = (
        _find_speaker_encoder(directory) if recogniser or "audio" in metadata.architecture.modalities else None
    )
    with merge_directory(output, earlier_files, inputs, overwrite) as staging:
        for path in directory.iterdir():
            if path.name in checksums:
                shutil.copyfile(path, staging / path.name)
        for stream in streams:
            stream.copy_pretrained_files(staging)
        if recogniser:
            recogniser.copy_into(staging, GENERATION_CONFIG_FILE, TOKENIZER_FILE)
            _record_recogniser(staging / METADATA_FILE, recogniser)
            included[recogniser.revision] = recogniser.name
        if speaker_encoder:
            (staging / resemblyzer.BUNDLED_WEIGHTS_FILE).parent.mkdir(exist_ok=True)
            shutil.copyfile(speaker_encoder, staging / resemblyzer.BUNDLED_WEIGHTS_FILE)
            included[f"sha256:{resemblyzer.WEIGHTS_SHA256}"] = resemblyzer.RELEASE
        write_checksums(staging)
        licences = [stream.licence for stream in streams if stream.licence]
        card = _redact_legacy_card(_read_card(directory).partition(f"\n{_WEIGHTS_HEADING}")[0], metadata, licences)
        (staging / CARD_FILE).write_text(f"{card}\n{_format_weights_section(included)}", "utf-8")
    megabytes = sum(path.stat().st_size for path in list_model_files(output)) / 1e6
    log.info("Wrote %s (%.1f MB), with %s.", output, megabytes, ", ".join(included.values()) or "no frozen weights")
    if "text" in metadata.architecture.modalities and not recogniser:
        log.info("It has no recogniser. To transcribe audio offline, export again with --whisper.")


def _open_recogniser(metadata: ModelMetadata, directory: Path, whisper: str | bool) -> ModelFiles | None:
    """None if the copy needs no recogniser."""
    name, revision = metadata.features.whisper, metadata.whisper_revision
    is_also_encoder = any(source.get("sha256") == revision for source in metadata.references.values())
    is_required = whisper or is_also_encoder or metadata.architecture.modalities >= {"text", "audio"}
    if whisper and isinstance(whisper, str):
        name, revision = whisper, ""
    elif not (is_required or find_bundled_model(directory, name, revision)):
        return None
    try:
        files = open_model(name, revision, model_directory=directory)
        files.read_config(CONFIG_FILE, WhisperConfig)
        files.read_config(GENERATION_CONFIG_FILE, GenerationConfig)
    except UserError as error:
        raise UserError(f"{error}\nThat is the copy's recogniser. --whisper=NAME_OR_DIR selects another.") from error
    return files


def _find_speaker_encoder(directory: Path) -> Path | None:
    """None if it cannot be downloaded: the copy then works as the original does on this machine."""
    try:
        return resemblyzer.find_bundled_weights(directory) or resemblyzer.download_weights()
    except UserError as error:
        log.warning("The copy has no speaker encoder, so its timelines have no speakers offline. %s", error)
        return None


def _record_recogniser(metadata_path: Path, recogniser: ModelFiles) -> None:
    """Edits the raw JSON, so that the other keys keep the file's format version."""
    content = json.loads(metadata_path.read_bytes())
    content["features"]["whisper"], content["whisper_revision"] = recogniser.name, recogniser.revision
    metadata_path.write_text(json.dumps(content, indent=2))


def _check_output_directory(output: Path, weights_checksum: str, overwrite: bool) -> set[Path]:
    """Returns the files of an earlier copy of the same weights. Any other content needs `overwrite`."""
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file, and a self-contained copy is a directory. Name another --output.")
    check_parent_writable(output / METADATA_FILE)
    check_not_run_result(output)
    earlier_files = list_model_files(output)
    with suppress(UserError):
        if _read_checksums(output).get(WEIGHTS_FILE) == weights_checksum and _WEIGHTS_HEADING in _read_card(output):
            return earlier_files | {output / CARD_FILE}
    if not overwrite and output.exists() and any(output.iterdir()):
        raise UserError(
            f"{output} holds something other than a copy of this model. Name a new or empty directory, or write into "
            "it with --overwrite (in Python, overwrite=True)."
        )
    return earlier_files


def _redact_legacy_card(card: str, metadata: ModelMetadata, licences: Iterable[str]) -> str:
    """Replaces the names in an earlier version's card with class counts and the streams' `licences`."""

    def replace_section(section: re.Match[str]) -> str:
        counts = zip(metadata.classes, metadata.training_counts, strict=True)
        lines = [f"Training turns: {', '.join(f'{name} {count:,}' for name, count in counts)}", *licences]
        if "Training started from the saved model" in section[1]:
            lines.append(FINE_TUNING_NOTE.format(model="a saved model"))
        user_text = re.sub(r"(?m)^    .*\n?", "", section[1]).strip()
        return "\n\n".join(filter(None, [DATA_HEADING, format_code_block(lines), user_text])) + "\n\n"

    return card if DATA_HEADING in card else remove_corpus_names(_LEGACY_DATA_SECTION.sub(replace_section, card))


def _format_weights_section(names_by_revision: Mapping[str, str]) -> str:
    lines = [
        f"    {name} ({revision}): {_LICENCES.get(name, 'see its publisher for the licence')}"
        for revision, name in names_by_revision.items()
    ]
    terms = (
        "It holds these weights, which are their publishers' work and stay under their own licences.\n"
        "Read those before you redistribute it: they may require a notice, or forbid redistribution.\n\n"
    )
    body = terms + "\n".join(lines) if lines else "It holds no frozen weights."
    return f"{_WEIGHTS_HEADING}\n\nThis copy needs no network.\n{body}\n"


def _read_card(directory: Path) -> str:
    path = directory / CARD_FILE
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""


def _read_checksums(directory: Path) -> dict[str, str]:
    return read_json(directory / CHECKSUMS_FILE, hint="")


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir()]
