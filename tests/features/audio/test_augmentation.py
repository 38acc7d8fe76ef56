"""Augmentations, the conditions that they simulate, and the sources of noise."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emojax.config.schema import AugmentationKind, FeatureSettings
from emojax.errors import UserError
from emojax.features.audio.augmentation import Augmentation, create_augmentations
from emojax.features.audio.degradations import add_reverberation, apply_mu_law_codec, apply_telephone_codec
from emojax.features.audio.noise import NoiseSource
from emojax.waveform import SAMPLE_RATE
from tests.tones import write_wav


def make_tone(hertz, seconds=1):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE)).astype(np.float32)


def find_peak_hertz(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * SAMPLE_RATE / len(samples)


def compute_snr(clip, degraded):
    return 20 * np.log10(clip.std() / (degraded - clip).std())


@given(length=st.integers(800, 9000), position=st.floats(0, 1), kind=st.sampled_from(get_args(AugmentationKind)))
def test_augmentation_of_single_impulse_is_finite_and_repeatable(length, position, kind):
    clip, augmentation = np.zeros(length, np.float32), Augmentation(kind)
    clip[round(position * (length - 1))] = 0.001
    first, second = (augmentation.apply_to_window(augmentation.apply_to_clip(clip)) for _ in range(2))
    assert first.dtype == np.float32
    assert np.isfinite(first).all()
    assert np.array_equal(first, second)


@pytest.mark.parametrize(("kind", "speed"), [("slower", 0.9), ("faster", 1.1)])
def test_speed_augmentation_scales_length_and_pitch(kind, speed):
    augmented = Augmentation(kind).apply_to_clip(make_tone(1000))
    assert len(augmented) == pytest.approx(SAMPLE_RATE / speed, abs=1)
    assert find_peak_hertz(augmented) == pytest.approx(1000 * speed, abs=2)


@pytest.mark.parametrize("degrade", [Augmentation("telephone").apply_to_clip, apply_telephone_codec])
def test_telephone_is_band_pass(degrade):
    gains = [degrade(make_tone(hertz))[SAMPLE_RATE // 2 :].std() * 8**0.5 for hertz in (100, 400, 3000, 5000)]
    np.testing.assert_allclose(gains, [0, 1, 1, 0], atol=0.06)


def test_mu_law_codec_has_the_snr_of_8_bits():
    clip = make_tone(437) * np.hanning(SAMPLE_RATE).astype(np.float32)
    assert 35 < compute_snr(clip, apply_mu_law_codec(clip)) < 42


@given(hertz=st.integers(100, 1000))
def test_noise_augmentation_snr_is_in_range(hertz):
    clip = make_tone(hertz, 0.2)
    assert 14.9 < compute_snr(clip, Augmentation("noise").apply_to_clip(clip)) < 35.1


def test_reverberation_decays_by_60_decibels_in_rt60():
    response = add_reverberation(np.eye(1, SAMPLE_RATE, dtype=np.float32)[0], 0.5, np.random.default_rng(0))
    early, late = response[1:801].std(), response[4001:4801].std()
    assert 20 * np.log10(early / late) == pytest.approx(30, abs=1.5)


def test_mixed_augmentation_crops_and_pads_some_windows():
    window = make_tone(300)
    lengths = [len(Augmentation("mixed", index).apply_to_window(window)) for index in range(30)]
    assert SAMPLE_RATE // 2 < min(lengths) < SAMPLE_RATE < max(lengths)
    assert SAMPLE_RATE in lengths


@pytest.mark.parametrize("sample_count", [800, 40_000, 100_000])
def test_noise_source_samples_audible_recordings(tmp_path, sample_count):
    write_wav(tmp_path / "hum.wav", make_tone(1000, 4))
    write_wav(tmp_path / "silent.wav", np.zeros(SAMPLE_RATE))
    (tmp_path / "LICENSE").write_text("Not audio.")
    for seed in range(4):
        noise = NoiseSource(tmp_path).sample(sample_count, np.random.default_rng(seed))
        assert (len(noise), round(find_peak_hertz(noise))) == (sample_count, 1000)


def test_cache_key_depends_on_noise_content_and_not_its_path(tmp_path):
    keys = []
    for name, hertz in (("first", 100), ("moved", 100), ("other", 200)):
        (tmp_path / name).mkdir()
        write_wav(tmp_path / name / "hum.wav", make_tone(hertz))
        settings = FeatureSettings(augment="mixed,slower", mixed_copies=3, noise=str(tmp_path / name))
        keys.append([augmentation.cache_key for augmentation in create_augmentations(settings)])
    assert len(set(keys[0])) == 4
    assert keys[0] == keys[1] != keys[2]


def test_unusable_noise_directory_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="not a directory"):
        NoiseSource(tmp_path / "missing")
    write_wav(tmp_path / "silent.wav", np.zeros(SAMPLE_RATE))
    with pytest.raises(UserError, match="are silent"):
        NoiseSource(tmp_path).sample(800, np.random.default_rng(0))
    (tmp_path / "broken.wav").write_text("Not audio.")
    with pytest.raises(UserError, match=r"broken\.wav"):
        NoiseSource(tmp_path)
    with pytest.raises(UserError, match="includes mixed or noise"):
        create_augmentations(FeatureSettings(augment="slower", noise=str(tmp_path)))
