"""The compiled program behind `fit`: sample, floor, search, and EM on all the rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from gaussjax.core import inputs
from gaussjax.core.batching import in_blocks
from gaussjax.core.devices import compiled
from gaussjax.core.pytree import choose, take
from gaussjax.core.rows import Rows
from gaussjax.fitting import implicit, loop, search, starts, subsample
from gaussjax.fitting.census import Census
from gaussjax.fitting.em import begin_from
from gaussjax.fitting.floor import Floor
from gaussjax.fitting.maximisation import Spec
from gaussjax.fitting.problem import Problem
from gaussjax.fitting.result import Fit, Status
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


def with_floor(spec: Spec, sample: Rows, census: Census) -> Spec:
    floor = Floor.of(sample, census, spec.structure)
    if spec.informed is not None:  # The prior knows the scale, however few the rows.
        known = jnp.sqrt(spec.informed.mode().variance)
        floor = Floor(jnp.where(known > 0, known, jnp.inf).min(0), floor.without_flat().flat)
    if spec.ridge is not None:  # A ridge already holds the flat directions open.
        floor = choose(spec.ridge > 0, floor.without_flat(), floor)
    return replace(spec, floor=floor)


def find_start(
    key: PRNGKeyArray,
    sample: Rows,
    census: Census,
    spec: Spec,
    k: int,
    n_trials: Array,
    sound: Array,
) -> Mixture:
    """The winner of the search, ready for all the rows."""
    dtype, d = sample.x.dtype, sample.x.shape[1]
    n_sampled = (sample.counted > 0).astype(dtype).sum()
    used = jnp.asarray(k if spec.active is None else spec.active.sum(), dtype)
    default = search.default_trials(census.n_rows, n_sampled, used, d, spec.structure)
    n_trials = jnp.where(sound, jnp.where(n_trials > 0, n_trials, default), 0)
    if k == 1:
        start = starts.from_partition(jnp.zeros(len(sample), jnp.int32), sample, spec, k)
        return choose(sound & start.is_valid(), start, search.blank(k, d, dtype, spec.structure))
    found = search.search(key, sample, spec, k, n_trials)
    start, per_component = found.mixture, spec.prior is not None or sample.labels is not None
    if len(sample) >= subsample.capacity(k, d, spec.structure):
        released = search.release(found, spec, movable=not per_component)
        start = choose(census.n_rows > n_sampled, released, start)
    if not per_component:  # An order that does not depend on the path of the search.
        first_varying = (census.high > census.low).argmax()
        place = jnp.where(start.weights > 0, start.means[:, first_varying], jnp.inf)
        start = take(start, jnp.argsort(place, stable=True))
    return choose(sound & start.is_valid(), start, search.blank(k, d, dtype, spec.structure))


def flag_collapse(state: loop.State, spec: Spec) -> loop.State:
    collapsed = (state.status <= int(Status.MAX_ITER)) & search.is_collapsed(state.best, spec)
    return replace(state, status=jnp.where(collapsed, int(Status.COLLAPSED), state.status))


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
    """All of `fit`, as one program. Also returns the log-likelihood as `search.judge` scores it."""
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
    spec = with_floor(problem.spec, sample, census)
    init = init or find_start(key, sample, census, spec, k, n_trials, problem.fault(k) < 0)
    state = begin_from(init, replace(problem, spec=spec), stopping)
    state = flag_collapse(loop.run(state, rows, spec, stopping), spec)
    score = state.log_likelihood
    if spec.active is not None:  # Only `select`, which pads K, compares finished fits.
        score = search.judge(state.best, score, census.weight, census.n_rows, spec).score
    return state, spec.floor, score
