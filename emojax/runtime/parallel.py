"""Ordered, parallel `map` on a thread pool or a process pool."""

import atexit
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from emojax.errors import UserError
from emojax.runtime.cancellation import POLL_SECONDS
from emojax.runtime.malloc import configure_malloc

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PROCESSES, IDLE_TIMEOUT_SECONDS = 8, 10
_CHUNK_SIZE, _MAX_THREADS = 16, 16


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Only a few results are computed ahead of the consumer, which bounds memory."""
    if len(items) == 1:
        yield function(items[0])
        return
    thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = (pool.submit(function, item) for item in items)
        pending = deque(islice(futures, 2 * thread_count))
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(futures, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_processes(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Workers are reused between calls, and keep their first working directory. Raises `UserError` if one dies."""
    if (pool := _get_process_pool(os.getpid())) is None:
        yield from map_in_threads(function, items)
        return
    try:
        yield from pool.map(function, items, chunksize=_CHUNK_SIZE)
    except (BrokenExecutor, KeyboardInterrupt, SystemExit) as error:
        _get_process_pool.cache_clear()
        pool.shutdown(kill_workers=True)
        if isinstance(error, BrokenExecutor):
            raise UserError("A process that was reading clips has died. It may have run out of memory.") from error
        raise


@cache
def _get_process_pool(parent_pid: int) -> Any:
    """None on a single core, in a daemon process, or without `/dev/shm`."""
    import loky

    if (process_count := min(loky.cpu_count(), MAX_PROCESSES)) == 1 or multiprocessing.current_process().daemon:
        return None
    environment = {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
    try:
        return loky.ProcessPoolExecutor(
            process_count,
            timeout=IDLE_TIMEOUT_SECONDS,
            initializer=_init_worker,
            initargs=(parent_pid,),
            env=environment,
        )
    except (OSError, NotImplementedError):
        return None


atexit.register(_get_process_pool.cache_clear)  # A pool that outlived its modules would print a traceback.


def _init_worker(parent_pid: int) -> None:
    """The worker leaves SIGINT to its parent, and exits when the parent dies."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    configure_malloc()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
