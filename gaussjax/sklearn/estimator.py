"""scikit-learn's `GaussianMixture` interface, on gaussjax's `fit`."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn import mixture as theirs
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from gaussjax.core import machine
from gaussjax.core.forking import require_unforked
from gaussjax.core.naming import named
from gaussjax.core.status import Status, is_sound
from gaussjax.covariance import structures
from gaussjax.covariance.structures import LowRank, Structure
from gaussjax.data import columns, inputs
from gaussjax.distributions.conjugate import MixturePrior
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.options import Options
from gaussjax.em.problem import Problem, read
from gaussjax.search.sample import capacity
from gaussjax.sklearn.conversion import attributes, on_host
from gaussjax.sklearn.runs import given_starts, one_run

# The messages of `Status`, where the estimator has other names for the remedy.
_RENAMED = {
    "fewer components": "a smaller n_components",
    "covariance or a prior": "covariance_type or a reg_covar",
}


def precision_for(*arrays: Any) -> Any:
    """A context in which JAX has float64 if any of these does, and the device can compute in it."""
    return jax.enable_x64(np.result_type(*arrays) == np.float64 and machine.has_float64())


class GaussianMixture(DensityMixin, BaseEstimator):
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

    _parameter_constraints: ClassVar[dict] = theirs.GaussianMixture._parameter_constraints | {
        "covariance_type": [StrOptions({*structures.COMMON, *structures.MCLUST}), LowRank],
        "tol": [Interval(Real, 0, None, closed="left"), None],
        "reg_covar": [Interval(Real, 0, None, closed="left"), None],
        "n_init": [Interval(Integral, 1, None, closed="left"), None],
        "init_params": [*theirs.GaussianMixture._parameter_constraints["init_params"], None],
    }

    weights_: np.ndarray
    means_: np.ndarray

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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fits the mixture. `y` is ignored."""
        resume = self.warm_start and hasattr(self, "means_")
        x, weights = self._read(X, sample_weight, reset=not resume, least=2)
        vars(self).pop("_early", None)
        return self._fit(x, weights, resume)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Adds a batch to the rows seen so far.

        The estimator keeps the first rows, 2,048 of them for a small model, and searches them again
        each time that they double. From then on it keeps no rows. Those first ones should show
        every cluster: for sorted data, use `gaussjax.fit_stream`.
        """
        started = hasattr(self, "means_")
        x, weights = self._read(X, sample_weight, reset=not started, least=1 if started else 2)
        if started and not hasattr(self, "_early"):
            return self._fit(x, weights, True, getattr(self, "n_samples_seen_", 0.0))
        *kept, n_searched = getattr(self, "_early", (x[:0], weights[:0], 0))
        x, weights = (np.concatenate(pair) for pair in zip(kept, (x, weights), strict=True))
        enough = len(x) >= capacity(
            self.n_components, x.shape[1], structures.resolve(self.covariance_type)
        )
        searches = enough or len(x) >= 2 * n_searched
        self._fit(x, weights, not searches)
        self._early = (x, weights, len(x) if searches else n_searched)
        if enough:
            del self._early
        return self

    def _read(self, X: Any, sample_weight: Any, reset: bool, least: int) -> tuple[np.ndarray, Any]:
        self._validate_params()
        x = self._rows(X, reset, least)
        if sample_weight is not None and not isinstance(sample_weight, Real):
            sample_weight = inputs.numeric(sample_weight, "sample_weight")
        return x, _check_sample_weight(sample_weight, x, dtype=x.dtype, ensure_non_negative=True)

    def _fit(self, x: np.ndarray, weights: Any, resume: bool, n_past: float = 0.0) -> Self:
        total, random = float(weights.sum()), check_random_state(self.random_state)
        with precision_for(x):
            starts = [on_host(self)] if resume else given_starts(self, x[weights > 0], random)
            options = Options(
                covariance=self.covariance_type,
                sample_weight=None if (weights == 1).all() else weights,
                # The past rows already hold their share of the ridge.
                ridge=self.reg_covar * total / (total + n_past) if self.reg_covar else None,
                prior=MixturePrior.from_past(starts[0], n_past) if n_past else None,
            )
            problem = read(
                x, int(self.n_components), options, names=getattr(self, "_names", None)
            ).problem
            before = (
                total * getattr(self, "_bound_before", -np.inf)
                if resume and not n_past
                else -np.inf
            )
            best = None
            for number, start in enumerate(starts or [None] * (self.n_init or 1)):
                new = one_run(self, problem, start, random.randint(2**31 - 1), number, before)
                # More runs can thus only raise the bound, and a collapse never ousts a sound fit.
                if best is None or (
                    new.log_likelihood > best.log_likelihood
                    and is_sound(new.status) >= is_sound(best.status)
                ):
                    best = new
            assert best is not None
            self._keep(best, problem, total)
        self.n_samples_seen_ = n_past + total
        return self

    def _keep(self, outcome: run.Outcome, problem: Problem, total: float) -> None:
        result, status = run.report(outcome, problem), Status(int(outcome.status))
        message = named(result, getattr(self, "_names", None)).message
        for ours, own in _RENAMED.items():
            message = message.replace(ours, own)
        if status.blames_input or (status == Status.COLLAPSED and self.reg_covar is not None):
            hint = " With reg_covar set, it is the only floor: raise it, or leave it at None."
            raise ValueError(message + hint * (not status.blames_input))
        vars(self).update(attributes(result.mixture, self.covariance_type))
        self.mixture_ = jax.tree.map(np.array, result.mixture)
        self.converged_ = status == Status.CONVERGED
        # A start that is already the limit has taken one step, which moved nothing.
        self.n_iter_ = max(int(result.n_iter), int(self.converged_ and self.max_iter > 0))
        bounds = np.asarray(outcome.history, np.float64)[: self.n_iter_ + 1] / total
        self.lower_bound_, self.lower_bounds_ = (
            float(result.log_likelihood) / total,
            bounds[1:].tolist(),
        )
        self._bound_before = bounds[-2] if self.n_iter_ else -np.inf
        if self.verbose:
            for step in range(self.verbose_interval, len(bounds), self.verbose_interval):
                print(f"  Iteration {step}: mean log-likelihood {bounds[step]:.5f}")
            print(jax.device_put(result))
        if not self.converged_ and self.max_iter > 0:
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _rows(self, X: Any, reset: bool, least: int = 1) -> np.ndarray:
        require_unforked()
        if reset:
            self._names = columns.names_of(X)
        if columns.is_frame(X):
            inputs.numeric(X, "X")  # Names a text column, which scikit-learn would not.
            # scikit-learn compares only names that are text.
            if not reset and not hasattr(self, "feature_names_in_"):
                X = columns.matched(X, getattr(self, "_names", None), "X")
        elif isinstance(X, list | tuple | np.ma.MaskedArray):
            X = inputs.unmasked(X)
        checks: Any = {"ensure_all_finite": "allow-nan", "ensure_min_samples": least}
        read: Any = validate_data(self, X, reset=reset, dtype=[np.float64, np.float32], **checks)
        return read

    def _query(self, method: Any, X: Any) -> np.ndarray:
        check_is_fitted(self, "means_")
        x, mixture = self._rows(X, reset=False), on_host(self)
        with precision_for(x, mixture.means):
            return np.array(method(mixture, x))

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fits, and labels the same rows."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most responsible component of each row."""
        return self._query(Mixture.predict, X).astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The responsibilities."""
        return self._query(Mixture.responsibilities, X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of each row."""
        return self._query(Mixture.log_prob, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:  # pyright: ignore
        """The mean log-density. Higher is better."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion. Lower is better."""
        scores = self.score_samples(X)
        return float(-2 * scores.sum() + self._n_parameters() * np.log(len(scores)))

    def aic(self, X: Any) -> float:
        """Akaike's information criterion. Lower is better."""
        return float(-2 * self.score_samples(X).sum() + 2 * self._n_parameters())

    def _n_parameters(self) -> int:
        return on_host(self).n_parameters

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their components, in order of component."""
        check_is_fitted(self, "means_")
        require_unforked()
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        with precision_for(np.asarray(self.means_)):
            drawn = on_host(self).sample_with_labels(key, inputs.count(n_samples, "n_samples"))
            x, labels = jax.device_get(drawn)
        order = np.argsort(labels, kind="stable")
        return x[order], labels[order].astype(np.intp)
