"""One run of EM, by scikit-learn's rules wherever a parameter has been set."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gaussjax.core import control
from gaussjax.covariance import structures
from gaussjax.data import inputs
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.families.base import Setup
from gaussjax.em.problem import Problem
from gaussjax.iterate.stopping import Stopping
from gaussjax.search import search, solver
from gaussjax.search.chance import Chance


def start_maker(estimator: Any, theirs: Any, x: np.ndarray, random: Any) -> Callable[[], Any]:
    """Each call gives scikit-learn's own estimator, at the start that it would make next."""
    e, x = estimator, np.where(np.isnan(x), np.nanmean(x, axis=0), x).astype(np.float64)
    variances = x.var(0)
    least = 1e-6 * float(variances.min(where=variances > 0, initial=1))
    maker = theirs(**e.get_params()).set_params(
        covariance_type=e.covariance_type if e.covariance_type in structures.COMMON else "full",
        reg_covar=least if e.reg_covar is None else e.reg_covar,
        init_params=e.init_params or "kmeans",
        random_state=random,
        **{"max_iter": 0, "n_init": 1, "tol": 0, "warm_start": False, "verbose": 0},
    )
    maker.covariances_ = None  # Given precisions and no steps, it reads this without having set it.
    return lambda: maker.fit(x)


@control.driven()
def one_run(
    estimator: Any,
    problem: Problem,
    start: Mixture | None,
    seed: int,
    number: int,
    bound_before: float,
    per_row: float,
) -> tuple[run.Outcome, Setup]:
    """From `start`, or else from the search. The winning start's steps count towards `max_iter`.

    `bound_before` is the log-likelihood one step before `start`, which a warm start knows.
    `per_row` turns `tol` into a gain for each row.
    """
    e, dtype, k = estimator, problem.rows.x.dtype, estimator.n_components
    tol, criterion = (None, "distance") if e.tol is None else (e.tol * per_row, "likelihood")
    stopping = Stopping.of(e.max_iter, tol, dtype, True, criterion)
    start, textbook = inputs.converted(start, dtype), e.reg_covar is not None
    setup, searched, prepared = Setup(problem.request), None, None
    if start is None or not textbook:
        # A repair builds on another run's steps, so a short budget allows only fresh starts.
        short = e.max_iter < search.Effort().most_steps
        alone = e.n_init and number != 1
        n_runs, first = (
            (1, number % search.N_VIEWS) if alone else (search.N_VIEWS if short else -1, 0)
        )
        effort = search.Effort(first, min(e.max_iter, search.Effort().most_steps))
        chance, plan = Chance(np.uint32(seed)), solver.Plan(k, effort=effort)
        prepared = solver.sample_and_prepare(chance, problem, start, np.int32(n_runs), plan)
        setup, start, searched = (
            replace(prepared.setup, floor=None) if textbook else prepared.setup,
            prepared.start,
            prepared.searched,
        )

    begun = run.begin(start, problem.data, setup)
    so_far = (
        searched._replace(n_passes=np.int32(max(searched.n_passes - 1, 0))) if searched else begun
    )
    room = max(len(so_far.history), 1 << min(int(e.max_iter), 1 << 20).bit_length())
    history = np.pad(so_far.history, (0, room - len(so_far.history)), "edge")
    begun = begun._replace(
        n_passes=so_far.n_passes, history=history, objective=dtype.type(bound_before)
    )
    converge = lambda outcome, _: run.converge(outcome, problem.data, setup, stopping)
    if prepared is None or textbook:
        return converge(begun, 0), setup
    return solver.finish(begun, problem, prepared, stopping, converge), setup
