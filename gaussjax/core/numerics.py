"""Elementwise operations whose values and derivatives stay finite at zero."""

from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# XLA is slow to reduce a short first axis, so one this short is combined a slice at a time.
FEW = 16


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is so small that its square would be zero."""
    positive = denominator > jnp.finfo(denominator.dtype).tiny ** 0.5
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), 0)


def safe_log(x: Array) -> Array:
    """The logarithm, with a zero derivative where it is −∞."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def safe_sqrt(x: Array) -> Array:
    """The square root, with a zero derivative at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def weighted_log(weight: Array, x: Array) -> Array:
    """weight · ln x, where a zero weight gives zero."""
    return weight * jnp.log(jnp.where(weight == 0, 1, x))


def normalise(
    log_joint: Float[Array, "k ..."],
) -> tuple[Float[Array, "k ..."], Float[Array, "..."]]:
    """Bayes' rule along the first axis: the posterior, and the log of the evidence (M3)."""
    few, fixed = len(log_joint) <= FEW, jax.lax.stop_gradient(log_joint)
    peak = reduce(lambda a, b: jnp.where(a > b, a, b), fixed) if few else fixed.max(0)
    joint = jnp.exp(log_joint - peak[None])
    total = reduce(jnp.add, joint) if few else joint.sum(0)
    return joint * (1 / total)[None], peak + jnp.log(total)
