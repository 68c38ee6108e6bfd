"""Classifies by Bayes' rule, with a mixture for each class."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import jax
import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from gaussjax.core.arrays import to_host
from gaussjax.covariance import structures
from gaussjax.covariance.storage import Diagonal
from gaussjax.covariance.structures import Structure
from gaussjax.data import inputs
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.steps import e_step, m_step
from gaussjax.search.search import N_VIEWS
from gaussjax.search.selection import select
from gaussjax.sklearn.base import STRUCTURES, precision_for, read_rows

# The strengths of the prior that are tried, in rows, and how they are tried.
_STRENGTHS, _FOLDS, _MOST_ROWS_SCORED = 4.0 ** np.r_[-12:-2:3, -1:4], 3, 2000


class MixtureClassifier(ClassifierMixin, BaseEstimator):
    """Fits a mixture to each class, with its own K chosen by BIC. NaN is a missing value.

    Every covariance is then drawn towards that of a uniform law over the columns' ranges, by the
    strength that classifies held-out rows best.

    Args:
        n_components: The values of K to try for each class, or the one to use. A class is given no
            more components than it has rows for.
        covariance_type: As for `GaussianMixture`.
        random_state: Seeds the starts.

    Attributes:
        classes_: The labels.
        class_prior_: The share of the rows in each class.
        mixtures_: The `Mixture` of each class.
        n_components_: The K of each.
        shrinkage_: The strength that was chosen, in rows.
    """

    _parameter_constraints: ClassVar[dict] = {
        "n_components": [Interval(Integral, 1, None, closed="left"), "array-like"],
        "covariance_type": STRUCTURES,
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        n_components: Any = (1, 2, 3, 4, 5, 6),
        *,
        covariance_type: str | Structure = "full",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Fits the classes' mixtures."""
        self._validate_params()
        x, y = read_rows(self, X, reset=True, least=2), column_or_1d(y, warn=True)
        check_consistent_length(x, y)
        check_classification_targets(y)
        self.classes_, labels, sizes = np.unique(y, return_inverse=True, return_counts=True)
        self.class_prior_, parts = sizes / len(x), [x[labels == c] for c in range(len(sizes))]
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        with precision_for(x):
            found = [self._select(key, *pair) for pair in zip(parts, self.classes_, strict=True)]
            width = np.nanmax(x, 0) - np.nanmin(x, 0)
            priors = [_prior(np.where(width > 0, width, 1), strength) for strength in _STRENGTHS]
            best = int(np.argmin(self._errors(found, parts, priors)))
            shrunk = (
                m_step(e_step(m, rows), m, prior=priors[best])
                for m, rows in zip(found, parts, strict=True)
            )
            self.mixtures_ = [jax.tree.map(np.array, m) for m in shrunk]
        self.n_components_ = np.array([m.n_components for m in found])
        self.shrinkage_ = float(_STRENGTHS[best])
        return self

    def _select(self, key: Any, rows: np.ndarray, label: Any) -> Mixture:
        counts = [inputs.count(k, "n_components") for k in np.atleast_1d(self.n_components)]
        each = max(structures.resolve(self.covariance_type).fewest_rows(rows.shape[1]), 3)
        counts = [k for k in counts if k * each <= len(rows)] or [max(len(rows) // each, 1)]
        try:
            return select(key, rows, counts, self.covariance_type, n_init=N_VIEWS).fit.mixture
        except ValueError as error:
            raise ValueError(f"In class {label}: {error}") from None

    def _errors(self, found: list[Mixture], parts: list[np.ndarray], priors: list) -> np.ndarray:
        """Each prior's Brier score on held-out rows, with the responsibilities left as found."""
        errors, stride = np.zeros(len(priors)), -(-sum(map(len, parts)) // _MOST_ROWS_SCORED)
        for fold in range(_FOLDS):
            held = [rows[fold :: _FOLDS * stride] for rows in parts]
            truth = np.repeat(np.eye(len(parts)), list(map(len, held)), axis=0)
            held = np.concatenate(held)
            seen = [
                e_step(m, rows, sample_weight=np.arange(len(rows)) % _FOLDS != fold)
                for m, rows in zip(found, parts, strict=True)
            ]
            for i, prior in enumerate(priors):
                mixtures = [m_step(s, m, prior=prior) for s, m in zip(seen, found, strict=True)]
                joint = self._log_joint(mixtures, held)
                errors[i] += ((softmax(joint, 1) - truth) ** 2).sum()
        return np.nan_to_num(errors, nan=np.inf)

    def _log_joint(self, mixtures: list[Mixture], x: np.ndarray) -> np.ndarray:
        """From one query of all the classes' components together."""
        both, sizes = to_host(mixtures), [m.n_components for m in mixtures]
        both = jax.tree.map(lambda *a: np.concatenate(a), *both)
        both = replace(both, weights=both.weights * np.repeat(self.class_prior_, sizes))
        return np.logaddexp.reduceat(np.asarray(both.log_joint(x)), np.cumsum([0, *sizes[:-1]]), 1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """ln p(class | x)."""
        check_is_fitted(self, "mixtures_")
        x = read_rows(self, X, reset=False)
        with precision_for(x, self.mixtures_[0].means):
            return np.asarray(log_softmax(self._log_joint(self.mixtures_, x), 1))

    def predict_proba(self, X: Any) -> np.ndarray:
        """p(class | x)."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]


def _prior(width: np.ndarray, strength: float) -> MixturePrior:
    """Worth `strength` rows that are spread evenly over these widths. It leaves the means free."""
    scale, dof = Diagonal(width[None] * (strength / 12) ** 0.5), strength - len(width) - 2
    law = NormalInverseWishart(0 * width[None], np.zeros(1), np.array([dof]), scale)
    return MixturePrior(np.ones(1), law)
