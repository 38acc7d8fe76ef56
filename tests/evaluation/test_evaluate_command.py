"""`evaluate`'s report, intervals, class map, scores by column, and conditions."""

import json
from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import recall_score

import emojax
from emojax.__main__ import main
from emojax.evaluation import non_speech
from emojax.evaluation.condition_names import CONDITIONS
from emojax.reports.tables import format_interval
from emojax.scoring.formatting import format_percent
from tests.reports.test_reports import ParsedPage
from tests.runs import TINY_TEXT, parse_probabilities, read_rows, read_sample_rows, write_rows
from tests.tones import write_wav


@pytest.fixture
def evaluate(tmp_path):
    """Returns the test split's metrics, the predictions and the report."""

    def run_evaluate(run, rows, *flags):
        manifest, output = write_rows(tmp_path / "data.csv", rows), tmp_path / "scores"
        main(["evaluate", f"--model={run.model_dir}", str(manifest), f"--output={output}", *flags])
        scores = json.loads((output / "metrics.json").read_text())["test"]
        return scores, read_rows(output / "predictions.csv"), ParsedPage((output / "report.html").read_text("utf-8"))

    return run_evaluate


@pytest.fixture
def text_rows():
    return [row for row in read_sample_rows() if row["split"] == "test"]


def compute_uwa(predictions):
    labels, predicted = zip(*((row["label"], row["predicted"]) for row in predictions if row["label"]), strict=True)
    return recall_score(labels, predicted, labels=sorted(set(labels)), average="macro")


def find_row(page, name):
    return next(row for row in page.rows if row[0] == name)


def test_report_and_metrics_have_intervals_of_run_report(text_run, text_rows, evaluate, capsys):
    scores, _, page = evaluate(text_run, text_rows)
    run_page = ParsedPage((text_run.workdir / "report.html").read_text("utf-8"))
    assert find_row(page, "cad") == find_row(run_page, "cad")
    interval = format_interval(scores["intervals"]["uwa"])
    assert find_row(page, "cad")[-1] == f"UWA {interval}"
    assert scores["resampled"] == {"unit": "dialogue", "count": len({row["dialogue"] for row in text_rows})}
    assert interval in capsys.readouterr().out
    assert "Most confident errors" in page.text
    assert not any(word in page.text for word in ("Learning curves", "audit", "Validation"))


@pytest.mark.slow
def test_training_and_evaluate_agree_on_turns_with_no_emotion(evaluate, tmp_path):
    rows = [row | {"text": ""} if index % 9 == 0 else row for index, row in enumerate(read_sample_rows())]
    overrides = TINY_TEXT | {"data.path": write_rows(tmp_path / "train.csv", rows)}
    run = emojax.train_model("cad", tmp_path / "run", overrides)
    scores, _, _ = evaluate(run, rows)
    empty_count = sum(row["split"] == "test" and bool(row["label"]) and not row["text"] for row in rows)
    assert scores["unpredicted_turns"] == run.metrics["test"]["unpredicted_turns"] == empty_count > 0
    assert scores["uwa"] == run.metrics["test"]["uwa"]
    assert scores["uwa"] == pytest.approx(compute_uwa(read_rows(run.workdir / "predictions.csv")))
    page = ParsedPage((run.workdir / "report.html").read_text("utf-8"))
    assert find_row(page, "cad")[2] == format_percent(scores["uwa"])
    assert f"count as errors: {empty_count}" in page.text


def test_report_is_written_if_no_row_gets_an_emotion(text_run, evaluate):
    scores, _, page = evaluate(text_run, [{"text": "", "label": "joy"}], "--min-confidence=0.5", "--by=label")
    assert (scores["uwa"], scores["unpredicted_turns"], scores["abstention"]["coverage"]) == (0, 1, 0)
    assert "count as errors: 1" in page.text


def test_class_map_renames_labels_simultaneously(text_run, text_rows, evaluate):
    renames = {"joy": "anger", "anger": "joy", "sadness": "Down"}
    rows = [row | {"label": renames.get(row["label"], row["label"])} for row in text_rows]
    scores, _, _ = evaluate(text_run, rows, "--class-map=joy=anger, anger=joy", "--class-map=down=sadness")
    assert scores["confusion"] == text_run.metrics["test"]["confusion"]


def test_class_map_merges_model_classes(text_run, text_rows, evaluate):
    flag = "--class-map=anger=negative,sadness=negative,neutral="
    scores, predictions, page = evaluate(text_run, text_rows, flag)
    anger, joy, neutral, sadness = parse_probabilities(read_rows(text_run.workdir / "predictions.csv")).T
    assert scores["classes"] == ["negative", "joy", "neutral"]
    np.testing.assert_allclose(parse_probabilities(predictions).T, [anger + sadness, joy, neutral], atol=1e-5)
    label_counts = Counter(row["label"] for row in text_rows)
    expected_counts = [label_counts["anger"] + label_counts["sadness"], label_counts["joy"], 0]
    assert [entry["turns"] for entry in scores["per_class"].values()] == expected_counts
    assert scores["uwa"] == pytest.approx(compute_uwa(predictions))
    assert "anger=negative" in page.text


def test_by_scores_each_value_of_any_column(text_run, text_rows, evaluate, capsys):
    sites = ["<script>", "site 10", "Site 10 ", "site 9", ""]
    rows = [row | {"Call Site": sites[index % 5]} for index, row in enumerate(text_rows)]
    scores, predictions, page = evaluate(text_run, rows, "--by=call site", "--by=speaker")
    entries = scores["by"]["call site"]
    assert list(entries) == ["<script>", "site 9", "site 10", ""]
    assert entries["site 9"]["uwa"] == pytest.approx(compute_uwa(predictions[3::5]))
    assert entries["site 10"]["uwa"] == pytest.approx(compute_uwa(predictions[1::5] + predictions[2::5]))
    assert sum(entry["scored_turns"] for entry in entries.values()) == scores["scored_turns"]
    assert scores["by"]["speaker"].keys() == {row["speaker"] for row in rows if row["label"]}
    entry = entries["<script>"]
    assert find_row(page, "<script>")[1:3] == [format_percent(entry["uwa"]), format_interval(entry["intervals"]["uwa"])]
    assert "script" not in page.tags
    output = capsys.readouterr()
    assert "(empty)" in output.out
    assert "Call Site" not in output.err


def test_report_hides_speakers_that_look_like_account_numbers(text_run, text_rows, evaluate):
    rows = [row | {"speaker": f"555010020{index % 2}"} for index, row in enumerate(text_rows)]
    scores, _, page = evaluate(text_run, rows, "--by=speaker")
    assert list(scores["by"]["speaker"]) == ["5550100200", "5550100201"]
    assert "555010020" not in page.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--by=region", "--by=region: that column is missing or empty"),
        ("--by=number", "1,001 different values"),
        ("--class-map=glee=joy", "--class-map names 'glee'"),
        ("--class-map=joy", "as old=new"),
        ("--class-map=anger=", "no row has that label"),
        ("--class-map=anger=joy,neutral=joy,sadness=joy", "into one class"),
        ("--conditions", "this model reads only text"),
        ("--conditions=echo", "expected all, or some of joined,"),
        ("--conditions=padded --noise=.", "--noise needs --conditions"),
    ],
)
def test_invalid_flag_fails_before_writing(text_run, tmp_path, run_failing_command, flags, message):
    manifest = write_rows(tmp_path / "a.csv", [{"text": "Hi", "label": "joy", "number": n} for n in range(1001)])
    arguments = f"--model={text_run.model_dir}", manifest, f"--output={tmp_path / 'scores'}", *flags.split()
    assert message in run_failing_command("evaluate", *arguments)
    assert not (tmp_path / "scores").exists()


def test_conditions_need_audio_and_a_noise_directory(fusion_run, tones, tmp_path, run_failing_command):
    arguments = "evaluate", f"--model={fusion_run.model_dir}", f"--output={tmp_path}", "--conditions=all"
    manifest = write_rows(tmp_path / "a.csv", [{"text": "Hi", "label": "sad"}])
    assert "no scored row has any" in run_failing_command(*arguments, manifest)
    assert "not a directory of noise" in run_failing_command(*arguments, tones, f"--noise={manifest}")


def test_conditions_are_scored_against_clean_clips(fusion_run, tones, evaluate, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(non_speech, "NOISE_CLIP_COUNT", 2)
    monkeypatch.setattr(non_speech, "TONE_CLIP_COUNT", 1)
    rows = [row for row in read_rows(tones) if row["split"] != "train"]
    rows[-1] |= {"audio": write_wav(tmp_path / "silence.wav", np.zeros(16_000)), "text": ""}
    scores, predictions, page = evaluate(fusion_run, rows, "--transcripts=corpus", "--conditions")
    entries, output = scores["conditions"], capsys.readouterr().out
    assert list(entries) == list(CONDITIONS)
    assert entries.pop("non_speech").items() >= {"clips": 3, "predicted_clips": 3, "predicted_fraction": 1}.items()
    assert find_row(page, "non_speech")[1:] == ["100.00", "3 of 3"]
    for name, entry in entries.items():
        is_joined = name == "joined"
        assert (entry["scored_turns"], entry["unpredicted_turns"]) == ((4, 0) if is_joined else (24, 1))
        assert entry["clean"]["uwa"] == pytest.approx(compute_uwa(predictions[24 : 40 if is_joined else 48]))
        assert entry["difference"]["uwa"] == pytest.approx(entry["uwa"] - entry["clean"]["uwa"])
        cells = find_row(page, name)
        assert cells[1:3] == [format_percent(entry["uwa"]), f"{100 * entry['difference']['uwa']:+.2f}"]
        assert " ".join(cells) in " ".join(output.split())
    assert entries["padded"]["difference"]["uwa"] < 0


def test_all_conditions_skips_joined_without_speakers(fusion_run, tones, evaluate, monkeypatch, capsys):
    monkeypatch.setattr(non_speech, "NOISE_CLIP_COUNT", 0)
    monkeypatch.setattr(non_speech, "TONE_CLIP_COUNT", 1)
    rows = [row | {"speaker": ""} for row in read_rows(tones)[-2:]]
    scores, _, _ = evaluate(fusion_run, rows, "--transcripts=corpus", "--conditions")
    assert CONDITIONS.keys() - scores["conditions"].keys() == {"joined"}
    assert "Skipping joined" in capsys.readouterr().err
