"""Rounds K up in a small plain call, so that one compiled program serves several values of it."""

from typing import TypeVar

import jax
import numpy as np

from gaussjax.core import machine

T = TypeVar("T")


def padded_count(k: int, work: float, width: int | None = None) -> int:
    """The components to compile for, given the work of a step on one of them."""
    least = (
        machine.FEWEST_COMPONENTS if machine.FEWEST_COMPONENTS * work <= machine.TINY_WORK else 4
    )
    count = width or max(least, 1 << (k - 1).bit_length())
    return count if count * work <= machine.SMALL_WORK else k


def repeat_last(tree: T, count: int) -> T:
    """Each leaf, with its last component repeated up to this many."""

    def grown(leaf: np.ndarray) -> np.ndarray:
        return np.asarray(leaf)[np.minimum(np.arange(count), len(leaf) - 1)]

    return jax.tree.map(lambda leaf: leaf if len(leaf) == count else grown(leaf), tree)
