"""`prior="auto"`: shrinks the covariances by as much as the evidence asks (empirical Bayes).

Each component's is drawn towards the pooled covariance, and that in turn towards its own diagonal.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.covariance.storage import Cholesky, Diagonal, Storage
from gaussjax.covariance.structures.base import for_all, pool
from gaussjax.data.rows import Rows
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.em import run
from gaussjax.em.families.base import Setup
from gaussjax.em.problem import cut
from gaussjax.em.run import Outcome
from gaussjax.search.score import Judged, evidence
from gaussjax.search.search import stopping

# The strengths that are tried, in rows.
_STRENGTHS = 2.0 ** np.arange(-4, 13, 0.5)


def with_shrinkage(
    found: Outcome, sample: Rows, setup: Setup, n_rows: Array, row_weight: Array
) -> Setup:
    """`setup`, with the prior that best explains this fit.

    The prior now keeps components from ties. So the floor need allow only for one row in N that
    lies a step away, and not for every row lying anywhere in its cell.
    """
    assert setup.floor is not None
    floor, share = setup.floor, (12 / n_rows).clip(max=1)
    floor = replace(floor, on_grid=share * floor.on_grid, at_tie=share * floor.at_tie)
    setup = replace(setup, floor=floor)
    data = cut(sample, setup.request, found.model.n_components)
    found = run.converge(Outcome.at(found.model), data, setup, stopping(sample, 0))
    prior = _prior(found._replace(model=found.following), setup, n_rows, row_weight)
    return replace(setup, request=replace(setup.request, prior=prior))


def _pooled(judged: Judged, shares: Array, n_rows: Array) -> tuple[Array, Any]:
    """The pooled covariance drawn towards its diagonal, and the rows that the diagonal is worth."""
    pooled = pool(judged.shapes, shares)
    if pooled.ndim == 2:
        return pooled, 0
    diagonal = linalg.embed(linalg.diagonal(pooled))
    common = evidence(pooled, judged.log_det[:1], n_rows[None], diagonal, _STRENGTHS).strength
    return (n_rows * pooled + common * diagonal) / (n_rows + common), common


def _as_scale(shape: Array, variances: Array) -> Storage:
    if shape.ndim == 2:
        return Diagonal((variances[None] * shape) ** 0.5)
    return Cholesky(variances[None, :, None] ** 0.5 * linalg.cholesky(shape))


def typical_scale(found: Outcome, setup: Setup, n_rows: Array) -> Storage:
    """The covariance of a typical component of this fit, with a first axis of length 1."""
    judged = Judged.of(found, setup, n_rows)
    return _as_scale(_pooled(judged, found.model.shares, n_rows)[0], judged.variances)


def _prior(found: Outcome, setup: Setup, n_rows: Array, row_weight: Array) -> MixturePrior:
    """The prior that best explains this fit to `n_rows` rows, each of which has this weight."""
    xp, model, (k, d) = namespace(found.raised), found.model, found.model.means.shape
    variances, shapes, log_det, _ = judged = Judged.of(found, setup, n_rows)
    counts = model.weights * n_rows
    strength = evidence(shapes, log_det, counts, pool(shapes, model.shares), _STRENGTHS).strength
    pooled, common = _pooled(judged, model.shares, n_rows)
    if shapes.ndim == 3 and model.structure.fewest_rows(d) == 0:  # All share one covariance.
        pooled, strength = linalg.embed(linalg.diagonal(pooled)), common / k
    # As in `MixturePrior.from_past`, Ψ is worth `strength` rows, and the means are left free.
    ones, strength = xp.ones_like(counts), row_weight * strength
    scale = for_all(_as_scale(pooled, strength * variances), k)
    return MixturePrior(
        ones, NormalInverseWishart(model.means, 0 * ones, (strength - d - 2) * ones, scale)
    )
