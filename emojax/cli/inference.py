"""What `predict`, `evaluate` and `serve` share: loading the model, reading input files, and reporting bad rows."""

import argparse
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import emojax
from emojax.cli.flags import expand_home
from emojax.config.schema import parse_column_mapping
from emojax.corpora import Corpus, Utterance, read_turns
from emojax.errors import UserError
from emojax.evaluation.class_map import create_class_map
from emojax.features.diagnostics import TurnDiagnostics, format_turn_errors
from emojax.inference.inputs import fill_missing_splits
from emojax.inference.predictor import Predictor
from emojax.inference.whole_recordings import SEVERAL_TURNS

log = logging.getLogger("emojax")


class InputTurns(NamedTuple):
    turns: list[Utterance]
    files: list[str]
    """Each turn's input file. Empty unless there were several."""


def load_predictor(flags: argparse.Namespace) -> Predictor:
    """Loads the model as the flags of `add_inference_flags` specify."""
    model = emojax.load(
        flags.model,
        transcripts=flags.transcripts,
        whisper=flags.whisper,
        precision=flags.precision,
        all_sounds=flags.all_sounds,
    )
    return model.enrolled(read_input_files(flags.enrol, flags.column).turns) if flags.enrol else model


def read_input_files(
    paths: Sequence[Path], column_flags: Sequence[str] = (), extra_columns: Sequence[str] = ()
) -> InputTurns:
    """The turns of all `paths`, in order. Dialogues in different files are distinct even if their names are equal."""
    columns = parse_column_mapping([pair for flag in column_flags for pair in re.split(r",(?=\s*\w+=)", flag)])
    inputs, seen_dialogues = InputTurns([], []), set[str | None]()
    for file_number, path in enumerate(paths, start=1):
        corpus = read_turns(path, columns=columns, extra_columns=extra_columns)
        log_notes(corpus)
        turns = [
            replace(turn, dialogue=f"{turn.dialogue} (file {file_number})") if turn.dialogue in seen_dialogues else turn
            for turn in fill_missing_splits(corpus.turns)
        ]
        seen_dialogues.update(turn.dialogue for turn in turns if turn.dialogue is not None)
        inputs.turns.extend(turns)
        inputs.files.extend([str(path)] * len(turns) if len(paths) > 1 else [])
    return inputs


def list_input_files(
    flags: argparse.Namespace, paths: Iterable[Path], turns: Iterable[Utterance] = ()
) -> Iterator[Path]:
    """The files that an output must not replace: `paths` or their metadata tables, those in `flags`, and the clips."""
    for path in (*paths, *flags.enrol, expand_home(flags.transcripts)):
        yield from path.rglob("metadata.*") if path.is_dir() else [path]
    yield from {turn.audio for turn in turns if turn.audio}


def apply_class_map(model: Predictor, turns: Sequence[Utterance]) -> Sequence[Utterance]:
    """Renames the labels of `turns` by the `data.class_map` that `model` was trained with."""
    return create_class_map(model, turns, ()).relabel_turns(turns)


def log_notes(corpus: Corpus) -> None:
    for note in corpus.notes:
        log.warning("%s", note)


def report_diagnostics(turns: Sequence[Utterance], diagnostics: TurnDiagnostics) -> None:
    """Logs the number of rows with each note, then raises `UserError` if any row has an error."""
    for note, count in Counter(diagnostics.notes.values()).items():
        hint = " They have no single emotion: predict --timeline gives each turn's." * (note == SEVERAL_TURNS)
        log.warning("%s of %s rows are flagged: %s.%s", f"{count:,}", f"{len(turns):,}", note, hint)
    if errors := diagnostics.errors:
        raise UserError(
            f"{len(errors):,} of {len(turns):,} rows have an error and no prediction:\n"
            f"{format_turn_errors(turns, errors)}"
        )
