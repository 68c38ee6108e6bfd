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
from gaussjax.core.display import brief, is_printable
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.numerics import normal_tail, normalise, safe_log
from gaussjax.core.pytree import all_finite, cast, is_concrete, pytree, static, take
from gaussjax.covariance import structures
from gaussjax.covariance.storage import Cholesky, Diagonal, Factors, Indices, Scalar, Storage
from gaussjax.covariance.structures import Structure
from gaussjax.covariance.structures.base import for_all
from gaussjax.data import columns, inputs
from gaussjax.data.inputs import to_device
from gaussjax.data.reading import read_points
from gaussjax.data.rows import Rows
from gaussjax.data.space import Space, extent_of, require_room
from gaussjax.data.statistics import Statistics
from gaussjax.distributions import (
    conditioning,
    modes,
    quantiles,
    queries,
    reduction,
    sampling,
)
from gaussjax.distributions.batches import keys_for, over_members
from gaussjax.distributions.conditioning import given_block
from gaussjax.distributions.gaussian import POSITIVE, Gaussian
from gaussjax.distributions.log_joint import Terms
from gaussjax.distributions.sampling import Estimate

# How far from 1 rounding may leave the sum of the weights.
_SUM_SLACK = 1e-3


@pytree
class Mixture:
    """K weighted Gaussians. Build one with a `from_` method, or fit one.

    The queries `log_prob`, `log_joint`, `responsibilities` and `predict` take rows with any leading
    axes, in chunks, and share three keywords. `missing=True` integrates NaN out, as is done unasked
    when `x` is concrete. `noise=` gives the rows' measurement noise. `chunk_size=` sets the chunk.
    A batch of mixtures pairs its own leading axes with those of the rows.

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
        Leading axes give a batch.
        """
        structure, k, d = structures.resolve(covariance), n_components, n_features
        vector = inputs.numeric(vector, "vector")
        size = n_unconstrained(k, d, structure)
        inputs.require_shape(vector, "vector", (*vector.shape[:-1], size))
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
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of a batch."""
        return self.weights.shape[:-1]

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
    def probabilities(self) -> Float[Array, "... _"]:
        """`shares`, and last that of a background if there is one."""
        return self.shares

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
        (means, within), weights = self._moments(), self.probabilities[..., None, None]
        between = linalg.gram((means - self.mean[..., None, :])[..., None])
        return (weights * jnp.where(weights > 0, within + between, 0)).sum(-3)

    def _moments(self) -> tuple[Array, Array]:
        return self.means, self.covariances

    def is_valid(self) -> Array:
        """Whether all is finite, the weights are probabilities and every covariance is definite."""
        positive = (self.weights >= 0).all() & (self.components.scale.pivots > 0).all()
        return all_finite(self) & positive & (abs(self.weights.sum(-1) - 1) < _SUM_SLACK).all()

    def component(self, index: int) -> Gaussian:
        """One of the K Gaussians."""
        index = inputs.count(index, "index", -self.n_components)
        place = (
            *[slice(None)] * len(self.batch_shape),
            inputs.split_indices(index, self.n_components)[0][0],
        )
        return named(take(self.components, place), self.columns)

    def gaussians(self) -> "Mixture":
        """The Gaussian mixture with these weights, means and scale matrices."""
        return Mixture(self.weights, self.components, self.structure, self.columns)

    def require_gaussian(self, what: str) -> None:
        if type(self) is not Mixture:
            raise TypeError(
                f"{what} is for Gaussian mixtures, and this is a {type(self).__name__}. "
                "Pass its .gaussians(), which leaves out the tails or the background."
            )

    def map_components(self, function: Callable[[Array], Array]) -> Self:
        """Applies `function` to each array that has an entry for every component."""
        return jax.tree.map(function, self)

    def nudged(self, gaussians: "Mixture", steps: Float[Array, " _"]) -> Self:
        """This kind of mixture around other Gaussians, with its `extras` moved by free steps."""
        return replace(self, **vars(gaussians))

    @property
    def extras(self) -> dict[str, Array]:
        """The parameters that another family adds, by name."""
        return {}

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

    def posterior(self, x: Any, *, noise: Any) -> "Mixture":
        """The law of a row's true value, given the row and its noise. Many rows give a batch.

        Its `mean` is what `impute` gives, and its `covariance` says how sure that is.
        """
        self.require_gaussian("posterior")
        inputs.require_one(self.batch_shape)
        rows, shape = read_points(x, self.space, True, noise, None)
        message = "noise must be positive. For values that are exact, use condition or impute."
        if rows.noise is None:
            raise TypeError(message)
        variances = rows.noise if rows.noise.ndim == 2 else linalg.diagonal(rows.noise)
        inputs.require((variances > 0) | (rows.x != rows.x), np.asarray, message)
        return named(_posterior(self, rows, shape), self.columns)

    def _query(
        self,
        report: queries.Report,
        x: Any,
        missing: bool | None = None,
        noise: Any = None,
        chunk_size: int | None = None,
    ) -> Array:
        return queries.answer(
            report, named(self, None), *read_points(x, self.space, missing, noise, chunk_size)
        )

    def terms(self) -> Terms:
        """The terms of the log-joint."""
        return Terms.of(self.shares, self.means, self.components.scale)

    def padded(self, count: int) -> Self:
        """The same density with this many components, of which the new ones weigh nothing."""
        if count == self.n_components:
            return self
        index = np.minimum(np.arange(count), self.n_components - 1)
        grown = self.map_components(lambda a: np.asarray(a)[index])
        return replace(grown, weights=grown.weights * (np.arange(count) == index))

    def sample_with_labels(
        self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()
    ) -> tuple[Float[Array, "... d"], Int[Array, "..."]]:
        """Draws a component by its weight, then a row from it. Returns both."""
        draw = lambda m, key: _draw(m, key, inputs.sample_shape(shape))
        return over_members(draw, self, keys_for(self, key))

    def _draw(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> tuple[Array, Int[Array, "..."]]:
        return sampling.draw(key, self.shares, self.components, shape)

    def strata(self, key: PRNGKeyArray, n: int) -> Float[Array, "_ n d"]:
        """`n` draws for each of the `probabilities`."""
        return self.components.sample(key, n)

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

        def of_member(m: Mixture, key: PRNGKeyArray) -> Array:
            each = jax.vmap(jax.vmap(function))(m.strata(key, n_samples)).mean(1)
            return linalg.einsum("k,k...->...", m.probabilities, each)

        return over_members(of_member, self, keys_for(self, key))

    def entropy(self, key: PRNGKeyArray, n_samples: int = sampling.N_SAMPLES) -> Estimate:
        """−E[ln p(x)] in nats, which has no closed form, from about `n_samples` draws."""
        estimate = lambda m, key: _entropy(m, key, inputs.count(n_samples, "n_samples"))
        return over_members(estimate, self, keys_for(self, key))

    def cdf(self, x: Any, *, upper: bool = False) -> Float[Array, "..."]:
        """P(X ≤ x) for a model of one column. If `upper`, P(X > x), to its own digits."""
        return quantiles.cdf(self, x, upper)

    def quantile(self, p: Any, *, upper: bool = False) -> Float[Array, "..."]:
        """The inverse of `cdf`.

        For a batch, an array `p` is paired with the members. A list is asked of every member, and
        its axis comes first: `low, high = batch.quantile([0.05, 0.95])`.
        """
        return quantiles.quantile(self, p, upper)

    def tail(self, x: Array, side: Array) -> Array:
        """Σ_k π_k P_k(side · X > side · x), for one column."""
        deviations, shares = self.components.variance[:, 0] ** 0.5, self.shares

        def add(total: Array, k: Array) -> tuple[Array, None]:
            z = side * (x - self.means[k, 0]) / deviations[k]
            return total + shares[k] * self._standard_tail(z, k), None

        return jax.lax.scan(add, jnp.zeros_like(x), jnp.arange(self.n_components))[0]

    def _standard_tail(self, z: Array, k: Int[Array, ""]) -> Array:
        return normal_tail(z)

    def modes(self) -> Float[Array, "... m d"]:
        """The local maxima of the density, highest first. Traced or in a batch, NaN pads them.

        They are climbed to from the means, and from between each and its three nearest.
        """
        found = over_members(_modes, self)
        if self.batch_shape or not is_concrete(found):
            return found
        return found[: np.isfinite(found).all(1).sum()]

    def density_threshold(
        self, key: PRNGKeyArray, mass: Any, n_samples: int = 65536
    ) -> Float[Array, "..."]:
        """The log-density above which this much of the mass lies. Rows below it are anomalies."""
        (mass,) = inputs.parameters(mass=mass)
        message = "mass must lie strictly between 0 and 1. For 99%, pass 0.99."
        inputs.require(mass, lambda p: (p > 0) & (p < 1), message)
        levels = self.log_prob(self.sample(key, n_samples))
        return jnp.quantile(levels, to_device(1 - mass, levels.dtype), axis=-1)

    def reweigh(
        self, update: Callable[[Gaussian], tuple[Gaussian, Array]]
    ) -> tuple["Mixture", Float[Array, ""]]:
        """Updates each component and multiplies its weight by its evidence.

        `update` returns a Gaussian and a log-evidence. So does this, for the mixture.
        """
        self.require_gaussian("Bayes' rule")
        components, log_evidence = jax.vmap(update)(self.components)
        weights, total = normalise(safe_log(self.shares) + log_evidence)
        return _loosest(weights, components.mean, components.scale), total

    def affine(self, matrix: Any, offset: Any = None) -> Self:
        """The law of A x + b. The rows of A must be independent."""
        components = named(self.components, self.columns).affine(matrix, offset)
        return replace(self, **vars(_loosest(self.weights, components.mean, components.scale)))

    def reduce(self, n_components: int) -> "Mixture":
        """This many full components with the same mean and covariance in all, by merging pairs.

        If there are fewer, the rest have no weight.
        """
        self.require_gaussian("reduce")
        merge = lambda m: _reduce(m, inputs.count(n_components, "n_components"))
        return named(over_members(merge, self), self.columns)

    def marginal(self, indices: Any) -> Self:
        """The mixture over these coordinates, in this order."""
        kept, _ = conditioning.kept_block(indices, self.space)
        return named(_marginal(self, kept), columns.subset(self.columns, kept))

    def _marginal(self, kept: Indices) -> Self:
        scale = self.components.scale.marginal(kept)
        return replace(self, **vars(_loosest(self.weights, self.means[..., kept], scale)))

    def condition(self, indices: Any, values: Any) -> Self:
        """The mixture over the other coordinates, given these. Many rows give a batch."""
        return conditioning.on_each(type(self)._given, self, indices, values)

    def _given(self, kept: Indices, given: Indices, values: Array) -> Any:
        def update(g: Gaussian) -> tuple[Gaussian, Array]:
            rest = Gaussian(*conditioning.on_block(g.mean, g.scale, kept, given, values))
            if len(given) == 0:
                return rest, jnp.zeros((), values.dtype)
            return rest, Gaussian(g.mean[given], g.scale.marginal(given)).log_prob(values)

        return self.reweigh(update)[0]

    def regress(
        self, indices: Any, values: Any
    ) -> tuple[Float[Array, "... a"], Float[Array, "... a a"]]:
        """The mean and covariance of the other coordinates given these, for any number of rows."""
        if self.batch_shape or type(self) is not Mixture:
            given = self.condition(indices, values)
            return given.mean, given.covariance
        parameters = (self.shares, self.means, self.components.scale)
        return conditioning.regress(parameters, *given_block(indices, values, self.space))

    def __repr__(self) -> str:
        name = type(self).__name__
        if not is_printable(self):
            return f"{name}(weights={self.weights!r}, components={self.components!r})"
        kind, k = structures.label(self.structure), self.n_components
        lines = [f"{name} of {k} components in {self.n_features} dimensions, {kind} covariance"]
        if self.batch_shape:
            return f"Batch of shape {self.batch_shape}, each a {lines[0]}"
        weights, means, variances = jax.device_get(
            (self.weights, self.means, self.components.variance)
        )
        spread = "scale" if "degrees of freedom" in self.extras else "deviation"
        lines += [f"  columns {brief(self.columns)}"] if self.columns else []
        lines += [
            f"  {i}: weight {weights[i]:.3f}, mean {brief(means[i])}, "
            f"{spread} {brief(variances[i] ** 0.5)}"
            for i in range(min(k, 8))
        ]
        lines += [f"  ... and {k - 8} more"] * (k > 8)
        return "\n".join(lines + [f"  {a} {brief(np.ravel(b))}" for a, b in self.extras.items()])


Model = Gaussian | Mixture


def as_mixture(model: Model) -> Mixture:
    """A Gaussian as a mixture of one."""
    inputs.require_kind(model, "The model", Mixture, Gaussian)
    if isinstance(model, Mixture):
        return model
    one = take(named(model, None), None)
    return named(_loosest(jnp.ones(1, one.mean.dtype), one.mean, one.scale), model.columns)


def combine(
    update: Callable[[Gaussian, Gaussian], tuple[Gaussian, Array]], p: Mixture, q: Mixture
) -> tuple[Mixture, Float[Array, ""]]:
    """`Mixture.reweigh` for every pair of components, with those of `q` running fastest."""
    each = jax.vmap(jax.vmap(update, (None, 0)), (0, None))(p.components, q.components)
    pairs, log_evidence = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), each)
    weights, total = normalise(safe_log(jnp.outer(p.shares, q.shares).ravel()) + log_evidence)
    return _loosest(weights, pairs.mean, pairs.scale), total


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
    if vector.ndim > 1:
        return jax.vmap(lambda one: _from_unconstrained(one, k, d, structure))(vector)
    shapes = {"logits": (k,), "means": (k, d)} | structure.raw_shapes(k, d)
    pieces = jnp.split(vector, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    raw = {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
    components = Gaussian(raw["means"], structure.constrain(raw, k, d))
    return Mixture(jax.nn.softmax(raw["logits"]), components, structure)


@nameless(2)
def _draw(mixture: Mixture, key: PRNGKeyArray, shape: tuple[int, ...]) -> tuple[Array, Array]:
    return mixture._draw(key, shape)


@nameless()
def _marginal(mixture: Mixture, kept: Indices) -> Any:
    return mixture._marginal(kept)


@nameless(2)
def _entropy(mixture: Mixture, key: PRNGKeyArray, n_samples: int) -> Estimate:
    return Estimate.of(lambda x: -mixture.log_prob(x), mixture, key, n_samples)


@nameless()
def _modes(mixture: Mixture) -> Array:
    flat = mixture.probabilities.shape != mixture.weights.shape  # A background moves no mode.
    return modes.find((mixture.gaussians() if flat else mixture).terms())


@nameless(1)
def _reduce(mixture: Mixture, count: int) -> Mixture:
    parts = reduction.Parts(mixture.shares, mixture.means, mixture.covariances)
    weights, means, covariances = reduction.reduce(parts, count)
    return _loosest(weights, means, Cholesky(linalg.cholesky(covariances)))


@nameless(2)
def _posterior(mixture: Mixture, rows: Rows, shape: tuple[int, ...]) -> Mixture:
    def of_row(x: Array, noise: Array) -> Mixture:
        def update(g: Gaussian) -> tuple[Gaussian, Array]:
            mean, scale, log_evidence = conditioning.on_noisy(g.mean, g.scale, x, noise)
            return Gaussian(mean, scale), log_evidence

        return cast(mixture, x.dtype).reweigh(update)[0]

    found = jax.vmap(of_row)(rows.x, rows.noise)
    return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), found)
