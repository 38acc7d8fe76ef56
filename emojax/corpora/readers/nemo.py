"""nEMO (Christop, 2024): nine actors say 90 Polish sentences in six ways. The label is the portrayed emotion."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from emojax.corpora.audio_files import AUDIO_SUFFIXES
from emojax.corpora.manifest.tables import read_csv
from emojax.corpora.readers.published import PublishedCorpus, require_files
from emojax.corpora.readers.published_clips import read_named_clips
from emojax.corpora.utterance import Corpus, Utterance

_EMOTIONS = {"anger": "angry", "fear": "fearful", "happiness": "happy", "sadness": "sad"} | {
    name: name for name in ("neutral", "surprised")
}
_FILE_NAME_PATTERN = rf"(?P<speaker>[A-Z]{{2}}\d)_(?P<emotion>{'|'.join(_EMOTIONS)})_(?P<sentence>\d+)"
_TABLE_NAME = "data.tsv"


def _parse_file_name(match: re.Match[str]) -> Utterance:
    return Utterance(label=_EMOTIONS[match["emotion"]], speaker=match["speaker"], script=match["sentence"])


def _read_corpus(roots: Sequence[Path]) -> Corpus:
    corpus = read_named_clips("nemo", roots, _FILE_NAME_PATTERN, _parse_file_name, "EB0_anger_1.wav", AUDIO_SUFFIXES)
    rows = read_csv(require_files(roots, [_TABLE_NAME])[_TABLE_NAME], ("file_id", "raw_text"))
    sentences = {Path(row["file_id"]).stem: row["raw_text"] for row in rows}  # It names WAV files in every copy.
    return replace(corpus, turns=tuple(replace(turn, text=sentences.get(turn.id, "")) for turn in corpus.turns))


NEMO = PublishedCorpus(
    "nemo",
    directory_name="nemo",
    reader=_read_corpus,
    source="https://github.com/amu-cai/nEMO",
    turn_counts={None: 4_481},
    protocol="speaker",
)
