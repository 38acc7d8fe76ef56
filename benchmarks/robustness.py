"""A speech study's UWA on its unseen speakers under each recording condition, pooled over folds.

    emojax study --config=speech:ravdess --workdir=runs/ravdess --config.study.seeds=1
    python -m benchmarks.robustness runs/ravdess --noise=DIR

A clip that gets no emotion counts as an error. The last row is the share of the clips in DIR that get one.
"""

import argparse
from pathlib import Path

import numpy as np

import emojax
from benchmarks.tables import print_header, print_row
from emojax.config.loading import load_config
from emojax.corpora.audio_files import read_audio_directory
from emojax.evaluation.condition_names import CONDITIONS, NON_SPEECH
from emojax.evaluation.conditions import predict_under_condition
from emojax.scoring.metrics import NO_PREDICTION, compute_metrics, get_class_ids
from emojax.training.data import prepare_data

CLEAN = "clean"
ROWS = [CLEAN, *(name for name in CONDITIONS if name != NON_SPEECH)]


def predict_run(run: Path, split: str, condition: str, noise: Path | None) -> list[tuple[str | None, str]]:
    """The label and the predicted class of each row."""
    model, data = emojax.load(run), prepare_data(load_config(run / "config.json"))
    turns = [turn for turn in data.corpus.turns if turn.split == split and turn.label in model.classes]
    if condition == CLEAN:
        predictions = model.build_predictions(model.compute_probabilities(turns))
        return [(turn.label, prediction.label) for turn, prediction in zip(turns, predictions, strict=True)]
    result = predict_under_condition(model, turns, condition, noise)
    return list(zip(result.labels, result.predicted, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("--noise", type=Path, help="recordings without speech; by default noise is synthesised")
    parser.add_argument("--split", default="test", choices=("validation", "test"))
    parser.add_argument("--conditions", nargs="+", default=ROWS, choices=ROWS)
    flags = parser.parse_args()
    runs = sorted(path.parent for path in flags.study.rglob("run.json"))
    print_header("input", "rows", "with an emotion, %", "UWA")
    for condition in flags.conditions:
        rows = [row for run in runs for row in predict_run(run, flags.split, condition, flags.noise)]
        labels, predicted = np.array(rows).T
        classes = np.unique(labels).tolist()
        predicted_ids = np.where(predicted == "", NO_PREDICTION, get_class_ids(predicted.tolist(), classes))
        uwa = compute_metrics(get_class_ids(labels.tolist(), classes), predicted_ids, classes)["uwa"]
        print_row(condition, f"{len(rows):,}", f"{100 * np.mean(predicted != ''):.1f}", f"{100 * uwa:.1f}")
    if flags.noise:
        result = emojax.load(runs[0]).compute_probabilities(read_audio_directory(flags.noise).turns)
        print_row("no speech", f"{len(result.probabilities):,}", f"{100 * result.has_prediction.mean():.1f}", "")


if __name__ == "__main__":
    main()
