"""Metrics as plain-text tables, for the terminal and the model card."""

from collections.abc import Mapping, Sequence
from typing import Any

SCORE_NAMES = {"wa": "WA", "uwa": "UWA", "weighted_f1": "weighted F1", "macro_f1": "macro F1", "micro_f1": "micro F1"}


def format_metrics(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    """Formats `metrics.json`: each split's overall scores, then the last split's per-class scores and confusions."""
    overall_rows = [["", *SCORE_NAMES.values(), "calibration error", "scored turns", "context turns"]] + [
        [
            split,
            *(format_percent(scores[key]) for key in SCORE_NAMES),
            "-" if (error := scores.get("calibration_error")) is None else format_percent(error),
            scores["scored_turns"],
            scores["unscored_turns"],
        ]
        for split, scores in metrics.items()
    ]
    split, scores = list(metrics.items())[-1]
    class_rows = [[split, "precision", "recall", "F1", *(f"as {name}" for name in scores["classes"])]] + [
        [name, *(format_percent(class_scores[key]) for key in ("precision", "recall", "f1")), *confusions]
        for (name, class_scores), confusions in zip(scores["per_class"].items(), scores["confusion"], strict=True)
    ]
    notes = [f"{split}: {note}" for split, scores in metrics.items() for note in scores["notes"]]
    abstentions = {split: scores["abstention"] for split, scores in metrics.items() if "abstention" in scores}
    blocks = [align_columns(overall_rows), align_columns(class_rows), *notes]
    return "\n\n".join(blocks + (_format_abstentions(abstentions) if abstentions else []))


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"


def _format_abstentions(abstentions: Mapping[str, Mapping[str, Any]]) -> list[str]:
    rows, notes = [["", "coverage", *SCORE_NAMES.values()]], []
    for split, abstention in abstentions.items():
        name, scores = f"{split}, confidence {abstention['min_confidence']:g} or more", abstention["kept"]
        cells = (format_percent(scores[key]) if scores else "-" for key in SCORE_NAMES)
        rows.append([name, format_percent(abstention["coverage"]), *cells])
        notes += [f"{name}: {note}" for note in (scores["notes"] if scores else ())]
    return [align_columns(rows), *notes]


def align_columns(rows: Sequence[Sequence[object]]) -> str:
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(name_width), *map(str.rjust, row[1:], widths)]) for row in cells)
