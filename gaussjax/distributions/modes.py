"""The local maxima of a mixture's density, by climbing from its means and from between them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.linalg import matvec
from gaussjax.core.numerics import normalise, slope
from gaussjax.core.pytree import choose
from gaussjax.distributions.log_joint import Terms

# A climb starts between each component and this many of the nearest, of which it is the first.
_PARTNERS = 4

# In standard deviations: a step that ends a climb, and the distance within which modes are one.
_ARRIVED, _SAME = 1e-4, 0.05

# A top may curve upwards by this share of the components' own curvature, for rounding.
_FLAT = 1e-4

_MOST_STEPS, _AT_ONCE = 500, 64


class _Slope(NamedTuple):
    """ln p at a point, with its gradient, its curvature −∇², and Σ_k r_k Λ_k."""

    height: Float[Array, ""]
    gradient: Float[Array, " d"]
    curvature: Float[Array, "d d"]
    metric: Float[Array, "d d"]

    def towards(self, matrix: Float[Array, "d d"]) -> Float[Array, " d"]:
        inverse = linalg.invert_lower(linalg.cholesky(matrix))
        return matvec(inverse.T, matvec(inverse, self.gradient))

    def newton(self) -> Float[Array, " d"]:
        curved = linalg.is_definite(lax.stop_gradient(self.curvature - _FLAT * self.metric))
        return self.towards(choose(curved, self.curvature, self.metric))

    def length(self, step: Float[Array, " d"]) -> Float[Array, ""]:
        return (step * matvec(self.metric, step)).sum() ** 0.5


def find(terms: Terms) -> Float[Array, "m d"]:
    """The modes, highest first, and then rows of NaN."""
    # In coordinates that the average covariance whitens, the precisions survive rounding.
    k, shares = len(terms.means), lax.stop_gradient(jnp.exp(terms.offsets))
    roots = lax.stop_gradient(terms.scale.root()) * shares[:, None, None] ** 0.5
    frame, origin = linalg.triangularise(jnp.hstack(roots)), lax.stop_gradient(terms.means[0])
    means = linalg.matmul(terms.means - origin[None], linalg.invert_lower(frame).T)
    precisions = linalg.gram(terms.whiten(jnp.broadcast_to(frame, (k, *frame.shape))).mT)
    model = (terms, means, precisions)
    fixed = lax.stop_gradient(model)

    def climb(pair: Array) -> tuple[Array, _Slope]:
        own = fixed[2][pair]
        between = _Slope(shares[0], matvec(own, fixed[1][pair]).sum(0), own[0], own[0])
        x = _climb(fixed, between.towards(own.sum(0)))
        for _ in range(2):  # These go nowhere, and give the mode its derivatives.
            step = _slope(model, x).newton()
            x = x + (step - lax.stop_gradient(step))
        return x, _slope(fixed, lax.stop_gradient(x))

    apart = jnp.where(shares[:, None] > 0, fixed[0].squared_distance(fixed[0].means.T), jnp.inf)
    partners = lax.top_k(-apart.T, min(k, _PARTNERS))[1]
    pairs = jnp.stack([jnp.broadcast_to(jnp.arange(k)[:, None], partners.shape), partners], -1)
    x, top = lax.map(climb, pairs.reshape(-1, 2), batch_size=_AT_ONCE)

    is_top = linalg.is_definite(top.curvature + _FLAT * top.metric)
    heights = jnp.where(is_top, top.height, -jnp.inf)
    rank = jnp.argsort(jnp.argsort(-heights))

    def is_first(i: Array) -> Array:
        gaps = lax.stop_gradient(x - x[i][None])
        near = (linalg.matmul(gaps, top.metric[i]) * gaps).sum(1) < _SAME**2
        return is_top[i] & ~(near & (rank < rank[i])).any()

    kept = lax.map(is_first, jnp.arange(len(x)), batch_size=_AT_ONCE)
    x = jnp.where(kept[:, None], origin[None] + linalg.matmul(x, frame.T), jnp.nan)
    return x[jnp.argsort(jnp.where(kept, rank, len(x)))]


def _slope(model: tuple[Terms, Array, Array], x: Float[Array, " d"]) -> _Slope:
    """For any family: with f_k the log-joint as a function of Δ², by the chain rule."""
    terms, means, precisions = model
    pulls = matvec(precisions, means - x[None])
    distance = (pulls * (means - x[None])).sum(1, keepdims=True)
    first, second = slope(terms.at)(distance), slope(slope(terms.at))(distance)
    shares, height = normalise(terms.at(distance))
    gradient = (-2 * shares * first * pulls).sum(0)
    metric = linalg.einsum("k,kij->ij", -2 * (shares * first)[:, 0], precisions)
    spread = linalg.matmul((4 * shares * (second + first**2) * pulls).T, pulls)
    return _Slope(height[0], gradient, metric - spread + jnp.outer(gradient, gradient), metric)


def _climb(model: tuple[Terms, Array, Array], x: Float[Array, " d"]) -> Float[Array, " d"]:
    """x ← (Σ r_k Λ_k)⁻¹ Σ r_k Λ_k μ_k always climbs. Newton's step is taken where it is short."""

    def step(state: tuple) -> tuple:
        x, _, count = state
        here = _slope(model, x)
        fast = here.newton()
        move = jnp.where(here.length(fast) < 0.25, fast, here.towards(here.metric))
        return x + move, here.length(move), count + 1

    going = lambda state: (state[1] > _ARRIVED) & (state[2] < _MOST_STEPS)
    return lax.while_loop(going, step, (x, jnp.full_like(x[0], jnp.inf), 0))[0]
