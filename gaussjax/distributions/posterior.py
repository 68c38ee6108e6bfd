"""What variational Bayes believes of a mixture's parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float, PRNGKeyArray

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.pytree import pytree, static
from gaussjax.covariance import structures
from gaussjax.covariance.storage import Cholesky
from gaussjax.data import inputs
from gaussjax.distributions.conjugate import NormalInverseWishart
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.student import StudentMixture


@pytree
class Posterior:
    """Independent laws for the weights and for each component.

    Attributes:
        concentration: A Dirichlet's α, (K, 1). Or for stick-breaking, (K, 2): the Beta law of the
            share that each component takes of what the earlier ones leave.
        components: A `NormalInverseWishart` with a leading axis of K.
        is_tied: Whether the components share one covariance, whose law they each repeat.
        columns: As for `Mixture`.
    """

    concentration: Float[Array, "... k _"]
    components: NormalInverseWishart
    is_tied: bool = static(default=False)
    columns: Names = static(default=None)

    @property
    def weights(self) -> Float[Array, "... k"]:
        """The expected weights."""
        return _as_weights(self.concentration)

    def predictive(self) -> StudentMixture:
        """The law of the next row, with the parameters integrated out."""
        each = self.components.predictive()
        components = named(each.gaussian, None)
        gaussians = (self.weights, components, structures.loosest(components.scale))
        return StudentMixture(*gaussians, self.columns, degrees_of_freedom=each.dof)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Mixture:
        """A draw of the parameters, or a batch of them, as mixtures with dense covariances."""
        inputs.require_key(key)
        inputs.require_one(self.concentration.shape[:-2])
        shape = inputs.sample_shape(shape)
        return named(_draw(self, jax.random.split(key, shape)), self.columns)


def _as_weights(masses: Float[Array, "... k _"]) -> Float[Array, "... k"]:
    """Weights from Gamma variables, or from their means."""
    xp, weights = namespace(masses), masses[..., 0]
    if masses.shape[-1] == 2:
        shares = masses / masses.sum(-1, keepdims=True)
        left = xp.concatenate([xp.ones_like(weights[..., :1]), shares[..., :-1, 1]], -1)
        weights = shares[..., 0] * xp.cumprod(left, -1)
    return weights / weights.sum(-1, keepdims=True)


@nameless()
def _draw(posterior: Posterior, key: Any) -> Mixture:
    """By Bartlett's decomposition, with the triangle that gives the factor of Σ directly."""
    if key.ndim > (not inputs.is_key(key)):
        return jax.vmap(lambda key: _draw(posterior, key))(key)
    law, keys = posterior.components, jax.random.split(key, 4)
    (k, d), dtype = law.mean.shape, law.mean.dtype
    n = 1 if posterior.is_tied else k
    halves = (law.dof[:n, None] - jnp.arange(d, dtype=dtype)[None, ::-1]) / 2
    triangle = jnp.tril(jax.random.normal(keys[0], (n, d, d), dtype), -1)
    triangle += linalg.embed(jnp.sqrt(2 * jax.random.gamma(keys[1], halves, dtype=dtype)))
    factor = linalg.matmul(law.scale.cholesky(), linalg.invert_lower(triangle))
    steps = jax.random.normal(keys[2], (k, d), dtype) / law.mean_count[:, None] ** 0.5
    components = Gaussian(law.mean + linalg.matvec(factor, steps), Cholesky(factor))
    weights = _as_weights(jax.random.gamma(keys[3], posterior.concentration, dtype=dtype))
    return Mixture(weights, components, structures.resolve("tied" if posterior.is_tied else "full"))
