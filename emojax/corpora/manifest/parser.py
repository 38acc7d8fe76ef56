"""Conversion of a manifest's rows to turns."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from emojax.corpora.audio_files import METADATA_NAMES, METADATA_PATH_COLUMNS, resolve_path
from emojax.corpora.manifest.data_frames import DataFrame
from emojax.corpora.manifest.tables import ColumnSpec, TableReader, TableRow
from emojax.corpora.manifest.times import get_last_separator, has_ambiguous_separator, parse_seconds
from emojax.corpora.names import (
    casefold_name,
    describe_similar_speakers,
    has_private_speakers,
    merge_label_spellings,
    normalise_name,
)
from emojax.corpora.utterance import Corpus, Split, Utterance
from emojax.errors import UserError
from emojax.formatting import format_count, format_list, format_ranges, quote_text

COLUMNS = (
    *("text", "audio", "label", "id", "dialogue", "speaker", "session", "script", "split"),
    *("start", "end", "channel", "valence", "arousal"),
)
SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "development"), "validation"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}

_FILE_HEADER_HINT = (
    "Add a header row, rename a column, or name yours: --config.data.columns=text=Message,label=Mood to train, "
    "--column=text=Message to predict or evaluate."
)
_DATA_FRAME_HEADER_HINT = 'Rename yours, as in frame.rename(columns={"Message": "text"}).'
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")
_CHANNEL = re.compile(r"(\d{1,3})(?:[.,]0+)?")
_RATING = re.compile(r"[-+]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?\d\d?)?")


def resolve_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """Map each `Utterance` field to its case-folded column name. A field that `columns` maps to "" is omitted."""
    if unknown := [name for name in columns if name not in COLUMNS]:
        raise UserError(f"A manifest has no column {format_list(unknown)}. Its columns are {format_list(COLUMNS)}.")
    mapped = {field: casefold_name(column_name) for field, column_name in columns.items() if column_name}
    return {name: name for name in COLUMNS if name not in columns and name not in mapped.values()} | mapped


class ManifestParser:
    """Parses the rows that `table` reads. `columns` maps `Utterance` fields to column names, as in `resolve_columns`.

    `path` is None for a data frame, whose audio paths are relative to the working directory. Those of
    `extra_columns` that do not name a field fill `Utterance.extra_cells`.
    """

    def __init__(self, path: Path | None, columns: Mapping[str, str], extra_columns: Collection[str] = ()) -> None:
        self._mapped_columns = {
            field: casefold_name(column_name) for field, column_name in columns.items() if column_name
        }
        self._column_pairs = list(resolve_columns(columns).items())
        if path and path.name.lower() in METADATA_NAMES and "audio" not in columns:
            self._column_pairs[:0] = [("audio", name) for name in METADATA_PATH_COLUMNS]
        self.has_column_mapping = bool(self._mapped_columns)
        self._path = path or Path("data frame")
        self._directory = self._path.absolute().parent
        required, time_columns = (
            [column_name for field, column_name in self._column_pairs if field in fields]
            for fields in (("text", "audio"), ("start", "end"))
        )
        if not required:
            raise UserError("A manifest needs a text or an audio column, and the column mapping drops both.")
        self._extra_columns = sorted(set(map(casefold_name, extra_columns)) - dict(self._column_pairs).keys())
        names = {*(column_name for _, column_name in self._column_pairs), *self._extra_columns}
        self.table = TableReader(
            self._path,
            ColumnSpec(names, required, _FILE_HEADER_HINT if path else _DATA_FRAME_HEADER_HINT, time_columns),
        )
        self._errors = self.table.errors
        self._normalised_names: dict[str | None, str | None] = {}
        self._ambiguous_times: list[tuple[int, str]] = []
        self._decimal_separators: set[str] = set()
        self._resolved_paths: dict[str, Path | None] = {}
        self._missing_clips: dict[int, str] = {}

    def parse_rows(self, rows: Iterable[TableRow]) -> Corpus:
        """Return one turn for each row. Raises `UserError` that lists every invalid row."""
        turns: list[Utterance] = []
        first_rows: dict[tuple[str | None, str | None, str], int] = {}
        empty_rows: list[str] = []
        repeated_id_count = 0
        for row_number, cells in rows:
            row = {field: cell for field, column_name in self._column_pairs if (cell := cells.get(column_name))}
            turn = self._parse_row(row_number, row, default_id=f"row-{len(turns) + 1}")
            if self._extra_columns:
                turn = replace(turn, extra_cells=tuple((name, cells.get(name, "")) for name in self._extra_columns))
            turns.append(turn)
            if not turn.text and turn.audio is None:
                empty_rows.append(str(row_number))
            key = turn.split, turn.dialogue, turn.id
            if "id" in row and (first_row := first_rows.setdefault(key, row_number)) != row_number:
                if turn.dialogue is None:
                    repeated_id_count += 1
                else:
                    cause = "the id is already used in this dialogue. Give each turn a unique id"
                    self._errors.add_error(row_number, cause, f"{quote_text(turn.id)} (first in row {first_row})")
        self._check_ambiguous_times()
        if self._errors:  # Otherwise the audio loader reports or skips missing clips.
            for row_number, cell in self._missing_clips.items():
                self._errors.add_error(
                    row_number, "no such audio file. Paths start at the manifest's directory", quote_text(cell)
                )
        self._errors.raise_errors()
        if not turns:
            raise UserError(f"{self._path} has no rows of turns.")
        if missing_columns := [
            column_name for column_name in self._mapped_columns.values() if column_name not in self.table.header_names
        ]:
            raise UserError(
                f"{self._path} has no column {format_list(missing_columns)}. "
                f"It has {format_list(self.table.header_names.values())}."
            )
        notes = (
            *self.table.notes,
            *self._generate_notes(turns, empty_rows, repeated_id_count),
            *describe_similar_speakers(turns),
        )
        return Corpus(self._path.stem, tuple(turns), notes, private_speakers=has_private_speakers(turns))

    def _parse_row(self, row_number: int, row: dict[str, str], default_id: str) -> Utterance:
        start, end = self._parse_time(row_number, row, "start"), self._parse_time(row_number, row, "end")
        if start is not None and end is not None and end < start:
            self._errors.add_error(row_number, "the turn ends before it starts", f"{start:g} to {end:g}")
        return Utterance(
            text=row.get("text", ""),
            audio=self._resolve_audio_path(row_number, row["audio"]) if "audio" in row else None,
            label=self._normalise_name(row.get("label")),
            id=row.get("id", default_id),
            dialogue=self._normalise_name(row.get("dialogue")),
            speaker=self._normalise_name(row.get("speaker")),
            session=self._normalise_name(row.get("session")),
            split=self._parse_split(row_number, row.get("split")),
            start=start,
            end=end,
            channel=self._parse_channel(row_number, row.get("channel", "")),
            valence=self._parse_rating(row_number, row, "valence"),
            arousal=self._parse_rating(row_number, row, "arousal"),
            script=self._normalise_name(row.get("script")),
            origin=f"{self._path.name} row {row_number}",
        )

    def _resolve_audio_path(self, row_number: int, cell: str) -> Path:
        relative_path = cell.replace("\\", "/")
        if relative_path not in self._resolved_paths:
            self._resolved_paths[relative_path] = resolve_path(self._directory, relative_path)
        if path := self._resolved_paths[relative_path]:
            return path
        self._missing_clips[row_number] = cell
        return self._directory / relative_path

    def _normalise_name(self, cell: str | None) -> str | None:
        if cell is not None and cell not in self._normalised_names:
            self._normalised_names[cell] = normalise_name(cell) or None
        return self._normalised_names.get(cell)

    def _parse_split(self, row_number: int, cell: str | None) -> Split | None:
        if cell is None:
            return None
        split = SPLIT_NAMES.get(cell) or SPLIT_NAMES.get(casefold_name(cell))
        if split is None:
            self._errors.add_error(row_number, "split must be train, validation or test", quote_text(cell))
        return split

    def _parse_time(self, row_number: int, row: dict[str, str], column: str) -> float | None:
        cell = row.get(column, "")
        if cell.lower() in _MISSING_VALUES:
            return None
        seconds = parse_seconds(cell)
        if seconds is None:
            self._errors.add_error(
                row_number, f"{column} must be a time from zero, such as 62.5 or 1:02.5", quote_text(cell)
            )
        elif has_ambiguous_separator(cell):
            self._ambiguous_times.append((row_number, cell))
        elif separator := get_last_separator(cell):
            self._decimal_separators.add(separator)
        return seconds

    def _check_ambiguous_times(self) -> None:
        """Infer the decimal separator from the file's unambiguous times. The default is a point."""
        for row_number, cell in self._ambiguous_times:
            if (separator := get_last_separator(cell)) not in (self._decimal_separators or {"."}):
                name, example = ("comma", "1.234") if separator == "," else ("point", "1,234")
                cause = f"the {name} may mark decimals or thousands. Write {example} or 1234"
                self._errors.add_error(row_number, cause, quote_text(cell))

    def _parse_channel(self, row_number: int, cell: str) -> int | None:
        if cell.lower() in _MISSING_VALUES:
            return None
        match = _CHANNEL.fullmatch(cell)
        if match is None:
            self._errors.add_error(row_number, "channel must be a non-negative integer", quote_text(cell))
        return int(match[1]) if match else None

    def _parse_rating(self, row_number: int, row: dict[str, str], column: str) -> float | None:
        cell = row.get(column, "").replace("\N{MINUS SIGN}", "-")
        if cell.lower() in _MISSING_VALUES:
            return None
        if _RATING.fullmatch(cell):
            return float(cell.replace(",", "."))
        self._errors.add_error(
            row_number, f"{column} must be a number. If it holds words, rename the column", quote_text(cell)
        )
        return None

    def _generate_notes(self, turns: list[Utterance], empty_rows: list[str], repeated_id_count: int) -> Iterable[str]:
        if unused := [
            spelling for name, spelling in self.table.header_names.items() if name not in self.table.columns.names
        ]:
            yield f"Columns not used: {format_list(unused)}."
        if 0 < (standalone_count := sum(turn.dialogue is None for turn in turns)) < len(turns):
            yield (
                f"Rows with no dialogue stand alone: {standalone_count:,}. To give a turn context, "
                "name its dialogue on its row."
            )
        if repeated_id_count:
            yield f"Ids repeat in {format_count(repeated_id_count, 'row')}. Is a dialogue column missing?"
        if self._missing_clips:
            yield (
                f"Found no audio file for {format_count(len(self._missing_clips), 'row')}: "
                f"{format_list(format_ranges(self._missing_clips))}. Paths start at the manifest's directory."
            )
        if empty_rows:
            yield f"Rows with no text or audio are kept as empty turns: {format_list(empty_rows, 10)}."


def read_data_frame(frame: DataFrame, columns: Mapping[str, str] | None = None) -> Corpus:
    """Read `frame` as a manifest. See `resolve_columns` for `columns`."""
    parser = ManifestParser(None, columns or {})
    return merge_label_spellings(parser.parse_rows(parser.table.read_data_frame(frame)))
