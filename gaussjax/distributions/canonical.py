"""Marginals and conditionals in precision form, where some directions may be flat."""

import jax
import jax.numpy as jnp

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.covariance.storage import Indices, Matrix, Vector


def condition(
    form: tuple[Vector, Matrix], kept: Indices, given: Indices, values: Array
) -> tuple[Vector, Matrix]:
    """η_a − Λ_ab x_b, and Λ_aa."""
    information, rows = form[0][kept], form[1][kept]
    return information - linalg.matvec(rows[:, given], values), rows[:, kept]


@jax.jit
def sum_out(
    information: Vector, precision: Matrix, kept: Indices, dropped: Indices
) -> tuple[Vector, Matrix]:
    """The marginal in precision form, a coordinate at a time so that flat ones are skipped."""
    rounding = len(information) * jnp.finfo(precision.dtype).eps * linalg.diagonal(precision)

    def eliminate(both: tuple[Vector, Matrix], j: Array) -> tuple[tuple[Vector, Matrix], None]:
        information, precision = both
        column, flat = precision[j], precision[j, j] <= rounding[j]
        gain = jnp.where(flat, 0, column / jnp.where(flat, 1, column[j]))
        return (information - gain * information[j], precision - jnp.outer(gain, column)), None

    start = (information, linalg.symmetrise(precision))
    (information, precision), _ = jax.lax.scan(eliminate, start, jnp.asarray(dropped))
    # What is left of a flat coordinate is rounding, of either sign.
    flat = (linalg.diagonal(precision) <= rounding)[kept]
    precision = jnp.where(flat[:, None] | flat[None], 0, precision[kept][:, kept])
    return information[kept], linalg.symmetrise(precision)
