"""Ways to do the arithmetic on one tile of rows.

`ByProducts` serves a group of components at a time, by a library's products. The others serve them
singly, in elementwise loops alone, so that `fusion.as_one_kernel` can hold the whole pass. They
also skip the zeros of a triangular factor, and half of a symmetric scatter.

Whitened sums whiten a tile again. To keep the residuals behind each Δ² would take a copy of the
tile for every component, and those would leave the cache.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gaussjax.core import linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.fusion import largest_in_registers, stored, sum_in_registers, sums_in_registers
from gaussjax.core.numerics import exp_relative, exp_relative_quickly, least_along_rows
from gaussjax.core.pytree import pick
from gaussjax.covariance import whitening
from gaussjax.data.rows import Rows
from gaussjax.data.statistics import Moments
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels import features
from gaussjax.em.kernels.interface import Frame


@dataclass
class Tile:
    """A tile's rows, and what the ways that serve components singly have in common.

    A way's `sums` may be in a form of its own, until the pass ends.
    """

    x: Any
    weights: Float[Array, " c"]
    always: Any = True  # As for `stored`.

    singly: ClassVar[bool] = True

    @staticmethod
    def size(rows: Rows, k: int, dense: bool) -> int:
        """How many of these rows make a tile."""
        return machine.singly_rows(rows.x.shape[1], rows.x.dtype.itemsize, dense)

    @classmethod
    def at(cls, x: Float[Array, "t d c"], weights: Float[Array, "t c"], number: Array) -> Self:
        return cls(*stored(number >= 0, lambda: pick((x, weights), number)), number >= 0)

    def squared_distance(self, terms: Terms) -> Float[Array, "g c"]:
        raise NotImplementedError

    def sums(self, frame: Frame, shares: Float[Array, "g c"]) -> Any:
        raise NotImplementedError

    def kept(self, compute: Callable[[], Array]) -> Array:
        """`compute()`, for a value that several loops read."""
        return stored(self.always, compute)

    def relative(self, log_joint: Float[Array, "g c"], peak: Float[Array, " c"]) -> Array:
        return exp_relative_quickly(self.always, log_joint, peak)

    def weighted_sum(self, values: Float[Array, "g c"]) -> Float[Array, " g"]:
        return sum_in_registers(values * self.weights[None])

    @staticmethod
    def least(values: Float[Array, "*g c"]) -> Float[Array, " *g"]:
        return -largest_in_registers(-values)

    @staticmethod
    def strongest(values: Float[Array, " n"], count: int) -> tuple[Array, Int[Array, " count"]]:
        """`lax.top_k`, which for one value needs no library."""
        top, places = largest_in_registers(values), jnp.arange(len(values), dtype=np.float32)
        place = largest_in_registers(jnp.where(values == top, places, 0))
        return top[None], place.astype(np.int32)[None]

    @staticmethod
    def no_sums(frame: Frame) -> Any:
        zeros = jnp.zeros_like(frame.origins)
        return Moments(zeros[:, 0], zeros, linalg.embed(zeros) if frame.dense else zeros)

    @staticmethod
    def as_moments(sums: Any, frame: Frame) -> Moments:
        return sums


class ByProducts(Tile):
    """For any rows, in any program."""

    singly = False

    @staticmethod
    def size(rows: Rows, k: int, dense: bool) -> int:
        return rows.chunk_size or machine.tile_rows(rows.x.shape[1], k)

    @classmethod
    def at(cls, x: Float[Array, "t d c"], weights: Float[Array, "t c"], number: Array) -> Self:
        return cls(*pick((x, weights), number))

    def squared_distance(self, terms: Terms) -> Float[Array, "g c"]:
        return terms.squared_distance(self.x)

    def sums(self, frame: Frame, shares: Float[Array, "g c"]) -> Moments:
        return frame.moments(self.x[None], shares)

    def kept(self, compute: Callable[[], Array]) -> Array:
        return compute()

    def relative(self, log_joint: Float[Array, "g c"], peak: Float[Array, " c"]) -> Array:
        return exp_relative(log_joint, peak)

    def weighted_sum(self, values: Float[Array, "g c"]) -> Float[Array, " g"]:
        return linalg.matvec(values, self.weights)

    @staticmethod
    def least(values: Float[Array, "*g c"]) -> Float[Array, " *g"]:
        return least_along_rows(values)

    @staticmethod
    def strongest(values: Float[Array, " n"], count: int) -> tuple[Array, Int[Array, " count"]]:
        return lax.top_k(values, count)


class ByColumns(Tile):
    """For narrow rows, with an array for each column. Its sums are those of φ."""

    @classmethod
    def at(cls, x: Float[Array, "t d c"], weights: Float[Array, "t c"], number: Array) -> Self:
        read = lambda: (jnp.split(pick(x, number), x.shape[1]), pick(weights, number))
        return cls(*stored(number >= 0, read), number >= 0)

    def squared_distance(self, terms: Terms) -> Float[Array, "1 c"]:
        given = terms.whiten, self.x, terms.means
        return self.kept(lambda: whitening.elementwise_distance(*given))

    def sums(self, frame: Frame, shares: Float[Array, "1 c"]) -> Float[Array, "1 f"]:
        found = features.summed(frame.dense, shares, frame.each_residual(self.always, self.x))
        return self.kept(lambda: found).T  # Otherwise they would be added in one by one.

    @staticmethod
    def no_sums(frame: Frame) -> Float[Array, "k f"]:
        k, d = frame.origins.shape
        return jnp.zeros((k, features.count(d, frame.dense)), frame.origins.dtype)

    @staticmethod
    def as_moments(sums: Float[Array, "k f"], frame: Frame) -> Moments:
        return features.as_moments(sums.T, frame.origins.shape[1], frame.dense)


class ByBands(Tile):
    """For wide rows and diagonal covariances. Its sums are those of φ for each band of columns."""

    def squared_distance(self, terms: Any) -> Float[Array, "1 c"]:
        return self.kept(lambda: terms.whiten.by_bands(self.x[None], terms.means))

    def sums(self, frame: Frame, shares: Float[Array, "1 c"]) -> Float[Array, "1 b f"]:
        def of_band(first: Int[Array, ""]) -> Float[Array, " f"]:
            numbers = [first + i for i in range(machine.BAND_COLUMNS)]
            residuals = [pick(self.x, n)[None] - pick(frame.origins[0], n) for n in numbers]
            return features.summed(False, shares, residuals)[:, 0]

        return lax.map(of_band, jnp.asarray(_runs(len(self.x), machine.BAND_COLUMNS)[0]))[None]

    @staticmethod
    def no_sums(frame: Frame) -> Float[Array, "k b f"]:
        (k, d), size = frame.origins.shape, features.count(machine.BAND_COLUMNS, False)
        return jnp.zeros((k, -(-d // machine.BAND_COLUMNS), size), frame.origins.dtype)

    @staticmethod
    def as_moments(sums: Float[Array, "k b f"], frame: Frame) -> Moments:
        _, band, within = _runs(frame.origins.shape[1], width := machine.BAND_COLUMNS)
        return Moments(sums[:, 0, 0], sums[:, band, 1 + within], sums[:, band, 1 + width + within])


class ByPanels(Tile):
    """For wide rows and full covariances, a few columns at a time. Its scatter is in blocks."""

    def squared_distance(self, terms: Any) -> Float[Array, "1 c"]:
        squares = lambda panel: whitening.squared_length(jnp.split(panel, len(panel)))
        panels = partial(self._whitened, terms.whiten.matrix[0], terms.means[0])
        return self.kept(lambda: reduce(lax.add, map(squares, panels())))

    def _whitened(self, matrix: Float[Array, "d d"], origin: Float[Array, " d"]) -> list[Array]:
        """W (x − origin). Each panel of columns adds to its own entries and to all those below."""
        d, count = len(origin), -(-len(origin) // machine.PANEL_COLUMNS)

        def add_panel(a: int, b: int, so_far: Array | None) -> Float[Array, "rest c"]:
            residuals = self.kept(lambda: self.x[a:b] - origin[a:b, None])
            entries, columns = jnp.split(matrix[a:, a:b], b - a, 1), jnp.split(residuals, b - a)
            part = reduce(lax.add, map(lax.mul, entries, columns))
            return part if so_far is None else so_far[a - d :] + part

        panels, so_far = [], None
        for a, b in itertools.pairwise(d * i // count for i in range(count + 1)):
            so_far = self.kept(partial(add_panel, a, b, so_far))
            panels.append(so_far[: b - a])
        return panels

    def sums(self, frame: Any, shares: Float[Array, "1 c"]) -> Moments:
        origin = frame.origins[0]

        def measure() -> Float[Array, "d c"]:
            if not frame.whiten:
                return self.x - origin[:, None]
            return jnp.concatenate(self._whitened(frame.whiten.matrix[0], origin))

        residuals = self.kept(measure)

        def of_block(corner: Int[Array, "2"]) -> Float[Array, " s"]:
            down, across = (
                [pick(residuals, first + i) for i in range(machine.PANEL_BLOCK)] for first in corner
            )
            return jnp.stack(sums_in_registers([shares[0] * a * b for a in down for b in across]))

        second = lax.map(of_block, jnp.asarray(_blocks(len(origin))[0]))
        return Moments(
            sum_in_registers(shares),
            sum_in_registers(residuals * shares)[None],
            second.reshape(1, -1),
        )

    @staticmethod
    def no_sums(frame: Frame) -> Moments:
        zeros = jnp.zeros_like(frame.origins)
        size = len(_blocks(zeros.shape[1])[0]) * machine.PANEL_BLOCK**2
        return Moments(zeros[:, 0], zeros, jnp.zeros((len(zeros), size), zeros.dtype))

    @staticmethod
    def as_moments(sums: Moments, frame: Frame) -> Moments:
        return Moments(sums.count, sums.first, sums.second[:, _blocks(sums.first.shape[1])[1]])


def _runs(d: int, size: int) -> tuple[Int[np.ndarray, " b"], np.ndarray, np.ndarray]:
    """The starts of runs that cover `d` columns, and each column's run and place in it."""
    starts = np.minimum(np.arange(0, d, size, dtype=np.int32), d - size)  # The last may overlap.
    run = np.arange(d) // size
    return starts, run, np.arange(d) - starts[run]


def _blocks(d: int) -> tuple[Int[np.ndarray, "b 2"], Int[np.ndarray, "d d"]]:
    """The corners of square blocks that cover half a symmetric matrix, and each entry's place."""
    starts, block, within = _runs(d, side := machine.PANEL_BLOCK)
    pairs, numbers = linalg.triangle(len(starts))
    places = np.triu((numbers[np.ix_(block, block)] * side + within[:, None]) * side + within)
    return starts[np.transpose(pairs)], np.maximum(places, places.T)
