"""Ways to map over a batch, and to see a caller's `vmap` and do better than it would alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from gaussjax.core.pytree import cast, restrict, take
from gaussjax.core.rows import Rows, map_rows

T = TypeVar("T")


@custom_vmap
def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag`, or under `vmap` one flag that says whether any member's is set.

    `lax.cond` on a batched flag runs both branches. On this one it still runs only one.
    """
    return flag


@any_in_batch.def_vmap
def _any_over_members(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False


def in_blocks(function: Callable[..., T], floats_per_member: int) -> Callable[..., T]:
    """`function`, which under `vmap` takes its members a block at a time.

    A block stays in the cache from step to step, waits only for its own slowest member, and bounds
    the scratch memory. With several devices the batch may be sharded, and is left whole. The result
    has no derivative.
    """
    function = jax.jit(function)
    if jax.device_count() > 1:
        return function
    blocked = custom_vmap(function)

    @blocked.def_vmap
    def over_members(size: int, batched: list[Any], *arguments: Any) -> tuple[T, Any]:
        of_member, own = restrict(function, arguments, jax.tree.leaves(batched))
        each = jax.vmap(of_member)
        members = Rows(jnp.zeros((size, 0), jnp.float32), labels=jnp.arange(size))
        block = lambda some: each(own if len(some) == size else take(own, some.labels))
        results = map_rows(block, members, floats_per_member, fewest=4)
        return results, jax.tree.map(lambda _: True, results)

    return blocked


@partial(jax.jit, static_argnums=0)
def for_each_value(function: Callable[..., T], model: Any, *arguments: Any) -> T:
    """`function(model, *arguments)`, mapped over the leading axes of the last argument."""
    *fixed, values = arguments
    one = partial(function, cast(model, values.dtype), *fixed)
    for _ in values.shape[:-1]:
        one = jax.vmap(one)
    return one(values)
