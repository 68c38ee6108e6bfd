"""Rows that repeat, as pixels and counts do, need be passed over only once, with their weight."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.data.rows import Rows

# Merging costs about one pass. It is tried if this share of the rows in a sample repeat there, and
# the sample is one row in this many.
_WORTH_TRYING, _STRIDE = 0.08, 31

# The table has at least four slots for each row, until their numbers need this many bits.
_MOST_BITS = 24


def _slots(x: Float[Array, "n d"], bits: int) -> Int[Array, " n"]:
    """A hash of each row."""
    xp = namespace(x)
    words = (x + 0).ravel().view(np.uint32).reshape(len(x), -1)  # Adding turns −0 into 0.

    def mix(j: Array, found: Array) -> Array:
        found = found ^ words[:, j]
        found ^= found >> np.uint32(15)
        found *= np.uint32(0x2C1B3C6D)
        return found

    found = control.fori_loop(words.shape[1], mix, xp.zeros(len(x), np.uint32))
    return (found >> np.uint32(32 - bits)).astype(np.int32)


def _leaders(x: Float[Array, "n d"]) -> Int[Array, " n"]:
    """For each row, the one that is to stand for it: the last in its slot, if they are equal.

    So a collision leaves a few rows unmerged, which costs only time.
    """
    xp, bits = namespace(x), min(len(x).bit_length() + 2, _MOST_BITS)
    slots, numbers = _slots(x, bits), xp.arange(len(x), dtype=np.int32)
    table = xp.zeros(1 << bits, np.int32)
    if xp is np:
        table[slots] = numbers
    else:
        table = table.at[slots].max(numbers)
    last = xp.take(table, slots)
    equal = (xp.take(x, last, axis=0) == x).T.copy()  # NumPy is slow to reduce a short last axis.
    return xp.where(equal.all(0), last, numbers)


def _are_common(x: Float[Array, "n d"]) -> Bool[Array, ""]:
    leaders = _leaders(x[::_STRIDE])
    return (leaders != namespace(x).arange(len(leaders))).mean() >= _WORTH_TRYING


def _may_merge(rows: Rows) -> bool:
    has_room = rows.x.size * rows.x.dtype.itemsize <= machine.SORTED_COPY_BYTES
    return rows.complete and rows.labels is None and has_room


def merged(rows: Rows) -> Rows | None:
    """The rows that stand for others, with their weight, or None where that would save little."""
    if not _may_merge(rows) or not _are_common(rows.x):
        return None
    weights = np.bincount(_leaders(rows.x), rows.weights)
    kept = np.flatnonzero(weights > 0)
    return replace(
        rows, x=np.take(rows.x, kept, axis=0), weights=weights[kept].astype(rows.x.dtype)
    )


def merged_and_padded(rows: Rows) -> Rows | None:
    """`merged` within a program, where the rows that are left come first, and the rest is padding.

    Rows that have weights are left alone, since float32 could not sum very many of those.
    """
    if rows.weights is not None or not _may_merge(rows):
        return None

    def merge() -> tuple[Array, Array, Array]:
        counts = (
            jnp.zeros(len(rows), np.int32).at[_leaders(rows.x)].add(rows.counted.astype(np.int32))
        )
        kept, length = jnp.flatnonzero(counts, size=len(rows)), jnp.count_nonzero(counts)
        return rows.x[kept], counts[kept].astype(rows.x.dtype), length.astype(np.int32)

    unmerged = lambda: (rows.x, rows.counted, rows.n_in_use)
    x, weights, length = control.cond(control.for_any(_are_common(rows.x)), merge, unmerged)
    return replace(rows, x=x, weights=weights, length=length)
