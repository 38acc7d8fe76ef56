"""Warm starts from a saved model."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import emojax
from emojax.config.loading import load_config
from emojax.inference.export import write_self_contained
from tests.encoders.seeded_bert import write_bert
from tests.encoders.seeded_whisper import write_whisper
from tests.runs import TINY_TEXT, read_rows, read_run_weights, read_sample_rows, write_rows

NO_LEARNING = {"train.learning_rate": 1e-12, "train.epochs": 1}
"""So that the saved weights are those that training started from."""


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    """One class of the sample under another spelling, two merged into a new one, and a new word."""
    names = {"joy": "JOY", "anger": "upset", "sadness": "upset", "neutral": "calm"}
    rows = [row | {"label": names.get(row["label"], ""), "text": f"{row['text']} zorp"} for row in read_sample_rows()]
    return write_rows(tmp_path_factory.mktemp("tickets") / "tickets.csv", rows)


def test_warm_start_copies_weights_and_shared_class_outputs(text_run, tickets, tmp_path):
    source_directory = shutil.copytree(text_run.model_dir, tmp_path / "first")
    settings = NO_LEARNING | {"data.path": tickets, "train.start_from": source_directory}
    run = emojax.train_model("cad", tmp_path / "run", settings)
    assert emojax.train_model("cad", tmp_path / "run", settings | {"train.start_from": text_run.workdir}) == run
    shutil.rmtree(source_directory)
    source_model, model = emojax.load(text_run.workdir), emojax.load(run.workdir)
    assert sorted(model.classes) == ["JOY", "calm", "upset"]
    (old_words,), (new_words,) = source_model.streams, model.streams
    assert old_words.word_ids.items() < new_words.word_ids.items()
    source_weights, weights = read_run_weights(text_run.workdir), read_run_weights(run.workdir)
    table = weights.pop("words.tables.words")
    rows = [old_words.word_ids.get(word, 0) for word in new_words.word_ids]
    np.testing.assert_allclose(table[1 : len(rows) + 1], source_weights["words.tables.words"][rows], atol=1e-7)
    for name, weight in weights.items():
        if name.startswith("classifier"):
            weight, source_weights[name] = (
                weight[..., model.classes.index("JOY")],
                source_weights[name][..., source_model.classes.index("joy")],
            )
        np.testing.assert_allclose(weight, source_weights[name], atol=1e-7, err_msg=name)
    card = (run.model_dir / "README.md").read_text()
    assert "started from the saved model with checksum" in card
    assert str(tmp_path) not in card
    assert load_config(run.workdir / "config.json", {"train.start_from": text_run.workdir}).model.word_hidden == 16


def test_warm_start_reuses_acoustic_statistics(fusion_run, tones, tmp_path):
    rows = [row for row in read_rows(tones) if row["label"] in ("happy", "sad")]
    settings = {"data.path": write_rows(tmp_path / "two.csv", rows), "features.max_seconds": 1.2, "train.epochs": 1}
    run = emojax.train_model("speech_lstm", tmp_path / "run", settings | {"train.start_from": fusion_run.workdir})
    name = "acoustics.safetensors"
    assert (run.model_dir / name).read_bytes() == (fusion_run.model_dir / name).read_bytes()
    assert run.metrics["test"]["uwa"] > 0.9


@pytest.mark.slow
def test_warm_start_from_self_contained_copy_bundles_its_encoders(tones, tmp_path, empty_cache):
    whisper, roberta = write_whisper(tmp_path / "whisper"), write_bert(tmp_path / "roberta")
    settings = {"data.path": tones, "model.inputs": "audio+text", "features.whisper": whisper, "train.epochs": 1}
    inherited = {"features.speech_encoder": whisper, "features.text_encoder": roberta, "features.detect_speech": False}
    first = emojax.train_model("speech", tmp_path / "first", settings | inherited)
    write_self_contained(first.workdir, tmp_path / "copy", str(whisper))
    for directory in whisper, roberta, empty_cache:
        shutil.rmtree(directory)
    settings |= {
        "features.whisper": "whisper",
        "features.transcripts": "whisper",
        "train.start_from": tmp_path / "copy",
    }
    emojax.run_study("speech", tmp_path / "study", settings | {"study.seeds": 1, "study.workers": 1})
    shutil.rmtree(tmp_path / "copy")
    (turn,) = emojax.load(tmp_path / "study/speech/fold-0/seed-0").predict([Path(read_rows(tones)[0]["audio"])])
    assert turn.label


def test_start_from_is_part_of_fingerprint(text_run):
    with pytest.raises(emojax.UserError, match=r"another experiment:\n  train\.start_from"):
        emojax.train_model("cad", text_run.workdir, TINY_TEXT | {"train.start_from": text_run.workdir})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=higru"], "Use --config=cad"),
        (["--config=cad", "--config.model.word_hidden=64"], "model.word_hidden is 16 there"),
        (["--config=cad", "--config.train.start_from=nowhere"], "nowhere is not a saved model"),
    ],
)
def test_incompatible_start_model_fails_with_message(text_run, run_failing_command, arguments, message):
    assert message in run_failing_command("train", f"--config.train.start_from={text_run.workdir}", *arguments)
