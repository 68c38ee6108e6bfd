"""Keeps every core at work, by calling one compiled piece from a thread for each."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

from gaussjax.core import machine

S = TypeVar("S")
T = TypeVar("T")


@functools.cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "gaussjax")


def map_in_order(function: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """`map` on all the cores. It reads only a little ahead, so a stream's memory stays flat."""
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
