"""The Gaussian log-density of a chunk of rows, seen exactly or through gaps and noise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.core import devices, inputs, linalg
from gaussjax.core.pytree import cast
from gaussjax.core.rows import Rows, map_rows
from gaussjax.storage import Independent, Storage

T = TypeVar("T")

LOG_2PI = math.log(2 * math.pi)


class Observation(NamedTuple):
    """What each of K Gaussians makes of each of C rows.

    Attributes:
        log_density: Of the values seen.
        expected: The true row's expectation, given the values seen.
        uncertainty: Maps row weights to the weighted sum of the true rows' covariances.
    """

    log_density: Float[Array, "k c"]
    expected: Float[Array, "#k d c"]
    uncertainty: Callable[[Float[Array, "k c"]], Array] | None = None


def log_normal(size: Any, log_det: Array, squared_distance: Array) -> Array:
    """−½ (D ln 2π + ln det Σ + Δ²) (G1).

    Δ² is capped short of overflow, so that a row beyond every component still has a posterior.
    """
    cap = jnp.finfo(squared_distance.dtype).max / 1e4
    capped = jnp.where(squared_distance > cap, cap, squared_distance)
    return -0.5 * (size * LOG_2PI + log_det + capped)


def observer(
    means: Float[Array, "k d"], scale: Storage, rows: Rows
) -> tuple[Callable[[Rows], Observation], int]:
    """The function that observes a chunk of `rows`, and the floats it needs for each row."""
    if rows.complete:
        whiten, log_det = scale.whitener(), scale.log_det[:, None]

        def exactly(chunk: Rows) -> Observation:
            x = chunk.x.T[None]
            # For one wide Gaussian, transposing last lets the product read the rows in place.
            wide = len(means) == 1 and means.shape[1] >= 16
            residual = (chunk.x - means).T[None] if wide else x - means[..., None]
            distance = (whiten(residual) ** 2).sum(1)
            return Observation(log_normal(means.shape[1], log_det, distance), x)

        return exactly, 3 * means.size
    if isinstance(scale, Independent) and (rows.noise is None or rows.noise.ndim == 2):
        return lambda chunk: _column_by_column(means, scale.variances, chunk), 4 * means.size
    covariances = scale.dense()
    return lambda chunk: _jointly(means, covariances, chunk), 3 * covariances.size


def _seen(means: Array, chunk: Rows) -> tuple[Array, Array, Array]:
    """Which cells are seen, (1, D, C), the rows with zeros elsewhere, and their residuals."""
    x = chunk.x.T[None]
    seen = ~jnp.isnan(x) if chunk.missing else jnp.ones(x.shape, bool)
    x = jnp.where(seen, x, 0)
    return seen, x, jnp.where(seen, x - means[..., None], 0)


def _column_by_column(means: Array, variances: Array, chunk: Rows) -> Observation:
    seen, x, residual = _seen(means, chunk)
    own = variances[..., None]
    noise = jnp.zeros_like(x) if chunk.noise is None else jnp.where(seen, chunk.noise.T[None], 0)
    total = own + noise
    log_density = jnp.where(seen, log_normal(1, jnp.log(total), residual**2 / total), 0).sum(1)
    doubt = jnp.where(seen, noise / total, 1)  # The share of the variance that is left.
    expected = jnp.where(seen, x - doubt * residual, means[..., None])
    return Observation(log_density, expected, lambda w: variances * (doubt * w[:, None]).sum(-1))


def _jointly(means: Array, covariances: Array, chunk: Rows) -> Observation:
    """L2 and L3 for each row, with T = Σ + noise on the cells seen and the identity elsewhere.

    With P = T⁻¹ on the cells seen, the true row has mean μ + Σ P (x − μ) and covariance Σ − Σ P Σ.
    """
    seen, x, residual = _seen(means, chunk)
    d = means.shape[1]
    (i, j), place = linalg.triangle(d)
    both = (seen[0, i] & seen[0, j])[:, None]
    total = covariances[:, i, j].T[..., None]
    if chunk.noise is not None:
        noise = linalg.embed(chunk.noise) if chunk.noise.ndim == 2 else chunk.noise
        total = total + linalg.symmetrise(noise)[:, i, j].T[:, None]
    total = jnp.where(both, total, (i == j)[:, None, None])
    inverse, solved, distance, log_det = _sweep(total, residual.swapaxes(0, 1))
    size = seen.astype(x.dtype).sum(1)
    expected = means[..., None] + linalg.matmul(covariances, solved.swapaxes(0, 1))
    if chunk.noise is None:
        expected = jnp.where(seen, x, expected)

    def uncertainty(weights: Array) -> Array:
        summed = linalg.einsum("pkc,kc->kp", jnp.where(both, inverse, 0), weights)[:, place]
        learnt = linalg.matmul(linalg.matmul(covariances, summed), covariances)
        return weights.sum(-1)[:, None, None] * covariances - learnt

    return Observation(log_normal(size, log_det, distance), expected, uncertainty)


def _sweep(total: Float[Array, "p k c"], r: Float[Array, "d k c"]) -> tuple[Array, ...]:
    """T⁻¹, T⁻¹ r, rᵀ T⁻¹ r and ln det T for packed matrices, with every row in its own lane.

    Sweeping each pivot of T turns [[0, rᵀ], [r, T]] into [[−rᵀ T⁻¹ r, rᵀ T⁻¹], [T⁻¹ r, −T⁻¹]].
    """
    size = len(r) + 1
    (i, j), place = linalg.triangle(size)

    def sweep_one(state: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], None]:
        a, log_det = state
        column = a[jnp.asarray(place)[n]]
        pivot = column[n]
        column = jnp.where((jnp.arange(size) == n)[:, None, None], -1, column)
        rest = jnp.where(((i == n) | (j == n))[:, None, None], 0, a)
        return (rest - column[i] * (column / pivot[None])[j], log_det + jnp.log(pivot)), None

    bordered = jnp.concatenate([jnp.zeros_like(r[:1]), r, total])
    (swept, log_det), _ = lax.scan(sweep_one, (bordered, jnp.zeros_like(r[0])), jnp.arange(1, size))
    return -swept[size:], swept[1:size], -swept[0], log_det


def query_rows(
    x: Any, mean: Array, missing: bool | None, noise: Any, chunk_size: int | None
) -> tuple[Rows, tuple[int, ...]]:
    """Checks the points of a query. Returns them as rows, and the shape they came in."""
    x = inputs.points(x, mean)
    rows = x if x.ndim == 2 else inputs.flatten_rows(x)
    noise = inputs.noise_of_rows(noise, x)
    size = inputs.count(chunk_size, "chunk_size") if chunk_size is not None else None
    missing = inputs.has_missing(x, missing)
    return devices.place(Rows(rows, noise=noise, missing=missing, chunk_size=size), None), x.shape


def evaluate(
    report: Callable[[Observation], T], means: Array, scale: Storage, rows: Rows, shape: tuple
) -> T:
    """`report` of every row, shaped as the query was. It must put the rows on the first axis."""
    observe, floats_per_row = observer(*cast((means, scale), rows.x.dtype), rows)
    results = map_rows(lambda chunk: report(observe(chunk)), rows, floats_per_row)
    return jax.tree.map(lambda a: a.reshape(shape[:-1] + a.shape[1:]), results)
