"""`predict_under_condition`, with a spy that records the audio that reaches the model."""

from dataclasses import replace

import numpy as np
import pytest

import emojax
from emojax.corpora import read_turns
from emojax.errors import UserError
from emojax.evaluation import conditions
from emojax.evaluation.conditions import predict_under_condition
from emojax.features.audio import SAMPLE_RATE, read_clip
from emojax.inference.predictor import Predictor
from tests.runs import write_rows
from tests.tones import generate_tone, write_wav


@pytest.fixture(scope="module")
def model(fusion_run):
    return emojax.load(fusion_run.model_dir, transcripts="corpus")


@pytest.fixture(scope="module")
def turns(tones):
    return [turn for turn in read_turns(tones).turns if turn.split == "test"]


@pytest.fixture
def calls(monkeypatch):
    """The turns and their decoded clips, for each call of the prediction path."""
    calls, compute_probabilities = [], Predictor.compute_probabilities

    def record_call(model, turns, prior=None):
        calls.append([(turn, read_clip(turn) if turn.audio else None) for turn in turns])
        return compute_probabilities(model, turns, prior)

    monkeypatch.setattr(Predictor, "compute_probabilities", record_call)
    return calls


def compute_decibels(signal, noise):
    return 20 * np.log10(signal.std() / noise.std())


def test_padded_adds_hiss_around_span(model, turns, calls):
    turn = replace(turns[0], start=0.1, end=0.4)
    predict_under_condition(model, [turn], "padded")
    ((_, clip),), clean = calls[0], read_clip(turn)
    np.testing.assert_array_equal(clip[5 * SAMPLE_RATE : -3 * SAMPLE_RATE], clean)
    assert compute_decibels(clean, clip[: 5 * SAMPLE_RATE]) == pytest.approx(30, abs=0.1)


def test_noise_comes_from_directory_at_10_decibels(model, turns, calls, tmp_path):
    write_wav(tmp_path / "hum.wav", 0.1 * np.sin(2 * np.pi * 5000 * np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE))
    predict_under_condition(model, turns[:1], "noise", tmp_path)
    clean = read_clip(turns[0])
    noise = calls[0][0][1] - clean
    assert compute_decibels(clean, noise) == pytest.approx(10, abs=0.01)
    assert np.abs(np.fft.rfft(noise, SAMPLE_RATE)).argmax() == 5000


@pytest.mark.parametrize("condition", ["padded", "noise", "reverberation", "telephone"])
def test_degradation_is_independent_of_other_turns_and_chunks(model, turns, calls, monkeypatch, condition):
    expected = predict_under_condition(model, turns[:3], condition)
    monkeypatch.setattr(conditions, "CHUNK_SECONDS", 0.1)
    actual = predict_under_condition(model, turns[2:0:-1], condition)
    assert list(map(len, calls)) == [3, 1, 1]
    np.testing.assert_array_equal(calls[1][0][1], calls[0][2][1])
    assert not np.array_equal(calls[1][0][1], read_clip(turns[2]))
    np.testing.assert_allclose(actual.probabilities, expected.probabilities[:0:-1], atol=1e-5)
    assert not any(turn.audio.parent.exists() for call in calls for turn, _ in call)


def test_joined_concatenates_four_clips_of_one_speaker_and_label(model, turns, calls):
    turns = [*turns[:17], *(replace(turn, speaker="other") for turn in turns[17:])]
    result = predict_under_condition(model, turns, "joined")
    assert result.source_indices == [(start, start + 4, start + 8, start + 12) for start in range(4)]
    assert result.labels == ["angry", "happy", "sad", "neutral"]
    turn, clip = calls[0][1]
    np.testing.assert_array_equal(clip, np.concatenate([read_clip(source) for source in turns[1:16:4]]))
    assert turn.text == " ".join(source.text for source in turns[1:16:4])
    with pytest.raises(UserError, match="same speaker and label"):
        predict_under_condition(model, [replace(turn, speaker=None) for turn in turns], "joined")


def test_joined_turn_gets_imported_transcripts_of_its_clips(fusion_run, turns, calls, tmp_path):
    table = write_rows(tmp_path / "texts.csv", [{"id": turn.id, "text": f"word{turn.id}"} for turn in turns])
    predict_under_condition(emojax.load(fusion_run.model_dir, transcripts=str(table)), turns, "joined")
    assert calls[0][0][0].text == "word5-0 word5-4 word5-8 word5-12"


def test_result_has_labelled_clips_and_marks_those_with_no_emotion(model, turns, tmp_path):
    silence = replace(turns[0], audio=write_wav(tmp_path / "silence.wav", np.zeros(SAMPLE_RATE)), text="")
    rows = [replace(turns[0], label=None), silence, replace(turns[1], audio=None), turns[2]]
    result = predict_under_condition(model, rows, "telephone")
    assert (result.source_indices, result.labels) == ([(1,), (3,)], ["angry", "sad"])
    assert list(map(bool, result.predicted)) == [False, True]


def test_chunks_keep_dialogues_whole(model, calls, monkeypatch, tmp_path):
    monkeypatch.setattr(type(model.network.settings), "uses_context", True)
    monkeypatch.setattr(conditions, "CHUNK_SECONDS", 0.1)
    clip = write_wav(tmp_path / "a.wav", generate_tone(300, 0.5, np.random.default_rng(0)))
    rows = [("a", None), ("b", "sad"), ("c", None), ("a", "angry")]
    turns = [emojax.Utterance("day", clip, label, dialogue=dialogue) for dialogue, label in rows]
    result = predict_under_condition(model, turns, "telephone")
    assert [[turn.dialogue for turn, _ in call] for call in calls] == [["a", "a"], ["b"]]
    assert result.labels == ["sad", "angry"]
