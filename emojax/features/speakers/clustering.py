"""Clusters a sequence of turns into speakers, with a hidden Markov model whose rate of speaker changes is inferred.

Emotion moves an embedding about as far as a change to a similar voice, so distances alone cannot count speakers.
The order of the turns adds evidence: clusters that alternate are speakers, whereas any split of one speaker's turns
into emotions costs the entropy of its labels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MAX_DETECTED_SPEAKERS = 8

_EVIDENCE_WEIGHT = 8.0
"""Converts a sum of squared distances between unit vectors to a log-likelihood."""
_WITHIN_SPEAKER_VARIANCE = 0.65
_PRIOR_WEIGHT = 1.0
"""Shrinks each centroid to the recording's mean, like this many turns there."""
_SPEAKER_COST = 0.5
_IDENTITY_WEIGHT = 0.85
"""Discounts the entropy of which speaker is next, because real turn-taking is not uniform."""
_HIGH_SWITCH_RATES, _LOW_SWITCH_RATES = np.array([0.5, 0.7, 0.85, 0.97]), np.array([0.05, 0.15, 0.3])
_EMOTION_DISTANCE = 0.3
"""The typical squared distance between the centroids of one speaker's emotions."""
_INITIAL_SWITCH_RATES = np.tile([0.9, 0.5, 0.9, 0.25], 4)
_ITERATIONS, _DAMPING = 8, 0.3


class Clustering(NamedTuple):
    speaker_ids: Int[np.ndarray, " turns"]
    score: float
    """A log-probability up to a constant, comparable between speaker counts."""


def cluster_turns(
    embeddings: Float[np.ndarray, "turns width"], weights: Float[np.ndarray, " turns"], speaker_count: int | None
) -> Int[np.ndarray, " turns"]:
    """Speaker ids from 0, none unused. `embeddings` are unit vectors, and a typical turn has a weight of 1.

    Time and memory are quadratic in the number of turns.
    """
    if speaker_count is not None and speaker_count >= len(weights):
        return np.arange(len(weights))
    similarities = _compute_similarities(embeddings, weights)
    margin = _EMOTION_DISTANCE if speaker_count is None else 0

    def find_best_clustering(count: int) -> Clustering:
        candidates = _generate_candidates(similarities, weights, count)
        clusterings = (Clustering(ids, _score_clustering(similarities, weights, ids, margin)) for ids in candidates)
        return max(clusterings, key=lambda clustering: clustering.score)

    if speaker_count is not None:
        return find_best_clustering(speaker_count).speaker_ids
    best = find_best_clustering(1)
    for count in range(2, min(MAX_DETECTED_SPEAKERS, len(weights)) + 1):
        if count > best.speaker_ids.max() + 3:  # Two larger counts have been worse.
            break
        best = max(best, find_best_clustering(count), key=lambda clustering: clustering.score)
    return best.speaker_ids


def _compute_similarities(embeddings: np.ndarray, weights: np.ndarray) -> Float[np.ndarray, "turns turns"]:
    """Centring removes the channel. A zero diagonal keeps a turn's own noise from supporting its current cluster."""
    centred = (embeddings - np.average(embeddings, 0, weights)) * weights[:, None]
    # Centring makes one speaker's turns anticorrelated, which would split a recording of few turns.
    similarities = centred @ centred.T + _WITHIN_SPEAKER_VARIANCE * np.outer(weights, weights) / weights.sum()
    np.fill_diagonal(similarities, 0)
    return similarities


def _generate_candidates(similarities: np.ndarray, weights: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Yields the distinct results of mean-field iteration from seeded initialisations, each with `count` speakers."""
    turn_count, switch_rates = len(weights), _INITIAL_SWITCH_RATES
    if count == 1:
        yield np.zeros(turn_count, int)
        return
    rng, affinities = np.random.default_rng(0), similarities / weights
    initial_ids = np.stack(
        [np.arange(turn_count) % count]
        + [affinities[:, rng.choice(turn_count, count, replace=False)].argmax(axis=1) for _ in switch_rates[1:]],
        axis=1,
    )
    yield initial_ids[:, 0]  # So that there is always a candidate.
    posteriors, turn_weights = np.eye(count)[initial_ids], weights[:, None, None]  # [turns, restarts, speakers]
    for _ in range(_ITERATIONS):
        cross_sums = np.tensordot(similarities, posteriors, 1)
        # Each cluster without the turn itself, and the gain from adding the turn to it.
        sizes = np.tensordot(weights, posteriors, 1) + _PRIOR_WEIGHT - turn_weights * posteriors
        sums = (posteriors * cross_sums).sum(axis=0) - 2 * posteriors * cross_sums
        gains = (sums + 2 * cross_sums) / (sizes + turn_weights) - sums / sizes
        updated = _run_forward_backward(_EVIDENCE_WEIGHT * gains, switch_rates)
        posteriors, ids = _DAMPING * posteriors + (1 - _DAMPING) * updated, updated.argmax(axis=2)
        switch_rates = ((ids[1:] != ids[:-1]).sum(axis=0) + 1) / (turn_count + 1)
    yield from (candidate for candidate in np.unique(ids.T, axis=0) if len(set(candidate)) == count)


def _run_forward_backward(
    log_likelihoods: Float[np.ndarray, "turns restarts speakers"], switch_rates: Float[np.ndarray, " restarts"]
) -> Float[np.ndarray, "turns restarts speakers"]:
    """Each turn's posterior. The transitions are symmetric, so the backward pass is a forward pass in reverse."""
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=2, keepdims=True))
    to_other = switch_rates[:, None] / (likelihoods.shape[2] - 1)
    to_same = 1 - switch_rates[:, None] - to_other  # In addition to `to_other`.
    both_directions = np.stack([likelihoods, likelihoods[::-1]], axis=1)
    messages = np.ones_like(both_directions)
    for index in range(len(likelihoods) - 1):
        beliefs = messages[index] * both_directions[index]
        messages[index + 1] = to_other + to_same * beliefs / beliefs.sum(axis=2, keepdims=True)
    posteriors = likelihoods * messages[:, 0] * messages[::-1, 1]
    return posteriors / posteriors.sum(axis=2, keepdims=True)


def _score_clustering(similarities: np.ndarray, weights: np.ndarray, speaker_ids: np.ndarray, margin: float) -> float:
    """The between-speaker sum of squares as a log-likelihood, plus the log-prior of the sequence of speakers.

    An emotion may last for many turns, so clusters that seldom alternate must be a squared distance of `margin` apart.
    """
    count, switch_count = speaker_ids.max() + 1, np.count_nonzero(np.diff(speaker_ids))
    members = np.eye(count)[speaker_ids]
    sizes = weights @ members
    between = ((members * (similarities @ members)).sum(axis=0) / (sizes + _PRIOR_WEIGHT)).sum()
    if count == 1:
        return float(_EVIDENCE_WEIGHT * between)

    def compute_log_prior(rates: np.ndarray) -> float:
        stay_count = len(speaker_ids) - 1 - switch_count
        return np.logaddexp.reduce(switch_count * np.log(rates) + stay_count * np.log1p(-rates) - np.log(len(rates)))

    margin_cost = _EVIDENCE_WEIGHT * margin / 2 * (sizes * (1 - sizes / sizes.sum())).sum()
    log_prior = np.logaddexp(compute_log_prior(_HIGH_SWITCH_RATES), compute_log_prior(_LOW_SWITCH_RATES) - margin_cost)
    log_prior -= _IDENTITY_WEIGHT * switch_count * np.log(count - 1) + _SPEAKER_COST * (count - 1)
    return float(_EVIDENCE_WEIGHT * between + log_prior)
