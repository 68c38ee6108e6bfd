"""The same likelihood as EM's, maximised by any optax optimiser."""

from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Float, PRNGKeyArray

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array, to_host
from gaussjax.core.progress import counting
from gaussjax.core.pytree import choose, pytree
from gaussjax.core.status import Status, blames_input, first_flagged
from gaussjax.data import inputs
from gaussjax.data.rows import Rows
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture, as_mixture
from gaussjax.distributions.unconstrained import Unconstrained, nearby, origin
from gaussjax.em import expectation, pace, run
from gaussjax.em.families.base import Setup
from gaussjax.em.kernels.interface import Frame
from gaussjax.em.objective import expected_log_density
from gaussjax.em.options import Options
from gaussjax.em.problem import Problem, read
from gaussjax.gradient import descent
from gaussjax.gradient.descent import Descent, Objective
from gaussjax.iterate import fixed_point
from gaussjax.iterate.result import Fit
from gaussjax.iterate.stopping import Stopping, default_tol

# The loss is counted down from this, whatever the units, since line searches use relative slack.
_FIRST_LOSS = 10.0

# EM's steps are natural-gradient steps. A few of them first keep L-BFGS, whose own early steps are
# long and blind, from leaving the start's basin, and make the whitening fit the data.
_FIRST_EM_STEPS = 5

# A variance that has shrunk this many times, and has not settled, is on its way to zero.
_COLLAPSE = 1e5


def optimize(
    model: Mixture | Gaussian,
    x: Any,
    optimizer: optax.GradientTransformation | None = None,
    *,
    key: PRNGKeyArray | None = None,
    batch_size: int | None = None,
    max_iter: Any = 1000,
    tol: Any = None,
    on_unconverged: str = "nan",
    progress: bool = False,
    **options: Unpack[Options],
) -> Fit:
    """Maximises the likelihood by gradient, from this start and in coordinates that it whitens.

    The optimiser sees the mean negative log-likelihood of a row, so its step size needs no tuning
    to the units or the number of rows. Each gradient is one pass, by Fisher's identity.

    Args:
        model: The start. A Gaussian comes back as `fit.gaussian`.
        x: The rows, (N, D).
        optimizer: The default is L-BFGS after five EM steps, or with `batch_size`, Adam at a rate
            that decays to zero.
        key: Draws the minibatches.
        batch_size: The rows in a minibatch. All `max_iter` steps are then taken.
        max_iter: The most steps to take.
        tol: The gradient, in standard deviations, under which the fit has converged. The default
            is a tenth of that of `fit`, or 0.03 with minibatches.
        on_unconverged: The derivative of a fit that missed its limit, "nan" or "zero".
        progress: Whether a plain call counts its steps on a progress bar.
        **options: See `Options`.
    """
    if options.get("ridge") is not None:
        raise ValueError("ridge= changes the M-step, and optimize has none. Pass a prior= instead.")
    if batch_size is not None:
        batch_size = inputs.count(batch_size, "batch_size")
        if key is None:
            raise ValueError("Minibatches are drawn at random. Pass key=jax.random.key(seed).")
        inputs.require_key(key)
    fixed_point.fallback(on_unconverged)
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError("optimizer must be one of optax's, such as optax.adam(0.03).")
    call = read(x, as_mixture(model), options)
    problem, dtype = call.problem, call.rows.x.dtype
    call.start.require_gaussian("optimize")
    if tol is None:
        tol = 0.03 if batch_size else default_tol(dtype) / 10
    stopping, method = Stopping.of(max_iter, tol, dtype), _Method(optimizer, batch_size)
    arguments = (call.start, problem, call.whole().rows, stopping, key)
    return call.deliver(_optimize(*arguments, method, on_unconverged, progress))


def likelihood(mixture: Mixture, rows: Rows, memory: Any = None) -> Float[Array, ""]:
    """ℓ, with the gradient of Q, which is the same (Fisher's identity) and needs only sums."""
    terms = lax.stop_gradient(mixture).terms()
    frame = Frame.of(terms, mixture.structure)
    (statistics, log_likelihood), _ = expectation.expect(terms, frame, rows, memory)
    q = expected_log_density(mixture, statistics)
    return log_likelihood + (q - lax.stop_gradient(q))


class _Method(NamedTuple):
    optimizer: optax.GradientTransformation | None
    batch_size: int | None


@pytree
class _Landscape:
    """The loss of a row, in coordinates that the start whitens."""

    start: Mixture
    rows: Rows
    setup: Setup
    weight: Float[Array, ""]
    at_start: Float[Array, ""]  # The log-likelihood.
    memory: Any  # The kernels', after a pass at the start. Its bounds hold for any model near that.
    key: PRNGKeyArray | None

    def model(self, raw: Unconstrained) -> Mixture:
        return self.setup.request.hold(nearby(self.start, raw))

    def is_sound(self, state: run.Outcome) -> Array:
        return ~blames_input(state.status) & jnp.isfinite(self.at_start)

    def minibatch(self, step: Array, size: int) -> Rows:
        assert self.key is not None
        n = jnp.asarray(self.rows.n_in_use)
        picks = jax.random.randint(jax.random.fold_in(self.key, step), (size,), 0, n)
        batch = replace(self.rows.map(lambda a: a[picks]), mesh=None, axes=())
        return replace(batch, weights=batch.counted * (n.astype(self.weight.dtype) / size))

    def objective(self, batch_size: int | None) -> Objective:
        log_prior = lambda mixture: self.setup.family.penalty(mixture, self.setup)
        baseline = self.at_start + log_prior(self.start)

        def loss(raw: Unconstrained, step: Array | None = None) -> Array:
            rows = self.rows if step is None else self.minibatch(step, batch_size or 0)
            mixture = self.model(raw)
            gain = likelihood(mixture, rows, self.memory) + log_prior(mixture) - baseline
            return jnp.where(jnp.isnan(gain), jnp.inf, _FIRST_LOSS - gain / self.weight)

        def reached(raw: Unconstrained, value: Array) -> Array:
            return baseline + (_FIRST_LOSS - value) * self.weight - log_prior(self.model(raw))

        rounding = 16 * jnp.finfo(baseline.dtype).eps * (_FIRST_LOSS + abs(baseline) / self.weight)
        return Objective(loss, batch_size is not None, rounding, reached)


@control.piece(2, fetch=False, hot=True)
def _survey(mixture: Mixture, rows: Rows, remembers: bool) -> tuple[Float[Array, ""], Any]:
    """The log-likelihood, and the kernels' memory after this pass."""
    terms = mixture.terms()
    frame = Frame.of(terms, mixture.structure)
    memory = expectation.remember(terms, frame, rows) if remembers else None
    (_, log_likelihood), memory = expectation.expect(
        terms, frame, rows, memory, tries_quadratic=False
    )
    return log_likelihood, memory


@control.piece(3, fetch=False)
def _first(land: _Landscape, state: run.Outcome, stopping: Stopping, method: _Method) -> Descent:
    point: Any = origin(land.start)
    sound = land.is_sound(state)
    solver = descent.solver_for(method.optimizer, method.batch_size is not None, stopping)
    return descent.begin(point, solver.init(point), state.n_passes, state.history, sound)


@control.piece(3, fetch=False, hot=True)
def _descend(
    land: _Landscape, now: Descent, stopping: Stopping, method: _Method, pause_at: Array
) -> Descent:
    solver = descent.solver_for(method.optimizer, method.batch_size is not None, stopping)
    return descent.descend(now, land.objective(method.batch_size), solver, stopping, pause_at)


@control.piece(4, hot=True)
def _ending(
    land: _Landscape, end: Descent, state: run.Outcome, stopping: Stopping, batch_size: int | None
) -> run.Outcome:
    start, slope = land.start, end.slope
    if batch_size:
        slope = optax.tree.norm(jax.grad(land.objective(None).loss)(end.best))
    sound = land.is_sound(state)
    mixture = choose(sound, land.model(end.best), start)
    tightness = lambda m: (m.components.scale.precisions * start.components.variance).max()
    ending = {
        Status.INVALID_START: ~sound,
        Status.CONVERGED: slope <= jnp.where(end.stalled, 30, 1) * stopping.tol,
        Status.COLLAPSED: tightness(mixture) > _COLLAPSE * tightness(start),
        Status.STALLED: end.stalled,
        Status.MAX_ITER: jnp.array(True),
    }
    return state._replace(
        model=mixture,
        distance=10 * slope / start.n_features**0.5,
        n_passes=end.n_steps,
        status=jnp.where(blames_input(state.status), state.status, first_flagged(ending)),
        history=end.history,
    )


@control.driven(5, 6, 7)
def _optimize(
    start: Mixture,
    problem: Problem,
    rows: Rows,
    stopping: Stopping,
    key: PRNGKeyArray | None,
    method: _Method,
    on_unconverged: str,
    progress: bool,
) -> Fit:
    start, fixed, rows, stopping = control.constant((start, problem, rows, stopping))
    setup, k, stochastic = Setup(fixed.request), start.n_components, method.batch_size is not None
    state = run.begin(start, fixed.data, setup, fixed.status(k))
    least = int(start.structure != setup.request.structure)  # One EM step brings it into that.
    if most := max(least, _FIRST_EM_STEPS * (method == (None, None))):
        few = replace(
            stopping, max_iter=stopping.max_iter.clip(least, most) - 1, tol=0 * stopping.tol
        )
        state = run.converge(state, fixed.data, setup, few)

    start, weight = state.following, fixed.census.weight.clip(1e-30)
    land = _Landscape(start, rows, setup, weight, *_survey(start, rows, not stochastic), key)
    stopping = replace(stopping, tol=stopping.tol * start.n_features**0.5)  # It is for each column.
    now = _first(land, state, stopping, method)
    if not control.is_plain():
        now = _descend(land, now, stopping, method, stopping.max_iter + 1)
    stride = machine.STEPS_PER_CALL if stochastic or pace.is_small(fixed.data) else 1
    with counting(progress, "steps") as count:
        while control.is_plain() and (seen := to_host(now)).is_going(stopping, stochastic):
            count(int(seen.n_steps))
            now = _descend(land, now, stopping, method, np.int32(seen.n_steps + stride))

    state = _ending(land, now, state, stopping, method.batch_size)
    reached = _survey(state.model, rows, not stochastic)[0]
    state = state._replace(
        log_likelihood=choose(blames_input(state.status), np.nan * reached, reached)
    )
    state = run.with_derivative(state, problem.data, Setup(problem.request), on_unconverged)
    return run.report(state, problem)
