"""Runs the loop, with or without acceleration, around a map that may keep a memory of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax
from jaxtyping import Bool, Float

from gaussjax.core import control
from gaussjax.core.arrays import Array
from gaussjax.core.pytree import choose
from gaussjax.iterate import acceleration, loop
from gaussjax.iterate.stopping import Stopping


class Run(NamedTuple):
    state: loop.State
    jump: acceleration.Jump | None
    memory: Any  # The map's.


class Map(NamedTuple):
    """What is iterated: a function of a point and a memory, and the coordinates that stay > 0."""

    evaluate: Callable[[Float[Array, " p"], Any], tuple[loop.Evaluation, Any]]
    positive: Callable[[], Bool[Array, " p"]]


def begin(state: loop.State, stopping: Stopping) -> Run:
    return Run(state, acceleration.init(state.point) if stopping.accelerate else None, None)


def advance(run: Run, mapping: Map, stopping: Stopping) -> Run:
    """One pass, and its consequences."""
    found, memory = mapping.evaluate(run.state.point, run.memory)
    if run.jump is None:
        return Run(loop.step(run.state, found, stopping), None, memory)
    return Run(*acceleration.step(run.state, run.jump, found, stopping, mapping.positive()), memory)


def is_going(run: Run, pause_at: Any = None) -> Bool[Array, ""]:
    return ~loop.done(run.state) & (pause_at is None or run.state.n_passes < pause_at)


def until_done(run: Run, mapping: Map, stopping: Stopping, pause_at: Any = None) -> Run:
    """Advances until there is a status, or until `pause_at` passes have been made."""
    going = lambda run: is_going(run, pause_at)
    return control.while_loop(going, lambda run: advance(run, mapping, stopping), run)


def unrolled(run: Run, mapping: Map, stopping: Stopping, n_steps: int) -> Run:
    """`until_done` as a scan of fixed length, which reverse mode can go back through."""
    step = lambda run, _: (choose(loop.done(run.state), run, advance(run, mapping, stopping)), None)
    return lax.scan(step, run, length=n_steps + 1)[0]
