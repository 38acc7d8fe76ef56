"""The calibration and abstention tables of a report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from emojax.reports.arms import ArmResults
from emojax.reports.runs import StoredRun
from emojax.reports.tables import NOT_AVAILABLE, ReportRow, ReportTable, format_mean, get_score_keys, group_by_protocol
from emojax.scoring.abstention import compute_abstention_metrics
from emojax.scoring.calibration import CALIBRATION_MEASURE, ReliabilityBins, compute_reliability, compute_turn_weights
from emojax.scoring.formatting import SCORE_NAMES

MIN_CONFIDENCES = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9)
_WEIGHTINGS = {
    "equal": "every class counts the same",
    "training": "each class has its share of the training data",
    "custom": "each class has its weight in that prior",
}


def is_calibrated(arm: ArmResults) -> bool:
    """False for runs written before emojax had temperature scaling."""
    return all("calibration" in run.record for run in arm.runs)


def pool_reliability(arm: ArmResults) -> ReliabilityBins:
    """Bins the predictions of all seeds together, so each turn counts once for each seed."""
    weights = np.tile(_compute_weights(arm), len(arm.seeds))
    return compute_reliability(arm.confidence.ravel(), (arm.predicted_ids == arm.true_ids).ravel(), weights)


def build_calibration_table(arms: Sequence[ArmResults]) -> ReportTable:
    calibrated = list(filter(is_calibrated, arms))
    rows = [row for group in group_by_protocol(calibrated) for arm in group for row in _build_calibration_rows(arm)]
    priors = dict.fromkeys(map(_get_prior_name, calibrated))
    notes = [
        "The error is the mean gap, in points, between confidence and accuracy on the test turns: the "
        f"{CALIBRATION_MEASURE}. Chance alone makes it larger on few turns. The temperature was fitted on validation "
        "turns, and changes no predicted class. "
        + " ".join(f"Under the {name} prior, turns are weighted so that {_WEIGHTINGS[name]}." for name in priors)
    ] * bool(rows)
    notes += [
        f"{arm.name} has runs from an emojax that did not calibrate. To calibrate it, train again in a new directory."
        for arm in arms
        if arm not in calibrated
    ]
    header = ("", "calibration error", "without the temperature", "temperature", "prior")
    return ReportTable("Calibration", header, rows, notes)


def build_abstention_table(arm: ArmResults) -> ReportTable:
    keys, rows = get_score_keys([arm]), []
    for threshold in MIN_CONFIDENCES:
        results = [
            compute_abstention_metrics(arm.true_ids, predicted_ids, confidence, threshold, arm.classes, arm.background)
            for predicted_ids, confidence in zip(arm.predicted_ids, arm.confidence, strict=True)
        ]
        retained = [result["kept"] for result in results]
        cells = (
            f"Confidence of {threshold:g} or more" if threshold else "Every turn",
            format_mean([result["coverage"] for result in results]),
            _format_range([_count_classes(scores) if scores else 0 for scores in retained], "d"),
            *(format_mean([scores[key] for scores in retained]) if all(retained) else NOT_AVAILABLE for key in keys),
        )
        rows.append(ReportRow(arm.protocol, cells, "abstention"))
    note = (
        "What --min-confidence would keep, in percent of the scored test turns, and the scores of those turns. Means "
        "over classes take only the classes that are left. To choose a value, use emojax evaluate on validation data."
    )
    return ReportTable("Abstention", ("", "kept", "classes left", *(SCORE_NAMES[key] for key in keys)), rows, [note])


def _build_calibration_rows(arm: ArmResults) -> list[ReportRow]:
    """The uncalibrated error is recorded only for each fold, so with several folds it is in the row of their mean."""
    weights, temperatures = _compute_weights(arm), [run.record["calibration"]["temperature"] for run in arm.runs]
    errors = [
        compute_reliability(confidence, predicted_ids == arm.true_ids, weights).calibration_error
        for predicted_ids, confidence in zip(arm.predicted_ids, arm.confidence, strict=True)
    ]
    pooled, parameters = (arm.name, format_mean(errors)), (_format_range(temperatures, ".2f"), _get_prior_name(arm))
    uncalibrated = _format_fold_mean(arm, lambda run: run.record["calibration"]["test_error_before"])
    if len(arm.fold_runs) == 1:
        return [ReportRow(arm.protocol, (*pooled, uncalibrated, *parameters))]
    fold_mean = _format_fold_mean(arm, lambda run: run.metrics["test"]["calibration_error"])
    cells = (f"mean of {len(arm.fold_runs)} folds", fold_mean, uncalibrated, "", "")
    return [ReportRow(arm.protocol, (*pooled, "", *parameters)), ReportRow(arm.protocol, cells, "folds")]


def _format_fold_mean(arm: ArmResults, get_error: Callable[[StoredRun], Any]) -> str:
    """A run's error is None if it was not measured, or if no test turn got an emotion."""
    return NOT_AVAILABLE if None in map(get_error, arm.runs) else format_mean(arm.average_over_folds(get_error))


def _count_classes(scores: Mapping[str, Any]) -> int:
    return sum(class_scores["turns"] > 0 for class_scores in scores["per_class"].values())


def _compute_weights(arm: ArmResults) -> Float[np.ndarray, " turns"]:
    """Returns the turns' weights under the mean of the folds' priors."""
    priors = [[run.record["calibration"]["shares"].get(name, 0) for name in arm.classes] for run in arm.fold_runs]
    return compute_turn_weights(arm.true_ids, np.mean(priors, 0))


def _get_prior_name(arm: ArmResults) -> str:
    return arm.runs[0].record["calibration"]["prior"]


def _format_range(values: Sequence[float], format_spec: str) -> str:
    return " to ".join(dict.fromkeys(format(value, format_spec) for value in (min(values), max(values))))
