"""Repairs to a fit: components are taken from where they are least use to where one is wanted."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose
from gaussjax.data.rows import Rows
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.families.base import Setup
from gaussjax.em.run import Outcome
from gaussjax.search.chance import Chance
from gaussjax.search.score import collapsed, typical_variances
from gaussjax.search.starts import Centres, Labels, Points, lloyd, seeds

# Components whose parameters agree to this many standard deviations are one and the same.
_SAME = 0.01

# A component holds what lies within this many deviations beyond its typical row.
_REACH = 3


def _usefulness(points: Points, distances: Float[Array, "k m"]) -> tuple[Array, Array, Array]:
    """Each centre's rows, each row's distance, and what removing each centre would add."""
    xp, nearest = namespace(distances), distances.min(0)
    members = points.members(distances.argmin(0).astype(np.int32), len(distances))
    second = xp.where(members > 0, np.inf, distances).min(0)
    return (
        members,
        nearest,
        linalg.matvec(members, xp.where(points.weights > 0, second - nearest, 0)),
    )


def nest(points: Points, centres: Centres, boldness: Array, chance: Chance) -> Labels:
    """Makes the least useful cluster a ball of rows inside another, which k-means never would."""
    xp, k, distances = namespace(points.x), len(centres), points.distances(centres)
    luck = chance.uniform((k + 2,), centres.dtype)
    spare = (_usefulness(points, distances)[2] * luck[2:] ** boldness).argmin().astype(np.int32)
    others = xp.where((xp.arange(k, dtype=np.int32) == spare)[:, None], np.inf, distances)
    labels, anchor = (
        others.argmin(0).astype(np.int32),
        points.pick(xp.ones_like(others[0]), luck[:1]),
    )
    apart, host = (
        points.distances(points.x.T[anchor])[0],
        points.weights * (labels == labels[anchor[0]]),
    )
    radius = luck[1] ** 2 * (host * apart).sum() / host.sum() / 2
    return points.keep_known(xp.where((apart <= radius) & (host > 0), spare, labels))


def swap(
    points: Points, centres: Centres, boldness: Array, chance: Chance, strays: bool
) -> Centres:
    """Moves the least useful centres into the worst clusters, as in breathing k-means.

    Every swap that promises a gain is made, and at least one. `boldness` blurs the two rankings,
    so that a move which has failed is not simply made again. If `strays` are expected, a far row is
    no sign of a cluster, and so is neither sought nor followed.
    """
    xp, k = namespace(points.x), len(centres)
    members, nearest, use = _usefulness(points, points.distances(centres))
    luck = chance.uniform((3, k), centres.dtype)
    use = use * luck[0] ** boldness
    error = linalg.matvec(members, nearest)
    excess = error * luck[1] ** boldness - members.sum(1) * safe_divide(error.sum(), members.sum())

    # Of two centres that share a cluster, each is of little use only while the other stays.
    between = Points(centres.T, None, use, None).distances(centres)
    neighbour = xp.where(xp.eye(k, dtype=bool), np.inf, between).argmin(1)
    rank = xp.argsort(xp.argsort(use))
    spare, worst = xp.argsort(xp.where(rank < rank[neighbour], use, np.inf)), xp.argsort(-excess)
    gains = (excess[worst] > use[spare]) & (rank < rank[neighbour])[spare]
    swapped = gains | (xp.arange(k) == 0)
    # Each splits its new cluster towards a row, drawn from its outskirts. It goes as far as
    # that row stands out: placed on a typical one, it would in many dimensions be nearest no other.
    own = xp.where(members > 0, nearest[None], 0)
    reach = xp.cumsum(members * safe_divide(own, own.max(1, keepdims=True)) ** (2 - strays), axis=1)
    rows = (reach < (luck[2] * reach[:, -1])[:, None]).sum(1)
    stands_out = 1 - safe_divide(error, members.sum(1) * nearest[rows])
    way = stands_out.clip(1 / 8, 1 / 8 if strays else 1)
    turn, beside = xp.argsort(spare), centres + (points.x.T[rows] - centres) * way[:, None]
    return choose(swapped[turn], beside[worst[turn]], centres)


def lost(outcome: Outcome, setup: Setup, n_rows: Array) -> Bool[Array, " k"]:
    """Which components are empty, equal an earlier one, or have collapsed inside a sound one."""
    mixture, request = outcome.model, setup.request
    xp, scale = namespace(mixture.means), mixture.components.scale
    (k, d), rows = mixture.means.shape, mixture.weights * n_rows
    empty = mixture.weights < float(np.finfo(rows.dtype).eps) ** 2
    if request.prior is not None:
        empty = rows < request.prior.concentration

    shape = scale.colour(xp.ones((k, scale.n_normals, 1), rows.dtype))[..., 0]
    marks, deviations = xp.hstack([mixture.means, shape]), xp.tile(scale.variances**0.5, (1, 2))
    equal = (abs(marks[None] - marks[:, None]) <= _SAME * deviations[None]).all(2)
    twin = (equal & xp.tri(k, k, -1, dtype=bool) & ~empty[None]).any(1) & ~empty

    spike = collapsed(outcome, setup, n_rows)
    widths = xp.maximum(scale.variances, typical_variances(mixture, spike, setup)[None])
    holds = ((mixture.means[None] - mixture.means[:, None]) ** 2 / widths[:, None]).sum(2) < (
        d**0.5 + _REACH
    ) ** 2
    inside = spike & (holds & (~spike & ~empty)[:, None]).any(0)
    if request.frozen is not None:  # What the user holds in place is as it should be.
        twin &= ~request.frozen.means
    # What a prior or a frozen value holds in place may well have no rows.
    return twin | inside | (empty & (not request.anchored))


def restart(
    mixture: Mixture, which: Bool[Array, " k"], sample: Rows, setup: Setup, chance: Chance
) -> Mixture:
    """Seeds these components anew, as k-means++ would. The others start from their own means."""
    xp, (k, d), (points, origin) = namespace(mixture.means), mixture.means.shape, Points.of(sample)
    floor = setup.floor
    assert floor is not None
    unit = xp.maximum(floor.spread, floor.cell_width)
    points = points.without_strays(unit) if setup.family.expects_strays else points
    points, kept = points.scaled(unit), (mixture.means - origin[None]) / unit[None]
    centres = seeds(points, k, chance, (kept, ~which))
    members = points.members(labels := lloyd(points, centres), k)
    centres = choose(members.any(1), points.means(points.x, members), centres)
    within = unit * points.average((points.x - centres[labels].T) ** 2) ** 0.5
    scale = mixture.structure.like(xp.broadcast_to(xp.maximum(within, floor.cell_width), (k, d)))
    components = Gaussian(origin[None] + centres * unit[None], scale)
    return replace(mixture, weights=xp.full_like(mixture.weights, 1 / k), components=components)
