"""The same distributions as objects of NumPyro and distrax."""

from typing import Any

from gaussjax.core import extras
from gaussjax.core.numerics import safe_log
from gaussjax.data import inputs
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture


def to_numpyro(model: Gaussian | Mixture) -> Any:
    """A `MultivariateNormal`, or a `MixtureSameFamily` of them."""
    inputs.require_kind(model, "model", Gaussian, Mixture)
    dist = extras.require("numpyro.distributions", "numpyro")
    if isinstance(model, Gaussian):
        return dist.MultivariateNormal(model.mean, scale_tril=model.scale.cholesky())
    model.require_gaussian("to_numpyro")
    return dist.MixtureSameFamily(dist.Categorical(model.shares), to_numpyro(model.components))


def to_distrax(model: Gaussian | Mixture) -> Any:
    """A `MultivariateNormalTri`, or a `MixtureSameFamily` of them."""
    inputs.require_kind(model, "model", Gaussian, Mixture)
    distrax = extras.require("distrax", "distrax")
    if isinstance(model, Gaussian):
        return distrax.MultivariateNormalTri(model.mean, model.scale.cholesky())
    model.require_gaussian("to_distrax")
    mixing = distrax.Categorical(logits=safe_log(model.shares))
    return distrax.MixtureSameFamily(mixing, to_distrax(model.components))
