"""The fast pass: with φ(x) = (1, x, x xᵀ), the E-step and the statistics are one product each.

It takes half the arithmetic of the centred pass and far less memory traffic. But all components
measure from one centre, so it cancels for those that lie far from it. `is_accurate` says when.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gaussjax.core import linalg
from gaussjax.core.numerics import FEW, safe_log
from gaussjax.core.rows import Rows, fold_rows
from gaussjax.density import log_normal
from gaussjax.expectation.centred import assign
from gaussjax.mixture import Mixture
from gaussjax.statistics import Moments, Scatter, Statistics
from gaussjax.storage import Factors, Independent
from gaussjax.structures import LowRank, Structure

# Terms of size B round to about eps · B / √D in any one direction. This keeps that under 1e-4 of
# a variance in float32.
_LARGEST_TERMS = 512

# From this many columns on, a row fills the vector lanes as it lies.
_WIDE = 48


def suits(mixture: Mixture, rows: Rows, structure: Structure) -> bool:
    """Whether this pass applies, and saves enough to be worth compiling."""
    scale, (k, d) = mixture.components.scale, mixture.means.shape
    low_rank = isinstance(scale, Factors) or isinstance(structure, LowRank)
    same_terms = isinstance(scale, Independent) != structure.dense
    # The D² / 2 features cost the same however few components share them.
    shared = k >= 2 + d // 16 if structure.dense else k >= 2
    return rows.complete and not low_rank and same_terms and shared and len(rows) > 2048


def is_accurate(
    mixture: Mixture, means: Array, variances: Array, precisions: Array
) -> Bool[Array, ""]:
    """Bounds B = Σ_j Λ_jj E[(x_j − centre_j)²], the size of the terms that must cancel in Δ²."""
    terms = (precisions * ((means - mixture.mean[None]) ** 2 + variances)).sum(-1)
    return ((terms <= _LARGEST_TERMS * mixture.n_features**0.5) | (mixture.weights == 0)).all()


def expect(mixture: Mixture, precision: Scatter, rows: Rows) -> tuple[Statistics, Float[Array, ""]]:
    """The statistics and the log-likelihood, given each Λ_k as a matrix or as its diagonal."""
    centre, (k, d), dense = mixture.mean, mixture.means.shape, precision.ndim == 3
    offsets = mixture.means - centre[None]
    # The features are y_i y_j for these pairs, where y = (1, x − centre). They begin with y itself.
    # A diagonal model has no pairs, and must not pay D² to list them.
    (i, j), place = linalg.triangle(d + 1 if dense else 0)
    if dense:
        pull = linalg.matvec(precision, offsets)
        halves = np.where(i == j, 0.5, 1).astype(centre.dtype)[None, d + 1 :]
        curvature = precision[:, i[d + 1 :] - 1, j[d + 1 :] - 1] * halves
    else:
        pull, curvature = precision * offsets, precision / 2
    at_centre = log_normal(d, mixture.components.scale.log_det, (pull * offsets).sum(-1))
    constant = jnp.maximum(safe_log(mixture.weights) + at_centre, -1e30)  # Finite, for the product.
    coefficients = jnp.hstack([constant[:, None], pull, -curvature])

    def summarise(chunk: Rows, _: Array) -> tuple[Array, Array]:
        x, ones = chunk.x - centre[None], jnp.ones((1, len(chunk)), centre.dtype)
        if dense:  # Transposed first, the rows of y are contiguous and their products vectorise.
            y = jnp.vstack([ones, x.T])
            features = y[i] * y[j]
        elif d < _WIDE:
            features = jnp.vstack([ones, x.T, x.T**2])
        else:
            features = jnp.hstack([ones.T, x, x * x]).T
        weights, log_likelihood = assign(linalg.matmul(coefficients, features), chunk)
        return linalg.einsum("fc,kc->fk", features, weights), log_likelihood

    sums, log_likelihood = fold_rows(summarise, rows, coefficients.shape[1] + 2 * k, long=k <= FEW)
    sums = sums.T
    second = sums[:, place[1:, 1:]] if dense else sums[:, d + 1 :]
    moments = Moments(sums[:, 0], sums[:, 1 : d + 1], second)
    return moments.centred(jnp.broadcast_to(centre, (k, d))), log_likelihood
