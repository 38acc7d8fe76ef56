"""The entries that `evaluate` adds to a split in `metrics.json`: `intervals`, `by` and `conditions`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int

from emojax.corpora import Utterance
from emojax.evaluation.conditions import ConditionResult
from emojax.scoring.intervals import BootstrapEstimate, ResamplingGroups, bootstrap_scores, choose_groups
from emojax.scoring.metrics import NO_PREDICTION, UNSCORED, ClassIds


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The true and predicted class of each of `turns`. Rows with equal `turn_ids` repeat one observation."""

    classes: Sequence[str]
    background: str
    turns: Sequence[Utterance]
    turn_ids: Int[np.ndarray, " turns"]
    true_ids: ClassIds
    predicted_ids: ClassIds

    def select_scored(self, indices: Sequence[int]) -> "Outcomes":
        """The scored rows among `indices`. The other methods need a non-empty result of this one."""
        rows = [index for index in indices if self.true_ids[index] != UNSCORED]
        arrays = self.turn_ids[rows], self.true_ids[rows], self.predicted_ids[rows]
        return Outcomes(self.classes, self.background, [self.turns[row] for row in rows], *arrays)

    @cached_property
    def groups(self) -> ResamplingGroups:
        speakers, dialogues = [turn.speaker for turn in self.turns], [turn.dialogue for turn in self.turns]
        return choose_groups(speakers, dialogues, self.turn_ids.tolist())

    @cached_property
    def estimates(self) -> dict[str, BootstrapEstimate]:
        return bootstrap_scores(self.true_ids, self.predicted_ids[None], self.groups, self.classes, self.background)

    def compute_intervals(self) -> dict[str, Any]:
        return {
            "intervals": {key: estimate.compute_score_interval() for key, estimate in self.estimates.items()},
            "resampled": {"unit": self.groups.kind, "count": self.groups.count},
        }

    def compute_summary(self) -> dict[str, Any]:
        return {
            **{key: estimate.value for key, estimate in self.estimates.items()},
            "scored_turns": len(np.unique(self.turn_ids)),
            "unpredicted_turns": len(np.unique(self.turn_ids[self.predicted_ids == NO_PREDICTION])),
            **self.compute_intervals(),
        }


def score_column(outcomes: Outcomes, groups: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """`groups` has the row indices of each value of a column. A value with no scored row is omitted."""
    subsets = ((value, outcomes.select_scored(indices)) for value, indices in groups.items())
    return {value: subset.compute_summary() for value, subset in subsets if subset.turns}


def score_condition(outcomes: Outcomes, result: ConditionResult, predicted_ids: ClassIds) -> dict[str, Any]:
    """Scores `predicted_ids`, one for each row of `result`, and their paired difference from the clean `outcomes`.

    A joined turn is repeated for each of its clips, so that both sides have the same rows and the same resamples.
    """
    row_indices = np.repeat(np.arange(len(result.turns)), list(map(len, result.source_indices)))
    sources = outcomes.select_scored([index for indices in result.source_indices for index in indices])
    clean = replace(sources, turns=[result.turns[index] for index in row_indices], turn_ids=row_indices)
    degraded = replace(clean, predicted_ids=predicted_ids[row_indices])
    differences = {key: estimate - clean.estimates[key] for key, estimate in degraded.estimates.items()}
    return degraded.compute_summary() | {
        "clean": {key: estimate.value for key, estimate in clean.estimates.items()},
        "difference": {key: difference.value for key, difference in differences.items()},
        "difference_intervals": {key: difference.compute_interval() for key, difference in differences.items()},
    }


def score_non_speech(predicted_ids: ClassIds) -> dict[str, Any]:
    clip_count, predicted_count = len(predicted_ids), int((predicted_ids != NO_PREDICTION).sum())
    return {"clips": clip_count, "predicted_clips": predicted_count, "predicted_fraction": predicted_count / clip_count}
