"""Compilation and batching for encoders that are not trained."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from emojax.nn.kernel_path import uses_accelerator_kernels
from emojax.nn.packing import Capacity, Packing, pack_sequences
from emojax.runtime.compilation import get_compiler_options

RNN_CAPACITIES = tuple(Capacity(rows, rows, lanes) for rows, lanes in ((64, 4), (256, 16), (1024, 32), (4096, 64)))
"""The largest has 64 rows per lane, so a turn of 50 words does not add time steps."""

_Item = TypeVar("_Item")
_Sequence = TypeVar("_Sequence", bound=Sized)


def compile_encoder(function: Callable[..., jax.Array], encoder: nnx.Module) -> Callable[..., jax.Array]:
    """Bind a frozen `encoder` to `function(encoder, static_argument, *arrays)`.

    An accelerator gets one program for the whole call. A CPU calls the layers one by one: they share a program, so a
    new shape costs one layer's compilation.
    """
    if not uses_accelerator_kernels():
        return partial(function, encoder)
    params, structure = jax.tree.flatten(encoder)

    def apply(params: list[jax.Array], *arguments: Any) -> jax.Array:
        return function(jax.tree.unflatten(structure, params), *arguments)

    compiled = jax.jit(apply, static_argnums=1, compiler_options=get_compiler_options())

    def encode(*arguments: Any) -> jax.Array:
        output = compiled(params, *arguments)
        output.copy_to_host_async()  # The transfer overlaps the host's work on the next batch.
        return output

    return encode


def prefetch_next(items: Iterable[_Item]) -> Iterator[_Item]:
    """Evaluate each item before yielding the previous one, so the device computes it while the host reads that one."""
    return (item for item, _ in itertools.pairwise(itertools.chain(items, [None])))  # type: ignore[misc]


def pack_batches(
    sequences: Iterable[_Sequence], capacities: Sequence[Capacity] = RNN_CAPACITIES
) -> Iterator[tuple[list[_Sequence], Packing]]:
    """Batch `sequences` in order, each batch in the smallest of `capacities` that fits.

    An empty sequence counts as one row, so a batch has no more sequences than rows. No sequence may exceed a batch.
    """
    batch, row_count = list[_Sequence](), 0
    for sequence in sequences:
        length = max(len(sequence), 1)
        if row_count + length > capacities[-1].rows:
            yield batch, _pack_batch(batch, row_count, capacities)
            batch, row_count = [], 0
        batch.append(sequence)
        row_count += length
    if batch:
        yield batch, _pack_batch(batch, row_count, capacities)


def _pack_batch(batch: list[_Sequence], row_count: int, capacities: Sequence[Capacity]) -> Packing:
    capacity = next(capacity for capacity in capacities if row_count <= capacity.rows)
    return pack_sequences(np.array([len(sequence) for sequence in batch]), capacity)
