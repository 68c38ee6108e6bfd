"""Models as trees of free real numbers, for gradient descent."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Float

from gaussjax.core.arrays import Array
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.pytree import leading, pytree, static, take
from gaussjax.covariance.structures.base import Raw, Structure
from gaussjax.data import inputs
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture, as_mixture

Model = TypeVar("Model", Gaussian, Mixture)


@pytree
class Unconstrained:
    """A tree in which every value is a valid model.

    Attributes:
        logits: The log-weights, up to a constant. None for a single Gaussian.
        means: (K, D).
        covariances: The structure's own arrays, by name.
    """

    logits: Float[Array, " k"] | None
    means: Float[Array, "k d"]
    covariances: Raw
    structure: Structure = static()
    columns: Names = static(default=None)


def _logits(weights: Array) -> Array:
    """Finite even at a zero weight, which comes back as the smallest that the dtype allows."""
    return jnp.log(jnp.maximum(weights, 1e4 * jnp.finfo(weights.dtype).tiny))


def unconstrain(model: Gaussian | Mixture) -> Unconstrained:
    """The free values of a model. The structure is kept: a tied covariance is stored once."""
    (mixture := as_mixture(model)).require_gaussian("unconstrain")
    return named(_unconstrain(mixture, isinstance(model, Mixture)), model.columns)


@nameless(1)
def _unconstrain(mixture: Mixture, weighted: bool) -> Unconstrained:
    raw = mixture.structure.unconstrain(mixture.components.scale)
    logits = _logits(mixture.weights) if weighted else None
    return Unconstrained(logits, mixture.means, raw, mixture.structure)


def constrain(raw: Unconstrained) -> Gaussian | Mixture:
    """The model with these free values."""
    inputs.require_kind(raw, "raw", Unconstrained)
    return named(_constrain(raw), raw.columns)


@nameless()
def _constrain(raw: Unconstrained) -> Gaussian | Mixture:
    components = Gaussian(raw.means, raw.structure.constrain(raw.covariances, *raw.means.shape))
    if raw.logits is None:
        return take(components, 0)
    return Mixture(jax.nn.softmax(raw.logits), components, raw.structure)


def origin(start: Mixture) -> Unconstrained:
    """The zeros that `nearby` maps to `start`."""
    raw = start.structure.zeros(start.n_components, start.n_features, start.means.dtype)
    zeros = jnp.zeros_like
    return Unconstrained(zeros(start.weights), zeros(start.means), raw, start.structure)


def nearby(start: Mixture, raw: Unconstrained) -> Mixture:
    """`constrain` in coordinates that `start` whitens, so that units do not matter.

    A unit step along any of them changes the log-likelihood of a row by about the same amount.
    """
    assert raw.logits is not None
    k, scale = start.n_components, start.components.scale
    gain = jnp.maximum(start.weights, 0.1 / k) ** -0.5  # A light component is felt by fewer rows.
    scaled = lambda a: a * leading(gain, a) if len(a) == k else a
    logits, steps, covariances = jax.tree.map(scaled, (raw.logits, raw.means, raw.covariances))
    if scale.n_normals == start.n_features:
        steps = scale.colour(steps[..., None])[..., 0]
    else:
        steps = steps * jnp.sqrt(scale.variances)
    components = Gaussian(start.means + steps, start.structure.nearby(scale, covariances))
    return Mixture(jax.nn.softmax(_logits(start.weights) + logits), components, start.structure)
