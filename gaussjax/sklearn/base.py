"""What the estimators share: reading rows, fitting by scikit-learn's rules, and the queries."""

import warnings
from numbers import Real
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from gaussjax.core import machine
from gaussjax.core.forking import require_unforked
from gaussjax.core.naming import named
from gaussjax.core.status import Status, is_sound
from gaussjax.covariance import structures
from gaussjax.covariance.structures import LowRank
from gaussjax.data import columns, inputs
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.families.base import Setup
from gaussjax.em.options import Options
from gaussjax.em.problem import Problem, read
from gaussjax.search.sample import capacity
from gaussjax.sklearn.conversion import on_host
from gaussjax.sklearn.runs import one_run

# The messages of `Status`, where the estimator has other names for the remedy.
_RENAMED = {
    "fewer components": "a smaller n_components",
    "covariance or a prior": "covariance_type or a reg_covar",
}

STRUCTURES = [StrOptions({*structures.COMMON, *structures.MCLUST}), LowRank]


def precision_for(*arrays: Any) -> Any:
    """A context in which JAX has float64 if any of these does, and the device can compute in it."""
    return jax.enable_x64(np.result_type(*arrays) == np.float64 and machine.has_float64())


def with_defaults(estimator: Any) -> dict[str, list]:
    """Its constraints, with None allowed where gaussjax has a default of its own."""
    given = estimator._parameter_constraints
    return given | {n: [*given[n], None] for n in ("tol", "reg_covar", "n_init", "init_params")}


def read_rows(estimator: Any, X: Any, reset: bool, least: int = 1) -> np.ndarray:
    require_unforked()
    if reset:
        estimator._names = columns.names_of(X)
    if columns.is_frame(X):
        inputs.numeric(X, "X")  # Names a text column, which scikit-learn would not.
        # scikit-learn compares only names that are text.
        if not reset and not hasattr(estimator, "feature_names_in_"):
            X = columns.matched(X, getattr(estimator, "_names", None), "X")
    elif isinstance(X, list | tuple | np.ma.MaskedArray):
        X = inputs.unmasked(X)
    checks: Any = {"ensure_all_finite": "allow-nan", "ensure_min_samples": least}
    read: Any = validate_data(estimator, X, reset=reset, dtype=[np.float64, np.float32], **checks)
    return read


class Estimator(DensityMixin, BaseEstimator):
    """A mixture estimator. A subclass has the parameters, and the four methods that come first."""

    n_components: int
    covariance_type: Any
    reg_covar: float | None
    max_iter: int
    n_init: int | None
    random_state: Any
    warm_start: bool
    verbose: int
    verbose_interval: int
    weights_: np.ndarray
    means_: np.ndarray

    def _plan(
        self, x: np.ndarray, random: Any, resume: bool, total: float, n_past: float
    ) -> tuple[list[Mixture], Options]:
        """The starts, or none for gaussjax's search, and the options that shape the fit."""
        raise NotImplementedError

    def _unit(self, total: float) -> float:
        """What the bound is divided by, in `tol` and `lower_bound_`, for rows of this weight."""
        raise NotImplementedError

    def _attributes(self, mixture: Any, setup: Setup, is_update: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _scorer(self) -> tuple[Mixture, float]:
        """The mixture that answers queries, and what is added to its log-density."""
        raise NotImplementedError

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
        x = read_rows(self, X, reset, least)
        if sample_weight is not None and not isinstance(sample_weight, Real):
            sample_weight = inputs.numeric(sample_weight, "sample_weight")
        return x, _check_sample_weight(sample_weight, x, dtype=x.dtype, ensure_non_negative=True)

    def _fit(self, x: np.ndarray, weights: Any, resume: bool, n_past: float = 0.0) -> Self:
        total, random = float(weights.sum()), check_random_state(self.random_state)
        with precision_for(x):
            starts, options = self._plan(x[weights > 0], random, resume, total, n_past)
            options["covariance"] = self.covariance_type
            options["sample_weight"] = None if (weights == 1).all() else weights
            names = getattr(self, "_names", None)
            problem = read(x, int(self.n_components), options, names=names).problem
            before = total * getattr(self, "_bound_before", -np.inf)
            before, unit = before if resume and not n_past else -np.inf, self._unit(total)
            best, setup, seed = None, None, 0
            for number, start in enumerate(starts or [None] * (self.n_init or 1)):
                # The second start is the default's own search, so that several are never worse.
                seed = seed if number == 1 else random.randint(2**31 - 1)
                new, own = one_run(self, problem, start, seed, number, before, unit / total)
                # More runs can thus only raise the bound, and a collapse never ousts a sound fit.
                if best is None or (
                    new.log_likelihood > best.log_likelihood
                    and is_sound(new.status) >= is_sound(best.status)
                ):
                    best, setup = new, own
            assert best is not None
            assert setup is not None
            self._keep(best, problem, setup, total, n_past > 0)
        self.n_samples_seen_ = n_past + total
        return self

    def _keep(
        self, outcome: run.Outcome, problem: Problem, setup: Setup, total: float, is_update: bool
    ) -> None:
        result, status = run.report(outcome, problem), Status(int(outcome.status))
        message = named(result, getattr(self, "_names", None)).message
        for ours, own in _RENAMED.items():
            message = message.replace(ours, own)
        if status.blames_input or (status == Status.COLLAPSED and self.reg_covar is not None):
            hint = " With reg_covar set, it is the only floor: raise it, or leave it at None."
            raise ValueError(message + hint * (not status.blames_input))
        vars(self).update(self._attributes(result.mixture, setup, is_update))
        self.converged_ = status == Status.CONVERGED
        # A start that is already the limit has taken one step, which moved nothing.
        self.n_iter_ = max(int(result.n_iter), int(self.converged_ and self.max_iter > 0))
        bounds, unit = (
            np.asarray(outcome.history, np.float64)[: self.n_iter_ + 1],
            self._unit(total),
        )
        self.lower_bound_ = float(result.log_likelihood) / unit
        self.lower_bounds_ = (bounds[1:] / unit).tolist()
        self._bound_before = bounds[-2] / total if self.n_iter_ else -np.inf
        if self.verbose:
            for step in range(self.verbose_interval, len(bounds), self.verbose_interval):
                print(f"  Iteration {step}: lower bound {bounds[step] / unit:.5f}")
            print(jax.device_put(result))
        if not self.converged_ and self.max_iter > 0:
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _query(self, method: Any, X: Any) -> tuple[np.ndarray, Any]:
        """The answers, and what a log-density among them lacks."""
        check_is_fitted(self, "means_")
        x = read_rows(self, X, reset=False)
        with precision_for(x, np.asarray(self.means_)):
            mixture, shift = self._scorer()
            return np.array(method(mixture, x)), shift

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fits, and labels the same rows."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most responsible component of each row."""
        return self._query(Mixture.predict, X)[0].astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The responsibilities."""
        return self._query(Mixture.responsibilities, X)[0]

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of each row."""
        log_prob, shift = self._query(Mixture.log_prob, X)
        return log_prob + shift

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:  # pyright: ignore
        """The mean log-density. Higher is better."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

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
