"""The M-step: π_k = N_k / N, μ_k = the mean, and Σ_k from the scatter, as the structure has it."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose
from gaussjax.covariance.storage import Cholesky
from gaussjax.covariance.structures.base import pool
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.floor import Floor, in_frame, raise_to
from gaussjax.em.request import Request


def maximise(
    statistics: Statistics,
    request: Request,
    previous: Mixture | None = None,
    floor: Floor | None = None,
    used: Bool[Array, " k"] | None = None,
    whitening: linalg.Square | None = None,
    rows: Float[Array, " k"] | None = None,
) -> tuple[Mixture, Float[Array, " k"]]:
    """The mixture that maximises Q, and how far the floor raised each of its components.

    Args:
        statistics: From the E-step.
        request: What is asked of the model.
        previous: Supplies empty components, and starts any inner iteration.
        floor: The least that a covariance may be.
        used: Where K is padded, the components that are real.
        whitening: That of `previous`, if the scatter is of the rows that it whitened.
        rows: N_k, if it is not the count behind the means.
    """
    mass, rows, statistics = _with_request(
        statistics, request, statistics.count if rows is None else rows
    )
    assert rows is not None
    if used is not None:
        mass, rows = jnp.where(used, mass, 0), jnp.where(used, rows, 0)
    shares = safe_divide(rows, rows.sum())
    empty = shares < jnp.finfo(rows.dtype).eps ** 2
    sample = statistics.scaled(jnp.where(empty, 0, safe_divide(jnp.ones_like(rows), rows)))
    if request.ridge is not None:
        ridge = jnp.where(empty[:, None], 0, jnp.full_like(sample.mean, request.ridge))
        sample = sample.add_scatter(ridge if whitening is None else in_frame(ridge, whitening))
    sample = _fill_empty(sample, empty, shares, previous, whitening is not None)

    structure, raised = request.structure, jnp.zeros_like(shares)
    if floor is not None:
        sample, raised = raise_to(floor, structure.pooled(sample, shares), whitening)
    old = None if previous is None else previous.components.scale
    scale = structure.maximise(sample, shares, old)
    if whitening is not None and old is not None:
        scale = Cholesky(linalg.matmul(lax.stop_gradient(old.root()), scale.root()))
    weights = safe_divide(mass, mass.sum())
    if previous is not None:
        weights = jnp.where(mass.sum() > 0, weights, previous.weights)
    kept = empty if request.frozen is None else empty | request.frozen.covariances
    mixture = Mixture(weights, Gaussian(sample.mean, scale), structure)
    return request.hold(mixture), jnp.where(kept, 0, raised)


def _with_request(
    statistics: Statistics, request: Request, rows: Array
) -> tuple[Array, Array, Statistics]:
    """The counts behind the weights and behind the covariances, and their statistics.

    A prior acts as extra rows, and the scatter about a frozen mean includes its distance.
    """
    mass = rows
    if request.prior is not None:
        mass = mass + request.prior.concentration - 1
    if (prior := request.component_prior) is not None:
        statistics, rows = prior.absorb(statistics), rows + prior.covariance_count
    if (frozen := request.frozen) is not None:
        gap = jnp.where(frozen.means[:, None], statistics.mean - frozen.values.means, 0)
        statistics = statistics.add_outer(gap, statistics.count)
    return mass, rows, statistics


def _fill_empty(
    sample: Statistics, empty: Array, shares: Array, previous: Mixture | None, whitened: bool
) -> Statistics:
    """A component with no rows stays as it was, or takes the others' variances."""
    if previous is None:
        mean, spread = sample.mean, pool(sample.diagonal, shares) + jnp.zeros_like(sample.mean)
    else:
        old = lax.stop_gradient(previous.components)
        mean, spread = old.mean, jnp.ones_like(old.mean)
        if not whitened:
            spread = old.covariance if sample.dense else old.variance
    filled = sample.add_scatter(choose(empty, spread, jnp.zeros_like(spread)))
    return replace(filled, mean=choose(empty, mean, sample.mean))
