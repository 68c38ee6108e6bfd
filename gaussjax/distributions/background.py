"""A Gaussian mixture over a uniform background: p(x) = Σ_k π_k N(x | μ_k, Σ_k) + π₀ / V."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, PRNGKeyArray

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_log
from gaussjax.core.pytree import pytree
from gaussjax.covariance.storage import Indices
from gaussjax.data import inputs
from gaussjax.data.rows import Rows
from gaussjax.distributions import queries
from gaussjax.distributions.log_joint import LOG_2PI, Terms, log_normal
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.observation import Observation


@pytree
class BackgroundTerms(Terms):
    """The background is observed as one more component, last, to which every row has Δ² = 0."""

    log_background: Float[Array, ""]
    low: Float[Array, " d"]
    high: Float[Array, " d"]

    def observe(self, chunk: Rows) -> Observation:
        if chunk.noise is not None:
            raise ValueError("A background has no density under noise=. Leave one of them out.")
        seen, x = super().observe(chunk), chunk.x.T
        log_dets, middle = 2 * jnp.log(self.high - self.low) - LOG_2PI, (self.low + self.high) / 2
        log_det, expected = log_dets.sum()[None, None], seen.expected
        if chunk.missing:
            log_det = jnp.where(jnp.isnan(x), 0, log_dets[:, None]).sum(0, keepdims=True)
            expected = jnp.vstack([expected, jnp.where(jnp.isnan(x), middle[:, None], x)[None]])
        distance = jnp.vstack([seen.squared_distance, jnp.zeros_like(x[:1])])
        log_det = jnp.vstack([seen.log_det, log_det])
        return seen._replace(log_det=log_det, squared_distance=distance, expected=expected)

    def _log_joint(self, size: Any, log_det: Array, squared_distance: Array) -> Array:
        offsets = jnp.append(self.offsets, self.log_background)
        return offsets[:, None] + log_normal(size, log_det, squared_distance)

    def weigh(self, observed: Observation, shares: Float[Array, "_ c"]) -> tuple[Array, Array]:
        """The tallies are all the rows and the stray ones, which are dealt out by weight."""
        strays = shares[-1].sum() * jax.nn.softmax(self.offsets)
        return shares[:-1], jnp.stack([shares[:-1].sum(1) + strays, strays], 1)


def _predict(log_joint: Array, observed: Observation) -> Array:
    best = queries.predict(log_joint, observed)
    return jnp.where(best == len(log_joint) - 1, -1, best)


@pytree
class BackgroundMixture(Mixture):
    """K Gaussians and a uniform box, from `fit(..., background=True)` or `from_mixture`.

    `predict` gives −1 for the background, which is the last of K + 1 columns in `log_joint` and
    `responsibilities`. It keeps its level outside the box, so that a new stray row is still known.

    Attributes:
        weights: With `background_weight`, they sum to 1.
        background_weight: π₀, the share of stray rows.
        low: One corner of the box, (D,).
        high: The other.
    """

    background_weight: Float[Array, "..."] = field(kw_only=True)
    low: Float[Array, "... d"] = field(kw_only=True)
    high: Float[Array, "... d"] = field(kw_only=True)

    @staticmethod
    def from_mixture(mixture: Mixture, weight: Any, low: Any, high: Any) -> "BackgroundMixture":
        """`mixture`, with this share of its rows spread over the box from `low` to `high`."""
        inputs.require_kind(mixture, "mixture", Mixture)
        mixture.require_gaussian("A background")
        (weight,), dtype = inputs.parameters(weight=weight), mixture.weights.dtype
        inputs.require_shape(weight, "weight", ())
        inputs.require(weight, lambda w: (w >= 0) & (w < 1), "weight must be from 0 to under 1.")
        arrays = (weight, *read_box((low, high), mixture.n_features, dtype))
        return over(mixture, *(inputs.to_device(a, dtype) for a in arrays))

    @property
    def probabilities(self) -> Float[Array, "... _"]:
        xp = namespace(self.weights)
        both = xp.concatenate([self.weights, self.background_weight[..., None]], -1)
        both = xp.where(both < 0, 0, both)
        return both / both.sum(-1, keepdims=True)

    @property
    def n_parameters(self) -> int:
        return super().n_parameters + 1

    def _moments(self) -> tuple[Array, Array]:
        xp, (means, covariances) = namespace(self.low), super()._moments()
        low, high = self.low[..., None, :], self.high[..., None, :]
        covariances = xp.concatenate([covariances, linalg.embed((high - low) ** 2 / 12)], -3)
        return xp.concatenate([means, (low + high) / 2], -2), covariances

    @property
    def mean(self) -> Float[Array, "... d"]:
        stray = self.probabilities[..., -1:]
        return (1 - stray) * super().mean + stray * (self.low + self.high) / 2

    def is_valid(self) -> Array:
        weights = self.weights + self.background_weight[..., None] / self.n_components
        sound = (self.weights >= 0).all() & (self.background_weight >= 0).all()
        return (
            Mixture.is_valid(replace(self, weights=weights)) & sound & (self.low < self.high).all()
        )

    def gaussians(self) -> Mixture:
        return replace(super().gaussians(), weights=self.shares)

    def map_components(self, function: Callable[[Array], Array]) -> Self:
        weights, components = jax.tree.map(function, (self.weights, self.components))
        return replace(self, weights=weights, components=components)

    def terms(self) -> BackgroundTerms:
        logs = safe_log(self.probabilities)
        clusters = vars(replace(super().terms(), offsets=logs[:-1]))
        return BackgroundTerms(**clusters, log_background=logs[-1], low=self.low, high=self.high)

    def predict(self, x: Any, **options: Any) -> Int[Array, "..."]:
        """The most responsible component, or −1 for the background."""
        return self._query(_predict, x, **options)

    def nudged(self, gaussians: Mixture, steps: Float[Array, " k"]) -> Any:
        weight = jax.nn.sigmoid(jax.scipy.special.logit(self.background_weight) + steps[0])
        return over(gaussians, weight, self.low, self.high)

    @property
    def extras(self) -> dict[str, Array]:
        return {"background weight": self.background_weight}

    def affine(self, matrix: Any, offset: Any = None) -> Self:
        """Refused, because the image of a box is no box."""
        raise TypeError("The image of a box is no box. Map the clusters alone: m.gaussians().")

    def _uniform(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        low, high = (a.reshape(*[1] * len(shape), -1) for a in (self.low, self.high))
        return low + (high - low) * jax.random.uniform(key, (*shape, self.n_features), low.dtype)

    def _draw(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> tuple[Array, Int[Array, "..."]]:
        keys = jax.random.split(key, 3)
        x, labels = super()._draw(keys[0], shape)
        stray = jax.random.bernoulli(keys[1], self.probabilities[-1], shape)
        x = jnp.where(stray[..., None], self._uniform(keys[2], shape), x)
        return x, jnp.where(stray, -1, labels)

    def strata(self, key: PRNGKeyArray, n: int) -> Float[Array, "_ n d"]:
        first, second = jax.random.split(key)
        return jnp.vstack([super().strata(first, n), self._uniform(second, (1, n))])

    def _marginal(self, kept: Indices) -> Self:
        return replace(super()._marginal(kept), low=self.low[..., kept], high=self.high[..., kept])

    def _given(self, kept: Indices, given: Indices, values: Array) -> Any:
        stray = self.probabilities[-1]
        if len(given):
            stray = self._marginal(given).responsibilities(values)[-1]
        # The clusters keep a trace, so that they still have shares where a row is far from all.
        stray = jnp.minimum(stray, 1 - jnp.finfo(stray.dtype).eps)
        rest = self.gaussians()._given(kept, given, values)
        return over(rest, stray, self.low[kept], self.high[kept])

    def tail(self, x: Array, side: Array) -> Array:
        stray, edge = self.probabilities[-1], jnp.where(side > 0, self.high[0], self.low[0])
        uniform = jnp.clip(side * (edge - x) / (self.high[0] - self.low[0]), 0, 1)
        return (1 - stray) * super().tail(x, side) + stray * uniform


def over(mixture: Mixture, weight: Array, low: Array, high: Array) -> BackgroundMixture:
    """`from_mixture`, with no checks."""
    clusters = replace(mixture, weights=(1 - weight) * mixture.weights)
    return BackgroundMixture(**vars(clusters), background_weight=weight, low=low, high=high)


def read_box(box: Any, d: int, dtype: Any) -> tuple[Array, Array]:
    if not isinstance(box, tuple | list) or len(box) != 2:
        raise TypeError("background must be True, or the corners of its box. Pass (low, high).")
    corners = inputs.parameters(low=box[0], high=box[1])
    for corner in corners:
        inputs.require_shape(corner, "A corner of the background's box", (d,), ())
    low, high = (namespace(a).broadcast_to(a, (d,)) for a in inputs.converted(corners, dtype))
    inputs.require(high - low, lambda w: w > 0, "The box is empty. Pass low < high in each column.")
    return low, high
