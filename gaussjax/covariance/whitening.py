"""The maps d ↦ W d, with WᵀW = Σ⁻¹, for each storage. Each is factored once, and is a pytree.

Vectors come as columns, (..., D, C), so that small D still fills the vector lanes.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from gaussjax.core import linalg, machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.pytree import pytree

Columns = Float[Array, "... d c"]


class Whitener:
    """d ↦ W d."""

    def __call__(self, d: Columns) -> Columns:
        raise NotImplementedError

    def squared_distance(self, x: Columns, means: Float[Array, "... d"]) -> Float[Array, "... c"]:
        """Δ² = |W (x − μ)|²."""
        return (self(x - means[..., None]) ** 2).sum(-2)

    def each(self, d: list[Array]) -> list[Array]:
        """W d, with an array for each column."""
        raise NotImplementedError


def _slices(array: Array, axis: int) -> list[Array]:
    return list(lax.split(array, [1] * array.shape[axis], axis % array.ndim))


def _columns(x: Columns) -> list[Array]:
    return [a[..., 0, :] for a in _slices(x, -2)]


def residuals(columns: list[Array], means: Float[Array, "... d"]) -> list[Array]:
    """One for each column, so that XLA fuses them into their sum and never stores them."""
    return [a - b for a, b in zip(columns, _slices(means, -1), strict=True)]


@pytree
class Triangular(Whitener):
    """W = L⁻¹."""

    matrix: Float[Array, "... d d"]

    def __call__(self, d: Columns) -> Columns:
        tiny = 0 < d.shape[-2] <= machine.TINY_ROW and d.ndim == self.matrix.ndim
        if not tiny or namespace(d, self.matrix) is np:
            return linalg.matmul(self.matrix, d)
        return reduce(jnp.add, map(jnp.multiply, _slices(self.matrix, -1), _slices(d, -2)))

    def squared_distance(self, x: Columns, means: Float[Array, "... d"]) -> Float[Array, "... c"]:
        narrow = 0 < x.shape[-2] <= machine.NARROW_ROW
        return _fused(self, x, means) if narrow else super().squared_distance(x, means)

    def each(self, d: list[Array]) -> list[Array]:
        size = len(d)
        entries = _slices(self.matrix.reshape(*self.matrix.shape[:-2], size * size), -1)
        row = lambda i: reduce(lax.add, map(lax.mul, entries[i * size :], d[: i + 1]))
        return [row(i) for i in range(size)]

    def term_by_term(self, x: Columns, means: Float[Array, "... d"]) -> Float[Array, "... c"]:
        return _once(_column_by_column(self, x, means))


@pytree
class Scaling(Whitener):
    """W = diag(1 / deviations)."""

    inverse: Float[Array, "... d"]

    def __call__(self, d: Columns) -> Columns:
        return self.inverse[..., None] * d

    def squared_distance(self, x: Columns, means: Float[Array, "... d"]) -> Float[Array, "... c"]:
        return _fused(self, x, means) if x.shape[-2] else super().squared_distance(x, means)

    def each(self, d: list[Array]) -> list[Array]:
        return list(map(lax.mul, _slices(self.inverse, -1), d))

    def term_by_term(self, x: Columns, means: Float[Array, "... d"]) -> Float[Array, "... c"]:
        size = x.shape[-2]
        if size <= machine.NARROW_ROW:
            return _once(_column_by_column(self, x, means))
        if x.shape[-1] <= machine.SMALL_CHUNK_ROWS:  # So few would not repay compiling the terms.
            return super().squared_distance(x, means)

        return lax.platform_dependent(
            cpu=lambda: self.by_bands(x, means),
            default=lambda: self._by_bands(x, means, machine.ACCELERATOR_TERMS, _launch_by_launch),
        )

    def by_bands(self, x: Columns, means: Float[Array, "... d"]) -> Float[Array, "... c"]:
        """Δ² in a CPU's elementwise loops, each of which takes a band of the columns."""
        return self._by_bands(x, means, machine.CPU_TERMS, _in_place)

    def _by_bands(self, x: Columns, means: Array, width: int, of_band: Callable) -> Array:
        def part(start: Array | int, count: int) -> Array:
            own = Scaling(_cut(self.inverse, start, count, -1))
            return of_band(own, x, start, _cut(means, start, count, -1))

        count = (x.shape[-2] - 1) // width
        rest = _once(part(count * width, x.shape[-2] - count * width))
        add = lambda i, total: total + part(i * width, width)
        if count == 1:  # XLA would unroll the loop, and fuse its one turn into each use.
            return _once(add(0, rest))
        return lax.fori_loop(0, count, add, rest) if count else rest


def _cut(array: Array, start: Array | int, count: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, count, axis, allow_negative_indices=False)


def squared_length(d: list[Array]) -> Array:
    return reduce(lax.add, map(lax.square, d))


def elementwise_distance(
    whiten: Whitener, columns: list[Array], means: Float[Array, "... d"]
) -> Float[Array, "... c"]:
    """Δ², from an array for each column."""
    return squared_length(whiten.each(residuals(columns, means)))


def _column_by_column(
    whiten: Triangular | Scaling, x: Columns, means: Array
) -> Float[Array, "... c"]:
    return elementwise_distance(whiten, _columns(x), means)


def _in_place(whiten: Scaling, x: Columns, start: Any, means: Array) -> Float[Array, "... c"]:
    """Δ² over the columns from `start` on. Were they cut out together, they would be copied."""
    columns = [_cut(x, start + i, 1, -2)[..., 0, :] for i in range(means.shape[-1])]
    return elementwise_distance(whiten, columns, means)


def _launch_by_launch(
    whiten: Scaling, x: Columns, start: Any, means: Array
) -> Float[Array, "... c"]:
    """The same for a GPU. XLA stores the terms of a longer sum, and compiles a reduction slowly."""
    total, inverse, x = jnp.zeros((), x.dtype), whiten.inverse, _cut(x, start, means.shape[-1], -2)
    for first in range(0, x.shape[-2], machine.LAUNCH_TERMS):
        own = slice(first, first + machine.LAUNCH_TERMS)
        terms = lax.square((x[..., own, :] - means[..., own, None]) * inverse[..., own, None])
        total = lax.optimization_barrier(reduce(jnp.add, jnp.unstack(terms, axis=-2), total))
    return total


@jax.custom_jvp
@jax.jit
def _fused(whiten: Triangular | Scaling, x: Columns, means: Array) -> Float[Array, "... c"]:
    """Δ² in one fused loop, where a product would store the whitened rows and read them again."""
    return whiten.term_by_term(x, means)


@_fused.defjvp
def _fused_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(Whitener.squared_distance, primals, tangents)


def _once(squares: Array) -> Array:
    """`squares` over 1. A CPU would compute a mere sum anew for each use, but not a quotient."""
    quotient = lambda: squares / jnp.maximum(-squares, 1)
    return lax.platform_dependent(cpu=quotient, default=lambda: squares)


@pytree
class Woodbury(Whitener):
    """For low rank, in time linear in D: a few columns first, and then the rest given those.

    Attributes:
        first: Those columns.
        whiten_first: Whitens them, to u.
        gain: Gives the expectation of every column from u.
        scale: One over the deviations of the other columns, and zero for the first.
        up: With `down`, makes I − up · down, a square root of the Woodbury identity.
    """

    first: Int[Array, "... b"]
    whiten_first: Float[Array, "... b b"]
    gain: Float[Array, "... d b"]
    scale: Scaling
    up: Float[Array, "... d r"]
    down: Float[Array, "... r d"]

    @property
    def places(self) -> Float[Array, "... d b"]:
        """The unit vectors along the first columns."""
        xp, (*batch, d, _) = namespace(self.gain), self.gain.shape
        numbers = xp.arange(d, dtype=np.int32).reshape(*[1] * len(batch), d, 1)
        return (numbers == self.first[..., None, :]).astype(self.gain.dtype)

    def __call__(self, d: Columns) -> Columns:
        u = linalg.matmul(self.whiten_first, linalg.matmul(self.places.mT, d))
        rest = self.scale(d - linalg.matmul(self.gain, u))
        xp = namespace(u)
        mixing, mixed = (self.places, -self.up), (u, linalg.matmul(self.down, rest))
        return rest + linalg.matmul(xp.concatenate(mixing, -1), xp.concatenate(mixed, -2))
