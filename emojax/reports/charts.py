"""Chart geometry, in percent of the plot area. The templates draw it as inline SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from emojax.reports.arms import ArmResults
from emojax.scoring.calibration import BIN_COUNT, ReliabilityBins

MAX_CURVE_POINTS = 100


@dataclass(frozen=True)
class ChartAxis:
    ticks: list[float]

    def get_position(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)


@dataclass(frozen=True)
class LearningCurves:
    """A polyline for each run, with a marker on its selected epoch. The origin is at the top left."""

    x_axis: ChartAxis
    y_axis: ChartAxis
    polylines: list[str]
    markers: list[tuple[float, float]]


@dataclass(frozen=True)
class ReliabilityPoint:
    """A bin of a reliability diagram. `bar_height` is relative to the largest bin."""

    bin_centre: float
    turn_count: float
    confidence: float
    accuracy: float
    bar_height: float


def make_axis(values: Iterable[float], min_step: float = 0.0) -> ChartAxis:
    """Returns up to about six round ticks that enclose `values`."""
    values = list(values)
    low, high = min(values, default=0), max(values, default=0)
    target_step = max((high - low) / 5 if high - low > 1e-9 else 1, min_step)
    power = 10.0 ** math.floor(math.log10(target_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= target_step)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return ChartAxis([index * step for index in range(first, max(last, first + 1) + 1)])


def make_score_axis(arms: Sequence[ArmResults], key: str, extra_scores: Sequence[float] = ()) -> ChartAxis:
    """Returns an axis that encloses each seed's score `key`, its intervals and `extra_scores`."""
    values = list(extra_scores)
    for arm in arms:
        values += [*arm.seed_scores[key], *(arm.estimates[key].compute_score_interval() or ())]
    return make_axis(100 * value for value in values)


def make_loss_curves(arm: ArmResults) -> LearningCurves:
    return _make_curves(arm, [[epoch["loss"] for epoch in run.record["history"]] for run in arm.runs])


def make_validation_curves(arm: ArmResults) -> LearningCurves:
    key = arm.primary_metric
    return _make_curves(arm, [[100 * epoch["validation"][key] for epoch in run.record["history"]] for run in arm.runs])


def make_reliability_points(bins: ReliabilityBins, seed_count: int) -> list[ReliabilityPoint]:
    """Returns a point for each non-empty bin. Turn counts are means over seeds."""
    fractions = bins.confidence, bins.accuracy, bins.turn_counts / bins.turn_counts.max(initial=1)
    columns = ((100 * values).round(1).tolist() for values in fractions)
    return [
        ReliabilityPoint(100 * (index + 0.5) / BIN_COUNT, turn_count / seed_count, *percentages)
        for index, (turn_count, *percentages) in enumerate(zip(bins.turn_counts.tolist(), *columns, strict=True))
        if turn_count
    ]


def _make_curves(arm: ArmResults, series: Sequence[Sequence[float]]) -> LearningCurves:
    x_axis = make_axis([0, *map(len, series)], min_step=1)
    y_axis = make_axis(value for values in series for value in values if math.isfinite(value))
    polylines, markers = [], []
    for run, values in zip(arm.runs, series, strict=True):
        best_epoch, stride = run.record["best_epoch"], math.ceil(len(values) / MAX_CURVE_POINTS)
        points = {
            epoch: (x_axis.get_position(epoch), round(100 - y_axis.get_position(value), 1))
            for epoch, value in enumerate(values, 1)
            if math.isfinite(value) and (epoch % stride == 0 or epoch in (1, best_epoch, len(values)))
        }
        polylines.append(" ".join(f"{x:g},{y:g}" for x, y in points.values()))
        markers += [points[best_epoch]] if best_epoch in points else []
    return LearningCurves(x_axis, y_axis, polylines, markers)
