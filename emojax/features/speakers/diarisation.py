"""Who spoke when, on one channel: segments the speech, clusters the turns, and segments again given the speakers."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int

from emojax.encoders.resemblyzer import SpeakerEncoder, load_speaker_encoder
from emojax.errors import UserError
from emojax.features.audio.segmentation import (
    BoundaryScores,
    Fragments,
    FragmentTurns,
    FrameValues,
    SpeakerEvidence,
    find_fragments,
    find_turns,
    score_pauses,
)
from emojax.features.audio.vad import FRAME_SAMPLES, FRAME_SECONDS, compute_levels, compute_speech_probabilities
from emojax.features.speakers.clustering import cluster_turns
from emojax.features.speakers.embedding import EMBEDDING_WIDTH, embed_fragments
from emojax.progress import progress_bar
from emojax.runtime.cancellation import raise_if_cancelled
from emojax.waveform import Waveform

MAX_SPEAKERS = 20

_MAX_CLUSTERED_TURNS, _BLOCK_TURNS = 320, 8
_POOLING_EXPONENT = 1.5  # A short fragment's embedding is disproportionately noisy.
_HALF_WEIGHT_SECONDS = 1.6
_CONTEXT_FRAMES = 30
_CHANGE_WEIGHT, _EVEN_ODDS_COSINE = 4.0, 0.3
_FRAGMENT_EVIDENCE_PER_SECOND = 10.0
_MIN_SWITCH_RATE, _MAX_SWITCH_RATE = 0.2, 0.9

Embeddings = Float32[np.ndarray, "fragments width"]


class Diariser(NamedTuple):
    encoder: SpeakerEncoder
    speaker_count: int | None = None
    """None to estimate it."""

    def diarise(
        self, read_samples: Callable[[slice], Waveform], fragments: Fragments, levels: FrameValues
    ) -> FragmentTurns:
        """Speaker ids count from 0 in order of appearance. `read_samples` slices the recording."""
        embeddings = np.zeros((len(fragments), EMBEDDING_WIDTH), np.float32)
        with progress_bar("Comparing voices", len(fragments)) as advance:
            for index, embedding in enumerate(embed_fragments(self.encoder, read_fragments(read_samples, fragments))):
                embeddings[index] = embedding
                advance(1)
                raise_if_cancelled()
        return find_speaker_turns(fragments, score_pauses(fragments, levels), embeddings, self.speaker_count)


def count_speakers(clip: Waveform, encoder_path: Path | None = None) -> int:
    """0 if `clip` has no speech, or if the encoder is neither at `encoder_path` nor available for download."""
    levels = compute_levels(clip)
    fragments = find_fragments(compute_speech_probabilities(clip), levels)
    if not len(fragments):
        return 0
    try:
        diariser = Diariser(load_speaker_encoder(encoder_path))
    except UserError:
        return 0
    return len(set(diariser.diarise(clip.__getitem__, fragments, levels).speaker_ids))


def find_speaker_turns(
    fragments: Fragments, pause_scores: BoundaryScores, embeddings: Embeddings, speaker_count: int | None
) -> FragmentTurns:
    """Linear in the number of fragments, because only a sample of a long recording's turns is clustered."""
    if not len(fragments):
        return find_turns(fragments, pause_scores)
    boundary_scores = pause_scores + _compute_change_scores(fragments, embeddings)
    boundaries = find_turns(fragments, boundary_scores).boundaries
    sample = _sample_turns(len(boundaries) - 1)
    starts, stops = boundaries[sample], boundaries[sample + 1]
    speech_seconds = np.r_[0, np.diff(fragments)[:, 0].cumsum()] * FRAME_SECONDS
    seconds = speech_seconds[stops] - speech_seconds[starts]
    weights = 2 * seconds / (seconds + _HALF_WEIGHT_SECONDS)
    turn_embeddings = _normalise_rows(pool_fragments(embeddings, fragments, starts, stops))
    speaker_ids = cluster_turns(turn_embeddings, weights, speaker_count)
    if not speaker_ids.any():
        return FragmentTurns(boundaries, np.zeros(len(boundaries) - 1, int))
    members = np.eye(speaker_ids.max() + 1)[speaker_ids] * weights[:, None]
    centroids = (members / members.sum(axis=0)).T @ turn_embeddings
    log_likelihoods = _compute_log_likelihoods(fragments, embeddings, centroids)
    turns = find_turns(fragments, boundary_scores, SpeakerEvidence(log_likelihoods, _estimate_transitions(speaker_ids)))
    _, first_indices, inverse = np.unique(turns.speaker_ids, return_index=True, return_inverse=True)
    return turns._replace(speaker_ids=first_indices.argsort().argsort()[inverse])


def read_fragments(read_samples: Callable[[slice], Waveform], fragments: Fragments) -> Iterator[Waveform]:
    """Yields each fragment with one more frame on both sides."""
    for start, stop in fragments.tolist():
        yield read_samples(slice(max(start - 1, 0) * FRAME_SAMPLES, (stop + 1) * FRAME_SAMPLES))


def pool_fragments(
    values: Embeddings, fragments: Fragments, starts: Int[np.ndarray, " ranges"], stops: Int[np.ndarray, " ranges"]
) -> Float32[np.ndarray, "ranges width"]:
    """The duration-weighted mean of `values[start:stop]` for each range."""
    weights = np.diff(fragments)[:, 0].astype(np.float32) ** _POOLING_EXPONENT
    pooled = np.zeros((len(starts), values.shape[1]), np.float32)
    for index, span in enumerate(map(slice, starts, stops)):
        pooled[index] = weights[span] @ values[span] / weights[span].sum()
    return pooled


def _compute_change_scores(fragments: Fragments, embeddings: Embeddings) -> BoundaryScores:
    """Higher where the second of speech before a fragment differs from the second that the fragment starts."""
    indices = np.arange(1, len(fragments))
    context_starts = np.searchsorted(fragments[:, 1], fragments[:-1, 1] - _CONTEXT_FRAMES, "right")
    context_stops = np.searchsorted(fragments[:, 0], fragments[1:, 0] + _CONTEXT_FRAMES)
    before = _normalise_rows(pool_fragments(embeddings, fragments, context_starts, indices))
    after = _normalise_rows(pool_fragments(embeddings, fragments, indices, context_stops))
    return np.r_[0, _CHANGE_WEIGHT * (_EVEN_ODDS_COSINE - np.einsum("fw,fw->f", before, after))]


def _sample_turns(turn_count: int) -> Int[np.ndarray, " sample"]:
    """Evenly spaced blocks of consecutive turns, which preserve the rate of speaker changes."""
    if turn_count <= _MAX_CLUSTERED_TURNS:
        return np.arange(turn_count)
    block_starts = np.linspace(0, turn_count - _BLOCK_TURNS, _MAX_CLUSTERED_TURNS // _BLOCK_TURNS).astype(int)
    return (block_starts[:, None] + np.arange(_BLOCK_TURNS)).ravel()


def _compute_log_likelihoods(
    fragments: Fragments, embeddings: Embeddings, centroids: Float[np.ndarray, "speakers width"]
) -> Float[np.ndarray, "fragments speakers"]:
    scores = 2 * _normalise_rows(embeddings) @ centroids.T.astype(np.float32) - np.square(centroids).sum(axis=1)
    return _FRAGMENT_EVIDENCE_PER_SECOND * FRAME_SECONDS * np.diff(fragments) * scores


def _estimate_transitions(speaker_ids: Int[np.ndarray, " turns"]) -> Float[np.ndarray, "speakers speakers"]:
    """Log-probabilities, shifted so that their expected value is 0 and they favour neither more nor fewer turns."""
    count, rate = speaker_ids.max() + 1, np.clip(np.mean(np.diff(speaker_ids) != 0), _MIN_SWITCH_RATE, _MAX_SWITCH_RATE)
    transitions = np.where(np.eye(count, dtype=bool), 1 - rate, rate / (count - 1))
    return np.log(transitions) - transitions[0] @ np.log(transitions[0])


def _normalise_rows(vectors: Float32[np.ndarray, "rows width"]) -> Float32[np.ndarray, "rows width"]:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
