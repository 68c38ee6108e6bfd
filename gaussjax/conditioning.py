"""Marginals and conditionals over blocks of coordinates (B1 to B3), as functions of arrays.

`Gaussian`, `Canonical` and `Mixture` offer them as methods.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gaussjax import density
from gaussjax.core import inputs, linalg
from gaussjax.core.numerics import normalise, safe_log
from gaussjax.core.pytree import cast
from gaussjax.core.rows import Rows, map_rows
from gaussjax.storage import Cholesky, Indices, Matrix, Storage, Vector


def kept_block(indices: Any, size: int) -> tuple[Indices, Indices]:
    """Checks a marginal. Returns the coordinates kept, and those summed out."""
    kept, dropped = inputs.split_indices(indices, size)
    return _not_empty(kept), dropped


def _not_empty(kept: Indices) -> Indices:
    if len(kept) == 0:
        raise ValueError("No coordinate would be left. Keep at least one.")
    return kept


def given_block(indices: Any, values: Any, mean: Array) -> tuple[Indices, Indices, Array]:
    """Checks a condition. Returns the coordinates kept, those given, and their values."""
    given, kept = inputs.split_indices(indices, mean.shape[-1])
    values = inputs.points(values, np.empty(len(given), mean.dtype), "values")
    if inputs.has_missing(values, None):
        raise ValueError("values holds NaN. For rows with gaps, use impute or condition_on_mask.")
    return _not_empty(kept), given, values


def given_mask(observed: Any, values: Any, mean: Array) -> tuple[Array, Array]:
    """Checks a mask and its values, and broadcasts them together."""
    observed, values = jnp.asarray(observed), inputs.points(values, mean, "values")
    if observed.dtype != bool or observed.shape[-1:] != mean.shape[-1:]:
        raise ValueError(
            f"observed is {observed.dtype} with shape {observed.shape}. "
            f"Pass booleans of shape (..., {mean.shape[-1]})."
        )
    shape = jnp.broadcast_shapes(observed.shape, values.shape)
    return jnp.broadcast_to(observed, shape), jnp.broadcast_to(values, shape)


def on_block(
    mean: Vector, scale: Storage, kept: Indices, given: Indices, values: Array
) -> tuple[Vector, Storage]:
    """μ_a + Σ_ab Σ_bb⁻¹ (x_b − μ_b) (B2), and Σ_aa − Σ_ab Σ_bb⁻¹ Σ_ba (B3)."""
    gain, rest = scale.regress(kept, given)
    return mean[kept] + gain((values - mean[given])[:, None])[:, 0], rest


def on_mask(
    mean: Vector, scale: Storage, observed: Bool[Array, " d"], values: Vector
) -> tuple[Vector, Storage, Float[Array, ""]]:
    """`on_block` with fixed shapes, and the log-density of the values.

    It sorts the observed coordinates first, where the factor holds the conditional ready.
    """
    order = jnp.argsort(~observed, stable=True)
    back, first = jnp.argsort(order), observed[order]
    factor = scale.marginal(order).cholesky()
    residual = jnp.where(observed, values - mean, 0)[order]
    normals = jnp.where(first, linalg.matvec(linalg.invert_lower(factor), residual), 0)
    mean = jnp.where(observed, values, mean + linalg.matvec(factor, normals)[back])
    free = jnp.where(first[None], linalg.identity_like(factor), factor)[back][:, back]
    each = density.log_normal(1, 2 * jnp.log(linalg.diagonal(factor)), normals**2)
    return mean, Cholesky(free), jnp.where(first, each, 0).sum()


@jax.jit
def sum_out(
    information: Vector, precision: Matrix, kept: Indices, dropped: Indices
) -> tuple[Vector, Matrix]:
    """The marginal in precision form (B1), a coordinate at a time so that flat ones are skipped."""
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


@jax.jit
def regress(
    parameters: tuple[Float[Array, " k"], Float[Array, "k d"], Storage],
    kept: Indices,
    given: Indices,
    values: Float[Array, "... b"],
) -> tuple[Float[Array, "... a"], Float[Array, "... a a"]]:
    """The mean and covariance of a mixture's conditional (M8), for each row of values."""
    prior, means, scale = cast(parameters, values.dtype)
    rows = Rows(inputs.flatten_rows(values))
    gain, rest = scale.regress(kept, given)
    within = rest.dense()
    observe, floats_per_row = density.observer(means[:, given], scale.marginal(given), rows)

    def moments(chunk: Rows) -> tuple[Array, Array]:
        weights, _ = normalise(safe_log(prior)[:, None] + observe(chunk).log_density)
        each = means[:, kept, None] + gain(chunk.x.T[None] - means[:, given, None])
        mean = (weights[:, None] * each).sum(0)
        apart = each - mean[None]
        between = linalg.einsum("kic,kjc->cij", weights[:, None] * apart, apart)
        return mean.T, linalg.einsum("kc,kij->cij", weights, within) + between

    results = map_rows(moments, rows, floats_per_row + 3 * means.size + within[0].size)
    return jax.tree.map(lambda a: a.reshape(values.shape[:-1] + a.shape[1:]), results)
