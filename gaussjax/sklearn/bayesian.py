"""scikit-learn's `BayesianGaussianMixture` interface, on gaussjax's variational Bayes."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float
from sklearn import mixture as theirs

from gaussjax.core import control
from gaussjax.core.arrays import Array, to_host
from gaussjax.core.numerics import normalise
from gaussjax.core.pytree import take
from gaussjax.covariance.storage import Cholesky, Diagonal
from gaussjax.data import inputs
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.families.base import Setup
from gaussjax.em.families.variational import Belief, Variational, offsets
from gaussjax.em.options import Options
from gaussjax.search.variational import as_posterior, weights_prior
from gaussjax.sklearn.base import Estimator, with_defaults
from gaussjax.sklearn.conversion import attributes, on_host
from gaussjax.sklearn.runs import start_maker

_PRIORS = ("mean_precision_prior", "mean_prior", "degrees_of_freedom_prior", "covariance_prior")


class BayesianGaussianMixture(Estimator):
    """A replacement for scikit-learn's, with weights, NaN and `partial_fit`.

    The parameters that it shares with `GaussianMixture` mean what they mean there, except that
    `tol` bounds the gain in the whole bound. With no `init_params`, components are dropped by trial
    as in `fit_variational`. `lower_bound_` has every constant, which scikit-learn's has not.

    Args:
        weight_concentration_prior_type: "dirichlet_process" or "dirichlet_distribution".
        weight_concentration_prior: By default 1 / `n_components`.
        mean_precision_prior: The rows that the prior mean is worth. If this, any of the next three
            or `init_params` is set, the others of the four take scikit-learn's defaults.
        mean_prior: That mean.
        degrees_of_freedom_prior: Those of the Wishart.
        covariance_prior: The inverse of its scale matrix, in the shape of one covariance.
    """

    _parameter_constraints: ClassVar[dict] = with_defaults(theirs.BayesianGaussianMixture)

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = 1000,
        n_init: int | None = None,
        init_params: str | None = None,
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def _plan(
        self, x: np.ndarray, random: Any, resume: bool, total: float, n_past: float
    ) -> tuple[list[Mixture], Options]:
        kind = self.weight_concentration_prior_type.removesuffix("_distribution")
        family = weights_prior(kind, self.weight_concentration_prior, self.n_components)
        starts: list[Any] = []
        prior = None
        if resume:
            starts, prior = [belief := _belief(self)], _prior(self)
            if n_past:  # What was believed after the past rows is the prior for these.
                family, scale = Variational(belief.concentration), belief.components.scale
                law = (belief.means, belief.mean_count, belief.dof, scale.times(belief.dof))
                prior = MixturePrior(np.ones(1), NormalInverseWishart(*law))
        elif self.init_params or any(getattr(self, name) is not None for name in _PRIORS):
            make = start_maker(self, theirs.BayesianGaussianMixture, x, random)
            prior = _prior(first := make())
            if self.init_params:
                starts = [_belief(first), *(_belief(make()) for _ in range(1, self.n_init or 1))]
        return starts, Options(family=family, prior=prior, ridge=self.reg_covar or None)

    def _unit(self, total: float) -> float:
        return 1.0

    def _attributes(self, mixture: Any, setup: Setup, is_update: bool) -> dict[str, Any]:
        belief, kind = to_host(mixture), self.covariance_type
        posterior, sizes = as_posterior(belief), tuple(map(np.array, belief.concentration.T))
        expected = replace(belief.gaussians(), weights=posterior.weights)
        found = attributes(expected, kind) | {
            "mixture_": expected,
            "posterior_": posterior,
            "weight_concentration_": sizes if len(sizes) == 2 else sizes[0],
            "mean_precision_": np.array(belief.mean_count),
            "degrees_of_freedom_": belief.dof[0] if kind == "tied" else np.array(belief.dof),
        }
        if is_update:
            return found
        prior: Any = take(to_host(setup.request.component_prior), 0)
        spread = prior.scale.dense() if kind in ("full", "tied") else prior.scale.variances
        return found | {
            "weight_concentration_prior_": self.weight_concentration_prior or 1 / self.n_components,
            "mean_precision_prior_": float(prior.mean_count),
            "mean_prior_": np.array(prior.mean),
            "degrees_of_freedom_prior_": float(prior.dof),
            "covariance_prior_": spread.mean() if kind == "spherical" else spread,
        }

    def _scorer(self) -> tuple[Mixture, float]:
        """As in scikit-learn, queries use the E-step's own terms, whose total is under 1."""
        weights, log_total = _shares(belief := _belief(self))
        return replace(belief.gaussians(), weights=weights), float(log_total)


@control.piece()
def _shares(belief: Belief) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    return normalise(offsets(belief, belief.dof))


def _belief(estimator: Any) -> Belief:
    """From the fitted attributes, which scikit-learn's estimator has too."""
    mixture, sizes = on_host(estimator), np.atleast_2d(estimator.weight_concentration_).T
    dof = np.broadcast_to(estimator.degrees_of_freedom_, len(sizes))
    own = {"concentration": sizes, "mean_count": estimator.mean_precision_, "dof": dof}
    return Belief(**vars(mixture), **inputs.converted(own, mixture.means.dtype))


def _prior(estimator: Any) -> MixturePrior:
    mean, spread = np.asarray(estimator.mean_prior_), np.asarray(estimator.covariance_prior_)
    if estimator.covariance_type in ("full", "tied"):
        scale = Cholesky(np.linalg.cholesky(np.atleast_2d(spread)))
    else:
        scale = Diagonal(np.broadcast_to(spread**0.5, mean.shape))
    counts = (estimator.mean_precision_prior_, estimator.degrees_of_freedom_prior_)
    law = NormalInverseWishart(mean, np.array(counts[0], float), np.array(counts[1], float), scale)
    return MixturePrior(np.ones(1), take(law, None))
