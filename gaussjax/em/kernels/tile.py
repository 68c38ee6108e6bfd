"""The sums over one tile, from only those components that matter to it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import largest, least_along_rows, total
from gaussjax.core.pytree import TRUSTED, pick, put
from gaussjax.data.statistics import Moments
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels import features
from gaussjax.em.kernels.arithmetic import ByProducts
from gaussjax.em.kernels.interface import Frame, Sums


class Scratch(NamedTuple):
    """Room for a tile's log-joint and its exponential, with a group of components in each slot."""

    log_joint: Float[Array, "slots g c"]
    joint: Float[Array, "slots g c"]

    @staticmethod
    def of(way: type[ByProducts], frame: Frame, n_rows: int) -> "Scratch":
        k, d = frame.origins.shape
        size = way.group_size(k, d, frame.dense)
        return Scratch(*[jnp.zeros((-(-k // size), size, n_rows), frame.origins.dtype)] * 2)


def _strongest(values: Float[Array, " n"], count: int) -> tuple[Array, Int[Array, " count"]]:
    """`lax.top_k`, which for one value needs no library."""
    if count > 1:
        return lax.top_k(values, count)
    place = lax.argmax(values, 0, np.int32)[None]
    return pick(values, place), place


def claims(terms: Terms, frame: Frame, nearest: Float[Array, "k t"]) -> Float[Array, "k t"]:
    """A component that is this near matters only to rows whose ln p(x) is under its claim."""
    claimed = terms.at(nearest**2) - jnp.log(frame.negligible)[:, None]
    return jnp.where(jnp.isneginf(terms.offsets)[:, None], -jnp.inf, claimed)


def try_components(
    terms: Terms, frame: Frame, tile: ByProducts, nearest: Float[Array, " k"], room: Array
) -> tuple[Int[Array, ""], Int[Array, "slots g"], Array, Float[Array, " c"], Float[Array, " k"]]:
    """Branch and bound: tries the strongest claims first, until those left cannot matter.

    Returns the slots used, the components in each, their log-joint, its peak for each row, and
    `nearest` with the true Δ of those that were tried.
    """

    def try_group(state: tuple) -> tuple:
        left, (strongest, group), slot, groups, log_joints, peak, nearest = state
        own, left = pick(terms, group), left.at[group].set(-jnp.inf, **TRUSTED)
        distance = tile.squared_distance(own)
        # The last group may be filled up with components that have been tried already.
        log_joint = jnp.where(jnp.isneginf(strongest)[:, None], -jnp.inf, own.at(distance))
        return (
            left,
            _strongest(left, len(group)),
            slot + 1,
            put(groups, slot, group),
            put(log_joints, slot, log_joint),
            jnp.maximum(peak, largest(log_joint)),
            nearest.at[group].set(jnp.sqrt(least_along_rows(distance)), **TRUSTED),
        )

    left = claims(terms, frame, nearest[:, None])[:, 0]
    left = jnp.where(jnp.isnan(left), jnp.inf, left)  # Tried first, a broken component will show.
    groups, peak = jnp.zeros(room.shape[:2], jnp.int32), jnp.full_like(tile.weights, -jnp.inf)
    first = (left, _strongest(left, room.shape[1]), jnp.int32(0), groups, room, peak, nearest)
    return lax.while_loop(lambda s: s[1][0][0] > least_along_rows(s[5]), try_group, first)[2:]


def add_tile(
    terms: Terms,
    frame: Frame,
    tile: ByProducts,
    nearest: Float[Array, " k"],
    sums: Sums,
    scratch: Scratch,
    local: tuple[Float[Array, " d"], Float[Array, " k"]] | None = None,
) -> tuple[Sums, Scratch, Float[Array, " k"], Int[Array, ""]]:
    """Also returns the new `nearest`, and how many components were tried.

    `local` is the tile's centre, and each component's `quadratic.cancellation` about that.
    """
    n_used, groups, log_joint, peak, nearest = try_components(
        terms, frame, tile, nearest, scratch[0]
    )
    weights = tile.weights

    def exponentiate(slot: Array, state: tuple) -> tuple:
        joint, evidence, counts = state
        own = tile.relative(pick(log_joint, slot), peak)
        at_most = tile.weighted_sum(own)
        return put(joint, slot, own), evidence + total(own), put(counts, slot, at_most)

    first = (scratch.joint, jnp.zeros_like(weights), jnp.zeros(groups.shape, weights.dtype))
    joint, evidence, counts = lax.fori_loop(0, n_used, exponentiate, first)
    counts, components = counts.ravel(), groups.ravel()
    weight = tile.weighted_sum(jnp.ones_like(weights)[None])[0]
    wanted, scaling = counts > weight * pick(frame.negligible, components), weights / evidence

    def add(moments: Moments, which: Bool[Array, " n"], size: int, measure: Callable) -> Moments:
        def add_group(state: tuple) -> tuple:
            left, (chosen, places), moments = state
            own = pick(joint.reshape(-1, len(weights)), places) * scaling[None]
            group, left = pick(components, places), left.at[places].set(0, **TRUSTED)
            new = measure(pick(frame, group), jnp.where(chosen[:, None] > 0, own, 0))
            into = lambda whole, part: whole.at[group].add(part, **TRUSTED)
            return left, _strongest(left, size), jax.tree.map(into, moments, new)

        first = (left := which.astype(jnp.float32), _strongest(left, size), moments)
        return lax.while_loop(lambda state: state[1][0][0] > 0, add_group, first)[2]

    moments, size = sums.moments, groups.shape[1]
    if local is not None:
        # One product serves every component whose rounding here is small beside its whole count.
        x, centre, cancellation = tile.x, local[0], pick(local[1], components)
        near = counts * cancellation <= jnp.maximum(counts, weight * pick(frame.shares, components))
        phi = features.of(x - centre[:, None], frame.dense)

        def about_centre(own: Frame, shares: Array) -> Moments:
            found = features.as_moments(linalg.einsum("fc,kc->fk", phi, shares), len(x), own.dense)
            return own.adopt(found.about(own.origins - centre[None]))

        moments = add(moments, wanted & near, min(2 * size, len(counts)), about_centre)
        wanted, size = wanted & ~near, 1 + (size > 4)
    moments = add(moments, wanted, size, tile.sums)
    log_likelihood = sums.log_likelihood + tile.weighted_sum((peak + jnp.log(evidence))[None])[0]
    return (
        Sums(moments, log_likelihood),
        Scratch(log_joint, joint),
        nearest,
        n_used * groups.shape[1],
    )
