"""Variational Bayes: EM on a belief about the parameters, which raises a bound on the evidence.

The belief q is a Dirichlet or stick-breaking law for the weights, and for each component
Λ ~ Wishart(W, ν) and μ | Λ ~ N(m, (β Λ)⁻¹). The E-step is then a Gaussian one with other offsets,
and the M-step takes the prior in as extra rows. A structure constrains W.
"""

from dataclasses import field, replace
from typing import Any, Self

import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln
from jaxtyping import Float

from gaussjax.core.arrays import Array, namespace
from gaussjax.core.pytree import pytree
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.distributions.log_joint import Terms
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.padding import repeat_last
from gaussjax.em.families.base import Family, Setup

# A Dirichlet's α, (K, 1), or for stick-breaking the two parameters of each Beta, (K, 2).
Concentration = Float[Array, "... k _"]


@pytree
class Belief(Mixture):
    """q. As a mixture it has the shares of the rows for weights, m for means and (ν W)⁻¹ for Σ."""

    concentration: Concentration = field(kw_only=True)
    mean_count: Float[Array, "... k"] = field(kw_only=True)  # β
    dof: Float[Array, "... k"] = field(kw_only=True)  # ν, or if tied, a K-th of it.


def expected_log_weights(concentration: Concentration, used: Any = None) -> Float[Array, " k"]:
    """E[ln π_k]."""
    if concentration.shape[1] == 1:
        return digamma(concentration[:, 0]) - digamma(concentration[:, 0].sum(where=used))
    taken, left = (digamma(concentration) - digamma(concentration.sum(1, keepdims=True))).T
    return taken + jnp.append(0 * left[0], jnp.cumsum(left[:-1]))


def offsets(belief: Belief, dof: Float[Array, " k"], used: Any = None) -> Float[Array, " k"]:
    """E[ln π] + ½ (Σᵢ ψ((ν − i) / 2) + D ln(2 / ν) − D / β), which takes the place of ln π."""
    d = belief.n_features
    doubt = digamma(_halves(dof, d)).sum(1) + d * (jnp.log(2 / dof) - 1 / belief.mean_count)
    return expected_log_weights(belief.concentration, used) + doubt / 2


def _halves(dof: Float[Array, " k"], d: int) -> Float[Array, "k d"]:
    return (dof[:, None] - jnp.arange(d, dtype=dof.dtype)[None]) / 2


def _gamma_kl(a: Array, a0: Array) -> Array:
    """Between Gamma laws of one scale. Those of a Dirichlet and a Wishart are sums of these."""
    return (a - a0) * digamma(a) - gammaln(a) + gammaln(a0)


@pytree
class Variational(Family):
    """The prior on the components is the request's, and this holds that on the weights.

    Attributes:
        concentration: That prior, for each component or for all.
        n_rows: The total weight of the rows, which a start that is no belief is taken to rest on.
    """

    concentration: Concentration
    n_rows: Float[Array, ""] | None = None

    def knowing(self, census: Any) -> Self:
        return replace(self, n_rows=census.weight)

    def padded(self, count: int) -> Self:
        return replace(self, concentration=repeat_last(self.concentration, count))

    def adopt(self, model: Mixture) -> Mixture:
        return model if isinstance(model, Belief) else model.gaussians()

    def start(self, model: Mixture, setup: Setup) -> Mixture:
        if isinstance(model, Belief):
            return model
        assert self.n_rows is not None
        return self.believe(model, model.weights * self.n_rows, replace(setup, used=None))

    def believe(self, model: Mixture, counts: Float[Array, " k"], setup: Setup) -> Belief:
        """The belief with the means and covariances of `model`, after these counts of rows."""
        xp, prior, added = namespace(counts), _prior(setup), counts[:, None]
        if self.concentration.shape[1] == 2:
            later = xp.append(xp.cumsum(counts[:0:-1])[::-1], 0 * counts[0])
            added = xp.stack([counts, later], 1)
        each = counts.sum() / _copies(model, setup) if model.structure.shares else counts
        return Belief(
            **vars(model.gaussians()),
            concentration=self.concentration + added,
            mean_count=prior.mean_count + counts,
            dof=prior.dof + each,
        )

    def terms(self, model: Any, setup: Setup) -> Terms:
        found = offsets(model, _copies(model, setup) * model.dof, setup.used)
        found = found if setup.used is None else jnp.where(setup.used, found, -jnp.inf)
        return replace(model.terms(), offsets=found)

    def maximise(
        self, statistics: Statistics, setup: Setup, previous: Any, whitening: Any
    ) -> tuple[Mixture, Float[Array, " k"]]:
        request, counts = setup.request, statistics.count
        if request.ridge is not None:  # It widens the rows, and not the prior.
            ridge = counts[:, None] * jnp.full_like(statistics.mean, request.ridge)
            statistics = statistics.add_scatter(ridge)
        prior = MixturePrior(jnp.ones_like(counts), _as_rows(_prior(setup)))
        as_map = replace(setup, request=replace(request, prior=prior, ridge=None))
        model, raised = super().maximise(statistics, as_map, previous, whitening)
        return self.believe(model, counts, setup), raised

    def score(self, log_likelihood: Array, model: Any, setup: Setup) -> Array:
        """The bound: what the E-step found, less KL(q ‖ prior)."""
        prior, d, copies = _prior(setup), model.n_features, _copies(model, setup)
        wishart = _gamma_kl(*(_halves(copies * dof, d) for dof in (model.dof, prior.dof))).sum(1)
        wishart = wishart / copies - model.dof * d / 2
        wishart -= prior.dof / 2 * (prior.scale.log_det - d * jnp.log(model.dof))
        ratio = prior.mean_count / model.mean_count
        each = wishart + d / 2 * (ratio - 1 - jnp.log(ratio))
        each -= _as_rows(prior).log_kernel(model.components)

        new, old = jnp.broadcast_arrays(model.concentration, self.concentration)
        each += _gamma_kl(new, old).sum(1)
        if new.shape[1] == 2:
            return log_likelihood - (each - _gamma_kl(new.sum(1), old.sum(1))).sum(where=setup.used)
        together = _gamma_kl(*(a[:, 0].sum(where=setup.used) for a in (new, old)))
        return log_likelihood - each.sum(where=setup.used) + together

    def penalty(self, model: Any, setup: Setup) -> float:
        return 0.0

    def gauge(self, model: Any) -> Any:
        gauge = super().gauge(model)
        return replace(
            gauge,
            concentration=1 / (gauge.weights[:, None] * model.concentration),
            mean_count=1 / (gauge.weights * model.mean_count),
            dof=1 / (gauge.weights * model.dof),
        )


def _prior(setup: Setup) -> NormalInverseWishart:
    assert setup.request.component_prior is not None
    return setup.request.component_prior


def _as_rows(prior: NormalInverseWishart) -> NormalInverseWishart:
    """With Ψ worth ν rows, so that the most probable Σ is E[Λ]⁻¹."""
    return replace(prior, dof=prior.dof - prior.mean.shape[-1] - 2)


def _copies(model: Mixture, setup: Setup) -> Any:
    """The components that share one Wishart. Each brings its own copy of the prior to it."""
    if not model.structure.shares:
        return 1
    return model.n_components if setup.used is None else setup.used.sum().astype(model.means.dtype)
