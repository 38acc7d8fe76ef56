"""Speech models, trained and then used on new audio."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import emojax
from emojax import UserError, Utterance
from emojax.__main__ import main
from emojax.features.transcripts import transcriber
from tests.inference.timeline.synthetic_calls import construct_fast_call
from tests.runs import (
    TINY_SPEECH,
    format_override_flags,
    have_equal_weights,
    parse_probabilities,
    read_rows,
    read_run_record,
    write_rows,
)
from tests.tones import generate_tone, write_wav


@pytest.fixture(scope="module")
def fusion_model(fusion_run):
    return emojax.load(fusion_run.model_dir, transcripts="corpus")


@pytest.fixture(scope="module")
def audio_run(tmp_path_factory, tones):
    overrides = {"data.path": tones, "model.inputs": "audio", "features.normalisation": "neutral"}
    return emojax.train_model("speech_lstm", tmp_path_factory.mktemp("audio_run"), TINY_SPEECH | overrides)


def read_test_rows(tones):
    return [row for row in read_rows(tones) if row["split"] == "test"]


def get_probabilities(prediction):
    return np.array(list(prediction.probabilities.values()))


def test_fusion_model_beats_audio_only_model(fusion_run, audio_run):
    assert fusion_run.metrics["test"]["uwa"] > 0.9
    assert 0.35 < audio_run.metrics["test"]["uwa"] < 0.75


def test_predict_on_reordered_clips_reproduces_run(fusion_run, tones, tmp_path):
    moved_model = shutil.copytree(fusion_run.model_dir, tmp_path / "moved")
    reversed_manifest = write_rows(tmp_path / "new.csv", read_test_rows(tones)[::-1])
    main(["predict", f"--model={moved_model}", str(reversed_manifest), f"--output={tmp_path / 'out.csv'}"])
    expected = parse_probabilities(read_rows(fusion_run.workdir / "predictions.csv"))
    np.testing.assert_allclose(parse_probabilities(read_rows(tmp_path / "out.csv"))[::-1], expected, atol=1e-5)


def test_weights_are_independent_of_test_clips(fusion_run, tones, tmp_path):
    noise = write_wav(tmp_path / "noise.wav", np.random.default_rng(0).uniform(-1, 1, 64_000))
    rows = [row | {"audio": noise, "text": "zebra"} if row["split"] == "test" else row for row in read_rows(tones)]
    run = emojax.train_model(
        "speech_lstm", tmp_path / "run", TINY_SPEECH | {"data.path": write_rows(tmp_path / "m.csv", rows)}
    )
    assert have_equal_weights(run.workdir, fusion_run.workdir)


def test_long_clip_is_read_fully_without_affecting_batch(fusion_model, tmp_path):
    rng = np.random.default_rng(1)
    short = Utterance("awful", write_wav(tmp_path / "short.wav", generate_tone(300, 1, rng)))
    long = Utterance(
        "awful",
        write_wav(tmp_path / "long.wav", np.r_[generate_tone(300, 1.5, rng), generate_tone(1800, 28.5, rng)]),
        start=0,
    )
    (unbatched,), (batched, long_prediction) = fusion_model.predict([short]), fusion_model.predict([short, long])
    np.testing.assert_allclose(get_probabilities(batched), get_probabilities(unbatched), atol=1e-5)
    assert (unbatched.label, long_prediction.label) == ("sad", "angry")


def test_turn_with_one_modality_is_classified_from_it(fusion_model, tones):
    rows = read_test_rows(tones)
    from_audio, from_text = (
        fusion_model.predict([Path(row["audio"]) for row in rows]),
        fusion_model.predict([row["text"] for row in rows]),
    )
    for predictions, group, note in (
        (from_audio, {"angry", "happy"}, "no transcript"),
        (from_text, {"angry", "sad"}, "no audio"),
    ):
        assert (
            np.mean(
                [
                    (prediction.label in group) == (row["label"] in group)
                    for prediction, row in zip(predictions, rows, strict=True)
                ]
            )
            > 0.9
        )
        assert {prediction.note for prediction in predictions} == {note}


@pytest.mark.parametrize("run", ["fusion_run", "text_run"])
def test_text_model_transcribes_audio_locally(run, request, tones, monkeypatch):
    calls = []

    def fake_recognise(turns, recogniser, use_cache):
        calls.append((len(turns), type(recogniser).__name__))
        return ["what a lovely day"] * len(turns)

    monkeypatch.setattr(transcriber, "recognise_turns", fake_recognise)
    model, clip = emojax.load(request.getfixturevalue(run).model_dir), Path(read_test_rows(tones)[0]["audio"])
    assert model.predict([clip]) == model.predict([Utterance("what a lovely day", clip)])
    assert calls == [(1, "LocalWhisper")]


def test_predict_command_writes_all_rows_before_failing(fusion_run, tones, tmp_path, run_failing_command):
    (tmp_path / "corrupt.wav").write_bytes(b"not sound" * 99)
    good = read_test_rows(tones)[0]["audio"]
    silent_clips = [write_wav(tmp_path / f"{length}.wav", np.zeros(length)) for length in (0, 1, 100, 16_000)]
    clips = [good, "missing.wav", "corrupt.wav", *silent_clips]
    manifest = write_rows(tmp_path / "new.csv", [{"audio": clip, "text": "awful"} for clip in clips])
    stderr = run_failing_command(
        "predict", f"--model={fusion_run.model_dir}", manifest, f"--output={tmp_path / 'out.csv'}"
    )
    rows = read_rows(tmp_path / "out.csv")
    assert "row 3" in stderr
    assert "row 4" in stderr
    assert [bool(row["error"]) for row in rows] == [not row["predicted"] for row in rows] == [0, 1, 1, 0, 0, 0, 0]
    assert [row["note"] for row in rows] == ["", "", "", *["no speech"] * 4]
    assert np.isfinite(parse_probabilities(rows[3:])).all()


def test_unreadable_clip_raises_in_predict_but_not_predict_many(fusion_model, tmp_path):
    with pytest.raises(UserError, match=r"missing\.wav"):
        fusion_model.predict([tmp_path / "missing.wav"])
    (bad,), (good,) = fusion_model.predict_many([[tmp_path / "missing.wav"], ["lovely"]])
    assert (bad.label, bool(bad.error), bool(good.label), good.error) == ("", True, True, "")


def test_training_lists_unreadable_clips_unless_skipped(fusion_run, tones, tmp_path, run_failing_command):
    rows = [row | {"start": "", "end": ""} for row in read_rows(tones)]
    bad = [rows[0] | {"id": "x", "audio": "missing.wav"}, rows[0] | {"id": "y", "start": 60, "end": 61}]
    overrides = TINY_SPEECH | {"data.path": write_rows(tmp_path / "m.csv", bad + rows)}
    stderr = run_failing_command(
        "train", "--config=speech_lstm", f"--workdir={tmp_path / 'run'}", *format_override_flags(overrides)
    )
    assert all(part in stderr for part in ("row 2", "row 3", "skip_bad_clips"))
    bad_span_overrides = overrides | {"data.path": write_rows(tmp_path / "damaged.csv", bad[1:] + rows)}
    assert "damaged.csv row 2" in run_failing_command(
        "train", "--config=speech_lstm", f"--workdir={tmp_path}/x", *format_override_flags(bad_span_overrides)
    )
    run = emojax.train_model("speech_lstm", tmp_path / "run", overrides | {"data.skip_bad_clips": True})
    assert have_equal_weights(run.workdir, fusion_run.workdir)
    assert "Left out 2 turns" in " ".join(read_run_record(run.workdir)["notes"])


def test_neutral_normalisation_requires_enrolment(audio_run, tones, tmp_path, run_failing_command):
    assert "neutral speech" in read_run_record(audio_run.workdir)["protocol"]
    model_flag, manifest = f"--model={audio_run.model_dir}", write_rows(tmp_path / "new.csv", read_test_rows(tones))
    assert "has none for: s5" in run_failing_command("predict", model_flag, manifest)
    assert "audio alone" in run_failing_command("predict", model_flag, "--text=Hi")
    main(["predict", model_flag, str(manifest), f"--enrol={manifest}", f"--output={tmp_path / 'out.csv'}"])
    expected = parse_probabilities(read_rows(audio_run.workdir / "predictions.csv"))
    np.testing.assert_allclose(parse_probabilities(read_rows(tmp_path / "out.csv")), expected, atol=1e-5)
    neutral = [Path(row["audio"]) for row in read_test_rows(tones) if row["label"] == "neutral"]
    (first,) = emojax.load(audio_run.model_dir).enrolled(neutral).predict([Path(read_test_rows(tones)[0]["audio"])])
    np.testing.assert_allclose(get_probabilities(first), expected[0], atol=1e-5)


@pytest.mark.usefixtures("seeded_speaker_encoder")
def test_enrolment_without_speaker_applies_to_diarised_turns(audio_run, tmp_path):
    call = write_wav(tmp_path / "call.wav", construct_fast_call([3, 8])[0])
    turns = emojax.load(audio_run.model_dir).enrolled([call]).timeline(call, speakers=2).turns
    assert {turn.speaker for turn in turns} == {"speaker 1", "speaker 2"}
    assert all(turn.label for turn in turns)


def test_text_branch_uses_glove_init_and_imported_transcripts(tones, tmp_path):
    (tmp_path / "vectors.txt").write_text("lovely 5 0\nawful -5 0\nunseen 0 9\n")
    transcripts = [{"id": row["id"], "text": row["text"].replace("day", "bay")} for row in read_rows(tones)[:-6]]
    overrides = {
        **{"data.path": tones, "model.inputs": "text", "features.glove": tmp_path / "vectors.txt"},
        "features.transcripts": write_rows(tmp_path / "transcripts.csv", transcripts),
    }
    run = emojax.train_model("speech_lstm", tmp_path / "run", TINY_SPEECH | overrides)
    words = json.loads((run.model_dir / "vocabulary.json").read_text())["words"]
    lovely = emojax.load(run.model_dir).params["branches.0.vectors.tables.words"][1 + words.index("lovely")]
    assert 0 < np.abs(lovely - np.array([5, 0])).max() < 1
    assert "bay" in words
    assert "unseen" not in words
    errors = read_run_record(run.workdir)["transcripts"]
    assert errors["coverage"] == 18 / 24
    assert 0 < errors["wer"] < 0.3
    assert str(tmp_path) not in (run.model_dir / "model.json").read_text()


@pytest.mark.slow
def test_egemaps_model_card_has_opensmile_licence(tones, tmp_path):
    overrides = {"data.path": tones, "model.inputs": "audio", "features.acoustics": "egemaps"}
    run = emojax.train_model("speech_lstm", tmp_path, TINY_SPEECH | overrides)
    assert "research" in (run.model_dir / "README.md").read_text().lower()
    assert run.metrics["test"]["uwa"] > 0.35


def test_neutral_normalisation_is_independent_of_test_clips(audio_run, tones, tmp_path):
    def train_variant(name, change):
        manifest = write_rows(tmp_path / f"{name}.csv", [row | change(row) for row in read_rows(tones)])
        overrides = {"data.path": manifest, "model.inputs": "audio", "features.normalisation": "neutral"}
        return emojax.train_model("speech_lstm", tmp_path / name, TINY_SPEECH | overrides).workdir

    assert have_equal_weights(
        train_variant("shared", lambda row: {"speaker": row["speaker"].replace("s5", "s0")}), audio_run.workdir
    )
    with pytest.raises(UserError, match="every clip's speaker"):
        train_variant("nobody", lambda row: {"speaker": ""})


def test_skipping_all_test_clips_raises_before_training(tones, tmp_path):
    rows = [row | {"audio": "gone.wav"} if row["split"] == "test" else row for row in read_rows(tones)]
    overrides = {"data.path": write_rows(tmp_path / "m.csv", rows), "data.skip_bad_clips": True}
    with pytest.raises(UserError, match="test split has only turns whose audio"):
        emojax.train_model("speech_lstm", tmp_path / "run", overrides)
