"""DeepMoji's network: two BiLSTM layers, then attention pooling over the embeddings and both layers' outputs."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from emojax.encoders.checkpoints.legacy_pytorch import read_tensors
from emojax.encoders.checkpoints.readers import TensorReader
from emojax.encoders.frozen import pack_batches
from emojax.nn.kernel_path import uses_accelerator_kernels
from emojax.nn.linear import matmul
from emojax.nn.packing import Packing
from emojax.nn.rnn import run_frozen_rnn
from emojax.nn.rnn_cells import HARD_LSTM
from emojax.runtime.compilation import jit_with_options

_EMBEDDING_TENSOR, _ATTENTION_TENSOR = "embed.weight", "attention_layer.attention_vector"


class _LSTMParams(NamedTuple):
    input_kernel: Float[Array, "inputs gates"]
    recurrent_kernel: Float[Array, "hidden gates"]
    bias: Float[Array, " gates"]


class _DeepMojiParams(NamedTuple):
    embedding: Float[Array, "vocabulary width"]
    layers: list[list[_LSTMParams]]
    """For each layer, the forward and the backward direction."""
    attention: Float[Array, " features"]


def read_feature_width(weights: Path) -> int:
    """The encoder's output width, without loading any tensor."""
    return prod(TensorReader(weights, read_tensors(weights)).get_shape(_ATTENTION_TENSOR))


class DeepMojiEncoder:
    def __init__(self, weights: Path, vocabulary_size: int) -> None:
        """Raises UserError if `weights` is not a torchMoji checkpoint with `vocabulary_size` embeddings."""
        reader = TensorReader(weights, read_tensors(weights))
        width, hidden_size = reader.get_shape(_EMBEDDING_TENSOR)[-1], reader.get_shape("lstm_0.weight_hh_l0")[-1]

        def read_direction(layer: int, suffix: str) -> _LSTMParams:
            def read(name: str, *columns: int) -> np.ndarray:
                return reader.read(f"lstm_{layer}.{name}_l0{suffix}", 4 * hidden_size, *columns).T

            input_width, bias = 2 * hidden_size if layer else width, read("bias_ih") + read("bias_hh")
            return _LSTMParams(*jax.device_put((read("weight_ih", input_width), read("weight_hh", hidden_size), bias)))

        self._params = _DeepMojiParams(
            jnp.asarray(reader.read(_EMBEDDING_TENSOR, vocabulary_size, width)),
            [[read_direction(layer, suffix) for suffix in ("", "_reverse")] for layer in (0, 1)],
            jnp.asarray(reader.read(_ATTENTION_TENSOR, 4 * hidden_size + width)),
        )

    def embed(self, texts: Iterable[Sequence[int]]) -> Iterator[Float32[np.ndarray, " features"]]:
        """One vector for each sequence of token ids, and zeros for an empty one."""
        for batch, packing in pack_batches(texts):
            ids = np.array([token_id for text in batch for token_id in text], np.int32)
            features = _compute_features(self._params, np.pad(ids, (0, len(packing.segment_ids) - len(ids))), packing)
            yield from np.asarray(features)[: len(batch)].copy()


@jit_with_options
def _compute_features(params: _DeepMojiParams, ids: Int32[Array, " rows"], packing: Packing) -> Array:
    """[rows, features], in which row i is the vector of sequence i."""
    outputs = [jnp.tanh(params.embedding[ids])]
    for layer in params.layers:
        directions = []
        for (input_kernel, kernel, bias), reverse in zip(layer, (False, True), strict=True):
            input_projection = matmul(outputs[0], input_kernel, jnp.float32)
            directions.append(run_frozen_rnn(HARD_LSTM, input_projection, kernel, bias, packing, reverse=reverse))
        outputs.insert(0, jnp.concatenate(directions, axis=1))
    states, segment_ids, segment_count = jnp.concatenate(outputs, axis=1), packing.segment_ids, len(ids)
    scores = (states * params.attention).sum(1)
    if uses_accelerator_kernels():  # A matmul sums in a fixed order there, unlike the scattered additions below.
        is_member = segment_ids == jnp.arange(segment_count)[:, None]
        return matmul(jax.nn.softmax(jnp.broadcast_to(scores, is_member.shape), where=is_member), states, jnp.float32)
    attention_weights = jnp.exp(scores - jax.ops.segment_max(scores, segment_ids, segment_count)[segment_ids])
    attention_weights /= jax.ops.segment_sum(attention_weights, segment_ids, segment_count)[segment_ids]
    return jax.ops.segment_sum(attention_weights[:, None] * states, segment_ids, segment_count)
