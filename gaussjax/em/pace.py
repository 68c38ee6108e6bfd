"""Which loop takes the steps of a plain run, and how often Python looks in on it."""

from collections.abc import Callable, Iterator

import numpy as np

from gaussjax.core import control, machine
from gaussjax.core.pytree import Layout
from gaussjax.data import blocks, repeats
from gaussjax.data.rows import Rows
from gaussjax.em import brisk, expectation, update
from gaussjax.em.families.base import Setup
from gaussjax.em.problem import work
from gaussjax.iterate import driver, loop
from gaussjax.iterate.stopping import Stopping

# A run that may take this many steps repays looking for rows that repeat.
_WORTH_MERGING = 5

_small_loop, _hot_loop = (control.piece(0, hot=hot)(update.until_done) for hot in (False, True))


def is_small(data: blocks.Data) -> bool:
    return isinstance(data, Rows) and data.is_small and control.is_plain()


def looks(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping
) -> Iterator[driver.Run]:
    """Advances the run until there is a status, and shows it every so often, with no memory."""

    def steps_in(budget: float, rows: Rows) -> int:
        k = layout.unravel(run.state.point).n_components
        affordable = budget / (len(rows) * k * work(rows, setup.request))
        return int(np.clip(affordable, 1, machine.STEPS_PER_CALL))

    until_done: Callable
    if is_small(data):
        until_done, stride = _small_loop, machine.STEPS_PER_CALL
    elif (rows := blocks.resident(data)) is not None:  # A trip to the host costs as much as a step.
        data, until_done, stride = rows, _hot_loop, steps_in(machine.WORK_PER_CALL, rows)
    elif not expectation.is_on_cpu(data):
        until_done, stride = update.until_done, 1
    else:
        rows = data.source if isinstance(data, blocks.Blocks) else None
        if rows and stopping.max_iter >= _WORTH_MERGING and (distinct := repeats.merged(rows)):
            data = blocks.cut(distinct, np.inf)
        until_done = brisk.until_done
        stride = steps_in(machine.WORK_PER_LOOK, rows) if rows else 1
    while not loop.done(run.state):
        run = until_done(layout, run, data, setup, stopping, np.int32(run.state.n_passes + stride))
        yield run._replace(memory=None)
