"""EM from a start to its limit. Every fit runs through here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.progress import Counter
from gaussjax.core.pytree import Layout, choose, ravel, take
from gaussjax.core.status import RUNNING, Status, first_flagged, is_sound
from gaussjax.data import blocks
from gaussjax.data.rows import Rows
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.padding import padded_count
from gaussjax.em import expectation, pace, update
from gaussjax.em.families.base import Setup
from gaussjax.em.problem import Problem, work
from gaussjax.iterate import driver, fixed_point, loop
from gaussjax.iterate.result import Fit
from gaussjax.iterate.stopping import Stopping, default_tol

# A fit that stopped within this many times the default tolerance has the derivative of its limit.
_NEAR_ENOUGH = 30

Watcher = Callable[[driver.Run], None]


class Outcome(NamedTuple):
    """Where a run stands."""

    model: Mixture  # The last one accepted. The next four fields describe it.
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]
    distance: Float[Array, ""]
    raised: Float[Array, " k"]  # By the floor.
    following: Mixture  # The one to be passed over the rows next.
    n_passes: Array
    status: Array
    history: Float[Array, " h"]

    @staticmethod
    def at(start: Mixture, status: Any = RUNNING) -> "Outcome":
        """Before the first pass."""
        state = loop.init(start.weights, namespace(start.weights).zeros_like(start.weights), status)
        return Outcome.of(state, start, start)

    @staticmethod
    def of(state: loop.State, model: Mixture, following: Mixture) -> "Outcome":
        found = (state.log_likelihood, state.objective, state.distance, state.notes)
        return Outcome(model, *found, following, state.n_passes, state.status, state.history)


def showing(count: Counter) -> Watcher:
    return lambda run: count(
        int(run.state.n_passes), log_likelihood=float(run.state.log_likelihood)
    )


def _padded(model: Mixture, rows: Any, setup: Setup) -> tuple[Mixture, Setup]:
    k = model.n_components
    count = padded_count(k, int(rows.length) * work(rows, setup.request), setup.width)
    return model.padded(count), setup.padded(k, count)


def step(
    model: Mixture, data: blocks.Data, setup: Setup, maximising: bool = True
) -> tuple[Statistics, Float[Array, ""], Mixture | None]:
    """The E-step's statistics and log-likelihood, and the model that the M-step makes of them."""
    if not pace.is_small(data):
        return _step(model, data, setup, maximising)
    padded, setup = _padded(model, data, setup)
    statistics, log_likelihood, updated = _small_step(padded, data, setup, maximising)
    own = lambda a: a[: model.n_components]
    return jax.tree.map(own, statistics), log_likelihood, updated and updated.map_components(own)


def _step(model: Mixture, data: blocks.Data, setup: Setup, maximising: bool) -> tuple:
    terms, frame = update.prepare(Layout.of(model), ravel(model), data, setup, True)
    if isinstance(data, Rows):
        statistics, log_likelihood = expectation.expect_once(terms, frame, data)
    else:
        (statistics, log_likelihood), _ = expectation.expect(terms, frame, data)
    return statistics, log_likelihood, m_step(statistics, setup, model) if maximising else None


_small_step = control.piece(3)(_step)


@control.piece()
def m_step(statistics: Statistics, setup: Setup, previous: Mixture | None) -> Mixture:
    return setup.family.maximise(statistics, setup, previous, None)[0]


def checked_step(
    model: Mixture, data: blocks.Data, setup: Setup, status: Any
) -> tuple[Mixture, Statistics, Float[Array, ""], Array]:
    """`step`, which leaves the model as it is unless the status that it returns is `RUNNING`."""
    statistics, log_likelihood, updated = step(model, data, setup)
    assert updated is not None
    xp = namespace(log_likelihood)
    unusable = {Status.INVALID_START: ~xp.isfinite(log_likelihood)}
    status = xp.where(status == RUNNING, first_flagged(unusable), status)
    log_likelihood = xp.where(status == RUNNING, log_likelihood, np.nan)
    status = xp.where((status == RUNNING) & ~updated.is_valid(), np.int32(Status.COLLAPSED), status)
    kept = replace(model, structure=updated.structure)
    if Layout.of(kept) != Layout.of(updated):
        unit = updated.structure.like(xp.ones_like(model.means))
        kept = replace(kept, components=Gaussian(model.means, unit))
    return choose(status == RUNNING, updated, kept), statistics, log_likelihood, status


def begin(start: Mixture, data: blocks.Data, setup: Setup, status: Any = RUNNING) -> Outcome:
    """A start of another structure takes its first step here, since the loop keeps one layout."""
    structure, start = setup.request.structure, setup.family.start(start, setup)
    xp = namespace(start.means)
    wanted = structure.like(np.broadcast_to(np.ones((), start.means.dtype), (1, start.n_features)))
    same_storage = Layout.of(take(start.components.scale, slice(1))) == Layout.of(wanted)
    if same_storage and (start.structure == structure or setup.floor is None):
        return Outcome.at(replace(start, structure=structure), status)
    following, _, log_likelihood, status = checked_step(start, data, setup, status)
    begun = Outcome.at(following, status)
    history = begun.history + control.constant(setup.family.score(log_likelihood, start, setup))
    return begun._replace(n_passes=xp.asarray(1, np.int32), history=history)


def _as_run(outcome: Outcome, start: Mixture, stopping: Stopping) -> driver.Run:
    state = loop.init(
        ravel(start), namespace(start.weights).zeros_like(start.weights), outcome.status
    )
    state = replace(
        state, n_passes=outcome.n_passes, history=outcome.history, objective=outcome.objective
    )
    return driver.begin(state, stopping)


def converge(
    outcome: Outcome,
    data: blocks.Data,
    setup: Setup,
    stopping: Stopping,
    watch: Watcher = lambda _: None,
    resume: Callable[[driver.Run], driver.Run] | None = None,
) -> Outcome:
    """Goes on from `outcome.following` until there is a status. The result has no derivative.

    In a plain call, `watch` is shown the run every so often, and `resume` may replace its start.
    """
    start, k = outcome.following, outcome.following.n_components
    if pace.is_small(data):
        start, setup = _padded(start, data, setup)
    layout = Layout.of(start)
    run = _as_run(outcome, start, stopping)
    run = run if resume is None else resume(run)
    if control.is_plain():
        for look in pace.looks(layout, run, data, setup, stopping):
            watch(run := look)
    else:
        memory = expectation.remember(*update.prepare(layout, run.state.point, data, setup), data)
        run = update.until_done(layout, run._replace(memory=memory), data, setup, stopping, None)
    return _as_outcome(run.state, layout, k)


def _as_outcome(state: loop.State, layout: Layout, k: int) -> Outcome:
    model, following, raised = (
        layout.unravel(state.best),
        layout.unravel(state.point),
        state.notes,
    )
    if len(raised) > k:
        model, following = (m.map_components(lambda a: a[:k]) for m in (model, following))
        raised = raised[:k]
    return Outcome.of(state, model, following)._replace(raised=raised)


def unroll(outcome: Outcome, rows: Rows, setup: Setup, stopping: Stopping, n_steps: int) -> Outcome:
    """`converge` as a scan of fixed length, whose steps can be differentiated."""
    layout = Layout.of(start := outcome.following)
    evaluate = lambda point, _: (update.evaluate_once(layout, point, (rows, setup)), None)
    run, mapping = _as_run(outcome, start, stopping), update.as_map(layout, setup, evaluate)
    return _as_outcome(
        driver.unrolled(run, mapping, stopping, n_steps).state, layout, start.n_components
    )


def with_derivative(
    outcome: Outcome, data: blocks.Data, setup: Setup, on_unconverged: str
) -> Outcome:
    """Gives a run that was made without derivatives those of its limit."""
    if control.is_plain():
        return outcome
    layout, request = Layout.of(outcome.model), setup.request
    near = outcome.distance <= _NEAR_ENOUGH * default_tol(outcome.distance.dtype)
    is_peak = request.prior is None and request.ridge is None
    rule = fixed_point.Rule(partial(update.evaluate_once, layout), is_peak, on_unconverged)
    limit = (ravel(outcome.model), outcome.log_likelihood)
    point, log_likelihood = fixed_point.with_derivative(
        rule, limit, near & is_sound(outcome.status), (data, setup)
    )
    return outcome._replace(model=layout.unravel(point), log_likelihood=log_likelihood)


def report(outcome: Outcome, problem: Problem) -> Fit:
    """The end of a run, as users see it."""
    n_rows, rows = problem.census.weight, problem.rows
    if rows.weights is not None and not control.is_plain():
        # The census carries no derivative, and BIC needs this one.
        n_rows = n_rows + (rows.counted - jax.lax.stop_gradient(rows.counted)).sum()
    return Fit(
        mixture=outcome.model,
        log_likelihood=outcome.log_likelihood,
        n_iter=outcome.n_passes - (outcome.n_passes > 0),
        status=outcome.status,
        floored=outcome.raised > 0,
        n_rows=n_rows,
        n_parameters=problem.request.n_parameters(*outcome.model.means.shape),
        history=outcome.history[: loop.HISTORY],
    )
