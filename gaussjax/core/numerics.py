"""Elementwise operations whose values and derivatives stay finite at zero, and Bayes' rule."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gaussjax.core import machine
from gaussjax.core.arrays import Array, namespace


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is so small that its square would be zero."""
    xp = namespace(numerator, denominator)
    positive = denominator > xp.finfo(denominator.dtype).tiny ** 0.5
    return xp.where(positive, numerator / xp.where(positive, denominator, 1), 0)


def safe_log(x: Array) -> Array:
    """The logarithm, with a zero derivative where it is −∞."""
    xp = namespace(x)
    return xp.where(x == 0, -xp.inf, xp.log(xp.where(x == 0, 1, x)))


def safe_sqrt(x: Array) -> Array:
    """The square root, with a zero derivative at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def weighted_log(weight: Array, x: Array) -> Array:
    """weight · ln x, where a zero weight gives zero."""
    xp = namespace(weight, x)
    return weight * xp.log(xp.where(weight == 0, 1, x))


def slope(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of an elementwise function."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def normal_tail(z: Array) -> Array:
    """P(Z > z) for a standard normal Z."""
    return lax.erfc(z * 0.5**0.5) / 2


def _is_short(values: Array) -> bool:
    """Whether to combine slices. A GPU gains nothing by that, and takes minutes to compile it."""
    return len(values) <= machine.SHORT_AXIS and machine.is_cpu()


def largest(values: Float[Array, " k *rest"]) -> Float[Array, " *rest"]:
    """The maximum along the first axis."""
    if not _is_short(values):
        return values.max(0)
    return reduce(lambda a, b: jnp.where(a > b, a, b), lax.split(values, [1] * len(values)))[0]


def least_along_rows(values: Float[Array, "*rest c"]) -> Float[Array, " *rest"]:
    """The minimum along the last axis. Unless it is folded, XLA takes a number at a time."""
    if values.shape[-1] % machine.SHORT_AXIS == 0:
        values = reduce(
            lambda a, b: jnp.where(a < b, a, b), jnp.split(values, machine.SHORT_AXIS, -1)
        )
    return values.min(-1)


def total(values: Float[Array, " k *rest"]) -> Float[Array, " *rest"]:
    """The sum along the first axis."""
    if not _is_short(values):
        return values.sum(0)
    return reduce(lax.add, lax.split(values, [1] * len(values)))[0]


def normalise(
    log_joint: Float[Array, " k *rest"], weights: Array | float = 1.0
) -> tuple[Float[Array, " k *rest"], Float[Array, " *rest"]]:
    """Bayes' rule along the first axis: `weights` times the posterior, and the log-evidence."""
    peak = largest(lax.stop_gradient(log_joint))
    joint = jnp.exp(log_joint - peak[None])
    evidence = total(joint)
    return joint * (weights / evidence)[None], peak + jnp.log(evidence)
