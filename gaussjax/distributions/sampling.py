"""Samples of a mixture whose gradients reach every parameter, the weights included."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import ndtr
from jaxtyping import Float, Int, PRNGKeyArray

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.naming import nameless
from gaussjax.core.numerics import normalise, safe_divide, safe_log
from gaussjax.core.pytree import take
from gaussjax.data.rows import Rows, map_rows
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.log_joint import log_normal


@nameless(3)
def draw(
    key: PRNGKeyArray, weights: Float[Array, " k"], components: Gaussian, shape: tuple[int, ...]
) -> tuple[Float[Array, "... d"], Int[Array, "..."]]:
    """Rows and their components."""
    n, (k, d) = math.prod(shape), components.mean.shape
    label_key, normal_key = jax.random.split(key)
    labels = jax.random.choice(label_key, k, (n,), p=lax.stop_gradient(weights))
    normals = jax.random.normal(normal_key, (n, components.scale.n_normals), weights.dtype)

    def one(label: Any, z: Array) -> Array:
        g = take(components, label)
        return g.mean + g.scale.colour(z[:, None])[:, 0]

    floats_per_row = sum(leaf.size for leaf in jax.tree.leaves(components)) // k
    x = map_rows(
        lambda c: jax.vmap(one)(c.labels, c.x), Rows(normals, labels=labels), floats_per_row
    )
    x = x + _drift(weights, *lax.stop_gradient((components, x)))
    return x.reshape(*shape, d), labels.reshape(shape)


@jax.custom_jvp
def _drift(weights: Array, components: Gaussian, x: Array) -> Array:
    """Zero, with the derivative that moves the samples `x` as the weights change."""
    return jnp.zeros_like(x)


@partial(_drift.defjvp, symbolic_zeros=True)
def _drift_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    weights, components, x = primals
    zeros = jnp.zeros_like(x)
    if isinstance(tangents[0], SymbolicZero):
        return zeros, zeros
    factor = components.scale.cholesky()
    velocity = partial(_velocity, weights, components.mean, linalg.invert_lower(factor))
    relative = safe_divide(tangents[0], weights)
    move = lambda chunk: linalg.einsum("cdk,k->cd", jax.vmap(velocity)(chunk.x), relative)
    return zeros, map_rows(move, Rows(x), factor.size)


def _velocity(weights: Array, means: Array, whitening: Array, x: Array) -> Float[Array, "d k"]:
    """∂x/∂ ln π, holding still each coordinate's conditional quantile F_j(x_j | x_<j).

    Those quantiles are uniform whatever the weights, so this gradient is unbiased. F_j depends on
    x_≤j alone, so the implicit function theorem needs only a triangular solve.
    """

    def posterior(log_weights: Array, x: Array) -> tuple[Array, Array]:
        z = linalg.matvec(whitening, x[None] - means)
        each = log_normal(1, -2 * jnp.log(linalg.diagonal(whitening)), z**2)
        earlier = jnp.pad(jnp.cumsum(each, axis=1)[:, :-1], ((0, 0), (1, 0)))
        return normalise(log_weights[:, None] + earlier)[0], z

    def quantiles(log_weights: Array, x: Array) -> Array:
        shares, z = posterior(log_weights, x)
        upper = (shares * ndtr(z)).sum(0, keepdims=True) > 0.5  # The nearer tail has more digits.
        return (shares * jnp.where(upper, -ndtr(-z), ndtr(z))).sum(0)

    by_weights, by_x = jax.jacfwd(quantiles, (0, 1))(safe_log(weights), x)
    return -linalg.matmul(linalg.invert_lower(jnp.tril(by_x)), by_weights)
