"""Ways to see a caller's `vmap`, and do better than it would alone. None has a derivative."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from gaussjax.core.pytree import take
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
    the scratch memory. With several devices the batch may be sharded, and is left whole.
    """
    function = jax.jit(function)
    if jax.device_count() > 1:
        return function
    blocked = custom_vmap(function)

    @blocked.def_vmap
    def over_members(size: int, batched: list[Any], *arguments: Any) -> tuple[T, Any]:
        leaves, tree = jax.tree.flatten(arguments)
        own = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(batched)) if flag}

        @jax.vmap
        def each(member: dict[int, Array]) -> T:
            return function(*tree.unflatten([member.get(i, a) for i, a in enumerate(leaves)]))

        members = Rows(jnp.zeros((size, 0), jnp.float32), labels=jnp.arange(size))
        block = lambda some: each(own if len(some) == size else take(own, some.labels))
        results = map_rows(block, members, floats_per_member, fewest=4)
        return results, jax.tree.map(lambda _: True, results)

    return blocked
