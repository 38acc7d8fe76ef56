"""Converts logits to probabilities under a class prior.

A model learns an implicit prior: each class's frequency times its loss weight. Bayes' rule replaces it with another.
The argmax maximises UWA under a uniform prior, and accuracy under the true frequencies. The temperature is applied
after the shift to the model's default prior, so it never changes the argmax under that prior.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emojax.errors import UserError
from emojax.scoring.calibration import CALIBRATION_MEASURE, compute_calibration_error, fit_temperature
from emojax.scoring.metrics import (
    ClassIds,
    PerClass,
    PerTurnAndClass,
    compute_metrics,
    get_class_ids,
    get_predicted_ids,
)

Prior = str | Mapping[str, float]
"""`"equal"`, `"training"` (the training data's frequencies), or an unnormalised weight for each class."""


@dataclass(frozen=True)
class Priors:
    """A model's training class `counts`, the exponent of its loss weights, its `default` prior and its temperature."""

    classes: tuple[str, ...]
    counts: tuple[int, ...]
    weight_power: float
    default: str
    temperature: float = 1.0

    def compute_loss_weights(self) -> PerClass:
        """Returns `counts ** -weight_power`, normalised to a mean of 1 over the training turns."""
        weights = np.maximum(self.counts, 1.0) ** -self.weight_power
        return weights / np.average(weights, weights=self.counts)

    def compute_probabilities(self, logits: PerTurnAndClass, prior: Prior | None = None) -> PerTurnAndClass:
        """Returns probabilities under `prior`. A class with no training turn has probability 0."""
        prior_shift = _compute_log_ratio(self.resolve_prior(prior), self.resolve_prior(None))
        shifted = self._shift_to_default_prior(logits) / self.temperature + prior_shift
        unnormalised = np.exp(shifted - shifted.max(1, keepdims=True))
        return unnormalised / unnormalised.sum(1, keepdims=True)

    def calibrate(self, logits: PerTurnAndClass, true_ids: ClassIds) -> "Priors":
        """Returns a copy whose temperature is fitted to these validation turns, except those with NaN logits."""
        has_logits = ~np.isnan(logits).any(1)
        shifted = self._shift_to_default_prior(logits[has_logits])
        return replace(self, temperature=fit_temperature(shifted, true_ids[has_logits], self.resolve_prior(None)))

    def compute_metrics(
        self, true_ids: ClassIds, probabilities: PerTurnAndClass, background: str = "", prior: Prior | None = None
    ) -> dict[str, Any]:
        """Returns one split's entry of `metrics.json`. `probabilities` must assume `prior`, or be NaN."""
        return compute_metrics(true_ids, get_predicted_ids(probabilities), self.classes, background) | {
            "calibration_error": compute_calibration_error(probabilities, true_ids, self.resolve_prior(prior)),
            "calibration": {
                "measure": CALIBRATION_MEASURE,
                "prior": dict(prior) if isinstance(prior, Mapping) else prior or self.default,
            },
        }

    def resolve_prior(self, prior: Prior | None) -> PerClass:
        """Returns unnormalised weights in class order. None is `default`. Raises `UserError` if `prior` is invalid."""
        prior = self.default if prior is None else prior
        if isinstance(prior, Mapping):
            return self._resolve_mapping(prior)
        if prior not in ("equal", "training"):
            raise UserError(f"The prior must be 'equal', 'training' or a weight for each class, not {prior!r}.")
        return np.ones(len(self.classes)) if prior == "equal" else np.array(self.counts, float)

    def _shift_to_default_prior(self, logits: PerTurnAndClass) -> PerTurnAndClass:
        return logits + _compute_log_ratio(self.resolve_prior(None), self.compute_loss_weights() * self.counts)

    def _resolve_mapping(self, prior: Mapping[str, float]) -> PerClass:
        class_ids = get_class_ids(list(prior), self.classes)
        if sorted(class_ids) != list(range(len(self.classes))):
            raise UserError(f"A prior needs one weight for each of the model's classes: {', '.join(self.classes)}.")
        weights = np.array(list(prior.values()), float)[np.argsort(class_ids)]
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights @ self.counts > 0):
            raise UserError("A prior's weights must be finite numbers, none negative and not all zero.")
        return weights


def _compute_log_ratio(new_prior: PerClass, old_prior: PerClass) -> PerClass:
    """Returns the logit offsets that replace `old_prior` with `new_prior`: -inf where either is 0."""
    with np.errstate(divide="ignore"):
        return np.log(new_prior / np.where(old_prior > 0, old_prior, np.inf))
