"""The whole of `fit`: sample, floor, search, and EM on all the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.progress import counting
from gaussjax.core.status import RUNNING, Status, is_sound
from gaussjax.data import inputs
from gaussjax.data.members import few_at_a_time
from gaussjax.data.rows import Rows
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import expectation, run
from gaussjax.em.families.base import Family, Setup
from gaussjax.em.families.variational import Variational
from gaussjax.em.problem import Problem, cut
from gaussjax.iterate.result import Fit
from gaussjax.iterate.stopping import Stopping
from gaussjax.search import moves, pruning, sample, search
from gaussjax.search.chance import Chance
from gaussjax.search.floor import measure
from gaussjax.search.shrinkage import with_shrinkage

# The most times that the last run starts its lost components again.
RESTARTS = 3

# Beyond this many rows the evidence ranks as the likelihood does, and float32 would blur it.
_MOST_ROWS_SCORED = 1e5


class Plan(NamedTuple):
    """The static choices in a call to `fit`."""

    k: int
    on_unconverged: str = "nan"
    progress: bool = False
    width: int | None = None  # What to pad K to.
    shrinks: bool = False  # Whether the prior is to come from the data.
    effort: search.Effort = search.Effort()


def check_request(key: Any, n_components: Any, n_init: Any, init: Any) -> tuple[int, np.int32]:
    """K, and the number of runs, with −1 for the default."""
    inputs.require_key(key)
    k = inputs.count(n_components, "n_components")
    if init is not None:
        inputs.require_kind(init, "init", Mixture)
    if init is not None and init.n_components != k:
        raise ValueError(f"init must be a Mixture of {k} components, or None for a search.")
    return k, np.int32(-1 if n_init is None else inputs.count(n_init, "n_init"))


def takes_auto_prior(options: Any) -> bool:
    """Whether `prior="auto"` was asked for. It is taken out of the options, being no prior yet."""
    return (
        isinstance(prior := options.get("prior"), str)
        and prior == "auto"
        and bool(options.pop("prior"))
    )


def rows_scored(drawn: Rows, problem: Problem) -> Float[Array, ""]:
    """The rows that the sample counts as. A weight of 2 is two, and one under 1 is still a row."""
    xp, weights = namespace(drawn.x), drawn.counted
    live = (weights > 0).sum().astype(weights.dtype)
    lightness = xp.where(weights > 0, 1 / xp.where(weights > 0, weights, 1), 0).sum() / live
    n_rows = weights.sum() * xp.maximum(live / problem.census.n_rows, lightness)
    return n_rows.clip(2, _MOST_ROWS_SCORED)


class Prepared(NamedTuple):
    """What the sample has given, for the run on all the rows."""

    setup: Setup
    start: Mixture
    searched: run.Outcome | None  # The run that the start came from.
    restart: Callable[[Mixture, Array, Array], Mixture]  # Of a model, what it lost, and a count.


def prepare(
    chance: Chance, drawn: Rows, problem: Problem, init: Mixture | None, n_runs: Array, plan: Plan
) -> Prepared:
    xp, request, census = namespace(drawn.x), problem.request, problem.census
    floor = measure(drawn, census, request)
    setup = Setup(request, floor, width=plan.width)

    status, n_rows = problem.status(plan.k), rows_scored(drawn, problem)
    is_bayesian = isinstance(request.family, Variational)
    needs_prior = plan.shrinks or (is_bayesian and request.prior is None)

    def restart(model: Mixture, which: Array, count: Array) -> Mixture:
        new = moves.restart(model.gaussians(), which, drawn, setup, chance.fork(-1 - count))
        return request.family.start(request.hold(new), setup)

    def explore(setup: Setup, n_runs: Array, effort: search.Effort) -> run.Outcome:
        """The best run on the sample."""
        if init is not None:
            data = cut(drawn, request, plan.k)
            begun = run.begin(init, data, setup, status)
            return run.converge(begun, data, setup, search.stopping(drawn, effort.most_steps))
        n_runs = xp.where(status == RUNNING, n_runs, 0)
        with counting(plan.progress, "starts") as count:
            return search.search(chance, drawn, setup, plan.k, n_rows, n_runs, effort, count)

    def with_prior(found: run.Outcome) -> Setup:
        return pruning.with_default_prior(setup, found, n_rows) if needs_prior else setup

    if init is not None and not needs_prior:
        return Prepared(setup, init, None, restart)
    if is_bayesian:  # It starts from a few steps of EM, with a component in every cluster.
        plain = replace(setup, request=replace(request, family=Family()))
        brief = plan.effort._replace(most_steps=min(plan.effort.most_steps, pruning.FIRST_STEPS))
        found = explore(plain, xp.where(n_runs < 0, search.N_VIEWS, n_runs), brief)
        setup = with_prior(found)
        if init is not None:
            return Prepared(setup, init, None, restart)
        found = pruning.prune(found.model, drawn, setup, n_rows)
        setup = with_prior(found)
        return Prepared(setup, found.model.gaussians(), None, restart)
    found = explore(setup, n_runs, plan.effort)
    if plan.shrinks:
        row_weight = census.weight / xp.maximum(census.weight, census.n_rows)
        setup = with_shrinkage(found, drawn, setup, n_rows, row_weight)
    start = found.model
    if init is None and not request.anchored and drawn.labels is None:
        # An order that does not depend on the path of the search.
        place = xp.where(
            start.weights > 0, start.means[:, (census.high > census.low).argmax()], np.inf
        )
        order = xp.argsort(place, stable=True)
        start = start.map_components(lambda a: a[order])
    return Prepared(setup, start, found, restart)


def sample_and_prepare(
    chance: Chance, problem: Problem, init: Mixture | None, n_runs: Array, plan: Plan
) -> Prepared:
    size = sample.capacity(plan.k, problem.rows.x.shape[1], problem.request.structure)
    drawn = sample.draw(chance.fork(0), problem.data, size)
    drawn = control.fetched(drawn)
    return prepare(chance.fork(1), drawn, problem, init, n_runs, plan)


def finish(
    outcome: run.Outcome,
    problem: Problem,
    prepared: Prepared,
    stopping: Stopping,
    converge: Callable[[run.Outcome, Array], run.Outcome],
    n_restarts: int = 0,
) -> run.Outcome:
    """EM to its limit. Components that are lost start again, or in the end are reported."""
    xp = namespace(outcome.raised)

    def attempt(state: tuple[run.Outcome, Array]) -> tuple[run.Outcome, Array]:
        outcome, n_restarts = state
        outcome = converge(outcome, n_restarts)
        which = moves.lost(
            outcome, prepared.setup, xp.maximum(problem.census.weight, problem.census.n_rows)
        )
        failed = is_sound(outcome.status) & which.any()
        again = failed & (n_restarts < RESTARTS) & (outcome.n_passes < stopping.max_iter)
        restarted = partial(prepared.restart, outcome.model, which, n_restarts)
        status = xp.where(failed, np.int32(Status.COLLAPSED), outcome.status)
        status, following = (
            xp.where(again, np.int32(RUNNING), status),
            control.when(again, restarted, outcome.following),
        )
        objective = xp.where(again, -np.inf, outcome.objective)
        return outcome._replace(
            following=following, status=status, objective=objective
        ), n_restarts + 1

    first = (outcome, xp.asarray(n_restarts, np.int32))
    return control.while_loop(lambda state: state[0].status == RUNNING, attempt, first)[0]


def _solve(
    plan: Plan,
    chance: Chance,
    problem: Problem,
    init: Mixture | None,
    stopping: Stopping,
    n_runs: Array,
) -> tuple[run.Outcome, Setup]:
    setup, start, *_ = prepared = sample_and_prepare(chance, problem, init, n_runs, plan)
    with counting(plan.progress, "steps") as count:
        converge = lambda o, _: run.converge(o, problem.data, setup, stopping, run.showing(count))
        begun = run.begin(start, problem.data, setup, problem.status(plan.k))
        return finish(begun, problem, prepared, stopping, converge), setup


@control.driven(5)
def solve(
    key: PRNGKeyArray,
    problem: Problem,
    init: Mixture | None,
    stopping: Stopping,
    n_runs: Int[Array, ""],
    plan: Plan,
) -> tuple[Fit, run.Outcome, Setup]:
    floats, alone = problem.floats(plan.k), expectation.is_large(problem.data)
    fixed = control.constant((problem, init, stopping))
    outcome, setup = few_at_a_time(partial(_solve, plan), floats, alone)(
        Chance.of(key), *fixed, n_runs
    )
    # Only the request as it was given carries a derivative, and not a prior that the search chose.
    prior = problem.request.prior or setup.request.prior
    setup = replace(setup, request=replace(problem.request, prior=prior))
    outcome = run.with_derivative(outcome, problem.data, setup, plan.on_unconverged)
    return run.report(outcome, problem), outcome, setup
