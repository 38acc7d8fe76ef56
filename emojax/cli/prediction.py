"""The `predict` command. It checks its arguments before loading the model, and writes every row before failing."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from emojax.artifacts.rows import check_suffix, save_rows
from emojax.cli.inference import (
    InputTurns,
    apply_class_map,
    list_input_files,
    load_predictor,
    log_notes,
    read_input_files,
    report_diagnostics,
)
from emojax.corpora.audio_files import is_bare_file, read_audio_directory
from emojax.corpora.duplicates import get_file_sizes
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.features.audio import AudioError, probe_duration
from emojax.features.diagnostics import LONG_CLIP_SECONDS, TurnDiagnostics
from emojax.formatting import escape_name, format_count
from emojax.inference.earlier_outputs import check_prediction_output
from emojax.inference.results import build_prediction_rows
from emojax.inference.timeline.builder import build_timeline
from emojax.inference.timeline.detection import check_speaker_options, create_diariser
from emojax.inference.timeline.recording_names import create_recording_ids
from emojax.inference.timeline.result import (
    MULTI_RECORDING_SUFFIXES,
    TIMELINE_SUFFIXES,
    TimedTurn,
    Timeline,
    format_turn_id,
    save_timelines,
)
from emojax.inference.timeline.turn_files import read_turn_file

log = logging.getLogger("emojax")

_NON_RECORDING_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".rttm", ".srt", ".vtt")


def predict_rows(flags: argparse.Namespace) -> None:
    """Writes one row for each turn of `flags.inputs` or `flags.text`."""
    check_suffix(flags.output)
    typed_turns = [Utterance(text, id=str(index + 1), dialogue="typed") for index, text in enumerate(flags.text)]
    inputs = InputTurns(typed_turns, []) if typed_turns else read_input_files(flags.inputs, flags.column)
    _check_output(flags, inputs.turns)
    _suggest_timeline(inputs.turns)
    model = load_predictor(flags)
    turns = apply_class_map(model, inputs.turns)
    result = model.compute_probabilities(turns, flags.prior)
    rows = build_prediction_rows(turns, model.build_predictions(result, flags.min_confidence), model.classes)
    if inputs.files:
        rows = (row | {"file": file} for row, file in zip(rows, inputs.files, strict=True))
    if flags.output:  # Again, because the file may have been created or edited during inference.
        check_prediction_output(flags.output, overwrite=flags.overwrite)
    save_rows(rows, flags.output)
    report_diagnostics(turns, result.diagnostics)


def predict_timelines(flags: argparse.Namespace) -> None:
    """Writes the timeline of each recording in `flags.inputs`. Among several, an unreadable one gets an error row."""
    output, speaker_options = flags.output, (flags.speakers, flags.channels, bool(flags.turns))
    check_speaker_options(*speaker_options)
    _check_output(flags)
    check_suffix(output, TIMELINE_SUFFIXES)
    recordings = [recording for path in flags.inputs for recording in _list_recordings(path)]
    if len(recordings) > 1 and output and output.suffix.lower() not in MULTI_RECORDING_SUFFIXES:
        raise UserError(
            f"A {output.suffix} file shows one recording, but there are {len(recordings):,}. "
            "Write .csv, .jsonl or .rttm."
        )
    if output and output.suffix.lower() == ".rttm":
        create_recording_ids(recordings)  # Rejects equal names before the slow work.
    spans_by_recording = read_turn_file(flags.turns, recordings) if flags.turns else [None] * len(recordings)
    model, timelines = load_predictor(flags), list[Timeline]()
    diariser = create_diariser(model, *speaker_options)
    for recording, spans in zip(recordings, spans_by_recording, strict=True):
        try:
            timelines.append(
                build_timeline(model, recording, flags.channels, spans, diariser, flags.prior, flags.min_confidence)
            )
        except AudioError as error:
            if len(recordings) == 1:
                raise
            abstained = None if flags.min_confidence is None else True
            failed_turn = TimedTurn(0, 0, "", "", "", {}, error=str(error), abstained=abstained)
            timelines.append(Timeline(recording, 0, model.classes, (failed_turn,)))
        else:
            progress = f" ({len(timelines):,} of {len(recordings):,})" if len(recordings) > 1 else ""
            log.info("%s%s: %s.", recording, progress, format_count(len(timelines[-1].turns), "turn"))
    if output and len(timelines) == 1:
        timelines[0].save(output, flags.overwrite)
    else:
        if output:
            check_prediction_output(output, recordings, flags.overwrite)
        save_timelines(timelines, output)
    _report_timeline_diagnostics(timelines)


def _check_output(flags: argparse.Namespace, turns: Sequence[Utterance] = ()) -> None:
    if flags.output:
        paths = [*flags.inputs, *filter(None, [flags.turns])]
        check_prediction_output(flags.output, list_input_files(flags, paths, turns), flags.overwrite)


def _suggest_timeline(turns: Sequence[Utterance]) -> None:
    """Warns of a long file that gets one row. Only the largest file of each format is probed."""
    sizes = get_file_sizes(turn.audio for turn in turns if turn.audio and is_bare_file(turn))
    for path in {path.suffix.lower(): path for path in sorted(sizes, key=sizes.__getitem__)}.values():
        with suppress(AudioError):  # Its row reports the error.
            if probe_duration(path, LONG_CLIP_SECONDS) > LONG_CLIP_SECONDS:
                name = escape_name(path.name)
                log.warning("%s lasts over a minute and gets one row. --timeline splits it into turns.", name)
                return


def _list_recordings(path: Path) -> list[Path]:
    if path.is_dir():
        corpus = read_audio_directory(path)
        log_notes(corpus)
        return [Path(turn.origin) for turn in corpus.turns]
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.suffix.lower() in _NON_RECORDING_SUFFIXES:
        raise UserError(
            f"{path} is not a recording. A manifest needs no --timeline, and RTTM or subtitles go in --turns=FILE."
        )
    return [path]


def _report_timeline_diagnostics(timelines: Sequence[Timeline]) -> None:
    ids = [format_turn_id(timeline.recording, index) for timeline in timelines for index in range(len(timeline.turns))]
    turns = [turn for timeline in timelines for turn in timeline.turns]
    diagnostics = TurnDiagnostics(
        errors={index: turn.error for index, turn in enumerate(turns) if turn.error},
        notes={index: turn.note for index, turn in enumerate(turns) if turn.note},
    )
    report_diagnostics([Utterance(id=turn_id) for turn_id in ids], diagnostics)
