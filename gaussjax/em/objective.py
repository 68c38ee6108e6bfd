"""Q, the expected log-joint, from the statistics alone."""

import jax.numpy as jnp
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import weighted_log
from gaussjax.covariance.storage import Factors, Independent, Storage
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.log_joint import LOG_2PI
from gaussjax.distributions.mixture import Mixture


def expected_log_density(mixture: Mixture, statistics: Statistics) -> Float[Array, ""]:
    """Σ_k N_k (ln π_k − ½ (D ln 2π + ln det Σ_k)) − ½ tr(Λ_k · the scatter about μ_k)."""
    scale = mixture.components.scale
    about_means = statistics.add_outer(statistics.mean - mixture.means, statistics.count)
    normaliser = statistics.count * (mixture.n_features * LOG_2PI + scale.log_det)
    each = (
        weighted_log(statistics.count, mixture.shares)
        - (normaliser + _trace(scale, about_means)) / 2
    )
    return each.sum()


def _trace(scale: Storage, statistics: Statistics) -> Float[Array, " k"]:
    """tr(Λ S)."""
    if isinstance(scale, Independent):
        return scale.trace_solve(statistics.diagonal)
    if statistics.dense:
        return scale.trace_solve(statistics.scatter)
    if not isinstance(scale, Factors) or statistics.probe is None or statistics.sketch is None:
        raise ValueError(
            'These statistics hold only part of the scatter. Pass covariance="full" to e_step.'
        )
    # Δ² is the least of |(d − F z) / deviations|² + |z|² over z. Taking z = probe · d gives an
    # upper bound that touches, with the same gradient, at the model that made the statistics.
    latent, loadings = linalg.matmul(statistics.probe, statistics.sketch), scale.loadings
    explained = (loadings * (2 * statistics.sketch - linalg.matmul(loadings, latent))).sum(-1)
    residual = ((statistics.diagonal - explained) / scale.deviations**2).sum(-1)
    return residual + jnp.trace(latent, axis1=-2, axis2=-1)
