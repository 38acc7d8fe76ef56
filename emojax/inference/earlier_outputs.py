"""Recognises the files that `predict` and `evaluate` wrote, for the rule in `storage/replacement.py`."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from emojax.artifacts.rttm import is_generated_rttm
from emojax.artifacts.run_files import (
    EVALUATION_REPORT_MARKER,
    METRICS_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
    check_not_run_result,
)
from emojax.corpora.utterance import SPLITS
from emojax.storage.replacement import OutputPredicate, check_output, is_recognised, read_head

SPAN_COLUMNS = ("start", "end", "speaker", "text")
"""The columns that a timeline's table adds after `id`."""

_COLUMNS = frozenset({"id", "label", "predicted", "abstained", "cut", "note", "error", "file"})
_SPAN_COLUMN_SET = frozenset(SPAN_COLUMNS)


def check_prediction_output(path: Path, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
    """Raises `UserError` unless `predict` or `Timeline.save` may write `path`."""
    check_not_run_result(path)
    check_output(path, _is_predict_output, inputs, overwrite)


def check_evaluation_output(directory: Path, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
    """Raises `UserError` unless `evaluate` may write all of its files in `directory`."""
    input_paths = list(inputs)
    predicates: dict[str, OutputPredicate] = {
        PREDICTIONS_FILE: _is_labelled_prediction_table,
        METRICS_FILE: is_metrics_file,
        REPORT_FILE: lambda path: EVALUATION_REPORT_MARKER in read_head(path),
    }
    for name, is_earlier_output in predicates.items():
        check_not_run_result(directory / name)
        check_output(directory / name, is_earlier_output, input_paths, overwrite)


def is_prediction_table(path: Path, extra_columns: frozenset[str] = _SPAN_COLUMN_SET) -> bool:
    """False if the user has added a column or corrected a value of `predicted`."""
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".jsonl":
            return all(
                _has_prediction_columns(row, extra_columns) and _is_unedited(row) for row in map(json.loads, file)
            )
        rows = csv.DictReader(file)
        return _has_prediction_columns(rows.fieldnames or (), extra_columns) and all(map(_is_unedited, rows))


def _is_labelled_prediction_table(path: Path) -> bool:
    return read_head(path).startswith("id,label,") and is_prediction_table(path, frozenset())


def is_metrics_file(path: Path) -> bool:
    """The object is empty if no row could be scored."""
    metrics = json.loads(path.read_bytes())
    required_keys = {"uwa", "confusion", "scored_turns"}
    return all(split in SPLITS and required_keys <= scores.keys() for split, scores in metrics.items())


def _is_predict_output(path: Path) -> bool:
    if path.suffix.lower() == ".rttm":
        with path.open(encoding="utf-8") as lines:
            return is_generated_rttm(lines)
    if path.suffix.lower() == ".vtt":
        return _is_timeline_subtitles(path)
    if path.suffix.lower() == ".html":
        return all(marker in read_head(path) for marker in ('<main id="timeline"', "Predicted by emojax"))
    is_evaluation = path.name == PREDICTIONS_FILE and is_recognised(path.with_name(METRICS_FILE), is_metrics_file)
    return not is_evaluation and is_prediction_table(path)


def _is_timeline_subtitles(path: Path) -> bool:
    """Every cue has the span that holds its predicted class."""
    with path.open(encoding="utf-8") as lines:
        if lines.readline(16) != "WEBVTT\n":
            return False
        return all("<c.emotion>" in next(lines, "") for line in lines if "-->" in line)


def _has_prediction_columns(names: Iterable[str], extra_columns: frozenset[str]) -> bool:
    """A column that the user added may have a known name, such as `label`, so its position is checked too."""
    columns = list(names)
    fixed_columns = {name for name in columns if not name.startswith("p_")}
    if not {"id", "predicted"} <= fixed_columns <= _COLUMNS | extra_columns or len(fixed_columns) == len(columns):
        return False
    input_columns = fixed_columns & {"label", *_SPAN_COLUMN_SET}
    leading_columns = set(columns[: columns.index("predicted")])
    return input_columns <= leading_columns and input_columns in (set(), {"label"}, _SPAN_COLUMN_SET)


def _is_unedited(row: Mapping[str, Any]) -> bool:
    """`predicted` is a most probable class, or is empty together with the probabilities."""
    cells = {name[2:]: cell for name, cell in row.items() if name.startswith("p_")}
    probabilities = {name: float(cell) for name, cell in cells.items() if cell not in (None, "")}
    if not probabilities:
        return not row["predicted"]
    max_probability = max(probabilities.values())
    best_classes = [name for name, probability in probabilities.items() if probability == max_probability]
    return any(row["predicted"] in (name, f"'{name}") for name in best_classes)  # CSV escapes a formula with '.
