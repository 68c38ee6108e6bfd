"""Steers what XLA fuses on a CPU. Nothing here changes a value."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Bool, Float

from gaussjax.core.arrays import Array

T = TypeVar("T")


def stored(always: Bool[Array, ""], compute: Callable[[], T]) -> T:
    """`compute()`, found once and kept, where XLA would find it anew in each loop that reads it.

    Nothing is fused across a branch. `always` is true, but not so that the compiler can tell.
    """
    compute = jax.jit(compute)  # Traced once, for its shapes and for its branch.
    return lax.cond(always, compute, lambda: optax.tree.zeros_like(jax.eval_shape(compute)))


def as_one_kernel(loop: Callable[..., T], *arguments: Any) -> T:
    """`loop(*arguments)`, compiled whole, so that its operations cost nothing to launch.

    XLA marks its own smallest loops in this way. A marked one can call no library and no other
    device, so it must hold only slices and elementwise operations, and close over no array.
    """

    # The compiler aborts on an argument that is unused, as a constant is once it has been folded
    # in. So each is read, and the barriers hide what is constant and which results are needed.
    @jax.jit
    def whole(*arguments: Any) -> tuple[T, Any]:
        return loop(*arguments), jax.tree.map(lambda a: a.ravel()[0], arguments)

    found = whole(*lax.optimization_barrier(arguments))
    marked: Any = set_xla_metadata(found, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(marked)[0]


def _reduced(terms: list[Array], combine: Callable, neutral: Any) -> list[Array]:
    first = [np.array(neutral, term.dtype) for term in terms]
    return lax.reduce(terms, first, lambda a, b: list(map(combine, a, b)), [terms[0].ndim - 1])


def sums_in_registers(terms: list[Float[Array, "*k c"]]) -> list[Float[Array, " *k"]]:
    """Each one's sum along its last axis, in one loop that computes their common parts once.

    It is the only loop with several results that XLA has. See `machine.sums_in_registers`.
    """
    return _reduced(terms, lax.add, 0)


def sum_in_registers(values: Float[Array, "*k c"]) -> Float[Array, " *k"]:
    """In two halves, since a reduction with one result may be handed to a library."""
    return lax.add(*sums_in_registers(jnp.split(values, 2, -1)))


def largest_in_registers(values: Float[Array, "*k c"]) -> Float[Array, " *k"]:
    """The maximum along the last axis. It may overlook a NaN.

    Only a maximum of integers is vectorised. The bits of floats are in the same order as the floats
    themselves, once those of a negative one are flipped.
    """
    whole, half = np.iinfo(f"i{values.dtype.itemsize}"), -(-values.shape[-1] // 2)
    flipped = lambda bits: jnp.where(bits < 0, bits ^ whole.max, bits)
    keys = flipped(lax.bitcast_convert_type(values, whole.dtype))
    found = lax.max(*_reduced([keys[..., :half], keys[..., -half:]], lax.max, whole.min))
    return lax.bitcast_convert_type(flipped(found), values.dtype)
