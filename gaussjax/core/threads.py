"""Keeps every core at work: with a thread for each, or with a queue of XLA's for each call.

Both read only a little ahead, so a stream's memory stays flat.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
import threadpoolctl
from jaxlib.xla_client import execution_stream_id

from gaussjax.core import machine
from gaussjax.core.arrays import to_host

S = TypeVar("S")
T = TypeVar("T")


@functools.cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "gaussjax")


def map_in_order(function: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """`map` on all the cores, for a function that spends its time in NumPy."""
    size = machine.cores()
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(item: S) -> T:
        # A caller's `with` blocks hold for the caller's own thread alone.
        with jax.enable_x64(x64), jax.default_device(device), np.errstate(all="ignore"):
            return function(item)

    pending: collections.deque[Future[T]] = collections.deque()
    try:
        for item in items:
            pending.append(_pool(size).submit(call, item))
            if len(pending) > 2 * size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def queue_in_order(piece: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """`map` on all the cores, for a compiled function that does not wait for its own results.

    XLA runs the calls on one queue in turn, and those on different queues side by side. Threads of
    ours would only wait for XLA's, and waking them costs a fifth of a short pass. The last results
    may be unfinished, so that what takes them can be queued in turn.
    """
    if not (machine.is_cpu() and jax.config.read("jax_cpu_enable_async_dispatch")):  # No queues.
        yield from map_in_order(lambda item: to_host(piece(item)), items)
        return
    ahead, pending = 2 * machine.cores(), collections.deque[T]()
    for number, item in enumerate(items):
        if len(pending) == ahead:
            yield jax.block_until_ready(pending.popleft())
        with execution_stream_id(1 + number % ahead):
            pending.append(piece(item))
    yield from pending


class _QuietBlas:
    """A context in which BLAS keeps to its caller's thread. Calls from several threads may overlap.

    Once woken, its own threads spin for a tenth of a second on the cores that a pass needs.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> Any:
        import scipy.linalg  # noqa: F401  JAX takes its LAPACK from there, at its first need.

        return threadpoolctl.ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._libraries.limit(limits=1))
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


quiet_blas = _QuietBlas()
