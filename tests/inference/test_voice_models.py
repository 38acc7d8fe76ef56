"""The models on Whisper's encoder, from training to prediction."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import emojax
from benchmarks.compile_time import record_compile_spans
from emojax import Utterance
from emojax.__main__ import main
from emojax.paths import get_bundled_path
from emojax.storage.cache import get_cache_directory
from tests.encoders.seeded_whisper import write_whisper
from tests.runs import format_override_flags, parse_probabilities, read_rows, read_run_weights, write_rows
from tests.tones import CLASSES, generate_tone, write_wav


@pytest.fixture(scope="module")
def tiny_settings(tmp_path_factory, tones, tiny_roberta):
    """The tones as dialogues of six turns, with words that the tiny text encoder's vocabulary has."""
    directory = tmp_path_factory.mktemp("voice")
    words = {"awful": "no", "lovely": "thanks"}
    rows = [
        row | {"text": words[CLASSES[row["label"]][1]], "dialogue": index // 6}
        for index, row in enumerate(read_rows(tones))
    ]
    return {
        "data.path": write_rows(directory / "calls.csv", rows),
        "features.speech_encoder": write_whisper(directory / "tiny-whisper"),
        "features.text_encoder": tiny_roberta,
        "features.max_seconds": 1.3,
        "features.detect_speech": False,
        "features.augment": "",
        "model.dropout": 0.1,
        "train.learning_rate": 0.02,
        "train.epochs": 10,
    }


@pytest.fixture(scope="module")
def conversation_run(tmp_path_factory, tiny_settings):
    settings = {"model.context": "past", "model.hidden": 8, "features.augment": "noise"}
    return emojax.train_model("conversation", tmp_path_factory.mktemp("conversation"), tiny_settings | settings)


def read_test_rows(tiny_settings):
    return [row for row in read_rows(tiny_settings["data.path"]) if row["split"] == "test"]


def run_predict(run, rows, directory):
    manifest, output = write_rows(directory / "new.csv", rows), directory / "out.csv"
    main(["predict", f"--model={run.model_dir}", str(manifest), f"--output={output}", "--transcripts=corpus"])
    return read_rows(output)


def test_saved_conversation_model_reproduces_run(conversation_run, tiny_settings, tmp_path):
    assert conversation_run.metrics["test"]["uwa"] > 0.9
    expected = parse_probabilities(read_rows(conversation_run.workdir / "predictions.csv"))
    np.testing.assert_allclose(
        parse_probabilities(run_predict(conversation_run, read_test_rows(tiny_settings), tmp_path)), expected, atol=1e-4
    )
    prefix = parse_probabilities(run_predict(conversation_run, read_test_rows(tiny_settings)[:3], tmp_path))
    np.testing.assert_allclose(prefix, expected[:3], atol=1e-4)


@pytest.mark.parametrize(("missing", "known_factor", "note"), [("text", 0, "no transcript"), ("audio", 1, "no audio")])
def test_turn_with_one_modality_is_classified_from_it(
    conversation_run, tiny_settings, tmp_path, missing, known_factor, note
):
    rows = run_predict(conversation_run, [row | {missing: ""} for row in read_test_rows(tiny_settings)], tmp_path)
    assert (
        np.mean([CLASSES[row["predicted"]][known_factor] == CLASSES[row["label"]][known_factor] for row in rows]) > 0.9
    )
    assert {row["note"] for row in rows} == {note}


def test_predict_returns_row_for_long_and_silent_clips(conversation_run, tmp_path):
    long = write_wav(tmp_path / "long.wav", generate_tone(1800, 9, np.random.default_rng(0)))
    turns = [Utterance("thanks", long), Utterance("no", write_wav(tmp_path / "silent.wav", np.zeros(8000)))]
    first, second = emojax.load(conversation_run.model_dir, transcripts="corpus").predict(turns)
    assert (first.label, first.note, second.note) == ("happy", "", "no speech")


def test_live_predictions_equal_batch_predictions_across_windows(
    conversation_run, tiny_settings, tmp_path, monkeypatch
):
    model, rows = emojax.load(conversation_run.model_dir, transcripts="corpus"), read_test_rows(tiny_settings)[:8]
    monkeypatch.setattr(model.streams[0], "max_dialogue_rows", 60)
    long = Utterance("no", write_wav(tmp_path / "long.wav", generate_tone(1800, 4, np.random.default_rng(0))))
    turns = [*(Utterance(row["text"], Path(row["audio"])) for row in rows), long, *["thanks", "no"] * 35, long]
    live, live_predictions = model.live(), []
    for turn in turns:
        with pytest.raises(emojax.UserError, match="does not exist"):
            live.add(tmp_path / "gone.wav")
        live_predictions.append(live.add(turn))
    batch_predictions = model.predict(turns)
    assert [prediction.note for prediction in live_predictions] == [prediction.note for prediction in batch_predictions]
    np.testing.assert_allclose(
        *(
            [list(prediction.probabilities.values()) for prediction in predictions]
            for predictions in (live_predictions, batch_predictions)
        ),
        atol=1e-4,
    )
    assert len(live._window.turns) <= 60


@pytest.mark.slow
def test_predict_compiles_nothing_after_warm_up(conversation_run, tiny_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("emojax.features.transcripts.whisper.contains_speech", lambda clip: True)  # They are tones.
    jax.clear_caches()
    model = replace(
        emojax.load(conversation_run.model_dir, whisper=str(tiny_settings["features.speech_encoder"])),
        cache_transcripts=False,
    )
    with record_compile_spans() as times:
        model.warm_up(recogniser=True)
    assert times["compiling"]
    cached_transcripts = set(get_cache_directory().glob("transcripts/*/*"))
    clips = [
        write_wav(tmp_path / f"{seconds}.wav", generate_tone(900, seconds, np.random.default_rng(0)))
        for seconds in (1, 7, 13, 40)
    ]
    with record_compile_spans() as times:
        for count in 1, 3, 20, 45, 100, 400:
            model.predict([Utterance("no thanks " * 2, clips[0])] * count)
        for clip in clips:
            model.predict([clip, "no"])
    assert not times["compiling"]
    assert set(get_cache_directory().glob("transcripts/*/*")) == cached_transcripts


def test_extract_writes_shards_for_each_augmentation(tiny_settings, capsys):
    main(
        ["extract", "--config=speech", *format_override_flags(tiny_settings), "--config.features.augment=noise,faster"]
    )
    assert capsys.readouterr().out.count("speech_states") == 3


@pytest.mark.slow
def test_fine_tuned_speech_model_reproduces_run(tiny_settings, tmp_path):
    run = emojax.train_model("speech", tmp_path / "run", tiny_settings | {"model.tuned_layers": 1, "train.epochs": 3})
    assert 0.35 < run.metrics["test"]["uwa"] < 0.75
    names, pretrained_names = read_run_weights(run.workdir).keys(), emojax.load(run.model_dir).network.pretrained_names
    assert {name.rpartition(".")[2] for name in names - pretrained_names} == {"mix", "query", "0", "bias"}
    assert names & pretrained_names
    expected = parse_probabilities(read_rows(run.workdir / "predictions.csv"))
    np.testing.assert_allclose(
        parse_probabilities(run_predict(run, read_test_rows(tiny_settings), tmp_path)), expected, atol=1e-4
    )


def test_invalid_config_fails_before_training(tiny_settings, run_failing_command):
    chats = get_bundled_path("data/sample/dialogues.csv")
    assert "--config=dialogue" in run_failing_command("train", "--config=conversation", f"--config.data.path={chats}")
    assert "Only speech_lstm" in run_failing_command(
        "train", "--config=speech", *format_override_flags(tiny_settings), "--config.features.normalisation=neutral"
    )
