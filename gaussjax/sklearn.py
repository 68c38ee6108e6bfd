"""scikit-learn's `GaussianMixture` interface, on gaussjax's `fit`."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import jax
import numpy as np

from gaussjax import structures
from gaussjax.conjugate import MixturePrior
from gaussjax.core import extras, inputs
from gaussjax.fitting.fit import fit
from gaussjax.fitting.result import Fit, Status
from gaussjax.mixture import Mixture
from gaussjax.storage import Cholesky
from gaussjax.structures import LowRank, Structure

extras.require("sklearn", "sklearn")

from sklearn import mixture as theirs  # noqa: E402
from sklearn.base import BaseEstimator, DensityMixin  # noqa: E402
from sklearn.exceptions import ConvergenceWarning  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils._param_validation import Interval, StrOptions  # noqa: E402
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data  # noqa: E402


def from_sklearn(estimator: Any) -> Mixture:
    """The `Mixture` of a fitted `GaussianMixture`, scikit-learn's or this module's."""
    check_is_fitted(estimator, "means_")
    if estimator.covariance_type not in structures.COMMON:
        return jax.device_put(estimator.mixture_)
    parameters = (estimator.weights_, estimator.means_, estimator.covariances_)
    return Mixture.from_covariances(*parameters, estimator.covariance_type)


def to_sklearn(mixture: Mixture) -> theirs.GaussianMixture:
    """scikit-learn's own estimator, fitted. A structure that it lacks becomes "full"."""
    kind = structures.label(mixture.structure)
    kind = kind if kind in structures.COMMON else "full"
    estimator = theirs.GaussianMixture(mixture.n_components, covariance_type=kind)
    vars(estimator).update(_attributes(mixture, kind))
    return estimator


def _attributes(mixture: Mixture, kind: Any) -> dict[str, Any]:
    """The fitted attributes, in scikit-learn's shapes. Further structures have those of "full"."""
    scale = mixture.components.scale
    if kind in ("diag", "spherical"):
        arrays = [scale.variances, scale.precisions, 1 / scale.pivots]
    else:
        arrays = [scale.dense(), scale.precision(), Cholesky(scale.cholesky()).whitening().mT]
    part = {"spherical": np.s_[:, 0], "tied": 0}.get(kind, ...)
    names = ("covariances_", "precisions_", "precisions_cholesky_")
    return {name: np.array(a)[part] for name, a in zip(names, arrays, strict=True)} | {
        "weights_": np.array(mixture.weights),
        "means_": np.array(mixture.means),
        "n_features_in_": mixture.n_features,
    }


def _padded(array: np.ndarray) -> np.ndarray:
    """Rows of zeros, up to one of a few sizes, so that folds and batches share one compilation."""
    step = max(256, 1 << max(len(array).bit_length() - 4, 0))
    return np.pad(array, [(0, -len(array) % step)] + [(0, 0)] * (array.ndim - 1))


class GaussianMixture(DensityMixin, BaseEstimator):
    """A replacement for `sklearn.mixture.GaussianMixture`, with weights, NaN and `partial_fit`.

    A parameter left at None takes gaussjax's default. One that is set means what it means there.

    Args:
        n_components: K.
        covariance_type: "full", "tied", "diag", "spherical", an mclust name or `LowRank(rank)`.
        tol: Stop when a step gains less than this in mean log-likelihood. By default, stop on the
            estimated distance to the limit.
        reg_covar: Added to every variance. By default only a floor applies, in each column's units.
        max_iter: The most EM steps.
        n_init: The number of starts. The default is 6 to 160, by what they cost.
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
        return self._fit(X, sample_weight, self.warm_start and hasattr(self, "means_"), 0.0)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fits the first batch as `fit` does, and adds each later one to the rows seen so far.

        The first batch should show every cluster. For sorted data, use `gaussjax.fit_stream`.
        """
        started = hasattr(self, "means_")
        return self._fit(X, sample_weight, started, self.n_samples_seen_ if started else 0.0)

    def _fit(self, X: Any, sample_weight: Any, resume: bool, n_past: float) -> Self:
        self._validate_params()
        x = self._rows(X, reset=not resume, least=1 if n_past else 2)
        weights: Any = _check_sample_weight(
            sample_weight, x, dtype=x.dtype, ensure_non_negative=True
        )
        total, random = float(weights.sum()), check_random_state(self.random_state)
        with jax.enable_x64(x.dtype == np.float64):
            starts = [from_sklearn(self)] if resume else self._starts(x[weights > 0], random)
            fits = [
                fit(
                    jax.random.key(random.randint(2**31 - 1)),
                    _padded(x),
                    self.n_components,
                    n_init=self.n_init,
                    init=start,
                    max_iter=self.max_iter,
                    tol=self.tol,
                    criterion="distance" if self.tol is None else "likelihood",
                    covariance=self.covariance_type,
                    sample_weight=_padded(weights),
                    # The past rows already hold their share of the ridge.
                    ridge=self.reg_covar * total / (total + n_past) if self.reg_covar else None,
                    prior=MixturePrior.from_past(start, n_past) if start and n_past else None,
                )
                for start in starts
            ]
            best = max(fits, key=lambda f: (f.status != Status.COLLAPSED, f.log_likelihood))
            self._keep(best, total)
        self.n_samples_seen_ = n_past + total
        return self

    def _starts(self, x: np.ndarray, random: np.random.RandomState) -> list[Mixture | None]:
        """None for gaussjax's search, or else the starts that scikit-learn itself would make."""
        asked = (self.init_params, self.weights_init, self.means_init, self.precisions_init)
        if all(value is None for value in asked):
            return [None]
        precisions = None if asked[3] is None else np.asarray(asked[3], np.float64)
        x = np.where(np.isnan(x), np.nanmean(x, axis=0), x)
        variances = x.var(0)
        maker: Any = theirs.GaussianMixture(
            self.n_components,
            covariance_type=self.covariance_type
            if self.covariance_type in structures.COMMON
            else "full",  # pyright: ignore
            reg_covar=self.reg_covar or 1e-6 * float(variances.min(where=variances > 0, initial=1)),
            max_iter=0,
            init_params=self.init_params or "kmeans",
            weights_init=self.weights_init,
            means_init=self.means_init,
            random_state=random,
        )
        starts: list[Mixture | None] = []
        for _ in range(self.n_init or 1):
            maker.fit(x.astype(np.float64))
            if precisions is not None:
                invert = (
                    np.linalg.inv if maker.covariance_type in ("full", "tied") else np.reciprocal
                )
                inputs.require_shape(precisions, "precisions_init", maker.covariances_.shape)
                maker.covariances_ = invert(precisions)
            maker.weights_ = maker.weights_ / maker.weights_.sum()
            starts.append(from_sklearn(maker))
        return starts

    def _keep(self, result: Fit, total: float) -> None:
        status = Status(int(result.status))
        if status >= Status.TOO_FEW_ROWS:
            raise ValueError(status.message)
        vars(self).update(_attributes(result.mixture, self.covariance_type))
        self.mixture_ = jax.device_get(result.mixture)
        self.converged_, self.n_iter_ = status == Status.CONVERGED, int(result.n_iter)
        self.lower_bound_ = float(result.log_likelihood) / total
        history = np.asarray(result.history, np.float64)[1 : self.n_iter_ + 1] / total
        self.lower_bounds_ = history.tolist() + [self.lower_bound_] * (self.n_iter_ - len(history))
        if self.verbose:
            for step in range(self.verbose_interval, len(history) + 1, self.verbose_interval):
                print(f"  Iteration {step}: mean log-likelihood {history[step - 1]:.5f}")
            print(result)
        if not self.converged_ and self.max_iter > 0:
            warnings.warn(status.message, ConvergenceWarning, stacklevel=4)

    def _rows(self, X: Any, reset: bool, least: int = 1) -> np.ndarray:
        if hasattr(X, "columns"):
            inputs.numeric(X, "X")  # Names a text column, which scikit-learn would not.
        checks = {"ensure_all_finite": "allow-nan", "ensure_min_samples": least}
        return validate_data(self, X, reset=reset, dtype=[np.float64, np.float32], **checks)  # pyright: ignore

    def _query(self, method: Any, X: Any) -> np.ndarray:
        check_is_fitted(self, "means_")
        x = self._rows(X, reset=False)
        with jax.enable_x64(np.result_type(x, self.means_) == np.float64):
            return np.array(method(from_sklearn(self), _padded(x)))[: len(x)]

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
        return from_sklearn(self).n_parameters

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their components, in order of component."""
        check_is_fitted(self, "means_")
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        with jax.enable_x64(self.means_.dtype == np.float64):
            drawn = from_sklearn(self).sample_with_labels(key, inputs.count(n_samples, "n_samples"))
            x, labels = jax.device_get(drawn)
        order = np.argsort(labels, kind="stable")
        return x[order], labels[order].astype(np.intp)
