"""The tables of scores and paired tests, as plain text that each output format escapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from emojax.formatting import format_count
from emojax.reports.arms import ArmResults, PerSeed
from emojax.reports.comparisons import ArmComparison
from emojax.scoring.formatting import SCORE_NAMES, format_percent
from emojax.scoring.intervals import ConfidenceInterval

NOT_AVAILABLE = "n/a"


@dataclass(frozen=True)
class ReportRow:
    """`kind` is `arm`, `baseline`, `abstention`, `slice`, or, indented below an arm, `folds` or `published`."""

    protocol: str
    cells: tuple[str, ...]
    kind: str = "arm"

    @property
    def is_indented(self) -> bool:
        return self.kind in ("folds", "published")


@dataclass(frozen=True)
class ReportTable:
    """The first column holds names, and the others values."""

    title: str
    header: tuple[str, ...]
    rows: list[ReportRow]
    notes: list[str] = field(default_factory=list)

    def group_rows(self) -> list[tuple[str, list[ReportRow]]]:
        """Groups consecutive rows by protocol, which every format prints above them."""
        return [(protocol, list(rows)) for protocol, rows in groupby(self.rows, lambda row: row.protocol)]


def build_score_table(
    title: str, arms: Sequence[ArmResults], skipped: Sequence[Mapping[str, str]] = (), sweep_note: str = ""
) -> ReportTable:
    """`skipped` has the `name` and `reason` of each arm that was not run."""
    keys, rows = get_score_keys(arms), []
    for group in group_by_protocol(arms):
        rows += [row for arm in group for row in _build_arm_rows(arm, keys)] + _build_baseline_rows(group, keys)
    notes = _build_score_notes(arms)
    for reason in dict.fromkeys(entry["reason"] for entry in skipped):
        notes.append(f"Not run: {'; '.join(entry['name'] for entry in skipped if entry['reason'] == reason)}. {reason}")
    header = ("", *(SCORE_NAMES[key] for key in keys), "95% interval")
    return ReportTable(title, header, rows, notes + [sweep_note] * bool(sweep_note))


def build_comparison_table(pairs: Sequence[ArmComparison]) -> ReportTable:
    rows = [
        ReportRow(
            pair.arm.protocol,
            (
                f"{pair.arm.name} against {pair.reference_name}",
                f"{SCORE_NAMES[pair.arm.primary_metric]} {100 * pair.difference.value:+.2f}",
                format_interval(pair.difference.compute_interval()),
                f"{_format_p_value(pair.seed_p)} ({format_count(pair.seed_count, 'seed')})",
                f"{_format_p_value(pair.bootstrap_p)} ({format_group_count(pair.arm)})",
            ),
        )
        for pair in pairs
        if pair.difference
    ]
    notes = [
        "Differences are in points. Tests are two-sided, and each column of p-values is Holm-adjusted; intervals are "
        "not. The t-test asks whether a difference would survive training again, and needs two seeds. The bootstrap "
        "asks whether it would survive other test data. A difference to rely on passes both."
    ] * bool(rows)
    for pair in pairs:
        if pair.skip_reason:
            notes.append(f"{pair.arm.name} is not tested against {pair.reference_name}: {pair.skip_reason}.")
    return ReportTable("Paired tests", ("", "difference", "95% interval", "p, t-test", "p, bootstrap"), rows, notes)


def get_score_keys(arms: Sequence[ArmResults]) -> list[str]:
    """Omits micro F1 where it is redundant: it equals WA unless there is a background class."""
    has_micro_f1 = any(arm.background or "micro_f1" in (arm.primary_metric, *arm.published) for arm in arms)
    return [key for key in SCORE_NAMES if has_micro_f1 or key != "micro_f1"]


def group_by_protocol(arms: Sequence[ArmResults]) -> list[list[ArmResults]]:
    protocols = dict.fromkeys(arm.protocol for arm in arms)
    return [[arm for arm in arms if arm.protocol == protocol] for protocol in protocols]


def format_mean(seed_values: PerSeed | Sequence[float]) -> str:
    """Formats the mean in percent, with the standard deviation if there are several seeds."""
    values = np.asarray(seed_values)
    return format_percent(values.mean()) + (f" ± {format_percent(values.std(ddof=1))}" if len(values) > 1 else "")


def format_interval(interval: ConfidenceInterval | None) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}" if interval else NOT_AVAILABLE


def format_group_count(arm: ArmResults) -> str:
    return format_count(arm.groups.count, arm.groups.kind)


def _format_p_value(p_value: float | None) -> str:
    return NOT_AVAILABLE if p_value is None else "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _build_arm_rows(arm: ArmResults, keys: Sequence[str]) -> Iterator[ReportRow]:
    interval = format_interval(arm.estimates[arm.primary_metric].compute_score_interval())
    cells = [format_mean(arm.seed_scores[key]) for key in keys]
    yield ReportRow(arm.protocol, (arm.name, *cells, f"{SCORE_NAMES[arm.primary_metric]} {interval}"))
    if len(arm.fold_runs) > 1:
        cells = [format_mean(arm.average_metric("test", key)) for key in keys]
        yield ReportRow(arm.protocol, (f"mean of {len(arm.fold_runs)} folds", *cells, ""), "folds")
    if arm.published:
        cells = [format_percent(arm.published[key]) if key in arm.published else "" for key in keys]
        yield ReportRow(arm.protocol, ("published", *cells, ""), "published")


def _build_baseline_rows(arms: Sequence[ArmResults], keys: Sequence[str]) -> list[ReportRow]:
    """Returns one row, unless arms with the same protocol have different baselines."""
    arm_names: dict[tuple[str, ...], list[str]] = {}
    for arm in arms:
        arm_names.setdefault(tuple(format_percent(arm.baseline_scores[key]) for key in keys), []).append(arm.name)
    suffixes = {cells: f" ({', '.join(names)})" * (len(arm_names) > 1) for cells, names in arm_names.items()}
    return [
        ReportRow(arms[0].protocol, (f"Majority class{suffix}", *cells, ""), "baseline")
        for cells, suffix in suffixes.items()
    ]


def _describe_method(arm: ArmResults) -> Iterator[str]:
    yield "Test scores are in percent."
    if len(arm.seeds) > 1:
        yield f"Mean ± standard deviation over {len(arm.seeds)} seeds."
    elif "history" in arm.runs[0].record:  # An evaluation has no training history.
        yield "One seed."
    if len(arm.fold_runs) > 1:
        yield f"A seed's score pools the test predictions of {len(arm.fold_runs)} folds."
    yield f"The bootstrap resamples {format_group_count(arm)}."
    if arm.groups.are_too_few:
        yield f"Only a few {arm.groups.kind}s hold most test turns, so the interval is a rough guide."
    if arm.groups.kind == "turn":
        yield "That takes turns as independent: if they share a speaker or dialogue, intervals are too narrow."
    if arm.unpredicted_count:
        yield f"Scored turns that get no emotion count as errors: {arm.unpredicted_count:,}."
    if arm.background:
        yield f"Micro F1 leaves out {arm.background}."
    if any(run.record["leakage"] for run in arm.fold_runs):
        yield "The splits overlap: see the leakage audit in the report."


def _build_score_notes(arms: Sequence[ArmResults]) -> list[str]:
    """Returns a note with the sentences common to all arms, then one for each subset of arms."""
    arm_names: dict[str, list[str]] = {}
    for arm in arms:
        for sentence in _describe_method(arm):
            arm_names.setdefault(sentence, []).append(arm.name)
    common = [sentence for sentence, names in arm_names.items() if len(names) == len(arms)]
    by_subset: dict[str, list[str]] = {}
    for sentence, names in arm_names.items():
        if len(names) < len(arms):
            by_subset.setdefault(", ".join(names), []).append(sentence)
    if any(arm.published for arm in arms):
        common.append("Published figures were not measured here, and follow their authors' protocol.")
    subset_notes = [f"For {subset}: {' '.join(sentences)}" for subset, sentences in by_subset.items()]
    return [" ".join(common)] * bool(common) + subset_notes
