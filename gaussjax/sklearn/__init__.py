"""scikit-learn's estimators, on gaussjax's fits."""

from gaussjax.core import extras

extras.require("sklearn", "sklearn")

from gaussjax.sklearn.conversion import from_sklearn, to_sklearn  # noqa: E402
from gaussjax.sklearn.estimator import GaussianMixture  # noqa: E402

__all__ = ["GaussianMixture", "from_sklearn", "to_sklearn"]
