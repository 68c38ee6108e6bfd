"""Rows as Python drives them: in blocks of a few fixed sizes, so that no N is ever compiled for."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array, aligned, aligned_zeros, is_on_host, to_host
from gaussjax.core.threads import map_in_order, queue_in_order
from gaussjax.data.members import few_at_a_time
from gaussjax.data.rows import Rows, fold_rows

T = TypeVar("T")

# Blocks start on a multiple of this many rows, so that each is as well aligned as the first.
_STRIDE = 16


@dataclass(frozen=True)
class Blocks:
    """Blocks of one shape, which can be gone over again and again.

    Attributes:
        parts: A list if they are in memory, and otherwise a stream.
        like: One of them, for its shapes and flags.
        source: The rows that they were cut from, if NumPy holds them all.
    """

    parts: Iterable[Rows]
    like: Rows
    source: Rows | None = None


Data = Rows | Blocks


def like(data: Data) -> Rows:
    return data.like if isinstance(data, Blocks) else data


def in_memory(data: Data) -> bool:
    return isinstance(data, Rows) or isinstance(data.parts, list)


def resident(data: Data) -> Rows | None:
    """The rows, if they are all in one block on one accelerator."""
    if isinstance(data, Blocks) and isinstance(data.parts, list) and len(data.parts) == 1:
        return None if machine.is_cpu() or data.like.mesh is not None else data.like
    return None


def source(data: Data) -> Rows:
    rows = data.source if isinstance(data, Blocks) else data
    assert rows is not None
    return rows


def parts(data: Data) -> Iterable[Rows]:
    return data.parts if isinstance(data, Blocks) else [data]


def capacity(rows: Rows, floats_out: int = 0) -> int:
    """The rows in a block, given the floats that a call returns for each."""
    budget = (machine.CPU if machine.is_cpu() else machine.ACCELERATOR).block_bytes
    floats = max(floats_out, *(math.prod(a.shape[1:]) for a in jax.tree.leaves(rows)))
    fitting = max(budget // (floats * rows.x.dtype.itemsize), machine.FEWEST_BLOCK_ROWS)
    return 1 << fitting.bit_length() - 1


def padded(rows: Rows, size: int, start: int = 0, length: int | None = None) -> Rows:
    """A block of this size, in which `length` rows from `start` on are in use."""
    block = rows.map(lambda a: aligned(a[start : start + size], size))
    return replace(block, length=np.int32(len(rows) if length is None else length))


def cut(rows: Rows, work: float, floats_out: int = 0) -> Data:
    """The rows, ready for the driver that is in charge. `work` is that of a step on one row.

    A small job gets one block, which its whole loop can be compiled around. Otherwise rows that
    are traced, sharded or on an accelerator already stay as they are.
    """
    if not control.is_plain():
        return rows
    n, size = len(rows), capacity(rows, floats_out)
    small = min(size, machine.SMALL_ROWS)
    if n <= small and n * work <= machine.SMALL_WORK and rows.mesh is None:
        chunk_size = rows.chunk_size or machine.SMALL_CHUNK_ROWS
        return padded(replace(to_host(rows), is_small=True, chunk_size=chunk_size), small)
    if not isinstance(rows.x, np.ndarray):
        return Blocks([rows], rows)
    if not machine.is_cpu():  # Blocks are large there, so a few sizes keep the padding modest.
        size = min(size, 4 ** math.ceil(math.log(max(n, machine.SMALL_ROWS), 4)))
    lanes = (
        math.ceil(min(machine.cores(), n * work / machine.SMALL_WORK)) if machine.is_cpu() else 1
    )
    each = _STRIDE * math.ceil(n / (lanes * math.ceil(n / size / lanes)) / _STRIDE)
    block = padded if machine.is_cpu() else _sent  # A CPU reads them where they lie.
    blocks = [block(rows, size, first, min(each, n - first)) for first in range(0, n, each)]
    return Blocks(blocks, blocks[0], rows)


def _sent(rows: Rows, size: int, start: int, length: int) -> Rows:
    """`padded`, on an accelerator. Most of the padding is made there, and so is never sent."""
    step = size // machine.PARTS_SENT
    part = lambda first: rows.map(lambda a: _filled(a[first : first + step], step))
    parts = jax.device_put([part(first) for first in range(start, start + length, step)])
    return _end_to_end(parts + parts[-1:] * (machine.PARTS_SENT - len(parts)), np.int32(length))


def _filled(array: Array, length: int) -> Array:
    return array if len(array) == length else aligned(array, length)


@control.piece(fetch=False)
def _end_to_end(parts: list[Rows], length: Any) -> Rows:
    return replace(jax.tree.map(lambda *a: jnp.concatenate(a), *parts), length=length)


def whole(rows: Rows) -> Rows:
    """One block with all the rows, for work that must be one program. Its size is a power of 2."""
    if not control.is_plain() or not isinstance(rows.x, np.ndarray):
        return rows
    return jax.device_put(padded(rows, max(1 << (len(rows) - 1).bit_length(), 512)))


def each(piece: Callable[[Rows], T], data: Data) -> Iterator[T]:
    """A compiled `piece` for each block in order, on all the cores."""
    return map(piece, parts(data)) if _stays(data) else queue_in_order(piece, parts(data))


def _stays(data: Data) -> bool:
    """Whether results are to stay where they are made: in a trace, or queued on a device."""
    return isinstance(data, Rows) or (in_memory(data) and not is_on_host(data.like.x))


def merged(results: Iterable[T], merge: Callable[[T, T], T] = optax.tree.add) -> T:
    """Merges in pairs, so that rounding grows only with the logarithm of their number."""
    stack: list[T] = []
    for count, result in enumerate(results, 1):
        stack.append(result)
        for _ in range((count & -count).bit_length() - 1):
            stack[-2:] = [merge(*stack[-2:])]
    while len(stack) > 1:
        stack[-2:] = [merge(*stack[-2:])]
    return stack[0]


def summed(function: Callable[[Rows], T], data: Data) -> T:
    """The sum of `function` over the blocks. It is left on the device, and may be unfinished."""
    return merged(each(function, data), add)


@control.piece(fetch=False)
def add(a: T, b: T) -> T:
    return optax.tree.add(a, b)


def joined(results: Iterable[Any], data: Data) -> Any:
    """What was found for each row of each block, end to end and without the padding."""
    lengths: list[Any] = [block.length for block in parts(data)]
    if lengths[0] is None or not control.is_plain():
        return next(iter(results))
    ends, wholes = np.cumsum(to_host(lengths), dtype=np.int64), None
    for result, start, end in zip(map(to_host, results), [0, *ends], ends, strict=False):
        room = lambda a: aligned_zeros((ends[-1], *a.shape[1:]), a.dtype)
        wholes = jax.tree.map(room, result) if wholes is None else wholes
        for target, a in zip(jax.tree.leaves(wholes), jax.tree.leaves(result), strict=True):
            target[start:end] = a[: end - start]
    return wholes


def survey(
    summarise: Callable[..., T],
    data: Data,
    merge: Callable[[T, T], T],
    *given: Any,
    fewest: int = machine.FEWEST_CHUNK_ROWS,
) -> T:
    """Merges `summarise(chunk, its first row's number, *given)`, which NumPy or JAX can run.

    It is for work that is done once, and so would not repay compiling for rows on the host.
    """

    def of_block(block: Rows, first_row: int) -> T:
        if isinstance(block.x, np.ndarray) and control.is_plain():
            return summarise(block.trimmed(), np.int32(first_row % 2**30), *given)
        return _survey(summarise, merge, fewest, block, np.int32(first_row % 2**30), given)

    first = like(data)
    each_has = len(first) if first.length is None or not in_memory(data) else int(first.length)
    calls = zip(parts(data), itertools.count(0, each_has))
    if _stays(data):
        return merged(itertools.starmap(of_block, calls), merge)
    return merged(map_in_order(lambda call: to_host(of_block(*call)), calls), merge)


@control.piece(0, 1, 2, hot=True)
def _survey(summarise: Callable, merge: Callable, fewest: int, *arguments: Any) -> Any:
    def walk(rows: Rows, first_row: Any, given: tuple) -> Any:
        of_chunk = lambda chunk, start: summarise(chunk, first_row + start, *given)
        return fold_rows(of_chunk, replace(rows, chunk_size=None), floats, merge, fewest=fewest)

    n, d = arguments[0].x.shape
    floats = 4 * d
    return few_at_a_time(walk, floats * min(n, machine.CPU.chunk_rows))(
        *control.constant(arguments)
    )
