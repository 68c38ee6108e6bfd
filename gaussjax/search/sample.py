"""A weighted sample, drawn in one pass, on which `fit` measures its floor and searches."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose
from gaussjax.covariance.structures import Structure
from gaussjax.data import blocks
from gaussjax.data.rows import Rows
from gaussjax.search.chance import Chance

# The fewest rows in a sample, and the fewest for each component.
_LEAST, _LEAST_EACH = 2048, 48

# A row is favoured once its squared distance from the others is this many times the average.
_STANDS_OUT = 16

# The others are about this many, from all over its chunk.
_HAND = 4096

# A row whose label is known is worth this many others.
_LABELLED = 100


def capacity(k: int, d: int, structure: Structure) -> int:
    """Enough rows for the average component to have several times what it needs."""
    return max(_LEAST, k * max(_LEAST_EACH, 4 * structure.fewest_rows(d)))


class Reservoir(NamedTuple):
    """M slots. Row n competes for slot n mod M, and wins in proportion to weight · importance.

    The winner stands for its slot's stake over its own importance, which is unbiased. But a plain
    row that beats a favoured one would then weigh as hundreds. So none weighs more than its slot,
    and the plain rows share what that leaves over.
    """

    rows: Rows  # With 1 / importance for weights.
    priority: Float[Array, " m"]
    totals: Float[Array, "m 2"]  # Of weight · importance, and of weight.

    def merge(self, other: "Reservoir") -> "Reservoir":
        winners = choose(other.priority > self.priority, other, self)
        return winners._replace(totals=self.totals + other.totals)

    def sample(self, missing: bool) -> Rows:
        (stake, weight), plainness = self.totals.T, self.rows.counted
        own = namespace(weight).minimum(stake * plainness, weight)
        claims = own * plainness
        weights = own + (weight - own).sum() * safe_divide(claims, claims.sum())
        return replace(self.rows, weights=weights, missing=missing).silenced()


def _importance(chunk: Rows) -> Float[Array, " c"]:
    """Favours rows that stand out, so that rare far groups are not missed.

    The chunk is dealt into hands, and each is judged alone. A wild row then hides only one hand.
    """
    xp, (n, d) = namespace(chunk.x), chunk.x.shape
    n_hands = n // _HAND | 1
    dealt = lambda a: xp.pad(a, ((0, 0), (0, -n % n_hands))).reshape(d, -1, n_hands)
    x = chunk.x.T.copy()
    cells = ~xp.isnan(x) & (chunk.counted > 0)[None]
    x, cells = dealt(xp.where(cells, x, 0)), dealt(cells).astype(x.dtype)
    count = cells.sum(1, keepdims=True)
    apart = xp.abs(x - safe_divide(x.sum(1, keepdims=True), count)) * cells
    apart *= safe_divide(xp.ones_like(count), apart.max(1, keepdims=True))
    apart *= apart
    excess = (apart * safe_divide(count, apart.sum(1, keepdims=True))).max(0).ravel()[:n]
    excess = excess / _STANDS_OUT
    importance = 1 + excess * excess * excess
    if chunk.labels is None:
        return importance
    return xp.where(chunk.labels >= 0, _LABELLED * importance, importance)


@cache
def filler(size: int) -> Any:
    """The function that fills a reservoir of this size from one chunk."""

    def fill(chunk: Rows, first_row: Any, chance: Chance) -> Reservoir:
        xp, importance = namespace(chunk.x), _importance(chunk)
        stake = chunk.counted * importance
        numbers = first_row + xp.arange(len(chunk), dtype=np.int32)
        priority = stake / -xp.log(chance.at(numbers, stake.dtype))
        slots, shift = xp.arange(size, dtype=np.int32), first_row % size

        def by_slot(values: Array) -> Array:
            table = xp.concatenate([values, xp.zeros(-len(values) % size, values.dtype)])
            return table.reshape(-1, size)

        own = (slots - shift) % size
        winners = xp.minimum(
            by_slot(priority).argmax(0).astype(np.int32)[own] * size + own, len(chunk) - 1
        )
        kept = Rows(chunk.x, 1 / importance, chunk.noise, chunk.labels).map(lambda a: a[winners])
        totals = xp.stack([by_slot(stake).sum(0), by_slot(chunk.counted).sum(0)], 1)
        return Reservoir(kept, by_slot(priority).max(0)[own], totals[own])

    return fill


def draw(chance: Chance, data: blocks.Data, size: int) -> Rows:
    """At most `size` rows that stand for all. If there are no more than that, all of them."""
    first = blocks.like(data)
    rows = data.source if isinstance(data, blocks.Blocks) else first
    if rows is not None and isinstance(rows.x, np.ndarray):
        rows = rows.trimmed()
    if rows is not None and len(rows) <= size and rows.mesh is None:
        known = rows.labels is not None and not (rows.is_small and (rows.labels < 0).all())
        return Rows(
            rows.x, rows.weights, rows.noise, rows.labels if known else None, missing=rows.missing
        ).silenced()
    found = blocks.survey(filler(size), data, Reservoir.merge, chance, fewest=size)
    return found.sample(first.missing)
