"""The loop of a plain call on a CPU, arranged so that the cores seldom wait for Python.

The run stays on the device, and all that follows a pass is queued before the pass has ended.
Python reads only a few flags. Each loop here is `update.until_done`, to rounding.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array, to_host
from gaussjax.core.pytree import Layout, choose
from gaussjax.core.threads import quiet_blas
from gaussjax.data import blocks
from gaussjax.data.rows import Rows
from gaussjax.distributions.log_joint import Terms
from gaussjax.em import expectation, update
from gaussjax.em.families.base import Setup
from gaussjax.em.kernels import interface, lanes, pruned, quadratic
from gaussjax.em.kernels.interface import Frame, Sums
from gaussjax.iterate import driver
from gaussjax.iterate.stopping import Stopping


class _Plan(NamedTuple):
    """The next pass. It is the run's memory."""

    terms: Terms
    frame: Frame
    memory: Any = None  # The kernels'.


def until_done(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping, pause: Any
) -> driver.Run:
    """By the loop that suits the model now. A run turns to pruning once its clusters draw apart."""
    plan = run.memory or _Plan(*update.prepare(layout, run.state.point, data, setup))
    terms, frame = plan.terms, plan.frame
    if plan.memory is None:
        plan = plan._replace(memory=expectation.remember(terms, frame, data))
    in_lanes = plan.memory is None and expectation.takes_lanes(terms, frame, data)
    loop = _in_lanes if in_lanes else _by_any_kernel
    wakes_blas = frame.dense and terms.means.shape[1] in machine.QUIET_BLAS
    # A stream runs the caller's own code, which is left its threads.
    with quiet_blas if wakes_blas and blocks.in_memory(data) else contextlib.nullcontext():
        return loop(layout, run._replace(memory=plan), data, setup, stopping, pause)


def _passes_left(run: driver.Run, stopping: Stopping, pause: Any) -> int:
    return int(min(pause, stopping.max_iter + 1)) - int(run.state.n_passes)


class _Step(NamedTuple):
    """A run between two passes, and the model for the next."""

    run: driver.Run
    is_going: Any
    terms: Terms
    frame: Frame


def _by_any_kernel(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping, pause: Any
) -> driver.Run:
    def follow(step: _Step, found: expectation.Result) -> _Step:
        run, going = _take_in(layout, step.run, found, step.frame.whiten, setup, stopping, pause)
        return _Step(run, going, *update.prepare(layout, run.state.point, data, setup))

    terms, frame, memory = run.memory
    step = _Step(run._replace(memory=None), True, terms, frame)
    overlap = expectation.may_overlap(terms, frame, data) and not pruned.leads(terms, frame, data)
    while step.is_going:
        if overlap and expectation.is_promising(step.terms, step.frame):
            n_left = _passes_left(step.run, stopping, pause)
            step = _while_accurate(follow, step, data, n_left)
        if step.is_going:
            then = partial(follow, step)
            step, memory = expectation.expect(step.terms, step.frame, data, memory, False, then)
    return to_host(step.run)._replace(memory=_Plan(step.terms, step.frame, memory))


def _while_accurate(follow: Callable, step: _Step, data: blocks.Data, n_left: int) -> _Step:
    """Steps by the quadratic kernel. Each is queued before Python looks at the one before it."""

    def queue(step: _Step, is_wanted: Any) -> tuple[Bool[Array, ""], _Step]:
        found, _ = quadratic.expect(step.terms, step.frame, data, None, is_wanted)
        return found.accurate, follow(step, found[:2])

    queued = None
    while step.is_going:
        (accurate, after), n_left = queued or queue(step, np.True_), n_left - 1
        queued = queue(after, accurate & after.is_going) if n_left > 0 else None
        if not accurate:
            break
        step = after
    return step


@control.piece(0, fetch=False)
def _take_in(
    layout: Layout,
    run: driver.Run,
    found: expectation.Result,
    whiten: Any,
    setup: Setup,
    stopping: Stopping,
    pause: Any,
) -> tuple[driver.Run, Bool[Array, ""]]:
    """The run after the M-step, and whether it is to go on."""
    evaluation = update.maximise(layout, run.state.point, found, setup, whiten)
    run = driver.advance(run, update.as_map(layout, setup, lambda *_: (evaluation, None)), stopping)
    return run, driver.is_going(run, pause)


class _Queued(NamedTuple):
    """A pass in lanes, which is queued before Python knows whether it is wanted."""

    terms: Terms
    frame: Frame
    is_wanted: Bool[Array, ""]
    attempt: Int[Array, ""]


def _in_lanes(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping, pause: Any
) -> driver.Run:
    """For the lane kernel, whose whole pass costs no more than ten calls.

    So one program does all the rest of a step. Python queues several steps before it reads whether
    they are wanted, since its first calls after a pass find the caches cold, and take far longer.
    """
    queued = _Queued(run.memory.terms, run.memory.frame, np.True_, np.int32(1))
    run = run._replace(memory=None)
    while queued.is_wanted:
        # Many runs end within a few steps, so few are queued at first.
        most = min(machine.STEPS_QUEUED, 2 + int(run.state.n_passes))
        for _ in range(max(min(_passes_left(run, stopping, pause), most), 1)):
            sums = blocks.summed(partial(_sums, queued), data)
            run, queued = _conclude(layout, run, queued, sums, setup, stopping, pause)
    return to_host(run)._replace(memory=_Plan(queued.terms, queued.frame))


@control.piece(fetch=False, hot=True)
def _sums(queued: _Queued, rows: Rows) -> Sums:
    return lanes.sums(queued.terms, queued.frame, rows.only_if(queued.is_wanted), True)


@control.piece(0, fetch=False)
def _conclude(
    layout: Layout,
    run: driver.Run,
    queued: _Queued,
    sums: Sums,
    setup: Setup,
    stopping: Stopping,
    pause: Any,
) -> tuple[driver.Run, _Queued]:
    """Takes in a pass, unless it was not wanted or must be made again about the new means."""
    found, whiten = interface.expectation(sums, queued.frame), queued.frame.whiten
    again = queued.is_wanted & expectation.must_repeat(found, queued.attempt)
    advanced = _take_in(layout, run, found[:2], whiten, setup, stopping, pause)
    run, going = choose(queued.is_wanted & ~again, advanced, (run, again))
    terms, frame = update.factor(layout, run.state.point, setup, whiten is not None)
    frame = choose(again, frame.around(found.statistics), frame)
    return run, _Queued(terms, frame, going, jnp.where(again, queued.attempt + 1, 1))
