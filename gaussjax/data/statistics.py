"""Count, mean and scatter: all that a Gaussian's likelihood needs of the data."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from optax.tree import add

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import leading, pytree, static
from gaussjax.core.status import Status
from gaussjax.data import blocks, columns, inputs, reading
from gaussjax.data.rows import Rows, fold_rows

Scatter = Float[Array, "... d d"] | Float[Array, "... d"]
Probe = Float[Array, "... r d"] | None


@pytree
class Moments:
    """Sums of w, w d and w d dᵀ, with d measured from some origin. They merge by adding."""

    count: Float[Array, "..."]
    first: Float[Array, "... d"]
    second: Scatter
    sketch: Float[Array, "... d r"] | None = None

    @staticmethod
    def of(
        d: Float[Array, "... d c"], w: Float[Array, "... c"], dense: bool, probe: Probe = None
    ) -> "Moments":
        if not dense and probe is None and d.shape[-1] > 1:
            return Moments(w.sum(-1), linalg.weighted_sums(d, w), linalg.weighted_sums(d * d, w))
        if dense and probe is None and d.shape[-2] <= machine.TINY_ROW < d.shape[-1]:
            # With a leading 1 in each column, a single product gives all three sums.
            d = jnp.concatenate([jnp.ones_like(d[..., :1, :]), d], -2)
            sums = linalg.matmul(d * w[..., None, :], d.mT)
            return Moments(sums[..., 0, 0], sums[..., 1:, 0], sums[..., 1:, 1:])
        weighted = d * w[..., None, :]
        second = linalg.matmul(weighted, d.mT) if dense else (weighted * d).sum(-1)
        sketch = None if probe is None else linalg.matmul(weighted, linalg.matmul(probe, d).mT)
        return Moments(w.sum(-1), weighted.sum(-1), second, sketch)

    @property
    def shift(self) -> Float[Array, "... d"]:
        """From the origin to the mean."""
        return safe_divide(self.first, self.count[..., None])

    def about(self, step: Float[Array, "... d"]) -> "Moments":
        """The same sums, from an origin that lies this much further on."""
        first = self.first - self.count[..., None] * step
        if self.second.ndim == first.ndim:
            return Moments(self.count, first, self.second - step * (self.first + first))
        cross = step[..., None] * self.first[..., None, :] + first[..., None] * step[..., None, :]
        return Moments(self.count, first, self.second - cross)

    def centred(self, origin: Float[Array, "... d"], probe: Probe = None) -> "Statistics":
        """Moves the origin to the mean. This cancels, unless the origin was already near it."""
        dense = self.second.ndim > self.first.ndim
        about_mean = Statistics(self.count, origin, self.second, self.sketch, probe)
        about_mean = about_mean.add_outer(self.shift, -self.count)
        scatter = linalg.symmetrise(about_mean.scatter) if dense else about_mean.scatter
        return replace(about_mean, mean=origin + self.shift, scatter=scatter)


@pytree
class Statistics:
    """The sufficient statistics of some rows, with a leading axis if there are components.

    Attributes:
        count: Σ w.
        mean: Σ w x / count.
        scatter: Σ w (x − mean)(x − mean)ᵀ, or its diagonal if the model needs no more.
        sketch: For a low-rank model, the whole scatter times `probe`ᵀ.
        probe: For a low-rank model, the few directions in which the scatter is sketched.
        tallies: Further sums that a family other than the Gaussian needs. The first is `rows`.
        columns: The names of the frame that the rows came in.
    """

    count: Float[Array, "..."]
    mean: Float[Array, "... d"]
    scatter: Scatter
    sketch: Float[Array, "... d r"] | None = None
    probe: Probe = None
    tallies: Float[Array, "... t"] | None = None
    columns: Names = static(default=None)

    @staticmethod
    def from_data(x: Any, sample_weight: Any = None, *, diagonal: bool = False) -> "Statistics":
        """The statistics of the complete rows `x`, (N, D). N may be zero."""
        rows = reading.read_rows(x, sample_weight=sample_weight, missing=False)
        inputs.require(
            rows.counted, lambda w: (w >= 0) & (w < np.inf), Status.INVALID_WEIGHT.message
        )
        statistics = summarise(blocks.cut(rows, rows.x.shape[1] ** (2 - diagonal)), not diagonal)
        message = "x holds NaN or infinity. Drop those rows; mle and fit accept NaN as missing."
        inputs.require(statistics.mean, np.isfinite, message)
        return control.delivered(named(statistics, columns.names_of(x)))

    @property
    def rows(self) -> Float[Array, "..."]:
        """The rows that these account for. `count` differs if some were given less say."""
        return self.count if self.tallies is None else self.tallies[..., 0]

    @property
    def dense(self) -> bool:
        return self.scatter.ndim > self.mean.ndim

    @property
    def diagonal(self) -> Float[Array, "... d"]:
        """The diagonal of the scatter."""
        return linalg.diagonal(self.scatter) if self.dense else self.scatter

    @property
    def covariance(self) -> Scatter:
        """scatter / count, the maximum-likelihood covariance."""
        return safe_divide(self.scatter, leading(self.count, self.scatter))

    def add_outer(self, d: Float[Array, "... d"], weight: Float[Array, "..."]) -> Self:
        """Adds weight · d dᵀ to the scatter."""
        outer = Moments.of(d[..., None], weight[..., None], self.dense, self.probe)
        scatter, sketch = add((self.scatter, self.sketch), (outer.second, outer.sketch))
        return replace(self, scatter=scatter, sketch=sketch)

    def add_scatter(self, extra: Scatter) -> Self:
        """Adds a matrix, or a diagonal one given as a vector, to the scatter."""
        if extra.ndim > self.mean.ndim:
            scatter = extra if self.dense else linalg.diagonal(extra)
            sketch = None if self.probe is None else linalg.matmul(extra, self.probe.mT)
        else:
            scatter = linalg.embed(extra) if self.dense else extra
            sketch = None if self.probe is None else extra[..., None] * self.probe.mT
        scatter, sketch = add((self.scatter, self.sketch), (scatter, sketch))
        return replace(self, scatter=scatter, sketch=sketch)

    def add_point(self, point: Float[Array, "... d"], weight: Float[Array, "..."]) -> Self:
        """Takes in `weight` more rows, all at `point`."""
        count = self.count + weight
        share = safe_divide(weight, count)
        gap = point - self.mean
        # Stepping from the heavier side keeps the digits of its mean.
        rest = safe_divide(self.count, count)[..., None]
        mean = jnp.where(rest < 0.5, point - rest * gap, self.mean + share[..., None] * gap)
        mean = jnp.where(count[..., None] > 0, mean, self.mean)
        return replace(self.add_outer(gap, self.count * share), count=count, mean=mean)

    def merge(self, other: "Statistics") -> Self:
        """The statistics of both sets of rows together."""
        inputs.require_kind(other, "other", Statistics)
        inputs.require_shape(other.scatter, "The other scatter", self.scatter.shape)
        return named(self._merged(other), columns.agreed(self.columns, other.columns))

    @nameless()
    def _merged(self, other: "Statistics") -> Self:
        return replace(self, **add(self._sums(), other._sums())).add_point(other.mean, other.count)

    def _sums(self) -> dict[str, Any]:
        return {"scatter": self.scatter, "sketch": self.sketch, "tallies": self.tallies}

    def scaled(self, factor: Any) -> Self:
        """The statistics had every row weighed `factor` times as much."""
        factor = inputs.converted(inputs.numeric(factor, "factor"), self.count.dtype)
        inputs.require_shape(factor, "factor", (), self.count.shape)
        inputs.require(factor, lambda f: f >= 0, "factor is negative. Use 0 or more.")
        sums = self._sums() | {"count": self.count}
        return replace(self, **jax.tree.map(lambda a: leading(factor, a) * a, sums))


@control.driven(1)
def summarise(data: blocks.Data, dense: bool) -> Statistics:
    """The statistics of complete rows, in two passes: one for the mean, and one about it."""
    x = blocks.like(data).x

    def about(origin: Array) -> Moments:
        return control.fetched(blocks.summed(lambda block: _moments(block, origin, dense), data))

    origin = control.constant(about(np.zeros(x.shape[1], x.dtype)).shift)
    return about(origin).centred(origin)


@control.piece(2, fetch=False, hot=True)
def _moments(rows: Rows, origin: Float[Array, " d"], dense: bool) -> Moments:
    of_chunk = lambda chunk, _: Moments.of(chunk.x.T - origin[:, None], chunk.counted, dense)
    return fold_rows(of_chunk, rows, 3 * len(origin))
