"""Errors and notes for turns whose input is missing or unreadable."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from emojax.corpora.row_errors import MAX_RANGES_SHOWN
from emojax.corpora.utterance import Utterance
from emojax.features.audio import AudioError, estimate_total_seconds, is_silent, read_clip
from emojax.features.extraction import FeatureDataset
from emojax.formatting import format_list, format_ranges
from emojax.models.inputs import FRAMES

MAX_ERRORS_SHOWN = 100
LONG_CLIP_SECONDS = 60
"""A longer clip holds more than one turn, so its single prediction gets a note."""

NO_SPEECH = "no speech"
NON_SPEECH_HINT = "To train on other sounds, such as laughs or cries: --config.features.detect_speech=False"

_BLANK = re.compile(r"[\s\u200b-\u200f\u2060\ufeff]*")


class TurnDiagnostics(NamedTuple):
    """Messages by turn index."""

    errors: dict[int, str]
    """For turns that cannot be classified."""
    notes: dict[int, str]
    """For turns with partial or no input, and for long clips."""


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def has_model_input(dataset: FeatureDataset) -> Bool[np.ndarray, " turns"]:
    """Whether each turn has speech or text, counting only the modalities that the streams read."""
    has_input = np.zeros(len(dataset.turns), bool)
    if FRAMES in dataset.lengths:
        has_input |= dataset.lengths[FRAMES][: len(has_input)] > 0
    if _has_text_stream(dataset):
        has_input |= [not is_blank(turn.text) for turn in dataset.turns]
    return has_input


def collect_diagnostics(dataset: FeatureDataset, failed_transcriptions: Collection[int]) -> TurnDiagnostics:
    """Extraction and transcription skip unusable clips. This decodes those clips again to find the cause."""
    errors, notes = {}, {}
    frame_counts, reads_text = dataset.lengths.get(FRAMES), _has_text_stream(dataset)
    for index, turn in enumerate(dataset.turns):
        lacks_frames = frame_counts is not None and not frame_counts[index]
        if turn.audio is None:
            if lacks_frames and not reads_text:
                errors[index] = "There is no audio, which is all that this model reads."
            elif is_blank(turn.text):
                notes[index] = "no text or audio" if lacks_frames else "no text"
            elif lacks_frames:
                notes[index] = "no audio"
        elif lacks_frames or (reads_text and is_blank(turn.text)):
            try:
                silent = is_silent(read_clip(turn))
            except AudioError as error:
                errors[index] = str(error)
            else:
                cause = "recognition failed" if index in failed_transcriptions else "no transcript"
                notes[index] = NO_SPEECH if silent or lacks_frames else cause
    for index in np.unique(dataset.extra_windows[:, 0]).tolist():
        if estimate_total_seconds([dataset.turns[index]]) > LONG_CLIP_SECONDS:
            notes.setdefault(index, "long clip")
    return TurnDiagnostics(errors, notes)


def find_unreadable_clips(turns: Sequence[Utterance]) -> dict[int, str]:
    """Decoding errors by turn index. This is much faster than extraction with an encoder."""
    errors = {}
    for index, turn in enumerate(turns):
        try:
            if turn.audio:
                read_clip(turn)
        except AudioError as error:
            errors[index] = str(error)
    return errors


def format_turn_errors(turns: Sequence[Utterance], errors: dict[int, str]) -> str:
    """The first `MAX_ERRORS_SHOWN` errors, then only the locations of the rest: one wrong path can fail every row."""
    locations = [turns[index].origin or turns[index].id or f"turn {index + 1}" for index in errors]
    lines = [f"{where}: {error}" for where, error in zip(locations[:MAX_ERRORS_SHOWN], errors.values(), strict=False)]
    rows_by_file: dict[str, list[int]] = {}
    other_locations = []
    for location in locations[MAX_ERRORS_SHOWN:]:
        if match := re.fullmatch(r"(.+) row (\d+)", location):
            rows_by_file.setdefault(match[1], []).append(int(match[2]))
        else:
            other_locations.append(location)
    for file, rows in rows_by_file.items():
        lines.append(f"and {file} rows {format_list(format_ranges(rows), MAX_RANGES_SHOWN)}")
    if other_locations:
        lines.append(f"and {', '.join(other_locations)}")
    return "\n".join(f"  {line}" for line in lines)


def _has_text_stream(dataset: FeatureDataset) -> bool:
    return any(stream.level != FRAMES for stream in dataset.streams)
