"""Takes the members of a caller's `vmap` a few at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from gaussjax.core import control
from gaussjax.core.pytree import take
from gaussjax.data.rows import Floats, Rows, map_rows

T = TypeVar("T")


def few_at_a_time(
    function: Callable[..., T], floats: Floats, alone: bool = False
) -> Callable[..., T]:
    """`function`, which under `vmap` takes as many members as have room for these floats each.

    They stay in the cache from step to step, wait only for the slowest among them, and bound the
    scratch memory. If `alone`, a CPU takes them one by one, so that each can skip work of its own.
    With several devices the batch may be sharded, and is left whole. The result has no derivative.
    """
    if control.is_plain() or jax.device_count() > 1:
        return function
    function = jax.jit(function)
    grouped = custom_vmap(function)

    @grouped.def_vmap
    def over_members(size: int, batched: list[Any], *arguments: Any) -> tuple[T, Any]:
        import equinox  # Slow to import, and plain calls seldom need it.

        own, shared = equinox.partition(arguments, tuple(batched))
        of_member = lambda own: function(*equinox.combine(own, shared))

        def together() -> T:
            each = jax.vmap(of_member)
            members = Rows(jnp.zeros((size, 0), jnp.float32), labels=jnp.arange(size))
            some = lambda chosen: each(own if len(chosen) == size else take(own, chosen.labels))
            return map_rows(some, members, floats, fewest=4)

        singly = lambda: lax.map(of_member, own)
        results = lax.platform_dependent(cpu=singly, default=together) if alone else together()
        return results, jax.tree.map(lambda _: True, results)

    return grouped
