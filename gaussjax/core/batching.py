"""Ways to map over a batch, and to see a caller's `vmap` and do better than it would alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool

from gaussjax.core.arrays import Array
from gaussjax.core.naming import nameless
from gaussjax.core.pytree import cast

T = TypeVar("T")


@custom_vmap
def any_in_batch(flag: Bool[Array, "..."]) -> Bool[Array, "..."]:
    """`flag`, or under `vmap` one flag that says whether any member's is set.

    `lax.cond` on a batched flag runs both branches. On this one it still runs only one.
    """
    return flag


@any_in_batch.def_vmap
def _any_over_members(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False


@nameless(0)
def for_each_value(function: Callable[..., T], model: Any, *arguments: Any) -> T:
    """`function(model, *arguments)`, mapped over the leading axes of the last argument."""
    *fixed, values = arguments
    one = partial(function, cast(model, values.dtype), *fixed)
    for _ in values.shape[:-1]:
        one = jax.vmap(one)
    return one(values)
