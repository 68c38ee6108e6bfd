"""The same likelihood as EM's, maximised by any optax optimiser."""

from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Float, PRNGKeyArray

from gaussjax.core import control
from gaussjax.core.arrays import Array
from gaussjax.core.pytree import choose
from gaussjax.core.status import Status, blames_input, first_flagged
from gaussjax.data import inputs
from gaussjax.data.rows import Rows
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture, as_mixture
from gaussjax.distributions.unconstrained import Unconstrained, nearby, origin
from gaussjax.em import expectation, run
from gaussjax.em.families.base import Setup
from gaussjax.em.kernels.interface import Frame
from gaussjax.em.objective import expected_log_density
from gaussjax.em.options import Options
from gaussjax.em.problem import Problem, read
from gaussjax.gradient.descent import Objective, descend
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
    problem, start = call.whole(), call.start
    start.require_gaussian("optimize")
    dtype = problem.rows.x.dtype
    if tol is None:
        tol = 0.03 if batch_size else default_tol(dtype) / 10
    stopping = Stopping.of(max_iter, tol, dtype)
    return call.deliver(
        _optimize(start, problem, stopping, key, optimizer, batch_size, on_unconverged)
    )


def likelihood(mixture: Mixture, rows: Rows, memory: Any = None) -> Float[Array, ""]:
    """ℓ, with the gradient of Q, which is the same (Fisher's identity) and needs only sums."""
    terms = lax.stop_gradient(mixture).terms()
    frame = Frame.of(terms, mixture.structure)
    promising = expectation.is_promising(terms, frame, rows.complete)
    (statistics, log_likelihood), _ = expectation.expect(terms, frame, rows, promising, memory)
    q = expected_log_density(mixture, statistics)
    return log_likelihood + (q - lax.stop_gradient(q))


def _sorted_for(start: Mixture, rows: Rows) -> Any:
    """The kernels' memory after a pass at the start. Its bounds hold for any model near that."""
    terms = start.terms()
    frame = Frame.of(terms, start.structure)
    memory = expectation.remember(terms, frame, rows)
    return memory and expectation.expect(terms, frame, rows, None, memory)[1]


@control.piece(4, 5, 6, fetch=False, hot=True)
def _optimize(
    start: Mixture,
    problem: Problem,
    stopping: Stopping,
    key: PRNGKeyArray | None,
    optimizer: optax.GradientTransformation | None,
    batch_size: int | None,
    on_unconverged: str,
) -> Fit:
    start, fixed, stopping = lax.stop_gradient((start, problem, stopping))
    rows, request, weight = fixed.rows, fixed.request, jnp.maximum(fixed.census.weight, 1e-30)
    setup, dtype = Setup(request), rows.x.dtype
    state = run.begin(start, rows, setup, fixed.status(start.n_components))
    # One EM step also brings a start into the structure.
    least = int(start.structure != request.structure)
    if most := max(least, _FIRST_EM_STEPS * (optimizer is None and batch_size is None)):
        state = run.converge(
            state,
            rows,
            setup,
            replace(
                stopping, max_iter=stopping.max_iter.clip(least, most) - 1, tol=0 * stopping.tol
            ),
        )
    start = state.following
    memory = None if batch_size else _sorted_for(start, rows)
    log_prior = lambda mixture: setup.family.penalty(mixture, setup)

    def model(raw: Unconstrained) -> Mixture:
        return request.hold(nearby(start, raw))

    def minibatch(step: Array) -> Rows:
        assert key is not None
        assert batch_size is not None
        n = jnp.asarray(len(rows)) if rows.length is None else rows.length
        picks = jax.random.randint(jax.random.fold_in(key, step), (batch_size,), 0, n)
        batch = replace(rows.map(lambda a: a[picks]), mesh=None, axes=())
        return replace(batch, weights=batch.counted * (n.astype(dtype) / batch_size))

    baseline = likelihood(start, rows, memory) + log_prior(start)

    def loss(raw: Unconstrained, step: Array | None = None) -> Array:
        mixture = model(raw)
        total = likelihood(mixture, rows if step is None else minibatch(step), memory) + log_prior(
            mixture
        )
        return jnp.where(jnp.isnan(total), jnp.inf, _FIRST_LOSS - (total - baseline) / weight)

    def reached(raw: Unconstrained, value: Array) -> Array:
        return baseline + (_FIRST_LOSS - value) * weight - log_prior(model(raw))

    rounding = 16 * jnp.finfo(dtype).eps * (_FIRST_LOSS + abs(baseline) / weight)
    objective = Objective(loss, batch_size is not None, rounding, reached)
    sound = ~blames_input(state.status) & jnp.isfinite(baseline)
    root_d = start.n_features**0.5  # `tol` is for each column.
    end = descend(
        objective,
        origin(start),
        optimizer,
        replace(stopping, tol=stopping.tol * root_d),
        state.n_passes,
        state.history,
        sound,
    )

    mixture, slope = choose(sound, model(end.best), start), end.slope / root_d
    tightness = lambda m: (m.components.scale.precisions * start.components.variance).max()
    ending = {
        Status.INVALID_START: ~sound,
        Status.CONVERGED: slope <= jnp.where(end.stalled, 30, 1) * stopping.tol,
        Status.COLLAPSED: tightness(mixture) > _COLLAPSE * tightness(start),
        Status.STALLED: end.stalled,
        Status.MAX_ITER: jnp.array(True),
    }
    state = state._replace(
        model=mixture,
        log_likelihood=jnp.where(sound, likelihood(mixture, rows, memory), jnp.nan),
        distance=slope * 10,
        n_passes=end.n_steps,
        status=jnp.where(blames_input(state.status), state.status, first_flagged(ending)),
        history=end.history,
    )
    state = run.with_derivative(state, problem.data, Setup(problem.request), on_unconverged)
    return run.report(state, problem)
