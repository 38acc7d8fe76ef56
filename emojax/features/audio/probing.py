"""Durations and checksums of clips, found without decoding them."""

import hashlib
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import av
import numpy as np

from emojax.corpora.duplicates import compute_content_digest, get_file_sizes
from emojax.corpora.utterance import Utterance
from emojax.features.audio.container import (
    UNINDEXED_FORMATS,
    AudioError,
    decode_frames,
    get_track_delay,
    open_container,
)
from emojax.features.audio.decoding import MAX_CLIP_SECONDS

_MAX_HEADER_READS = 100
_MAX_SAMPLED_FILES = 10_000


def probe_duration(path: Path, max_seconds: float) -> float:
    """The approximate duration in seconds. Without a reliable header, packets are scanned up to `max_seconds`."""
    with open_container(path) as container:
        if container.duration and container.format.name not in UNINDEXED_FORMATS:
            return container.duration / av.time_base
        stream, seconds = container.streams.audio[0], 0.0
        for packet in container.demux(stream):
            if packet.pts is not None and stream.time_base:
                seconds = max(seconds, float((packet.pts - (stream.start_time or 0)) * stream.time_base))
            if seconds > max_seconds:
                break
        return seconds


def compute_clip_checksum(turn: Utterance) -> str:
    """A digest of the file's content, the span and the channel. All unreadable files count as the same content."""
    span = float(turn.start or 0), None if turn.end is None else float(turn.end)
    digest = turn.audio and compute_content_digest(turn.audio)
    delay = _probe_track_delay(turn.audio, digest) if turn.audio and digest else 0
    # The delay is included only if nonzero, so caches and run fingerprints of all other files stay valid.
    key = (digest, span, turn.channel, delay) if delay else (digest, span, turn.channel)
    return hashlib.sha256(repr(key).encode()).hexdigest()


def estimate_total_seconds(turns: Sequence[Utterance]) -> float:
    """The turns' total duration: from their spans, and for those without `end` from a sample of their files."""
    seconds = sum((turn.end or 0) - (turn.start or 0) for turn in turns if turn.audio)
    if paths := [turn.audio for turn in turns if turn.audio and turn.end is None]:
        sample = random.Random(0).sample(paths, min(len(paths), _MAX_SAMPLED_FILES))
        seconds += _estimate_file_seconds(sample) * len(paths) / len(sample)
    return max(seconds, 0)


@cache
def _probe_track_delay(path: Path, digest: str) -> float:
    """`digest` only keys the memoisation."""
    try:
        with open_container(path) as container:
            first_frame = next(decode_frames(container, path), None) if container.streams.video else None
            return round(get_track_delay(container, first_frame), 6) if first_frame else 0
    except AudioError:
        return 0


def _estimate_file_seconds(paths: Sequence[Path]) -> float:
    """For a format with many files, the total size times the seconds per byte of a size-weighted sample."""
    sizes, seconds = get_file_sizes(paths), 0.0
    paths_by_suffix: dict[str, list[Path]] = {}
    for path in filter(sizes.__contains__, paths):
        paths_by_suffix.setdefault(path.suffix.lower(), []).append(path)
    for group in paths_by_suffix.values():
        if len(group) <= _MAX_HEADER_READS:
            seconds += sum(map(_read_header_seconds, group))
            continue
        group.sort(key=sizes.__getitem__)
        cumulative_sizes = np.cumsum([sizes[path] for path in group])
        byte_offsets = (np.arange(_MAX_HEADER_READS) + 0.5) * cumulative_sizes[-1] / _MAX_HEADER_READS
        sample = [group[index] for index in np.searchsorted(cumulative_sizes, byte_offsets)]
        seconds += float(cumulative_sizes[-1] * np.mean([_read_header_seconds(path) / sizes[path] for path in sample]))
    return seconds


def _read_header_seconds(path: Path) -> float:
    """Scans the packets if the header has no duration, as in a browser's recording."""
    try:
        with open_container(path) as container:
            return (container.duration or 0) / av.time_base or probe_duration(path, MAX_CLIP_SECONDS)
    except AudioError:
        return 0
