"""ELMo's network: a character CNN, then a stack of projected LSTMs in each direction."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from emojax.encoders.checkpoints.readers import TensorReader
from emojax.encoders.elmo.loading import (
    CharacterCNNParams,
    DenseParams,
    ElmoOptions,
    ProjectedLSTMParams,
    read_character_cnn,
    read_lstm_stack,
)
from emojax.encoders.frozen import pack_batches
from emojax.errors import UserError
from emojax.nn.linear import matmul
from emojax.nn.packing import Packing
from emojax.nn.rnn import run_frozen_rnn
from emojax.nn.rnn_cells import make_projected_lstm
from emojax.runtime.compilation import jit_with_options


class Boundary(IntEnum):
    """The sentence boundary tokens. Each is encoded as one character id above the byte range."""

    START, END = 256, 257


_Token = str | Boundary
_Rows = Float[Array, "rows width"]
_WORD_START_ID, _WORD_END_ID, _PADDING_ID = 258, 259, 260
_CNN_BATCH_SIZE = 128


class ElmoEncoder:
    def __init__(self, weights: Path, options: ElmoOptions) -> None:
        """Raises UserError if `weights` is not an HDF5 file that matches `options`."""
        import h5py

        self.options = options
        try:
            with h5py.File(weights) as file:
                reader = TensorReader(weights, file)
                self.character_cnn = CharacterCNN(read_character_cnn(reader, options))
                self.forward, self.backward = (read_lstm_stack(reader, options, direction) for direction in (0, 1))
        except OSError as error:
            raise UserError(f"Cannot read {weights} as HDF5: {error}. Download it again.") from error

    def embed(self, sentences: Iterable[Sequence[str]]) -> Iterator[Float32[np.ndarray, "words width"]]:
        """For each sentence, the mean of the layers, with the directions concatenated. Each starts from zero state."""
        embeddings: dict[_Token, np.ndarray] = {}
        # Each direction's closing boundary comes after the last word and affects no output, so it is omitted.
        for batch, packing in pack_batches(list[_Token]([Boundary.START, *words]) for words in sentences):
            reversed_batch: list[list[_Token]] = [[Boundary.END, *words[:0:-1]] for words in batch]
            new_words = [word for word in dict.fromkeys(chain(*batch, [Boundary.END])) if word not in embeddings]
            embeddings |= self.character_cnn.embed_words(new_words, self.options.char_cnn.max_characters_per_token)
            forward_means = _compute_layer_means(self.forward, batch, embeddings, packing)
            backward_means = _compute_layer_means(self.backward, reversed_batch, embeddings, packing)
            for forward, backward in zip(forward_means, backward_means, strict=True):
                yield np.concatenate([forward[1:], backward[:0:-1]], axis=1)


class CharacterCNN(NamedTuple):
    """Context-independent word embeddings, from convolutions over a word's UTF-8 bytes."""

    params: CharacterCNNParams

    def embed_words(self, words: Sequence[_Token], max_characters: int) -> dict[_Token, Float32[np.ndarray, " width"]]:
        embeddings: dict[_Token, np.ndarray] = {}
        for start in range(0, len(words), _CNN_BATCH_SIZE):
            batch = words[start : start + _CNN_BATCH_SIZE]
            output = _apply_character_cnn(self.params, _encode_characters(batch, max_characters))
            embeddings.update(zip(batch, np.asarray(output), strict=False))
        return embeddings


def _encode_characters(words: Sequence[_Token], max_characters: int) -> Int32[np.ndarray, "words characters"]:
    ids = np.full((_CNN_BATCH_SIZE, max_characters), _PADDING_ID, np.int32)
    for row, word in zip(ids, words, strict=False):
        word_ids = word.encode(errors="ignore")[: max_characters - 2] if isinstance(word, str) else [word]
        row[: len(word_ids) + 2] = [_WORD_START_ID, *word_ids, _WORD_END_ID]
    return ids


def _apply_dense(params: DenseParams, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
    return matmul(x, params.kernel, jnp.float32) + params.bias


@jit_with_options
def _apply_character_cnn(params: CharacterCNNParams, ids: Int32[Array, "words characters"]) -> _Rows:
    characters = params.embedding[ids]
    word_count, character_count, width = characters.shape
    pooled = []
    for convolution in params.convolutions:
        kernel_size = len(convolution.kernel) // width
        window_count = character_count - kernel_size + 1
        windows = jnp.concatenate([characters[:, tap : tap + window_count] for tap in range(kernel_size)], axis=2)
        activations = _apply_dense(convolution, windows.reshape(word_count * window_count, -1))
        pooled.append(activations.reshape(word_count, window_count, -1).max(1))
    x = jax.nn.relu(jnp.concatenate(pooled, axis=1))
    for carry, transform in params.highways:
        gate = jax.nn.sigmoid(_apply_dense(carry, x))
        x = gate * jax.nn.relu(_apply_dense(transform, x)) + (1 - gate) * x
    return _apply_dense(params.projection, x)


def run_lstm_stack(stack: list[ProjectedLSTMParams], inputs: _Rows, packing: Packing) -> list[_Rows]:
    """`inputs`, then each layer's output. For the backward stack, the caller reverses each sequence."""
    outputs = [inputs]
    for index, layer in enumerate(stack):
        output = _run_lstm_layer(layer, outputs[-1], packing)
        outputs.append(output + outputs[-1] if index else output)  # The first layer has no skip connection.
    return outputs


@jit_with_options
def _run_lstm_layer(layer: ProjectedLSTMParams, inputs: _Rows, packing: Packing) -> _Rows:
    cell = make_projected_lstm(layer.projection, layer.cell_clip, layer.output_clip)
    input_projection = matmul(inputs, layer.input_kernel, jnp.float32)
    return run_frozen_rnn(cell, input_projection, layer.recurrent_kernel, layer.bias, packing)


def _compute_layer_means(
    stack: list[ProjectedLSTMParams],
    sentences: Sequence[Sequence[_Token]],
    embeddings: Mapping[_Token, np.ndarray],
    packing: Packing,
) -> list[Float32[np.ndarray, "words width"]]:
    rows = np.array([embeddings[word] for words in sentences for word in words])
    padded = np.pad(rows, ((0, len(packing.segment_ids) - len(rows)), (0, 0)))
    mean = np.mean(run_lstm_stack(stack, jnp.asarray(padded), packing), axis=0)
    return np.split(mean, np.cumsum([len(words) for words in sentences]))[:-1]
