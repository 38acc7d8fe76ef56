"""Reads a file of turns, in RTTM or a subtitle format, and assigns its turns to recordings."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from emojax.artifacts.rttm import NULL_FIELD, decode_speaker_name, is_generated_rttm
from emojax.corpora.files import read_text
from emojax.corpora.manifest.times import parse_seconds
from emojax.errors import UserError
from emojax.formatting import escape_name, format_count, format_list, format_ranges, quote_text
from emojax.inference.timeline.cues import has_cue_timing
from emojax.inference.timeline.recording_names import normalise_recording_name
from emojax.inference.timeline.result import TurnSpan
from emojax.inference.timeline.subtitles import parse_subtitles

log = logging.getLogger("emojax")

MAX_TURN_FILE_BYTES = 200_000_000

_DECIMAL = re.compile(r"-?\d*[.,]\d+(?:[eE][-+]?\d+)?")
_OPTIONAL_FIELD_COUNT = 2
_MAX_END_SECONDS = 1e9  # A larger value is a date.
_IGNORED_RECORD_TYPES = (
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
)


class _RttmRecord(NamedTuple):
    """`SPEAKER recording channel start duration <NA> <NA> speaker <NA> <NA>`."""

    recording: str
    start: float
    end: float
    tail: list[str]
    """The words of the speaker's name, then up to two optional fields: confidence and lookahead time."""


def read_turn_file(path: Path, recordings: Sequence[Path]) -> list[list[TurnSpan]]:
    """The turns of each of `recordings`. The format is detected from the content, unless the suffix is `.rttm`.

    Raises `UserError` if the file is malformed, or if its turns cannot be assigned to the recordings.
    """
    if path.is_file() and path.stat().st_size > MAX_TURN_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_TURN_FILE_BYTES // 10**6} MB, the limit for a file of turns. Split it.")
    text = read_text(path).replace("\ufeff", "")  # Concatenated files contain several BOMs.
    if not text.strip():
        return [[] for _ in recordings]
    if path.suffix.lower() != ".rttm":
        if has_cue_timing(text) or text.lstrip().startswith("WEBVTT"):
            if len(recordings) > 1:
                raise UserError(f"{path} holds the subtitles of one recording, but there are {len(recordings):,}.")
            return [_drop_empty_spans(parse_subtitles(text, path), path)]
        if "SPEAKER" not in text:
            raise UserError(f"{path} holds no turns in RTTM, SRT or WebVTT. A table of turns is an input, not --turns.")
    return [_drop_empty_spans(spans, path) for spans in _match_recordings(_parse_rttm(text, path), recordings, path)]


def _drop_empty_spans(spans: Sequence[TurnSpan], path: Path) -> list[TurnSpan]:
    """Diarisers write turns of zero duration. One that has text is kept."""
    nonempty_spans = [span for span in spans if span.text or span.start != span.end]
    if dropped_count := len(spans) - len(nonempty_spans):
        log.warning("Skipping %s of zero duration in %s.", format_count(dropped_count, "turn"), path)
    return nonempty_spans


def _match_recordings(
    spans_by_name: dict[str, list[TurnSpan]], recordings: Sequence[Path], path: Path
) -> list[list[TurnSpan]]:
    if not spans_by_name:
        return [[] for _ in recordings]
    keys = [normalise_recording_name(recording.name) for recording in recordings]
    names_by_key: dict[str, list[str]] = {}
    for name in spans_by_name:
        names_by_key.setdefault(normalise_recording_name(name), []).append(name)
    if len(spans_by_name) == len(recordings) == 1:
        if keys[0] not in names_by_key:
            name = format_list(spans_by_name)
            log.warning("%s calls its recording %s. Taking that for %s.", path, name, recordings[0].name)
        return [*spans_by_name.values()]
    key_counts = Counter(keys)
    for recording, key in zip(recordings, keys, strict=True):
        if key not in names_by_key:
            raise UserError(
                f"{path} has no turns for {escape_name(recording.name)}. It names {format_list(spans_by_name, 5)}."
            )
        if key_counts[key] > 1 or len(names_by_key[key]) > 1:
            raise UserError(
                f"Cannot tell which turns of {path} belong to {recording}, since several recordings have its name. "
                "Give each a unique name, or a separate RTTM file."
            )
    return [spans_by_name[names_by_key[key][0]] for key in keys]


def _parse_rttm(text: str, path: Path) -> dict[str, list[TurnSpan]]:
    """Each recording's turns, by its name in the file."""
    records: list[_RttmRecord] = []
    invalid_lines: dict[int, str] = {}
    for line_number, line in enumerate(text.split("\n"), start=1):
        record_type, *fields = line.split() or ["#"]
        if record_type.startswith((";", "#")) or record_type.upper() in _IGNORED_RECORD_TYPES:
            continue
        if record_type.upper() == "SPEAKER" and (record := _parse_record(fields)):
            records.append(record)
        else:
            invalid_lines[line_number] = line
    if invalid_lines:
        raise UserError(
            f"{path} is not valid RTTM at line {format_list(format_ranges(invalid_lines))}: "
            f"{quote_text(invalid_lines[min(invalid_lines)], 80)}. "
            "A turn is SPEAKER RECORDING 1 START DURATION <NA> <NA> NAME <NA> <NA>, with times in seconds."
        )
    tails = [record.tail for record in records]
    for _ in range(_OPTIONAL_FIELD_COUNT):
        tails = _strip_optional_field(tails)
    spans_by_name: dict[str, list[TurnSpan]] = {}
    is_generated = is_generated_rttm(text.split("\n"))
    for record, words in zip(records, tails, strict=True):
        speaker = decode_speaker_name(" ".join(word for word in words if word != NULL_FIELD), is_generated)
        spans_by_name.setdefault(record.recording, []).append(TurnSpan(record.start, record.end, speaker))
    return spans_by_name


def _parse_record(fields: list[str]) -> _RttmRecord | None:
    """RTTM forbids spaces in names, but real file and speaker names have them, so the first `<NA>` is the anchor."""
    anchor = fields.index(NULL_FIELD, 4) if NULL_FIELD in fields[4:] else 4
    if len(fields) < anchor + 3:
        return None
    start, duration = (parse_seconds(field) for field in fields[anchor - 2 : anchor])
    if start is None or duration is None or start + duration > _MAX_END_SECONDS:
        return None
    return _RttmRecord(" ".join(fields[: anchor - 3]), start, round(start + duration, 6), fields[anchor + 2 :])


def _strip_optional_field(tails: list[list[str]]) -> list[list[str]]:
    """Removes each tail's last field, unless it belongs to the name.

    An integer may end a name, as in `Speaker 1`. It is an optional field only if other records have a decimal number
    there, or if different speakers all have that same integer.
    """
    last_fields = {tail[-1] for tail in tails if len(tail) > 1}
    is_constant = len(last_fields) == 1 and min(map(len, tails)) > 1 and len({*map(tuple, tails)}) > 1
    strip_integers = is_constant or any(map(_DECIMAL.fullmatch, last_fields))
    optional_fields = {
        field
        for field in last_fields
        if field == NULL_FIELD or _DECIMAL.fullmatch(field) or (strip_integers and field.isdecimal())
    }
    return [tail[:-1] if len(tail) > 1 and tail[-1] in optional_fields else tail for tail in tails]
