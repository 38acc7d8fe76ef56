"""The replacement rule, as `predict` and `evaluate` apply it."""

import json
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emojax import UserError, Utterance
from emojax.__main__ import main
from emojax.artifacts.rows import save_rows
from emojax.inference.earlier_outputs import check_prediction_output
from emojax.inference.results import Prediction, build_prediction_rows
from emojax.inference.timeline.result import TimedTurn, Timeline
from tests.runs import read_rows, write_rows


@pytest.fixture
def model_flag(text_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a.csv", [{"text": "We won!", "label": "joy"}, {"text": "Oh no.", "label": "sadness"}])
    return f"--model={text_run.model_dir}"


def test_predict_replaces_manifest_only_with_overwrite_and_keeps_mode(model_flag, run_failing_command):
    manifest_rows = [{"id": "1", "text": "Labelled last week", "label": "anger"}]
    output = write_rows(Path("b.csv"), manifest_rows)
    output.chmod(0o600)
    assert "--overwrite" in run_failing_command("predict", model_flag, "a.csv", "--output=b.csv")
    assert read_rows(output) == manifest_rows
    main(["predict", model_flag, "a.csv", "--output=b.csv", "--overwrite"])
    assert len(read_rows(output)) == 2
    main(["predict", model_flag, "--text=Hello", "--output=b.csv", "--min-confidence=0.5"])
    assert len(read_rows(output)) == 1
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "arguments",
    [
        "a.csv --output=./a.csv",
        "--text=Hello --enrol=a.csv --output=a.csv",
        "--text=Hello --transcripts=~/a.csv --output=a.csv",
        "clips.csv --output=link.csv",
    ],
)
def test_predict_never_replaces_input(model_flag, tmp_path, monkeypatch, run_failing_command, arguments):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_rows(Path("clips.csv"), [{"audio": "clip.wav"}])
    Path("clip.wav").write_bytes(b"RIFF")
    Path("link.csv").symlink_to("clip.wav")
    assert "overwrite the input" in run_failing_command("predict", model_flag, "--overwrite", *arguments.split())


def test_evaluate_replaces_foreign_metrics_only_with_overwrite(model_flag, run_failing_command):
    Path("metrics.json").write_text('{"test": {"accuracy": 0.9}}')
    command = ["evaluate", model_flag, "a.csv", "--output=."]
    assert "metrics.json exists" in run_failing_command(*command)
    assert not Path("predictions.csv").exists()
    main([*command, "--overwrite"])
    main([*command, "--min-confidence=0.5"])
    assert "abstention" in json.loads(Path("metrics.json").read_text())["test"]
    assert "--overwrite" in run_failing_command("predict", model_flag, "a.csv", "--output=predictions.csv")


def test_evaluate_replaces_only_its_own_report(model_flag, text_run, run_failing_command):
    Path("report.html").write_bytes((text_run.workdir / "report.html").read_bytes())
    command = ["evaluate", model_flag, "a.csv", "--output=."]
    assert "report.html exists" in run_failing_command(*command)
    assert not Path("predictions.csv").exists()
    main([*command, "--overwrite"])
    main([*command, "--by=label"])
    assert "By label" in Path("report.html").read_text("utf-8")


def test_evaluate_never_replaces_input_named_metrics_json(model_flag, run_failing_command):
    content = json.dumps([[{"speaker": "A", "utterance": "So good!", "emotion": "joy"}]])
    Path("metrics.json").write_text(content)
    assert "overwrite the input" in run_failing_command(
        "evaluate", model_flag, "metrics.json", "--output=.", "--overwrite"
    )
    assert Path("metrics.json").read_text() == content


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("added_column.csv", "id,predicted,p_joy,p_anger,comment\n1,joy,0.9,0.1,check this\n"),
        ("added_labels.csv", "id,predicted,p_joy,p_anger,label\n1,joy,0.9,0.1,anger\n"),
        ("added_speakers.csv", "id,speaker,predicted,p_joy,p_anger\n1,Ann,joy,0.9,0.1\n"),
        ("labelled_timeline.csv", "id,start,end,speaker,text,label,predicted,p_joy\n1,0,1,,Hi,anger,joy,1\n"),
        ("corrected.csv", "id,predicted,p_joy,p_anger\n1,joy,0.9,0.1\n2,anger,0.9,0.1\n"),
        ("filled_in.csv", "id,predicted,p_joy,p_anger\n1,anger,,\n"),
        ("extra_cell.csv", "id,predicted,p_joy,p_anger\n1,joy,0.9,0.1,check this\n"),
        ("no_probabilities.csv", "id,predicted\n"),
        ("manifest.jsonl", '{"id": "1", "text": "Hello", "label": "joy"}\n'),
        ("subtitles.vtt", "WEBVTT\n\n00:00.000 --> 00:01.000\nHello\n"),
        ("page.html", "<!doctype html><p>Predicted by emojax</p>"),
    ],
)
def test_foreign_or_edited_file_is_not_recognised(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="--overwrite"):
        check_prediction_output(tmp_path / name)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".vtt", ".html"])
@pytest.mark.parametrize("turn_count", [0, 2])
def test_saved_timeline_is_recognised(tmp_path, suffix, turn_count):
    turn = TimedTurn(0, 1, "Ann", "a --> b\n\nc", "joy", {"joy": 0.8, "anger": 0.2}, note="no speech", cut=True)
    output = tmp_path / f"out{suffix}"
    Timeline(tmp_path / "call.wav", 2, ("joy", "anger"), (turn,) * turn_count).save(output)
    assert check_prediction_output(output) is None


@given(
    classes=st.lists(st.text("=+-@' ,\"\nép_1", min_size=1, max_size=4), min_size=2, max_size=4, unique=True),
    suffix=st.sampled_from([".csv", ".jsonl"]),
)
def test_written_predictions_are_recognised_for_any_class_names(classes, suffix):
    probabilities = dict.fromkeys(classes, 0.1) | {classes[-1]: 0.7}
    predictions = [Prediction(classes[-1], probabilities), Prediction("", {}, error="unreadable")]
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory) / f"out{suffix}"
        save_rows(build_prediction_rows([Utterance(id="1"), Utterance(id="2")], predictions, classes), output)
        assert check_prediction_output(output) is None
