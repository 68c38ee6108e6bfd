"""The compiled program behind `fit`: sample, floor, search, and EM on all the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from gaussjax.core import effort, inputs
from gaussjax.core.batching import in_blocks
from gaussjax.core.devices import compiled
from gaussjax.core.pytree import choose, take
from gaussjax.core.rows import Rows
from gaussjax.fitting import collapse, implicit, loop, search, starts, subsample
from gaussjax.fitting.census import Census
from gaussjax.fitting.em import begin_from
from gaussjax.fitting.floor import Floor
from gaussjax.fitting.maximisation import Spec
from gaussjax.fitting.problem import Problem
from gaussjax.fitting.result import Fit
from gaussjax.mixture import Mixture


def check_request(key: Any, n_components: Any, n_init: Any, init: Any) -> tuple[int, int]:
    """K, and the number of trials, with zero for the default."""
    if not hasattr(key, "dtype") or not (
        jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.dtype == jnp.uint32
    ):
        raise TypeError("The first argument is a random key. Pass jax.random.key(seed).")
    k = inputs.count(n_components, "n_components")
    if init is not None and not (isinstance(init, Mixture) and init.n_components == k):
        raise ValueError(f"init must be a Mixture of {k} components, or None for a search.")
    return k, 0 if n_init is None else inputs.count(n_init, "n_init")


def _with_floor(spec: Spec, sample: Rows, census: Census) -> Spec:
    floor = Floor.of(sample, census, spec.structure)
    if spec.informed is not None:  # The prior knows the scale, however few the rows.
        known = jnp.sqrt(spec.informed.mode().variance)
        floor = Floor(jnp.where(known > 0, known, jnp.inf).min(0), floor.without_flat().flat)
    if spec.ridge is not None:  # A ridge already holds the flat directions open.
        floor = choose(spec.ridge > 0, floor.without_flat(), floor)
    return replace(spec, floor=floor)


def _find_start(
    key: PRNGKeyArray, sample: Rows, problem: Problem, k: int, asked: Array | int
) -> Mixture:
    """The winner of the search, ready for all the rows."""
    spec, census, (_, d), dtype = problem.spec, problem.census, sample.x.shape, sample.x.dtype
    if k == 1:
        return starts.from_partition(jnp.zeros(len(sample), jnp.int32), sample, spec, k)
    n_sampled = (sample.counted > 0).astype(dtype).sum()
    used = jnp.asarray(k if spec.active is None else spec.active.sum(), dtype)
    default = search.default_trials(census.n_rows, n_sampled, used, d, spec.structure)
    n_trials = jnp.where(problem.fault(k) < 0, jnp.where(asked > 0, asked, default), 0)
    found = search.search(key, sample, spec, k, n_trials)
    start, movable = found.mixture, not spec.anchored and sample.labels is None
    if len(sample) >= subsample.capacity(k, d, spec.structure):
        start = choose(census.n_rows > n_sampled, collapse.release(found, spec, movable), start)
    if movable:  # An order that does not depend on the path of the search.
        first_varying = (census.high > census.low).argmax()
        place = jnp.where(start.weights > 0, start.means[:, first_varying], jnp.inf)
        start = take(start, jnp.argsort(place, stable=True))
    return start


def prepare(
    key: PRNGKeyArray,
    sample: Rows,
    problem: Problem,
    init: Mixture | None,
    stopping: loop.Stopping,
    n_trials: Array | int,
    k: int,
) -> tuple[Problem, loop.State]:
    """The problem with its floor, and the first state of the loop over all the rows."""
    problem = replace(problem, spec=_with_floor(problem.spec, sample, problem.census))
    if init is None:
        init = _find_start(key, sample, problem, k, n_trials)
        blank = search.blank(k, init.n_features, init.means.dtype, init.structure)
        init = choose((problem.fault(k) < 0) & init.is_valid(), init, blank)
    state = begin_from(init, problem, stopping)
    return problem, replace(state, restarts=jnp.int32(collapse.RESTARTS))


def solver_for(problem: Problem, k: int, others: Any, n_calls: int = 1) -> Callable:
    """`solve`, compiled to suit so many calls with this problem and these other arguments."""
    (n, d), complete = problem.rows.x.shape, problem.rows.complete
    work = n_calls * search.step_cost(n, k, d, problem.spec.structure) * (1 if complete else d)
    return effort.matched(solve, problem.rows, work, (problem, others), static=(5, 6))


@compiled(5, 6)
def solve(
    key: PRNGKeyArray,
    problem: Problem,
    init: Mixture | None,
    stopping: loop.Stopping,
    n_trials: Int[Array, ""] | int,
    k: int,
    on_unconverged: str,
) -> tuple[Fit, Array]:
    """All of `fit`, as one program. Also returns the score that `collapse.judge` gives it."""
    converge = in_blocks(partial(_converge, k), problem.floats(k))
    fixed = lax.stop_gradient((problem, init, stopping))
    state, floor, score = converge(key, *fixed, jnp.asarray(n_trials, jnp.int32))
    problem = replace(problem, spec=replace(problem.spec, floor=floor))
    return implicit.conclude(state, problem, on_unconverged), score


def _converge(
    k: int,
    key: PRNGKeyArray,
    problem: Problem,
    init: Mixture | None,
    stopping: loop.Stopping,
    n_trials: Array,
) -> tuple[loop.State, Floor | None, Array]:
    rows, census = problem.rows, problem.census
    size = subsample.capacity(k, rows.x.shape[1], problem.spec.structure)
    sample = subsample.subsample(key, rows, size)
    if len(rows) <= size and rows.mesh is None:
        # The sample is then all the rows, and both loops share their kernels.
        rows = sample
    problem, state = prepare(key, sample, problem, init, stopping, n_trials, k)
    spec = problem.spec
    attempt = lambda state: collapse.revive(
        loop.run(state, rows, spec, stopping), problem, stopping
    )
    state = lax.while_loop(lambda state: state.running, attempt, state)
    score = state.log_likelihood
    if spec.active is not None:  # Only `select`, which pads K, compares finished fits.
        score = collapse.judge(state.best, score, census.weight, census.n_rows, spec).score
    return state, spec.floor, score
