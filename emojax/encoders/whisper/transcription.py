"""Transcription: splitting clips into windows, batching them, decoding, and filtering hallucinations."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Float32, Int

from emojax.encoders.checkpoints.hub import CONFIG_FILE, GENERATION_CONFIG_FILE, ModelFiles, open_model
from emojax.encoders.checkpoints.readers import CheckpointReader
from emojax.encoders.whisper.decoding import DecodingResult, decode_greedily
from emojax.encoders.whisper.log_mel import MAX_CLIP_SAMPLES, write_log_mels
from emojax.encoders.whisper.model import GenerationConfig, KVCache, WhisperConfig, WhisperDecoder, WhisperEncoder
from emojax.encoders.whisper.padding import (
    CONTEXT_BUCKETS,
    FULL_CONTEXT,
    get_max_samples,
    get_thinned_positions,
    select_context,
)
from emojax.nn.buckets import select_bucket
from emojax.nn.kernel_path import uses_accelerator_kernels
from emojax.runtime.cancellation import raise_if_cancelled
from emojax.runtime.compilation import get_compiler_options
from emojax.runtime.devices import create_data_mesh, get_device_memory_bytes
from emojax.waveform import SAMPLE_RATE, split_at_pauses

_Samples = Float32[np.ndarray, " samples"]

_MIN_WINDOW_SAMPLES = SAMPLE_RATE // 10
_CPU_BATCH_SIZE, _CPU_CACHE_BYTES = 16, 2**30
_ACCELERATOR_BATCH_SIZES = (8, 64)
"""The smaller is also the encoder's chunk size."""
_ACCELERATOR_CACHE_FRACTION = 1 / 8
_MIN_NEW_TOKENS, _MAX_TOKENS_PER_SECOND = 16, 25
"""English takes up to 6 tokens per second, but some scripts take several tokens per letter."""
_MAX_THINNED_WIDTH = 512
"""Thinned padding is an approximation, so it is the default only up to the width at which it was evaluated."""


class Whisper:
    def __init__(self, files: ModelFiles) -> None:
        self.name, self.revision = files.name, files.revision
        self.config = files.read_config(CONFIG_FILE, WhisperConfig)
        self.generation_config = files.read_config(GENERATION_CONFIG_FILE, GenerationConfig)
        self.tokenizer = files.load_tokenizer()
        reader = CheckpointReader.open(files, "model")
        self.encoder = WhisperEncoder(reader / "encoder", self.config)
        self.decoder = WhisperDecoder(reader / "decoder", self.config)
        self.thin_padding = self.config.d_model <= _MAX_THINNED_WIDTH
        graph, self._state = nnx.split((self.encoder, self.decoder))
        self._decode = jax.jit(
            partial(_encode_and_decode, graph, self.generation_config),
            static_argnames=("length", "chunk_size"),
            compiler_options=get_compiler_options(),
        )

    def transcribe(self, clips: Sequence[_Samples], language: str = "") -> list[str]:
        """The text of each 16 kHz mono clip. If `language` is empty, each window's language is detected.

        Raises UserError for an unknown `language` code, and ValueError for a clip that is not 1-D and finite.
        """
        prompt = np.array(self.generation_config.build_prompt(language))
        if any(clip.ndim != 1 or not np.isfinite(clip).all() for clip in clips):
            raise ValueError("Each clip must be one channel of finite samples.")
        windows = [
            (clip_index, window)
            for clip_index, clip in enumerate(clips)
            for window in split_at_pauses(clip, MAX_CLIP_SAMPLES)
            if len(window) >= _MIN_WINDOW_SAMPLES and window.any()
        ]
        window_texts = dict(self._transcribe_windows([window for _, window in windows], prompt))
        texts = [""] * len(clips)
        for window_index, (clip_index, _) in enumerate(windows):
            texts[clip_index] = f"{texts[clip_index]} {window_texts[window_index]}".strip()
        return texts

    def warm_up(self) -> None:
        """Compile every program that `transcribe` can need."""
        for context in CONTEXT_BUCKETS if self.thin_padding else [FULL_CONTEXT]:
            for batch_size in self._get_batch_sizes(context):
                self._decode_batch([], batch_size, context, np.array(self.generation_config.build_prompt("")))

    def _transcribe_windows(self, windows: list[_Samples], prompt: np.ndarray) -> Iterator[tuple[int, str]]:
        """Yields (index, text). A window's context depends only on its length, so batching affects only rounding."""
        contexts = [select_context(len(window)) if self.thin_padding else FULL_CONTEXT for window in windows]
        sorted_indices = sorted(range(len(windows)), key=lambda index: len(windows[index]))
        for context, group in groupby(sorted_indices, contexts.__getitem__):
            indices, batch_sizes = list(group), self._get_batch_sizes(context)
            for start in range(0, len(indices), batch_sizes[-1]):
                raise_if_cancelled()
                batch = indices[start : start + batch_sizes[-1]]
                batch_size = select_bucket(batch_sizes, len(batch))
                result = self._decode_batch([windows[index] for index in batch], batch_size, context, prompt)
                yield from zip(batch, map(self._detokenize, *result), strict=False)

    def _get_batch_sizes(self, context: int) -> list[int]:
        """Ascending, each a multiple of the first, and limited by the memory of the cross-attention cache."""
        cache_bytes = 2 * self.config.decoder_layers * context * self.config.d_model * 4
        if not uses_accelerator_kernels():
            return [max(1, min(_CPU_BATCH_SIZE, _CPU_CACHE_BYTES // cache_bytes))]
        max_bytes = max(_CPU_CACHE_BYTES, _ACCELERATOR_CACHE_FRACTION * get_device_memory_bytes(create_data_mesh()))
        return [size for size in _ACCELERATOR_BATCH_SIZES if size * cache_bytes <= max_bytes] or [1]

    def _decode_batch(
        self, windows: list[_Samples], batch_size: int, context: int, prompt: Int[np.ndarray, " prompt"]
    ) -> DecodingResult:
        def get_token_limit(sample_count: int) -> int:
            limit = _MIN_NEW_TOKENS + _MAX_TOKENS_PER_SECOND * sample_count // SAMPLE_RATE
            return min(self.config.max_target_positions - len(prompt), limit)

        frame_count, bin_count = 2 * context, self.config.num_mel_bins
        mel, max_new_tokens = np.zeros((batch_size, frame_count, bin_count), np.float32), np.zeros(batch_size, int)
        write_log_mels(windows, list(mel))
        max_new_tokens[: len(windows)] = [get_token_limit(len(window)) for window in windows]
        length = get_token_limit(get_max_samples(context))
        # On a CPU, encoding one clip at a time keeps the activations within the cache.
        chunk_size = self._get_batch_sizes(context)[0] if uses_accelerator_kernels() else 1
        result = self._decode(self._state, mel, prompt, max_new_tokens, length=length, chunk_size=chunk_size)
        return jax.device_get(result)

    def _detokenize(self, token_ids: np.ndarray, log_probabilities: np.ndarray, no_speech_probability: float) -> str:
        text_ids = token_ids[token_ids != self.generation_config.eos_token_id]
        if is_hallucination(no_speech_probability, log_probabilities[: len(text_ids) + 1].mean()):
            return ""
        return self.tokenizer.decode(text_ids.tolist()).strip()


def load_whisper(name_or_folder: str, revision: str = "") -> Whisper:
    """Load a model by Hugging Face name or directory. Raises UserError if it is missing or unsupported."""
    return Whisper(open_model(name_or_folder, revision))


def is_hallucination(no_speech_probability: float, mean_log_probability: float) -> bool:
    """Whether the no-speech probability exceeds both 0.5 and the geometric mean of the tokens' probabilities.

    OpenAI's fixed threshold of -1 on `mean_log_probability` passes the fluent phrases that Whisper emits on silence.
    """
    return bool(no_speech_probability > max(0.5, np.exp(mean_log_probability)))


def _encode_and_decode(
    graph: nnx.GraphDef,
    config: GenerationConfig,
    state: nnx.State,
    mel: Float[Array, "batch frames bins"],
    prompt: Int[Array, " prompt"],
    max_new_tokens: Int[Array, " batch"],
    length: int,
    chunk_size: int,
) -> DecodingResult:
    encoder, decoder = nnx.merge(graph, state)
    context = mel.shape[1] // 2
    positions, bias = map(jnp.asarray, get_thinned_positions(context))

    def encode_chunk(index: Array, cache: KVCache) -> KVCache:
        chunk = jax.lax.dynamic_slice_in_dim(mel, index * chunk_size, chunk_size)
        write_rows = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * chunk_size, axis=0)
        encoded = encoder.apply_at_positions(chunk, positions, bias)
        return jax.tree.map(write_rows, cache, decoder.compute_cross_kv_cache(encoded))

    chunk_count = -(-(max_new_tokens > 0).sum() // chunk_size)  # The batch's padding rows are not encoded.
    cross_kv_cache = jax.lax.fori_loop(0, chunk_count, encode_chunk, decoder.create_cache(len(mel), context))
    return decode_greedily(decoder, config, cross_kv_cache, bias, prompt, max_new_tokens, length)
