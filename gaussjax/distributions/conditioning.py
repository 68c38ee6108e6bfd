"""Marginals and conditionals over blocks of coordinates, as functions of arrays.

`Gaussian`, `Canonical` and `Mixture` offer them as methods.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.batching import for_each_value
from gaussjax.core.naming import named
from gaussjax.core.numerics import normalise
from gaussjax.core.pytree import cast, is_concrete
from gaussjax.covariance.storage import Cholesky, Indices, Storage, Vector
from gaussjax.data import inputs
from gaussjax.data.columns import in_order, subset
from gaussjax.data.rows import Rows, map_rows
from gaussjax.data.space import Space
from gaussjax.distributions.batches import over_members, pair
from gaussjax.distributions.log_joint import Terms, log_normal

T = TypeVar("T")


def kept_block(indices: Any, space: Space) -> tuple[Indices, Indices]:
    """Checks a marginal. Returns the coordinates kept, and those summed out."""
    kept, dropped = inputs.split_indices(indices, space.like.shape[-1], space.names)
    return _not_empty(kept), dropped


def _not_empty(kept: Indices) -> Indices:
    if len(kept) == 0:
        raise ValueError("No coordinate would be left. Keep at least one.")
    return kept


def given_block(indices: Any, values: Any, space: Space) -> tuple[Indices, Indices, Array]:
    """Checks a condition. Returns the coordinates kept, those given, and their values."""
    given, kept = inputs.split_indices(indices, space.like.shape[-1], space.names)
    values = space.block(given).points(values, "values")
    if inputs.has_missing(values, None):
        raise ValueError("values holds NaN. For rows with gaps, use impute or condition_on_mask.")
    return _not_empty(kept), given, values


def on_each(condition: Callable, model: T, indices: Any, values: Any) -> T:
    """`condition(model, kept, given, values)`, for each row of values and member of a batch."""
    own: Any = model
    kept, given, values = given_block(indices, values, own.space)
    of_member = lambda member, values: for_each_value(condition, member, kept, given, values)
    found = over_members(of_member, model, pair(own.batch_shape, values))
    return named(found, subset(own.columns, kept))


def given_mask(observed: Any, values: Any, space: Space) -> tuple[Array, Array]:
    """Checks a mask and its values, and broadcasts them together."""
    observed = inputs.numeric(in_order(observed, space.names, "observed"), "observed")
    mean, values = space.like, space.points(values, "values")
    if observed.dtype != bool or observed.shape[-1:] != mean.shape[-1:]:
        raise ValueError(
            f"observed is {observed.dtype} with shape {observed.shape}. "
            f"Pass booleans of shape (..., {mean.shape[-1]})."
        )
    observed, values = jnp.broadcast_arrays(observed, values)
    if is_concrete((observed, values)) and np.isnan(np.asarray(values)[np.asarray(observed)]).any():
        raise ValueError("values has a gap where observed is true. Leave that out of observed.")
    return observed, values


def on_block(
    mean: Vector, scale: Storage, kept: Indices, given: Indices, values: Array
) -> tuple[Vector, Storage]:
    """μ_a + Σ_ab Σ_bb⁻¹ (x_b − μ_b), and Σ_aa − Σ_ab Σ_bb⁻¹ Σ_ba."""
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
    each = log_normal(1, 2 * jnp.log(linalg.diagonal(factor)), normals**2)
    return mean, Cholesky(free), jnp.where(first, each, 0).sum()


def on_noisy(
    mean: Vector, scale: Storage, x: Vector, noise: Array
) -> tuple[Vector, Storage, Float[Array, ""]]:
    """The true row, given `x` = it + noise, and the log-density of `x`. It conditions the joint."""
    d, observed, own = len(mean), ~jnp.isnan(x), scale.cholesky()
    noise = linalg.embed(noise) if noise.ndim == 1 else noise
    noise = linalg.cholesky(jnp.where(observed[:, None] & observed[None], noise, jnp.eye(d)))
    joint = Cholesky(jnp.block([[own, jnp.zeros_like(own)], [own, noise.astype(own.dtype)]]))
    given = jnp.append(jnp.zeros(d, bool), observed), jnp.tile(jnp.nan_to_num(x), 2)
    means, rest, log_evidence = on_mask(jnp.tile(mean, 2), joint, *given)
    return means[:d], Cholesky(rest.root()[:d, :d]), log_evidence


@jax.jit
def regress(
    parameters: tuple[Float[Array, " k"], Float[Array, "k d"], Storage],
    kept: Indices,
    given: Indices,
    values: Float[Array, "... b"],
) -> tuple[Float[Array, "... a"], Float[Array, "... a a"]]:
    """The mean and covariance of a mixture's conditional, for each row of values."""
    prior, means, scale = cast(parameters, values.dtype)
    rows = Rows(inputs.flatten_rows(values))
    gain, rest = scale.regress(kept, given)
    within = rest.dense()
    terms = Terms.of(prior, means[:, given], scale.marginal(given))

    def moments(chunk: Rows) -> tuple[Array, Array]:
        weights, _ = normalise(terms.at(terms.squared_distance(chunk.x.clip(*terms.reach()).T)))
        each = means[:, kept, None] + gain(chunk.x.T[None] - means[:, given, None])
        mean = (weights[:, None] * each).sum(0)
        apart = each - mean[None]
        between = linalg.einsum("kic,kjc->cij", weights[:, None] * apart, apart)
        return mean.T, linalg.einsum("kc,kij->cij", weights, within) + between

    results = map_rows(moments, rows, 6 * means.size + within[0].size)
    return jax.tree.map(lambda a: a.reshape(values.shape[:-1] + a.shape[1:]), results)
