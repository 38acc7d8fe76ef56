import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emojax.corpora import read_turns
from emojax.features.audio import SAMPLE_RATE, read_clip
from emojax.features.speakers import count_speakers, diarisation
from emojax.features.speakers.diarisation import find_speaker_turns
from emojax.features.speakers.embedding import EMBEDDING_WIDTH
from emojax.paths import get_bundled_path
from tests.inference.timeline.synthetic_calls import construct_fast_call


def diarise(speaker_ids, emotion_ids=None, speaker_count=None, speaker_variance=0.35, pause_score=5.0):
    """One fragment of 2 s for each turn. The variances are about those of acted speech in the telephone band."""
    rng, count = np.random.default_rng(0), len(speaker_ids)
    speakers, emotions, noise = rng.normal(size=(3, max(count, 8), EMBEDDING_WIDTH)).astype(np.float32)
    emotion_ids = rng.integers(4, size=count) if emotion_ids is None else emotion_ids
    embeddings = speaker_variance**0.5 * speakers[speaker_ids] + 0.1**0.5 * emotions[emotion_ids] + 0.75 * noise[:count]
    fragments = 66 * np.arange(count)[:, None] + [0, 62]
    return find_speaker_turns(fragments, np.full(count, pause_score), embeddings, speaker_count)


@pytest.mark.parametrize(
    "pattern", ["0101010101", "0010110001101110", "0120210120121020", "01230213103201320312", "0" * 12 + "1" * 9]
)
def test_speakers_are_counted_and_numbered_in_order_of_appearance(pattern):
    speaker_ids = [*map(int, pattern)]
    assert diarise(speaker_ids).speaker_ids.tolist() == speaker_ids


@pytest.mark.parametrize("emotion_ids", [[0, 1], [0] * 15 + [1] * 15, np.random.default_rng(1).integers(4, size=300)])
def test_change_of_emotion_is_not_a_new_speaker(emotion_ids):
    assert not diarise([0] * len(emotion_ids), emotion_ids).speaker_ids.any()


def test_given_count_separates_similar_voices_and_merges_distinct_ones():
    speaker_ids = [0] * 6 + [1] * 6
    assert not diarise(speaker_ids, [0] * 12, speaker_variance=0.08).speaker_ids.any()
    assert diarise(speaker_ids, [0] * 12, 2, speaker_variance=0.08).speaker_ids.tolist() == speaker_ids
    assert not diarise(speaker_ids, speaker_count=1).speaker_ids.any()


def test_change_of_voice_ends_turn_at_ambiguous_pause():
    assert diarise([0, 1] * 8, pause_score=0).boundaries.tolist() == list(range(17))


def test_long_recording_clusters_a_bounded_sample_and_labels_every_turn(monkeypatch):
    sizes, cluster_turns = [], diarisation.cluster_turns
    monkeypatch.setattr(diarisation, "cluster_turns", lambda *args: sizes.append(len(args[0])) or cluster_turns(*args))
    speaker_ids = [0, 1] * 700 + [0, 2] * 300
    assert diarise(speaker_ids).speaker_ids.tolist() == speaker_ids
    assert sizes == [320]


@given(st.lists(st.integers(0, 3), max_size=7), st.none() | st.integers(1, 9))
def test_any_count_gives_deterministic_consecutive_ids(speaker_ids, speaker_count):
    turns, repeated = (diarise(np.array(speaker_ids, int), speaker_count=speaker_count) for _ in range(2))
    ids = list(dict.fromkeys(turns.speaker_ids.tolist()))
    assert ids == list(range(len(ids)))
    assert len(ids) <= (speaker_count or len(speaker_ids))
    assert turns.boundaries[[0, -1]].tolist() == [0, len(speaker_ids)]
    assert turns.speaker_ids.tolist() == repeated.speaker_ids.tolist()


def test_count_is_zero_without_speech_or_encoder(speaker_checkpoint):
    for length in 0, 1, SAMPLE_RATE:
        assert count_speakers(np.zeros(length, np.float32), speaker_checkpoint) == 0
    samples, _ = construct_fast_call([0, 1, 2])
    assert count_speakers(samples) == 0
    assert count_speakers(samples, speaker_checkpoint) > 0


@pytest.mark.slow
@pytest.mark.usefixtures("published_speaker_encoder")
def test_published_encoder_counts_synthetic_voices():
    assert count_speakers(construct_fast_call(range(9))[0]) == 2
    assert count_speakers(construct_fast_call(range(0, 9, 2))[0]) == 1
    one_voice = read_turns(get_bundled_path("data/speech_sample") / "clips.csv").turns[:12]  # In four emotions.
    assert count_speakers(np.concatenate([np.pad(read_clip(turn), 1600) for turn in one_voice])) == 1
