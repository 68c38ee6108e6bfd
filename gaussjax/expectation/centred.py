"""The pass that is always accurate: each component measures the rows from its own origin."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax import density
from gaussjax.core.numerics import normalise, safe_log
from gaussjax.core.rows import Rows, fold_rows
from gaussjax.mixture import Mixture
from gaussjax.statistics import Moments, Statistics
from gaussjax.structures import Structure


def assign(
    log_joint: Float[Array, "k c"], chunk: Rows
) -> tuple[Float[Array, "k c"], Float[Array, ""]]:
    """The chunk's weighted responsibilities (M3), and its log-likelihood."""
    if chunk.labels is not None:
        own = jnp.arange(len(log_joint), dtype=chunk.labels.dtype)[:, None] == chunk.labels[None]
        log_joint = jnp.where(own | (chunk.labels < 0)[None], log_joint, -jnp.inf)
    responsibilities, log_prob = normalise(log_joint)
    if chunk.weights is None:
        return responsibilities, log_prob.sum()
    return responsibilities * chunk.weights[None], (log_prob * chunk.weights).sum()


def about(
    origins: Float[Array, "k d"], mixture: Mixture, rows: Rows, structure: Structure
) -> tuple[Statistics, Float[Array, ""]]:
    """The statistics and the log-likelihood. The origins affect only their rounding."""
    scale = mixture.components.scale
    observe, floats_per_row = density.observer(mixture.means, scale, rows)
    log_weights, probe = safe_log(mixture.weights)[:, None], structure.probe(scale)

    def summarise(chunk: Rows, _: Array) -> tuple[Moments, Array | None, Array]:
        seen = observe(chunk)
        weights, log_likelihood = assign(log_weights + seen.log_density, chunk)
        moments = Moments.of(seen.expected - origins[..., None], weights, structure.dense, probe)
        return moments, seen.uncertainty(weights) if seen.uncertainty else None, log_likelihood

    moments, uncertainty, log_likelihood = fold_rows(summarise, rows, floats_per_row)
    statistics = moments.centred(origins, probe)
    if uncertainty is not None:
        statistics = statistics.add_scatter(uncertainty)
    return statistics, log_likelihood
