"""Runs an optax optimiser in a compiled loop, and keeps the best point that it visits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from gaussjax.core.pytree import choose
from gaussjax.iterate import loop
from gaussjax.iterate.stopping import Stopping

_PATIENCE = 20


class Objective(NamedTuple):
    """What is minimised."""

    loss: Callable[..., Array]  # Of the point, and with minibatches of the step's number too.
    stochastic: bool
    rounding: Array  # Losses this close cannot be told apart.
    log_likelihood: Callable[[Any, Array], Array]  # Of a point and its loss, for the history.


class Descent(NamedTuple):
    point: Any
    memory: Any  # The optimiser's.
    best: Any
    least_loss: Array
    slope: Array  # The norm of the gradient at `best`.
    idle: Array  # Steps since the loss or the slope last fell.
    n_steps: Array
    history: Array

    @property
    def stalled(self) -> Array:
        return self.idle >= _PATIENCE

    def is_going(self, stopping: Stopping, stochastic: bool) -> Array:
        """Until the slope is under `tol`. With minibatches it takes all the steps."""
        steep = (self.slope > stopping.tol) | stochastic
        return steep & ~self.stalled & (self.n_steps <= stopping.max_iter)


def solver_for(
    optimizer: optax.GradientTransformation | None, stochastic: bool, stopping: Stopping
) -> optax.GradientTransformationExtraArgs:
    if optimizer is None:
        dtype = stopping.tol.dtype
        progress = lambda step: step.astype(dtype) / stopping.max_iter.astype(dtype)
        rate = lambda step: 0.02 * (1 + jnp.cos(jnp.pi * progress(step)))
        optimizer = optax.adam(rate) if stochastic else optax.lbfgs(memory_size=20)
    return optax.with_extra_args_support(optimizer)


def begin(point: Any, memory: Any, n_steps: Array, history: Array, wanted: Array) -> Descent:
    """One that is not `wanted` has stalled already."""
    infinity, idle = jnp.asarray(jnp.inf, history.dtype), jnp.int32(_PATIENCE) * ~wanted
    memory = jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), memory)  # No weak types.
    return Descent(point, memory, point, infinity, infinity, idle, n_steps, history)


def descend(
    first: Descent,
    objective: Objective,
    solver: optax.GradientTransformationExtraArgs,
    stopping: Stopping,
    pause_at: Array,
) -> Descent:
    loss, stochastic, dtype, memory = (
        objective.loss,
        objective.stochastic,
        stopping.tol.dtype,
        first.memory,
    )
    searches = all(optax.tree.get(memory, name) is not None for name in ("value", "grad"))

    def step(now: Descent) -> Descent:
        value_fn = partial(loss, step=now.n_steps) if stochastic else loss
        if searches and not stochastic:  # The line search has been here already.
            value, gradient = optax.value_and_grad_from_state(loss)(now.point, state=now.memory)
        else:
            value, gradient = jax.value_and_grad(value_fn)(now.point)
        with jax.default_matmul_precision("highest"):
            updates, memory = solver.update(
                gradient, now.memory, now.point, value=value, grad=gradient, value_fn=value_fn
            )
        value, slope = jnp.asarray(value, dtype), optax.tree.norm(gradient)
        # Near the top the loss is flat to rounding, and only the slope still tells points apart.
        flatter = (value <= now.least_loss + objective.rounding) & (slope < now.slope)
        better = ((value < now.least_loss) | flatter | stochastic) & jnp.isfinite(slope)
        # Without a line search the loss may rightly rise for a while.
        hopeful = better if searches else jnp.isfinite(value)
        return Descent(
            point=optax.apply_updates(now.point, updates),
            memory=memory,
            best=choose(better, now.point, now.best),
            least_loss=jnp.minimum(value, now.least_loss),
            slope=jnp.where(better, slope, now.slope),
            idle=jnp.where(hopeful, 0, now.idle + 1),
            n_steps=now.n_steps + 1,
            history=loop.record(
                now.history, now.n_steps, objective.log_likelihood(now.point, value)
            ),
        )

    going = lambda now: now.is_going(stopping, stochastic) & (now.n_steps < pause_at)
    return lax.while_loop(going, step, first)
