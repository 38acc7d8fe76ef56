import wave
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from emojax.config.schema import AugmentationKind, FeatureSettings
from emojax.corpora import Utterance
from emojax.encoders.checkpoints.hub import open_model
from emojax.encoders.whisper.embedding import WhisperEmbedder
from emojax.errors import UserError
from emojax.features.audio.augmentation import Augmentation
from emojax.features.extraction import extract_to_memory, extract_to_shards
from emojax.features.speech.speech_states import STRIDE, SpeechStates, select_middle_layers
from tests.encoders.seeded_whisper import WIDTH, make_modulated_tone, write_whisper
from tests.inference.timeline.synthetic_calls import load_phrase

RATE = 16_000
SPEECH = make_modulated_tone(1)
AUGMENTATIONS = [*map(Augmentation, get_args(AugmentationKind)), Augmentation("mixed", 1)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return open_model(str(write_whisper(tmp_path_factory.mktemp("whisper") / "seeded")))


@pytest.fixture(scope="module")
def stream(files):
    return SpeechStates(FeatureSettings(max_seconds=2, detect_speech=False), files, 0)


def write_turn(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 4, RATE, 0, "NONE", ""))
        file.writeframes((samples * 2**31).astype("<i4").tobytes())
    return Utterance(audio=path)


def test_extract_yields_no_rows_without_audible_audio(stream, tmp_path):
    (tmp_path / "broken.wav").write_text("not audio")
    inaudible = [
        Utterance(),
        Utterance(audio=tmp_path / "broken.wav"),
        write_turn(tmp_path / "silent.wav", np.zeros(RATE)),
    ]
    rows = list(stream.extract([*inaudible, write_turn(tmp_path / "speech.wav", SPEECH), Utterance()]))
    assert [values.shape for values in rows] == [(count, 2 * WIDTH) for count in (0, 0, 0, 13, 0)]
    with pytest.raises(UserError, match="No training turn has audible speech"):
        stream.fit(extract_to_memory([stream], inaudible).iter_examples(stream, range(3)))


def test_extract_is_invariant_to_gain_and_outer_silence(stream, tmp_path):
    clips = [np.pad(SPEECH, RATE // 5), np.pad(SPEECH / 20, (RATE, 3 * RATE))]
    first_rows, second_rows = stream.extract(
        [write_turn(tmp_path / f"{index}.wav", clip) for index, clip in enumerate(clips)]
    )
    np.testing.assert_allclose(first_rows, second_rows, atol=0.01)


def test_extract_encodes_each_window_from_position_zero(files, tmp_path):
    clip, stream = np.pad(load_phrase(0), RATE), SpeechStates(FeatureSettings(), files, 0)
    samples = [clip, np.zeros(RATE), np.tile(clip, 4), np.sin(np.arange(RATE) / 5) / 4, clip]
    turns = [write_turn(tmp_path / f"{index}.wav", clip) for index, clip in enumerate(samples)]
    first, silence, joined, tone, last = stream.extract(turns)
    assert len(silence) == len(tone) == 0
    np.testing.assert_allclose(last, first, atol=0.01)
    windows = list(WhisperEmbedder(files, stream.layers, STRIDE).embed(stream.read_windows(turns[2])))
    assert len(windows) == 4
    np.testing.assert_allclose(joined, np.concatenate(windows).reshape(len(joined), -1), atol=0.01)


def test_augmented_copy_keeps_speech_that_noise_hides(files, tmp_path, monkeypatch):
    monkeypatch.setattr(Augmentation, "apply_to_clip", lambda self, clip: np.sin(np.arange(len(clip), dtype="f")))
    stream = SpeechStates(FeatureSettings(), files, 0).with_augmentation(Augmentation("noise"))
    assert stream.read_windows(write_turn(tmp_path / "a.wav", load_phrase(0)))


def test_windowed_rows_are_standardised_equally_after_load(stream, files, tmp_path):
    turns = [
        write_turn(tmp_path / "short.wav", SPEECH),
        write_turn(tmp_path / "long.wav", make_modulated_tone(3, 1)),
        Utterance(),
    ]
    extracted = extract_to_shards([stream], turns)
    assert extracted.lengths["frames"].tolist() == [13, 25, 0, 25]
    examples = list(extracted.iter_examples(stream, range(3)))
    stream.fit(examples)
    standardised = stream.encode(examples)
    assert standardised.dtype == np.float32
    np.testing.assert_allclose([standardised.mean(0), standardised.std(0) - 1], 0, atol=1e-4)
    stream.save(tmp_path)
    loaded = SpeechStates(FeatureSettings(), files, 0)
    loaded.load(tmp_path)
    assert np.array_equal(loaded.encode(examples), standardised)


def test_weights_are_loaded_only_to_extract_audio(files, tmp_path):
    directory = write_whisper(tmp_path / "bare")
    (directory / "model.safetensors").unlink()
    stream = SpeechStates(FeatureSettings(), replace(files, directory=directory), 0)
    assert stream.get_input_spec().width == 2 * WIDTH
    assert stream.load_pretrained() is None
    assert [len(rows) for rows in stream.extract([Utterance("No audio")])] == [0]
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        list(stream.extract([Utterance(audio=tmp_path / "clip.wav")]))


def test_cache_key_depends_on_every_extraction_setting(stream, files):
    others = [
        SpeechStates(FeatureSettings(), files, 0),
        SpeechStates(FeatureSettings(speech_layers="2"), files, 0),
        SpeechStates(FeatureSettings(), replace(files, revision="other"), 0),
        SpeechStates(FeatureSettings(precision="bfloat16"), files, 0),
        *(SpeechStates(FeatureSettings(), files, tuned) for tuned in (1, 2)),
        *map(stream.with_augmentation, AUGMENTATIONS),
    ]
    assert len({variant.cache_key for variant in (stream, *others)}) == 1 + len(others)


def test_select_middle_layers_covers_middle_third():
    assert [select_middle_layers(depth) for depth in (1, 4, 12, 32)] == [
        [1],
        [1, 2, 3],
        [4, 5, 6, 7, 8],
        [10, 13, 16, 19, 22],
    ]


def test_speech_layer_beyond_depth_raises_user_error(files):
    with pytest.raises(UserError, match="has layers 1 to 2"):
        SpeechStates(FeatureSettings(speech_layers="1,3"), files, 0)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_augmentation_changes_rows_independently_of_batch(stream, tmp_path, augmentation):
    turn, other = write_turn(tmp_path / "a.wav", SPEECH), write_turn(tmp_path / "b.wav", make_modulated_tone(1, 1))
    (unbatched,), (_, second_rows) = (
        stream.with_augmentation(augmentation).extract([turn]),
        stream.with_augmentation(augmentation).extract([other, turn]),
    )
    np.testing.assert_allclose(unbatched, second_rows, atol=0.01)
    assert np.abs(unbatched[:10] - next(stream.extract([turn]))[:10]).max() > 0.1
