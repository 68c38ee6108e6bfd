"""φ(x) = (1, x, x xᵀ), whose weighted sums are a component's moments. Squares serve a diagonal."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core import linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.data.statistics import Moments


def count(d: int, dense: bool) -> int:
    """The length of φ."""
    return 1 + d + (d * (d + 1) // 2 if dense else d)


def of(y: Float[Array, "d c"], dense: bool, part: slice = slice(None)) -> Float[Array, "f c"]:
    """This part of φ for each column: 1, its values, and their products or else their squares."""
    y = jnp.vstack([jnp.ones_like(y[:1]), y])

    def by_gathers(y: Array) -> Array:
        (i, j), _ = linalg.triangle(len(y) if dense else 0)
        if not dense:  # It has no pairs, and must not pay D² to list them.
            i, j = np.r_[np.zeros(len(y), int), 1 : len(y)], np.r_[: len(y), 1 : len(y)]
        return y[i[part]] * y[j[part]]

    def by_slices(y: Array) -> Array:
        """Without the barrier, an accelerator would transpose the rows anew for each product."""
        y = lax.optimization_barrier(y)
        products = [y[i : i + 1] * y[i:] for i in range(1, len(y))] if dense else [y[1:] ** 2]
        return jnp.vstack([y, *products])[part]

    return by_gathers(y) if machine.is_cpu() else by_slices(y)


def weighted(dense: bool, weights: Array, columns: list[Array]) -> list[Array]:
    """w φ(x), with an array for each column and for each feature."""
    first, numbers = [weights * column for column in columns], range(len(columns))
    pairs = zip(*(linalg.triangle(len(columns))[0] if dense else [numbers] * 2), strict=True)
    return [weights, *first, *(first[i] * columns[j] for i, j in pairs)]


def as_moments(sums: Float[Array, "f k"], d: int, dense: bool) -> Moments:
    """Each component's weighted sum of φ, as its moments about the centre."""
    second = sums.T[:, d + 1 :]
    return Moments(
        sums[0], sums[1 : d + 1].T, second[:, linalg.triangle(d)[1]] if dense else second
    )
