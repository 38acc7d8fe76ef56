"""Stores a request's uploads in a temporary directory, under generated names."""

import asyncio
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import HTTPException, UploadFile

from emojax.corpora.audio_files import AUDIO_SUFFIXES
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.features.audio import SAMPLE_RATE, stream_clip
from emojax.formatting import escape_name
from emojax.storage.cache import get_cache_path


class UploadStore:
    def __init__(self, directory: Path) -> None:
        self._directory, self._client_names = directory, dict[Path, str]()

    async def save(self, upload: UploadFile, suffixes: Collection[str] = AUDIO_SUFFIXES) -> Path:
        """Returns the copy's path. `upload.filename` only selects its suffix from `suffixes`."""
        name = upload.filename or "the upload"
        suffix = next(filter(name.lower().endswith, suffixes), ".upload")
        path = self._directory / f"upload-{len(self._client_names):06}{suffix}"
        self._client_names[path] = escape_name(name)
        if not upload.size:
            raise UserError(f"{path} is empty.")
        # Opened outside the thread, which after a cancellation could create it while the directory is being removed.
        with upload.file, path.open("wb") as file:
            await asyncio.to_thread(shutil.copyfileobj, upload.file, file)
        return path

    def restore_names(self, message: str) -> str:
        """Replaces the temporary paths in `message` with the client's file names, and hides the cache's path."""
        for path, name in self._client_names.items():
            message = message.replace(str(path), path.name).replace(path.name, name)
        return message.replace(str(get_cache_path()), "$EMOJAX_CACHE_DIR")


@contextmanager
def create_upload_store() -> Iterator[UploadStore]:
    """On exit, deletes the uploads and applies `restore_names` to an error's message."""
    with TemporaryDirectory(prefix="emojax-serve-") as directory:
        store = UploadStore(Path(directory))
        try:
            yield store
        except UserError as error:
            raise UserError(store.restore_names(str(error))) from None
        except HTTPException as error:
            raise HTTPException(error.status_code, store.restore_names(error.detail), error.headers) from None


def measure_duration(path: Path, max_seconds: float) -> float:
    """Returns seconds of decoded audio, because a header can be wrong. Decoding stops after `max_seconds`."""
    sample_count = 0
    for block in stream_clip(Utterance(audio=path)):
        if (sample_count := sample_count + len(block)) > max_seconds * SAMPLE_RATE:
            break
    return sample_count / SAMPLE_RATE
