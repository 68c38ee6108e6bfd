"""Bayes' rule for y = A x + b + noise, on square roots."""

from typing import Any, Self, TypeVar

import jax.numpy as jnp
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.batching import for_each_value
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.pytree import assemble, cast, pytree, static
from gaussjax.covariance.storage import Cholesky
from gaussjax.data import columns, inputs
from gaussjax.data.space import Space, extent_of, require_room
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture

P = TypeVar("P", Gaussian, Mixture)


@pytree
class LinearGaussian:
    """p(y | x) = N(A x + b + μ_noise, Σ_noise). The prior may be a Gaussian or a mixture.

    Attributes:
        matrix: A, (M, D).
        offset: b, (M,).
        noise: A Gaussian in M dimensions. Its names, if it has any, are those of y.
        given: The names of x.
    """

    matrix: Float[Array, "m d"]
    offset: Float[Array, " m"]
    noise: Gaussian
    given: Names = static(default=None)

    def __post_init__(self) -> None:  # JAX does not call this when it rebuilds the tree.
        if not isinstance(self.noise, Gaussian):
            raise TypeError("noise must be a Gaussian, such as Gaussian.from_variance(zeros, 0.1).")
        matrix, offset = inputs.parameters(matrix=self.matrix, offset=self.offset)
        size = self.noise.n_features
        inputs.require_shape(matrix, "matrix", (size, "D"))
        inputs.require_shape(offset, "offset", (size,), ())
        dtype = inputs.float_dtype(matrix, self.noise.mean)
        require_room(offset, extent_of(None, self.noise.scale)[1], dtype, "offset")
        vars(self).update(
            matrix=inputs.to_device(matrix, dtype),
            offset=jnp.broadcast_to(inputs.to_device(offset, dtype), (size,)),
            noise=cast(self.noise, dtype),
        )

    def __call__(self, x: Any) -> Gaussian:
        """p(y | x)."""
        x = Space(self.matrix, self.given).points(x)
        return named(for_each_value(_given, self._bare(), x), self.noise.columns)

    def joint(self, prior: P) -> P:
        """p(x, y), with x first."""
        first, second = self._names(prior), self.noise.columns
        return named(self._bare()._joint_with(prior), first + second if first and second else None)

    @nameless()
    def _joint_with(self, prior: P) -> P:
        channel, prior = self._with(prior)
        return prior.reweigh(lambda g: (channel._joint(g), jnp.zeros((), g.mean.dtype)))[0]

    def marginal(self, prior: P) -> P:
        """The evidence p(y) = N(A μ + b, Σ_noise + A Σ Aᵀ)."""
        self._names(prior)
        return named(self._bare()._marginal_of(prior), self.noise.columns)

    @nameless()
    def _marginal_of(self, prior: P) -> P:
        channel, prior = self._with(prior)

        def evidence(g: Gaussian) -> tuple[Gaussian, Array]:
            scale = Cholesky(linalg.triangularise(channel._root_of_y(g)))
            return Gaussian(_given(channel, g.mean).mean, scale), jnp.zeros((), g.mean.dtype)

        return prior.reweigh(evidence)[0]

    def posterior(self, prior: P, y: Any) -> P:
        """p(x | y). Many rows of `y` give a batch, from one factorisation."""
        return self.update(prior, y)[0]

    def update(self, prior: P, y: Any) -> tuple[P, Float[Array, "..."]]:
        """The posterior and ln p(y) together, as a filter needs them."""
        names = self._names(prior)
        channel, prior = self._bare()._with(prior)
        y = Space(
            channel.offset, self.noise.columns, lambda: extent_of(None, self.noise.scale)
        ).points(y, "y")
        if inputs.has_missing(y, None):
            raise ValueError("y holds NaN. Drop the rows of the channel that were not observed.")
        return named(for_each_value(_update, (channel, prior), y), names)

    def _names(self, prior: Gaussian | Mixture) -> Names:
        inputs.require_kind(prior, "prior", Gaussian, Mixture)
        return columns.agreed(prior.columns, self.given)

    def _bare(self) -> Self:
        return assemble(type(self), vars(self) | {"given": None})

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

    return prior.reweigh(update)  # pyright: ignore[reportReturnType]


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
