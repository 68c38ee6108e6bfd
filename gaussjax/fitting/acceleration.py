"""Jumps ahead of EM, by SQUAREM (Varadhan and Roland, 2008) and Anderson mixing.

A cycle is a plain step, a jump, and one EM step from there to restore the structure. The result is
accepted only if the likelihood has not fallen. Otherwise the loop goes on as if it had not jumped.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from gaussjax.core import linalg
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose, pytree
from gaussjax.mixture import Mixture
from gaussjax.storage import Cholesky

# Where a cycle stands, by what the model being passed over the data is.
FRESH, SECOND, JUMPED, LANDED = range(4)

_MEMORY = 8

# A jump risks two passes, and an easy fit is over in about this many. So none is tried sooner.
_PLAIN_PASSES = 10


@pytree
class Jump:
    """The state of the cycle."""

    phase: Int[Array, ""]
    fallback: Mixture  # The plain step that the last jump replaced.
    reach: Float[Array, ""]  # The longest jump to try, in steps.
    length: Float[Array, ""]  # That of the last jump.
    mixing: Bool[Array, ""]  # Whether the next jump may be Anderson's. A rejection swaps the kind.
    past: Float[Array, "m 2 p"] | None  # The latest accepted steps, and where each led.

    @staticmethod
    def begin(start: Mixture, remember: bool) -> "Jump":
        theta = ravel_pytree(start)[0]
        past = jnp.zeros((_MEMORY, 2, len(theta)), theta.dtype) if remember else None
        reach, length = jnp.asarray(4, theta.dtype), jnp.asarray(0, theta.dtype)
        return Jump(jnp.int32(FRESH), start, reach, length, jnp.array(True), past)


def _anderson(past: Array, step: Array, reached: Array) -> Float[Array, " p"]:
    """The blend of the latest results whose blend of steps is shortest, by least squares."""
    known = (past[:, 0] != 0).any(1, keepdims=True)
    changes = jnp.where(known, step[None] - past[:, 0], 0)
    sizes = jnp.linalg.norm(changes, axis=1, keepdims=True)
    ridge = 100 * jnp.finfo(step.dtype).eps * jnp.eye(_MEMORY + 1, dtype=step.dtype)
    rows = jnp.hstack([jnp.vstack([safe_divide(changes, sizes), step]), ridge])
    gain, _ = Cholesky(linalg.triangularise(rows)).regress_on_first(_MEMORY)
    return reached - gain(safe_divide(reached[None] - past[:, 1], sizes))[0]


def propose(
    jump: Jump,
    models: tuple[Mixture, Mixture, Mixture],
    step: Float[Array, " p"],
    unit: Float[Array, " p"],
    ahead: Array,
    accept: Array,
    valid: Array,
    n_passes: Array,
) -> tuple[Mixture, Jump]:
    """The model to pass next.

    Args:
        jump: The state of the cycle.
        models: θ₀, the last accepted; θ₁, the one just passed; and θ₂, the EM step from it.
        step: θ₂ − θ₁, in these units.
        unit: Each parameter's own.
        ahead: |r| / |v|, where r = θ₁ − θ₀ and v = θ₂ − 2θ₁ + θ₀.
        accept: Whether θ₁ was accepted.
        valid: Whether θ₂ is a valid model.
        n_passes: Those made so far.
    """
    (a, unravel), (b, _), (c, _) = map(ravel_pytree, models)
    alpha = jnp.clip(ahead, 1, jump.reach)
    target, length, past = (
        a + 2 * alpha * (b - a) + alpha**2 * ((c - b) - (b - a)),
        2 * alpha,
        jump.past,
    )
    if past is not None:
        mixed = _anderson(past, step, c)
        along = safe_divide(((mixed - b) / unit * step).sum(), (step**2).sum())
        # Near a saddle, mixing heads back for the saddle. SQUAREM always goes on.
        mixes = jump.mixing & (along > 1)
        target, length = jnp.where(mixes, mixed, target), jnp.where(mixes, along, length)
        past = jnp.where(accept, jnp.vstack([jnp.stack([step, c])[None], past[:-1]]), past)
    target = unravel(target)
    target = replace(target, weights=target.weights / target.weights.sum())

    wanted = (jump.phase == SECOND) & (length > 3) & ((n_passes >= _PLAIN_PASSES) | (past is None))
    leaps = wanted & target.is_valid()
    lands = (jump.phase == JUMPED) & valid
    retreats = ~accept & ~lands
    phase = jnp.where(leaps, JUMPED, jnp.where(lands, LANDED, jnp.where(accept, SECOND, FRESH)))
    unhindered = leaps & (alpha < jump.reach)
    reach = jnp.where(leaps & ~unhindered, 4 * jump.reach, jump.reach)
    reach = jnp.where(retreats, reach / 8, jnp.where(wanted & ~leaps, alpha / 2, reach))
    return choose(leaps, target, choose(retreats, jump.fallback, models[2])), Jump(
        phase=phase.astype(jnp.int32),
        fallback=choose(leaps, models[2], jump.fallback),
        reach=reach.clip(2, 1e4),
        length=jnp.where(leaps, length, jump.length),
        mixing=jnp.where(retreats | (wanted & ~leaps), ~jump.mixing, jump.mixing | unhindered),
        past=past,
    )
