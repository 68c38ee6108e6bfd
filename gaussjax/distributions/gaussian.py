"""One Gaussian, in covariance form (`Gaussian`) and in precision form (`Canonical`)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.batching import for_each_value
from gaussjax.core.display import brief, is_printable
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.numerics import normal_tail, safe_sqrt
from gaussjax.core.pytree import cast, pytree, static, take
from gaussjax.covariance.storage import Cholesky, Diagonal, Factors, Indices, Scalar, Storage
from gaussjax.data import columns, inputs
from gaussjax.data.inputs import to_device
from gaussjax.data.reading import read_points
from gaussjax.data.space import Space, extent_of, require_room
from gaussjax.distributions import canonical, conditioning, quantiles, queries
from gaussjax.distributions.batches import keys_for, over_members, pair
from gaussjax.distributions.conditioning import given_block, given_mask, kept_block
from gaussjax.distributions.log_joint import LOG_2PI, Terms

POSITIVE = "{} must be positive, or the covariance is not positive definite. Raise it above zero."


@pytree
class Gaussian:
    """N(μ, Σ). Build one with a `from_` method, which checks its arguments.

    Attributes:
        mean: μ, (D,). The components of a mixture, or a batch, add leading axes.
        scale: Σ, in one of the storages of `gaussjax.covariance.storage`.
        columns: The names of a frame that it was fitted to. Frames are then matched by name, and
            the block methods take names for indices.
    """

    mean: Float[Array, "... d"]
    scale: Storage
    columns: Names = static(default=None)

    @staticmethod
    def from_covariance(mean: Any, matrix: Any) -> "Gaussian":
        """From μ and Σ."""
        given, matrix = _mean_and_matrix(mean, matrix, "covariance")
        return given.with_scale(
            Cholesky(inputs.checked_cholesky(matrix, "covariance", given.dtype))
        )

    @staticmethod
    def from_precision(mean: Any, matrix: Any) -> "Gaussian":
        """From μ and Λ = Σ⁻¹."""
        given, matrix = _mean_and_matrix(mean, matrix, "precision")
        # Factored in reverse order, Λ = U Uᵀ with U upper triangular. So U⁻ᵀ is the factor of Σ.
        reverse = inputs.checked_cholesky(matrix[::-1, ::-1], "precision", given.dtype)
        return given.with_scale(Cholesky(linalg.invert_lower(reverse[::-1, ::-1].T)))

    @staticmethod
    def from_cholesky(mean: Any, factor: Any) -> "Gaussian":
        """From μ and a lower triangular L with Σ = L Lᵀ."""
        given, factor = _mean_and_matrix(mean, factor, "factor")
        message = "factor is not lower triangular. If it is upper triangular, pass its transpose."
        inputs.require(factor, lambda a: np.triu(a, 1) == 0, message)
        inputs.require(factor, lambda a: np.diag(a) > 0, POSITIVE.format("The diagonal of factor"))
        return given.with_scale(Cholesky(inputs.narrowed(factor, given.dtype, "factor")))

    @staticmethod
    def from_variance(mean: Any, variance: Any) -> "Gaussian":
        """From μ and one variance for each coordinate, or one for all."""
        given, variance = _mean_and(mean, variance=variance)
        inputs.require_shape(variance, "variance", given.mean.shape, ())
        inputs.require(variance, lambda v: v > 0, POSITIVE.format("variance"))
        root = inputs.narrowed(variance[..., None] ** 0.5, given.dtype, "variance")[..., 0]
        return given.with_scale(Diagonal(root) if variance.ndim else Scalar(root, len(given.mean)))

    @staticmethod
    def from_factors(mean: Any, factors: Any, variance: Any) -> "Gaussian":
        """From μ and Σ = factors factorsᵀ + diag(variance), with `factors` of shape (D, rank)."""
        given, factors, variance = _mean_and(mean, factors=factors, variance=variance)
        inputs.require_shape(factors, "factors", (len(given.mean), "rank"))
        noise = Gaussian.from_variance(np.zeros(len(factors), given.dtype), variance).scale.pivots
        return given.with_scale(Factors(to_device(factors, given.dtype), noise.astype(given.dtype)))

    @property
    def n_features(self) -> int:
        """D."""
        return self.mean.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of a batch, which its queries pair with those of the data."""
        return self.mean.shape[:-1]

    @property
    def space(self) -> Space:
        return Space(self.mean, self.columns, lambda: extent_of(self.mean, self.scale))

    @property
    def covariance(self) -> Float[Array, "... d d"]:
        """Σ, dense whatever is stored."""
        return self.scale.dense()

    @property
    def precision(self) -> Float[Array, "... d d"]:
        """Λ = Σ⁻¹, dense whatever is stored."""
        return self.scale.precision()

    @property
    def variance(self) -> Float[Array, "... d"]:
        """The diagonal of Σ."""
        return self.scale.variances

    def log_prob(
        self,
        x: Any,
        *,
        missing: bool | None = None,
        noise: Any = None,
        chunk_size: int | None = None,
    ) -> Float[Array, "..."]:
        """ln N(x) = −½ (D ln 2π + ln det Σ + Δ²).

        A NaN in `x` is integrated out. If `x` is traced, that needs `missing=True`.
        """
        points = read_points(x, self.space, missing, noise, chunk_size)
        return queries.answer(queries.log_prob, _Alone(named(self, None)), *points)

    def impute(self, x: Any, *, noise: Any = None) -> Float[Array, "... d"]:
        """`x` with each NaN replaced by its mean given the rest of its row."""
        points = read_points(x, self.space, True, noise, None)
        return queries.answer(queries.impute, _Alone(named(self, None)), *points)

    def whiten(self, x: Any) -> Float[Array, "... d"]:
        """W (x − μ), where WᵀW = Λ. It is standard normal if x follows this Gaussian."""
        return over_members(_whiten, self, pair(self.batch_shape, self.space.points(x)))

    def mahalanobis(self, x: Any) -> Float[Array, "..."]:
        """The distance Δ, where Δ² = (x − μ)ᵀ Λ (x − μ)."""
        return safe_sqrt((self.whiten(x) ** 2).sum(-1))

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... d"]:
        """Draws μ + R z, with z standard normal, so that gradients reach μ and Σ."""
        draw = lambda g, key: _sample(g, key, inputs.sample_shape(shape))
        return over_members(draw, self, keys_for(self, key))

    def cdf(self, x: Any, *, upper: bool = False) -> Float[Array, "..."]:
        """As for a `Mixture`."""
        return quantiles.cdf(self, x, upper)

    def quantile(self, p: Any, *, upper: bool = False) -> Float[Array, "..."]:
        """As for a `Mixture`."""
        return quantiles.quantile(self, p, upper)

    def tail(self, x: Array, side: Array) -> Array:
        return normal_tail(side * (x - self.mean[0]) / self.variance[0] ** 0.5)

    @nameless()
    def entropy(self) -> Float[Array, ""]:
        """½ (D ln 2πe + ln det Σ), in nats."""
        return 0.5 * (self.n_features * (LOG_2PI + 1) + self.scale.log_det)

    @nameless()
    def principal_axes(self) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        """The variances λᵢ, largest first, and U, whose rows uᵢ give Σ = Σᵢ λᵢ uᵢ uᵢᵀ."""
        variances, axes = linalg.spectrum(self.scale.cholesky())
        return variances, axes.mT

    @nameless()
    def second_moment(self) -> Float[Array, "... d d"]:
        """E[x xᵀ] = μ μᵀ + Σ."""
        return linalg.gram(self.mean[..., None]) + self.covariance

    def affine(self, matrix: Any, offset: Any = None) -> "Gaussian":
        """The law of A x + b: N(A μ + b, A Σ Aᵀ). The rows of A must be independent."""
        (matrix,) = inputs.parameters(matrix=matrix)
        inputs.require_shape(matrix, "matrix", ("M", self.n_features))
        (offset,) = inputs.parameters(
            offset=np.zeros(len(matrix), int) if offset is None else offset
        )
        inputs.require_shape(offset, "offset", (len(matrix),), ())
        message = (
            "The rows of matrix are not independent, so the result has no density. "
            "Drop the redundant rows, or add noise with LinearGaussian."
        )
        if len(matrix) > self.n_features:
            raise ValueError(message)
        dtype = inputs.float_dtype(self.mean, matrix)
        mapping = (to_device(matrix, dtype), to_device(offset, dtype))
        image = over_members(lambda g: _affine(g, *mapping), cast(self, dtype))
        least = self.n_features * jnp.finfo(dtype).eps
        inputs.require(image.scale.pivots / jnp.sqrt(image.variance), lambda r: r > least, message)
        require_room(offset, extent_of(None, image.scale)[1], dtype, "offset")
        return image

    def marginal(self, indices: Any) -> "Gaussian":
        """N(μ_a, Σ_aa), over these coordinates and in this order."""
        kept, _ = kept_block(indices, self.space)
        return named(_marginal(self, kept), columns.subset(self.columns, kept))

    def condition(self, indices: Any, values: Any) -> "Gaussian":
        """The other coordinates, in their order, given that these have these values.

        Many rows of values give a batch, as `vmap` would, from one factorisation.
        """
        return conditioning.on_each(_condition, self, indices, values)

    def condition_on_mask(self, observed: Any, values: Any) -> "Masked":
        """Conditions on the coordinates where `observed` is true, with shapes that stay fixed.

        The mask may be traced, and differ from row to row. `values` is ignored outside it.
        """
        given = (pair(self.batch_shape, a) for a in given_mask(observed, values, self.space))
        return named(over_members(_condition_on_mask, self, *given), self.columns)

    def reweigh(
        self, update: Callable[["Gaussian"], tuple["Gaussian", Array]]
    ) -> tuple["Gaussian", Float[Array, ""]]:
        """`update(self)`. It mirrors `Mixture.reweigh`, so that Bayes' rule takes either."""
        return update(self)

    def to_canonical(self) -> "Canonical":
        """The precision form."""
        return Canonical(*_precision_form(self), self.columns)

    def __repr__(self) -> str:
        if not is_printable(self):
            return f"Gaussian(mean={self.mean!r}, scale={self.scale!r})"
        kind = type(self.scale).__name__.lower()
        if self.batch_shape:
            return (
                f"Batch of Gaussians, of shape {self.batch_shape}, in {self.n_features} dimensions"
            )
        deviation = brief(self.variance**0.5)
        return f"Gaussian(mean={brief(self.mean)}, deviation={deviation}, storage={kind})"


@pytree
class Masked:
    """A Gaussian given some of its coordinates, which keep their places and have no variance.

    Attributes:
        observed: Which coordinates were given.
        free: The conditional, with independent unit Gaussians standing in for those coordinates.
        log_evidence: The log-density of the values given.
    """

    observed: Bool[Array, " d"]
    free: Gaussian
    log_evidence: Float[Array, ""]

    @property
    def mean(self) -> Float[Array, "... d"]:
        """The values given, and the conditional means of the rest."""
        return self.free.mean

    @property
    def covariance(self) -> Float[Array, "... d d"]:
        """The conditional covariance, with zeros in the rows and columns given."""
        given = self.observed[..., None] | self.observed[..., None, :]
        return jnp.where(given, 0, self.free.covariance)

    def log_prob(self, x: Any) -> Float[Array, "..."]:
        """The conditional log-density of the coordinates of `x` that were not given."""
        x = self.free.space.points(x)
        stand_ins = self.observed.astype(x.dtype).sum() * LOG_2PI / 2
        return self.free.log_prob(self._keep_given(x)) + stand_ins

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... d"]:
        """Whole rows that agree with the values given."""
        return self._keep_given(self.free.sample(key, shape))

    def _keep_given(self, x: Array) -> Array:
        observed, mean = (jnp.broadcast_to(a, x.shape) for a in (self.observed, self.mean))
        return jnp.where(observed, mean.astype(x.dtype), x)


@pytree
class Canonical:
    """exp(ηᵀx − ½ xᵀΛx). Λ may be singular: the density is then flat in some directions.

    Attributes:
        information: η = Λ μ, (D,).
        precision: Λ, (D, D).
        columns: As for `Gaussian`.
    """

    information: Float[Array, " d"]
    precision: Float[Array, "d d"]
    columns: Names = static(default=None)

    @staticmethod
    def from_information(information: Any, precision: Any) -> "Canonical":
        """From η and a positive semi-definite Λ."""
        given, precision = _mean_and_matrix(information, precision, "precision")
        inputs.require_semidefinite(precision, "precision")
        information, diagonal = given.mean, precision.diagonal()
        # η rounds as μ would, in units of the precision.
        require_room(information, diagonal, given.dtype, "the mean that information gives")
        information, precision = (to_device(a, given.dtype) for a in (information, precision))
        return Canonical(information, precision, given.columns)

    @property
    def space(self) -> Space:
        return Space(self.information, self.columns)

    def to_gaussian(self) -> Gaussian:
        """The covariance form, which exists only if no direction is flat."""
        scale = Gaussian.from_precision(jnp.zeros_like(self.information), self.precision).scale
        root = scale.root()
        return Gaussian(
            linalg.matvec(root, linalg.matvec(root.T, self.information)), scale, self.columns
        )

    def log_prob(self, x: Any) -> Float[Array, "..."]:
        """The normalised log-density, which exists only if no direction is flat."""
        return self.to_gaussian().log_prob(x)

    def condition(self, indices: Any, values: Any) -> "Canonical":
        """η_a − Λ_ab x_b and Λ_aa. Nothing is inverted."""
        block = given_block(indices, values, self.space)
        form = (self.information, self.precision)
        return Canonical(
            *for_each_value(canonical.condition, form, *block),
            columns.subset(self.columns, block[0]),
        )

    def marginal(self, indices: Any) -> "Canonical":
        """η_a − Λ_ab Λ_bb⁻¹ η_b and Λ_aa − Λ_ab Λ_bb⁻¹ Λ_ba.

        A flat direction among the coordinates summed out contributes only a constant.
        """
        block = kept_block(indices, self.space)
        information, precision = canonical.sum_out(self.information, self.precision, *block)
        return Canonical(information, precision, columns.subset(self.columns, block[0]))


class _Given(NamedTuple):
    """A constructor's mean, before it is rounded to the working precision."""

    mean: Any
    dtype: np.dtype
    columns: Names

    def with_scale(self, scale: Storage) -> Gaussian:
        require_room(self.mean, extent_of(None, scale)[1], self.dtype)
        return Gaussian(inputs.narrowed(self.mean, self.dtype, "mean"), scale, self.columns)


def _mean_and(mean: Any, **others: Any) -> list[Any]:
    """The mean as a vector, and the other parameters as they came, in the order of its names."""
    names = (
        columns.names_of(mean.to_frame().T) if hasattr(mean, "iloc") and mean.ndim == 1 else None
    )
    mean, *rest = inputs.parameters(
        mean=mean, **{k: columns.by_column(v, names) for k, v in others.items()}
    )
    inputs.require_shape(mean, "mean", ("D",), ())
    arrays = [a for a, given in zip(rest, others.values(), strict=True) if type(given) is not float]
    return [_Given(mean.reshape(-1), inputs.float_dtype(mean, *arrays), names), *rest]


def _mean_and_matrix(mean: Any, matrix: Any, name: str) -> tuple[_Given, Any]:
    given, matrix = _mean_and(mean, **{name: matrix})
    matrix = matrix.reshape(1, 1) if matrix.size == given.mean.size == 1 else matrix
    inputs.require_shape(matrix, name, 2 * given.mean.shape)
    return given, matrix


def _condition(g: Gaussian, kept: Indices, given: Indices, values: Array) -> Gaussian:
    return Gaussian(*conditioning.on_block(g.mean, g.scale, kept, given, values))


@nameless()
def _condition_on_mask(g: Gaussian, observed: Array, values: Array) -> Masked:
    if observed.ndim > 1:
        return jax.vmap(partial(_condition_on_mask, g))(observed, values)
    g = cast(g, values.dtype)
    mean, scale, log_evidence = conditioning.on_mask(g.mean, g.scale, observed, values)
    return Masked(observed, Gaussian(mean, scale), log_evidence)


@pytree
class _Alone:
    """One Gaussian, as queries see a mixture."""

    components: Gaussian

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.components.batch_shape

    def terms(self) -> Terms:
        one = take(self.components, None)
        return Terms.of(jnp.ones(1, one.mean.dtype), one.mean, one.scale)

    def padded(self, _count: int) -> "_Alone":
        return self


@nameless()
def _whiten(g: Gaussian, x: Array) -> Array:
    terms = _Alone(cast(g, x.dtype)).terms()
    residuals = inputs.flatten_rows(x).clip(*terms.reach()).T[None] - terms.means[..., None]
    return terms.whiten(residuals)[0].T.reshape(x.shape)


@nameless()
def _precision_form(g: Gaussian) -> tuple[Array, Array]:
    return linalg.matvec(g.precision, g.mean), g.precision


@nameless(2)
def _sample(g: Gaussian, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    normals = jax.random.normal(key, (*shape, g.scale.n_normals), g.mean.dtype)
    columns = g.mean[:, None] + g.scale.colour(inputs.flatten_rows(normals).T)
    return columns.T.reshape(*shape, g.n_features)


@nameless()
def _affine(g: Gaussian, matrix: Array, offset: Array) -> Gaussian:
    factor = linalg.triangularise(g.scale.mapped_root(matrix))
    return Gaussian(linalg.matvec(matrix, g.mean) + offset, Cholesky(factor))


@nameless()
def _marginal(g: Gaussian, kept: Indices) -> Gaussian:
    return Gaussian(g.mean[..., kept], g.scale.marginal(kept))
