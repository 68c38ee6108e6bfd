"""Rows that repeat, as pixels and counts do, need be passed over only once, with their weight."""

from dataclasses import replace

import numpy as np

from gaussjax.core import machine
from gaussjax.core.arrays import Array
from gaussjax.data.rows import Rows

# Merging costs about one pass. It is tried if this share of the rows in a sample repeat there, and
# the sample is one row in this many.
_WORTH_TRYING, _STRIDE = 0.08, 31


def _hashes(x: Array) -> np.ndarray:
    """32 bits for each row. Rows are still compared, so a collision costs only time."""
    words = np.add(x, 0, order="C").view(np.uint32)  # Adding turns −0 into 0.
    found = np.zeros(len(x), np.uint32)
    for column in words.T:
        found ^= column
        found ^= found >> np.uint32(15)
        found *= np.uint32(0x2C1B3C6D)
    return found


def merged(rows: Rows) -> Rows | None:
    """The distinct rows with their summed weights, or None where that would save little."""
    if not rows.complete or rows.labels is not None or rows.x.nbytes > machine.SORTED_COPY_BYTES:
        return None
    sample = np.sort(_hashes(rows.x[::_STRIDE]))
    if (sample[1:] == sample[:-1]).mean() < _WORTH_TRYING:
        return None
    keys = _hashes(rows.x).astype(np.uint64) << np.uint64(32) | np.arange(
        len(rows), dtype=np.uint64
    )
    keys.sort()
    order = keys.astype(np.uint32)
    x, is_new = np.take(rows.x, order, axis=0), np.zeros(len(rows), bool)
    is_new[0] = True
    for column in x.T:
        is_new[1:] |= column[1:] != column[:-1]
    firsts = np.flatnonzero(is_new)
    if rows.weights is None:
        weights = np.diff(firsts, append=len(x))
    else:
        weights = np.add.reduceat(rows.weights[order], firsts, dtype=np.float64)
    return replace(rows, x=np.take(x, firsts, axis=0), weights=weights.astype(x.dtype))
