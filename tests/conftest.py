import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants as hub_constants
from hypothesis import settings

import emojax
from emojax.__main__ import main
from tests.encoders.seeded_bert import write_bert
from tests.encoders.seeded_resemblyzer import pin_checkpoint, write_checkpoint
from tests.runs import TINY_SPEECH, TINY_TEXT
from tests.tones import write_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.skip_policy"]

_DATA_DIRECTORY = os.environ.get("EMOJAX_DATA_DIR")


def pytest_configure(config):
    """The quick tests spend most of their time compiling tiny models. The slow ones use XLA's default optimisations."""
    if config.option.markexpr == "not slow":
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def _set_cache_directory(patch, directory):
    patch.setenv("EMOJAX_CACHE_DIR", str(directory))
    patch.setenv("HF_HUB_CACHE", str(directory / "hub"))
    patch.setattr(hub_constants, "HF_HUB_CACHE", str(directory / "hub"))  # The variable is read only at import.


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """No test touches the user's cache, or finds a real corpus without asking for it."""
    with pytest.MonkeyPatch.context() as patch:
        _set_cache_directory(patch, tmp_path_factory.mktemp("cache"))
        patch.setenv("PIP_NO_INDEX", "1")  # Or the speaker encoder would be downloaded.
        patch.delenv("EMOJAX_DATA_DIR", raising=False)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    _set_cache_directory(monkeypatch, tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    if not _DATA_DIRECTORY:
        pytest.skip("needs the real corpora: set EMOJAX_DATA_DIR")
    return Path(_DATA_DIRECTORY)


@pytest.fixture(scope="session")
def text_run(tmp_path_factory):
    """A small CAD, trained on the bundled sample. Tests copy it before they change it."""
    return emojax.train_model("cad", tmp_path_factory.mktemp("text_run"), TINY_TEXT)


@pytest.fixture(scope="session")
def tiny_roberta(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("encoders") / "tiny-roberta")


@pytest.fixture(scope="session")
def speaker_checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("speaker_encoder"))


@pytest.fixture
def seeded_speaker_encoder(speaker_checkpoint, monkeypatch):
    """Puts seeded weights in the cache, and returns their path. By default no speaker encoder is available."""
    path = pin_checkpoint(monkeypatch, speaker_checkpoint)
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(speaker_checkpoint, path)


@pytest.fixture
def published_speaker_encoder(empty_cache, monkeypatch):
    """Allows the download, for slow tests."""
    monkeypatch.delenv("PIP_NO_INDEX")


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("tones"))


@pytest.fixture(scope="session")
def fusion_run(tmp_path_factory, tones):
    return emojax.train_model("speech_lstm", tmp_path_factory.mktemp("fusion_run"), TINY_SPEECH | {"data.path": tones})


@pytest.fixture
def run_failing_command(capsys):
    """Runs an emojax command that must exit with a non-zero status, and returns its standard error."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        assert exit_info.value.code
        return capsys.readouterr().err

    return run_command
