"""Models saved by a release must give the same probabilities on the same sound. Never regenerate these directories."""

import json
from pathlib import Path

import numpy as np
import pytest

import emojax
from emojax.encoders.checkpoints.hub import open_model
from emojax.paths import get_bundled_path
from tests.tones import generate_tone, write_wav

STORED = Path(__file__).parents[1] / "reference"
TEXTS = ["We won!", "Oh no, I’m so sorry.", "Great."]
MODELS = {"format_1": ["cad", "higru", "speech_lstm"], "format_2": ["cad", "dialogue", "speech", "conversation"]}


def predict_probabilities(model_directory, all_sounds=False):
    for encoder in model_directory.parent.glob("tiny-*"):
        open_model(str(encoder))  # Registers its path in the cache.
    clips = sorted(get_bundled_path("data/speech_sample/clips").iterdir())
    turns = [emojax.Utterance(text, clip) for text, clip in zip(TEXTS, clips, strict=False)]
    return [
        list(prediction.probabilities.values())
        for prediction in emojax.load(model_directory, all_sounds=all_sounds).predict(turns)
    ]


@pytest.mark.parametrize(("version", "name"), [(version, name) for version, names in MODELS.items() for name in names])
def test_stored_model_reproduces_its_probabilities(version, name):
    expected = json.loads((STORED / version / "probabilities.json").read_text())[name]
    # Wide enough for another build of the Opus decoder.
    tolerance = 1e-5 if name in ("cad", "higru", "dialogue") else 1e-2
    np.testing.assert_allclose(
        predict_probabilities(STORED / version / name, all_sounds=True), expected, atol=tolerance
    )


@pytest.mark.parametrize("name", ["format_1/speech_lstm", "format_2/speech", "format_2/conversation"])
def test_stored_audio_model_gains_voice_detector(name, tmp_path):
    assert all(predict_probabilities(STORED / name))
    tone = write_wav(tmp_path / "tone.wav", generate_tone(440, 2, np.random.default_rng(0)))
    (prediction,) = emojax.load(STORED / name, transcripts="corpus").predict([tone])
    assert (prediction.label, prediction.probabilities, prediction.note) == ("", {}, "no speech")
