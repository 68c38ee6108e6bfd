"""For an accelerator: Δ² for every row and component, but sums over only the pairs that matter.

A row belongs to a few components. Each component's own rows are gathered into tiles, and one
batched product sums them all. What is left out is under one rounding step of each count.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Bool, Float, Int, UInt32

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import largest, total
from gaussjax.core.pytree import take
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, fold_rows
from gaussjax.data.statistics import Moments
from gaussjax.distributions.log_joint import Terms, given_labels
from gaussjax.em.kernels.interface import (
    Expectation,
    Frame,
    Sums,
    assign,
    crowding,
    sparse_expectation,
)

_BITS = np.arange(32, dtype=np.uint32)


def suits(terms: Terms, complete: bool) -> bool:
    """Whether this kernel applies, and there is enough to leave out."""
    return complete and len(terms.means) >= machine.FEWEST_PAIRED


def is_crowded(terms: Terms, frame: Frame) -> Bool[Array, ""]:
    """Whether so many components matter to a typical row of each, that listing them cannot pay."""
    return crowding(terms, frame) > machine.CROWDED


def expect(terms: Terms, frame: Frame, data: blocks.Data, memory: Any) -> tuple[Expectation, Any]:
    return sparse_expectation(blocks.summed(partial(_sums, terms, frame), data), frame), memory


@control.piece(fetch=False, hot=True)
def _sums(terms: Terms, frame: Frame, rows: Rows) -> Sums:
    def of_chunk(chunk: Rows, _: Array, terms: Terms, frame: Frame) -> Sums:
        observed = terms.observe(chunk)
        log_joint = terms.log_joint(observed)
        shares, log_likelihood = assign(log_joint, chunk)
        weights, tallies = terms.weigh(observed, shares)
        matters = shares[: len(weights)] > frame.negligible[:, None] * chunk.counted[None]
        peak = largest(allowed := given_labels(log_joint, chunk.labels))
        scaling = chunk.counted / total(jnp.exp(allowed - peak[None]))

        def weigh(owners: Int[Array, " t"], rows: Int[Array, "t c"]) -> Float[Array, "t c"]:
            if not terms.is_gaussian:
                return weights[owners[:, None], rows]
            # Found again from Δ², they need never be stored.
            own = take(terms, owners).at(observed.squared_distance[owners[:, None], rows])
            return jnp.exp(own - peak[rows]) * scaling[rows]

        moments = _moments(frame, chunk.x, weigh, Pairs.of(matters))
        return Sums(moments, log_likelihood, None, tallies)

    floats = max(terms.floats(rows)[1], 4 * rows.x.shape[1])
    return fold_rows(of_chunk, rows, floats, given=(terms, frame))


class Pairs(NamedTuple):
    """A table of flags, packed so that the n-th flag that is set can be looked up.

    Bit b of word w stands for row b · W + w, so that neighbouring threads pack neighbouring rows.
    """

    words: UInt32[Array, "k w"]
    totals: Int[Array, "k w"]  # The flags up to and with each word.

    @staticmethod
    def of(flags: Bool[Array, "k c"]) -> "Pairs":
        flags = jnp.pad(flags, ((0, 0), (0, -flags.shape[1] % 32))).reshape(len(flags), 32, -1)
        words = (flags.astype(np.uint32) << _BITS[None, :, None]).sum(1, dtype=np.uint32)
        return Pairs(words, jnp.cumsum(lax.population_count(words), 1, dtype=np.int32))

    def row(self, component: Int[Array, ""], n: Int[Array, " c"]) -> Int[Array, " c"]:
        """The rows of a component's n-th pairs."""
        totals, width = self.totals[component], self.words.shape[1]
        place = jnp.searchsorted(totals, n, "right", method="scan_unrolled").clip(max=width - 1)
        word, from_last = self.words[component, place], totals[place] - n
        above = lax.population_count(word[:, None] >> _BITS[None]).astype(np.int32)
        return ((above >= from_last[:, None]).sum(1, dtype=np.int32) - 1) * width + place


def _moments(frame: Frame, x: Float[Array, "c d"], weigh: Callable, pairs: Pairs) -> Moments:
    counts = pairs.totals[:, -1]
    k, size = len(counts), machine.pairs_in_tile(len(counts), len(x))
    n_tiles = (counts + size - 1) // size
    ends = jnp.cumsum(n_tiles, dtype=np.int32)
    at_once = len(x) // size + k  # Enough for one pair a row.

    def of_round(number: Array) -> Moments:
        tiles = number * at_once + jnp.arange(at_once, dtype=np.int32)
        owners = (tiles[:, None] >= ends[None, :-1]).sum(1, dtype=np.int32)
        first = (tiles - (ends - n_tiles)[owners]) * size
        n = first[:, None] + jnp.arange(size, dtype=np.int32)[None]
        rows = jax.vmap(pairs.row)(owners, n).clip(0, len(x) - 1)
        own = jnp.where(n < counts[owners, None], weigh(owners, rows), 0)
        found = take(frame, owners).moments(x[rows].mT, own)
        # A scatter would add them in no fixed order.
        members = jax.nn.one_hot(owners, k, dtype=x.dtype)
        return jax.tree.map(lambda a: linalg.einsum("tk,t...->k...", members, a), found)

    nothing = optax.tree.zeros_like(jax.eval_shape(of_round, ends[0]))
    add = lambda number, total: optax.tree.add(total, of_round(number))
    return lax.fori_loop(np.int32(0), (ends[-1] + at_once - 1) // at_once, add, nothing)
