"""The names of recordings in RTTM."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from emojax.corpora.audio_files import is_audio_file
from emojax.errors import UserError
from emojax.formatting import escape_name


def normalise_recording_name(name: str) -> str:
    """The key that a file name shares with its RTTM name. Diarisers replace spaces with underscores."""
    path = PureWindowsPath(name)  # It accepts both kinds of slash.
    stem = path.stem if is_audio_file(Path(path.name)) else path.name
    return "_".join(unicodedata.normalize("NFC", stem).casefold().split())


def create_recording_ids(recordings: Sequence[Path]) -> list[str]:
    """RTTM names that `read_turn_file` matches to `recordings`. Raises `UserError` if two would be equal."""
    keys = [normalise_recording_name(recording.name) for recording in recordings]
    key_counts, ids = Counter(keys), []
    for recording, key in zip(recordings, keys, strict=True):
        if key_counts[key] > 1:
            raise UserError(
                f"Several recordings have the name of {escape_name(recording.name)}, so an RTTM file cannot tell them "
                "apart. Give each a unique name, or write .csv or .jsonl."
            )
        name = recording.stem if normalise_recording_name(recording.stem) == key else recording.name
        ids.append("_".join(name.split()) or "_")
    return ids
