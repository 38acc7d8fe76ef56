"""The `evaluate` command."""

import argparse
import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from emojax.artifacts.json_files import save_json
from emojax.artifacts.rows import save_rows
from emojax.artifacts.run_files import METRICS_FILE, PREDICTIONS_FILE, REPORT_FILE
from emojax.cli.inference import list_input_files, load_predictor, log_notes, read_input_files, report_diagnostics
from emojax.config.schema import DataSettings
from emojax.corpora import Corpus
from emojax.corpora.audio_files import is_bare_file
from emojax.corpora.manifest.class_directories import label_by_path
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.evaluation.class_map import create_class_map
from emojax.evaluation.columns import group_by_column
from emojax.evaluation.condition_names import CONDITIONS, JOINED
from emojax.evaluation.conditions import check_condition
from emojax.evaluation.results import Evaluation, clear_unscored_labels, list_scored_splits
from emojax.features.audio.noise import NoiseSource
from emojax.formatting import format_list
from emojax.inference.earlier_outputs import check_evaluation_output
from emojax.inference.predictor import Predictor
from emojax.reports.evaluation import render_empty_report
from emojax.scoring.metrics import UNSCORED, ClassIds, get_class_ids
from emojax.storage.atomic import save_text
from emojax.waveform import SAMPLE_RATE

log = logging.getLogger("emojax")


def evaluate_model(flags: argparse.Namespace) -> None:
    """Writes predictions, metrics and a report for `flags.data`. Without splits, all of it is test data."""
    turns: Sequence[Utterance] = read_input_files([flags.data], flags.column, flags.by).turns
    check_evaluation_output(flags.output, list_input_files(flags, [flags.data], turns), flags.overwrite)
    model, turns = load_predictor(flags), _label_by_directory(turns)
    entries = [entry for flag in flags.class_map for entry in DataSettings(class_map=flag).class_map]
    class_map = create_class_map(model, turns, entries)
    turns = class_map.relabel_turns(turns)
    class_ids = _get_scored_class_ids(turns, class_map.classes)
    columns = {column: group_by_column(turns, column) for column in flags.by}
    if flags.conditions:
        _check_conditions(flags, model, turns, class_ids)

    result = model.compute_probabilities(turns, flags.prior)
    probabilities = np.where(
        result.has_prediction[:, None], class_map.merge_probabilities(result.probabilities), np.nan
    )
    result = result._replace(probabilities=probabilities)
    evaluation = Evaluation(class_map, turns, result, flags.prior, flags.min_confidence)
    if unreadable_count := int((evaluation.outcomes.true_ids != class_ids).sum()):
        log.warning("Labelled rows with an error are not scored: %s.", f"{unreadable_count:,}")
    metrics = {split: evaluation.score_split(split, columns) for split in evaluation.splits}
    data_name = flags.data.absolute().name
    report = render_empty_report(data_name)
    if metrics:
        if flags.conditions:
            metrics[evaluation.splits[-1]]["conditions"] = evaluation.score_conditions(flags.conditions, flags.noise)
        notes = [f"Class map: {format_list(entries)}."] * bool(entries)
        notes += [f"Labelled rows with an error are not scored: {unreadable_count:,}."] * bool(unreadable_count)
        report = evaluation.render_report(metrics, data_name, notes)

    check_evaluation_output(flags.output, overwrite=flags.overwrite)  # The files may have changed during inference.
    save_rows(evaluation.build_prediction_rows(), flags.output / PREDICTIONS_FILE)
    save_json(metrics, flags.output / METRICS_FILE)
    save_text(report, flags.output / REPORT_FILE)
    if metrics:
        print(evaluation.format_summary(metrics))
    report_diagnostics(turns, result.diagnostics)


def _check_conditions(
    flags: argparse.Namespace, model: Predictor, turns: Sequence[Utterance], class_ids: ClassIds
) -> None:
    """Raises `UserError` now, before the slow work, if a condition does not apply or the noise is unusable."""
    turns = clear_unscored_labels(turns, class_ids, list_scored_splits(turns, class_ids)[-1])
    for name in flags.conditions:
        if not (name == JOINED and flags.conditions == list(CONDITIONS)):  # If all are asked for, it is only skipped.
            check_condition(model, turns, name)
    NoiseSource(flags.noise).sample(SAMPLE_RATE, np.random.default_rng(0))


def _label_by_directory(turns: Sequence[Utterance]) -> Sequence[Utterance]:
    """Only `evaluate` takes subdirectory names for labels: for `predict` they could be anything, such as dates."""
    if any(turn.label or not is_bare_file(turn) for turn in turns):
        return turns
    corpus = label_by_path(Corpus("the directory", tuple(turns)))
    log_notes(corpus)
    return corpus.turns


def _get_scored_class_ids(turns: Sequence[Utterance], classes: Sequence[str]) -> Int[np.ndarray, " turns"]:
    """Warns of labels that are not in `classes`, and raises `UserError` if no label is."""
    labels = [turn.label for turn in turns]
    class_ids = get_class_ids(labels, classes)
    unknown_labels = Counter(
        label for label, class_id in zip(labels, class_ids, strict=True) if label and class_id == UNSCORED
    )
    if (class_ids == UNSCORED).all():
        if unknown_labels:
            hint = f"Found {format_list(unknown_labels, 10)}. Rename them, as in --class-map=joy=happy."
        elif is_bare_file(turns[0]):
            hint = "Sort the clips into a subdirectory for each class."
        else:
            hint = "Name the column, as in --column=label=Mood."
        raise UserError(f"No row is labelled with one of the model's classes: {', '.join(classes)}. {hint}")
    if unknown_labels:
        counts = format_list([f"{label} ({count:,})" for label, count in unknown_labels.most_common()])
        log.warning("These labels are not among the model's classes, so their rows are not scored: %s.", counts)
    return class_ids
