"""UWA in four classes for every training and test corpus among RAVDESS, EmoDB and nEMO, with 95% intervals.

    python -m benchmarks.cross_corpus --workdir=DIR [--seeds=3] [--set features.speech_encoder=NAME]

Each cell is a study under DIR, so the same command resumes. Each corpus's features are extracted once, and are those
of its ordinary runs with the same feature settings.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import emojax
from benchmarks.tables import print_header, print_row
from emojax.corpora.readers.published import FOUR_CLASSES
from emojax.reports.arms import pool_runs
from emojax.reports.runs import read_run
from emojax.reports.tables import format_interval

CORPORA = ("ravdess", "emodb", "nemo")


def measure_cell(flags: argparse.Namespace, sources: Sequence[str], target: str) -> str:
    """Trains on `sources` and tests on `target`: on unseen speakers, if `target` is the only source."""
    overrides = {"data.classes": FOUR_CLASSES, "study.seeds": flags.seeds} | dict(flags.set)
    if list(sources) != [target]:
        overrides |= {"data.test_corpus": target, "data.extra_corpus": sources[1:]}
    elif flags.folds:
        overrides |= {"data.protocol": "kfold", "data.folds": flags.folds}
    directory = flags.workdir / f"{'+'.join(sources)}-to-{target}"
    emojax.run_study(f"{flags.config}:{sources[0]}", directory, overrides)
    (arm,) = json.loads((directory / "study.json").read_text())["arms"]
    results = pool_runs(target, [read_run(directory / run["folder"]) for run in arm["runs"]], {})
    if "test speakers are also trained on" in results.protocol:
        raise SystemExit(f"--folds={flags.folds} does not keep the speakers of {target} apart. Use --folds=0.")
    estimate = results.estimates["uwa"]
    return f"{100 * estimate.value:.1f} ({format_interval(estimate.compute_score_interval())})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument("--config", default="speech")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--folds", type=int, default=3, help="on the diagonal; 0 is each corpus's own protocol")
    parser.add_argument("--set", action="append", default=[], type=lambda pair: pair.split("=", 1), metavar="KEY=VALUE")
    flags = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("emojax").setLevel(logging.INFO)
    print_header("trained on", *CORPORA)
    for source in CORPORA:
        print_row(source, *(measure_cell(flags, [source], target) for target in CORPORA))
    # The first source gives the validation speakers.
    cells = (measure_cell(flags, [name for name in CORPORA if name != target], target) for target in CORPORA)
    print_row("the other two", *cells)


if __name__ == "__main__":
    main()
