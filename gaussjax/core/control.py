"""Control flow that is written once and has two drivers.

In a plain call Python runs the loops and branches, and calls a few small compiled pieces. It then
compiles nothing for a branch that is never taken, and can be interrupted. Under `jit`, `vmap` or
`grad` the same source becomes one program.
"""

import contextlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import jax
import jax.core
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state

from gaussjax.core import machine
from gaussjax.core.arrays import to_host
from gaussjax.core.batching import any_in_batch
from gaussjax.core.devices import on_any_mesh

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


def is_plain() -> bool:
    """Whether this call is outside every JAX transformation, so that Python drives it."""
    return get_opaque_trace_state() == _NO_TRANSFORMATION


def plainly() -> contextlib.AbstractContextManager:
    """A context in which work on concrete arrays is done now, and not staged into a `jit`."""
    return jax.core.eval_context()


def constant(tree: T) -> T:
    """`tree`, with no derivative."""
    return tree if is_plain() else lax.stop_gradient(tree)


def fetched(tree: T) -> T:
    """`tree` in NumPy's arrays, if this is a plain call."""
    return to_host(tree) if is_plain() else tree


def delivered(tree: T) -> T:
    """A result as users get it: in JAX's arrays, which a plain call has so far kept in NumPy's."""
    return jax.device_put(tree) if is_plain() else tree


def while_loop(going: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    if not is_plain():
        return lax.while_loop(going, body, state)
    while going(state):
        state = body(state)
    return state


def fori_loop(count: Any, body: Callable[[Any, T], T], state: T) -> T:
    if not is_plain():
        return lax.fori_loop(np.int32(0), count, body, state)
    for index in range(count):
        state = body(index, state)
    return state


def cond(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if is_plain():
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def for_any(flag: Any) -> Any:
    """`flag`, or under `vmap` whether any member's is set."""
    return flag if is_plain() else any_in_batch(flag)


def when(needed: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if it is needed, or else `otherwise`.

    Under `vmap` it is computed for all members if any needs it, so it must do the rest no harm.
    """
    return cond(for_any(needed), compute, lambda: otherwise)


def piece(
    *static: int, fetch: bool = True, hot: bool = False, by_rows: bool = False
) -> Callable[[F], F]:
    """Compiles a function, with these static arguments, for both drivers.

    In a plain call its results come back as NumPy arrays, unless `fetch` is false. A `hot` piece
    goes over many rows, and is worth more of the compiler's time. If `by_rows`, the results are
    split over the devices as the rows are. A small job runs on the CPU, which is done with it
    before an accelerator has launched its kernels.
    """

    def decorate(function: F) -> F:
        meshed = on_any_mesh(function, by_rows)
        nested = jax.jit(meshed, static_argnums=static)

        @cache
        def compiled(platform: str) -> Callable:
            options = machine.compiler_options(hot, platform)
            return jax.jit(meshed, static_argnums=static, compiler_options=options)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            if not is_plain():
                return nested(*arguments)
            if not machine.is_cpu() and any(getattr(a, "is_small", False) for a in arguments):
                with jax.default_device(host := machine.host()):
                    return to_host(compiled(host.platform)(*arguments))
            results = compiled(machine.device().platform)(*arguments)
            return to_host(results) if fetch else results

        return cast(F, call)

    return decorate


def driven(*static: int) -> Callable[[F], F]:
    """Marks a function that Python runs in a plain call, and that is otherwise one program."""

    def decorate(function: F) -> F:
        program = jax.jit(on_any_mesh(function), static_argnums=static)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            if not is_plain():
                return program(*arguments)
            with np.errstate(all="ignore"):  # Like XLA, NumPy is to pass NaN on in silence.
                return function(*arguments)

        return cast(F, call)

    return decorate
