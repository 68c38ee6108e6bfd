"""The same distributions as objects of NumPyro and distrax."""

from typing import Any

from gaussjax.core import extras
from gaussjax.core.numerics import safe_log
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture


def to_numpyro(model: Gaussian | Mixture) -> Any:
    """A `MultivariateNormal`, or a `MixtureSameFamily` of them."""
    dist = extras.require("numpyro.distributions", "numpyro")
    if isinstance(model, Gaussian):
        return dist.MultivariateNormal(model.mean, scale_tril=model.scale.cholesky())
    return dist.MixtureSameFamily(dist.Categorical(model.weights), to_numpyro(model.components))


def to_distrax(model: Gaussian | Mixture) -> Any:
    """A `MultivariateNormalTri`, or a `MixtureSameFamily` of them."""
    distrax = extras.require("distrax", "distrax")
    if isinstance(model, Gaussian):
        return distrax.MultivariateNormalTri(model.mean, model.scale.cholesky())
    mixing = distrax.Categorical(logits=safe_log(model.weights))
    return distrax.MixtureSameFamily(mixing, to_distrax(model.components))
