"""Partitions of the sample for EM to start from, by k-means in one of several views of it."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose
from gaussjax.covariance.structures import Structure
from gaussjax.data.rows import Rows
from gaussjax.em.floor import Floor
from gaussjax.search.chance import Chance

Labels = Int[Array, " m"]
Centres = Float[Array, "k d"]

_MOST_LLOYD_STEPS = 10

# Seeds are placed in at most this many rounds, and so for a larger K several at a time.
_MOST_ROUNDS = 128

# A row's loneliness is its squared distance to this nearest among this many rows, counted from 0.
_NEIGHBOUR, _LANDMARKS = 3, 256

# Coordinates are cut off here, so that their squares can be summed.
_FARTHEST = 1e15


class Points(NamedTuple):
    """The sample as k-means sees it.

    Attributes:
        x: The rows as columns, with gaps at their column's mean.
        cells: Which values are observed, if any is not.
        weights: Those of the rows.
        known: Their labels, if any were given.
    """

    x: Float[Array, "d m"]
    cells: Bool[Array, "d m"] | None
    weights: Float[Array, " m"]
    known: Labels | None

    @staticmethod
    def of(sample: Rows) -> tuple["Points", Float[Array, " d"]]:
        """Also the origin that they are measured from, which is one of the rows."""
        xp, weights = namespace(sample.x), sample.counted
        cells, x = ~xp.isnan(sample.x.T) if sample.missing else None, sample.x.T
        points = Points(xp.nan_to_num(x), cells, weights, sample.labels)
        x = x if cells is None else xp.where(cells, x, points.average(points.x)[:, None])
        # Differences from a row are exact, where those from the mean of far values would round.
        origin = x[:, (weights > 0).argmax()]
        return points._replace(x=xp.where(weights[None] > 0, x - origin[:, None], 0)), origin

    def average(self, values: Float[Array, "d m"]) -> Float[Array, " d"]:
        return self.means(values, self.weights[None])[0]

    def means(self, values: Float[Array, "d m"], members: Float[Array, "k m"]) -> Centres:
        if self.cells is None:
            return safe_divide(linalg.matmul(members, values.T), members.sum(1, keepdims=True))
        cells = self.cells.T.astype(values.dtype)
        return safe_divide(linalg.matmul(members, values.T * cells), linalg.matmul(members, cells))

    def members(self, labels: Labels, k: int) -> Float[Array, "k m"]:
        xp = namespace(self.x)
        return xp.where(
            labels[None] == xp.arange(k, dtype=np.int32)[:, None], self.weights[None], 0
        )

    def keep_known(self, labels: Labels) -> Labels:
        return (
            labels
            if self.known is None
            else namespace(labels).where(self.known >= 0, self.known, labels)
        )

    def scaled(self, scales: Float[Array, " d"]) -> "Points":
        return self._replace(x=(self.x / scales[:, None]).clip(-_FARTHEST, _FARTHEST))

    def without_strays(self, scales: Float[Array, " d"]) -> "Points":
        """With little weight on the rows that lie further from their neighbours than most do."""
        xp, seen, count = namespace(self.x), self.scaled(scales), min(_LANDMARKS, len(self.weights))
        spaced = (xp.arange(count, dtype=scales.dtype) + 0.5) / count
        landmarks = self.pick(xp.ones_like(self.weights), spaced)
        rank = min(_NEIGHBOUR, count - 1)
        lonely = xp.partition(seen.distances(seen.x.T[landmarks]), rank, axis=0)[rank]
        usual = xp.maximum(xp.median(lonely[landmarks]), 1 / count**2)
        return self._replace(weights=self.weights * usual / xp.maximum(lonely, usual))

    def distances(self, centres: Centres) -> Float[Array, "k m"]:
        """Squared, and over the values that are observed."""
        return self.ruler()(centres)

    def ruler(self) -> Callable[[Centres], Float[Array, "k m"]]:
        """`distances`, with the work that concerns only the rows done once."""
        if namespace(self.x) is not np:
            gaps = lambda centre: (self.x - centre[:, None]) ** 2
            masked = gaps if self.cells is None else lambda centre: gaps(centre) * self.cells
            one = lambda centre: masked(centre).sum(0)
            few_at_a_time = lambda centres: lax.map(one, centres, batch_size=4)
            return partial(lax.platform_dependent, cpu=few_at_a_time, default=jax.vmap(one))
        # NumPy has float64 to spare for what cancels in a product.
        x, complete = self.x.astype(np.float64), self.cells is None
        cells = np.ones((1, x.shape[1])) if self.cells is None else self.cells
        x = x if complete else x * cells
        lifted = np.vstack([-2 * x, cells, (x * x).sum(0)])

        def measure(centres: Centres) -> Array:
            c = centres.astype(np.float64)
            squares = (c * c).sum(1, keepdims=True) if complete else c * c
            found = np.hstack([c, squares, np.ones((len(c), 1))]) @ lifted
            return np.maximum(found, 0, dtype=self.x.dtype)

        return measure

    def pick(self, odds: Float[Array, " m"], uniform: Float[Array, " n"]) -> Int[Array, " n"]:
        """Rows, drawn in proportion to weight · odds."""
        xp = namespace(self.x)
        total = xp.cumsum(odds * self.weights)
        return (total[None] < uniform[:, None] * total[-1]).sum(1, dtype=np.int32)


class Views(NamedTuple):
    """Ways to scale the columns, since none suits all data. All are the same in any units.

    None scales a column by less than its cell, or one step of a flag would look like a gulf.

    Attributes:
        local: By each column's local spread, which outliers and far clusters cannot inflate.
        standard: By its standard deviation.
        whitening: Decorrelates the standard view, which tells parallel cigars apart.
    """

    local: Float[Array, " d"]
    standard: Float[Array, " d"]
    whitening: Float[Array, "d d"] | None

    @staticmethod
    def of(points: Points, floor: Floor, structure: Structure) -> "Views":
        xp, cell = namespace(points.x), floor.cell_width
        centred = points.x - points.average(points.x)[:, None]
        size = xp.maximum(abs(centred).max(1), floor.spread)
        standard = xp.maximum(size * points.average((centred / size[:, None]) ** 2) ** 0.5, cell)
        local, whitening = xp.maximum(floor.spread, cell), None
        if structure.dense:
            shares = safe_divide(points.weights, points.weights.sum())
            correlation = linalg.gram(centred / standard[:, None] * shares[None] ** 0.5)
            ridge = 1e-4 * math.sqrt(len(size)) + (cell / standard) ** 2
            whitening = linalg.invert_lower(linalg.cholesky(correlation + linalg.embed(ridge)))
        return Views(local, standard, whitening)


def _offloaded(*static: int) -> Callable:
    """Gives a function of some points, and of K or K centres, to an accelerator if that pays."""

    def decorate(function: Callable) -> Callable:
        compiled = control.piece(*static)(function)

        @wraps(function)
        def call(points: Points, centres: Any, *rest: Any) -> Any:
            work = points.x.size * (centres if isinstance(centres, int) else len(centres))
            is_heavy = work > machine.MOST_FOR_NUMPY and not machine.is_cpu()
            return (compiled if is_heavy else function)(points, centres, *rest)

        return call

    return decorate


@_offloaded(1)
def seeds(
    points: Points, k: int, chance: Chance, given: tuple[Centres, Bool[Array, " k"]] | None = None
) -> Centres:
    """Greedy k-means++: each centre is the best of a few rows, drawn far from the centres so far.

    `given` is some centres, and which of them are to stay.
    """
    xp, dtype = namespace(points.x), points.x.dtype
    # The last clusters to get a seed hold few of the rows, and so take more tries to find.
    uniform = chance.uniform((k, 2 + 2 * math.ceil(math.log(k))), dtype)
    centres, placed = given or (xp.zeros((k, len(points.x)), dtype), xp.zeros(k, bool))
    nearest, distances = xp.full_like(points.weights, np.inf), points.ruler()
    if points.known is not None:  # Labels place their own centres, and the rest avoid them.
        members = points.members(points.known, k)
        centres, placed = (
            choose(members.any(1), points.means(points.x, members), centres),
            placed | members.any(1),
        )
    if given is not None or points.known is not None:
        nearest = xp.where(placed[:, None], distances(centres), np.inf).min(0)

    rounds = min(k, _MOST_ROUNDS)
    each, numbers = -(-k // rounds), xp.arange(k, dtype=np.int32)

    def add_seeds(i: Any, state: tuple[Centres, Array]) -> tuple[Centres, Array]:
        centres, nearest = state
        own, is_first = i + rounds * xp.arange(each, dtype=np.int32), xp.isinf(nearest[0])
        wanted, own = (own < k) & ~placed[own % k], own % k
        tries = points.x.T[points.pick(xp.where(is_first, 1, nearest), uniform[own].ravel())]
        reduced = xp.minimum(distances(tries), nearest[None])
        costs = linalg.matvec(reduced, points.weights).reshape(each, -1)
        best = xp.where(is_first, 0, costs.argmin(1)) + costs.shape[1] * xp.arange(each)
        new = choose((numbers % rounds == i) & ~placed, tries[best][numbers // rounds], centres)
        return new, xp.where(wanted[:, None], reduced[best], nearest[None]).min(0)

    return control.fori_loop(rounds, add_seeds, (centres, nearest))[0]


@_offloaded()
def lloyd(points: Points, centres: Centres) -> Labels:
    """Gives each row its nearest centre and moves each centre to its rows, until none changes."""
    xp, k, distances = namespace(points.x), len(centres), points.ruler()

    def improve(state: tuple) -> tuple:
        steps, _, old, centres = state
        labels = points.keep_known(distances(centres).argmin(0).astype(np.int32))
        members = points.members(labels, k)
        centres = choose(members.any(1), points.means(points.x, members), centres)
        return steps + 1, (labels != old).any(), labels, centres

    first = (np.int32(0), np.True_, xp.full(len(points.weights), -1, np.int32), centres)
    return control.while_loop(lambda s: s[1] & (s[0] < _MOST_LLOYD_STEPS), improve, first)[2]
