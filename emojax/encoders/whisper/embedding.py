"""Hidden states from Whisper's frozen encoder, for any number of clips, in packed batches with no 30 s padding."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from emojax.encoders.checkpoints.hub import CONFIG_FILE, ModelFiles
from emojax.encoders.checkpoints.readers import CheckpointReader
from emojax.encoders.frozen import compile_encoder, prefetch_next
from emojax.encoders.layers import cast_kernels
from emojax.encoders.whisper.log_mel import HOP_SAMPLES, MAX_CLIP_SAMPLES, write_log_mels
from emojax.encoders.whisper.model import PackedStates, WhisperConfig, WhisperEncoder
from emojax.nn.buckets import get_length_buckets, get_row_buckets, select_bucket
from emojax.nn.packing import PADDING, get_segment_spans
from emojax.waveform import SAMPLE_RATE, split_at_pauses

STATES_PER_SECOND = SAMPLE_RATE // HOP_SAMPLES // 2
_MIN_STATES, _CPU_BATCH_STATES = 64, 2048

_Embedding = Float32[np.ndarray, "rows layers width"]


class _Window(NamedTuple):
    clip_index: int
    samples: Float32[np.ndarray, " samples"]

    @property
    def frame_count(self) -> int:
        return len(self.samples) // HOP_SAMPLES

    @property
    def state_count(self) -> int:
        return (self.frame_count + 1) // 2


class WhisperEmbedder:
    """`layers` count from 1, and 0 is the first layer's input. Each output row is the mean of `stride` states."""

    def __init__(
        self, files: ModelFiles, layers: Sequence[int], stride: int = 1, dtype: DTypeLike = jnp.float32
    ) -> None:
        self.config, self.layers, self.stride = files.read_config(CONFIG_FILE, WhisperConfig), tuple(layers), stride
        reader = CheckpointReader.open(files, "model") / "encoder"
        encoder = WhisperEncoder(reader, self.config.truncate_encoder(max(layers)), dtype)
        self._encode = compile_encoder(partial(_encode, self.layers, stride), cast_kernels(encoder, dtype))
        self._row_buckets = [-(-size // stride) * stride for size in get_row_buckets(_MIN_STATES, _CPU_BATCH_STATES)]
        self._length_buckets = get_length_buckets(self.config.max_source_positions)

    def embed(self, clips: Iterable[Float32[np.ndarray, " samples"]]) -> Iterator[_Embedding]:
        """One array for each 16 kHz clip. `clips` is consumed lazily, and a clip over 30 s is encoded in windows."""
        batches = prefetch_next(map(self._embed_batch, self._make_batches(clips)))
        for _, windows in groupby((window for batch in batches for window in batch), lambda window: window[0]):
            yield np.concatenate([rows for _, rows in windows])

    def warm_up(self) -> None:
        """Compile every program that `embed` can need."""
        for state_count, max_length in product(self._row_buckets, self._length_buckets):
            mel = np.zeros((2 * state_count, self.config.num_mel_bins), np.float32)
            self._encode(max_length, mel, np.zeros(len(mel), bool), np.full(state_count, PADDING, np.int32))

    def _make_batches(self, clips: Iterable[Float32[np.ndarray, " samples"]]) -> Iterator[list[_Window]]:
        batch, state_count = list[_Window](), 0
        for clip_index, clip in enumerate(clips):
            for samples in split_at_pauses(clip, MAX_CLIP_SAMPLES):
                window = _Window(clip_index, samples)
                if state_count + self._get_padded_size(window) > self._row_buckets[-1]:
                    yield batch
                    batch, state_count = [], 0
                batch.append(window)
                state_count += self._get_padded_size(window)
        if batch:
            yield batch

    def _get_padded_size(self, window: _Window) -> int:
        """The window's states and a non-empty gap, as a multiple of `stride`, so that no mean spans two windows."""
        return (window.state_count // self.stride + 1) * self.stride if window.state_count else 0

    def _embed_batch(self, batch: list[_Window]) -> Iterator[tuple[int, _Embedding]]:
        """Dispatches the batch at once. Only reading the returned iterator waits for the device."""
        *starts, state_count = np.cumsum([0, *map(self._get_padded_size, batch)]).tolist()
        frame_count = 2 * select_bucket(self._row_buckets, state_count)
        mel, frame_mask = np.zeros((frame_count, self.config.num_mel_bins), np.float32), np.zeros(frame_count, bool)
        slices = [slice(2 * start, 2 * start + window.frame_count) for start, window in zip(starts, batch, strict=True)]
        write_log_mels([window.samples for window in batch], [mel[frames] for frames in slices])
        for frames in slices:
            frame_mask[frames] = True
        max_length = select_bucket(self._length_buckets, max(window.state_count for window in batch))
        segment_ids = np.where(frame_mask[::2], 0, PADDING).astype(np.int32)  # The gaps separate the windows.
        empty = np.zeros((0, len(self.layers), self.config.d_model), np.float32)
        pending = self._encode(max_length, mel, frame_mask, segment_ids) if state_count else empty

        def split_windows() -> Iterator[tuple[int, _Embedding]]:
            means = np.asarray(pending)
            for start, window in zip(starts, batch, strict=True):
                yield window.clip_index, means[start // self.stride :][: -(-window.state_count // self.stride)]

        return split_windows()


def _encode(
    layers: Sequence[int],
    stride: int,
    encoder: WhisperEncoder,
    max_length: int,
    mel: Float[Array, "frames bins"],
    frame_mask: Bool[Array, " frames"],
    segment_ids: Int[Array, " states"],
) -> Float[Array, "rows layers width"]:
    outputs = encoder.apply_packed(mel, frame_mask, get_segment_spans(segment_ids, max_length))
    return _pool_strides(stride, [outputs[layer] for layer in layers], frame_mask[::2])


@partial(jax.jit, static_argnums=0)
def _pool_strides(stride: int, layers: list[PackedStates], state_mask: Bool[Array, " states"]) -> Array:
    mask = state_mask.reshape(-1, stride, 1)
    weights = mask / jnp.maximum(mask.sum(1, keepdims=True), 1)
    return jnp.stack([(states.reshape(len(weights), stride, -1) * weights).sum(1) for states in layers], axis=1)
