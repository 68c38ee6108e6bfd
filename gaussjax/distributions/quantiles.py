"""The distribution function of one column, and its inverse, each from whichever tail has digits.

A model gives `tail(x, side)`, which is P(X > x) where `side` is 1 and P(X ≤ x) where it is −1.
"""

from typing import Any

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


def _require_one_column(model: Any) -> None:
    if model.n_features != 1:
        raise ValueError(
            f"This model has {model.n_features} columns, and cdf and quantile are for one. "
            "Take marginal([column]) first, or condition on the others."
        )


def cdf(model: Any, x: Any, upper: bool) -> Float[Array, "..."]:
    _require_one_column(model)
    x = inputs.numeric(columns.matched(x, model.columns), "x")
    x = model.space.points(x if x.ndim > 1 and x.shape[-1] == 1 else x[..., None])[..., 0]
    return _tail(model, pair(model.batch_shape, x, 0), 1.0 if upper else -1.0)


@nameless()
def _tail(model: Any, x: Array, side: Array) -> Array:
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
        inner = jnp.where(mass > 0, mass, 0.5)
        excess = lambda x: side * (inner - model.tail(x, side))
        divide = lambda linear, y: y / linear(jnp.ones_like(y))
        x = lax.custom_root(excess, jnp.zeros_like(mass), _bisect, divide)
        known = (mass >= 0) & jnp.isfinite(excess(jnp.zeros_like(mass)))
        return jnp.where(known, jnp.where(mass > 0, x, side * jnp.inf), jnp.nan)

    return over_members(of_member, model, mass, side)


def _bisect(rising: Any, like: Array) -> Array:
    """The root of a rising function, a bit at a time. So it needs no bracket, and is exact."""
    n_bits = 8 * like.dtype.itemsize
    integer, sign = np.dtype(f"int{n_bits}"), jnp.where(rising(like) > 0, -1, 1).astype(like.dtype)
    value = lambda bits: sign * lax.bitcast_convert_type(bits, like.dtype)

    def try_bit(bits: Array, bit: Array) -> tuple[Array, None]:
        return jnp.where(sign * rising(value(bits | bit)) < 0, bits | bit, bits), None

    powers = 1 << np.arange(n_bits - 2, -1, -1, dtype=integer)
    return value(jax.lax.scan(try_bit, jnp.zeros(like.shape, integer), powers)[0])
