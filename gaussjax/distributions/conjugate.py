"""Conjugate priors: for a mean, for a mean and a covariance, and for a whole mixture."""

import math
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import multigammaln
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.numerics import weighted_log
from gaussjax.core.pytree import cast, choose, pytree, static, take
from gaussjax.covariance.storage import Cholesky, Diagonal, Independent, Storage
from gaussjax.covariance.structures.base import for_all
from gaussjax.data import columns, inputs
from gaussjax.data.inputs import to_device
from gaussjax.data.space import Space, extent_of
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.geometry import product
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.student import StudentT


def _statistics(x: Any, sample_weight: Any, space: Space) -> Statistics:
    """Those of rows, or as given, without names and in the order of these."""
    if isinstance(x, Statistics):
        columns.agreed(space.names, x.columns)
        inputs.require_shape(x.scatter, "The scatter of these statistics", 2 * space.like.shape)
        return cast(named(x, None), inputs.float_dtype(x.mean, space.like))
    x, dtype = space.read(x)
    return cast(Statistics.from_data(inputs.flatten_rows(x), sample_weight), dtype)


def _names(x: Any) -> Names:
    return x.columns if isinstance(x, Statistics) else columns.names_of(x)


def mean_posterior(prior: Gaussian, covariance: Any, x: Any, sample_weight: Any = None) -> Gaussian:
    """The posterior of an unknown mean, given rows with a known covariance.

    It is the prior times N(x̄, Σ / N), and the prior itself when there are no rows. `covariance`
    is a matrix, a vector of variances or one variance. `x` may be `Statistics`.
    """
    inputs.require_kind(prior, "prior", Gaussian)
    names, covariance = (
        prior.columns or _names(x),
        columns.by_column(covariance, prior.columns or _names(x)),
    )
    matrix = inputs.numeric(covariance, "covariance").ndim == 2
    row = (Gaussian.from_covariance if matrix else Gaussian.from_variance)(
        0 * prior.mean, covariance
    )
    seen = _statistics(
        x, sample_weight, Space(prior.mean, names, lambda: extent_of(None, row.scale))
    )
    dtype = inputs.float_dtype(seen.mean, row.mean)
    prior, row, count = cast((prior, Gaussian(seen.mean, row.scale), seen.count), dtype)
    return named(_mean_posterior(prior, row, count), names)


@nameless()
def _mean_posterior(prior: Gaussian, row: Gaussian, count: Array) -> Gaussian:
    average = Gaussian(row.mean, row.scale.times(1 / jnp.where(count > 0, count, 1)))
    posterior, _ = product(prior, average)
    dense = isinstance(posterior.scale, Cholesky)
    same = Cholesky(prior.scale.cholesky()) if dense else Diagonal(prior.scale.pivots)
    return choose(count > 0, posterior, Gaussian(prior.mean, same))


@pytree
class NormalInverseWishart:
    """Σ ~ InverseWishart(Ψ, ν), and μ | Σ ~ N(m, Σ / κ).

    Attributes:
        mean: m.
        mean_count: κ, the number of rows that m is worth.
        dof: ν, more than D − 1.
        scale: Ψ, as a storage. `scale_matrix` is the matrix.
        columns: The names of a frame that it has been updated with.
    """

    mean: Float[Array, " d"]
    mean_count: Float[Array, ""]
    dof: Float[Array, ""]
    scale: Storage
    columns: Names = static(default=None)

    @staticmethod
    def from_scale(mean: Any, mean_count: Any, dof: Any, matrix: Any) -> "NormalInverseWishart":
        """From m, κ, ν and Ψ."""
        g = Gaussian.from_covariance(mean, matrix)
        mean_count, dof = inputs.parameters(mean_count=mean_count, dof=dof)
        for name, value, least in (("mean_count", mean_count, 0), ("dof", dof, g.n_features - 1)):
            inputs.require_shape(value, name, ())
            message = f"{name} is too small for a proper prior. Pass more than {least}."
            inputs.require(value - least, lambda margin: margin > 0, message)
        dtype = g.mean.dtype
        return NormalInverseWishart(
            g.mean, to_device(mean_count, dtype), to_device(dof, dtype), g.scale, g.columns
        )

    @property
    def scale_matrix(self) -> Float[Array, "d d"]:
        """Ψ."""
        return self.scale.dense()

    @property
    def covariance_count(self) -> Float[Array, ""]:
        """ν + D + 2, the number of rows that Ψ is worth at the mode."""
        return self.dof + self.mean.shape[-1] + 2

    def absorb(self, seen: Statistics) -> Statistics:
        """The prior as rows: κ of them at m, and a scatter of Ψ."""
        scale = self.scale.variances if isinstance(self.scale, Independent) else self.scale_matrix
        return seen.add_point(self.mean, self.mean_count).add_scatter(scale)

    def update(self, x: Any, sample_weight: Any = None) -> "NormalInverseWishart":
        """The posterior, given rows or their `Statistics`."""
        names = self.columns or _names(x)
        seen = _statistics(x, sample_weight, self.mode().space._replace(names=names))
        prior = cast(self, seen.mean.dtype)
        both = prior.absorb(seen)
        scale = Cholesky(linalg.cholesky(both.scatter))
        return NormalInverseWishart(both.mean, both.count, prior.dof + seen.count, scale, names)

    def mode(self) -> Gaussian:
        """The most probable Gaussian: N(m, Ψ / (ν + D + 2))."""
        return Gaussian(self.mean, self.scale.times(1 / self.covariance_count), self.columns)

    def log_evidence(self, x: Any, sample_weight: Any = None) -> Float[Array, ""]:
        """ln p(x), with μ and Σ integrated out: a ratio of normalisers."""
        after = self.update(x, sample_weight)
        before = cast(self, after.mean.dtype)
        per_row = -self.mean.shape[-1] / 2 * math.log(math.pi)
        return (after.dof - before.dof) * per_row + after._log_volume() - before._log_volume()

    def _log_volume(self) -> Array:
        d = self.mean.shape[-1]
        wishart = multigammaln(self.dof / 2, d) - self.dof / 2 * self.scale.log_det
        return wishart - d / 2 * jnp.log(self.mean_count)

    def predictive(self) -> StudentT:
        """The law of the next row: t with ν − D + 1 degrees of freedom."""
        dof = self.dof - self.mean.shape[-1] + 1
        factor = (self.mean_count + 1) / (self.mean_count * dof)
        return StudentT(Gaussian(self.mean, self.scale.times(factor), self.columns), dof)

    def log_kernel(self, g: Gaussian) -> Float[Array, ""]:
        """The log-density of the parameters of `g`, up to a constant."""
        scale = self.scale.variances if isinstance(self.scale, Independent) else self.scale_matrix
        if isinstance(g.scale, Independent):
            scale = self.scale.variances
        distance = (g.scale.whitener()((self.mean - g.mean)[..., None]) ** 2).sum((-2, -1))
        spread = g.scale.trace_solve(scale) + self.mean_count * distance
        return -0.5 * (self.covariance_count * g.scale.log_det + spread)


@pytree
class MixturePrior:
    """A Dirichlet on the weights and a normal-inverse-Wishart on each component, for `prior=`.

    Attributes:
        concentration: The Dirichlet's α, (K,), or (1,) if all components have the same.
        components: With a leading axis likewise, or None to leave means and covariances free.
    """

    concentration: Float[Array, " #k"]
    components: NormalInverseWishart | None

    @staticmethod
    def shared(
        component: NormalInverseWishart | None = None, concentration: Any = 1.0
    ) -> "MixturePrior":
        """The same prior on every component. `concentration` is one number, or K."""
        if component is not None:
            inputs.require_kind(component, "component", NormalInverseWishart)
        (alpha,) = inputs.parameters(concentration=concentration)
        inputs.require_shape(alpha, "concentration", (), ("K",))
        message = "A concentration under 1 has no most probable weights. Pass 1 or more."
        inputs.require(alpha, lambda a: a >= 1, message)
        alpha = to_device(alpha.reshape(-1), inputs.float_dtype(alpha))
        return MixturePrior(alpha, take(component, None))

    @staticmethod
    def from_mixture(mixture: Mixture, relevance: Any = 16.0) -> "MixturePrior":
        """A prior whose mode is `mixture`, and whose means are each worth `relevance` rows.

        The weights are worth K · relevance rows in all, and ν = relevance + D − 1.
        """
        inputs.require_kind(mixture, "mixture", Mixture)
        (relevance,) = inputs.parameters(relevance=relevance)
        inputs.require_shape(relevance, "relevance", (), mixture.weights.shape)
        inputs.require(relevance, lambda r: r > 0, "relevance must be positive. 16 is usual.")
        rows = jnp.broadcast_to(to_device(relevance, mixture.weights.dtype), mixture.weights.shape)
        dof = rows + mixture.n_features - 1
        scale = mixture.components.scale.times(dof + mixture.n_features + 2)
        components = NormalInverseWishart(mixture.means, rows, dof, scale, mixture.columns)
        return MixturePrior(1 + rows.sum() * mixture.weights, components)

    @staticmethod
    def from_past(mixture: Mixture, n_rows: Any) -> "MixturePrior":
        """Stands for rows that are gone: `n_rows` of them, whose fit was `mixture`.

        Fitting new rows under it is incremental EM. It need not be a proper prior.
        """
        inputs.require_kind(mixture, "mixture", Mixture)
        rows = n_rows * mixture.weights
        scale = mixture.components.scale.times(rows)
        past = NormalInverseWishart(
            mixture.means, rows, rows - mixture.n_features - 2, scale, mixture.columns
        )
        return MixturePrior(1 + rows, past)

    def matched(self, k: int, d: int, dtype: Any) -> "MixturePrior":
        """This prior with one entry for each of K components."""
        inputs.require_shape(self.concentration, "The prior's concentration", (k,), (1,))
        if self.components is not None:
            inputs.require_shape(self.components.mean, "The prior's mean", (k, d), (1, d))
        return for_all(cast(named(self, None), dtype), k)

    def log_kernel(self, mixture: Mixture, active: Array | None = None) -> Float[Array, ""]:
        """The log-density of the parameters of `mixture`, up to a constant."""
        each = weighted_log(self.concentration - 1, mixture.weights)
        if self.components is not None:
            each += self.components.log_kernel(mixture.components)
        return each.sum(where=active)
