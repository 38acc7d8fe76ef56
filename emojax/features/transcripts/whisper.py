"""The local recogniser: Whisper behind a voice activity gate. A device loads it only for an uncached clip."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from emojax.features.audio.vad import contains_speech, load_detector
from emojax.features.transcripts.cache import read_cached_text, write_cached_text
from emojax.features.transcripts.recognition import Waveform
from emojax.runtime.per_device import PerDevice
from emojax.waveform import SAMPLE_RATE, split_at_pauses

_WINDOW_SAMPLES = 30 * SAMPLE_RATE
_GATE_VERSION = "vad-2"
"""Part of the cache key. Increment it when `contains_speech` changes."""


class LocalWhisper:
    title = "Whisper"
    batch_size = 64

    def __init__(self, name: str, revision: str, language: str) -> None:
        self._name, self._revision, self._language = name, revision, language
        self._model = PerDevice(self._load_model)
        self.settings: tuple[str, ...] = (language, _GATE_VERSION)
        # Resolving a name to a revision requires loading the model, so the result is cached.
        self.identity: dict[str, str] = json.loads(read_cached_text(_get_identity_key(name, revision)) or "{}")

    def start(self) -> None:
        self._model()

    def warm_up(self) -> None:
        self._model().warm_up()
        load_detector()

    def transcribe(self, clips: Sequence[Waveform]) -> list[str]:
        """Only windows with voice activity are decoded: some checkpoints' no-speech probability is 0 on any input."""
        windows = [
            (clip_index, window)
            for clip_index, clip in enumerate(clips)
            for window in split_at_pauses(clip, _WINDOW_SAMPLES)
            if contains_speech(window)
        ]
        clip_texts: list[list[str]] = [[] for _ in clips]
        window_texts = self._model().transcribe([window for _, window in windows], language=self._language)
        for (clip_index, _), text in zip(windows, window_texts, strict=True):
            clip_texts[clip_index].append(text)
        return [" ".join(texts) for texts in clip_texts]

    def _load_model(self) -> Any:
        from emojax.encoders.whisper import load_whisper

        model = load_whisper(self._name, revision=self._revision)
        self.identity = {"name": model.name, "revision": model.revision}
        for revision in {self._revision, model.revision}:
            write_cached_text(_get_identity_key(self._name, revision), json.dumps(self.identity))
        self._revision = model.revision  # The other devices get the same weights.
        return model


def _get_identity_key(name: str, revision: str) -> list[str]:
    """The cache key of the resolved identity. For a directory, it changes when any file does."""
    directory = Path(name).expanduser().absolute()
    files = {file: file.stat() for file in sorted(directory.glob("*")) if file.is_file()} if name else {}
    return ["whisper", name, revision, *(f"{file} {stat.st_size} {stat.st_ctime_ns}" for file, stat in files.items())]
