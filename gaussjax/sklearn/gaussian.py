"""scikit-learn's `GaussianMixture` interface, on gaussjax's `fit`."""

from typing import Any, ClassVar

import jax
import numpy as np
from sklearn import mixture as theirs

from gaussjax.covariance.structures import Structure
from gaussjax.distributions.conjugate import MixturePrior
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.families.base import Setup
from gaussjax.em.options import Options
from gaussjax.sklearn.base import STRUCTURES, Estimator, with_defaults
from gaussjax.sklearn.conversion import attributes, on_host
from gaussjax.sklearn.runs import start_maker


class GaussianMixture(Estimator):
    """A replacement for `sklearn.mixture.GaussianMixture`, with weights, NaN and `partial_fit`.

    A parameter left at None takes gaussjax's default. One that is set means what it means there.

    Args:
        n_components: K.
        covariance_type: "full", "tied", "diag", "spherical", an mclust name or `LowRank(rank)`.
        tol: Stop when a step gains less than this in mean log-likelihood. By default, stop on the
            estimated distance to the limit.
        reg_covar: Added to every variance, and then the only floor. By default there is a floor in
            each column's units instead.
        max_iter: The most EM steps in a run, those that it took in the search included.
        n_init: The number of starts. By default they go on until they stop finding better optima.
        init_params: One of scikit-learn's kinds of start, in place of gaussjax's search.
        weights_init: Starting weights.
        means_init: Starting means.
        precisions_init: Starting precisions.
        random_state: Seeds the starts and `sample`.
        warm_start: Whether `fit` goes on from the last fit.
        verbose: Whether to print the log-likelihood and a summary after fitting.
        verbose_interval: The steps between the lines printed.
    """

    _parameter_constraints: ClassVar[dict] = with_defaults(theirs.GaussianMixture) | {
        "covariance_type": STRUCTURES
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str | Structure = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = 1000,
        n_init: int | None = None,
        init_params: str | None = None,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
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
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def _plan(
        self, x: np.ndarray, random: Any, resume: bool, total: float, n_past: float
    ) -> tuple[list[Mixture], Options]:
        starts = [on_host(self)] if resume else []
        given = (self.init_params, self.weights_init, self.means_init, self.precisions_init)
        if not resume and any(a is not None for a in given):
            make = start_maker(self, theirs.GaussianMixture, x, random)
            starts = [on_host(make()) for _ in range(self.n_init or 1)]
        # The past rows already hold their share of the ridge.
        ridge = self.reg_covar * total / (total + n_past) if self.reg_covar else None
        past = MixturePrior.from_past(starts[0], n_past) if n_past else None
        return starts, Options(ridge=ridge, prior=past)

    def _unit(self, total: float) -> float:
        return total

    def _attributes(self, mixture: Any, setup: Setup, is_update: bool) -> dict[str, Any]:
        own = {"mixture_": jax.tree.map(np.array, mixture)}
        return attributes(mixture, self.covariance_type) | own

    def _scorer(self) -> tuple[Mixture, float]:
        return on_host(self), 0.0

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion. Lower is better."""
        scores = self.score_samples(X)
        return float(-2 * scores.sum() + self._n_parameters() * np.log(len(scores)))

    def aic(self, X: Any) -> float:
        """Akaike's information criterion. Lower is better."""
        return float(-2 * self.score_samples(X).sum() + 2 * self._n_parameters())

    def _n_parameters(self) -> int:
        return on_host(self).n_parameters
