"""One Gaussian, in covariance form (`Gaussian`) and in precision form (`Canonical`)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gaussjax import conditioning, density
from gaussjax.conditioning import given_block, given_mask, kept_block
from gaussjax.core import inputs, linalg
from gaussjax.core.batching import for_each_value
from gaussjax.core.devices import compiled
from gaussjax.core.display import brief, is_printable
from gaussjax.core.inputs import require_one, to_device
from gaussjax.core.numerics import safe_sqrt
from gaussjax.core.pytree import cast, pytree, take
from gaussjax.core.rows import Rows
from gaussjax.storage import Cholesky, Diagonal, Factors, Indices, Scalar, Storage

POSITIVE = "{} must be positive, or the covariance is not positive definite. Raise it above zero."


@pytree
class Gaussian:
    """N(μ, Σ). Build one with a `from_` method, which checks its arguments.

    Attributes:
        mean: μ, (D,).
        scale: Σ, in one of the storages of `gaussjax.storage`.
    """

    mean: Float[Array, " d"]
    scale: Storage

    @staticmethod
    def from_covariance(mean: Any, matrix: Any) -> "Gaussian":
        """From μ and Σ."""
        mean, matrix = _mean_and_matrix(mean, matrix, "covariance")
        return Gaussian(mean, Cholesky(inputs.checked_cholesky(matrix, "covariance", mean.dtype)))

    @staticmethod
    def from_precision(mean: Any, matrix: Any) -> "Gaussian":
        """From μ and Λ = Σ⁻¹."""
        mean, matrix = _mean_and_matrix(mean, matrix, "precision")
        # Factored in reverse order, Λ = U Uᵀ with U upper triangular. So U⁻ᵀ is the factor of Σ.
        reverse = inputs.checked_cholesky(matrix[::-1, ::-1], "precision", mean.dtype)
        return Gaussian(mean, Cholesky(linalg.invert_lower(reverse[::-1, ::-1].T)))

    @staticmethod
    def from_cholesky(mean: Any, factor: Any) -> "Gaussian":
        """From μ and a lower triangular L with Σ = L Lᵀ."""
        mean, factor = _mean_and_matrix(mean, factor, "factor")
        message = "factor is not lower triangular. If it is upper triangular, pass its transpose."
        inputs.require(factor, lambda a: np.triu(a, 1) == 0, message)
        inputs.require(factor, lambda a: np.diag(a) > 0, POSITIVE.format("The diagonal of factor"))
        return Gaussian(mean, Cholesky(to_device(factor, mean.dtype)))

    @staticmethod
    def from_variance(mean: Any, variance: Any) -> "Gaussian":
        """From μ and one variance for each coordinate, or one for all."""
        mean, variance = _mean_and(mean, variance=variance)
        inputs.require_shape(variance, "variance", mean.shape, ())
        inputs.require(variance, lambda v: v > 0, POSITIVE.format("variance"))
        deviation = to_device(variance**0.5, mean.dtype)
        return Gaussian(
            mean, Diagonal(deviation) if variance.ndim else Scalar(deviation, len(mean))
        )

    @staticmethod
    def from_factors(mean: Any, factors: Any, variance: Any) -> "Gaussian":
        """From μ and Σ = factors factorsᵀ + diag(variance), with `factors` of shape (D, rank)."""
        mean, factors, variance = _mean_and(mean, factors=factors, variance=variance)
        inputs.require_shape(factors, "factors", (len(mean), "rank"))
        noise = Gaussian.from_variance(mean, variance).scale.pivots.astype(mean.dtype)
        return Gaussian(mean, Factors(to_device(factors, mean.dtype), noise))

    @property
    def n_features(self) -> int:
        """D."""
        return self.mean.shape[-1]

    @property
    def covariance(self) -> Float[Array, "d d"]:
        """Σ, dense whatever is stored."""
        return self.scale.dense()

    @property
    def precision(self) -> Float[Array, "d d"]:
        """Λ = Σ⁻¹, dense whatever is stored."""
        return self.scale.precision()

    @property
    def variance(self) -> Float[Array, " d"]:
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
        """ln N(x) = −½ (D ln 2π + ln det Σ + Δ²) (G1).

        A NaN in `x` is integrated out. If `x` is traced, that needs `missing=True`.
        """
        require_one(self.mean.shape[:-1])
        return _log_prob(self, *density.query_rows(x, self.mean, missing, noise, chunk_size))

    def impute(self, x: Any, *, noise: Any = None) -> Float[Array, "... d"]:
        """`x` with each NaN replaced by its mean given the rest of its row."""
        require_one(self.mean.shape[:-1])
        return _impute(self, *density.query_rows(x, self.mean, True, noise, None))

    def whiten(self, x: Any) -> Float[Array, "... d"]:
        """W (x − μ), where WᵀW = Λ. It is standard normal if x follows this Gaussian."""
        require_one(self.mean.shape[:-1])
        return _whiten(self, inputs.points(x, self.mean))

    def mahalanobis(self, x: Any) -> Float[Array, "..."]:
        """The distance Δ, where Δ² = (x − μ)ᵀ Λ (x − μ) (G2)."""
        return safe_sqrt((self.whiten(x) ** 2).sum(-1))

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... d"]:
        """Draws μ + R z, with z standard normal, so that gradients reach μ and Σ."""
        require_one(self.mean.shape[:-1])
        return _sample(self, key, inputs.sample_shape(shape))

    @jax.jit
    def entropy(self) -> Float[Array, ""]:
        """½ (D ln 2πe + ln det Σ), in nats."""
        return 0.5 * (self.n_features * (density.LOG_2PI + 1) + self.scale.log_det)

    @jax.jit
    def principal_axes(self) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        """The variances λᵢ, largest first, and U, whose rows uᵢ give Σ = Σᵢ λᵢ uᵢ uᵢᵀ (G3)."""
        variances, axes = linalg.spectrum(self.scale.cholesky())
        return variances, axes.mT

    @jax.jit
    def second_moment(self) -> Float[Array, "d d"]:
        """E[x xᵀ] = μ μᵀ + Σ (G4)."""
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
        image = _affine(cast(self, dtype), to_device(matrix, dtype), to_device(offset, dtype))
        least = self.n_features * jnp.finfo(dtype).eps
        inputs.require(image.scale.pivots / jnp.sqrt(image.variance), lambda r: r > least, message)
        return image

    def marginal(self, indices: Any) -> "Gaussian":
        """N(μ_a, Σ_aa), over these coordinates and in this order (B1)."""
        return _marginal(self, kept_block(indices, self.n_features)[0])

    def condition(self, indices: Any, values: Any) -> "Gaussian":
        """The other coordinates, in their order, given that these have these values (B2, B3).

        Many rows of values give a batch, as `vmap` would, from one factorisation.
        """
        require_one(self.mean.shape[:-1])
        return for_each_value(_condition, self, *given_block(indices, values, self.mean))

    def condition_on_mask(self, observed: Any, values: Any) -> "Masked":
        """Conditions on the coordinates where `observed` is true, with shapes that stay fixed.

        The mask may be traced, and differ from row to row. `values` is ignored outside it.
        """
        require_one(self.mean.shape[:-1])
        return _condition_on_mask(self, *given_mask(observed, values, self.mean))

    def reweigh(
        self, update: Callable[["Gaussian"], tuple["Gaussian", Array]]
    ) -> tuple["Gaussian", Float[Array, ""]]:
        """`update(self)`. It mirrors `Mixture.reweigh`, so that Bayes' rule takes either."""
        return update(self)

    @jax.jit
    def to_canonical(self) -> "Canonical":
        """The precision form."""
        return Canonical(linalg.matvec(self.precision, self.mean), self.precision)

    def __repr__(self) -> str:
        if not is_printable(self) or self.mean.ndim != 1:
            return f"Gaussian(mean={self.mean!r}, scale={self.scale!r})"
        kind = type(self.scale).__name__.lower()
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
    def mean(self) -> Float[Array, " d"]:
        """The values given, and the conditional means of the rest."""
        return self.free.mean

    @property
    def covariance(self) -> Float[Array, "d d"]:
        """The conditional covariance, with zeros in the rows and columns given."""
        given = self.observed[..., None] | self.observed[..., None, :]
        return jnp.where(given, 0, self.free.covariance)

    def log_prob(self, x: Any) -> Float[Array, "..."]:
        """The conditional log-density of the coordinates of `x` that were not given."""
        x = inputs.points(x, self.mean)
        stand_ins = self.observed.astype(x.dtype).sum() * density.LOG_2PI / 2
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
    """

    information: Float[Array, " d"]
    precision: Float[Array, "d d"]

    @staticmethod
    def from_information(information: Any, precision: Any) -> "Canonical":
        """From η and a positive semi-definite Λ."""
        information, precision = _mean_and_matrix(information, precision, "precision")
        inputs.require_semidefinite(precision, "precision")
        return Canonical(information, to_device(precision, information.dtype))

    def to_gaussian(self) -> Gaussian:
        """The covariance form, which exists only if no direction is flat."""
        scale = Gaussian.from_precision(self.information, self.precision).scale
        root = scale.root()
        return Gaussian(linalg.matvec(root, linalg.matvec(root.T, self.information)), scale)

    def log_prob(self, x: Any) -> Float[Array, "..."]:
        """The normalised log-density, which exists only if no direction is flat."""
        return self.to_gaussian().log_prob(x)

    def condition(self, indices: Any, values: Any) -> "Canonical":
        """η_a − Λ_ab x_b and Λ_aa (B2, B3). Nothing is inverted."""
        block = given_block(indices, values, self.information)
        return for_each_value(_condition_canonical, self, *block)

    def marginal(self, indices: Any) -> "Canonical":
        """η_a − Λ_ab Λ_bb⁻¹ η_b and Λ_aa − Λ_ab Λ_bb⁻¹ Λ_ba (B1).

        A flat direction among the coordinates summed out contributes only a constant.
        """
        block = kept_block(indices, len(self.information))
        return Canonical(*conditioning.sum_out(self.information, self.precision, *block))


def _mean_and(mean: Any, **others: Any) -> list[Any]:
    """The mean as a vector in the working precision, and the other parameters as they came."""
    mean, *rest = inputs.parameters(mean=mean, **others)
    inputs.require_shape(mean, "mean", ("D",), ())
    arrays = [a for a, given in zip(rest, others.values(), strict=True) if type(given) is not float]
    return [to_device(mean.reshape(-1), inputs.float_dtype(mean, *arrays)), *rest]


def _mean_and_matrix(mean: Any, matrix: Any, name: str) -> tuple[Array, Any]:
    mean, matrix = _mean_and(mean, **{name: matrix})
    matrix = matrix.reshape(1, 1) if matrix.size == mean.size == 1 else matrix
    inputs.require_shape(matrix, name, 2 * mean.shape)
    return mean, matrix


def _condition(g: Gaussian, kept: Indices, given: Indices, values: Array) -> Gaussian:
    return Gaussian(*conditioning.on_block(g.mean, g.scale, kept, given, values))


@jax.jit
def _condition_on_mask(g: Gaussian, observed: Array, values: Array) -> Masked:
    if observed.ndim > 1:
        return jax.vmap(partial(_condition_on_mask, g))(observed, values)
    g = cast(g, values.dtype)
    mean, scale, log_evidence = conditioning.on_mask(g.mean, g.scale, observed, values)
    return Masked(observed, Gaussian(mean, scale), log_evidence)


@compiled(2, by_rows=True)
def _log_prob(g: Gaussian, rows: Rows, shape: tuple[int, ...]) -> Array:
    one = take(g, None)
    return density.evaluate(lambda seen: seen.log_density[0], one.mean, one.scale, rows, shape)


@compiled(2, by_rows=True)
def _impute(g: Gaussian, rows: Rows, shape: tuple[int, ...]) -> Array:
    one = take(g, None)
    return density.evaluate(lambda seen: seen.expected[0].T, one.mean, one.scale, rows, shape)


@jax.jit
def _whiten(g: Gaussian, x: Array) -> Array:
    g = cast(g, x.dtype)
    return g.scale.whitener()(inputs.flatten_rows(x).T - g.mean[:, None]).T.reshape(x.shape)


@partial(jax.jit, static_argnums=2)
def _sample(g: Gaussian, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    normals = jax.random.normal(key, (*shape, g.scale.n_normals), g.mean.dtype)
    columns = g.mean[:, None] + g.scale.colour(inputs.flatten_rows(normals).T)
    return columns.T.reshape(*shape, g.n_features)


@jax.jit
def _affine(g: Gaussian, matrix: Array, offset: Array) -> Gaussian:
    factor = linalg.triangularise(g.scale.mapped_root(matrix))
    return Gaussian(linalg.matvec(matrix, g.mean) + offset, Cholesky(factor))


@jax.jit
def _marginal(g: Gaussian, kept: Indices) -> Gaussian:
    return Gaussian(g.mean[..., kept], g.scale.marginal(kept))


def _condition_canonical(c: Canonical, kept: Indices, given: Indices, values: Array) -> Canonical:
    rows = c.precision[kept]
    return Canonical(c.information[kept] - linalg.matvec(rows[:, given], values), rows[:, kept])
