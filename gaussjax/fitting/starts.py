"""Partitions of a sample to start EM from: fresh ones by k-means, and variations on a fit."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gaussjax.core import linalg
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import take
from gaussjax.core.rows import Rows
from gaussjax.fitting.maximisation import Spec, maximise
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics, summarise
from gaussjax.storage import Diagonal

Labels = Int[Array, " m"]

N_VIEWS = 4
_LLOYD_STEPS = 4
_TRIES = 4  # The rows tried at once as the next seed.


class Dice(NamedTuple):
    """The uniform numbers for one start. Drawing them in one call keeps compilation short."""

    seeds: Float[Array, "k tries"]
    columns: Float[Array, " d"]
    choices: Float[Array, " 4"]
    rows: Float[Array, " m"]

    @staticmethod
    def roll(key: PRNGKeyArray, k: int, sample: Rows) -> "Dice":
        # The last clusters to get a seed hold few of the rows, and so take many tries to find.
        (m, d), n = sample.x.shape, k * _TRIES * min(math.ceil(k * k / 16), 8)
        uniform = jax.random.uniform(key, (n + d + 4 + m,), jnp.float32).astype(sample.x.dtype)
        seeds, *rest = jnp.split(uniform, [n, n + d, n + d + 4])
        return Dice(seeds.reshape(k, -1), *rest)


def _pick(odds: Float[Array, " m"], uniform: Array) -> Array:
    """Indices, drawn in proportion to the odds."""
    total = jnp.cumsum(odds)
    below = total.reshape((1,) * uniform.ndim + (-1,)) < (1 - uniform[..., None]) * total[-1]
    return below.sum(-1, dtype=jnp.int32)


def _average(x: Float[Array, "d m"], weights: Float[Array, "#d m"]) -> Float[Array, "d 1"]:
    return safe_divide((x * weights).sum(1, keepdims=True), weights.sum(1, keepdims=True))


def _cells(sample: Rows) -> tuple[Float[Array, "d m"], Float[Array, "#d m"]]:
    """The rows as columns, with gaps at their column's mean, and the weight of each cell."""
    x, weights = sample.x.T, sample.counted[None]
    if not sample.missing:
        return x, weights
    weights = jnp.where(jnp.isnan(x), 0, weights)
    return jnp.where(jnp.isnan(x), _average(jnp.nan_to_num(x), weights), x), weights


def views(sample: Rows, spec: Spec) -> Float[Array, "views d m"]:
    """The sample in the coordinates that k-means tries, since none suits all data.

    They are: scaled by local spread, which outliers cannot squash; standardised; whitened, which
    tells parallel cigars apart; and raw, but only where the model itself depends on units.
    """
    assert spec.floor is not None
    x, weights = _cells(sample)
    x = x - x[:, :1]  # Exact for nearby values, where the mean of far ones would round them away.
    local = x / spec.floor.spread[:, None]
    centred = local - _average(local, weights)
    centred = safe_divide(centred, jnp.abs(centred).max(1, keepdims=True))
    standard = safe_divide(centred, jnp.sqrt(_average(centred**2, weights)))
    whitened = standard
    if spec.structure.dense:
        share = safe_divide(sample.counted, sample.counted.sum())
        correlation = linalg.gram(standard * jnp.sqrt(share)[None])
        ridged = correlation + 1e-4 * math.sqrt(len(x)) * linalg.identity_like(correlation)
        whitened = linalg.matmul(linalg.invert_lower(linalg.cholesky(ridged)), standard)
    raw = x / spec.floor.spread.max() if spec.structure.mixes_units else standard
    return jnp.stack([local, standard, whitened, raw]).clip(-1e15, 1e15)


def k_means(x: Float[Array, "d m"], sample: Rows, active: Bool[Array, " k"], dice: Dice) -> Labels:
    """Greedy k-means++, then a few of Lloyd's steps. Known labels place their own centres."""
    weights, cells = sample.counted, _cells(sample)[1]
    known = jnp.full(len(sample), -1, jnp.int32)
    known = known if sample.labels is None else jnp.where(weights > 0, sample.labels, -1)

    def distance(centre: Float[Array, "d 1"]) -> Float[Array, " m"]:
        return jnp.where(cells > 0, (x - centre) ** 2, 0).sum(0)

    def mean_of(members: Array) -> Array:
        return _average(x, jnp.where(members[None], cells, 0))

    def seed(k: Array, nearest: Array) -> Array:
        odds = jnp.where(jnp.isinf(nearest), weights, weights * nearest)
        picks = _pick(odds, dice.seeds[k])
        tries = lax.map(lambda i: distance(x[:, i, None]), picks, batch_size=_TRIES)
        cost = (jnp.minimum(tries, nearest[None]) * weights[None]).sum(1)
        best = tries[jnp.where(jnp.isinf(nearest[0]), 0, cost.argmin())]
        if sample.labels is None:
            return best
        return jnp.where((known == k).any(), distance(mean_of(known == k)), best)

    def sweep(distances_to: Callable[[Array, Array], Array]) -> Labels:
        """Gives each row its nearest centre, a centre at a time, so that no M × K array exists."""

        def visit(state: tuple[Array, Labels], k: Array) -> tuple[tuple[Array, Labels], None]:
            nearest, labels = state
            new = jnp.where(active[k], distances_to(k, nearest), jnp.inf)
            return (jnp.minimum(new, nearest), jnp.where(new < nearest, k, labels)), None

        start = (jnp.full_like(weights, jnp.inf), jnp.zeros_like(known))
        return jnp.where(known >= 0, known, lax.scan(visit, start, order)[0][1])

    order = jnp.arange(len(active), dtype=jnp.int32)
    if sample.labels is not None:  # Centres that labels place go first, and the rest avoid them.
        order = order[jnp.argsort(~jnp.isin(order, known), stable=True)]
    lloyd = lambda _, labels: sweep(lambda k, _: distance(mean_of(labels == k)))
    return lax.fori_loop(0, _LLOYD_STEPS, lloyd, sweep(seed))


def vary(
    mixture: Mixture, suspect: Bool[Array, " k"], sample: Rows, spec: Spec, dice: Dice
) -> Labels:
    """The partition that `mixture` makes, changed by one of three moves.

    Two of them dissolve a component, a suspect one if there is any, and start it again elsewhere:
    as one half of another, or as a ball of neighbouring rows. The third shuffles some of the rows.
    """
    move, which, where, how_much = dice.choices
    weights, (x, _) = sample.counted, _cells(sample)
    used = jnp.ones_like(suspect) if spec.active is None else spec.active
    shuffle = move < 0.3
    victims = jnp.where(suspect.any() & (move > 0.5), suspect, used)
    victim = _pick(victims.astype(x.dtype), which)
    without = mixture.weights.at[victim].multiply(jnp.where(shuffle, 1, 0).astype(x.dtype))
    labels = replace(mixture, weights=without).predict(sample.x, missing=sample.missing)
    labels = labels.astype(jnp.int32)

    anchor = _pick((weights > 0).astype(x.dtype), where)
    host = take(mixture.components, labels[anchor])
    standard = (x - host.mean[:, None]) / jnp.sqrt(host.variance)[:, None]
    half = (labels == labels[anchor]) & ((standard * standard[:, anchor, None]).sum(0) > 0)
    distances = (host.scale.whitener()(x - x[:, anchor, None]) ** 2).sum(0)
    distances = jnp.where(weights > 0, distances, jnp.inf)
    n_used = used.astype(x.dtype).sum()
    fewest = max(3, spec.structure.fewest_rows(len(x)))
    most = jnp.maximum((weights > 0).astype(x.dtype).sum() / n_used, fewest)
    ball = (
        distances <= jnp.sort(distances)[(fewest * (most / fewest) ** how_much).astype(jnp.int32)]
    )
    moved = jnp.where(
        jnp.where((move * 100).astype(jnp.int32) % 2 == 0, half, ball), victim, labels
    )

    share = 0.1 + 0.5 * how_much
    shuffled = jnp.where(dice.rows < share, (dice.rows / share * n_used).astype(jnp.int32), labels)
    labels = jnp.where(shuffle, shuffled, moved)
    return labels if sample.labels is None else jnp.where(sample.labels >= 0, sample.labels, labels)


def from_partition(labels: Labels, sample: Rows, spec: Spec, k: int) -> Mixture:
    """The M-step on hard labels. A component with no rows shares the largest one's."""
    largest = jnp.zeros(k, sample.x.dtype).at[labels].add(sample.counted).argmax().astype(jnp.int32)

    def members(label: Array) -> Statistics:
        label = jnp.where(((labels == label) & (sample.counted > 0)).any(), label, largest)
        own = replace(sample, weights=jnp.where(labels == label, sample.counted, 0))
        x, cells = _cells(own)
        if sample.missing:  # A column that these rows never show takes the whole sample's values.
            x = jnp.where(cells.sum(1, keepdims=True) > 0, x, _cells(sample)[0])
        return summarise(Rows(x.T, own.weights), spec.structure.dense, probe)

    assert spec.floor is not None
    probe = take(spec.structure.probe(Diagonal(spec.floor.spread[None])), 0)
    return maximise(lax.map(members, jnp.arange(k, dtype=jnp.int32)), spec)
