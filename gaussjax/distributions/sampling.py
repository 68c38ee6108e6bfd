"""Samples of a mixture whose gradients reach every parameter, the weights included."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import ndtr
from jaxtyping import Float, Int, PRNGKeyArray

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.naming import nameless
from gaussjax.core.numerics import normalise, safe_divide, safe_log, safe_sqrt
from gaussjax.core.pytree import take
from gaussjax.data.rows import Rows, map_rows
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.log_joint import log_normal

# The draws behind an estimate, unless others are asked for.
N_SAMPLES = 16_384


class Estimate(NamedTuple):
    """A Monte Carlo estimate, and its standard error. `float` of it is the value."""

    value: Float[Array, "..."]
    error: Float[Array, "..."]

    def __float__(self) -> float:
        return float(self.value)

    @staticmethod
    def of(function: Callable[[Array], Array], mixture: Any, key: Array, n: int) -> "Estimate":
        """E[function(x)], from as many draws of each component, so the weights add no noise."""
        weights = mixture.probabilities
        values = function(mixture.strata(key, max(n // len(weights), 16)))
        variance = (weights**2 * values.var(1, ddof=1)).sum() / values.shape[1]
        return Estimate((weights * values.mean(1)).sum(), safe_sqrt(variance))


@nameless(3)
def draw(
    key: PRNGKeyArray,
    weights: Float[Array, " k"],
    components: Gaussian,
    shape: tuple[int, ...],
    widening: Float[Array, "n k"] | None = None,
) -> tuple[Float[Array, "... d"], Int[Array, "..."]]:
    """Rows and their components. `widening` multiplies each component's deviations, row by row."""
    n, (k, d) = math.prod(shape), components.mean.shape
    label_key, normal_key = jax.random.split(key)
    labels = jax.random.choice(label_key, k, (n,), p=lax.stop_gradient(weights))
    normals = jax.random.normal(normal_key, (n, components.scale.n_normals), weights.dtype)

    if widening is not None:
        normals *= jnp.take_along_axis(widening, labels[:, None], 1)

    def one(label: Any, z: Array) -> Array:
        g = take(components, label)
        return g.mean + g.scale.colour(z[:, None])[:, 0]

    floats_per_row = sum(leaf.size for leaf in jax.tree.leaves(components)) // k
    x = map_rows(
        lambda c: jax.vmap(one)(c.labels, c.x), Rows(normals, labels=labels), floats_per_row
    )
    x = x + _drift(weights, *lax.stop_gradient((components, x, widening)))
    return x.reshape(*shape, d), labels.reshape(shape)


@jax.custom_jvp
def _drift(weights: Array, components: Gaussian, x: Array, widening: Array | None) -> Array:
    """Zero, with the derivative that moves the samples `x` as the weights change."""
    return jnp.zeros_like(x)


@partial(_drift.defjvp, symbolic_zeros=True)
def _drift_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    weights, components, x, widening = primals
    zeros = jnp.zeros_like(x)
    if isinstance(tangents[0], SymbolicZero):
        return zeros, zeros
    factor = components.scale.cholesky()
    velocity = partial(_velocity, weights, components.mean, linalg.invert_lower(factor))
    relative = safe_divide(tangents[0], weights)
    move = lambda chunk: linalg.einsum(
        "cdk,k->cd", jax.vmap(velocity)(chunk.x, chunk.noise), relative
    )
    return zeros, map_rows(move, Rows(x, noise=widening), factor.size)


def _velocity(
    weights: Array, means: Array, whitening: Array, x: Array, widening: Array | None
) -> Float[Array, "d k"]:
    """∂x/∂ ln π, holding still each coordinate's conditional quantile F_j(x_j | x_<j).

    Those quantiles are uniform whatever the weights, so this gradient is unbiased. F_j depends on
    x_≤j alone, so the implicit function theorem needs only a triangular solve.
    """
    whitening = whitening if widening is None else whitening / widening[:, None, None]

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
