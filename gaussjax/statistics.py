"""Count, mean and scatter: all that a Gaussian's likelihood needs of the data (E1)."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.core import inputs, linalg
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import leading, pytree
from gaussjax.core.rows import Rows, add, fold_rows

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
        if dense and probe is None and d.shape[-2] == 2 < d.shape[-1] <= 1024:
            # A product of matrices as small as these leaves most of the vector lanes idle.
            second = linalg.einsum("...ijc,...c->...ij", d[..., None, :] * d[..., None, :, :], w)
            return Moments(w.sum(-1), linalg.matvec(d, w), second)
        weighted = d * w[..., None, :]
        second = linalg.matmul(weighted, d.mT) if dense else (weighted * d).sum(-1)
        sketch = None if probe is None else linalg.matmul(weighted, linalg.matmul(probe, d).mT)
        return Moments(w.sum(-1), weighted.sum(-1), second, sketch)

    @property
    def shift(self) -> Float[Array, "... d"]:
        """From the origin to the mean."""
        return safe_divide(self.first, self.count[..., None])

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
    """

    count: Float[Array, "..."]
    mean: Float[Array, "... d"]
    scatter: Scatter
    sketch: Float[Array, "... d r"] | None = None
    probe: Probe = None

    @staticmethod
    def from_data(x: Any, sample_weight: Any = None, *, diagonal: bool = False) -> "Statistics":
        """The statistics of the complete rows `x`, (N, D). N may be zero."""
        x = inputs.numeric(x, "x")
        x = x[:, None] if x.ndim == 1 else x
        inputs.require_shape(x, "x", (len(x) if x.ndim else "N", "D"))
        rows = Rows(inputs.to_device(x, inputs.float_dtype(x)))
        if sample_weight is not None:
            (weights,) = inputs.parameters(sample_weight=sample_weight)
            inputs.require_shape(weights, "sample_weight", (len(x),))
            inputs.require(weights, lambda w: w >= 0, "sample_weight is negative. Use 0 or more.")
            rows = replace(rows, weights=inputs.to_device(weights, rows.x.dtype))
        statistics = summarise(rows, not diagonal)
        message = "x holds NaN or infinity. Drop those rows; mle and fit accept NaN as missing."
        inputs.require(statistics.mean, jnp.isfinite, message)
        return statistics

    @property
    def dense(self) -> bool:
        return self.scatter.ndim > self.mean.ndim

    @property
    def diagonal(self) -> Float[Array, "... d"]:
        """The diagonal of the scatter."""
        return linalg.diagonal(self.scatter) if self.dense else self.scatter

    @property
    def covariance(self) -> Scatter:
        """scatter / count, the maximum-likelihood covariance (E3)."""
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

    @jax.jit
    def merge(self, other: "Statistics") -> Self:
        """The statistics of both sets of rows together (E1)."""
        scatter, sketch = add((self.scatter, self.sketch), (other.scatter, other.sketch))
        return replace(self, scatter=scatter, sketch=sketch).add_point(other.mean, other.count)

    def scaled(self, factor: Float[Array, "..."]) -> Self:
        """The statistics had every row weighed `factor` times as much."""
        count, scatter, sketch = jax.tree.map(
            lambda a: leading(factor, a) * a, (self.count, self.scatter, self.sketch)
        )
        return replace(self, count=count, scatter=scatter, sketch=sketch)


@partial(jax.jit, static_argnames="dense")
def summarise(rows: Rows, dense: bool, probe: Probe = None) -> Statistics:
    """The statistics of complete rows, in two passes: one for the mean, and one about it."""
    size = rows.x.shape[1]

    def about(origin: Array, dense: bool, probe: Probe) -> Moments:
        one = lambda chunk, _: Moments.of(chunk.x.T - origin[:, None], chunk.counted, dense, probe)
        return fold_rows(one, rows, 3 * size)

    origin = lax.stop_gradient(about(jnp.zeros(size, rows.x.dtype), False, None).shift)
    return about(origin, dense, probe).centred(origin, probe)
