"""The loop of a plain call, for the lane kernel, whose whole pass costs no more than ten calls.

A step is that pass, and then one program for all the rest, up to the factors for the next pass.
The run stays on the device. Python queues the next step before it reads whether one is wanted, so
the cores never wait for it, and a step that is not wanted reads no row.
"""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from gaussjax.core import control
from gaussjax.core.arrays import Array, to_host
from gaussjax.core.pytree import Layout, choose
from gaussjax.data import blocks
from gaussjax.data.rows import Rows
from gaussjax.distributions.log_joint import Terms
from gaussjax.em import update
from gaussjax.em.expectation import ATTEMPTS
from gaussjax.em.families.base import Setup
from gaussjax.em.kernels import lanes
from gaussjax.em.kernels.interface import Frame, Sums, expectation
from gaussjax.iterate import driver
from gaussjax.iterate.stopping import Stopping


class _Pass(NamedTuple):
    """One that is to be made."""

    terms: Terms
    frame: Frame
    is_wanted: Bool[Array, ""]
    attempt: Int[Array, ""]


def until_done(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping, pause: Any
) -> driver.Run:
    """`update.until_done`, to rounding."""

    def step(run: driver.Run, plan: _Pass) -> tuple[driver.Run, _Pass]:
        sums = blocks.summed(partial(_sums, plan), data)
        return _conclude(layout, run, plan, sums, setup, stopping, pause)

    first = _Pass(*update.prepare(layout, run.state.point, data, setup), np.True_, np.int32(1))
    now, foreseen = step(run, first), min(pause, stopping.max_iter + 1) - run.state.n_passes
    for queued in itertools.count(1):
        ahead = step(*now) if queued < foreseen else None
        if not to_host(now[1].is_wanted):
            break
        now = ahead or step(*now)
    return to_host(now[0])


@control.piece(fetch=False, hot=True)
def _sums(plan: _Pass, rows: Rows) -> Sums:
    return lanes.sums(
        plan.terms, plan.frame, replace(rows, length=rows.n_in_use * plan.is_wanted), True
    )


@control.piece(0, fetch=False)
def _conclude(
    layout: Layout,
    run: driver.Run,
    plan: _Pass,
    sums: Sums,
    setup: Setup,
    stopping: Stopping,
    pause: Any,
) -> tuple[driver.Run, _Pass]:
    """Takes in a pass, unless it must be made again about the means that it found."""
    found, whiten = expectation(sums, plan.frame), plan.frame.whiten
    evaluation = update.maximise(layout, run.state.point, found[:2], setup, whiten)
    mapping = update.as_map(layout, setup, lambda *_: (evaluation, None))
    again = ~found.accurate & (plan.attempt < ATTEMPTS)
    run = choose(again, run, driver.advance(run, mapping, stopping))
    terms, frame = update.factor(layout, run.state.point, setup, whiten is not None)
    frame = choose(again, frame.around(found.statistics), frame)
    attempt = jnp.where(again, plan.attempt + 1, 1)
    return run, _Pass(terms, frame, driver.is_going(run, pause), attempt)
