"""Ranks optima by their evidence, since the likelihood alone rewards overfitting without bound.

Each covariance is integrated out under an inverse-Wishart prior that is centred on the pooled
covariance, at whichever strength explains the components best. So a component must pay for being
unlike the others, and with few rows it cannot.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose, leading
from gaussjax.covariance.structures.base import pool
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.families.base import Setup
from gaussjax.em.run import Outcome

# The strengths of the prior that are tried, in rows.
_STRENGTHS = 4.0 ** np.arange(7)


class Evidence(NamedTuple):
    """What integrating out the covariances adds to the log-likelihood, at the best strength."""

    correction: Float[Array, ""]
    strength: Float[Array, ""]


def collapsed(outcome: Outcome, setup: Setup, n_rows: Array) -> Bool[Array, " k"]:
    """Which components are singular for want of rows, or along a direction where others are not.

    Resting on a grid or a tie is no collapse, nor is a direction in which all the rows are flat.
    """
    assert setup.floor is not None
    mixture, xp = outcome.model, namespace(outcome.raised)
    explained = (mixture.components.scale.precisions * setup.floor.of_values(mixture.means)).sum(1)
    singular = xp.maximum(outcome.raised - explained, 0)
    shared = xp.where(mixture.weights > 0, singular, np.inf).min()
    too_few = 2 * mixture.weights * n_rows < mixture.structure.fewest_rows(mixture.n_features)
    return singular > xp.where(too_few, 0, shared) + 0.5


def typical_variances(
    mixture: Mixture, spike: Bool[Array, " k"], setup: Setup
) -> Float[Array, " d"]:
    """Those of the components that have not collapsed, or else a K-th of the columns' spread."""
    assert setup.floor is not None
    xp, variances = namespace(spike), mixture.components.scale.variances
    sound = xp.where(spike, 0, mixture.weights)
    fallback = xp.maximum(
        pool(variances, mixture.shares)[0], (setup.floor.spread / len(sound)) ** 2
    )
    return xp.where(sound.any(), pool(variances, safe_divide(sound, sound.sum()))[0], fallback)


class Judged(NamedTuple):
    """A fit's components, with each that has collapsed taken to be as wide as a typical one.

    Attributes:
        variances: The typical ones.
        shapes: The covariances in those units, or if the structure is not dense, the variances.
        log_det: Theirs.
        unearned: For each row, the log-likelihood that comes of the floor and not of the data.
    """

    variances: Float[Array, " d"]
    shapes: Float[Array, "k d d"] | Float[Array, "k d"]
    log_det: Float[Array, " k"]
    unearned: Float[Array, ""]

    @staticmethod
    def of(outcome: Outcome, setup: Setup, n_rows: Array) -> "Judged":
        """A rounded value is anywhere in its cell, which costs half a nat for each direction that
        the floor holds. A collapsed component pays ln N more for each. So it is worth having for a
        far outlier, and not for a clump inside a cluster."""
        mixture, raised, spike = outcome.model, outcome.raised, collapsed(outcome, setup, n_rows)
        xp, scale, d = namespace(raised), mixture.components.scale, mixture.n_features
        variances = typical_variances(mixture, spike, setup)
        shapes, log_det = scale.variances / variances[None], scale.log_det - xp.log(variances).sum()
        if mixture.structure.dense:  # Directions that are too thin to survive rounding are widened.
            rounding = linalg.resolution(d, shapes.dtype) * linalg.embed(shapes)
            shapes = linalg.gram(scale.root() / variances[None, :, None] ** 0.5) + rounding
            # n distinct rows span n − 1 directions, and the evidence can take those as they are.
            on_ties = spike & (d - raised < mixture.weights * n_rows - 1.5)
            shapes = choose(on_ties, linalg.identity_like(shapes), shapes)
        else:
            shapes = choose(spike, xp.ones_like(shapes), shapes)
        price = xp.where(spike, raised, 0).sum() * xp.log(n_rows) / n_rows
        unearned = (mixture.weights * (raised - xp.where(spike, log_det, 0))).sum() / 2 + price
        return Judged(variances, shapes, xp.where(spike, 0, log_det), unearned)


def _log_gamma(x: Array) -> Array:
    """Stirling's series, less a constant. From 1.5 up it is right to 1e-3."""
    return (x - 0.5) * namespace(x).log(x) - x + 1 / (12 * x)


def evidence(
    shapes: Array,
    own: Array,
    counts: Float[Array, " k"],
    pooled: Array,
    strengths: np.ndarray = _STRENGTHS,
) -> Evidence:
    """For these covariances, their log-determinants and their rows, under a prior at `pooled`."""
    xp, d = namespace(shapes), shapes.shape[-1]
    dense, dtype = shapes.ndim == 3, shapes.dtype
    # A diagonal covariance is D covariances of one column each.
    size, order = (d, np.arange(d, dtype=dtype)) if dense else (1, np.zeros(d, dtype))
    log_det = lambda a: xp.log(linalg.diagonal(linalg.cholesky(a)) ** 2 if dense else a).sum(-1)
    common = log_det(pooled)
    if not dense:  # The variances do not show what a low rank has taken from the determinant.
        own = log_det(shapes)

    # Small matrices take all the strengths at once, and large ones take no more memory.
    groups = strengths.reshape(
        (1, -1) if shapes.size <= machine.SINGLE_THREADED_LAPACK else (-1, 1)
    )

    def consider(i: Any, best: Evidence) -> Evidence:
        strength = xp.asarray(groups, dtype)[i][:, None]
        dof, n = strength + size + 1, counts[None]
        share, change = n / (n + strength), (shapes - pooled)[None]
        blend = log_det(pooled[None] + leading(share, change) * change)
        gammas = lambda dof: _log_gamma((dof[..., None] - order[None, None]) / 2).sum(2)
        each = (
            gammas(dof + n) - gammas(dof) + dof / 2 * (common[None] - blend + d * xp.log(1 - share))
        )
        each += n / 2 * (own[None] - blend + d * (1 + math.log(2) - xp.log(n + strength)))
        totals = xp.nan_to_num(each.sum(1), nan=-np.inf)
        found = Evidence(totals.max(), strength[totals.argmax(), 0])
        return choose(found.correction > best.correction, found, best)

    worst = Evidence(xp.asarray(-np.inf, dtype), xp.asarray(1, dtype))
    return control.fori_loop(len(groups), consider, worst)


class Score(NamedTuple):
    """In nats for each row. Higher is better."""

    likelihood: Float[Array, ""]  # Less what is unearned.
    evidence: Float[Array, ""]

    @staticmethod
    def of(outcome: Outcome, setup: Setup, weight: Array, n_rows: Array) -> "Score":
        """For rows of this total weight, which count as `n_rows`."""
        judged = Judged.of(outcome, setup, n_rows)
        likelihood = total = outcome.objective / weight - judged.unearned
        if setup.request.component_prior is None:  # Otherwise the objective holds the user's own.
            weights, shapes = outcome.model.weights, judged.shapes
            found = evidence(
                shapes, judged.log_det, weights * n_rows, pool(shapes, outcome.model.shares)
            )
            total = likelihood + found.correction / n_rows
        xp = namespace(total)
        return Score(*(xp.where(xp.isnan(value), -np.inf, value) for value in (likelihood, total)))
