"""The EM loop: when to stop, what to report, and how to jump ahead.

`advance` takes the result of one pass. So the same state machine serves a compiled loop, a scan
that is differentiated, and a Python loop over a stream.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from gaussjax.core import inputs
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose, leading, pytree, static
from gaussjax.core.rows import Rows
from gaussjax.expectation import expect
from gaussjax.fitting.acceleration import JUMPED, LANDED, SECOND, Jump, propose
from gaussjax.fitting.maximisation import Spec, maximise
from gaussjax.fitting.result import HISTORY, RUNNING, Status, first_flagged
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics

# Fast modes hide slow ones at first, and rounding hides the rate at the end. So the steps still to
# come are taken to be at least this many, and as many again as it took to get here.
_LEAST_HORIZON = 20.0


def default_tol(dtype: Any) -> float:
    """In standard deviations: far inside any statistical error, and clear of the rounding."""
    return 3e-4 if jnp.finfo(dtype).bits < 64 else 1e-6


@pytree
class Stopping:
    """When to stop. `max_iter` and `tol` are traced, so new values compile nothing."""

    max_iter: Int[Array, ""]
    tol: Float[Array, ""]
    accelerate: bool = static(default=False)
    criterion: str = static(default="distance")

    @staticmethod
    def of(
        max_iter: Any, tol: Any, dtype: Any, accelerate: bool = False, criterion: str = "distance"
    ) -> "Stopping":
        if criterion not in ("distance", "likelihood"):
            raise ValueError(f'criterion={criterion!r} is unknown. Use "distance" or "likelihood".')
        tol = default_tol(dtype) if tol is None else tol
        max_iter, tol = inputs.parameters(max_iter=max_iter, tol=tol)
        inputs.require(max_iter, lambda n: n >= 0, "max_iter is negative. Use 0 or more.")
        inputs.require(tol, lambda t: t >= 0, "tol is negative. Use 0 or more.")
        max_iter, tol = inputs.to_device(max_iter, jnp.int32), inputs.to_device(tol, dtype)
        return Stopping(max_iter, tol, accelerate and criterion == "distance", criterion)


@pytree
class State:
    """The loop between two passes."""

    model: Mixture  # To be passed over the data next.
    best: Mixture  # The last one accepted. The next five fields describe it.
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]  # With the log-prior.
    gain: Float[Array, ""]
    step: Float[Array, " p"]  # The EM step from it, in its own units.
    distance: Float[Array, ""]  # Estimated, to the limit.
    horizon: Float[Array, ""]
    n_passes: Int[Array, ""]
    restarts: Int[Array, ""]  # Those still allowed, should a component be lost.
    status: Int[Array, ""]
    history: Float[Array, " 128"]
    jump: Jump | None

    @property
    def running(self) -> Bool[Array, ""]:
        return self.status == RUNNING


def units(mixture: Mixture) -> Mixture:
    """For each parameter, about the change that moves the log-density of a typical row by 1."""
    root = jnp.sqrt(jnp.maximum(mixture.weights, 1e-6))
    size = jnp.sqrt(mixture.components.variance * mixture.n_features) / root[:, None]
    like = lambda a: jnp.broadcast_to(leading(size if a.ndim > 1 else size[:, 0], a), a.shape)
    scale = jax.tree.map(like, mixture.components.scale)
    return lax.stop_gradient(Mixture(root, Gaussian(size, scale), mixture.structure))


def begin(
    start: Mixture, stopping: Stopping, fault: Array | int = RUNNING, remember: bool = True
) -> State:
    """The state before the first pass. A fault in the input ends the loop at once.

    Without `remember` there is no Anderson mixing, which a short run would not repay.
    """
    dtype = start.means.dtype
    number = lambda value: jnp.asarray(value, dtype)
    size = sum(leaf.size for leaf in jax.tree.leaves(start))
    return State(
        model=start,
        best=start,
        log_likelihood=number(jnp.nan),
        objective=number(-jnp.inf),
        gain=number(jnp.inf),
        step=jnp.zeros(size, dtype),
        distance=number(jnp.inf),
        horizon=number(_LEAST_HORIZON),
        n_passes=jnp.int32(0),
        restarts=jnp.int32(0),
        status=jnp.asarray(fault, jnp.int32),
        history=jnp.zeros(HISTORY, dtype),
        jump=Jump.begin(start, remember) if stopping.accelerate else None,
    )


def advance(
    state: State, seen: Statistics, log_likelihood: Array, spec: Spec, stopping: Stopping
) -> State:
    """Takes in the pass of `state.model`, and decides what to pass next."""
    model, jump, dtype = state.model, state.jump, log_likelihood.dtype
    eps = jnp.finfo(dtype).eps
    objective = lax.stop_gradient(log_likelihood + spec.log_prior(model))
    updated = maximise(seen, spec, model)
    theta, moved, unit = (
        lax.stop_gradient(ravel_pytree(m)[0]) for m in (model, updated, units(model))
    )
    # A mean far from zero may flip between two neighbouring floats for ever.
    step = jnp.where(jnp.abs(moved - theta) <= eps * jnp.abs(theta), 0, (moved - theta) / unit)

    # Steps that shrink by ρ have 1 / (1 − ρ) times their length still to go.
    size, last = jnp.linalg.norm(step), jnp.linalg.norm(state.step)
    ahead = safe_divide(last, jnp.linalg.norm(step - state.step))
    consecutive = state.n_passes > 0 if jump is None else jump.phase == SECOND
    distance = size * jnp.maximum(ahead, state.horizon)
    distance = jnp.where(consecutive & (size <= last), distance, jnp.inf)
    # Real steps keep their direction. Small ones that turn back are rounding, and the limit is met.
    scale = lax.stop_gradient(model.components.scale)
    conditioning = (model.weights * (scale.variances / scale.pivots**2).max(-1)).sum()
    rounding = jnp.minimum(eps * (1000 + lax.stop_gradient(conditioning)), 0.01)
    turned = consecutive & ((step * state.step).sum() <= 0) & (size <= rounding)
    distance = jnp.where(turned | (size == 0), 0, distance)

    accept = jnp.isfinite(log_likelihood)
    failed = ~accept
    last_pass = state.n_passes >= stopping.max_iter
    if jump is not None:
        slack = 4 * eps * (jnp.abs(state.objective) + seen.count.sum())
        on_trial = jump.phase >= JUMPED
        improved = (jump.phase == LANDED) & (objective >= state.objective - slack)
        accept, failed = accept & (~on_trial | improved), failed & ~on_trial
    valid = updated.is_valid()

    # With tol = 0 the loop runs on, and still reports at its end whether the limit was met.
    tol = jnp.where(stopping.tol > 0, stopping.tol, default_tol(dtype))
    if stopping.criterion == "likelihood":
        close = jnp.abs(state.gain) < stopping.tol * seen.count.sum()
    else:
        close = (distance <= tol) & ((stopping.tol > 0) | last_pass)
    ending = {
        Status.INVALID_START: failed & (state.n_passes == 0),
        Status.CONVERGED: accept & close,
        Status.MAX_ITER: last_pass & ~failed,
        Status.COLLAPSED: failed | (accept & ~valid),
    }

    accepted = replace(
        state,
        best=model,
        log_likelihood=log_likelihood,
        objective=objective,
        gain=objective - state.objective,
        step=step,
        distance=distance,
    )
    new = replace(choose(accept, accepted, state), model=choose(valid, updated, model))
    if jump is not None:
        horizon = state.horizon + jnp.where(accept & (jump.phase == LANDED), jump.length, 0)
        following, jump = propose(
            jump, (state.best, model, new.model), step, unit, ahead, accept, valid, state.n_passes
        )
        new = replace(new, model=following, jump=jump, horizon=horizon)
    history = record(state.history, state.n_passes, new.log_likelihood)
    return replace(
        new,
        n_passes=state.n_passes + 1,
        horizon=new.horizon + 1,
        status=first_flagged(ending),
        history=history,
    )


def record(history: Array, step: Array, log_likelihood: Array) -> Array:
    """Writes the value at this step, and at all that follow it."""
    later = jnp.arange(HISTORY, dtype=jnp.int32) >= step
    return lax.stop_gradient(jnp.where(later, log_likelihood, history))


def iterate(state: State, rows: Rows, spec: Spec, stopping: Stopping) -> State:
    """One pass, and its consequences."""
    seen, log_likelihood = expect(state.model, rows, spec.structure)
    return advance(state, seen, log_likelihood, spec, stopping)


def run(
    state: State,
    rows: Rows,
    spec: Spec,
    stopping: Stopping,
    worthwhile: Callable[[State], Array | bool] = lambda _: True,
) -> State:
    """Iterates until the state has a status, or going on is no longer `worthwhile`."""
    going = lambda state: state.running & worthwhile(state)
    return lax.while_loop(going, lambda state: iterate(state, rows, spec, stopping), state)


def unroll(state: State, rows: Rows, spec: Spec, stopping: Stopping, n_steps: int) -> State:
    """`run` as a scan of fixed length, which reverse mode can go back through."""

    def step(state: State, _: None) -> tuple[State, None]:
        return choose(state.running, iterate(state, rows, spec, stopping), state), None

    return lax.scan(step, state, length=n_steps + 1)[0]
