"""Builds a timeline: decodes a recording, finds its turns, and predicts them as one dialogue."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from emojax.batching.dialogues import MAX_TURNS
from emojax.corpora.utterance import Utterance
from emojax.features.speakers import Diariser
from emojax.inference.pipeline import InferencePipeline
from emojax.inference.results import InferenceResult
from emojax.inference.timeline.detection import create_diariser, detect_spans
from emojax.inference.timeline.recording import (
    MAX_RECORDING_SECONDS,
    DecodedRecording,
    decode_recording,
)
from emojax.inference.timeline.result import TimedTurn, Timeline, TurnSpan, format_turn_id
from emojax.inference.timeline.turn_files import read_turn_file
from emojax.scoring.priors import Prior

log = logging.getLogger("emojax")


def timeline_of(
    model: InferencePipeline,
    recording: str | Path,
    *,
    channels: bool = False,
    turns: str | Path | None = None,
    speakers: int | None = None,
    prior: Prior | None = None,
    min_confidence: float | None = None,
    longest_seconds: float = MAX_RECORDING_SECONDS,
) -> Timeline:
    """A prediction for each turn that is detected in `recording`, or listed in the RTTM, SRT or WebVTT file `turns`.

    With `channels`, each channel is a speaker. With neither, speakers are separated by voice, and `speakers` may give
    their count. A recording over `longest_seconds` raises `RecordingTooLongError`.
    """
    recording = Path(recording).expanduser()
    model.check_options(prior, min_confidence)
    diariser = create_diariser(model, speakers, channels, turns is not None)
    spans = None if turns is None else read_turn_file(Path(turns).expanduser(), [recording])[0]
    return build_timeline(model, recording, channels, spans, diariser, prior, min_confidence, longest_seconds)


def build_timeline(
    model: InferencePipeline,
    recording: Path,
    channels: bool,
    spans: Sequence[TurnSpan] | None,
    diariser: Diariser | None,
    prior: Prior | None,
    min_confidence: float | None,
    max_seconds: float = MAX_RECORDING_SECONDS,
    compute_probabilities: Callable[[Sequence[Utterance], Prior | None], InferenceResult] | None = None,
) -> Timeline:
    """As `timeline_of`, with `spans` already parsed, or None to detect them, and the result of `create_diariser`.

    `compute_probabilities` replaces the model's method, for a model that runs on another thread.
    """
    model.check_options(prior, min_confidence)
    empty_warning = "No speech was found in %s." if spans is None else "No turns are listed for %s."
    with decode_recording(recording, channels, max_seconds) as decoded:
        if spans is None:
            spans = detect_spans(decoded, recording, channels, diariser)
        spans = sorted(_clip_spans(spans, decoded.seconds), key=lambda span: span.start)
        utterances = [_build_utterance(span, index, decoded, recording) for index, span in enumerate(spans)]
        if diariser and model.features.needs_enrolment(model.network.settings):
            # A generated name identifies no enrolled speaker, so the enrolment of turns with no speaker applies.
            utterances = [replace(utterance, speaker=None) for utterance in utterances]
        result = (compute_probabilities or model.compute_probabilities)(utterances, prior)
    result.diagnostics.errors.update(_find_reversed_spans(spans))
    if not spans:
        log.warning(empty_warning, recording.name)
    predictions = (
        replace(prediction, error=prediction.error.replace(str(decoded.path), recording.name))
        for prediction in model.build_predictions(result, min_confidence)
    )
    turns = (
        TimedTurn(span.start, span.end, span.speaker, text, **vars(prediction))
        for span, text, prediction in zip(spans, result.texts, predictions, strict=True)
    )
    return Timeline(recording, decoded.seconds, model.classes, tuple(turns))


def _clip_spans(spans: Sequence[TurnSpan], recording_seconds: float) -> list[TurnSpan]:
    """Whisper's last cue often extends to the end of its 30 s window, and subtitles outlast their speech."""
    max_end = int(recording_seconds * 1000) / 1000
    return [span._replace(end=max_end) if span.start < max_end < span.end else span for span in spans]


def _find_reversed_spans(spans: Sequence[TurnSpan]) -> dict[int, str]:
    """Error messages by turn index. A text-only model would not check the times."""
    return {
        index: f"The turn ends at {span.end:g} s, before its start at {span.start:g} s. Correct the file of turns."
        for index, span in enumerate(spans)
        if span.end < span.start
    }


def _build_utterance(span: TurnSpan, index: int, decoded: DecodedRecording, recording: Path) -> Utterance:
    return Utterance(
        text=span.text,
        audio=decoded.path,
        id=format_turn_id(recording, index),
        dialogue=str(index // MAX_TURNS),
        speaker=span.speaker or None,
        start=span.start,
        end=span.end,
        channel=span.channel,
    )
