"""Between a `Mixture` and scikit-learn's fitted attributes. NumPy does it, so nothing compiles."""

from typing import Any

import jax
import numpy as np
from sklearn import mixture as theirs
from sklearn.utils.validation import check_is_fitted

from gaussjax.core import linalg
from gaussjax.core.arrays import to_host
from gaussjax.core.naming import named
from gaussjax.covariance import structures
from gaussjax.covariance.storage import Cholesky, Diagonal, Scalar, Storage
from gaussjax.data import inputs
from gaussjax.data.space import require_room
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture


def from_sklearn(estimator: Any) -> Mixture:
    """The `Mixture` of a fitted `GaussianMixture`, scikit-learn's or this module's."""
    if not hasattr(estimator, "covariance_type"):
        raise TypeError(f"Expected a fitted GaussianMixture, not {type(estimator).__name__}.")
    mixture = on_host(estimator)
    dtype, names = inputs.float_dtype(mixture.means), getattr(estimator, "feature_names_in_", None)
    require_room(mixture.means, mixture.space.extent()[1], dtype, "a mean")
    mixture = jax.tree.map(lambda a: inputs.to_device(a, dtype), mixture)
    if not to_host(mixture).is_valid():
        raise ValueError(f"The estimator's model is out of {dtype}'s range. Rescale the data.")
    return named(mixture, None if names is None else tuple(map(str, names)))


def on_host(estimator: Any) -> Mixture:
    """Its model, in its own precision. As in scikit-learn, `precisions_cholesky_` counts."""
    check_is_fitted(estimator, "means_")
    if (kind := estimator.covariance_type) not in structures.COMMON:
        return estimator.mixture_
    weights, means = inputs.parameters(weights_=estimator.weights_, means_=estimator.means_)
    means = np.asarray(means, np.float32 if means.dtype == np.float32 else np.float64)
    inputs.require_shape(means, "means_", (len(weights), "D"))
    scale = inputs.converted(_scale(estimator, kind, *means.shape), means.dtype)
    weights = np.asarray(weights / weights.sum(), means.dtype)
    return Mixture(weights, Gaussian(means, scale), structures.resolve(kind))


def _scale(estimator: Any, kind: str, k: int, d: int) -> Storage:
    name = "precisions_cholesky_" if hasattr(estimator, "precisions_cholesky_") else "covariances_"
    given, dense = np.asarray(getattr(estimator, name), np.float64), kind in ("full", "tied")
    shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
    inputs.require_shape(given, name, shapes[kind])
    root: Any
    if name == "covariances_":
        root = np.linalg.cholesky(given) if dense else given**0.5
    else:  # Any U with U Uᵀ = Λ will do.
        root = linalg.triangularise(np.linalg.inv(given).mT) if dense else 1 / given
    if dense:
        return Cholesky(np.broadcast_to(root, (k, d, d)))
    return Diagonal(root) if kind == "diag" else Scalar(root, d)


def to_sklearn(mixture: Mixture) -> theirs.GaussianMixture:
    """scikit-learn's own estimator, fitted. A structure that it lacks becomes "full"."""
    inputs.require_kind(mixture, "mixture", Mixture)
    mixture.require_gaussian("to_sklearn")
    kind = structures.label(mixture.structure)
    kind = kind if kind in structures.COMMON else "full"
    estimator = theirs.GaussianMixture(mixture.n_components, covariance_type=kind)
    # Without these, a warm start there would quietly start afresh.
    run = {"converged_": True, "n_iter_": 0, "lower_bound_": -np.inf, "lower_bounds_": []}
    vars(estimator).update(attributes(mixture, kind) | run)
    if mixture.columns and all(isinstance(name, str) for name in mixture.columns):
        vars(estimator)["feature_names_in_"] = np.array(mixture.columns, object)
    return estimator


def attributes(mixture: Mixture, kind: Any) -> dict[str, Any]:
    """The fitted attributes, in scikit-learn's shapes. Further structures have those of "full"."""
    mixture = to_host(mixture)
    scale = mixture.components.scale
    if kind in ("diag", "spherical"):
        arrays = [scale.variances, scale.precisions, 1 / scale.pivots]
    else:
        arrays = [scale.dense(), scale.precision(), Cholesky(scale.cholesky()).whitening().mT]
    part = {"spherical": np.s_[:, 0], "tied": 0}.get(kind, ...)
    names = ("covariances_", "precisions_", "precisions_cholesky_")
    return {name: np.array(a[part]) for name, a in zip(names, arrays, strict=True)} | {
        "weights_": np.array(mixture.shares),
        "means_": np.array(mixture.means),
        "n_features_in_": mixture.n_features,
    }
