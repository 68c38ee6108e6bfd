"""`prior="auto"`: shrinks the covariances by as much as the evidence asks (empirical Bayes).

Each component's is drawn towards the pooled covariance, and that in turn towards its own diagonal.
"""

from dataclasses import replace

import numpy as np

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.covariance.storage import Cholesky, Diagonal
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

    The prior now keeps components from ties. So the floor need allow only for half a row in N that
    lies a step away, and not for every row lying anywhere in its cell.
    """
    assert setup.floor is not None
    floor, share = setup.floor, (6 / n_rows).clip(max=1)
    floor = replace(floor, on_grid=share * floor.on_grid, at_tie=share * floor.at_tie)
    setup = replace(setup, floor=floor)
    data = cut(sample, setup.request, found.model.n_components)
    found = run.converge(Outcome.at(found.model), data, setup, stopping(sample, 0))
    prior = _prior(found._replace(model=found.following), setup, n_rows, row_weight)
    return replace(setup, request=replace(setup.request, prior=prior))


def _prior(found: Outcome, setup: Setup, n_rows: Array, row_weight: Array) -> MixturePrior:
    """The prior that best explains this fit to `n_rows` rows, each of which has this weight."""
    xp, weights, (k, d) = namespace(found.raised), found.model.weights, found.model.means.shape
    variances, shapes, log_det, _ = Judged.of(found, setup, n_rows)
    pooled, dense = pool(shapes, weights), shapes.ndim == 3
    own, common = evidence(shapes, log_det, weights * n_rows, pooled, _STRENGTHS).strength, 0
    diagonal = linalg.embed(linalg.diagonal(pooled)) if dense else pooled
    if dense:
        common = evidence(pooled, log_det[:1], n_rows[None], diagonal, _STRENGTHS).strength
        pooled = (n_rows * pooled + common * diagonal) / (n_rows + common)
    strength = row_weight * own
    if dense and found.model.structure.fewest_rows(d) == 0:  # All share one covariance.
        pooled, strength = diagonal, row_weight * common / k
    deviations = (strength * variances[None]) ** 0.5
    scale = (
        Cholesky(deviations[..., None] * linalg.cholesky(pooled))
        if dense
        else Diagonal(deviations * pooled**0.5)
    )
    # As in `MixturePrior.from_past`, Ψ is worth `strength` rows, and the means are left free.
    ones = xp.ones(k, weights.dtype)
    wishart = NormalInverseWishart(
        found.model.means, 0 * ones, (strength - d - 2) * ones, for_all(scale, k)
    )
    return MixturePrior(ones, wishart)
