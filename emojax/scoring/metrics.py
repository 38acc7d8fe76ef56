"""Classification metrics, computed from confusion counts so that thousands of resamples are scored at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Real

from emojax.corpora import casefold_name

UNSCORED = -1
"""The class id of a turn that is only context."""
NO_PREDICTION = -2
"""The predicted id of a turn that gets no emotion. It is an error for the true class, and no class's false positive."""

ClassIds = Int[np.ndarray, " turns"]
PerClass = Float[np.ndarray, " classes"]
PerTurnAndClass = Float[np.ndarray, "turns classes"]


def get_class_ids(labels: Sequence[str | None], classes: Sequence[str]) -> ClassIds:
    """Returns each label's index in `classes`, matched by `casefold_name`, or `UNSCORED`."""
    id_by_name = {casefold_name(name): index for index, name in enumerate(classes)}
    id_by_label = {label: id_by_name.get(casefold_name(label), UNSCORED) for label in set(labels) if label}
    return np.array([id_by_label.get(label or "", UNSCORED) for label in labels], np.int32)


def get_predicted_ids(probabilities: PerTurnAndClass) -> ClassIds:
    """Returns each turn's most probable class, or `NO_PREDICTION` if its probabilities are NaN."""
    return np.where(np.isnan(probabilities).any(1), NO_PREDICTION, probabilities.argmax(1))


def get_confidence(probabilities: PerTurnAndClass) -> Float[np.ndarray, " turns"]:
    """Returns each turn's highest probability, or 0 if its probabilities are NaN."""
    return np.nan_to_num(probabilities.max(1))


def count_unpredicted(true_ids: ClassIds, predicted_ids: ClassIds) -> int:
    return int(((true_ids != UNSCORED) & (predicted_ids == NO_PREDICTION)).sum())


def compute_confusion_matrix(
    true_ids: ClassIds, predicted_ids: ClassIds, class_count: int
) -> Int[np.ndarray, "classes classes"]:
    """Counts scored turns by true class (rows) and predicted class (columns). Omits those with no prediction."""
    cells = (true_ids * class_count + predicted_ids)[(true_ids != UNSCORED) & (predicted_ids != NO_PREDICTION)]
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def count_outcomes(
    true_ids: ClassIds, predicted_ids: ClassIds, class_count: int, group_ids: Int[np.ndarray, " turns"] | None = None
) -> Int[np.ndarray, "groups 3 classes"]:
    """Returns each group's correct, true and predicted counts of each class. The default is one group."""
    group_ids = np.zeros_like(true_ids) if group_ids is None else group_ids
    scored, cell_count = true_ids != UNSCORED, (int(group_ids.max(initial=0)) + 1) * class_count
    is_predicted = scored & (predicted_ids != NO_PREDICTION)
    counts = [
        np.bincount((group_ids * class_count + class_ids)[mask], minlength=cell_count).reshape(-1, class_count)
        for class_ids, mask in (
            (true_ids, true_ids == predicted_ids),
            (true_ids, scored),
            (predicted_ids, is_predicted),
        )
    ]
    return np.stack(counts, 1)


def compute_class_scores(
    counts: Real[np.ndarray, "*batch 3 classes"],
) -> dict[str, Float[np.ndarray, "*batch classes"]]:
    """Returns `precision`, `recall` and `f1`, given the result of `count_outcomes`."""
    correct, support, predicted = np.moveaxis(counts, -2, 0)
    return {
        "precision": _divide(correct, predicted),
        "recall": _divide(correct, support),
        "f1": _divide(2 * correct, support + predicted),
    }


def compute_overall_scores(
    counts: Real[np.ndarray, "*batch 3 classes"], classes: Sequence[str], background: str = ""
) -> dict[str, Float[np.ndarray, "*batch"]]:
    """Returns accuracy (`wa`), mean recall (`uwa`) and three F1 averages, given the result of `count_outcomes`.

    Macro averages exclude classes with no support. Micro F1 excludes `background`, as DailyDialog's excludes neutral.
    """
    correct, support, predicted = np.moveaxis(counts, -2, 0)
    class_scores, foreground = compute_class_scores(counts), np.array([name != background for name in classes])
    turn_count, class_count = support.sum(-1), (support > 0).sum(-1)
    return {
        "wa": _divide(correct.sum(-1), turn_count),
        "uwa": _divide(class_scores["recall"].sum(-1), class_count),
        "weighted_f1": _divide((class_scores["f1"] * support).sum(-1), turn_count),
        "macro_f1": _divide(class_scores["f1"].sum(-1), class_count),
        "micro_f1": _divide(2 * correct[..., foreground].sum(-1), (support + predicted)[..., foreground].sum(-1)),
    }


def compute_metrics(
    true_ids: ClassIds, predicted_ids: ClassIds, classes: Sequence[str], background: str = ""
) -> dict[str, Any]:
    """Returns the overall and per-class scores as fractions, in the format of `metrics.json`."""
    counts = count_outcomes(true_ids, predicted_ids, len(classes))[0]
    support, class_scores = counts[1], compute_class_scores(counts)
    absent = ", ".join(name for name, turn_count in zip(classes, support, strict=True) if not turn_count)
    notes = [f"No turn is labelled {absent}: UWA and macro F1 average the other classes."] if absent else []
    if unpredicted_count := count_unpredicted(true_ids, predicted_ids):
        notes.append(f"Scored turns that get no emotion count as errors: {unpredicted_count:,}.")
    return {
        **{key: float(value) for key, value in compute_overall_scores(counts, classes, background).items()},
        "scored_turns": int(support.sum()),
        "unscored_turns": int((true_ids == UNSCORED).sum()),
        "unpredicted_turns": unpredicted_count,
        "per_class": {
            name: {key: float(values[index]) for key, values in class_scores.items()} | {"turns": int(support[index])}
            for index, name in enumerate(classes)
        },
        "classes": list(classes),
        "confusion": compute_confusion_matrix(true_ids, predicted_ids, len(classes)).tolist(),
        "notes": notes,
    }


def _divide(numerator: Any, count: Any) -> Float[np.ndarray, "..."]:
    return numerator / np.maximum(count, 1)
