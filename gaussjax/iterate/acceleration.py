"""Wraps the loop's step, to jump ahead by SQUAREM (Varadhan and Roland, 2008) or Anderson mixing.

A cycle is a plain step, a jump, and one plain step from there to restore any constraints. The
result is accepted only if the objective has not fallen. Otherwise the loop goes on as if it had not
jumped.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose, pytree
from gaussjax.iterate import loop
from gaussjax.iterate.stopping import Stopping, compare, steps_to_go

# Where a cycle stands, by what the point being evaluated is.
_PLAIN, _JUMPED, _LANDED = map(np.int32, range(3))

# The past steps that Anderson mixing blends.
_MEMORY = 8

# A jump risks two passes, and an easy fit is over in about this many. So none is tried sooner.
_PLAIN_PASSES = 10

# Nor is one tried that would save fewer steps than this.
_LEAST_LENGTH = 3


@pytree
class Jump:
    """The state of the cycle."""

    phase: Int[Array, ""]
    fallback: Float[Array, " p"]  # The plain step that the last jump replaced.
    reach: Float[Array, ""]  # The longest jump to try, in steps.
    length: Float[Array, ""]  # That of the last jump.
    mixing: Bool[Array, ""]  # Whether the next jump may be Anderson's. A rejection swaps the kind.
    past: Float[Array, "m 2 p"] | None  # The latest accepted moves, and where each led.


def init(point: Float[Array, " p"]) -> Jump:
    xp, size = namespace(point), len(point)
    remembers = size <= machine.MOST_MIXED_PARAMETERS
    past = xp.zeros((_MEMORY, 2, size), point.dtype) if remembers else None
    reach, length = xp.asarray(4, point.dtype), xp.asarray(0, point.dtype)
    return Jump(xp.asarray(_PLAIN), point, reach, length, xp.asarray(True), past)


def step(
    state: loop.State,
    jump: Jump,
    found: loop.Evaluation,
    stopping: Stopping,
    positive: Bool[Array, " p"],
) -> tuple[loop.State, Jump]:
    """`loop.step`, and perhaps a jump that keeps the `positive` coordinates above zero."""
    xp = namespace(found.following)
    slack = 4 * float(np.finfo(state.point.dtype).eps) * (abs(state.objective) + found.weight)
    improved = (jump.phase == _LANDED) & (found.objective >= state.objective - slack)
    new = loop.step(state, found, stopping, binding=(jump.phase == _PLAIN) | improved)
    accepted = new.successive

    # SQUAREM extrapolates from θ₀, θ₁ and θ₂, as far as their rate of shrinking suggests.
    alpha = xp.minimum(xp.maximum(steps_to_go(compare(found.move, state.move)), 1), jump.reach)
    first, second = state.point - state.best, new.point - state.point
    target, length = state.best + 2 * alpha * first + alpha**2 * (second - first), 2 * alpha
    ready, past = state.successive & (state.n_passes >= _PLAIN_PASSES), jump.past
    if past is not None:
        mixed = control.when(ready & jump.mixing, lambda: _anderson(past, found), state.point)
        along = ((mixed - state.point) * found.gauge * found.move).sum()
        along = safe_divide(along, (found.move**2).sum())
        # Near a saddle, mixing heads back for the saddle. SQUAREM always goes on.
        target, length = choose(jump.mixing & (along > 1), (mixed, along), (target, length))
        newest = xp.stack([found.move, new.point])[None]
        past = choose(accepted, xp.concatenate([newest, past[:-1]]), past)

    wanted = ready & (length > _LEAST_LENGTH)
    allowed = (xp.isfinite(target) & (~positive | (target > 0) | (new.point == 0))).all()
    leaps, lands = wanted & allowed, (jump.phase == _JUMPED) & found.is_valid
    retreats, blocked, unhindered = ~accepted & ~lands, wanted & ~leaps, alpha < jump.reach
    reach = xp.where(leaps & ~unhindered, 4 * jump.reach, jump.reach)
    reach = xp.where(retreats, reach / 8, xp.where(blocked, alpha / 2, reach))
    state = replace(
        new,
        point=choose(
            leaps,
            xp.where(positive & (new.point == 0), 0, target),
            choose(retreats, jump.fallback, new.point),
        ),
        successive=accepted & ~leaps,
        horizon=new.horizon + xp.where(improved, jump.length, 0),
    )
    return state, Jump(
        phase=xp.where(leaps, _JUMPED, xp.where(lands, _LANDED, _PLAIN)),
        fallback=choose(leaps, new.point, jump.fallback),
        reach=xp.minimum(xp.maximum(reach, 2), 1e4),
        length=xp.where(leaps, length, jump.length),
        mixing=xp.where(retreats | blocked, ~jump.mixing, jump.mixing | (leaps & unhindered)),
        past=past,
    )


def _anderson(past: Float[Array, "m 2 p"], found: loop.Evaluation) -> Float[Array, " p"]:
    """The blend of the latest results whose blend of moves is shortest.

    Gram-Schmidt solves that least-squares problem, and the results ride along in the same rows.
    """
    xp = namespace(past, found.move)
    now = xp.stack([found.move, found.following])[None]
    changes = xp.where((past[:, :1] != 0).any(2, keepdims=True), now - past, 0)
    rows = xp.concatenate([changes, now])
    # A change that the others explain to within rounding adds nothing.
    ridges = (100 * float(np.finfo(past.dtype).eps)) ** 2 * (changes[:, 0] ** 2).sum(1)

    def project_out(j: Array, rows: Array) -> Array:
        products = (rows[:, 0] * rows[j, 0][None]).sum(1)
        return rows - safe_divide(products, products[j] + ridges[j])[:, None, None] * rows[j][None]

    return control.fori_loop(_MEMORY, project_out, rows)[-1, 1]
