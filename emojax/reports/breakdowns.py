"""An arm's test results by class, by speaker and by misclassified turn. The templates call these functions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np
from jaxtyping import Float

from emojax.formatting import format_count
from emojax.reports.arms import ArmResults, PerSeed, format_folds
from emojax.reports.runs import TurnRecord
from emojax.scoring import metrics

MAX_CLASSES = 50
MAX_SPEAKERS = 30
MAX_MISCLASSIFICATIONS = 8
TURNS_BEFORE, TURNS_AFTER = 3, 1


@dataclass(frozen=True)
class SliceScores:
    """The scores of one class or speaker."""

    name: str
    turn_count: int
    scores: dict[str, PerSeed]


@dataclass(frozen=True)
class ConfusionMatrix:
    """`counts` is the mean over seeds, and `fractions` is `counts` divided by each true class's support."""

    classes: list[str]
    counts: Float[np.ndarray, "classes classes"]
    fractions: Float[np.ndarray, "classes classes"]


@dataclass(frozen=True)
class Misclassification:
    turn: TurnRecord
    turns_before: list[TurnRecord]
    turns_after: list[TurnRecord]
    predicted: str
    confidence: float


def score_classes(arm: ArmResults) -> list[SliceScores]:
    scores, support = metrics.compute_class_scores(arm.outcome_counts), arm.outcome_counts[0, 1]
    return [
        SliceScores(name, int(support[class_id]), {key: values[:, class_id] for key, values in scores.items()})
        for class_id, name in enumerate(arm.classes)
    ]


def compute_confusions(arm: ArmResults) -> ConfusionMatrix:
    """Returns the matrix of the `MAX_CLASSES` most frequent classes."""
    total = sum(metrics.compute_confusion_matrix(arm.true_ids, ids, len(arm.classes)) for ids in arm.predicted_ids)
    support = arm.outcome_counts[0, 1]
    class_ids = np.sort(np.argsort(-support, kind="stable")[:MAX_CLASSES])
    counts = np.asarray(total)[np.ix_(class_ids, class_ids)] / len(arm.predicted_ids)
    fractions = counts / np.maximum(support[class_ids, None], 1)
    return ConfusionMatrix([arm.classes[class_id] for class_id in class_ids], counts, fractions)


def score_speakers(arm: ArmResults) -> list[SliceScores]:
    """Returns a slice for each of the `MAX_SPEAKERS` speakers with the most scored turns, then one for the rest."""
    turn_counts = Counter(turn.speaker for turn in compress(arm.turns, arm.is_scored) if turn.speaker)
    names = [name for name, _ in turn_counts.most_common(MAX_SPEAKERS)]
    group_by_speaker = dict.fromkeys(turn_counts, len(names)) | {name: index for index, name in enumerate(names)}
    if len(turn_counts) > len(names):
        names.append(format_count(len(turn_counts) - len(names), "other speaker"))
    group_ids = np.array([group_by_speaker.get(turn.speaker or "", len(names)) for turn in arm.turns])
    counts = np.array(
        [metrics.count_outcomes(arm.true_ids, ids, len(arm.classes), group_ids) for ids in arm.predicted_ids]
    )
    scores = metrics.compute_overall_scores(counts, arm.classes, arm.background)
    return [
        SliceScores(name, int(counts[0, index, 1].sum()), {key: values[:, index] for key, values in scores.items()})
        for index, name in enumerate(names)
    ]


def find_misclassifications(arm: ArmResults) -> list[Misclassification]:
    """Returns the most confident errors of the probabilities averaged over seeds."""
    predicted_ids, confidence = arm.mean_probabilities.argmax(1), arm.mean_probabilities.max(1)
    indices = np.flatnonzero(arm.is_scored & ~np.isnan(confidence) & (predicted_ids != arm.true_ids))
    errors: dict[int, Misclassification] = {}
    for index in indices[np.argsort(-confidence[indices], kind="stable")]:
        turn, predicted = arm.turns[index], arm.classes[predicted_ids[index]]
        if turn.turn not in errors:  # Several folds may test the same turn.
            before, after = _get_context(turn, arm.turns)
            errors[turn.turn] = Misclassification(turn, before, after, predicted, float(confidence[index]))
        if len(errors) == MAX_MISCLASSIFICATIONS:
            break
    return list(errors.values())


def compute_rating_percentiles(arm: ArmResults, dimension: str) -> dict[str, list[float]]:
    """Returns each true class's 5th, 25th, 50th, 75th and 95th percentiles of `dimension`: valence or arousal."""
    ratings = np.array([getattr(turn, dimension) for turn in arm.turns], float)
    true_ids = np.where(np.isfinite(ratings), arm.true_ids, metrics.UNSCORED)
    return {
        name: np.percentile(ratings[true_ids == class_id], [5, 25, 50, 75, 95]).tolist()
        for class_id, name in enumerate(arm.classes)
        if (true_ids == class_id).any()
    }


def count_out_of_vocabulary_turns(arm: ArmResults) -> int | None:
    """Counts the scored turns with no word in the model's vocabulary. Returns None if it has no vocabulary."""
    word_counts = [turn.known_words for turn in compress(arm.turns, arm.is_scored) if turn.known_words is not None]
    return word_counts.count(0) if word_counts else None


def merge_record_lines(arm: ArmResults, key: str) -> Iterator[str]:
    """Yields each distinct line under `key` in the runs' `run.json`, prefixed by its folds unless all have it."""
    folds_by_line: dict[str, set[int]] = {}
    for run in arm.runs:
        for line in run.record[key]:
            folds_by_line.setdefault(line, set()).add(run.fold)
    fold_count = len(arm.fold_runs)
    for line, folds in folds_by_line.items():
        yield line if len(folds) == fold_count else f"{format_folds(folds).capitalize()}: {line}"


def _get_context(turn: TurnRecord, turns: list[TurnRecord]) -> tuple[list[TurnRecord], list[TurnRecord]]:
    if turn.dialogue is None:
        return [], []
    dialogue = {other.turn: other for other in turns if other.dialogue == turn.dialogue}.values()
    before = [other for other in dialogue if other.turn < turn.turn]
    return before[-TURNS_BEFORE:], [other for other in dialogue if other.turn > turn.turn][:TURNS_AFTER]
