"""Feature extraction: into cached shards for training, or into memory for prediction."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any, Protocol, cast

import numpy as np
from jaxtyping import Int

from emojax.corpora.utterance import Utterance
from emojax.features.stream import Stream, StreamExample
from emojax.hashing import compute_json_digest
from emojax.models.inputs import TURNS
from emojax.progress import progress_bar
from emojax.runtime.cancellation import raise_if_cancelled
from emojax.runtime.per_device import run_on_local_devices
from emojax.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from emojax.storage.shards import Field, Record, Shards, cached_shards, run_sequentially
from emojax.storage.shards.spool import Spool

log = logging.getLogger("emojax")


class RecordSequence(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Record: ...


@dataclass(frozen=True)
class FeatureDataset:
    """The values of every stream for `turns`. Indices from `len(turns)` up refer to `extra_windows`."""

    streams: Sequence[Stream]
    turns: Sequence[Utterance]
    records: Mapping[str, RecordSequence]
    """One record per turn, by stream name."""
    lengths: Mapping[str, Int[np.ndarray, " examples"]]
    """For each level below the turn, the row count at each index, limited to `Stream.max_rows`."""
    extra_windows: Int[np.ndarray, "windows 2"]
    """The turn index and the start row of each window of a long turn, except its first."""
    copy_count: int = 1
    """With augmentation, `turns` is this many repetitions of the same turns."""
    truncated: Collection[int] = ()
    """The indices of truncated turns. Only `extract_to_memory` sets it."""

    def iter_examples(self, stream: Stream, indices: Iterable[int]) -> Iterator[StreamExample]:
        turn_count = len(self.turns)
        for index in indices:
            turn_index, start = (index, 0) if index < turn_count else self.extra_windows[index - turn_count]
            start *= stream.windowed
            rows = slice(None) if stream.level == TURNS else slice(start, start + stream.max_rows)
            yield StreamExample(self.turns[turn_index], self._value_readers[stream.name](turn_index)[rows])

    def count_rows(self, stream: Stream) -> Int[np.ndarray, " turns"]:
        """Each turn's row count before truncation or windowing. Only for the result of an extraction."""
        return cast(_RecordStore, self.records[stream.name]).lengths

    @cached_property
    def _value_readers(self) -> dict[str, Callable[[int], Any]]:
        """Each reader caches its last record, because the windows of a long turn are read consecutively."""
        return {
            name: lru_cache(maxsize=1)(lambda index, records=records: records[index]["values"])
            for name, records in self.records.items()
        }


def extract_to_memory(streams: Sequence[Stream], turns: Sequence[Utterance]) -> FeatureDataset:
    """Extract without caching. Large results spill to a temporary file."""
    dataset = _extract(streams, turns, _write_spool)
    return replace(dataset, truncated=find_truncated_turns(dataset, range(len(turns))))


def extract_to_shards(
    streams: Sequence[Stream],
    turns: Sequence[Utterance],
    process_group: ProcessGroup = SINGLE_PROCESS,
    parts: Sequence[slice] = (slice(None),),
) -> FeatureDataset:
    """Extract what the shard cache lacks. Every process of `process_group` must pass the same arguments.

    `parts` are consecutive slices that cover `turns`. Each has its own shards, so that a corpus is extracted once,
    whichever corpora it is combined with.
    """

    def write_records(stream: Stream, turns: Sequence[Utterance]) -> Shards | _ConcatenatedShards:
        shard_sets = [_write_shards(stream, turns[part], process_group) for part in parts]
        return shard_sets[0] if len(shard_sets) == 1 else _ConcatenatedShards(shard_sets)

    return _extract(streams, turns, write_records)


def list_shard_sets(records: RecordSequence) -> Sequence[Shards]:
    """The shards of each part of a value of `FeatureDataset.records` that `extract_to_shards` returned."""
    return records.parts if isinstance(records, _ConcatenatedShards) else [cast(Shards, records)]


def find_truncated_turns(dataset: FeatureDataset, indices: Sequence[int]) -> set[int]:
    """The positions in `indices` of the turns that at least one stream truncates."""
    turns, truncated = [dataset.turns[index] for index in indices], set[int]()
    for stream in dataset.streams:
        row_counts = np.ones(len(turns), int) if stream.level == TURNS else dataset.count_rows(stream)[list(indices)]
        truncated.update(np.flatnonzero(stream.get_truncation_mask(turns, row_counts)).tolist())
    return truncated


def concatenate_datasets(datasets: Sequence[FeatureDataset]) -> FeatureDataset:
    """Join extractions of the same turns for training. The result has the first one's streams and no extra windows."""
    first, turn_count = datasets[0], len(datasets[0].turns)
    records = {name: _ConcatenatedRecords([dataset.records[name] for dataset in datasets]) for name in first.records}
    lengths = {
        level: np.concatenate([dataset.lengths[level][:turn_count] for dataset in datasets]) for level in first.lengths
    }
    turns = [*first.turns] * len(datasets)
    return FeatureDataset(first.streams, turns, records, lengths, first.extra_windows[:0], len(datasets))


def append_turns(history: FeatureDataset, indices: range, new: FeatureDataset) -> FeatureDataset:
    """The turns of `history` at `indices`, without their extra windows, followed by all of `new`."""
    records = {
        name: [*(history.records[name][index] for index in indices), *(added[index] for index in range(len(added)))]
        for name, added in new.records.items()
    }
    lengths = {level: np.concatenate([history.lengths[level][indices], added]) for level, added in new.lengths.items()}
    turns = [*(history.turns[index] for index in indices), *new.turns]
    return FeatureDataset(new.streams, turns, records, lengths, new.extra_windows + np.array([len(indices), 0]))


def write_label_shards(turns: Sequence[Utterance]) -> Shards:
    """Write ids, labels and splits in the record order of the streams, for other programs that read the shards."""
    names = ("id", "dialogue", "label", "split")
    records = [{name: getattr(turn, name) or "" for name in names} for turn in turns]
    fields, key = dict.fromkeys(names, Field("str", ())), compute_json_digest(records)
    return cached_shards(TURNS, key, fields, len(turns), lambda indices: records[indices.start : indices.stop])


@dataclass(frozen=True)
class _ConcatenatedRecords:
    parts: Sequence[RecordSequence]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self.parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Record:
        part_index = bisect_right(self._starts, index) - 1
        return self.parts[part_index][index - self._starts[part_index]]


@dataclass(frozen=True)
class _ConcatenatedShards(_ConcatenatedRecords):
    parts: Sequence[Shards]

    @property
    def lengths(self) -> Int[np.ndarray, " records"]:
        return np.concatenate([shards.lengths for shards in self.parts])


_RecordStore = Shards | _ConcatenatedShards | Spool


def _get_storage_name(stream: Stream) -> str:
    return stream.storage_name or stream.name


def _extract(
    streams: Sequence[Stream],
    turns: Sequence[Utterance],
    write_records: Callable[[Stream, Sequence[Utterance]], _RecordStore],
) -> FeatureDataset:
    distinct_streams = {_get_storage_name(stream): stream for stream in streams}
    stores = {name: write_records(stream, turns) for name, stream in distinct_streams.items()}
    records = {stream.name: stores[_get_storage_name(stream)] for stream in streams}
    lengths, windows = {}, list[tuple[int, int]]()
    for stream in streams:
        if stream.level != TURNS and stream.level not in lengths:  # The first stream of a level sets its lengths.
            lengths[stream.level] = np.minimum(records[stream.name].lengths, stream.max_rows)
            windows += _split_long_turns(stream, records[stream.name])
    extra_windows = np.array(windows, int).reshape(-1, 2)
    lengths = {level: np.concatenate([counts, counts[extra_windows[:, 0]]]) for level, counts in lengths.items()}
    return FeatureDataset(streams, turns, records, lengths, extra_windows)


def _split_long_turns(stream: Stream, records: _RecordStore) -> list[tuple[int, int]]:
    """The rows of `FeatureDataset.extra_windows` for `stream`. Logs how many turns exceed `stream.max_rows`."""
    lengths, limit = records.lengths, stream.max_rows
    if not (indices := np.flatnonzero(lengths > limit).tolist()):
        return []
    summary = f"{len(indices):,} of {len(lengths):,} turns have over {limit} {stream.level} (at most {lengths.max():,})"
    if not stream.windowed:
        log.warning("%s, and were truncated to that length.", summary)
        return []
    if not isinstance(records, Spool):
        log.info("%s. Training truncates them; scoring and prediction split them into windows.", summary)
    # The windows are full and evenly spaced, so they overlap slightly.
    return [
        (index, start)
        for index in indices
        for start in np.linspace(0, lengths[index] - limit, -(-lengths[index] // limit), dtype=int)[1:]
    ]


def _write_spool(stream: Stream, turns: Sequence[Utterance]) -> Spool:
    def generate_records() -> Iterator[Record]:
        with progress_bar(f"Extracting {_get_storage_name(stream)}", len(turns)) as advance:
            for values in stream.extract(turns):
                yield {"values": values}
                advance(1)

    return Spool({"values": stream.field}, generate_records(), length_field="values")


def _write_shards(stream: Stream, turns: Sequence[Utterance], process_group: ProcessGroup) -> Shards:
    def generate_records(indices: range) -> Iterator[Record]:
        for values in stream.extract(turns[indices.start : indices.stop]):
            yield {"values": values}
            raise_if_cancelled()

    def build_shards(shard_indices: Sequence[int]) -> None:
        if shard_indices:
            with progress_bar(f"Extracting {name}", len(turns)) as advance:
                for_each = run_on_local_devices if stream.runs_on_device else run_sequentially
                shards.build(shard_indices, advance, for_each)

    name, key = _get_storage_name(stream), compute_json_digest([stream.cache_key, *map(stream.get_input_key, turns)])
    process_group.check_equal(f"inputs for {name}", key)
    fields, length_field = {"values": stream.field}, "values" if None in stream.field.shape else None
    shards = Shards(
        name, key, fields, len(turns), generate_records, per_shard=stream.per_shard, length_field=length_field
    )
    _build_distributed(shards, build_shards, process_group)
    return shards


def _build_distributed(shards: Shards, build_shards: Callable[[Sequence[int]], None], group: ProcessGroup) -> None:
    """File locks may not work across hosts, so the missing shards are assigned to processes in advance."""
    missing_everywhere = sorted(set.intersection(*map(set, group.run_on_all(shards.find_missing))))
    group.run_on_all(lambda: build_shards(group.get_local_shard(missing_everywhere)))
    missing_by_process = group.run_on_all(shards.find_missing)
    if any(missing_by_process) and group.is_primary:
        _suggest_shared_cache()
    group.run_on_all(lambda: build_shards(missing_by_process[group.index]))
    group.run_on_primary(shards.finalise)  # With a shared cache, the other processes then find the metadata written.
    group.run_on_all(lambda: None if group.is_primary else shards.finalise())


@cache
def _suggest_shared_cache() -> None:
    log.warning(
        "The hosts have separate shard caches, so each builds every shard that it lacks. "
        "A shared cache would split the work: set EMOJAX_CACHE_DIR to a shared directory or a bucket."
    )
