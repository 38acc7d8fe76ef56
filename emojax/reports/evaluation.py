"""The report of `evaluate`, and the tables that it also prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from emojax.formatting import escape_name, format_count
from emojax.reports.arms import pool_runs
from emojax.reports.page import render_page
from emojax.reports.runs import StoredRun, TurnPredictions
from emojax.reports.tables import ReportRow, ReportTable, build_score_table, format_interval
from emojax.scoring.formatting import SCORE_NAMES, format_percent

MAX_VALUES_SHOWN = 50
_DESCRIPTION = (
    "The saved model does not record its training speakers or turns. If this data shares any, the scores are too high."
)


@dataclass(frozen=True)
class EvaluationRun(StoredRun):
    """One evaluated split, presented as the `test` split of a run that has no training history."""

    predictions: TurnPredictions

    def read_predictions(self) -> TurnPredictions:
        return self.predictions


def render_evaluation_report(run: EvaluationRun, tables: Sequence[ReportTable]) -> str:
    arm = pool_runs(run.settings["model.name"], [run], run.settings)
    score_table = build_score_table(f"{arm.name} on {arm.corpus}", [arm])
    return render_page([arm], _DESCRIPTION, score_table, evaluation_tables=tables)


def render_empty_report(title: str) -> str:
    return render_page([], "", ReportTable(title, (), [], ["No row could be scored."]), evaluation_tables=[])


def build_interval_table(metrics: Mapping[str, Mapping[str, Any]]) -> ReportTable:
    rows = [
        (
            f"{split}, over {_format_resampled(scores)}",
            *(format_interval(scores["intervals"][key]) for key in SCORE_NAMES),
        )
        for split, scores in metrics.items()
    ]
    return _build_table("95% intervals", tuple(SCORE_NAMES.values()), rows, "")


def build_column_tables(
    scores: Mapping[str, Any], key: str, protocol: str, pseudonyms: Mapping[str | None, str]
) -> list[ReportTable]:
    """Returns a table of the score `key` for each column in `scores["by"]`. `pseudonyms` replace its values."""
    header, tables = (SCORE_NAMES[key], "95% interval", "WA", "turns", "no emotion"), []
    for column, entries in scores.get("by", {}).items():
        largest_values = sorted(entries, key=lambda value: -entries[value]["scored_turns"])[:MAX_VALUES_SHOWN]
        rows = [
            (
                escape_name(pseudonyms.get(value, value)) or "(empty)",
                format_percent(entry[key]),
                format_interval(entry["intervals"][key]),
                format_percent(entry["wa"]),
                *_format_counts(entry),
            )
            for value, entry in entries.items()
            if value in largest_values
        ]
        notes = [
            "Means over classes take only the classes that a value has. An interval resamples the value's speakers or "
            "dialogues or, if it has only one, its turns."
        ]
        if len(rows) < len(entries):
            notes.append(f"These are the {len(rows)} commonest of {len(entries):,} values. metrics.json has them all.")
        tables.append(_build_table(f"By {escape_name(column)}", header, rows, protocol, notes))
    return tables


def build_condition_tables(scores: Mapping[str, Any], key: str, protocol: str) -> list[ReportTable]:
    """Returns the tables of `scores["conditions"]`: one for the score `key`, and one for clips with no speech."""
    conditions, tables = scores.get("conditions", {}), []
    if entries := {name: entry for name, entry in conditions.items() if "difference" in entry}:
        header = SCORE_NAMES[key], "difference", "95% interval", "clean", "turns", "no emotion"
        rows = [
            (
                name,
                format_percent(entry[key]),
                f"{100 * entry['difference'][key]:+.2f}",
                format_interval(entry["difference_intervals"][key]),
                format_percent(entry["clean"][key]),
                *_format_counts(entry),
            )
            for name, entry in entries.items()
        ]
        notes = [
            "Each difference is in points from the clean score of the same clips, and its interval is paired. "
            "A turn that gets no emotion counts as an error.",
            *(f"{name}: {entry['description']}." for name, entry in entries.items()),
        ]
        tables.append(_build_table("Recording conditions", header, rows, protocol, notes))
    for name, entry in conditions.items():
        if name not in entries:
            row = name, format_percent(entry["predicted_fraction"]), f"{entry['predicted_clips']} of {entry['clips']}"
            notes = [f"{name}: {entry['description']}. Lower is better."]
            tables.append(_build_table("Clips with no speech", ("with emotion", "clips"), [row], "In percent", notes))
    return tables


def _build_table(
    title: str, header: tuple[str, ...], rows: Sequence[tuple[str, ...]], protocol: str, notes: Sequence[str] = ()
) -> ReportTable:
    return ReportTable(title, ("", *header), [ReportRow(protocol, cells, "slice") for cells in rows], list(notes))


def _format_counts(entry: Mapping[str, Any]) -> tuple[str, str]:
    return f"{entry['scored_turns']:,}", f"{entry['unpredicted_turns']:,}"


def _format_resampled(scores: Mapping[str, Any]) -> str:
    return format_count(scores["resampled"]["count"], scores["resampled"]["unit"])
