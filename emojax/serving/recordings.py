"""Builds timelines. Decoding and the detection of turns run in a thread pool, so they do not block the model."""

import asyncio
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from fastapi import HTTPException

from emojax.corpora.utterance import Utterance
from emojax.inference.results import InferenceResult
from emojax.inference.timeline import RecordingTooLongError
from emojax.inference.timeline.builder import build_timeline
from emojax.inference.timeline.detection import create_diariser
from emojax.inference.timeline.result import TurnSpan
from emojax.inference.timeline.turn_files import read_turn_file
from emojax.runtime.cancellation import cancel_when
from emojax.scoring.priors import Prior
from emojax.serving.errors import check_turn_count
from emojax.serving.limits import MEGABYTE, Limits
from emojax.serving.schemas import TimelineForm, TimelineResponse
from emojax.serving.uploads import create_upload_store
from emojax.serving.worker import BatchWorker

_TURN_FILE_SUFFIXES = (".rttm", ".srt", ".vtt")
_thread_state = threading.local()


class RecordingProcessor:
    def __init__(self, worker: BatchWorker, limits: Limits) -> None:
        self._worker, self._limits = worker, limits
        self._executor = ThreadPoolExecutor(limits.recordings, "emojax-recording")
        logging.getLogger("emojax").addFilter(_filter_log_record)

    async def predict_timeline(
        self, form: TimelineForm, prior: Prior, min_confidence: float | None
    ) -> TimelineResponse:
        """Cancelling this coroutine also stops the decoding thread and the pending inference."""
        if form.turns and (form.turns.size or 0) > self._limits.text_mb * MEGABYTE:
            raise HTTPException(413, f"The file of turns is over this server's limit of {self._limits.text_mb:g} MB.")
        name, max_minutes, request_ended = form.audio.filename or "", self._limits.recording_minutes, Future[None]()

        def run_model(turns: Sequence[Utterance], prior: Prior | None) -> InferenceResult:
            future = self._worker.submit_turns(turns, prior)
            request_ended.add_done_callback(lambda _: future.cancel())
            return future.result()

        with create_upload_store() as store:
            audio_path = await store.save(form.audio)
            turns_path = form.turns and await store.save(form.turns, _TURN_FILE_SUFFIXES)

            def build_response() -> TimelineResponse:
                with _capture_warnings() as warnings, cancel_when(request_ended.done):
                    diariser = create_diariser(self._worker.model, form.speakers, form.channels, bool(turns_path))
                    spans = self._read_spans(turns_path, name) if turns_path else None
                    options = form.channels, spans, diariser, prior, min_confidence, 60 * max_minutes
                    timeline = build_timeline(self._worker.model, audio_path, *options, run_model).as_json()
                for turn in timeline["turns"]:
                    turn["error"] = store.restore_names(turn["error"])
                timeline.update(recording=name, warnings=[*map(store.restore_names, warnings)])
                return TimelineResponse(**timeline)

            try:
                return await asyncio.wrap_future(self._executor.submit(build_response))
            except RecordingTooLongError:
                message = f"The recording is over this server's limit of {max_minutes:g} minutes."
                raise HTTPException(413, message) from None
            finally:
                request_ended.set_result(None)

    def close(self) -> None:
        """Waits for the threads, so that each deletes its decoded audio."""
        self._executor.shutdown(cancel_futures=True)

    def _read_spans(self, turns_path: Path, recording_name: str) -> Sequence[TurnSpan]:
        (spans,) = read_turn_file(turns_path, [Path(recording_name)])  # The name selects RTTM rows, and is not opened.
        check_turn_count(len(spans), self._limits)
        max_minutes = 2 * self._limits.recording_minutes  # Turns may overlap, so their total needs its own limit.
        if sum(max(span.end - span.start, 0) for span in spans) > 60 * max_minutes:
            raise HTTPException(
                413, f"The listed turns total more than this server's limit of {max_minutes:g} minutes."
            )
        return spans


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Collects this thread's warnings for the response, and suppresses its logging, which may quote the request."""
    _thread_state.warnings = list[str]()
    try:
        yield _thread_state.warnings
    finally:
        del _thread_state.warnings


def _filter_log_record(record: logging.LogRecord) -> bool:
    if hasattr(_thread_state, "warnings") and record.levelno >= logging.WARNING:
        _thread_state.warnings.append(record.getMessage())
    return not hasattr(_thread_state, "warnings")
