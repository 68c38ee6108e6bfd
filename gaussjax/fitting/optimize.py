"""The same likelihood as EM's, maximised by any optax optimiser."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from gaussjax.core import inputs
from gaussjax.core.devices import compiled
from gaussjax.core.pytree import choose, take
from gaussjax.core.rows import Rows
from gaussjax.expectation import expect, expected_log_density
from gaussjax.fitting import implicit, loop
from gaussjax.fitting.descent import Objective, descend
from gaussjax.fitting.em import begin_from
from gaussjax.fitting.options import Options
from gaussjax.fitting.problem import Problem, pose
from gaussjax.fitting.result import Fit, Status, first_flagged
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.unconstrained import Unconstrained, as_mixture, nearby, origin

if TYPE_CHECKING:
    import optax

# The loss is counted down from this, whatever the units, since line searches use relative slack.
_FIRST_LOSS = 10.0

# EM's steps are natural-gradient steps. A few of them first keep L-BFGS, whose own early steps are
# long and blind, from leaving the start's basin, and make the whitening fit the data.
_FIRST_EM_STEPS = 5

# A variance that has shrunk this many times, and has not settled, is on its way to zero (M9).
_COLLAPSE = 1e5


def optimize(
    model: Mixture | Gaussian,
    x: Any,
    optimizer: "optax.GradientTransformation | None" = None,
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
    to the units or the number of rows. Each gradient is one pass, by Fisher's identity (M7).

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
    implicit.fallback(on_unconverged)
    problem, start = pose(x, as_mixture(model), options)
    dtype = problem.rows.x.dtype
    if tol is None:
        tol = 0.03 if batch_size else loop.default_tol(dtype) / 10
    stopping = loop.Stopping.of(max_iter, tol, dtype)
    return _optimize(start, problem, stopping, key, optimizer, batch_size, on_unconverged)


def likelihood(mixture: Mixture, rows: Rows) -> Float[Array, ""]:
    """ℓ, with the gradient of Q, which is the same (M7) and needs only the statistics."""
    seen, log_likelihood = expect(lax.stop_gradient(mixture), rows, mixture.structure)
    q = expected_log_density(mixture, seen)
    return log_likelihood + (q - lax.stop_gradient(q))


@compiled(4, 5, 6)
def _optimize(
    start: Mixture,
    problem: Problem,
    stopping: loop.Stopping,
    key: PRNGKeyArray | None,
    optimizer: "optax.GradientTransformation | None",
    batch_size: int | None,
    on_unconverged: str,
) -> Fit:
    start, fixed, stopping = lax.stop_gradient((start, problem, stopping))
    rows, spec, weight = fixed.rows, fixed.spec, jnp.maximum(fixed.census.weight, 1e-30)
    state = begin_from(start, fixed, stopping)
    # One EM step also brings a start into the structure.
    least = int(start.structure != spec.structure)
    if most := max(least, _FIRST_EM_STEPS * (optimizer is None and batch_size is None)):
        n_first = stopping.max_iter.clip(least, most)
        state = loop.run(state, rows, spec, stopping, lambda state: state.n_passes < n_first)
    start, dtype = state.model, rows.x.dtype

    def model(raw: Unconstrained) -> Mixture:
        return spec.hold(nearby(start, raw))

    def minibatch(step: Array) -> Rows:
        assert key is not None
        assert batch_size is not None
        picks = jax.random.randint(jax.random.fold_in(key, step), (batch_size,), 0, len(rows))
        batch = replace(take(rows, picks), mesh=None, axes=())
        return replace(batch, weights=batch.counted * (len(rows) / batch_size))

    baseline = likelihood(start, rows) + spec.log_prior(start)

    def loss(raw: Unconstrained, step: Array | None = None) -> Array:
        mixture = model(raw)
        total = likelihood(mixture, rows if step is None else minibatch(step)) + spec.log_prior(
            mixture
        )
        return jnp.where(jnp.isnan(total), jnp.inf, _FIRST_LOSS - (total - baseline) / weight)

    def reached(raw: Unconstrained, value: Array) -> Array:
        return baseline + (_FIRST_LOSS - value) * weight - spec.log_prior(model(raw))

    rounding = 16 * jnp.finfo(dtype).eps * (_FIRST_LOSS + abs(baseline) / weight)
    objective = Objective(loss, batch_size is not None, rounding, reached)
    sound = (state.status < int(Status.TOO_FEW_ROWS)) & jnp.isfinite(baseline)
    root_d = start.n_features**0.5  # `tol` is for each column.
    end = descend(
        objective,
        origin(start),
        optimizer,
        replace(stopping, tol=stopping.tol * root_d),
        state,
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
    at_fault = state.status >= int(Status.TOO_FEW_ROWS)
    state = replace(
        state,
        best=mixture,
        log_likelihood=jnp.where(sound, likelihood(mixture, rows), jnp.nan),
        distance=slope * 10,
        n_passes=end.n_steps,
        status=jnp.where(at_fault, state.status, first_flagged(ending)),
        history=end.history,
    )
    return implicit.conclude(state, problem, on_unconverged)
