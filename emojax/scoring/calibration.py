"""Expected calibration error and temperature scaling.

Probabilities are calibrated only under a class prior, so turns are importance-weighted to match `class_prior`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from emojax.scoring.metrics import UNSCORED, ClassIds, PerClass, PerTurnAndClass, get_confidence

BIN_COUNT = 10
CALIBRATION_MEASURE = f"top-label expected calibration error, in {BIN_COUNT} bins of equal width"
MAX_TEMPERATURE = 20.0
"""The minimum is its inverse."""
TEMPERATURE_PRIOR_STRENGTH = 2.0
"""Of a gamma prior on the inverse temperature, with mode 1. It is equivalent to a few validation turns."""


class ReliabilityBins(NamedTuple):
    """Turns binned by confidence. `mass` sums to 1; `confidence` and `accuracy` are weighted means, or 0 if empty."""

    turn_counts: Int[np.ndarray, " bins"]
    mass: Float[np.ndarray, " bins"]
    confidence: Float[np.ndarray, " bins"]
    accuracy: Float[np.ndarray, " bins"]

    @property
    def calibration_error(self) -> float:
        return float(self.mass @ np.abs(self.accuracy - self.confidence))


def compute_turn_weights(true_ids: ClassIds, class_prior: PerClass) -> Float[np.ndarray, " turns"]:
    """Divides each class's prior mass equally among its turns. Unscored turns get weight 0."""
    scored = true_ids != UNSCORED
    counts = np.bincount(true_ids[scored], minlength=len(class_prior))
    return np.where(scored, (class_prior / np.maximum(counts, 1))[true_ids], 0.0)


def compute_reliability(
    confidence: Float[np.ndarray, " turns"], correct: Bool[np.ndarray, " turns"], weights: Float[np.ndarray, " turns"]
) -> ReliabilityBins:
    """Bins the turns of positive weight and confidence. A bin includes its lower edge, as `min_confidence` does."""
    included = (weights > 0) & (confidence > 0)
    confidence, correct, weights = (array[included] for array in (confidence, correct, weights))
    bins = np.digitize(confidence, np.arange(1, BIN_COUNT) / BIN_COUNT)
    mass, *sums = (np.bincount(bins, weights * values, BIN_COUNT) for values in (1, confidence, correct))
    means = (total / np.where(mass > 0, mass, 1) for total in sums)
    return ReliabilityBins(np.bincount(bins, minlength=BIN_COUNT), mass / (mass.sum() or 1), *means)


def compute_calibration_error(
    probabilities: PerTurnAndClass, true_ids: ClassIds, class_prior: PerClass
) -> float | None:
    """Returns `CALIBRATION_MEASURE`, or None if `class_prior` is 0 for the class of every turn."""
    weights = compute_turn_weights(true_ids, class_prior)
    bins = compute_reliability(get_confidence(probabilities), probabilities.argmax(1) == true_ids, weights)
    return bins.calibration_error if bins.turn_counts.any() else None


def fit_temperature(logits: PerTurnAndClass, true_ids: ClassIds, class_prior: PerClass) -> float:
    """Returns the maximum a posteriori temperature for `logits`, which must already assume `class_prior`.

    Classes with no turn in `true_ids`, or with infinite logits, are excluded from the softmax. Otherwise their absence
    would be evidence that they are rare. Returns 1 if fewer than two classes remain.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    included = np.isin(np.arange(len(class_prior)), true_ids) & np.isfinite(logits).all(0) & (class_prior > 0)
    if included.sum() < 2:
        return 1.0
    rows = np.isin(true_ids, np.flatnonzero(included))
    logits, true_ids = logits[rows][:, included], (included.cumsum() - 1)[true_ids[rows]]
    weights = compute_turn_weights(true_ids, class_prior[included])
    weights *= weights.sum() / (weights**2).sum()  # They now sum to Kish's effective sample size.

    def compute_loss(log_temperature: float) -> float:
        inverse_temperature = np.exp(-log_temperature)
        log_likelihood = weights @ log_softmax(logits * inverse_temperature, 1)[np.arange(len(true_ids)), true_ids]
        return TEMPERATURE_PRIOR_STRENGTH * (inverse_temperature + log_temperature) - log_likelihood

    # The loss is convex in the inverse temperature, so it has one minimum.
    bound = np.log(MAX_TEMPERATURE)
    return round(float(np.exp(minimize_scalar(compute_loss, bounds=(-bound, bound), method="bounded").x)), 4)
