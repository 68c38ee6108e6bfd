"""The distribution function of one column, and its inverse, each from whichever tail has digits.

A model gives `tail(x, side)`, which is P(X > x) where `side` is 1 and P(X ≤ x) where it is −1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core.arrays import Array, namespace
from gaussjax.core.naming import nameless
from gaussjax.core.pytree import cast
from gaussjax.data import columns, inputs
from gaussjax.distributions.batches import over_members, pair

# Enough to widen a bracket to the end of the floats, and then to close it.
_MOST_STEPS = 600


def _require_one_column(model: Any) -> None:
    if model.n_features != 1:
        raise ValueError(
            f"This model has {model.n_features} columns, and cdf and quantile are for one. "
            "Take marginal([column]) first, or condition on the others."
        )


def cdf(model: Any, x: Any, upper: bool) -> Float[Array, "..."]:
    _require_one_column(model)
    x = inputs.numeric(columns.matched(x, model.columns), "x")
    x, dtype = model.space.read(x if x.ndim > 1 and x.shape[-1] == 1 else x[..., None])
    x = inputs.converted(x, dtype)[..., 0]
    x = x.copy() if isinstance(x, np.ndarray) else x  # JAX may read it after this call returns.
    return _tail(model, pair(model.batch_shape, x, 0), upper)


@nameless(2)
def _tail(model: Any, x: Array, upper: bool) -> Array:
    side = jnp.asarray(1 if upper else -1, x.dtype)
    return over_members(lambda m, x: m.tail(x, side), cast(model, x.dtype), x)


def quantile(model: Any, p: Any, upper: bool) -> Float[Array, "..."]:
    _require_one_column(model)
    batch, are_levels, p = model.batch_shape, isinstance(p, list | tuple), inputs.numeric(p, "p")
    message = "p must lie from 0 to 1. For 95%, pass 0.95."
    inputs.require(p, lambda p: (p >= 0) & (p <= 1), message)
    # The smaller tail is found before p is rounded, so that 1 − 1e-12 keeps its meaning.
    xp, dtype = namespace(p), model.space.like.dtype
    own = inputs.converted((xp.minimum(p, 1 - p), xp.where((p > 0.5) != upper, 1, -1)), dtype)
    if not are_levels:
        return _quantile(model, *(pair(batch, a, 0) for a in own))
    found = _quantile(model, *(pair(batch, a.reshape((1,) * len(batch) + a.shape), 0) for a in own))
    return jnp.moveaxis(found, range(len(batch)), range(-len(batch), 0))


@nameless()
def _quantile(model: Any, mass: Array, side: Array) -> Array:
    def of_member(model: Any, mass: Array, side: Array) -> Array:
        inner, centre = jnp.where(mass > 0, mass, 0.5), lax.stop_gradient(model.mean[0])
        own = lax.stop_gradient(getattr(model, "components", model))
        width = (abs(own.mean - centre) + own.variance**0.5).max()
        excess = lambda x: side * jnp.log(inner / model.tail(x, side))
        divide = lambda linear, y: y / linear(jnp.ones_like(y))
        x = lax.custom_root(excess, jnp.full_like(mass, centre), partial(_solve, width), divide)
        return jnp.where(mass > 0, x, jnp.where(mass == 0, side * jnp.inf, jnp.nan))

    return over_members(of_member, model, mass, side)


class _Bracket(NamedTuple):
    x: Array
    low: Array
    high: Array
    step: Array  # The last one, or zero once the root is found.
    n_steps: int | Array


def _solve(width: Array, rising: Callable[[Array], Array], start: Array) -> Array:
    """Newton's method where it gains, and otherwise widening or halving a bracket."""
    eps = jnp.finfo(start.dtype).eps

    def improve(now: _Bracket) -> _Bracket:
        value, slope = jax.jvp(rising, (now.x,), (jnp.ones_like(start),))
        low, high = jnp.where(value < 0, now.x, now.low), jnp.where(value > 0, now.x, now.high)
        newton, closed = now.x - value / slope, jnp.isfinite(high - low)
        stride = width + 4 * abs(now.x - start)
        limit = jnp.where(closed, abs(now.step) / 2, stride)
        gains = (low <= newton) & (newton <= high) & (abs(newton - now.x) <= limit)
        safe = jnp.where(closed, (low + high) / 2, now.x - jnp.sign(value) * stride)
        x = jnp.where(gains, newton, safe)
        x = jnp.where((now.step == 0) | ((abs(value) <= 4 * eps) & ~gains), now.x, x)
        found = (abs(value) < eps**0.6) & gains | ~(abs(x - now.x) > eps * abs(x))
        return _Bracket(x, low, high, jnp.where(found, 0, x - now.x), now.n_steps + 1)

    endless = jnp.full_like(start, jnp.inf)
    going = lambda now: (now.step != 0).any() & (now.n_steps < _MOST_STEPS)
    return lax.while_loop(going, improve, _Bracket(start, -endless, endless, endless, 0)).x
