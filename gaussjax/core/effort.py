"""Spends less on compiling a program whose run could never repay it.

On a CPU, a fit of a few hundred rows would compile for a hundred times as long as it runs.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from gaussjax.core.pytree import is_concrete
from gaussjax.core.rows import Rows

# The most arithmetic in a step for which each of LLVM's lower levels is used. Level 0 compiles in
# under half the time and runs 3 to 5 times slower. Level 1 takes two thirds, and slows it little.
_MOST_WORK = {0: 5e4, 1: 1e7}

# So few can be summed in order, with no need for the extra kernels that sum them as a tree.
_MOST_ROWS = 1000

_LEVEL = "xla_backend_optimization_level"


def matched(
    function: Callable, rows: Rows, work: float, others: Any = (), static: tuple[int, ...] = ()
) -> Callable:
    """A jitted function of these rows and other arguments, compiled as this much work deserves."""
    level = level_for(rows, work, others)
    return function if level is None else _at_level(function, level, static)


def level_for(rows: Rows, work: float, others: Any = ()) -> int | None:
    """The level for a call, or None where the caller's or XLA's own setting stands."""
    if len(rows) > _MOST_ROWS or _LEVEL in os.getenv("XLA_FLAGS", ""):
        return None
    # Inside a caller's `jit`, even a constant becomes a tracer.
    if not is_concrete((rows, others, jax.device_put(0))):
        return None
    if any(device.platform != "cpu" for device in rows.x.devices()):
        return None
    return next((level for level, most in _MOST_WORK.items() if work <= most), None)


@cache
def _at_level(function: Callable, level: int, static: tuple[int, ...]) -> Callable:
    options = {_LEVEL: level, "xla_disable_hlo_passes": "tree_reduction_rewriter"}
    if jax.__version_info__ < (0, 11):  # It still has an older emitter, which takes half as long.
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, static_argnums=static, compiler_options=options)
