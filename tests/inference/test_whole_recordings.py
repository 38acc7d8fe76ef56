"""A clip of several turns gets no single label. The model classifies tones by pitch."""

from dataclasses import replace

import av
import numpy as np
import pytest

import emojax
from emojax import Utterance
from emojax.__main__ import main
from emojax.inference import pipeline
from emojax.waveform import SAMPLE_RATE
from tests.encoders.seeded_whisper import write_whisper
from tests.runs import read_rows, write_rows
from tests.tones import CLASSES, generate_tone, write_wav

CALM, ANGRY = 300, 1800


@pytest.fixture(scope="module")
def run(tmp_path_factory, tones):
    directory = tmp_path_factory.mktemp("whole")
    rows = [row | {"label": "angry" if CLASSES[row["label"]][0] == ANGRY else "calm"} for row in read_rows(tones)]
    settings = {
        "data.path": write_rows(directory / "tones.csv", rows),
        "features.speech_encoder": write_whisper(directory / "whisper"),
        "features.detect_speech": False,
        "features.augment": "",
        "train.learning_rate": 0.02,
        "train.epochs": 10,
    }
    return emojax.train_model("speech", directory / "run", settings)


@pytest.fixture(scope="module")
def model(run):
    return emojax.load(run.model_dir)


def write_call(path, calm_seconds, angry_seconds):
    rng = np.random.default_rng(0)
    parts = (CALM, calm_seconds / 2), (ANGRY, angry_seconds), (CALM, calm_seconds / 2)
    return write_wav(path, np.concatenate([generate_tone(pitch, seconds, rng) for pitch, seconds in parts]))


@pytest.mark.parametrize(
    ("calm_seconds", "angry_seconds", "speaker_count", "expected_label"),
    [
        (4, 0, 2, "calm"),
        (12, 0, 2, "calm"),
        (12, 2.5, 1, "calm"),
        (12, 2.5, 2, ""),
        (12, 2.5, 0, ""),
        (20, 0, 0, "calm"),
        (20, 0, 1, "calm"),
        (20, 0, 2, ""),
        (20, 3, 1, ""),
        (35, 0, 1, ""),
    ],
)
def test_label_is_withheld_by_duration_speakers_and_hidden_emotion(
    model, tmp_path, monkeypatch, calm_seconds, angry_seconds, speaker_count, expected_label
):
    monkeypatch.setattr(pipeline, "count_speakers", lambda clip, path: speaker_count)
    call, short = write_call(tmp_path / "call.wav", calm_seconds, angry_seconds), write_call(tmp_path / "a.wav", 0, 1)
    neighbour, prediction = model.predict([short, call])
    assert (neighbour.label, prediction.label) == ("angry", expected_label)
    assert (prediction.note, bool(prediction.probabilities)) == (
        ("", True) if expected_label else ("several turns", False)
    )


def test_start_label_or_training_on_recordings_keeps_the_label(model, tmp_path):
    call = write_call(tmp_path / "call.wav", 35, 0)
    predictions = model.predict([Utterance(audio=call, start=0), Utterance(audio=call, label="angry")])
    predictions += replace(model, mean_clip_seconds=40).predict([call])
    assert [prediction.label for prediction in predictions] == ["calm"] * 3
    assert 0.5 < model.mean_clip_seconds < 1.2


def test_predict_command_writes_empty_row_and_suggests_timeline(run, tmp_path, capsys):
    write_call(tmp_path / "call.wav", 20, 3)
    main(["predict", f"--model={run.model_dir}", str(tmp_path), f"--output={tmp_path / 'out.csv'}"])
    assert read_rows(tmp_path / "out.csv") == [
        {"id": "call.wav", "predicted": "", "p_angry": "", "p_calm": "", "note": "several turns"}
    ]
    assert "--timeline" in capsys.readouterr().err


def test_live_dialogue_withholds_the_label_as_predict_does(model, tmp_path):
    prediction = model.live().add(write_call(tmp_path / "call.wav", 35, 0))
    assert (prediction.label, prediction.note) == ("", "several turns")


def predict_imported_transcript(text_run, clip, channel=None):
    transcripts = write_rows(clip.with_suffix(".csv"), [{"id": "call", "text": "We won!"}])
    model = emojax.load(text_run.model_dir, transcripts=str(transcripts))
    return model.predict([Utterance(audio=clip, id="call", channel=channel)])[0]


def test_text_model_measures_recording_whose_header_has_no_duration(text_run, tmp_path):
    with av.open(tmp_path / "call.webm", "w", options={"live": "1"}) as container:  # As a browser records.
        stream = container.add_stream("libopus", SAMPLE_RATE, layout="mono")
        for second in range(35):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, SAMPLE_RATE), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, second * SAMPLE_RATE
            container.mux(stream.encode(frame))
    assert predict_imported_transcript(text_run, tmp_path / "call.webm").note == "several turns"


@pytest.mark.parametrize("name", ["call.wav", "missing.wav"])
def test_text_model_with_imported_transcript_needs_no_readable_audio(text_run, tmp_path, name):
    write_call(tmp_path / "call.wav", 8, 0)
    assert predict_imported_transcript(text_run, tmp_path / name, channel=1).label
