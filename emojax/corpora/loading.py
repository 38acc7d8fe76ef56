"""Entry points that select the reader for a corpus name, a file or a directory."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from emojax import paths
from emojax.corpora.audio_files import is_audio_file, is_bare_file, read_audio_file, scan_audio_directory
from emojax.corpora.files import check_row_count, decode_file, parse_json_file
from emojax.corpora.manifest.audio_metadata import apply_metadata, check_tables_agree, is_metadata_file
from emojax.corpora.manifest.chat import find_message_headers, parse_chat
from emojax.corpora.manifest.class_directories import label_by_path
from emojax.corpora.manifest.parser import ManifestParser
from emojax.corpora.manifest.path_patterns import PathPattern
from emojax.corpora.manifest.tables import HEADER_SEARCH_ROWS, has_uniform_columns
from emojax.corpora.manifest.workbooks import is_workbook
from emojax.corpora.names import merge_label_spellings
from emojax.corpora.readers import (
    CORPORA,
)
from emojax.corpora.readers.emotionlines import parse_emotionlines_file
from emojax.corpora.utterance import Corpus
from emojax.errors import UserError
from emojax.formatting import escape_name, format_list, quote_text

_CHAT_SUFFIXES = (".txt", ".text", ".log", ".md", "")
_SAMPLE_PATHS = {"": "data/sample/dialogues.csv", "speech_sample": "data/speech_sample/clips.csv"}


def read_corpus(name: str, path: str = "", *, columns: Mapping[str, str] | None = None) -> Corpus:
    """Read the published corpus `name` from `path`, `$EMOJAX_DATA_DIR` or a download, for training.

    The names `""` and `speech_sample` select the user data at `path` or, with no `path`, a bundled sample.
    See `read_turns` for `columns`. Raises `UserError` for an unknown name, or missing or invalid files.
    """
    if name in _SAMPLE_PATHS:
        if path and Path(path).expanduser().is_dir():
            return _read_directory(Path(path).expanduser(), columns or {}, is_for_training=True)
        if path:
            return read_turns(Path(path), columns=columns)
        return replace(read_turns(paths.get_bundled_path(_SAMPLE_PATHS[name])), name=name or "sample")
    if name not in CORPORA:
        raise UserError(f"There is no corpus named {quote_text(name)}. Choose from {format_list(CORPORA)}.")
    return CORPORA[name].load_corpus(path)


def _read_directory(
    directory: Path, columns: Mapping[str, str], extra_columns: Collection[str] = (), *, is_for_training: bool
) -> Corpus:
    """Labels come from a pattern's `{label}`, else from metadata tables, else for training from subdirectories."""
    columns = dict(columns)
    pattern = columns.pop("path", "")
    has_label_pattern = bool(pattern) and "label" in PathPattern(pattern).fields
    # Prediction needs no labels, so it skips a table that it cannot read.
    is_metadata = partial(is_metadata_file, needs_path_column=not is_for_training and "audio" not in columns)
    scan = scan_audio_directory(directory) if has_label_pattern else scan_audio_directory(directory, is_metadata)
    if scan.metadata_files:
        tables = {file: read_turns(file, columns=columns, extra_columns=extra_columns) for file in scan.metadata_files}
        corpus = apply_metadata(label_by_path(scan.clips, pattern, has_class_directories=False), directory, tables)
        return _select_listed_clips(corpus, directory) if is_for_training else corpus
    corpus = label_by_path(scan.clips, pattern) if pattern or is_for_training else scan.clips
    if not has_label_pattern and any(turn.label for turn in corpus.turns):
        check_tables_agree(corpus, directory, scan.other_files)
    return _select_labelled_clips(corpus, directory) if is_for_training else corpus


def _select_listed_clips(corpus: Corpus, directory: Path) -> Corpus:
    if not any(turn.label for turn in corpus.turns):
        raise UserError(
            f"The metadata table in {directory} has no labels. Name their column, as in "
            "--config.data.columns=label=emotion, or if the subdirectories are the classes, give "
            f"--config.data.columns='path={{label}}/**/*'. {' '.join(corpus.notes)}".strip()
        )
    return replace(corpus, turns=tuple(turn for turn in corpus.turns if not is_bare_file(turn)))


def _select_labelled_clips(corpus: Corpus, directory: Path) -> Corpus:
    turns = tuple(turn for turn in corpus.turns if turn.label)
    if len({turn.label for turn in turns}) < 2:
        raise UserError(
            f"{directory} needs a subdirectory of clips for each class, and has "
            f"{f'only {quote_text(str(turns[0].label))}' if turns else 'none'}. If a table lists the clips, name that "
            "file. If their names hold the class, give a pattern, as in --config.data.columns='path=*_{label}'."
        )
    return replace(corpus, turns=turns)


def read_turns(path: Path, *, columns: Mapping[str, str] | None = None, extra_columns: Collection[str] = ()) -> Corpus:
    """Read a manifest, chat, EmotionLines file, audio file or directory of clips. Labels and splits are optional.

    `columns` maps manifest column names to those in the file, as in `{"text": "Message"}`. For a directory it may
    hold a path pattern, as in `{"path": "{label}/{speaker}_*"}`. A table's `extra_columns` are kept as
    `Utterance.extra_cells`. Raises `UserError` that lists every invalid row.
    """
    path = path.expanduser()
    if path.is_dir():
        return _read_directory(path, columns or {}, extra_columns, is_for_training=False)
    columns = dict(columns or {})
    pattern = columns.pop("path", "")
    if is_audio_file(path):
        return read_audio_file(path)
    if pattern:
        raise UserError(
            f"path={escape_name(pattern)} is for a directory of clips. For a column of paths in {path}, use audio=."
        )
    parser = ManifestParser(path, columns, extra_columns)
    if is_workbook(path):
        return merge_label_spellings(parser.parse_rows(parser.table.read_workbook(path)))
    text, encoding = decode_file(path)
    corpus = merge_label_spellings(_parse_text(text, path, parser))
    if encoding.lower().startswith("utf") or text.isascii():
        return corpus
    note = f"Read {path.name} as {encoding}. If its accents are wrong, save it as UTF-8."
    return replace(corpus, notes=(*corpus.notes, note))


def _parse_text(text: str, path: Path, parser: ManifestParser) -> Corpus:
    """Select the format by content, then by suffix. A CSV title may start with a bracket and still not be JSON."""
    if text.startswith("```"):  # A Markdown code fence. An empty first line preserves the row numbers.
        text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
    suffix = path.suffix.lower()
    is_array = re.match(r"\s*\[\s*[\[\]{]", text)
    if not is_array and (re.match(r'\s*\{\s*["}]', text) or suffix in (".jsonl", ".ndjson")):
        return parser.parse_rows(parser.table.read_json_lines(text))
    if not is_array and suffix in _CHAT_SUFFIXES and _is_chat(text, parser):
        return _read_chat(text, path)
    if not is_array and suffix != ".json":
        return parser.parse_rows(parser.table.read_delimited(text))
    records = parse_json_file(text, path)
    if isinstance(records, list) and not any(isinstance(record, list) for record in records):
        return parser.parse_rows(parser.table.read_json_array(records))
    return parse_emotionlines_file(records, path)


def _is_chat(text: str, parser: ManifestParser) -> bool:
    """Distinguish a chat from a table saved as `.txt`. A chat message may also contain a column name."""
    if parser.has_column_mapping:
        return False
    lines = text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]
    header_index = parser.table.find_header_line(lines)
    if header_index is None:
        return bool(find_message_headers("\n".join(lines))) or not has_uniform_columns(lines)
    if not find_message_headers("\n".join(lines[: header_index + 1])) or has_uniform_columns(lines[header_index:]):
        return False
    # A title such as "Exported: 3 May" may precede a table's header, but is shorter than the table.
    row_count = sum(bool(line.strip()) for line in lines[header_index + 1 :])
    return row_count <= header_index or max(find_message_headers("\n".join(lines)), default=0) > header_index


def _read_chat(text: str, path: Path) -> Corpus:
    check_row_count(path, text.count("\n"))
    if re.search(r"^[\d:.,]+ --> [\d:.,]+", text[:10_000], re.MULTILINE):
        raise UserError(f"{path} holds subtitles, not a chat. Name it .srt or .vtt, and give it to predict --turns.")
    chat = parse_chat(text, path.name)
    if not chat.turns:
        raise UserError(f"{path} has no messages. {' '.join(chat.notes)}".strip())
    notes = chat.notes
    if not any(turn.speaker for turn in chat.turns):
        notes += (f"Read {path.name} as one dialogue with no speakers. For independent lines, add the header `text`.",)
    return replace(chat, name=path.stem, notes=notes)
