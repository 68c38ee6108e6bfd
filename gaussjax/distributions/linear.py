"""Bayes' rule for y = A x + b + noise, on square roots."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.batching import for_each_value
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.pytree import assemble, cast, pytree, static
from gaussjax.covariance.storage import Cholesky
from gaussjax.data import columns, inputs
from gaussjax.data.space import Space, require_room
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture, Model, as_mixture, combine


@pytree
class LinearGaussian:
    """p(y | x) = N(A x + b + μ_noise, Σ_noise). The prior may be a Gaussian or a mixture.

    Attributes:
        matrix: A, (M, D).
        offset: b, (M,).
        noise: A Gaussian or a mixture in M dimensions. Its names, if any, are those of y. With a
            mixture, each result has a component for each pair of the prior's and the noise's.
        given: The names of x.
    """

    matrix: Float[Array, "m d"]
    offset: Float[Array, " m"]
    noise: Gaussian | Mixture
    given: Names = static(default=None)

    def __post_init__(self) -> None:  # JAX does not call this when it rebuilds the tree.
        if type(self.noise) not in (Gaussian, Mixture):
            raise TypeError(
                "noise must be a Gaussian or a Gaussian mixture, such as "
                "Gaussian.from_variance(zeros, 0.1)."
            )
        matrix, offset = inputs.parameters(matrix=self.matrix, offset=self.offset)
        size = self.noise.n_features
        inputs.require_shape(matrix, "matrix", (size, "D"))
        inputs.require_shape(offset, "offset", (size,), ())
        dtype = inputs.float_dtype(matrix, self.noise.space.like)
        require_room(offset, self.noise.space.extent()[1], dtype, "offset")
        vars(self).update(
            matrix=inputs.to_device(matrix, dtype),
            offset=jnp.broadcast_to(inputs.to_device(offset, dtype), (size,)),
            noise=cast(self.noise, dtype),
        )

    def __call__(self, x: Any) -> Any:
        """p(y | x)."""
        x = Space(self.matrix, self.given).points(x)
        return named(for_each_value(_given, self._bare(), x), self.noise.columns)

    def joint(self, prior: Model) -> Any:
        """p(x, y), with x first."""
        first, second = self._names(prior), self.noise.columns
        names = first + second if first and second else None
        return named(_over_components(_joint, self._bare(), prior)[0], names)

    def marginal(self, prior: Model) -> Any:
        """The evidence p(y) = N(A μ + b, Σ_noise + A Σ Aᵀ)."""
        self._names(prior)
        return named(_over_components(_marginal, self._bare(), prior)[0], self.noise.columns)

    def posterior(self, prior: Model, y: Any) -> Any:
        """p(x | y). Many rows of `y` give a batch, from one factorisation."""
        return self.update(prior, y)[0]

    def update(self, prior: Model, y: Any) -> tuple[Any, Float[Array, "..."]]:
        """The posterior and ln p(y) together, as a filter needs them."""
        names, dtype = self._names(prior), inputs.float_dtype(self.matrix, prior.space.like)
        extent = lambda: (None, self.noise.space.extent()[1])
        y = Space(self.offset.astype(dtype), self.noise.columns, extent).points(y, "y")
        if inputs.has_missing(y, None):
            raise ValueError("y holds NaN. Drop the rows of the channel that were not observed.")
        return named(for_each_value(_update_with, (self._bare(), prior), y), names)

    def _names(self, prior: Model) -> Names:
        inputs.require_kind(prior, "prior", Gaussian, Mixture)
        inputs.require_one(prior.batch_shape)
        inputs.require_shape(self.matrix, "matrix", (len(self.offset), prior.n_features))
        if isinstance(prior, Mixture):
            prior.require_gaussian("Bayes' rule")
        return columns.agreed(prior.columns, self.given)

    def _bare(self, **changes: Any) -> Self:
        return assemble(type(self), vars(self) | {"given": None} | changes)


@nameless(0)
def _over_components(rule: Callable, channel: LinearGaussian, prior: Model, *given: Array) -> Any:
    """`rule` gives a Gaussian and a log-evidence, for a Gaussian prior and Gaussian noise."""
    channel, prior = cast((channel, prior), inputs.float_dtype(channel.matrix, prior.space.like))
    one = lambda g, noise: rule(channel._bare(noise=noise), g, *given)
    if isinstance(prior, Gaussian) and isinstance(channel.noise, Gaussian):
        return one(prior, channel.noise)
    return combine(one, as_mixture(prior), as_mixture(channel.noise))


def _given(channel: LinearGaussian, x: Array) -> Any:
    shift, noise = linalg.matvec(channel.matrix, x) + channel.offset, channel.noise
    if isinstance(noise, Gaussian):
        return Gaussian(shift + noise.mean, noise.scale)
    return replace(noise, components=Gaussian(shift[None] + noise.means, noise.components.scale))


def _marginal(channel: LinearGaussian, g: Gaussian) -> tuple[Gaussian, Array]:
    y = _given(channel, g.mean)
    root = jnp.hstack([g.scale.mapped_root(channel.matrix), y.scale.root()])
    return Gaussian(y.mean, Cholesky(linalg.triangularise(root))), jnp.zeros((), g.mean.dtype)


def _joint(channel: LinearGaussian, g: Gaussian) -> tuple[Gaussian, Array]:
    """With L the factor of Σ and N that of the noise, the joint's is [[L, 0], [A L, N]]."""
    own, y, matrix = g.scale.cholesky(), _given(channel, g.mean), channel.matrix
    factor = jnp.block(
        [[own, jnp.zeros_like(matrix.T)], [linalg.matmul(matrix, own), y.scale.cholesky()]]
    )
    return Gaussian(jnp.append(g.mean, y.mean), Cholesky(factor)), jnp.zeros((), g.mean.dtype)


def _update(channel: LinearGaussian, g: Gaussian, y: Array) -> tuple[Gaussian, Array]:
    """Refactored with y first, the joint holds the evidence and the posterior."""
    (m, d), (joint, _) = channel.matrix.shape, _joint(channel, g)
    scale = Cholesky(joint.scale.marginal(jnp.roll(jnp.arange(d + m), m)).cholesky())
    gain, rest = scale.regress_on_first(m)
    evidence = Gaussian(joint.mean[d:], Cholesky(scale.factor[:m, :m]))
    return Gaussian(g.mean + gain((y - evidence.mean)[:, None])[:, 0], rest), evidence.log_prob(y)


def _update_with(models: tuple[LinearGaussian, Model], y: Array) -> Any:
    return _over_components(_update, *models, y)


def conditional(gaussian: Gaussian, indices: Any) -> LinearGaussian:
    """p(other coordinates | these), as a channel that can be called with any values."""
    inputs.require_kind(gaussian, "gaussian", Gaussian)
    given, kept = inputs.split_indices(indices, gaussian.n_features, gaussian.columns)
    centre = gaussian.mean[given]
    noise = gaussian.condition(given, centre)
    matrix = gaussian.scale.regress(kept, given)[0](jnp.eye(len(given), dtype=centre.dtype))
    offset = noise.mean - linalg.matvec(matrix, centre)
    noise = Gaussian(jnp.zeros_like(offset), noise.scale, noise.columns)
    return LinearGaussian(matrix, offset, noise, columns.subset(gaussian.columns, given))
