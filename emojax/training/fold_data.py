"""One fold's features, which all its seeds share: transcripts, shards, fitted streams, and batches on the devices."""

import logging
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool

from emojax.artifacts.json_files import read_json, save_json
from emojax.batching.dialogues import DialogueDataset
from emojax.batching.shapes import ShapeBuckets
from emojax.config.schema import Config, ModelSettings
from emojax.corpora import SPLITS, Split, Utterance, casefold_name
from emojax.corpora.utterance import select_active_turns
from emojax.errors import UserError
from emojax.features.audio import compute_clip_checksum
from emojax.features.audio.augmentation import create_augmentations
from emojax.features.diagnostics import (
    NO_SPEECH,
    NON_SPEECH_HINT,
    TurnDiagnostics,
    collect_diagnostics,
    find_unreadable_clips,
    format_turn_errors,
    has_model_input,
)
from emojax.features.extraction import (
    FeatureDataset,
    concatenate_datasets,
    extract_to_shards,
    list_shard_sets,
    write_label_shards,
)
from emojax.features.speech.acoustics import check_speakers_enrolled, enrol_speakers
from emojax.features.stream import Stream
from emojax.features.transcripts import TranscriptionResult
from emojax.hashing import compute_file_sha256, compute_json_digest
from emojax.inference.forward import InferenceBatches
from emojax.runtime.compilation import enable_compilation_cache
from emojax.runtime.devices import get_device_memory_bytes
from emojax.runtime.process_group import SINGLE_PROCESS, ProcessGroup, get_process_group
from emojax.storage.shards import Shards
from emojax.storage.workdir import Workdir
from emojax.training.data import LabelledData, prepare_data
from emojax.training.device_dataset import DeviceDataset, create_device_dataset
from emojax.training.warm_start import init_streams, init_transcriber

log = logging.getLogger("emojax")

_MAX_CACHED_SPLIT_MEMORY_FRACTION = 1 / 16
_MAX_NON_SPEECH_FRACTION = 0.05
_INDEX_BYTES_PER_ROW = 12
"""An upper bound for the three int32 arrays of a `Packing`."""
_get_cache_key = attrgetter("data", "features", "model", "train.start_from")


@dataclass(frozen=True)
class PreparedFeatures:
    data: LabelledData
    """Excludes unusable turns. It has the corpus's text; `features.turns` have the text that the model reads."""
    features: FeatureDataset
    diagnostics: TurnDiagnostics
    recogniser: dict[str, str]
    augmented: Sequence[FeatureDataset]
    """The same turns, once for each augmentation in the setting `features.augment`."""

    def get_training_dialogues(self, model: ModelSettings) -> DialogueDataset:
        """The training dialogues that have a label: the originals, then a copy for each augmentation."""
        features = concatenate_datasets([self.features, *self.augmented])
        return DialogueDataset(features, self.data.get_dialogues("train", model), model.is_causal, self.data.has_label)


class FoldData:
    """The constructor reads the corpus. `prepare` extracts the features, which `dialogues` and the batches need."""

    def __init__(self, config: Config, mesh: Mesh, process_group: ProcessGroup) -> None:
        self.config, self.mesh, self.process_group = config, mesh, process_group
        self.data, self.streams = prepare_data(config), init_streams(config)
        self.prepared: PreparedFeatures

    def is_reusable_for(self, config: Config) -> bool:
        return _get_cache_key(config) == _get_cache_key(self.config)

    def prepare(self, workdir: Workdir | None) -> PreparedFeatures:
        """`prepare_features`, on the first call only."""
        if not hasattr(self, "prepared"):
            self.prepared = prepare_features(self.config, self.data, self.streams, workdir, self.process_group)
        return self.prepared

    @cached_property
    def leakage(self) -> list[str]:
        return self.data.describe_leakage()

    @cached_property
    def dialogues(self) -> DialogueDataset:
        return self.prepared.get_training_dialogues(self.config.model)

    @cached_property
    def device_dataset(self) -> DeviceDataset | None:
        return create_device_dataset(self.dialogues, self.mesh)

    @cached_property
    def evaluation_batches(self) -> dict[Split, InferenceBatches]:
        """Collated once and kept on an accelerator, if the training set is there too and they are small enough."""
        return {"validation": self._create_batches("validation"), "test": self._create_batches("test")}

    @cached_property
    def input_masks(self) -> dict[Split, Bool[np.ndarray, " turns"]]:
        """Whether each turn of each split has speech or text for the model."""
        has_input = has_model_input(self.prepared.features)
        return {split: has_input[self.prepared.data.get_turn_indices(split)] for split in SPLITS}

    def _create_batches(self, split: Split) -> InferenceBatches:
        features, model, cache = self.prepared.features, self.config.model, False
        dialogues = self.prepared.data.get_dialogues(split, model)
        max_bytes = _MAX_CACHED_SPLIT_MEMORY_FRACTION * get_device_memory_bytes(self.mesh)
        if max_bytes and (dataset := self.device_dataset):
            byte_count = _estimate_padded_bytes(DialogueDataset(features, dialogues, model.is_causal), dataset)
            if cache := byte_count <= max_bytes:
                dataset.byte_count += byte_count
        return InferenceBatches(features, dialogues, model.is_causal, self.mesh, cache)


def prepare_features(
    config: Config,
    data: LabelledData,
    streams: Sequence[Stream],
    workdir: Workdir | None,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> PreparedFeatures:
    """Transcribe, extract to shards, and fit `streams` on the training turns.

    `workdir`, a run's or a study's, stores the transcripts. Raises `UserError` for an unreadable clip, unless
    `data.skip_bad_clips` is set.
    """
    turns, modalities = data.corpus.turns, config.model.modalities
    clip_paths = {turn.audio for turn in select_active_turns(turns) if turn.audio}
    if "audio" in modalities and not config.data.skip_bad_clips and not all(map(os.path.isfile, clip_paths)):
        _check_bad_clips(config, data, find_unreadable_clips(turns))  # Fail now, not after extraction.
    transcripts = TranscriptionResult(turns, (), {})
    if "text" in modalities:
        transcripts = _get_transcripts(turns, config, workdir, process_group)
    if source := config.data.only_transcribed_by:
        settings = config.features.model_copy(update={"transcripts": source})
        required = _get_transcripts(turns, config.model_copy(update={"features": settings}), workdir, process_group)
        untranscribed = {index for index, turn in enumerate(required.turns) if not turn.text}
        data = data.exclude_turns(untranscribed, "that have no transcript")
    extract = partial(
        extract_to_shards, turns=transcripts.turns, process_group=process_group, parts=data.corpus.get_part_slices()
    )
    features = extract(streams)
    diagnostics = collect_diagnostics(features, set(transcripts.failed))
    data = data.exclude_turns(_check_bad_clips(config, data, diagnostics.errors), "whose audio cannot be read")
    _warn_of_non_speech(config, diagnostics, len(turns))
    for stream in streams:
        fit = stream.extend if config.train.start_from else stream.fit
        fit(features.iter_examples(stream, data.get_turn_indices("train")))
    if config.features.needs_enrolment(config.model):
        features = _enrol_by_split(features, data, config.features.neutral_label)
    augmentations = create_augmentations(config.features)
    variants = ([stream.with_augmentation(augmentation) for stream in streams] for augmentation in augmentations)
    augmented = [extract(variant) for variant in variants if variant != list(streams)]
    return PreparedFeatures(data, features, diagnostics, dict(transcripts.recogniser), augmented)


def write_shards(config: Config) -> list[Path]:
    """Write and verify the feature shards that training reads, and label shards.

    Returns their directories, corpus by corpus.
    """
    enable_compilation_cache()
    data, streams, process_group = prepare_data(config), init_streams(config), get_process_group()
    key = [[stream.cache_key for stream in streams], data.compute_checksum(include_votes=False)]
    process_group.check_equal("settings or data", compute_json_digest(key))
    prepared = prepare_features(config, data, streams, None, process_group)
    stores = (store for features in (prepared.features, *prepared.augmented) for store in features.records.values())
    corpus, shard_sets = prepared.data.corpus, list[Shards]()
    for part, *part_shards in zip(corpus.get_part_slices(), *map(list_shard_sets, stores), strict=True):
        shard_sets += {shards.directory: shards for shards in part_shards}.values()
        shard_sets.append(write_label_shards(corpus.turns[part]))
    for shards in shard_sets:
        for index in process_group.get_local_shard(range(len(shards))):
            shards[index]  # Reading a corrupt record rebuilds its shard.
    return [shards.directory for shards in shard_sets]


def hash_if_file(name: str) -> str:
    """The SHA-256 of the file `name` if there is one, else `name`, so that moving a file changes no fingerprint."""
    path = Path(name).expanduser()
    return compute_file_sha256(path) if path.is_file() else name


def _check_bad_clips(config: Config, data: LabelledData, errors: dict[int, str]) -> Collection[int]:
    """The indices of the active turns in `errors`. If there are any, raises unless `data.skip_bad_clips` is set."""
    errors = {index: error for index, error in errors.items() if data.corpus.turns[index].split}
    if errors and not config.data.skip_bad_clips:
        raise UserError(
            f"{len(errors):,} of {len(data.corpus.turns):,} rows have no usable audio:\n"
            f"{format_turn_errors(data.corpus.turns, errors)}\n"
            "Fix them, or train without them: --config.data.skip_bad_clips=True"
        )
    if errors:
        log.warning("Skipping these rows:\n%s", format_turn_errors(data.corpus.turns, errors))
    return errors


def _warn_of_non_speech(config: Config, diagnostics: TurnDiagnostics, turn_count: int) -> None:
    count = sum(note == NO_SPEECH for note in diagnostics.notes.values())
    if config.features.detect_speech and _MAX_NON_SPEECH_FRACTION * turn_count < count < turn_count:
        log.warning("%s of %s clips have no speech. %s", f"{count:,}", f"{turn_count:,}", NON_SPEECH_HINT)


def _enrol_by_split(features: FeatureDataset, data: LabelledData, neutral_label: str) -> FeatureDataset:
    """Enrol each speaker from the first split that has them, so that test clips never normalise training frames."""
    turns, enrolled_speakers = data.corpus.turns, set[str | None]()
    if any(turn.split and turn.audio and not turn.speaker for turn in turns):
        raise UserError("Normalising by neutral speech needs every clip's speaker. Fill in the `speaker` column.")
    for split in SPLITS:
        indices = [index for index in data.get_turn_indices(split) if turns[index].speaker not in enrolled_speakers]
        neutral = [
            index for index in indices if casefold_name(turns[index].label or "") == casefold_name(neutral_label)
        ]
        features = replace(features, streams=enrol_speakers(features, neutral))
        hint = f"Label some {neutral_label!r}, or set features.normalisation=training."
        check_speakers_enrolled(features, indices, hint)
        enrolled_speakers |= {turns[index].speaker for index in indices}
    return features


def _get_transcripts(
    turns: Sequence[Utterance], config: Config, workdir: Workdir | None, process_group: ProcessGroup
) -> TranscriptionResult:
    """Stored in `workdir`, because every fold, seed and resumption needs the same text, and a retry could change it."""
    settings, transcribe = config.features, init_transcriber(config)
    if workdir is None or not any(turn.audio for turn in turns):
        return transcribe(turns, process_group)
    clips = ((turn.id, turn.text, turn.audio and compute_clip_checksum(turn)) for turn in turns)
    key = compute_json_digest([hash_if_file(settings.transcripts), settings.whisper, settings.language, *clips])
    name = f"transcripts/{key[:16]}.json"
    if stored := process_group.run_on_primary(lambda: _read_transcripts(workdir, name, len(turns))):
        transcribed = tuple(replace(turn, text=text) for turn, text in zip(turns, stored["texts"], strict=True))
        return TranscriptionResult(transcribed, tuple(stored["failed"]), stored["recogniser"])
    result = transcribe(turns, process_group)

    def save_transcripts() -> None:
        texts = [turn.text for turn in result.turns]
        save_json({"texts": texts, "failed": result.failed, "recogniser": result.recogniser}, workdir.path / name)
        workdir.upload(name)

    if result.recogniser:
        process_group.run_on_primary(save_transcripts)
    return result


def _read_transcripts(workdir: Workdir, name: str, turn_count: int) -> dict[str, Any] | None:
    workdir.download(name)
    if not (workdir.path / name).exists():
        return None
    hint = "Delete it to transcribe again."
    stored = read_json(workdir.path / name, hint, ("texts", "failed", "recogniser"))
    if len(stored["texts"]) != turn_count:
        raise UserError(f"{workdir / name} is damaged. {hint}")
    if stored["failed"]:
        log.warning("Keeping the transcripts in %s. To retry those that failed, name a new --workdir.", workdir / name)
    return stored


def _estimate_padded_bytes(dialogues: DialogueDataset, dataset: DeviceDataset) -> int:
    """The size of `dialogues` in full batches. Any one level can fill a batch, and the others are then padded."""
    shape = ShapeBuckets(dialogues.features.streams).full_shape
    row_capacities = [shape[level].rows for level in dialogues.levels]
    batch_count = math.ceil((dialogues.row_counts.sum(0) / row_capacities).sum())
    return batch_count * (dataset.get_batch_bytes(shape) + _INDEX_BYTES_PER_ROW * sum(row_capacities))
