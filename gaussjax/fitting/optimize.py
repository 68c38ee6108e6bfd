"""The same likelihood as EM's, maximised by any optax optimiser."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from gaussjax.core import inputs, linalg
from gaussjax.core.devices import compiled
from gaussjax.core.pytree import choose, take
from gaussjax.core.rows import Rows
from gaussjax.expectation import expect, expected_log_density
from gaussjax.fitting import implicit, loop
from gaussjax.fitting.em import begin_from
from gaussjax.fitting.problem import Options, Problem, pose
from gaussjax.fitting.result import Fit, Status, first_flagged
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.unconstrained import Unconstrained, as_mixture, nearby, origin

if TYPE_CHECKING:
    import optax

# The loss is counted down from this, whatever the units, since line searches use relative slack.
_FIRST_LOSS = 10.0
_PATIENCE = 20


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
        optimizer: The default is L-BFGS, or with `batch_size`, Adam at a rate that decays to zero.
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


class _Descent(NamedTuple):
    raw: Any  # An `Unconstrained`.
    memory: Any  # The optimiser's.
    best: Unconstrained
    least_loss: Array
    slope: Array  # The norm of the gradient at `best`.
    idle: Array  # Steps since the loss or the slope last fell.
    n_steps: Array
    history: Array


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
    import optax  # Slow to import, and only this function needs it.

    start, fixed, stopping = lax.stop_gradient((start, problem, stopping))
    rows, spec, weight = fixed.rows, fixed.spec, jnp.maximum(fixed.census.weight, 1e-30)
    state = begin_from(start, fixed, stopping)
    if start.structure != spec.structure:  # One EM step brings it into the structure.
        state = choose(state.running, loop.iterate(state, rows, spec, stopping), state)
    start, dtype = state.model, rows.x.dtype

    def model(raw: Unconstrained) -> Mixture:
        moved = nearby(start, raw)
        return moved if spec.frozen is None else spec.frozen.hold(moved)

    baseline = likelihood(start, rows) + spec.log_prior(start)

    def loss(raw: Unconstrained, rows: Rows = rows) -> Array:
        mixture = model(raw)
        value = (
            _FIRST_LOSS - (likelihood(mixture, rows) + spec.log_prior(mixture) - baseline) / weight
        )
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def minibatch(step: Array) -> Rows:
        assert key is not None
        assert batch_size is not None
        picks = jax.random.randint(jax.random.fold_in(key, step), (batch_size,), 0, len(rows))
        batch = replace(take(rows, picks), mesh=None, axes=())
        return replace(batch, weights=batch.counted * (len(rows) / batch_size))

    if optimizer is None:
        progress = lambda step: step.astype(dtype) / stopping.max_iter.astype(dtype)
        rate = lambda step: 0.02 * (1 + jnp.cos(jnp.pi * progress(step)))
        optimizer = optax.adam(rate) if batch_size else optax.lbfgs(memory_size=20)
    solver = optax.with_extra_args_support(optimizer)
    norm = lambda gradient: optax.tree.norm(gradient) / start.n_features**0.5

    def step(now: _Descent) -> _Descent:
        value_fn = loss if batch_size is None else partial(loss, rows=minibatch(now.n_steps))
        cached = all(optax.tree.get(now.memory, name) is not None for name in ("value", "grad"))
        if cached and batch_size is None:  # A line search has been here already.
            value, gradient = optax.value_and_grad_from_state(loss)(now.raw, state=now.memory)
        else:
            value, gradient = jax.value_and_grad(value_fn)(now.raw)
        with jax.default_matmul_precision("highest"):
            updates, memory = solver.update(
                gradient, now.memory, now.raw, value=value, grad=gradient, value_fn=value_fn
            )
        value, slope = jnp.asarray(value, dtype), norm(gradient)
        # Near the top the loss is flat to rounding, and only the slope still tells points apart.
        level = value <= now.least_loss + 16 * jnp.finfo(dtype).eps * (
            _FIRST_LOSS + abs(baseline) / weight
        )
        better = (value < now.least_loss) | (level & (slope < now.slope))
        better = jnp.isfinite(slope) if batch_size else better & jnp.isfinite(slope)
        reached = baseline + (_FIRST_LOSS - value) * weight - spec.log_prior(model(now.raw))
        return _Descent(
            raw=optax.apply_updates(now.raw, updates),  # pyright: ignore[reportArgumentType]
            memory=memory,
            best=choose(better, now.raw, now.best),
            least_loss=jnp.minimum(value, now.least_loss),
            slope=jnp.where(better, slope, now.slope),
            idle=jnp.where(better | (not cached) & jnp.isfinite(value), 0, now.idle + 1),
            n_steps=now.n_steps + 1,
            history=loop.record(now.history, now.n_steps, reached),
        )

    def going(now: _Descent) -> Array:
        flat = (now.slope <= stopping.tol) & (batch_size is None)
        return sound & ~flat & (now.idle < _PATIENCE) & (now.n_steps <= stopping.max_iter)

    sound = (state.status < int(Status.TOO_FEW_ROWS)) & jnp.isfinite(baseline)
    zeros: Any = origin(start)
    infinity, zero = jnp.asarray(jnp.inf, dtype), jnp.int32(0)
    first = _Descent(
        zeros, solver.init(zeros), zeros, infinity, infinity, zero, zero, state.history
    )  # pyright: ignore
    end = lax.while_loop(going, step, first)

    mixture = choose(sound, model(end.best), start)
    slope = norm(jax.grad(loss)(end.best)) if batch_size else end.slope
    stalled = end.idle >= _PATIENCE
    shrunk = (mixture.components.scale.precisions * start.components.variance).max() / (
        start.components.scale.precisions * start.components.variance
    ).max()
    ending = {
        Status.INVALID_START: ~sound,
        Status.CONVERGED: (slope <= stopping.tol) | (stalled & (slope <= 30 * stopping.tol)),
        Status.COLLAPSED: shrunk * linalg.resolution(start.n_features, jnp.float32) > 1,
        Status.STALLED: stalled,
        Status.MAX_ITER: jnp.array(True),
    }
    state = replace(
        state,
        best=mixture,
        log_likelihood=jnp.where(sound, likelihood(mixture, rows), jnp.nan),
        distance=slope * 10,
        n_passes=end.n_steps,
        status=jnp.where(
            state.status >= int(Status.TOO_FEW_ROWS), state.status, first_flagged(ending)
        ),
        history=end.history,
    )
    return implicit.conclude(state, problem, on_unconverged)
