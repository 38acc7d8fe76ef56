"""Compiler options, and the persistent compilation cache."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import jax

from emojax.storage.cache import get_cache_directory

PROGRAM_CACHE_SIZE = 16
"""Jitted functions retained of each kind. A study needs one for each local device, and a sweep keeps creating more."""
GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Deterministic results: no atomic additions, and no autotuning, whose choice of kernel differs between processes.
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,  # A sort, not a loop over the rows of an embedding's gradient.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,  # Without autotuning, cuBLAS still has its own heuristics.
}


def get_compiler_options() -> dict[str, Any]:
    """The `compiler_options` of a top-level `jax.jit`."""
    return GPU_COMPILER_OPTIONS if jax.default_backend() == "gpu" else {}


def jit_with_options(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A top-level `jax.jit` with `get_compiler_options`, read at the first call so that importing starts no backend."""
    get_jitted = cache(lambda: jax.jit(function, compiler_options=get_compiler_options()))
    return wraps(function)(lambda *args, **kwargs: get_jitted()(*args, **kwargs))


def enable_compilation_cache() -> None:
    """Cache compiled programs on disk, unless the user has set `jax_compilation_cache_dir` or this is a cluster."""
    if jax.distributed.is_initialized():
        # Only host 0 writes entries. With jax 0.12, a host that loads a program deadlocks with one that compiles it.
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextmanager
def ignore_cache_read_warnings() -> Iterator[None]:
    """JAX writes cache entries in place, so a concurrent process may read a partial one. It then recompiles."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")
        yield


@contextmanager
def override_jax_config(name: str, value: object) -> Iterator[None]:
    previous_value = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, previous_value)
