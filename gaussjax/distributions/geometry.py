"""How two Gaussians compare and combine, and how far out one of them reaches."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaincc, gammaln
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.naming import nameless
from gaussjax.core.pytree import cast
from gaussjax.covariance.storage import Cholesky, Diagonal, Factors, Independent
from gaussjax.data import inputs
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.linear import LinearGaussian
from gaussjax.distributions.log_joint import log_normal


def _alike(p: Gaussian, q: Gaussian) -> tuple[Gaussian, Gaussian]:
    return cast((p, q), inputs.float_dtype(p.mean, q.mean))


@nameless()
def kl_divergence(p: Gaussian, q: Gaussian) -> Float[Array, ""]:
    """KL(p ‖ q) = ½ (tr(Λ_q Σ_p) + Δ_q²(μ_p) − D + ln det Σ_q − ln det Σ_p)."""
    p, q = _alike(p, q)
    whiten = q.scale.whitener()
    if isinstance(p.scale, Independent | Factors):  # No D × D matrix is needed.
        trace = q.scale.trace_solve(p.scale.pivots**2)
        trace += (whiten(p.scale.loadings) ** 2).sum() if isinstance(p.scale, Factors) else 0
    else:
        trace = (whiten(p.scale.root()) ** 2).sum()
    distance = (q.whiten(p.mean) ** 2).sum()
    return 0.5 * (trace + distance - p.n_features + q.scale.log_det - p.scale.log_det)


def _both_diagonal(p: Gaussian, q: Gaussian) -> bool:
    return isinstance(p.scale, Independent) and isinstance(q.scale, Independent)


def log_overlap(p: Gaussian, q: Gaussian) -> Float[Array, ""]:
    """ln ∫ p q = ln N(μ_q | μ_p, Σ_p + Σ_q)."""
    if _both_diagonal(p, q):
        scale = Diagonal(jnp.sqrt(p.variance + q.variance))
    else:
        scale = Cholesky(linalg.cholesky(p.covariance + q.covariance))
    distance = (scale.whitener()((q.mean - p.mean)[:, None]) ** 2).sum()
    return log_normal(p.n_features, scale.log_det, distance)


def squared_wasserstein(p: Gaussian, q: Gaussian) -> Float[Array, ""]:
    """‖μ_p − μ_q‖² + tr(A + B − 2 (A^½ B A^½)^½).

    The trace is the least ‖L_p − L_q U‖² over rotations U, and taken so it does not cancel.
    """
    if _both_diagonal(p, q):
        gap = p.scale.pivots - q.scale.pivots
    else:
        own, other = p.scale.cholesky(), q.scale.cholesky()
        gap = own - linalg.matmul(other, linalg.nearest_rotation(linalg.matmul(other.T, own)))
    return ((p.mean - q.mean) ** 2).sum() + (gap**2).sum()


@nameless()
def product(p: Gaussian, q: Gaussian) -> tuple[Gaussian, Float[Array, ""]]:
    """r and ln Z in p q = Z r. It is Bayes' rule, with one observation μ_q that has q's noise."""
    p, q = _alike(p, q)
    if _both_diagonal(p, q):
        total = p.variance + q.variance
        mean = p.mean * (q.variance / total) + q.mean * (p.variance / total)
        both = Gaussian(mean, Diagonal(p.scale.pivots * (q.scale.pivots / jnp.sqrt(total))))
        return both, log_overlap(p, q)
    zero = jnp.zeros_like(q.mean)
    channel = LinearGaussian(jnp.eye(len(zero), dtype=zero.dtype), zero, Gaussian(zero, q.scale))
    return channel.update(p, q.mean)


def mahalanobis_radius(probability: Any, n_features: int) -> Float[Array, "..."]:
    """The distance Δ within which a Gaussian holds this probability: a quantile of χ(D)."""
    (probability,) = inputs.parameters(probability=probability)
    message = "probability must lie strictly between 0 and 1. For 95%, pass 0.95."
    inputs.require(probability, lambda p: (p > 0) & (p < 1), message)
    dtype = inputs.float_dtype(probability)
    below, above = (inputs.to_device(p, dtype) for p in (probability, 1 - probability))
    return _chi_quantile(below, above, inputs.count(n_features, "n_features"))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
@partial(jax.jit, static_argnums=2)
def _chi_quantile(below: Array, above: Array, size: int) -> Array:
    """Bisects on ln Δ, in whichever tail is the smaller and so has the more digits."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.sqrt(low * high)
        x = middle**2 / 2
        short = jnp.where(
            below < 0.5, gammainc(size / 2, x) < below, gammaincc(size / 2, x) > above
        )
        return jnp.where(short, middle, low), jnp.where(short, high, middle)

    bounds = (jnp.full_like(below, 1e-18), jnp.full_like(below, size**0.5 + 40))
    radius = jax.lax.fori_loop(0, 64, halve, bounds)[1]
    return jnp.where((below > 0) & (above > 0), radius, jnp.nan)


@_chi_quantile.defjvp
def _chi_quantile_jvp(size: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    radius = _chi_quantile(*primals, size)
    half = jnp.asarray(size / 2, radius.dtype)
    log_density = (half - 1) * jnp.log(radius**2 / 2) - radius**2 / 2 - gammaln(half)
    return radius, tangents[0] / (radius * jnp.exp(log_density))
