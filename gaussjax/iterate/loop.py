"""Iterates any map θ ↦ θ′ that raises an objective: `init`, `step` and `done`.

A point is a flat vector. `step` is told what the map found there, so the same state machine serves
a compiled loop, a scan that is differentiated, and Python's loop over blocks or a stream.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.pytree import choose, pytree
from gaussjax.core.status import RUNNING, Status, first_flagged
from gaussjax.iterate.stopping import LEAST_HORIZON, Stopping, compare, distance_to_limit

# The steps whose log-likelihood is kept. A plain call has room for more, which the estimator reads.
HISTORY, PLAIN_HISTORY = 128, 1024


@pytree
class Evaluation:
    """What one pass of the map found at a point.

    Attributes:
        following: θ′.
        is_valid: Whether the map can be applied to θ′ in turn.
        move: θ′ − θ, times `gauge`.
        gauge: One over each coordinate's natural unit.
        rounding: The length up to which a move may be nothing but rounding.
        log_likelihood: At θ.
        objective: What the map raises, which is that plus any penalty.
        weight: The number of rows that those are summed over.
        notes: Anything else that is to be kept with the point.
    """

    following: Float[Array, " p"]
    is_valid: Bool[Array, ""]
    move: Float[Array, " p"]
    gauge: Float[Array, " p"]
    rounding: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]
    weight: Float[Array, ""]
    notes: Any


@pytree
class State:
    """The loop between two passes."""

    point: Float[Array, " p"]  # To be evaluated next.
    best: Float[Array, " p"]  # The last one accepted. The next six fields describe it.
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]
    gain: Float[Array, ""]
    move: Float[Array, " p"]
    distance: Float[Array, ""]  # Estimated, to the limit.
    notes: Any
    successive: Bool[Array, ""]  # Whether `point` is the map's own step from `best`.
    horizon: Float[Array, ""]
    n_passes: Int[Array, ""]
    status: Int[Array, ""]
    history: Float[Array, " h"]


def init(point: Float[Array, " p"], notes: Any, status: Any = RUNNING) -> State:
    """The state before the first pass. A fault in the input ends the loop at once."""
    xp = namespace(point)
    number = lambda value: xp.asarray(value, point.dtype)
    return State(
        point=point,
        best=point,
        log_likelihood=number(np.nan),
        objective=number(-np.inf),
        gain=number(np.inf),
        move=xp.zeros_like(point),
        distance=number(np.inf),
        notes=notes,
        successive=xp.asarray(False),
        horizon=number(LEAST_HORIZON),
        n_passes=xp.asarray(0, np.int32),
        status=xp.asarray(status, np.int32),
        history=xp.zeros(PLAIN_HISTORY if control.is_plain() else HISTORY, point.dtype),
    )


def step(state: State, found: Evaluation, stopping: Stopping, binding: Any = np.True_) -> State:
    """Takes in the pass at `state.point`. One that is not `binding` is only counted."""
    failed = binding & ~namespace(found.objective).isfinite(found.log_likelihood)
    accepted, last_pass = binding & ~failed, state.n_passes >= stopping.max_iter
    compared = compare(found.move, state.move)
    distance = distance_to_limit(compared, state.successive, state.horizon, found.rounding)
    gain = found.objective - state.objective
    hopeless = stopping.is_hopeless(found.objective, gain, state.n_passes)
    ending = {
        Status.INVALID_START: failed & (state.n_passes == 0),
        Status.CONVERGED: accepted
        & stopping.is_met(distance, state.gain / found.weight, last_pass),
        Status.MAX_ITER: (last_pass & ~failed) | (accepted & hopeless),
        Status.COLLAPSED: failed | (accepted & ~found.is_valid),
    }
    moved = replace(
        state,
        best=state.point,
        log_likelihood=found.log_likelihood,
        objective=found.objective,
        gain=gain,
        move=found.move,
        distance=distance,
        notes=found.notes,
    )
    new = choose(accepted, moved, state)
    return replace(
        new,
        point=choose(found.is_valid, found.following, state.point),
        successive=accepted,
        horizon=state.horizon + 1,
        n_passes=state.n_passes + 1,
        status=first_flagged(ending),
        history=record(state.history, state.n_passes, new.log_likelihood),
    )


def done(state: State) -> Bool[Array, ""]:
    return state.status != RUNNING


def record(history: Float[Array, " h"], step: Any, log_likelihood: Array) -> Float[Array, " h"]:
    """Writes the value at this step, and at all that follow it."""
    later = np.arange(len(history), dtype=np.int32) >= step
    return control.constant(namespace(later, log_likelihood).where(later, log_likelihood, history))
