"""The sums over one tile, from only those components that matter to it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from gaussjax.core import linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import largest, total
from gaussjax.core.pytree import TRUSTED, pick, put
from gaussjax.data.statistics import Moments
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels import features
from gaussjax.em.kernels.arithmetic import Tile
from gaussjax.em.kernels.interface import Frame, Sums


class Scratch(NamedTuple):
    """Room for a tile's log-joint and its exponential, with a group of components in each slot."""

    log_joint: Float[Array, "slots g c"]
    joint: Float[Array, "slots g c"]

    @staticmethod
    def of(way: type[Tile], frame: Frame, n_rows: int) -> "Scratch":
        k, d = frame.origins.shape
        size = 1 if way.singly else min(machine.group_size(d, k, frame.dense), k)
        return Scratch(*[jnp.zeros((-(-k // size), size, n_rows), frame.origins.dtype)] * 2)


class _Queue(NamedTuple):
    """Some numbers, to be taken a few at a time, the strongest first."""

    left: Float[Array, " n"]  # Their strengths, which are −∞ once they have been taken.
    strengths: Float[Array, " g"]
    next: Int[Array, " g"]

    @staticmethod
    def of(tile: Tile, strengths: Float[Array, " n"], size: int) -> "_Queue":
        return _Queue(strengths, *tile.strongest(strengths, size))

    def popped(self, tile: Tile) -> "_Queue":
        return _Queue.of(tile, self.left.at[self.next].set(-jnp.inf, **TRUSTED), len(self.next))

    @property
    def is_filler(self) -> Bool[Array, "g 1"]:
        """The last group may be filled up with numbers that have been taken already."""
        return jnp.isneginf(self.strengths)[:, None]


class Tried(NamedTuple):
    """The components that have been measured on a tile."""

    n_slots: Int[Array, ""]
    groups: Int[Array, "slots g"]
    log_joint: Float[Array, "slots g c"]
    peak: Float[Array, " c"]
    nearest: Float[Array, " k"]  # Their true least Δ, and for the others the bound.


def claims(terms: Terms, frame: Frame, nearest: Float[Array, "k t"]) -> Float[Array, "k t"]:
    """A component that is this near matters only to rows whose ln p(x) is under its claim."""
    claimed = terms.at(nearest**2) - jnp.log(frame.negligible)[:, None]
    return jnp.where(jnp.isneginf(terms.offsets)[:, None], -jnp.inf, claimed)


def try_components(
    terms: Terms, frame: Frame, tile: Tile, nearest: Float[Array, " k"], room: Array
) -> Tried:
    """Branch and bound: tries the strongest claims first, until those left cannot matter."""

    def may_matter(state: tuple[_Queue, Tried]) -> Bool[Array, ""]:
        queue, tried = state
        return queue.strengths[0] > tile.least(tried.peak)

    def try_group(state: tuple[_Queue, Tried]) -> tuple[_Queue, Tried]:
        queue, tried = state
        own = pick(terms, queue.next)
        distance = tile.squared_distance(own)
        log_joint = jnp.where(queue.is_filler, -jnp.inf, own.at(distance))
        return queue.popped(tile), Tried(
            tried.n_slots + 1,
            put(tried.groups, tried.n_slots, queue.next),
            put(tried.log_joint, tried.n_slots, log_joint),
            jnp.maximum(tried.peak, largest(log_joint)),
            tried.nearest.at[queue.next].set(jnp.sqrt(tile.least(distance)), **TRUSTED),
        )

    claimed = claims(terms, frame, nearest[:, None])[:, 0]
    claimed = jnp.where(jnp.isnan(claimed), jnp.inf, claimed)  # Tried first, a fault will show.
    groups, peak = jnp.zeros(room.shape[:2], jnp.int32), jnp.full_like(tile.weights, -jnp.inf)
    first = (
        _Queue.of(tile, claimed, room.shape[1]),
        Tried(jnp.int32(0), groups, room, peak, nearest),
    )
    return lax.while_loop(may_matter, try_group, first)[1]


def add_tile(
    terms: Terms,
    frame: Frame,
    tile: Tile,
    nearest: Float[Array, " k"],
    sums: Sums,
    scratch: Scratch,
    local: tuple[Float[Array, " d"], Float[Array, " k"]] | None = None,
) -> tuple[Sums, Scratch, Float[Array, " k"], Int[Array, ""]]:
    """Also returns the new `nearest`, and how many components were tried.

    `local` is the tile's centre, and each component's `quadratic.cancellation` about that.
    """
    n_used, groups, log_joint, peak, nearest = try_components(
        terms, frame, tile, nearest, scratch.log_joint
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
        def any_left(state: tuple[_Queue, Moments]) -> Bool[Array, ""]:
            queue, _ = state
            return queue.strengths[0] > -jnp.inf

        def add_group(state: tuple[_Queue, Moments]) -> tuple[_Queue, Moments]:
            queue, moments = state
            own = lambda: pick(joint.reshape(-1, len(weights)), queue.next) * scaling[None]
            shares = tile.kept(lambda: jnp.where(queue.is_filler, 0, own()))
            group = pick(components, queue.next)
            new = measure(pick(frame, group), shares)
            into = lambda whole, part: whole.at[group].add(part, **TRUSTED)
            return queue.popped(tile), jax.tree.map(into, moments, new)

        queue = _Queue.of(tile, jnp.where(which, jnp.float32(0), -jnp.inf), size)
        return lax.while_loop(any_left, add_group, (queue, moments))[1]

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
