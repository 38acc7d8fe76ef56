"""The names of the files in a run directory and in a study directory."""

import os
from pathlib import Path

from emojax.errors import UserError

RUN_RECORD_FILE = "run.json"
"""Marks a directory as a run's."""
STUDY_RECORD_FILE = "study.json"
"""Marks a directory as a study's."""
CONFIG_FILE = "config.json"
MODEL_DIRECTORY = "model"
CHECKPOINTS_DIRECTORY = "checkpoints"
PREDICTIONS_FILE = "predictions.csv"
TEST_TURNS_FILE = "test_turns.jsonl"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
EVALUATION_REPORT_MARKER = '<meta name="generator" content="emojax evaluate">'
"""Distinguishes the report of `evaluate` from a run's."""
RESULTS_FILE = "results.csv"
SWEEP_FILE = "sweep.csv"
LATEX_TABLE_FILE = "table.tex"
MARKDOWN_TABLE_FILE = "table.md"

RUN_RESULT_FILES = (
    CONFIG_FILE,
    MODEL_DIRECTORY,
    PREDICTIONS_FILE,
    TEST_TURNS_FILE,
    METRICS_FILE,
    RUN_RECORD_FILE,
    REPORT_FILE,
)
"""A finished run's files, in upload order."""
STUDY_RESULT_FILES = (
    RESULTS_FILE,
    SWEEP_FILE,
    PREDICTIONS_FILE,
    LATEX_TABLE_FILE,
    MARKDOWN_TABLE_FILE,
    REPORT_FILE,
    STUDY_RECORD_FILE,
)


def check_not_run_result(path: Path) -> None:
    """Raises `UserError` if `path` is a result file of a run or a study, which only `train` and `study` may write."""
    target = Path(os.path.realpath(path))
    for record, names in (RUN_RECORD_FILE, RUN_RESULT_FILES), (STUDY_RECORD_FILE, (*STUDY_RESULT_FILES, CONFIG_FILE)):
        if target.name in names and (target.parent / record).exists():
            raise UserError(
                f"{target.parent} holds a run or a study, whose {target.name} would be overwritten. "
                "Name another output."
            )
