"""The network: three LSTM layers over a mel power spectrogram, and a rectified projection of the last output."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from emojax.encoders.frozen import pack_batches
from emojax.nn.linear import matmul
from emojax.nn.packing import Capacity, Packing
from emojax.nn.rnn import run_frozen_rnn
from emojax.nn.rnn_cells import LSTM

MEL_BINS = 40
TARGET_DECIBELS = -30
"""The RMS level, in dBFS, that the encoder expects. Its input is not logarithmic, so the level matters."""

_LAYER_COUNT = 3
_CAPACITIES = (Capacity(1024, 1024, 8), Capacity(4096, 4096, 24))


class _LSTMParams(NamedTuple):
    input_kernel: Float[Array, "inputs gates"]
    recurrent_kernel: Float[Array, "hidden gates"]
    bias: Float[Array, " gates"]


class SpeakerStates(NamedTuple):
    embedding: Float32[np.ndarray, " hidden"]
    """The makers' output, of unit length."""
    middle_layer_mean: Float32[np.ndarray, " hidden"]


class SpeakerEncoder:
    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        """`tensors` is a PyTorch `state_dict`."""

        def read_layer(index: int) -> _LSTMParams:
            bias = tensors[f"lstm.bias_ih_l{index}"] + tensors[f"lstm.bias_hh_l{index}"]
            bias.reshape(4, -1)[1] -= 1  # `LSTM` adds 1 to the forget gate.
            kernels = (tensors[f"lstm.weight_{source}_l{index}"].T for source in ("ih", "hh"))
            return _LSTMParams(*map(jnp.array, (*kernels, bias)))

        self._layers = [read_layer(index) for index in range(_LAYER_COUNT)]
        self._output_kernel, self._output_bias = tensors["linear.weight"].T.copy(), tensors["linear.bias"].copy()

    def embed(self, spectrograms: Iterable[Float32[np.ndarray, "_ mel_bins"]]) -> Iterator[SpeakerStates]:
        """Each spectrogram has 1 to 4,096 frames. The makers trained on 160."""
        for batch, packing in pack_batches(spectrograms, _CAPACITIES):
            frames = np.concatenate(batch)
            frames = np.pad(frames, ((0, len(packing.segment_ids) - len(frames)), (0, 0)))
            middle_states, last_states = map(np.asarray, _run_layers(self._layers, frames, packing))
            stops = np.cumsum([len(spectrogram) for spectrogram in batch])
            # einsum avoids BLAS, whose spinning threads take cores from XLA.
            outputs = (np.einsum("si,io->so", last_states[stops - 1], self._output_kernel) + self._output_bias).clip(0)
            outputs /= np.linalg.norm(outputs, axis=1, keepdims=True).clip(1e-6)
            for output, states in zip(outputs, np.split(middle_states, stops), strict=False):
                yield SpeakerStates(output, states.mean(axis=0))


@jax.jit
def _run_layers(layers: list[_LSTMParams], frames: Float[Array, "rows mel_bins"], packing: Packing) -> list[Array]:
    """The outputs of the second and third layers, [rows, hidden]."""
    outputs = [frames]
    for input_kernel, kernel, bias in layers:
        outputs.append(run_frozen_rnn(LSTM, matmul(outputs[-1], input_kernel, jnp.float32), kernel, bias, packing))
    return outputs[2:]
