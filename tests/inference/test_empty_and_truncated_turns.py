"""Turns that are empty, or truncated to the model's limit."""

import json
from dataclasses import replace

import numpy as np
import pytest

import emojax
from emojax import Utterance
from emojax.__main__ import main
from emojax.features import diagnostics
from emojax.features.extraction import extract_to_shards, find_truncated_turns
from tests.runs import TINY_TEXT, read_rows, read_sample_rows, write_rows
from tests.tones import generate_tone, write_wav

LONG_TEXT = "so happy " * 100


@pytest.fixture(scope="module")
def text_model(text_run):
    return emojax.load(text_run.model_dir, transcripts="corpus")


@pytest.fixture(scope="module")
def fusion_model(fusion_run):
    return emojax.load(fusion_run.model_dir, transcripts="corpus")


@pytest.mark.parametrize("text", ["", " \n", "\u200b\ufeff"])
def test_predict_gives_blank_text_no_emotion(text_model, text):
    blank, emoji = text_model.predict([text, "😀"], min_confidence=0.0)
    assert (blank.label, blank.probabilities, blank.note, blank.error, blank.abstained) == ("", {}, "no text", "", True)
    assert emoji.label in text_model.classes
    assert not emoji.abstained


def test_predict_needs_either_speech_or_text(fusion_model, text_model, tmp_path):
    silence = write_wav(tmp_path / "silence.wav", np.zeros(8000))
    speech = write_wav(tmp_path / "tone.wav", generate_tone(300, 0.5, np.random.default_rng(0)))
    predictions = fusion_model.predict([silence, "", Utterance("awful", silence), speech])
    assert [(bool(prediction.label), prediction.note) for prediction in predictions] == [
        (False, "no speech"),
        (False, "no text or audio"),
        (True, "no speech"),
        (True, "no transcript"),
    ]
    (untranscribed,) = text_model.predict([speech])
    assert (untranscribed.label, untranscribed.note) == ("", "no transcript")


def test_live_gives_blank_text_no_emotion(fusion_model):
    live = fusion_model.live()
    assert live.add(" ") == fusion_model.predict([" "])[0]
    assert (live.add("").label, bool(live.add("lovely").label)) == ("", True)


def test_predict_command_marks_empty_and_truncated_rows(text_run, tmp_path):
    manifest = write_rows(
        tmp_path / "in.csv", [{"id": index, "text": text} for index, text in enumerate(["Hi", "", LONG_TEXT])]
    )
    for name in ("out.csv", "out.jsonl"):
        main(["predict", f"--model={text_run.model_dir}", str(manifest), f"--output={tmp_path / name}"])
    rows = read_rows(tmp_path / "out.csv")
    assert [(row["cut"], row["note"]) for row in rows] == [("False", ""), ("False", "no text"), ("True", "")]
    assert {value for name, value in rows[1].items() if name.startswith("p")} == {""}
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [record["cut"] for record in records] == [False, False, True]
    assert (records[1]["predicted"], records[1]["p_joy"]) == ("", None)


def test_predict_command_omits_cut_column_without_truncation(text_run, capsys):
    main(["predict", f"--model={text_run.model_dir}", "--text=Hi"])
    assert "cut" not in capsys.readouterr().out


def test_find_truncated_turns_reads_shards(text_model):
    dataset = extract_to_shards(text_model.streams, [Utterance(LONG_TEXT), Utterance("Hi"), Utterance(LONG_TEXT)])
    assert find_truncated_turns(dataset, [1, 2]) == {1}


def test_predict_notes_long_clip_without_truncating_it(fusion_model, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "LONG_CLIP_SECONDS", 2)
    turn = Utterance("awful", write_wav(tmp_path / "long.wav", generate_tone(300, 3, np.random.default_rng(0))))
    full, span = fusion_model.predict([turn, replace(turn, end=1.5)])
    assert (full.note, full.cut, bool(full.label), span.note) == ("long clip", False, True, "")


def test_evaluate_counts_empty_row_as_error(text_run, tmp_path):
    manifest = write_rows(tmp_path / "in.csv", [{"text": text, "label": "joy"} for text in ("Hi", "", LONG_TEXT)])
    main(["evaluate", f"--model={text_run.model_dir}", str(manifest), f"--output={tmp_path / 'scores'}"])
    metrics = json.loads((tmp_path / "scores/metrics.json").read_text())["test"]
    assert (metrics["scored_turns"], metrics["unscored_turns"], metrics["unpredicted_turns"]) == (3, 0, 1)
    assert 0 <= metrics["calibration_error"] <= 1
    rows = read_rows(tmp_path / "scores/predictions.csv")
    assert [(bool(row["predicted"]), row["cut"]) for row in rows] == [(True, "False"), (False, "False"), (True, "True")]
    assert metrics["wa"] == sum(row["predicted"] == "joy" for row in rows) / 3


@pytest.mark.slow
def test_run_marks_truncated_test_turn(tmp_path):
    rows = [row | {"id": f"turn-{index}"} for index, row in enumerate(read_sample_rows())]
    long_row = [row for row in rows if row["split"] == "test"][3]
    long_row["text"] = LONG_TEXT
    overrides = TINY_TEXT | {"data.path": write_rows(tmp_path / "in.csv", rows), "train.epochs": 1}
    predictions = read_rows(emojax.train_model("cad", tmp_path / "run", overrides).workdir / "predictions.csv")
    assert [row["id"] for row in predictions if row["cut"] == "True"] == [long_row["id"]]
