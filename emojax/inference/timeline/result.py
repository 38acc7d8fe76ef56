"""The timeline's types, and its output formats."""

import csv
import html
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from emojax.artifacts.rows import ROW_WRITERS, OutputRow, check_suffix, open_text_output, save_rows
from emojax.artifacts.rttm import format_rttm_record
from emojax.corpora.utterance import Utterance
from emojax.inference.earlier_outputs import SPAN_COLUMNS, check_prediction_output
from emojax.inference.results import Prediction, build_prediction_rows
from emojax.inference.timeline.page import render_page
from emojax.inference.timeline.recording_names import create_recording_ids

MULTI_RECORDING_SUFFIXES = (*ROW_WRITERS, ".rttm")
TIMELINE_SUFFIXES = (*MULTI_RECORDING_SUFFIXES, ".vtt", ".html")


class TurnSpan(NamedTuple):
    """A turn before prediction, with times in seconds."""

    start: float
    end: float
    speaker: str = ""
    text: str = ""
    channel: int | None = None


@dataclass(frozen=True)
class TimedTurn:
    """A turn's times in seconds, speaker and text, followed by the fields of its `Prediction`."""

    start: float
    end: float
    speaker: str
    text: str
    label: str
    probabilities: dict[str, float]
    note: str = ""
    error: str = ""
    abstained: bool | None = None
    cut: bool = False


@dataclass(frozen=True)
class Timeline:
    """A recording's turns, sorted by start time."""

    recording: Path
    seconds: float
    classes: tuple[str, ...]
    turns: tuple[TimedTurn, ...] = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return {
            "recording": self.recording.name,
            "seconds": self.seconds,
            "classes": list(self.classes),
            "turns": [asdict(turn) for turn in self.turns],
        }

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Writes CSV, JSON Lines, RTTM, WebVTT or HTML, by the suffix of `path`.

        Raises `UserError` if `path` is the recording, or without `overwrite` if it exists and is not a prediction file.
        """
        path = Path(path).expanduser()
        check_suffix(path, TIMELINE_SUFFIXES)
        check_prediction_output(path, [self.recording], overwrite)
        if path.suffix.lower() in MULTI_RECORDING_SUFFIXES:
            return save_timelines([self], path)
        with open_text_output(path) as file:
            if path.suffix.lower() == ".vtt":
                write_webvtt(self.turns, file)
            else:
                file.write(render_page(self.as_json(), self.recording, path))


def format_turn_id(recording: Path, index: int) -> str:
    return f"{recording.name}#{index + 1}"


def save_timelines(timelines: Sequence[Timeline], path: Path | None) -> None:
    """Writes one of `MULTI_RECORDING_SUFFIXES`, or CSV to standard output if `path` is None."""
    if not path or path.suffix.lower() != ".rttm":
        return _save_table(timelines, path)
    recording_ids = create_recording_ids([timeline.recording for timeline in timelines])
    with open_text_output(path) as file:
        for recording_id, timeline in zip(recording_ids, timelines, strict=True):
            file.writelines(
                format_rttm_record(recording_id, turn.start, turn.end, turn.speaker) for turn in timeline.turns
            )
            if not timeline.turns and len(timelines) > 1:  # `read_turn_file` rejects a file that omits a recording.
                file.write(format_rttm_record(recording_id, 0, 0, ""))


def _save_table(timelines: Sequence[Timeline], path: Path | None) -> None:
    """Writes the columns of `predict` and `SPAN_COLUMNS` for all `timelines`, to `path` or else standard output."""
    classes = timelines[0].classes
    entries = [(timeline.recording, index, turn) for timeline in timelines for index, turn in enumerate(timeline.turns)]
    utterances = [Utterance(id=format_turn_id(recording, index)) for recording, index, _ in entries]
    predictions = [
        Prediction(turn.label, turn.probabilities, turn.note, turn.error, turn.abstained, turn.cut)
        for _, _, turn in entries
    ]
    rows: list[OutputRow] = []
    for (recording, _, turn), row in zip(entries, build_prediction_rows(utterances, predictions, classes), strict=True):
        file_column = {"file": str(recording)} if len(timelines) > 1 else {}
        rows.append({"id": row["id"]} | {name: getattr(turn, name) for name in SPAN_COLUMNS} | row | file_column)
    if rows or (path and path.suffix.lower() != ".csv"):
        return save_rows(rows, path)
    with open_text_output(path) as file:  # CSV readers need a header even if there are no rows.
        csv.writer(file).writerow(["id", *SPAN_COLUMNS, "predicted", *(f"p_{name}" for name in classes)])


def write_webvtt(turns: Iterable[TimedTurn], file: TextIO) -> None:
    """The label and the truncation mark have class spans, by which `parse_subtitles` excludes them from the text."""
    file.write("WEBVTT\n")
    for turn in turns:
        voice = f"<v {_escape_cue_text(turn.speaker)}>" if turn.speaker.strip() else ""
        label = _escape_cue_text(turn.label) + "?" * bool(turn.abstained) if turn.label else "no prediction"
        annotations = f"<c.emotion>[{label}]</c>" + " <c.cut>[cut]</c>" * turn.cut
        timing = f"{_format_timestamp(turn.start)} --> {_format_timestamp(turn.end)}"
        file.write(f"\n{timing}\n{voice}{annotations} {_escape_cue_text(turn.text)}".rstrip() + "\n")


def _escape_cue_text(text: str) -> str:
    return html.escape(" ".join(text.split()), quote=False).replace("{\\", "&#123;\\")


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
