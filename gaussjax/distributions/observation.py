"""What each of K Gaussians makes of rows that are seen through gaps or noise."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.data.rows import Rows


class Observation(NamedTuple):
    """For each of K Gaussians and each of C rows.

    Attributes:
        size: The number of values observed.
        log_det: Of their covariance.
        squared_distance: Their Δ².
        expected: The true row's expectation, given those values.
        uncertainty: Maps row weights to the weighted sum of the true rows' covariances.
    """

    size: Float[Array, "1 c"] | int
    log_det: Float[Array, " k #c"]
    squared_distance: Float[Array, "k c"]
    expected: Float[Array, "#k d c"]
    uncertainty: Callable[[Float[Array, "k c"]], Array] | None = None


def _cells(means: Array, chunk: Rows) -> tuple[Array, Array, Array]:
    """Which cells are seen, (1, D, C), the rows with zeros elsewhere, and their residuals."""
    x = chunk.x.T[None]
    observed = ~jnp.isnan(x) if chunk.missing else jnp.ones(x.shape, bool)
    x = jnp.where(observed, x, 0)
    return observed, x, jnp.where(observed, x - means[..., None], 0)


def column_by_column(means: Array, variances: Array, chunk: Rows) -> Observation:
    """For diagonal covariances and noise, under which the columns are independent."""
    observed, x, residual = _cells(means, chunk)
    own = variances[..., None]
    noise = (
        jnp.zeros_like(x) if chunk.noise is None else jnp.where(observed, chunk.noise.T[None], 0)
    )
    total = own + noise
    log_det, distance = jnp.where(observed, jnp.log(total), 0).sum(1), (residual**2 / total).sum(1)
    doubt = jnp.where(observed, noise / total, 1)  # The share of the variance that is left.
    expected = jnp.where(observed, x - doubt * residual, means[..., None])
    uncertainty = lambda weights: variances * (doubt * weights[:, None]).sum(-1)
    return Observation(observed.astype(x.dtype).sum(1), log_det, distance, expected, uncertainty)


def jointly(means: Array, covariances: Array, chunk: Rows) -> Observation:
    """Bayes' rule for each row, with T = Σ + noise on the cells seen and the identity elsewhere.

    With P = T⁻¹ on the cells seen, the true row has mean μ + Σ P (x − μ) and covariance Σ − Σ P Σ.
    """
    observed, x, residual = _cells(means, chunk)
    d = means.shape[1]
    (i, j), place = linalg.triangle(d)
    both = (observed[0, i] & observed[0, j])[:, None]
    total = covariances[:, i, j].T[..., None]
    if chunk.noise is not None:
        noise = linalg.embed(chunk.noise) if chunk.noise.ndim == 2 else chunk.noise
        total = total + linalg.symmetrise(noise)[:, i, j].T[:, None]
    total = jnp.where(both, total, (i == j)[:, None, None])
    inverse, solved, distance, log_det = _gauss_jordan(total, residual.swapaxes(0, 1))
    size = observed.astype(x.dtype).sum(1)
    expected = means[..., None] + linalg.matmul(covariances, solved.swapaxes(0, 1))
    if chunk.noise is None:
        expected = jnp.where(observed, x, expected)

    def uncertainty(weights: Array) -> Array:
        summed = linalg.einsum("pkc,kc->kp", jnp.where(both, inverse, 0), weights)[:, place]
        learnt = linalg.matmul(linalg.matmul(covariances, summed), covariances)
        return weights.sum(-1)[:, None, None] * covariances - learnt

    return Observation(size, log_det, distance, expected, uncertainty)


def _gauss_jordan(total: Float[Array, "p k c"], r: Float[Array, "d k c"]) -> tuple[Array, ...]:
    """T⁻¹, T⁻¹ r, rᵀ T⁻¹ r and ln det T for packed matrices, with every row in its own lane.

    Eliminating each pivot of T turns [[0, rᵀ], [r, T]] into [[−rᵀ T⁻¹ r, rᵀ T⁻¹], [T⁻¹ r, −T⁻¹]].
    """
    size = len(r) + 1
    (i, j), place = linalg.triangle(size)

    def eliminate(state: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], None]:
        a, log_det = state
        column = a[jnp.asarray(place)[n]]
        pivot = column[n]
        column = jnp.where((jnp.arange(size) == n)[:, None, None], -1, column)
        rest = jnp.where(((i == n) | (j == n))[:, None, None], 0, a)
        return (rest - column[i] * (column / pivot[None])[j], log_det + jnp.log(pivot)), None

    bordered = jnp.concatenate([jnp.zeros_like(r[:1]), r, total])
    (done, log_det), _ = lax.scan(eliminate, (bordered, jnp.zeros_like(r[0])), jnp.arange(1, size))
    return -done[size:], done[1:size], -done[0], log_det
