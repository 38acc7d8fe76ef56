"""Writes RTTM that other tools can parse: ten fields on each line, no comments, and no whitespace in a name."""

import re
from collections.abc import Iterable

NULL_FIELD = "<NA>"

_SPACE_SYMBOL = "\N{OPEN BOX}"
_GENERATED_NAME = re.compile(r"speaker [1-9]\d*|channel \d+")
_GENERATED_RECORD = re.compile(
    r"SPEAKER \S+ 1 (\d+)\.(\d{3}) \d+\.\d{3} <NA> <NA> (?:speaker_[1-9]\d*|channel_\d+|<NA>) <NA> <NA>"
)
_FRAME_MILLISECONDS = 32


def format_rttm_record(recording_id: str, start: float, end: float, speaker: str) -> str:
    """A generated name gets an underscore. Any other may already have some, so its spaces become a symbol."""
    name = ("_" if _GENERATED_NAME.fullmatch(speaker) else _SPACE_SYMBOL).join(speaker.split()) or NULL_FIELD
    return f"SPEAKER {recording_id} 1 {start:.3f} {max(end - start, 0):.3f} <NA> <NA> {name} <NA> <NA>\n"


def decode_speaker_name(name: str, is_generated: bool) -> str:
    """The inverse of `format_rttm_record`. `is_generated` is `is_generated_rttm` of the whole file."""
    return name.replace("_" if is_generated else _SPACE_SYMBOL, " ")


def is_generated_rttm(lines: Iterable[str]) -> bool:
    """Whether emojax detected these turns: all have its speaker names, and start on the voice detector's frames."""
    matches = (_GENERATED_RECORD.fullmatch(line.rstrip()) for line in lines if line.strip())
    return all(match and int(match[1] + match[2]) % _FRAME_MILLISECONDS == 0 for match in matches)
