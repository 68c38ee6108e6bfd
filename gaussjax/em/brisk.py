"""The loop of a plain call on a CPU, arranged so that the cores seldom wait for Python.

The run stays on the device, and all that follows a pass is queued before the pass has ended.
Python reads only a few flags. Each loop here is `update.until_done`, to rounding.
"""

import contextlib
from dataclasses import replace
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
from gaussjax.em.kernels import interface, lanes
from gaussjax.em.kernels.interface import Frame, Sums
from gaussjax.iterate import driver
from gaussjax.iterate.stopping import Stopping


class _Plan(NamedTuple):
    """The next pass. It is the run's memory."""

    terms: Terms
    frame: Frame
    promising: Any = False
    memory: Any = None  # The kernels'.

    @staticmethod
    def of(terms: Terms, frame: Frame, data: blocks.Data, memory: Any) -> "_Plan":
        return _Plan(terms, frame, expectation.is_promising(terms, frame, data, memory), memory)

    def takes_lanes(self, data: blocks.Data) -> bool:
        return self.memory is None and expectation.takes_lanes(self.terms, self.frame, data)


def until_done(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping, pause: Any
) -> driver.Run:
    """By the loop that suits these rows. A run leaves the lanes once its clusters draw apart."""
    plan = run.memory
    if plan is None or plan.takes_lanes(data):
        terms, frame = plan[:2] if plan else update.prepare(layout, run.state.point, data, setup)
        plan = _Plan.of(terms, frame, data, expectation.remember(terms, frame, data))
    loop = _in_lanes if plan.takes_lanes(data) else _by_any_kernel
    wakes_blas = plan.frame.dense and plan.terms.means.shape[1] in machine.QUIET_BLAS
    # A stream runs the caller's own code, which is left its threads.
    with quiet_blas if wakes_blas and blocks.in_memory(data) else contextlib.nullcontext():
        return loop(layout, run._replace(memory=plan), data, setup, stopping, pause)


def _by_any_kernel(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping, pause: Any
) -> driver.Run:
    def follow(run: driver.Run, plan: _Plan, found: expectation.Result) -> tuple:
        run, going = _take_in(layout, run, found, plan.frame.whiten, setup, stopping, pause)
        following = update.prepare(layout, run.state.point, data, setup)
        return run, going, _Plan.of(*following, data, plan.memory)

    run, going, plan = run._replace(memory=None), True, run.memory
    while going:
        terms, frame, promising, memory = plan
        then = partial(follow, run, plan)
        (run, going, plan), memory = expectation.expect(terms, frame, data, memory, promising, then)
        plan = plan._replace(memory=memory)
    return to_host(run)._replace(memory=plan)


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
    run, last = run._replace(memory=None), min(pause, stopping.max_iter + 1)
    while queued.is_wanted:
        made = int(run.state.n_passes)
        # Many runs end within a few steps, so few are queued at first.
        for _ in range(max(min(last - made, machine.STEPS_QUEUED, 2 + made), 1)):
            sums = blocks.summed(partial(_sums, queued), data)
            run, queued = _conclude(layout, run, queued, sums, setup, stopping, pause)
    return to_host(run)._replace(memory=_Plan(queued.terms, queued.frame))


@control.piece(fetch=False, hot=True)
def _sums(queued: _Queued, rows: Rows) -> Sums:
    """A pass that is not wanted reads no row."""
    rows = replace(rows, length=rows.n_in_use * queued.is_wanted)
    return lanes.sums(queued.terms, queued.frame, rows, True)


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
