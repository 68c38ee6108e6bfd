"""A batch of models, such as `vmap` or conditioning on many rows makes, answers as each would.

The batch's axes are paired with the leading axes of the data.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import PRNGKeyArray

from gaussjax.core.arrays import Array, namespace
from gaussjax.data import inputs

T = TypeVar("T")


def pair(batch: tuple[int, ...], x: Array, n_own: int = 1) -> Array:
    """`x`, whose last `n_own` axes are those of one value, with the batch's axes first.

    An axis of length 1, or one that is lacking, serves all the members.
    """
    if not batch:
        return x
    leading, own = x.shape[: x.ndim - n_own], x.shape[x.ndim - n_own :]
    padded = leading + (1,) * (len(batch) - len(leading))
    if any(size not in (1, wanted) for size, wanted in zip(padded, batch, strict=False)):
        raise ValueError(
            f"A batch of shape {batch} cannot be paired with values of shape {leading}. Pass some "
            "for each member, or to ask every member about all of them, add a first axis: x[None]."
        )
    return namespace(x).broadcast_to(x.reshape(padded + own), batch + padded[len(batch) :] + own)


def over_members(function: Callable[..., T], model: Any, *paired: Any) -> T:
    """`function(member, *its own)` for each member, or for the one model that is no batch."""
    for _ in model.batch_shape:
        function = jax.vmap(function)
    return function(model, *paired)


def keys_for(model: Any, key: PRNGKeyArray) -> PRNGKeyArray:
    """A key for each member."""
    inputs.require_key(key)
    return jax.random.split(key, model.batch_shape) if model.batch_shape else key
