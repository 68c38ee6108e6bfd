"""Keeps covariances definite, by amounts that follow the units of each column."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gaussjax.core import linalg
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import all_finite, pytree
from gaussjax.core.rows import Rows
from gaussjax.fitting.census import Census
from gaussjax.statistics import Scatter, Statistics
from gaussjax.storage import Storage
from gaussjax.structures import Structure

# No deviation falls below this share of its column's spread.
_LEAST = 1e-5


def local_spread(x: Any, xp: Any = jnp) -> Any:
    """Each column's spread, from the median gap between its distinct values. NaN is skipped.

    It is near the deviation of one cluster, and a few times that for a few. Unlike the overall
    deviation it does not grow with the distance between them, nor for outliers or repeats.
    """
    gaps = xp.diff(xp.sort(x.T, axis=1), axis=1, append=xp.nan)
    count = (gaps > 0).sum(1, keepdims=True)
    ordered = xp.sort(xp.where(gaps > 0, gaps, xp.inf), axis=1)
    median = xp.take_along_axis(ordered, xp.maximum(count - 1, 0) // 2, axis=1)
    return (xp.where(count > 0, median, 0) * (count + 1).astype(x.dtype) / 3)[:, 0]


@pytree
class Floor:
    """What `fit` adds to the textbook M-step. It leaves a sound component exactly as it was.

    Attributes:
        spread: The `local_spread` of each column.
        flat: A small covariance along the directions in which no row differs from another, such
            as constant and collinear columns. All components get the same, so it favours none.
    """

    spread: Float[Array, " d"]
    flat: Scatter

    @staticmethod
    def of(sample: Rows, census: Census, structure: Structure) -> "Floor":
        x = jnp.where(sample.counted[:, None] > 0, sample.x, jnp.nan)
        width = census.high - census.low
        spread = local_spread(x)
        spread = jnp.where(spread > 0, spread, width)
        # A constant column has no spread. It takes its own size, unless all share their units.
        borrowed = jnp.abs(census.low)
        if structure.mixes_units:
            least = jnp.where(width > 0, spread, jnp.inf).min()
            borrowed = jnp.where(least < jnp.inf, least, borrowed.max())
        limits = jnp.finfo(x.dtype)
        borrowed = jnp.clip(
            jnp.where(borrowed > 0, borrowed, 1), limits.tiny**0.4, limits.max**0.45
        )
        spread = jnp.where(width > 0, spread, borrowed)

        resolution = linalg.resolution(len(spread), x.dtype)
        flat = (width == 0).astype(x.dtype)
        if structure.dense and sample.complete:
            directions = _flat_directions(x, spread, max(resolution, 1e-9))
            # A share c of the spread² widens the columns by c, and rounds by eps / c, differently
            # in each component, which tilts the responsibilities. They balance at √eps.
            share = max(30 * resolution, float(limits.eps) ** 0.5, 1e-6)
            return Floor(spread, share * linalg.gram(spread[:, None] * directions))
        return Floor(spread, 1e-4 * flat * spread**2)

    def _least(self, variances: Float[Array, "k d"], dense: bool) -> Float[Array, "k d"]:
        """A full matrix must also be thick enough, beside its own diagonal, to survive rounding."""
        limits = jnp.finfo(variances.dtype)
        least = jnp.maximum((_LEAST * self.spread[None]) ** 2, 100 * limits.tiny)
        relative = linalg.resolution(len(self.spread), variances.dtype) if dense else 0
        return jnp.maximum(least, relative * variances)

    def apply(self, sample: Statistics) -> Statistics:
        """Widens those of K sample covariances that are thinner than the floor."""
        sample = sample.add_scatter(self.flat[None])
        sample = sample.add_scatter(jnp.maximum(-sample.diagonal, 0))
        least = jax.lax.stop_gradient(self._least(sample.diagonal, sample.dense))
        if not sample.dense:
            return sample.add_scatter(jnp.maximum(least - sample.diagonal, 0))
        above = linalg.cholesky(jax.lax.stop_gradient(sample.scatter) - linalg.embed(least))
        return sample.add_scatter(jnp.where(jax.vmap(all_finite)(above)[:, None], 0, least))

    def touches(self, scale: Storage, structure: Structure) -> Bool[Array, " k"]:
        """Which covariances are, in some direction, little more than the floor."""
        least = self._least(scale.variances, structure.dense)
        if not structure.dense:
            return (scale.precisions * least).max(-1) > 0.45
        # Each eigenvalue of this is floor / variance, and ½ or more where the floor was added.
        # Their average, each weighed by itself, follows the largest.
        ratio = linalg.gram(scale.whitening().mT * jnp.sqrt(least)[..., None])
        return (ratio**2).sum((-2, -1)) > 0.45 * linalg.diagonal(ratio).sum(-1)

    def without_flat(self) -> "Floor":
        return replace(self, flat=jnp.zeros_like(self.flat))


def _flat_directions(x: Array, spread: Array, threshold: float) -> Float[Array, "d d"]:
    """Orthonormal columns, and zeros for the rest, along which no row differs from the next.

    Each difference is scaled to length 1, or far clusters would make all the data look like a line.
    """
    steps = jnp.nan_to_num(jnp.diff(x, axis=0)) / spread[None]
    steps = safe_divide(steps, jnp.abs(steps).max(1, keepdims=True))
    scatter = linalg.gram(steps.T)
    values, axes = linalg.eigh(safe_divide(scatter, linalg.diagonal(scatter).mean()))
    return jnp.where(values[None] < threshold, axes, 0)
