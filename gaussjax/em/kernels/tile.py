"""The sums over one tile, from only those components that matter to it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from gaussjax.core import linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import largest, least_along_rows, total
from gaussjax.data.statistics import Moments
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels import features
from gaussjax.em.kernels.interface import Frame, Sums

T = TypeVar("T")

# Each check of an index would be a kernel of its own, in the innermost loop.
_TRUSTED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Scratch(NamedTuple):
    """Room for a tile's log-joint and its exponential, with a group of components in each slot."""

    log_joint: Float[Array, "slots g c"]
    joint: Float[Array, "slots g c"]

    @staticmethod
    def of(terms: Terms, frame: Frame, n_rows: int) -> "Scratch":
        k, d = terms.means.shape
        size = min(machine.group_size(d, k, frame.dense), k)
        return Scratch(*[jnp.zeros((-(-k // size), size, n_rows), terms.means.dtype)] * 2)


def pick(tree: T, index: Array) -> T:
    """`take`, for indices that are known to be in range."""
    if index.ndim:
        return jax.tree.map(lambda a: a.at[index].get(**_TRUSTED), tree)
    one = lambda a: lax.dynamic_index_in_dim(a, index, 0, False, allow_negative_indices=False)
    return jax.tree.map(one, tree)


def put(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def claims(terms: Terms, frame: Frame, nearest: Float[Array, "k t"]) -> Float[Array, "k t"]:
    """A component that is this near matters only to rows whose ln p(x) is under its claim."""
    claimed = terms.at(nearest**2) - jnp.log(frame.negligible)[:, None]
    return jnp.where(jnp.isneginf(terms.offsets)[:, None], -jnp.inf, claimed)


def try_components(
    terms: Terms, frame: Frame, x: Float[Array, "d c"], nearest: Float[Array, " k"], room: Array
) -> tuple[Int[Array, ""], Int[Array, "slots g"], Array, Float[Array, " c"], Float[Array, " k"]]:
    """Branch and bound: tries the strongest claims first, until those left cannot matter.

    Returns the slots used, the components in each, their log-joint, its peak for each row, and
    `nearest` with the true Δ of those that were tried.
    """

    def try_group(state: tuple) -> tuple:
        left, slot, groups, log_joints, peak, nearest = state
        strongest, group = lax.top_k(left, room.shape[1])
        own = pick(terms, group)
        distance = own.squared_distance(x)
        # The last group may be filled up with components that have been tried already.
        log_joint = jnp.where(jnp.isneginf(strongest)[:, None], -jnp.inf, own.at(distance))
        return (
            left.at[group].set(-jnp.inf, **_TRUSTED),
            slot + 1,
            put(groups, slot, group),
            put(log_joints, slot, log_joint),
            jnp.maximum(peak, largest(log_joint)),
            nearest.at[group].set(jnp.sqrt(least_along_rows(distance)), **_TRUSTED),
        )

    left, groups = (
        claims(terms, frame, nearest[:, None])[:, 0],
        jnp.zeros(room.shape[:2], jnp.int32),
    )
    first = (left, jnp.int32(0), groups, room, jnp.full_like(x[0], -jnp.inf), nearest)
    return lax.while_loop(lambda s: s[0].max() > least_along_rows(s[4]), try_group, first)[1:]


def add_tile(
    terms: Terms,
    frame: Frame,
    x: Float[Array, "d c"],
    weights: Float[Array, " c"],
    nearest: Float[Array, " k"],
    sums: Sums,
    scratch: Scratch,
    local: tuple[Float[Array, " d"], Float[Array, " k"]] | None = None,
) -> tuple[Sums, Scratch, Float[Array, " k"], Int[Array, ""]]:
    """Also returns the new `nearest`, and how many components were tried.

    `local` is the tile's centre, and each component's `quadratic.cancellation` about that.
    """
    n_used, groups, log_joint, peak, nearest = try_components(terms, frame, x, nearest, scratch[0])

    def exponentiate(slot: Array, state: tuple) -> tuple:
        joint, evidence, counts = state
        own = jnp.exp(pick(log_joint, slot) - peak[None])
        at_most = linalg.matvec(own, weights)
        return put(joint, slot, own), evidence + total(own), put(counts, slot, at_most)

    first = (scratch.joint, jnp.zeros_like(weights), jnp.zeros(groups.shape, weights.dtype))
    joint, evidence, counts = lax.fori_loop(0, n_used, exponentiate, first)
    counts, components, weight = counts.ravel(), groups.ravel(), weights.sum()
    wanted, scaling = counts > weight * pick(frame.negligible, components), weights / evidence

    def add(moments: Moments, which: Bool[Array, " n"], size: int, measure: Callable) -> Moments:
        def add_group(state: tuple[Array, Moments]) -> tuple[Array, Moments]:
            chosen, places = lax.top_k(state[0], size)
            own = pick(joint.reshape(-1, len(weights)), places) * scaling[None]
            group = pick(components, places)
            new = measure(pick(frame, group), jnp.where(chosen[:, None] > 0, own, 0))
            into = lambda whole, part: whole.at[group].add(part, **_TRUSTED)
            return state[0].at[places].set(0, **_TRUSTED), jax.tree.map(into, state[1], new)

        first = (which.astype(jnp.float32), moments)
        return lax.while_loop(lambda state: state[0].max() > 0, add_group, first)[1]

    moments, size = sums.moments, groups.shape[1]
    if local is not None:
        # One product serves every component whose rounding here is small beside its whole count.
        centre, cancellation = local[0], pick(local[1], components)
        near = counts * cancellation <= jnp.maximum(counts, weight * pick(frame.shares, components))
        phi = features.of(x - centre[:, None], frame.dense)

        def about_centre(own: Frame, shares: Array) -> Moments:
            found = features.as_moments(linalg.einsum("fc,kc->fk", phi, shares), len(x), own.dense)
            return own.adopt(found.about(own.origins - centre[None]))

        moments = add(moments, wanted & near, min(2 * size, len(counts)), about_centre)
        wanted, size = wanted & ~near, 1 + (size > 4)
    moments = add(moments, wanted, size, lambda own, shares: own.moments(x[None], shares))
    log_likelihood = sums.log_likelihood + ((peak + jnp.log(evidence)) * weights).sum()
    return (
        Sums(moments, log_likelihood),
        Scratch(log_joint, joint),
        nearest,
        n_used * groups.shape[1],
    )
