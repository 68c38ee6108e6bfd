"""For real data, where a row belongs to only a few components: each tile meets only those.

A component is passed over if its density on the tile is provably under one rounding step of the
mixture's. What it loses is then under one rounding step of its own count, so the pass is exact.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Bool, Float, Int

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.fusion import as_one_kernel
from gaussjax.core.pytree import choose, pick, put
from gaussjax.core.threads import queue_in_order
from gaussjax.covariance.storage import Factors, Independent
from gaussjax.covariance.whitening import Scaling
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, chunk_at, for_chunks
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels import features, quadratic, tiling
from gaussjax.em.kernels.arithmetic import ByProducts, Tile
from gaussjax.em.kernels.interface import Expectation, Frame, Sums, crowding, sparse_expectation
from gaussjax.em.kernels.tile import Scratch, add_tile, claims
from gaussjax.em.kernels.tiling import Tiles

# A sort costs about as much as one pass with every component. It is repeated after this many
# passes' worth of work, so it never takes much of the time, however fast the model moves.
_WORK_BETWEEN_SORTS = 20

# A tile's own sums keep their digits only along directions that are at most this much thinner,
# in variance, than its columns.
_THINNEST = 1e3

# Sums about a tile's centre are trusted for a component whose variances last changed by less than
# this. Their rounding is bounded beside the old variances, and so is small beside the new.
_STEADY = 0.5

# Of a tile's several hundred rows, one lies about this many deviations out in any direction.
_TILE_REACH = 3


class Memory(NamedTuple):
    """What one pass leaves for the next."""

    tiles: list[Tiles]
    terms: Terms  # Those that the bounds hold for.
    work: Float[Array, ""] | float  # From the last sort up to it, in passes with every component.
    tried: Float[Array, ""] | float  # Its own pairs of a row and a component.


def suits(terms: Terms, frame: Frame, rows: Rows) -> bool:
    """Whether this kernel applies, and there is anything to pass over."""
    low_rank = isinstance(terms.scale, Factors) or frame.probe is not None
    same_shape = isinstance(terms.scale, Independent) != frame.dense
    plain = rows.complete and rows.labels is None and rows.mesh is None
    return terms.is_gaussian and plain and same_shape and not low_rank and len(terms.means) > 1


def leads(terms: Terms, frame: Frame, data: blocks.Data) -> bool:
    """Whether this kernel would beat the lane and quadratic ones.

    Inside a program it has one core, and the quadratic kernel has them all.
    """
    rows, (k, d) = blocks.like(data), terms.means.shape
    singly = control.is_plain() and tiling.way_for(rows, frame.dense).singly
    if not (singly and suits(terms, frame, rows) and _can_sort(terms, frame, data)):
        return False
    sums, (for_each_row, in_all) = k * features.count(d, frame.dense), machine.SUMS_WORTH_SORTING
    repays = sums > for_each_row and sums * len(blocks.source(data)) > in_all
    return repays and bool(crowding(terms, frame, _TILE_REACH) <= machine.CROWDED_TILES)


def _can_sort(terms: Terms, frame: Frame, data: blocks.Data) -> bool:
    """Whether all the rows are at hand, and a sorted copy of them is within the budget."""
    if isinstance(data, blocks.Blocks) and data.source is None:
        return False
    rows, (k, d) = blocks.source(data), terms.means.shape
    size = tiling.way_for(rows, frame.dense).size(rows, k, frame.dense)
    for_each_row = d + 1 + (k + d * d * frame.dense) / size
    return len(rows) * for_each_row * rows.x.dtype.itemsize <= machine.SORTED_COPY_BYTES


def init(terms: Terms, frame: Frame, data: blocks.Data) -> Memory | None:
    """A memory that is due for a sort, or None where there is to be no sorted copy."""
    if not _can_sort(terms, frame, data):
        return None
    if control.is_plain():
        return Memory([], terms, np.inf, 0.0)
    rows = blocks.source(data)
    tiles = jax.eval_shape(partial(tiling.arrange, dense=frame.dense), terms, rows)
    return Memory(optax.tree.zeros_like(tiles), terms, *jnp.array([np.inf, 0], rows.x.dtype))


def expect(
    terms: Terms, frame: Frame, data: blocks.Data, memory: Memory | None
) -> tuple[Expectation, Memory | None]:
    if memory is None:
        sums = blocks.summed(partial(_sums_as_they_lie, terms, frame), data)
        return sparse_expectation(sums, frame), None
    all_pairs = len(blocks.source(data)) * len(terms.means)
    work = memory.work + control.fetched(memory.tried) / all_pairs
    change = _Change.since(memory.terms, terms, frame, work < np.inf)
    sort = lambda: (tiling.arrange(terms, data, frame.dense), np.zeros((), terms.means.dtype))
    tiles, work = control.when(work > _WORK_BETWEEN_SORTS, sort, (memory.tiles, work))
    way = tiling.way_for(blocks.like(data), frame.dense)
    visit = partial(_sums_of_tiles, way, terms, frame, change)
    each = queue_in_order if control.is_plain() else map
    found, nearest = zip(*each(visit, tiles), strict=True)
    tiles = [block._replace(nearest=new) for block, new in zip(tiles, nearest, strict=True)]
    sums, tried = blocks.merged(found, blocks.add)
    return sparse_expectation(sums, frame), Memory(tiles, terms, work, tried)


class _Change(NamedTuple):
    """What a pass needs to know of each component, beyond its terms."""

    drift: tiling.Drift
    precisions: Float[Array, "k d"]
    may_own: Bool[Array, " k"]  # Whether a tile's stored sums can serve it.
    is_steady: Bool[Array, " k"]

    @staticmethod
    @control.piece(fetch=False)
    def since(old: Terms, terms: Terms, frame: Frame, has_moved: Any) -> "_Change":
        drift, precisions = tiling.Drift.between(old, terms), terms.scale.precisions
        thick = (precisions * terms.scale.variances).max(1) < _THINNEST
        first_attempt = (frame.origins == terms.means).all(1)
        steady = has_moved & first_attempt & (drift.change < _STEADY)
        return _Change(drift, precisions, thick & first_attempt, steady)


def _no_sums(way: type[Tile], frame: Frame) -> Sums:
    return Sums(way.no_sums(frame), jnp.zeros((), frame.origins.dtype))


@control.piece(0, fetch=False, hot=True)
def _sums_of_tiles(
    way: type[Tile], terms: Terms, frame: Frame, change: _Change, tiles: Tiles
) -> tuple[tuple[Sums, Float[Array, ""]], Float[Array, "t k"]]:
    """The sums with the pairs that were tried, and the new bounds."""
    (_, d, size), to_centres = tiles.x.shape, terms.squared_distance(tiles.centres.T)
    nearest, farthest = tiling.bounds(tiles, terms, change.drift, to_centres)
    contenders = claims(terms, frame, nearest) >= terms.at(farthest**2).max(0)[None]
    owns = contenders & change.may_own[:, None] & (contenders.sum(0) == 1)[None]
    contested = ~owns.any(0) & (tiles.moments.count > 0)
    numbers = jnp.flatnonzero(contested, size=len(contested))
    owned = control.when(
        owns.any(), lambda: _owned(terms, frame, tiles, owns), _no_sums(ByProducts, frame)
    )
    local, visit = None, partial(_visit, way)
    if way.singly:  # Batched, its updates would be scatters, which one kernel cannot hold.
        visit = sequential_vmap(partial(as_one_kernel, visit))
    elif not frame.dense or d <= machine.TINY_ROW:  # Otherwise the features cost too much.
        local = tiles.centres, _cancellation(terms, change, tiles, to_centres).T
    rows = tiles.x, tiles.weights
    found, nearest, tried = visit(terms, frame, rows, numbers, contested.sum(), nearest.T, local)
    sums = optax.tree.add(owned, found._replace(moments=way.as_moments(found.moments, frame)))
    return (sums, tried.astype(nearest.dtype) * size), nearest


def _visit(
    way: type[Tile],
    terms: Terms,
    frame: Frame,
    rows: tuple[Float[Array, "t d c"], Float[Array, "t c"]],
    numbers: Int[Array, " t"],
    count: Int[Array, ""],
    nearest: Float[Array, "t k"],
    local: Any,
) -> tuple[Sums, Float[Array, "t k"], Int[Array, ""]]:
    """The sums over the first `count` of these tiles, the new bounds, and the components tried."""

    def visit(i: Array, state: tuple) -> tuple:
        sums, scratch, nearest, tried = state
        number = pick(numbers, i)
        tile = way.at(*rows, number)
        own, near = pick((nearest, local), number)
        sums, scratch, own, count = add_tile(terms, frame, tile, own, sums, scratch, near)
        return sums, scratch, put(nearest, number, own), tried + count

    first = (_no_sums(way, frame), Scratch.of(way, frame, rows[1].shape[1]), nearest, jnp.int32(0))
    sums, _, nearest, tried = lax.fori_loop(0, count, visit, first)
    return sums, nearest, tried


def _cancellation(
    terms: Terms, change: _Change, tiles: Tiles, to_centres: Float[Array, "k t"]
) -> Float[Array, "k t"]:
    """`quadratic.cancellation` about each tile's centre, given Δ² to that."""
    if not isinstance(terms.scale, Independent):
        by_columns = Scaling(change.precisions**0.5)
        to_centres = by_columns.squared_distance(tiles.centres.T[None], terms.means)
    found = quadratic.cancellation(to_centres, terms.scale.variances, change.precisions)
    return jnp.where(change.is_steady[:, None], found, jnp.inf)


def _owned(terms: Terms, frame: Frame, tiles: Tiles, owns: Bool[Array, "k t"]) -> Sums:
    """A tile with one contender belongs to it whole, so its stored sums stand for its rows."""
    own = tiles.moments.about(terms.means[owns.argmax(0)] - tiles.centres)
    own = choose(owns.any(0), own, optax.tree.zeros_like(own))
    own = jax.tree.map(partial(linalg.einsum, "kt,t...->k...", owns.astype(own.count.dtype)), own)
    if frame.dense:
        distance = jnp.trace(terms.whiten(terms.whiten(own.second).mT), axis1=1, axis2=2)
    else:
        distance = terms.scale.trace_solve(own.second)
    peaks = jnp.where(own.count > 0, terms.at(jnp.zeros_like(own.count[:, None]))[:, 0], 0)
    return Sums(frame.adopt(own), (own.count * peaks - distance / 2).sum())


@control.piece(fetch=False, hot=True)
def _sums_as_they_lie(terms: Terms, frame: Frame, rows: Rows) -> Sums:
    """With no sort there are no bounds. The sums still leave out whoever takes no share."""
    size = min(ByProducts.size(rows, len(terms.means), frame.dense), len(rows))
    unknown = jnp.zeros_like(terms.offsets)

    def visit(number: Array, state: tuple[Sums, Scratch]) -> tuple[Sums, Scratch]:
        chunk, _ = chunk_at(rows, number, size)
        return add_tile(terms, frame, ByProducts(chunk.x.T, chunk.counted), unknown, *state)[:2]

    first = _no_sums(ByProducts, frame), Scratch.of(ByProducts, frame, size)
    return for_chunks(visit, first, rows, size)[0]
