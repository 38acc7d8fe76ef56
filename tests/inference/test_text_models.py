"""A saved text model, through Python and the commands."""

import csv
import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

import emojax
from emojax import UserError, Utterance
from emojax.__main__ import main
from emojax.artifacts.rows import write_csv
from emojax.inference.saved_model import save_model
from emojax.paths import get_bundled_path
from tests.runs import TINY_TEXT, parse_probabilities, read_rows, read_sample_rows, run_in_subprocess, write_rows


@pytest.fixture(scope="module")
def model(text_run):
    return emojax.load(text_run.model_dir)


def stack_probabilities(predictions):
    return np.array([list(prediction.probabilities.values()) for prediction in predictions])


def read_test_rows():
    return [row for row in read_sample_rows() if row["split"] == "test"]


def test_moved_model_in_new_process_reproduces_run(text_run, tmp_path):
    moved_model = shutil.copytree(text_run.model_dir, tmp_path / "elsewhere")
    raw = write_rows(
        tmp_path / "raw.csv", [{"dialogue": row["dialogue"], "text": row["text"]} for row in read_test_rows()]
    )
    stdout = run_in_subprocess(
        "predict", f"--model={moved_model}", raw, EMOJAX_CACHE_DIR=str(tmp_path / "cache")
    ).stdout
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert "label" not in rows[0]
    np.testing.assert_allclose(
        parse_probabilities(rows), parse_probabilities(read_rows(text_run.workdir / "predictions.csv")), atol=1e-6
    )


def test_python_api_and_text_flag_reproduce_run(text_run, model, tmp_path):
    texts = [row["text"] for row in read_test_rows() if row["dialogue"] == read_test_rows()[0]["dialogue"]]
    expected = read_rows(text_run.workdir / "predictions.csv")[: len(texts)]
    predictions = model.predict(texts)
    assert [prediction.label for prediction in predictions] == [row["predicted"] for row in expected]
    np.testing.assert_allclose(stack_probabilities(predictions), parse_probabilities(expected), atol=1e-5)
    output = tmp_path / "typed.jsonl"
    main(["predict", f"--model={text_run.workdir}", f"--output={output}", *(f"--text={text}" for text in texts)])
    typed = [json.loads(line) for line in output.read_text().splitlines()]
    np.testing.assert_allclose(parse_probabilities(typed), parse_probabilities(expected), atol=1e-5)


def test_interleaved_dialogues_and_files_have_separate_context(text_run, model, tmp_path):
    first, second = ["We won!", "Great.", "Yes"], ["The dog died.", "Great.", "No"]
    mixed = [
        {"dialogue": name, "text": texts[index]} for index in range(3) for name, texts in (("a", first), ("b", second))
    ]
    files = write_rows(tmp_path / "1.csv", mixed), write_rows(tmp_path / "2.csv", mixed[::2])
    main(["predict", f"--model={text_run.model_dir}", *map(str, files), f"--output={tmp_path / 'out.csv'}"])
    actual = parse_probabilities(read_rows(tmp_path / "out.csv"))
    assert [row["file"] for row in read_rows(tmp_path / "out.csv")] == [str(files[0])] * 6 + [str(files[1])] * 3
    for rows, texts in ((actual[0:6:2], first), (actual[1:6:2], second), (actual[6:], first)):
        np.testing.assert_allclose(rows, stack_probabilities(model.predict(texts)), atol=1e-5)


def test_predict_returns_row_for_unusual_and_long_turns(model, caplog):
    unusual_texts = ["", "😀", "こんにちは", "NA", "word " * 5000]
    assert stack_probabilities(model.predict(unusual_texts)[1:]).sum(1) == pytest.approx(np.ones(4))
    assert "1 of 5 turns have over 50 words" in caplog.text
    assert len(model.predict(["Fine."] * 2000)) == 2000
    assert model.predict([]) == []
    assert model.predict(["I don't"]) == model.predict([Utterance("I don\x92t", dialogue="any")])


@pytest.mark.parametrize(
    ("dialogue", "message"),
    [("We won!", "list of turns"), (["a", None], "turn 2 is None"), ([""] * 10_001, "limit is 10,000")],
)
def test_predict_rejects_invalid_dialogue(model, dialogue, message):
    with pytest.raises(UserError, match=message):
        model.predict(dialogue)


def test_prior_argument_shifts_probabilities(model):
    (equal,), (training,) = model.predict(["Fine."]), model.predict(["Fine."], prior="training")
    assert training.probabilities["neutral"] > equal.probabilities["neutral"]
    assert model.predict(["Fine."], prior={"anger": 1, "joy": 0, "neutral": 0, "sadness": 0})[0].label == "anger"


def assert_same_scores(actual, expected):
    """Another batch size changes the rounding of the probabilities, and so the calibration error."""
    actual = {key: value for key, value in actual.items() if key not in ("intervals", "resampled")}
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.leaves(actual) == pytest.approx(jax.tree.leaves(expected), abs=1e-7)


def test_evaluate_scores_each_split_separately(text_run, tmp_path):
    main(
        [
            "evaluate",
            f"--model={text_run.model_dir}",
            str(get_bundled_path("data/sample/dialogues.csv")),
            f"--output={tmp_path}",
        ]
    )
    scores = json.loads((tmp_path / "metrics.json").read_text())
    for split in ("validation", "test"):
        assert_same_scores(scores[split], text_run.metrics[split])
    assert len(read_rows(tmp_path / "predictions.csv")) == len(read_sample_rows())


def test_evaluate_leaves_unknown_emotionlines_labels_unscored(text_run, tmp_path):
    turns = [{"speaker": "A", "utterance": "So good!", "emotion": label} for label in ("Joy", "fear")]
    (tmp_path / "new.json").write_text(json.dumps([turns]))
    main(["evaluate", f"--model={text_run.model_dir}", str(tmp_path / "new.json"), f"--output={tmp_path}"])
    scores = json.loads((tmp_path / "metrics.json").read_text())["test"]
    assert (scores["scored_turns"], scores["unscored_turns"]) == (1, 1)
    assert [row["label"] for row in read_rows(tmp_path / "predictions.csv")] == ["joy", "fear"]


def test_invalid_arguments_fail_without_changing_files(text_run, tmp_path, run_failing_command):
    model, data = f"--model={text_run.model_dir}", write_rows(tmp_path / "predictions.csv", [{"text": "Hi"}])
    assert "overwrite the input" in run_failing_command("predict", model, data, f"--output={data}")
    assert "overwrite the input" in run_failing_command("evaluate", model, data, f"--output={tmp_path}")
    assert "holds a run" in run_failing_command("evaluate", model, data, f"--output={text_run.workdir}")
    assert "holds a run" in run_failing_command(
        "predict", model, data, f"--output={text_run.workdir / 'predictions.csv'}"
    )
    assert "~$x.xlsx" in run_failing_command("predict", model, "~$x.xlsx")
    assert "No row is labelled" in run_failing_command("evaluate", model, data, f"--output={tmp_path / 'scores'}")
    assert "must end in" in run_failing_command("predict", model, data, f"--output={tmp_path / 'out.xlsx'}")
    assert "missing.csv" in run_failing_command("predict", model, tmp_path / "missing.csv")
    assert "not a saved model" in run_failing_command("predict", f"--model={tmp_path}", "--text=Hi")
    assert "either input files or --text" in run_failing_command("predict", model)
    assert read_rows(data) == [{"text": "Hi"}]


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors", "vocabulary.json", "checksums.json"])
@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
def test_load_names_corrupt_file(text_run, tmp_path, name, corruption):
    file = shutil.copytree(text_run.model_dir, tmp_path / "model") / name
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()
    if corruption != "delete":
        file.write_bytes(content if corruption == "flip" else content[: len(content) // 2])
    with pytest.raises(UserError, match=name):
        emojax.load(file.parent)


def test_saved_model_does_not_name_the_noise_directory(model, tmp_path):
    features = model.features.model_copy(update={"noise": "/recordings/acme_call_centre"})
    save_model(replace(model, features=features), tmp_path / "model")
    assert "acme" not in (tmp_path / "model" / "model.json").read_text()


def test_load_rejects_newer_format_version(text_run, tmp_path):
    file = shutil.copytree(text_run.model_dir, tmp_path / "model") / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        emojax.load(file.parent)


def test_write_csv_escapes_spreadsheet_formulas():
    cells = ["=1+1", "@x", "+cmd", "-a", "\t=1", "-1", "+", "007", 'a,"b"\r\nc']
    write_csv([dict(enumerate(cells))], file := io.StringIO(newline=""))
    assert (
        list(csv.reader(io.StringIO(file.getvalue(), newline="")))[1] == [f"'{cell}" for cell in cells[:5]] + cells[5:]
    )


def test_command_modules_do_not_import_jax():
    modules = "emojax.train, emojax.extract, emojax.study, emojax.evaluate, emojax.predict, emojax.export"
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('jax' in sys.modules)"]).returncode == 0
    )


def test_evaluate_applies_training_splits_and_class_map(text_run, tmp_path, capsys):
    rows, seen_dialogues = read_sample_rows(), set()
    for index, row in enumerate(rows):
        if row["dialogue"] in seen_dialogues or row["split"] == "train":
            row["split"] = ""
        seen_dialogues.add(row["dialogue"])
        row["label"] = {"anger": "furious" if index % 2 else "anger", "": "puzzled"}.get(row["label"], row["label"])
    overrides = {"data.path": write_rows(tmp_path / "chats.csv", rows), "data.class_map": "furious=anger"}
    run = emojax.train_model(
        "cad", tmp_path / "run", TINY_TEXT | overrides | {"data.classes": "anger,joy,neutral,sadness"}
    )
    main(["evaluate", f"--model={run.model_dir}", str(tmp_path / "chats.csv"), f"--output={tmp_path}"])
    assert run.metrics["test"] == text_run.metrics["test"]
    assert_same_scores(json.loads((tmp_path / "metrics.json").read_text())["test"], run.metrics["test"])
    assert "not scored: puzzled (69)" in capsys.readouterr().err
