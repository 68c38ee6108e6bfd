"""scikit-learn's estimators, on gaussjax's fits."""

from gaussjax.core import extras

extras.require("sklearn", "sklearn")

from gaussjax.sklearn.bayesian import BayesianGaussianMixture  # noqa: E402
from gaussjax.sklearn.classifier import MixtureClassifier  # noqa: E402
from gaussjax.sklearn.conversion import from_sklearn, to_sklearn  # noqa: E402
from gaussjax.sklearn.gaussian import GaussianMixture  # noqa: E402

__all__ = [
    "BayesianGaussianMixture",
    "GaussianMixture",
    "MixtureClassifier",
    "from_sklearn",
    "to_sklearn",
]
