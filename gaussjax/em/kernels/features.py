"""φ(x) = (1, x, x xᵀ), whose weighted sums are a component's moments. Squares serve a diagonal."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core import linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.fusion import sums_in_registers
from gaussjax.data.statistics import Moments


def count(d: int, dense: bool) -> int:
    """The length of φ."""
    return 1 + d + (d * (d + 1) // 2 if dense else d)


def _factors(d: int, dense: bool) -> tuple[np.ndarray, np.ndarray]:
    """The two entries of (1, x) whose product is each feature."""
    if dense:
        return linalg.triangle(d + 1)[0]
    return np.r_[np.zeros(d + 1, int), 1 : d + 1], np.r_[: d + 1, 1 : d + 1]


def of(y: Float[Array, "d c"], dense: bool, part: slice = slice(None)) -> Float[Array, "f c"]:
    """This part of φ for each column: 1, its values, and their products or else their squares."""
    y = jnp.vstack([jnp.ones_like(y[:1]), y])

    def by_gathers(y: Array) -> Array:
        i, j = _factors(len(y) - 1, dense)
        return y[i[part]] * y[j[part]]

    def by_slices(y: Array) -> Array:
        """Without the barrier, an accelerator would transpose the rows anew for each product."""
        y = lax.optimization_barrier(y)
        products = [y[i : i + 1] * y[i:] for i in range(1, len(y))] if dense else [y[1:] ** 2]
        return jnp.vstack([y, *products])[part]

    return by_gathers(y) if machine.is_cpu() else by_slices(y)


def weighted(dense: bool, weights: Array, columns: list[Array]) -> list[Array]:
    """w φ(x), with an array for each column and for each feature."""
    first = [weights, *(weights * column for column in columns)]
    pairs = zip(*_factors(len(columns), dense), strict=True)
    return [first[i] * columns[j - 1] if i else first[j] for i, j in pairs]


def summed(dense: bool, weights: Float[Array, "k c"], columns: list[Array]) -> Float[Array, "f k"]:
    """Σ w φ(x), a square block of x xᵀ at a time, so that each column is read for several sums."""
    terms, size = weighted(dense, weights, columns), len(columns) + 1
    n_sides = math.ceil(size / machine.register_block(dense))
    i, j = (factor * n_sides // size for factor in _factors(len(columns), dense))
    blocks, found = i * n_sides * dense + j, {}
    for block in np.unique(blocks):
        numbers = np.flatnonzero(blocks == block)
        found |= zip(numbers, sums_in_registers([terms[n] for n in numbers]), strict=True)
    return jnp.stack([found[n] for n in range(len(terms))])


def as_moments(sums: Float[Array, "f k"], d: int, dense: bool) -> Moments:
    """Each component's weighted sum of φ, as its moments about the centre."""
    second = sums.T[:, d + 1 :]
    return Moments(
        sums[0], sums[1 : d + 1].T, second[:, linalg.triangle(d)[1]] if dense else second
    )
