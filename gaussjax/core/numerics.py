"""Elementwise operations whose values and derivatives stay finite at zero, and Bayes' rule."""

import math
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core import machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.fusion import stored

# 2ᶠ = 1 + f q(f), highest power first, fitted for the least relative error where |f| ≤ ½.
_NODES = np.polynomial.chebyshev.chebpts1(16) / 2
_SLOPES = np.polyfit(_NODES, (2**_NODES - 1) / _NODES, 4, w=_NODES / 2**_NODES)
_POWER_OF_TWO = [*_SLOPES.tolist(), 1.0]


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


def exp_up_to_one(x: Array) -> Array:
    """eˣ for x ≤ 0, with no derivative. In float32 it takes half the operations of XLA's.

    It is 2ⁿ · 2ᶠ for a whole n and |f| ≤ ½, and right to (2 + |x|) rounding steps.
    """
    if x.dtype != np.float32:
        return jnp.exp(x)
    power = jnp.where(x < -88, -88, x) * math.log2(math.e)  # At −88, the bits of 2ⁿ are zero's.
    whole = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = power - whole
    series = reduce(lambda total, term: total * fraction + term, _POWER_OF_TWO)
    # Added to 2²³, a whole number lies in the lowest bits, and a shift makes it the exponent.
    bits = lax.bitcast_convert_type(whole + (2**23 + 127), np.int32) << 23
    return series * lax.bitcast_convert_type(bits, np.float32)


def _is_short(values: Array) -> bool:
    """Whether to combine slices. A GPU gains nothing by that, and takes minutes to compile it."""
    return len(values) <= machine.SHORT_AXIS and machine.is_cpu()


def largest(values: Float[Array, " k *rest"], sliced: bool = False) -> Float[Array, " *rest"]:
    """The maximum along the first axis. If `sliced`, it is elementwise however long that is."""
    if not (sliced or _is_short(values)):
        return values.max(0)
    return reduce(lambda a, b: jnp.where(a > b, a, b), lax.split(values, [1] * len(values)))[0]


def least_along_rows(values: Float[Array, "*rest c"]) -> Float[Array, " *rest"]:
    """The minimum along the last axis. Unless it is folded, XLA takes a number at a time."""
    if values.shape[-1] % machine.SHORT_AXIS == 0:
        values = reduce(
            lambda a, b: jnp.where(a < b, a, b), jnp.split(values, machine.SHORT_AXIS, -1)
        )
    return values.min(-1)


def total(values: Float[Array, " k *rest"], sliced: bool = False) -> Float[Array, " *rest"]:
    """The sum along the first axis. `sliced` is as for `largest`."""
    if not (sliced or _is_short(values)):
        return values.sum(0)
    return reduce(lax.add, lax.split(values, [1] * len(values)))[0]


def exp_relative(values: Array, peak: Array) -> Array:
    return jnp.exp(values - peak[None])


def exp_relative_quickly(always: Array, values: Array, peak: Array) -> Array:
    """`exp_relative` for a CPU, with no derivative. `always` is as for `stored`."""
    return stored(always, lambda: exp_up_to_one(values - peak[None]))


def bayes(
    log_joint: Float[Array, " k *rest"],
    relative: Callable[[Array, Array], Array] = exp_relative,
    sliced: bool = False,
) -> tuple[Float[Array, " k *rest"], Float[Array, " *rest"], Float[Array, " *rest"]]:
    """The parts of Bayes' rule: the joint over its peak, ln peak, and their sum, from 1 to K.

    `relative` is given the log-joint and its peak, and takes the exponential of their difference.
    """
    peak = largest(lax.stop_gradient(log_joint), sliced)
    joint = relative(log_joint, peak)
    return joint, peak, total(joint, sliced)


def normalise(
    log_joint: Float[Array, " k *rest"],
    weights: Array | float = 1.0,
    relative: Callable[[Array, Array], Array] = exp_relative,
) -> tuple[Float[Array, " k *rest"], Float[Array, " *rest"]]:
    """Bayes' rule along the first axis: `weights` times the posterior, and the log-evidence."""
    joint, peak, evidence = bayes(log_joint, relative)
    return joint * (weights / evidence)[None], peak + jnp.log(evidence)
