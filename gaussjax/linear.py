"""Bayes' rule for y = A x + b + noise, on square roots."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.core import inputs, linalg
from gaussjax.core.batching import for_each_value
from gaussjax.core.pytree import cast, pytree
from gaussjax.gaussian import Gaussian
from gaussjax.storage import Cholesky

Update = Callable[[Gaussian], tuple[Gaussian, Float[Array, ""]]]


class Prior(Protocol):
    """A Gaussian, or a mixture of them."""

    @property
    def n_features(self) -> int: ...

    @property
    def mean(self) -> Array: ...

    def reweigh(self, update: Update) -> tuple[Self, Float[Array, ""]]: ...


P = TypeVar("P", bound=Prior)


@pytree
class LinearGaussian:
    """p(y | x) = N(A x + b + μ_noise, Σ_noise). The prior may be a Gaussian or a mixture (M8).

    Attributes:
        matrix: A, (M, D).
        offset: b, (M,).
        noise: A Gaussian in M dimensions.
    """

    matrix: Float[Array, "m d"]
    offset: Float[Array, " m"]
    noise: Gaussian

    def __post_init__(self) -> None:  # JAX does not call this when it rebuilds the tree.
        if not isinstance(self.noise, Gaussian):
            raise TypeError("noise must be a Gaussian, such as Gaussian.from_variance(zeros, 0.1).")
        matrix, offset = inputs.parameters(matrix=self.matrix, offset=self.offset)
        size = self.noise.n_features
        inputs.require_shape(matrix, "matrix", (size, "D"))
        inputs.require_shape(offset, "offset", (size,), ())
        dtype = inputs.float_dtype(matrix, self.noise.mean)
        vars(self).update(
            matrix=inputs.to_device(matrix, dtype),
            offset=jnp.broadcast_to(inputs.to_device(offset, dtype), (size,)),
            noise=cast(self.noise, dtype),
        )

    def __call__(self, x: Any) -> Gaussian:
        """p(y | x)."""
        return for_each_value(_given, self, inputs.points(x, self.matrix))

    @jax.jit
    def joint(self, prior: P) -> P:
        """p(x, y), with x first (L1)."""
        channel, prior = self._with(prior)
        return prior.reweigh(lambda g: (channel._joint(g), jnp.zeros((), g.mean.dtype)))[0]

    @jax.jit
    def marginal(self, prior: P) -> P:
        """The evidence p(y) = N(A μ + b, Σ_noise + A Σ Aᵀ) (L2)."""
        channel, prior = self._with(prior)

        def evidence(g: Gaussian) -> tuple[Gaussian, Array]:
            scale = Cholesky(linalg.triangularise(channel._root_of_y(g)))
            return Gaussian(_given(channel, g.mean).mean, scale), jnp.zeros((), g.mean.dtype)

        return prior.reweigh(evidence)[0]

    def posterior(self, prior: P, y: Any) -> P:
        """p(x | y) (L3). Many rows of `y` give a batch, from one factorisation."""
        return self.update(prior, y)[0]

    def update(self, prior: P, y: Any) -> tuple[P, Float[Array, "..."]]:
        """The posterior and ln p(y) together, as a filter needs them."""
        channel, prior = self._with(prior)
        y = inputs.points(y, channel.offset, "y")
        if inputs.has_missing(y, None):
            raise ValueError("y holds NaN. Drop the rows of the channel that were not observed.")
        return for_each_value(_update, (channel, prior), y)

    def _with(self, prior: P) -> tuple[Self, P]:
        inputs.require_one(prior.mean.shape[:-1])
        inputs.require_shape(self.matrix, "matrix", (len(self.offset), prior.n_features))
        return cast((self, prior), inputs.float_dtype(self.matrix, prior.mean))

    def _root_of_y(self, g: Gaussian) -> Array:
        return jnp.hstack([g.scale.mapped_root(self.matrix), self.noise.scale.root()])

    def _joint(self, g: Gaussian) -> Gaussian:
        """With L the factor of Σ and N that of the noise, the joint's is [[L, 0], [A L, N]]."""
        own, noise = g.scale.cholesky(), self.noise.scale.cholesky()
        factor = jnp.block(
            [[own, jnp.zeros_like(self.matrix.T)], [linalg.matmul(self.matrix, own), noise]]
        )
        return Gaussian(jnp.concatenate([g.mean, _given(self, g.mean).mean]), Cholesky(factor))


def _given(channel: LinearGaussian, x: Array) -> Gaussian:
    mean = linalg.matvec(channel.matrix, x) + channel.offset + channel.noise.mean
    return Gaussian(mean, channel.noise.scale)


def _update(models: tuple[LinearGaussian, P], y: Array) -> tuple[P, Array]:
    channel, prior = models
    m, d = channel.matrix.shape

    def update(g: Gaussian) -> tuple[Gaussian, Array]:
        joint = channel._joint(g)  # Refactored with y first, it holds evidence and posterior.
        scale = Cholesky(joint.scale.marginal(jnp.roll(jnp.arange(d + m), m)).cholesky())
        gain, rest = scale.regress_on_first(m)
        evidence = Gaussian(joint.mean[d:], Cholesky(scale.factor[:m, :m]))
        mean = g.mean + gain((y - evidence.mean)[:, None])[:, 0]
        return Gaussian(mean, rest), evidence.log_prob(y)

    return prior.reweigh(update)


def conditional(gaussian: Gaussian, indices: Any) -> LinearGaussian:
    """p(other coordinates | these), as a channel that can be called with any values."""
    given, kept = inputs.split_indices(indices, gaussian.n_features)
    centre = gaussian.mean[given]
    noise = gaussian.condition(given, centre)
    matrix = gaussian.scale.regress(kept, given)[0](jnp.eye(len(given), dtype=centre.dtype))
    offset = noise.mean - linalg.matvec(matrix, centre)
    return LinearGaussian(matrix, offset, Gaussian(jnp.zeros_like(offset), noise.scale))
