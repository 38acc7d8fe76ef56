"""`data.test_corpus` and `data.extra_corpus`, on synthetic copies of three published corpora."""

import shutil
from collections import Counter
from itertools import count, permutations, product

import numpy as np
import pytest

from emojax.config.loading import load_config
from emojax.errors import UserError
from emojax.features.speech.acoustics import Acoustics
from emojax.training.data import prepare_data
from emojax.training.fold_data import prepare_features, write_shards
from emojax.training.warm_start import init_streams
from tests.tones import generate_tone, write_wav

CLASSES = ("angry", "happy", "neutral", "sad")
FILE_NAMES = {
    "ravdess": [f"03-01-0{emotion}-01-01-01-0{actor}" for actor, emotion in product("12345", "12345")],
    "emodb": [f"0{actor}a01{emotion}a" for actor, emotion in product("123", "WFNT")],
    "nemo": [
        f"AB{actor}_{emotion}_1" for actor, emotion in product("1234", ["anger", "happiness", "neutral", "sadness"])
    ],
}


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    rng, clip_indices = np.random.default_rng(0), count()
    for corpus, stems in FILE_NAMES.items():
        (tmp_path / corpus).mkdir()
        for stem in stems:
            write_wav(tmp_path / corpus / f"{stem}.wav", generate_tone(300, 0.1 + next(clip_indices) / 200, rng))
    (tmp_path / "nemo/data.tsv").write_text("file_id\traw_text\nAB1_anger_1.wav\tTak.\n")
    monkeypatch.setenv("EMOJAX_DATA_DIR", str(tmp_path))
    return tmp_path


def load_speech_config(corpus, **settings):
    overrides = {f"data.{key}": value for key, value in settings.items()}
    return load_config(f"speech_lstm:{corpus}", overrides | {"data.classes": CLASSES})


@pytest.mark.parametrize(("source", "extra", "target"), list(permutations(FILE_NAMES)))
def test_test_split_equals_test_corpus(source, extra, target):
    for extra_names in ([], [extra]):
        data = prepare_data(load_speech_config(source, test_corpus=target, extra_corpus=extra_names))
        expected = {(source, "train"), (source, "validation"), (target, "test")}
        expected |= {(name, "train") for name in extra_names}
        assert {(turn.audio.parent.name, turn.split) for turn in data.corpus.turns} == expected
        assert data.classes == CLASSES
        assert len(data.get_turn_indices("test")) == len(FILE_NAMES[target])


@pytest.mark.parametrize("value", ["emodb,nemo", " emodb, nemo,", "[emodb,nemo]", ("emodb", "nemo", "emodb")])
def test_extra_corpus_names_several_corpora(value):
    config = load_speech_config("ravdess", protocol="speaker", extra_corpus=value)
    assert config.data.model_dump()["extra_corpus"] == "emodb,nemo"
    corpus = prepare_data(config).corpus
    sources = [
        Counter(turn.audio.parent.name for turn in corpus.turns[rows]) for rows in corpus.get_primary_and_extra_slices()
    ]
    assert sources == [{"ravdess": 25}, {"emodb": 12}, {"nemo": 16}]
    assert {turn.split for turn in corpus.turns[25:]} == {"train"}


def test_extra_corpus_that_is_tested_on_raises_user_error(data_directory):
    with pytest.raises(UserError, match=r"(?s)hold the same data.*without nemo: --config.data.extra_corpus=emodb$"):
        prepare_data(load_speech_config("ravdess", test_corpus="nemo", extra_corpus="emodb,nemo"))
    shutil.copy(data_directory / "nemo/AB1_neutral_1.wav", data_directory / "copy.wav")
    (data_directory / "test.csv").write_text("audio,label\nnemo/AB1_anger_1.wav,angry\ncopy.wav,neutral\n")
    with pytest.raises(UserError, match="nemo holds 2 validation or test clips"):
        prepare_data(load_speech_config("ravdess", test_path=str(data_directory / "test.csv"), extra_corpus="nemo"))


def test_combined_corpora_reuse_shards_of_each_corpus(monkeypatch):
    directories = {name: write_shards(load_speech_config(name, protocol="speaker"))[0] for name in FILE_NAMES}
    config = load_speech_config("emodb", test_corpus="nemo", extra_corpus="ravdess")
    data, streams = prepare_data(config), init_streams(config)
    expected = list(streams[0].extract(data.corpus.turns))
    monkeypatch.setattr(Acoustics, "extract", lambda *_: pytest.fail("extracted again"))
    assert write_shards(config)[::2] == [directories[name] for name in ("emodb", "nemo", "ravdess")]
    features = prepare_features(config, data, streams, None).features
    assert features.lengths["frames"].tolist() == list(map(len, expected))
    for example, values in zip(features.iter_examples(streams[0], range(len(expected))), expected, strict=True):
        np.testing.assert_array_equal(example.values, values)
