"""A weighted subsample, drawn in one pass, on which `fit` sets its floor and searches."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose, pytree, take
from gaussjax.core.rows import Rows, fold_rows
from gaussjax.structures import Structure


def capacity(k: int, d: int, structure: Structure) -> int:
    """Enough rows for the average component to have several times what it needs."""
    return max(2048, k * max(32, 4 * structure.fewest_rows(d)))


@pytree
class Reservoir:
    """M slots. Row n competes for slot n mod M, and wins in proportion to weight · importance.

    The winner stands for its whole slot, so weighted sums over the sample are unbiased.
    """

    rows: Rows  # With 1 / importance for weights.
    priority: Float[Array, " m"]
    total: Float[Array, " m"]

    def merge(self, other: "Reservoir") -> "Reservoir":
        winners = choose(other.priority > self.priority, other, self)
        return replace(winners, total=self.total + other.total)

    def sample(self) -> Rows:
        """The winners, with those that count in front, so that padding changes no random choice."""
        weights = self.total * self.rows.counted
        rows = replace(
            self.rows, x=jnp.where(weights[:, None] > 0, self.rows.x, 0), weights=weights
        )
        return take(rows, jnp.argsort(weights <= 0, stable=True))


def _importance(chunk: Rows) -> Float[Array, " c"]:
    """Favours rows that stand out from their chunk, so that rare far groups are not missed."""
    x = chunk.x.T
    seen = ~jnp.isnan(x) & (chunk.counted > 0)[None]
    count = seen.astype(x.dtype).sum(1, keepdims=True)
    average = lambda a: safe_divide(jnp.where(seen, a, 0).sum(1, keepdims=True), count)
    apart = jnp.where(seen, jnp.abs(x - average(x)), 0)
    apart = safe_divide(apart, apart.max(1, keepdims=True)) ** 2
    importance = 1 + (safe_divide(apart, average(apart)).max(0) / 16) ** 3
    return importance if chunk.labels is None else jnp.where(chunk.labels >= 0, 100, 1) * importance


def draw(key: PRNGKeyArray, rows: Rows, size: int) -> Reservoir:
    """Fills `size` slots from the rows."""

    def fill(chunk: Rows, numbers: Array) -> Reservoir:
        importance = _importance(chunk)
        stake = chunk.counted * importance
        # Each row has its own random number, whatever the chunk or the device that it falls in.
        bits = jax.vmap(lambda n: jax.random.key_data(jax.random.fold_in(key, n))[0])(numbers)
        wait = -jnp.log((bits.astype(stake.dtype) + 1) / 2.0**32 * (1 - 2e-7))
        kept = Rows(
            chunk.x, 1 / importance, chunk.noise, chunk.labels, rows.missing, rows.chunk_size
        )

        def to_slots(a: Array) -> Array:
            padding = [(0, size - len(a))] + [(0, 0)] * (a.ndim - 1)
            return jnp.roll(jnp.pad(a, padding), numbers[0] % size, axis=0)

        return jax.tree.map(to_slots, Reservoir(kept, stake / wait, stake))

    return fold_rows(fill, replace(rows, chunk_size=size), 0, Reservoir.merge)


def subsample(key: PRNGKeyArray, rows: Rows, size: int) -> Rows:
    """At most `size` rows that stand for all. If there are no more than that, all of them."""
    if len(rows) <= size and rows.mesh is None:
        whole = Reservoir(
            replace(rows, weights=jnp.ones_like(rows.counted)), rows.counted, rows.counted
        )
        return whole.sample()
    return draw(key, rows, min(size, len(rows))).sample()
