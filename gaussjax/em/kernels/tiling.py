"""Rows sorted into tiles that are much alike, and bounds on Δ from each tile to each component.

The bounds are rigorous, and cheap to keep as the model moves (after Elkan, 2003). A sort that has
gone stale therefore costs time, and never accuracy.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array, gather, namespace
from gaussjax.core.numerics import largest, least_along_rows
from gaussjax.core.pytree import take
from gaussjax.core.threads import map_in_order
from gaussjax.covariance.storage import Independent
from gaussjax.data import blocks, repeats
from gaussjax.data.rows import Rows
from gaussjax.data.statistics import Moments
from gaussjax.distributions import queries
from gaussjax.distributions.log_joint import Terms
from gaussjax.distributions.observation import Observation
from gaussjax.em.kernels.arithmetic import ByBands, ByColumns, ByPanels, ByProducts, Tile

# With more rows than this, their numbers would leave too few of a key's 31 bits for its place.
_MOST_PACKED = 1 << 22


class Tiles(NamedTuple):
    """A block of tiles. Padding repeats a real row with no weight, so no bound need mask it."""

    x: Float[Array, "t d c"]
    weights: Float[Array, "t c"]
    centres: Float[Array, "t d"]
    half_widths: Float[Array, "t d"]  # Of the box around the rows.
    moments: Moments  # About the centres.
    nearest: Float[Array, "t k"]  # At most the least Δ from each component to the tile's rows.


def way_for(rows: Rows, dense: bool) -> type[Tile]:
    """The fastest arithmetic for tiles of these rows."""
    d = rows.x.shape[1]
    if rows.chunk_size is not None or not machine.sums_in_registers(control.is_plain()):
        return ByProducts
    if d <= machine.MOST_UNROLLED_COLUMNS:
        return ByColumns
    if not dense:
        return ByBands
    return ByPanels if d <= machine.MOST_PANEL_COLUMNS else ByProducts


def arrange(terms: Terms, data: blocks.Data, dense: bool) -> list[Tiles]:
    """Sorts the rows by their best component, and then by how far they lie from it."""
    if not control.is_plain():  # A plain run has merged them already.
        data = repeats.merged_and_padded(blocks.source(data)) or data
    rows, k = blocks.source(data), len(terms.means)
    size, terms = way_for(rows, dense).size(rows, k, dense), control.fetched(terms)
    xp = namespace(terms.means)
    # A tile may span two components, so those that are neighbours in the order should be near.
    spread = terms.means.var(0) / terms.scale.variances.mean(0)
    terms = take(terms, xp.argsort(terms.means[:, spread.argmax()]))
    order = _sorted(terms, data)
    counted = None if rows.weights is None and rows.length is None else rows.counted
    n_live = len(rows) if counted is None else xp.count_nonzero(counted).astype(np.int32)

    def block_of(tiles: Int[Array, " t"]) -> Tiles:
        ranks = tiles[:, None] * size + xp.arange(size, dtype=tiles.dtype)[None]
        picks = gather(order, xp.minimum(ranks, n_live - 1))
        weights = None if counted is None else gather(counted, picks)
        lengths = (n_live - tiles * size).clip(0, size).astype(np.int32)
        return _describe(gather(rows.x, picks), weights, lengths, k, dense)

    if isinstance(data, Rows):
        return [block_of(xp.arange(math.ceil(len(rows) / size), dtype=np.int32))]
    # Tiles differ in cost, so each round of them is dealt out. It is shuffled, or with clusters of
    # equal size one block could get every tile that spans two.
    room, n_blocks = len(data.like) // size + 1, len(list(data.parts))
    rounds = np.arange(room * n_blocks).reshape(room, n_blocks)
    return list(map_in_order(block_of, np.random.default_rng(0).permuted(rounds, axis=1).T))


def _place(log_joint: Float[Array, "k c"], observed: Observation) -> Float[Array, " c"]:
    """The best component's number, plus a fraction that grows with the distance from it."""
    best = queries.predict(log_joint, observed).astype(log_joint.dtype)
    is_best = log_joint == largest(log_joint)[None]
    distance = largest(jnp.where(is_best, observed.squared_distance, 0))
    return jnp.maximum(best, 0) + 0.99 - 0.99 / (1 + distance / observed.size)


def _sorted(terms: Terms, data: blocks.Data) -> Int[Array, " n"]:
    """The order of the rows. Packed with its row's number, each key sorts much faster."""
    n, xp = len(blocks.source(data)), namespace(terms.means)
    bits = (n - 1).bit_length() * (n <= _MOST_PACKED)
    keys = blocks.joined(blocks.each(partial(_keys, terms, np.int32(bits)), data), data)
    if not bits:
        return xp.argsort(keys).astype(np.int32)
    keys |= xp.arange(n, dtype=np.int32)
    keys = xp.sort(keys)
    keys &= 2**bits - 1
    return keys


@control.piece(fetch=False, hot=True)
def _keys(terms: Terms, bits: Int[Array, ""], block: Rows) -> Int[Array, " n"]:
    """Each row's place, above this many bits of zeros. Rows that do not count come last."""
    places = jnp.nan_to_num(queries.of_block(_place, block, terms)) / len(terms.means)
    last = (1 << jnp.minimum(31 - bits, 20)) - 1
    levels = (places * (last - 1).astype(places.dtype)).astype(np.int32)
    return jnp.where(block.counted != 0, levels, last) << bits


@control.piece(3, 4, fetch=False, hot=True)
def _describe(
    x: Float[Array, "t c d"],
    weights: Float[Array, "t c"] | None,
    lengths: Int[Array, " t"],
    k: int,
    dense: bool,
) -> Tiles:
    def of_tile(x: Array, weights: Array) -> tuple:
        low, high = least_along_rows(x), -least_along_rows(-x)
        centre = (low + high) / 2
        return centre, (high - low) / 2, Moments.of(x - centre[:, None], weights, dense)

    is_real = jnp.arange(x.shape[1], dtype=np.int32)[None] < lengths[:, None]
    weights = jnp.where(is_real, jnp.ones((), x.dtype) if weights is None else weights, 0)
    centres, half_widths, moments = jax.lax.map(lambda tile: of_tile(*tile), (x.mT, weights))
    return Tiles(x.mT, weights, centres, half_widths, moments, jnp.zeros((len(x), k), x.dtype))


class Drift(NamedTuple):
    """How a model has moved: for every row, the new Δ is at least `shrink` · the old − `shift`."""

    shrink: Float[Array, " k"]
    shift: Float[Array, " k"]
    change: Float[Array, " k"]  # At least the largest relative change in any variance.

    @staticmethod
    def between(old: Terms, new: Terms) -> "Drift":
        shift = new.whiten.squared_distance(old.means[..., None], new.means)[:, 0] ** 0.5
        if isinstance(new.scale, Independent):
            ratios = new.scale.pivots / old.scale.pivots
            return Drift(1 / ratios.max(1), shift, abs(ratios**2 - 1).max(1))
        # The changes are the eigenvalues of this, and its powers bound the largest.
        changes = linalg.gram(old.whiten(new.scale.root()))
        changes -= linalg.identity_like(changes)
        change = (linalg.gram(linalg.gram(changes)) ** 2).sum((1, 2)) ** (1 / 8)
        return Drift((1 + change) ** -0.5, shift, change)


def bounds(
    tiles: Tiles, terms: Terms, drift: Drift, to_centres: Float[Array, "k t"]
) -> tuple[Float[Array, "k t"], Float[Array, "k t"]]:
    """The least and the most Δ from each component to each tile's rows, given Δ² to its centre."""
    shrink, shift = drift.shrink[:, None], drift.shift[:, None]
    if isinstance(terms.scale, Independent):
        radius = linalg.matmul(terms.scale.precisions, tiles.half_widths.T**2)
    else:
        radius = jax.tree.map(jnp.abs, terms.whiten).squared_distance(
            tiles.half_widths.T[None], jnp.zeros_like(terms.means)
        )
    centre, radius = to_centres**0.5, radius**0.5
    nearest = jnp.fmax(jnp.fmax(shrink * tiles.nearest.T - shift, centre - radius), 0)
    return nearest, centre + radius
