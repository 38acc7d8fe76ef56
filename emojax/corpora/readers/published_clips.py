"""Matching audio files to turns by file name, for the readers of speech corpora."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from emojax.corpora.audio_files import list_files
from emojax.corpora.readers.published import MissingFilesError
from emojax.corpora.utterance import Corpus, Utterance
from emojax.errors import UserError
from emojax.formatting import format_count, format_list

LOSSLESS_SUFFIXES = (".wav", ".flac")
"""Publishers ship WAV, and copies are often FLAC."""


def index_by_stem(files: Iterable[Path]) -> dict[str, Path]:
    """Map each stem to its shallowest file, lossless if there is one, as some archives hold two copies.

    Raises `UserError` if two files of one format differ in size.
    """
    files_by_stem: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: (file.suffix.lower() not in LOSSLESS_SUFFIXES, len(file.parts))):
        first = files_by_stem.setdefault(file.stem, file)
        if first is not file and first.suffix == file.suffix and _get_size(first) != _get_size(file):
            raise UserError(f"{first} and {file} differ. Specify the directory that contains the intended one.")
    return files_by_stem


def _get_size(file: Path) -> int | None:
    return file.stat().st_size if file.exists() else None


def select_lossless_files(files: Iterable[Path]) -> Iterator[Path]:
    return (file for file in files if file.suffix.lower() in LOSSLESS_SUFFIXES)


def read_named_clips(
    name: str,
    roots: Sequence[Path],
    pattern: str,
    parse_name: Callable[[re.Match[str]], Utterance],
    example: str,
    suffixes: Collection[str] = LOSSLESS_SUFFIXES,
) -> Corpus:
    """Return one turn for each clip whose stem matches `pattern`, built by `parse_name` and sorted by stem."""
    files = [file for file in list_files(roots) if file.suffix.lower() in suffixes]
    matches = {file: match for file in files if (match := re.fullmatch(pattern, file.stem))}
    if not matches:
        raise MissingFilesError(f"clips, which have names like {example}")
    clips = index_by_stem(matches)
    turns = (
        replace(parse_name(matches[file]), audio=file, id=stem, origin=file.name)
        for stem, file in sorted(clips.items())
    )
    notes = []
    if skipped_names := [file.name for file in files if file not in matches]:
        notes.append(
            f"Skipped {format_count(len(skipped_names), 'audio file')} not named like {example}: "
            f"{format_list(skipped_names, 3)}."
        )
    if duplicate_count := len(matches) - len(clips):
        notes.append(f"Skipped {format_count(duplicate_count, 'file')} with the name of a clip that was already found.")
    return Corpus(name, tuple(turns), tuple(notes))


def describe_missing_clips(turns: Sequence[Utterance], files: Iterable[Path]) -> list[str]:
    """Return a note on the turns whose `audio` is not in `files`. They keep the path, for later error messages."""
    present = set(files)
    missing_ids = [turn.id for turn in turns if turn.audio not in present]
    return (
        [f"Found no clip for {format_count(len(missing_ids), 'turn')}: {format_list(missing_ids, 3)}."]
        if missing_ids
        else []
    )
