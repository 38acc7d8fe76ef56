"""Renders the HTML report: one file, with no script and no external resource."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from emojax.artifacts.run_files import EVALUATION_REPORT_MARKER
from emojax.formatting import format_count
from emojax.reports import breakdowns, calibration, charts, tables
from emojax.reports.arms import ArmResults
from emojax.reports.markup import replace_unprintable
from emojax.reports.settings import format_setting
from emojax.reports.tables import ReportTable
from emojax.reports.transcripts import find_subsets, summarise_transcripts
from emojax.scoring.formatting import SCORE_NAMES, format_percent


def render_page(
    arms: Sequence[ArmResults],
    description: str,
    score_table: ReportTable,
    comparison_table: ReportTable | None = None,
    *,
    evaluation_tables: Sequence[ReportTable] | None = None,
) -> str:
    """`evaluation_tables`, even if empty, makes it the report of `evaluate`, which omits what only training knows."""
    qualities = summarise_transcripts(arms)
    arm_names_by_audit: dict[tuple[str, ...], list[str]] = {}
    for arm in arms:
        arm_names_by_audit.setdefault(tuple(breakdowns.merge_record_lines(arm, "leakage")), []).append(arm.name)
    page = _load_template().render(
        title=score_table.title,
        description=description,
        arms=arms,
        score_table=score_table,
        comparison_table=comparison_table,
        evaluation_tables=evaluation_tables or (),
        is_evaluation=evaluation_tables is not None,
        evaluation_marker=EVALUATION_REPORT_MARKER,
        qualities=qualities,
        subsets=find_subsets(qualities, arms),
        arm_names_by_audit=arm_names_by_audit,
        versions=sorted({pair for arm in arms for run in arm.runs for pair in run.record["versions"].items()}),
    )
    return replace_unprintable(page)


@cache
def _load_template() -> Template:
    """The templates use these modules' names, which mypy does not check. `StrictUndefined` makes a wrong one fail."""
    environment = Environment(
        loader=PackageLoader("emojax.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        breakdowns=breakdowns, calibration=calibration, charts=charts, tables=tables, SCORE_NAMES=SCORE_NAMES, zip=zip
    )
    filters = format_percent, format_count, format_setting, tables.format_mean, tables.format_interval
    environment.filters.update({function.__name__: function for function in filters}, get_score_name=SCORE_NAMES.get)
    return environment.get_template("report.html")
