import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from emojax.encoders.checkpoints.hub import open_model
from emojax.encoders.whisper.embedding import WhisperEmbedder
from emojax.encoders.whisper.log_mel import HOP_SAMPLES, log_mel
from emojax.waveform import SAMPLE_RATE, split_at_pauses
from tests.encoders import seeded_whisper as seeded
from tests.encoders.seeded_whisper import CLIPS, make_modulated_tone


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A checkpoint without decoder weights."""
    directory = seeded.write_whisper(tmp_path_factory.mktemp("whisper") / "encoder")
    save_file(
        {name: tensor for name, tensor in seeded.make_tensors().items() if "encoder." in name},
        directory / "model.safetensors",
    )
    return open_model(str(directory))


@pytest.fixture(scope="module")
def embedder(files):
    return WhisperEmbedder(files, [1, 2], stride=4)


def test_embed_matches_transformers(files, monkeypatch):
    # The reference took its few frames from the spectrogram of a longer clip.
    monkeypatch.setattr(
        "emojax.encoders.whisper.log_mel.log_mel", lambda clip, bins, frames: log_mel(CLIPS[0], bins, 3000)[:frames]
    )
    _, states = WhisperEmbedder(files, [0, 1]).embed([CLIPS[1], CLIPS[0][: seeded.SHORT_FRAMES * HOP_SAMPLES]])
    np.testing.assert_allclose(
        states.swapaxes(0, 1), np.load(seeded.REFERENCE)["multilingual/short_layers"][:2], atol=2e-4
    )


@pytest.mark.parametrize("frames", [1, 7, 8, 9, 27])
def test_embed_averages_unpadded_states_in_each_stride(files, embedder, frames):
    clip = make_modulated_tone(frames * HOP_SAMPLES / SAMPLE_RATE)
    (states,), (means,) = WhisperEmbedder(files, [0, 1]).embed([clip]), embedder.embed([clip])
    assert len(states) == (frames + 1) // 2
    np.testing.assert_allclose(
        means[:, 0], [states[start : start + 4, 1].mean(0) for start in range(0, len(states), 4)], atol=1e-4
    )


@settings(max_examples=15)
@given(samples=st.lists(st.sampled_from([0, 159, 160, 1280, 1440]) | st.integers(0, 40_000), max_size=6))
def test_embed_is_independent_of_batch(embedder, samples):
    clips = [make_modulated_tone(count / SAMPLE_RATE, seed) for seed, count in enumerate(samples)]
    for clip, batched in zip(clips, embedder.embed(clips), strict=True):
        assert batched.shape == (-(-(len(clip) // HOP_SAMPLES) // 8), 2, seeded.WIDTH)
        np.testing.assert_allclose(batched, next(embedder.embed([clip])), atol=1e-4)


def test_embed_splits_long_clip_and_consumes_clips_lazily(embedder):
    long_clip, clips = make_modulated_tone(61), iter([CLIPS[1]] * 200)
    embedded = embedder.embed(clip for part in ([long_clip], clips) for clip in part)
    windows = list(embedder.embed(split_at_pauses(long_clip, 30 * SAMPLE_RATE)))
    np.testing.assert_allclose(next(embedded), np.concatenate(windows), atol=1e-4)
    assert len(windows) == 3
    assert len(list(clips)) > 150


@pytest.mark.slow
def test_published_weights_match_transformers():
    pytest.importorskip("transformers")
    from benchmarks.speech_embeddings import TorchSpeechEncoder

    files, layers = open_model("openai/whisper-tiny"), [1, 2, 3, 4]
    peer = TorchSpeechEncoder(files, layers, "float32", "cpu")
    for clip, actual in zip(CLIPS[:3], WhisperEmbedder(files, layers, stride=4).embed(CLIPS[:3]), strict=True):
        np.testing.assert_allclose(actual, peer.embed(peer.unpadded, 1, [clip])[0], atol=2e-3, rtol=1e-3)
