"""The results of one arm of a study, with the test predictions of its folds pooled for each seed."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from emojax.errors import UserError
from emojax.formatting import quote_text
from emojax.reports.runs import StoredRun, TurnPredictions, TurnRecord
from emojax.scoring.intervals import BootstrapEstimate, ResamplingGroups, bootstrap_scores, choose_groups
from emojax.scoring.metrics import (
    UNSCORED,
    ClassIds,
    compute_overall_scores,
    count_outcomes,
    count_unpredicted,
    get_class_ids,
    get_confidence,
    get_predicted_ids,
)

PerSeed = Float[np.ndarray, " seeds"]


@dataclass(frozen=True, eq=False)
class ArmResults:
    """`turns` are in corpus order. `majority_ids` are the predictions of the majority-class baseline."""

    name: str
    settings: Mapping[str, Any]
    published: Mapping[str, float]
    runs: Sequence[StoredRun]
    classes: list[str]
    turns: list[TurnRecord]
    true_ids: ClassIds
    predicted_ids: Int[np.ndarray, "seeds turns"]
    confidence: Float[np.ndarray, "seeds turns"]
    mean_probabilities: Float[np.ndarray, "turns classes"]
    majority_ids: ClassIds

    @property
    def seeds(self) -> list[int]:
        return sorted({run.seed for run in self.runs})

    @property
    def fold_runs(self) -> list[StoredRun]:
        """The first seed's run of each fold. All seeds of a fold have the same data."""
        first_seed = self.seeds[0]
        return [run for run in self.runs if run.seed == first_seed]

    @property
    def primary_metric(self) -> str:
        """`train.select_by`, because it was chosen before any test score was known."""
        return self.runs[0].settings["train.select_by"]

    @property
    def background(self) -> str:
        """`data.background`, in the spelling of `classes`."""
        (class_id,) = get_class_ids([self.runs[0].settings.get("data.background")], self.classes)
        return "" if class_id == UNSCORED else self.classes[class_id]

    @property
    def corpus(self) -> str:
        return self.runs[0].record["corpus"]

    @cached_property
    def protocol(self) -> str:
        """The recorded protocol, prefixed by the corpus, the folds if some were not run, and the class count."""
        protocol, corpus = self.runs[0].record["protocol"], self.corpus
        match = re.search(r"(\d+) folds", protocol)
        if match and len(self.fold_runs) < int(match[1]):
            corpus += f", only {format_folds(run.fold for run in self.fold_runs)}"
        return f"{corpus}, {len(self.classes)} classes; {protocol}"

    @cached_property
    def is_scored(self) -> Bool[np.ndarray, " turns"]:
        return self.true_ids != UNSCORED

    @property
    def unpredicted_count(self) -> int:
        """The scored turns with no prediction, which are the same for every seed."""
        return count_unpredicted(self.true_ids, self.predicted_ids[0])

    @cached_property
    def groups(self) -> ResamplingGroups:
        """The bootstrap's clusters of the scored turns."""
        turns = list(compress(self.turns, self.is_scored))
        return choose_groups([t.speaker for t in turns], [t.dialogue for t in turns], [t.turn for t in turns])

    @cached_property
    def test_set_hash(self) -> int:
        """Equal for arms that can be paired. It excludes texts and indices, which ASR and joined corpora change."""
        labels = [None if class_id == UNSCORED else self.classes[class_id] for class_id in self.true_ids.tolist()]
        return hash((tuple(turn.id for turn in self.turns), tuple(labels), self.groups.ids.tobytes()))

    @cached_property
    def outcome_counts(self) -> Int[np.ndarray, "seeds 3 classes"]:
        return np.concatenate([count_outcomes(self.true_ids, ids, len(self.classes)) for ids in self.predicted_ids])

    @cached_property
    def seed_scores(self) -> dict[str, PerSeed]:
        return compute_overall_scores(self.outcome_counts, self.classes, self.background)

    @cached_property
    def estimates(self) -> dict[str, BootstrapEstimate]:
        true_ids, predicted_ids = self.true_ids[self.is_scored], self.predicted_ids[:, self.is_scored]
        return bootstrap_scores(true_ids, predicted_ids, self.groups, self.classes, self.background)

    @cached_property
    def baseline_scores(self) -> dict[str, float]:
        scores = replace(self, predicted_ids=self.majority_ids[None]).seed_scores
        return {key: float(values[0]) for key, values in scores.items()}

    def average_metric(self, split: str, key: str) -> PerSeed:
        return self.average_over_folds(lambda run: run.metrics[split][key])

    def average_over_folds(self, get_value: Callable[[StoredRun], float]) -> PerSeed:
        return np.array([np.mean([get_value(run) for run in self.runs if run.seed == seed]) for seed in self.seeds])

    def restrict_scoring(self, mask: Bool[np.ndarray, " turns"]) -> "ArmResults":
        """Returns a copy in which the turns outside `mask` are unscored."""
        return replace(self, true_ids=np.where(mask, self.true_ids, UNSCORED))


def pool_runs(
    name: str, runs: Sequence[StoredRun], settings: Mapping[str, Any], published: Mapping[str, float] | None = None
) -> ArmResults:
    """Pools the folds of each seed in `runs`. Raises `UserError` if two seeds have different test turns."""
    classes = list(dict.fromkeys(label for run in runs for label in run.classes))
    seeds = sorted({run.seed for run in runs})
    pools = (_pool_folds([run for run in runs if run.seed == seed], classes) for seed in seeds)
    (turns, true_ids, probability_sum), majority_ids = next(pools)
    predicted_ids, confidence = [get_predicted_ids(probability_sum)], [get_confidence(probability_sum)]
    for seed, (pool, _) in zip(seeds[1:], pools, strict=True):
        if [turn.turn for turn in pool.turns] != [turn.turn for turn in turns] or (pool.true_ids != true_ids).any():
            raise UserError(
                f"Seeds {seeds[0]} and {seed} of the arm {quote_text(name)} were tested on different turns, so their "
                "scores cannot be averaged. Run the study again to finish every fold."
            )
        predicted_ids.append(get_predicted_ids(pool.probabilities))
        confidence.append(get_confidence(pool.probabilities))
        probability_sum += pool.probabilities
    outputs = np.array(predicted_ids), np.array(confidence), (probability_sum / len(seeds)).astype(np.float32)
    return ArmResults(name, settings, published or {}, runs, classes, turns, true_ids, *outputs, majority_ids)


def format_folds(folds: Iterable[int]) -> str:
    indices = sorted(folds)
    return f"fold{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"


def _pool_folds(runs: Sequence[StoredRun], classes: list[str]) -> tuple[TurnPredictions, ClassIds]:
    """Returns one seed's predictions and the majority baseline's. Each run may have a different subset of `classes`."""
    turns, true_ids, probabilities, majority_ids = [], [], [], []
    for run in runs:
        fold, counts = run.read_predictions(), run.record["training_counts"]
        class_ids = np.array([classes.index(name) for name in run.classes])
        turns += fold.turns
        true_ids.append(np.where(fold.true_ids == UNSCORED, UNSCORED, class_ids[fold.true_ids]))
        probabilities.append(np.zeros((len(fold.turns), len(classes))))
        probabilities[-1][:, class_ids] = fold.probabilities
        majority_ids.append(np.full(len(fold.turns), classes.index(max(counts, key=counts.get))))
    order = np.argsort([turn.turn for turn in turns], kind="stable")
    arrays = (np.concatenate(parts)[order] for parts in (true_ids, probabilities))
    return TurnPredictions([turns[index] for index in order], *arrays), np.concatenate(majority_ids)[order]
