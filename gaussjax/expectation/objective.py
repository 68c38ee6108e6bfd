"""Q, the expected log-joint, from the statistics alone."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.core import linalg
from gaussjax.core.numerics import weighted_log
from gaussjax.density import LOG_2PI
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics
from gaussjax.storage import Factors, Independent, Storage


def expected_log_density(mixture: Mixture, seen: Statistics) -> Float[Array, ""]:
    """Σ_k N_k (ln π_k − ½ (D ln 2π + ln det Σ_k)) − ½ tr(Λ_k · the scatter about μ_k) (M4)."""
    scale = mixture.components.scale
    about_means = seen.add_outer(seen.mean - mixture.means, seen.count)
    normaliser = seen.count * (mixture.n_features * LOG_2PI + scale.log_det)
    each = weighted_log(seen.count, mixture.weights) - (normaliser + _trace(scale, about_means)) / 2
    return each.sum()


def _trace(scale: Storage, seen: Statistics) -> Float[Array, " k"]:
    """tr(Λ S)."""
    if isinstance(scale, Independent):
        return scale.trace_solve(seen.diagonal)
    if seen.dense:
        return scale.trace_solve(seen.scatter)
    if not isinstance(scale, Factors) or seen.probe is None or seen.sketch is None:
        raise ValueError(
            'These statistics hold only part of the scatter. Pass covariance="full" to e_step.'
        )
    # Δ² is the least of |(d − F z) / deviations|² + |z|² over z. Taking z = probe · d gives an
    # upper bound that touches, with the same gradient, at the model that made the statistics.
    latent, loadings = linalg.matmul(seen.probe, seen.sketch), scale.loadings
    explained = (loadings * (2 * seen.sketch - linalg.matmul(loadings, latent))).sum(-1)
    residual = ((seen.diagonal - explained) / scale.deviations**2).sum(-1)
    return residual + jnp.trace(latent, axis1=-2, axis2=-1)
