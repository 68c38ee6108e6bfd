"""A mixture of Gaussians: p(x) = Σ_k π_k N(x | μ_k, Σ_k)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.batching import for_each_value
from gaussjax.core.display import brief, is_printable
from gaussjax.core.naming import Names, named
from gaussjax.core.numerics import normalise, safe_log
from gaussjax.core.pytree import all_finite, cast, pytree, static, take
from gaussjax.covariance import structures
from gaussjax.covariance.storage import Cholesky, Diagonal, Factors, Indices, Scalar, Storage
from gaussjax.covariance.structures import Structure
from gaussjax.covariance.structures.base import for_all
from gaussjax.data import columns, inputs
from gaussjax.data.inputs import require_one, to_device
from gaussjax.data.reading import read_points
from gaussjax.data.space import Space, extent_of, require_room
from gaussjax.data.statistics import Statistics
from gaussjax.distributions import conditioning, padding, queries, sampling
from gaussjax.distributions.conditioning import given_block
from gaussjax.distributions.gaussian import POSITIVE, Gaussian
from gaussjax.distributions.log_joint import Terms

# How far from 1 rounding may leave the sum of the weights.
_SUM_SLACK = 1e-3


@pytree
class Mixture:
    """K weighted Gaussians. Build one with a `from_` method, or fit one.

    The queries `log_prob`, `log_joint`, `responsibilities` and `predict` take rows with any leading
    axes, in chunks, and share three keywords. `missing=True` integrates NaN out, as is done unasked
    when `x` is concrete. `noise=` gives the rows' measurement noise. `chunk_size=` sets the chunk.

    Attributes:
        weights: π, (K,). Every use normalises them, so training this leaf keeps a density.
        components: One `Gaussian` whose arrays have a leading axis of K.
        structure: The constraint on the covariances, which fitting keeps.
        columns: The names of a frame that it was fitted to. Frames are then matched by name, and
            the block methods take names for indices.
    """

    weights: Float[Array, "... k"]
    components: Gaussian
    structure: Structure = static()
    columns: Names = static(default=None)

    @staticmethod
    def from_covariances(
        weights: Any, means: Any, covariances: Any, covariance: str | Structure | None = None
    ) -> "Mixture":
        """From (K,), (K, D) and (K, D, D). `covariance=` names a structure that these have.

        scikit-learn's shapes work too: (D, D) if tied, (K, D) if diagonal and (K,) if spherical.
        """
        given, covariances = _weights_and_means(weights, means, covariances=covariances)
        k, d = given.means.shape
        inputs.require_shape(covariances, "covariances", (k, d, d), (d, d), (k, d), (k,))
        wanted = None if covariance is None else structures.resolve(covariance)
        tied = covariances.shape == (d, d) and (k != d or wanted is None or wanted.dense)
        if tied and k == d > 1 and wanted is None:
            raise ValueError(
                f"covariances of shape {(k, d)} could be one shared matrix or a row of variances "
                'for each component. Pass covariance="tied" or covariance="diag".'
            )
        if tied or covariances.ndim == 3:
            factor = inputs.checked_cholesky(covariances, "covariances", given.dtype)
            scale = for_all(Cholesky(factor[None]), k) if tied else Cholesky(factor)
            structure = structures.resolve("tied" if tied else "full")
            mixture = given.with_scale(scale, structure)
        else:
            mixture = Mixture.from_variances(weights, means, covariances)
        return mixture if wanted in (None, mixture.structure) else _declare(mixture, wanted)

    @staticmethod
    def from_variances(weights: Any, means: Any, variances: Any) -> "Mixture":
        """Diagonal from variances of shape (K, D), or spherical from (K,)."""
        given, variances = _weights_and_means(weights, means, variances=variances)
        inputs.require_shape(variances, "variances", given.means.shape, given.weights.shape)
        inputs.require(variances, lambda v: v > 0, POSITIVE.format("variances"))
        roots = inputs.narrowed(variances[..., None] ** 0.5, given.dtype, "variances")[..., 0]
        d = given.means.shape[1]
        return given.with_scale(Diagonal(roots) if variances.ndim == 2 else Scalar(roots, d))

    @staticmethod
    def from_factors(weights: Any, means: Any, factors: Any, variances: Any) -> "Mixture":
        """Low rank plus diagonal, from factors of shape (K, D, rank) and variances."""
        given, factors, variances = _weights_and_means(
            weights, means, factors=factors, variances=variances
        )
        inputs.require_shape(factors, "factors", (*given.means.shape, "rank"))
        noise = Mixture.from_variances(weights, np.zeros(given.means.shape, given.dtype), variances)
        deviations = noise.components.scale.pivots.astype(given.dtype)
        return given.with_scale(Factors(to_device(factors, given.dtype), deviations))

    @staticmethod
    def from_components(weights: Any, components: Sequence[Gaussian]) -> "Mixture":
        """From K Gaussians of one size. If their storages differ, all become full."""
        inputs.require_kind(components, "components", list, tuple)
        for g in components:
            inputs.require_kind(g, "Each component", Gaussian)
        names = reduce(columns.agreed, (g.columns for g in components), None)
        components = named(components, None)
        if len({g.mean.shape for g in components}) != 1:
            raise ValueError("components differ in size, or there are none. Pass K of one size.")
        if len({(type(g.scale), g.scale.n_normals) for g in components}) > 1:
            components = [Gaussian(g.mean, Cholesky(g.scale.cholesky())) for g in components]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *components)
        (given,) = _weights_and_means(weights, stacked.mean)
        return named(given.with_scale(cast(stacked.scale, given.dtype)), names)

    @staticmethod
    def from_unconstrained(
        vector: Any, n_components: int, n_features: int, covariance: str | Structure = "full"
    ) -> "Mixture":
        """A valid mixture from any `n_unconstrained(...)` numbers, such as a network's output.

        They are K logits, K · D means and then the covariances, for which zeros give the identity.
        """
        structure, k, d = structures.resolve(covariance), n_components, n_features
        vector = inputs.numeric(vector, "vector")
        inputs.require_shape(vector, "vector", (n_unconstrained(k, d, structure),))
        return _from_unconstrained(to_device(vector, inputs.float_dtype(vector)), k, d, structure)

    @property
    def n_components(self) -> int:
        """K."""
        return self.weights.shape[-1]

    @property
    def n_features(self) -> int:
        """D."""
        return self.components.n_features

    @property
    def n_parameters(self) -> int:
        """The number of free parameters, as BIC counts them."""
        k, d = self.n_components, self.n_features
        return k - 1 + k * d + self.structure.n_parameters(k, d)

    @property
    def space(self) -> Space:
        extent = lambda: extent_of(self.means, self.components.scale, self.weights)
        return Space(self.means, self.columns, extent)

    @property
    def shares(self) -> Float[Array, "... k"]:
        """The weights as probabilities, whatever gradient steps have made of them."""
        xp = namespace(self.weights)
        weights = xp.where(self.weights < 0, 0, self.weights)
        return weights / weights.sum(-1, keepdims=True)

    @property
    def means(self) -> Float[Array, "... k d"]:
        """μ_k."""
        return self.components.mean

    @property
    def covariances(self) -> Float[Array, "... k d d"]:
        """Σ_k, dense whatever is stored."""
        return self.components.covariance

    @property
    def mean(self) -> Float[Array, "... d"]:
        """E[x] = Σ_k π_k μ_k."""
        return (self.shares[..., None] * self.means).sum(-2)

    @property
    def covariance(self) -> Float[Array, "... d d"]:
        """Cov[x] = Σ_k π_k (Σ_k + (μ_k − E[x])(μ_k − E[x])ᵀ)."""
        between = linalg.gram((self.means - self.mean[..., None, :])[..., None])
        return (self.shares[..., None, None] * (self.covariances + between)).sum(-3)

    def is_valid(self) -> Array:
        """Whether all is finite, the weights are probabilities and every covariance is definite."""
        positive = (self.weights >= 0).all() & (self.components.scale.pivots > 0).all()
        return all_finite(self) & positive & (abs(self.weights.sum(-1) - 1) < _SUM_SLACK).all()

    def component(self, index: int) -> Gaussian:
        """One of the K Gaussians."""
        require_one(self.weights.shape[:-1])
        index = inputs.split_indices(
            inputs.count(index, "index", -self.n_components), self.n_components
        )[0].item()
        return named(take(self.components, index), self.columns)

    def log_joint(self, x: Any, **options: Any) -> Float[Array, "... k"]:
        """ln p(x, z = k) = ln π_k + ln N(x | μ_k, Σ_k)."""
        return self._query(queries.log_joint, x, **options)

    def log_prob(self, x: Any, **options: Any) -> Float[Array, "..."]:
        """ln p(x) = ln Σ_k p(x, z = k)."""
        return self._query(queries.log_prob, x, **options)

    def responsibilities(self, x: Any, **options: Any) -> Float[Array, "... k"]:
        """p(z = k | x) = p(x, z = k) / p(x)."""
        return self._query(queries.responsibilities, x, **options)

    def predict(self, x: Any, **options: Any) -> Int[Array, "..."]:
        """The most responsible component, or −1 for a traced row with NaN and no `missing=True`."""
        return self._query(queries.predict, x, **options)

    def impute(
        self, x: Any, *, noise: Any = None, chunk_size: int | None = None
    ) -> Float[Array, "... d"]:
        """`x` with each NaN replaced by its mean given its row. With `noise=`, denoised too."""
        return self._query(queries.impute, x, missing=True, noise=noise, chunk_size=chunk_size)

    def _query(
        self,
        report: queries.Report,
        x: Any,
        missing: bool | None = None,
        noise: Any = None,
        chunk_size: int | None = None,
    ) -> Array:
        require_one(self.weights.shape[:-1])
        return queries.answer(
            report, named(self, None), *read_points(x, self.space, missing, noise, chunk_size)
        )

    def terms(self) -> Terms:
        """The terms of the log-joint."""
        return Terms.of(self.shares, self.means, self.components.scale)

    def padded(self, count: int) -> Self:
        """The same density with this many components, of which the new ones weigh nothing."""
        weights = padding.with_zeros(self.weights, count)
        return replace(padding.repeat_last(self, count), weights=weights)

    def sample_with_labels(
        self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()
    ) -> tuple[Float[Array, "... d"], Int[Array, "..."]]:
        """Draws a component by its weight, then a row from it. Returns both."""
        require_one(self.weights.shape[:-1])
        inputs.require_key(key)
        return sampling.draw(key, self.shares, self.components, inputs.sample_shape(shape))

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... d"]:
        """Draws rows, whose gradients are unbiased for the weights too.

        That gradient is noisy when components barely overlap. `expectation` is not.
        """
        return self.sample_with_labels(key, shape)[0]

    def expectation(
        self, key: PRNGKeyArray, function: Callable[[Array], Array], n_samples: int = 256
    ) -> Array:
        """Estimates E[function(x)] as Σ_k π_k E_k[function(x)], from `n_samples` of each component.

        The value and its gradient are unbiased, and the weights add no noise to either.
        """
        inputs.require_key(key)
        average = lambda key, g: jax.vmap(function)(g.sample(key, n_samples)).mean(0)
        each = jax.vmap(average)(jax.random.split(key, self.n_components), self.components)
        return linalg.einsum("k,k...->...", self.shares, each)

    def density_threshold(
        self, key: PRNGKeyArray, mass: Any, n_samples: int = 65536
    ) -> Float[Array, "..."]:
        """The log-density above which this much of the mass lies. Rows below it are anomalies."""
        (mass,) = inputs.parameters(mass=mass)
        message = "mass must lie strictly between 0 and 1. For 99%, pass 0.99."
        inputs.require(mass, lambda p: (p > 0) & (p < 1), message)
        levels = self.log_prob(self.sample(key, n_samples))
        return jnp.quantile(levels, to_device(1 - mass, levels.dtype))

    def reweigh(
        self, update: Callable[[Gaussian], tuple[Gaussian, Array]]
    ) -> tuple["Mixture", Float[Array, ""]]:
        """Updates each component and multiplies its weight by its evidence.

        `update` returns a Gaussian and a log-evidence. So does this, for the mixture.
        """
        components, log_evidence = jax.vmap(update)(self.components)
        weights, total = normalise(safe_log(self.shares) + log_evidence)
        return _loosest(weights, components.mean, components.scale), total

    def marginal(self, indices: Any) -> "Mixture":
        """The mixture over these coordinates, in this order."""
        components = named(self.components, self.columns).marginal(indices)
        return named(_loosest(self.weights, components.mean, components.scale), components.columns)

    def condition(self, indices: Any, values: Any) -> "Mixture":
        """The mixture over the other coordinates, given these. Many rows give a batch."""
        require_one(self.weights.shape[:-1])
        block = given_block(indices, values, self.space)
        return named(
            for_each_value(_condition, self, *block), columns.subset(self.columns, block[0])
        )

    def regress(
        self, indices: Any, values: Any
    ) -> tuple[Float[Array, "... a"], Float[Array, "... a a"]]:
        """The mean and covariance of the other coordinates given these, for any number of rows."""
        require_one(self.weights.shape[:-1])
        parameters = (self.shares, self.means, self.components.scale)
        return conditioning.regress(parameters, *given_block(indices, values, self.space))

    def __repr__(self) -> str:
        if not is_printable(self) or self.weights.ndim != 1:
            return f"Mixture(weights={self.weights!r}, components={self.components!r})"
        kind, k = structures.label(self.structure), self.n_components
        weights, means, deviations = jax.device_get(
            (self.weights, self.means, self.components.variance**0.5)
        )
        lines = [f"Mixture of {k} components in {self.n_features} dimensions, {kind} covariance"]
        lines += [f"  columns {brief(self.columns)}"] if self.columns else []
        lines += [
            f"  {i}: weight {weights[i]:.3f}, mean {brief(means[i])}, "
            f"deviation {brief(deviations[i])}"
            for i in range(min(k, 8))
        ]
        return "\n".join(lines + [f"  ... and {k - 8} more"] * (k > 8))


def n_unconstrained(
    n_components: int, n_features: int, covariance: str | Structure = "full"
) -> int:
    """The length of the vector that `Mixture.from_unconstrained` takes."""
    k, d = inputs.count(n_components, "n_components"), inputs.count(n_features, "n_features")
    return k + k * d + sum(map(math.prod, structures.resolve(covariance).raw_shapes(k, d).values()))


def _loosest(weights: Array, means: Array, scale: Storage) -> Mixture:
    """A mixture whose structure asks no more than its storage does."""
    return Mixture(weights, Gaussian(means, scale), structures.loosest(scale))


class _Given(NamedTuple):
    """A constructor's weights and means, before they are rounded to the working precision."""

    weights: Any
    means: Any
    dtype: np.dtype
    columns: Names

    def with_scale(self, scale: Storage, structure: Structure | None = None) -> Mixture:
        require_room(self.means, extent_of(None, scale, self.weights)[1], self.dtype, "a mean")
        components = Gaussian(inputs.narrowed(self.means, self.dtype, "mean"), scale)
        structure = structure or structures.loosest(scale)
        return Mixture(to_device(self.weights, self.dtype), components, structure, self.columns)


def _weights_and_means(weights: Any, means: Any, **others: Any) -> list[Any]:
    names = columns.names_of(means)
    others = {name: columns.in_order(value, names, name) for name, value in others.items()}
    weights, means, *rest = inputs.parameters(weights=weights, means=means, **others)
    inputs.require_shape(weights, "weights", ("K",))
    inputs.require_shape(means, "means", (len(weights), "D"))
    inputs.require(weights, lambda w: w >= 0, "weights has a negative entry. Use 0 or more.")
    message = "weights do not sum to 1. Pass weights / weights.sum()."
    inputs.require(weights, lambda w: abs(w.sum() - 1) < 1e-2, message)
    return [_Given(weights / weights.sum(), means, inputs.float_dtype(means, *rest), names), *rest]


def _declare(mixture: Mixture, structure: Structure) -> Mixture:
    """The same mixture, marked as having this structure, which it must."""
    if isinstance(structure, structures.LowRank):
        raise ValueError("A low-rank mixture is built from its factors. Use Mixture.from_factors.")
    ones = jnp.ones_like(mixture.weights)
    given = mixture.components
    scale = structure.maximise(
        Statistics(ones, given.mean, given.covariance), ones / len(ones), given.scale
    )
    spread = jnp.sqrt(given.variance)
    inputs.require(
        (scale.dense() - given.covariance) / spread[:, None] / spread[..., None],
        lambda error: np.abs(error) < 1e-3,
        f"covariances do not have the structure {structures.label(structure)!r}. Leave "
        "covariance= out here, and pass it to run_em to fit that structure from this start.",
    )
    return Mixture(mixture.weights, Gaussian(given.mean, scale), structure, mixture.columns)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _from_unconstrained(vector: Array, k: int, d: int, structure: Structure) -> Mixture:
    shapes = {"logits": (k,), "means": (k, d)} | structure.raw_shapes(k, d)
    pieces = jnp.split(vector, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    raw = {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
    components = Gaussian(raw["means"], structure.constrain(raw, k, d))
    return Mixture(jax.nn.softmax(raw["logits"]), components, structure)


def _condition(mixture: Mixture, kept: Indices, given: Indices, values: Array) -> Mixture:
    def update(g: Gaussian) -> tuple[Gaussian, Array]:
        rest = Gaussian(*conditioning.on_block(g.mean, g.scale, kept, given, values))
        if len(given) == 0:
            return rest, jnp.zeros((), values.dtype)
        return rest, Gaussian(g.mean[given], g.scale.marginal(given)).log_prob(values)

    return mixture.reweigh(update)[0]
