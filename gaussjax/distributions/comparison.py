"""Distances between models, their products, and matching their components."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Float, PRNGKeyArray

from gaussjax.core import machine, transport
from gaussjax.core.arrays import Array
from gaussjax.core.naming import Names, named, nameless
from gaussjax.core.numerics import safe_log, safe_sqrt
from gaussjax.core.pytree import cast
from gaussjax.covariance.storage import Independent
from gaussjax.data import columns, inputs
from gaussjax.distributions import geometry, sampling
from gaussjax.distributions.batches import over_members
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture, Model, as_mixture, combine
from gaussjax.distributions.sampling import Estimate

M = TypeVar("M", bound=Mixture)


def _names(p: Model, q: Model) -> Names:
    """Checks that two models are over the same columns."""
    for name, model in (("p", p), ("q", q)):
        inputs.require_kind(model, name, Gaussian, Mixture)
    inputs.require_one(q.batch_shape)
    if p.n_features != q.n_features:
        raise ValueError(f"One has {p.n_features} columns, and the other {q.n_features}.")
    return columns.agreed(p.columns, q.columns)


def _alike(p: Model, q: Model) -> tuple[Mixture, Mixture]:
    return cast((as_mixture(p), as_mixture(q)), inputs.float_dtype(p.space.like, q.space.like))


def _gaussians(p: Model, q: Model, what: str) -> Names:
    names = _names(p, q)
    inputs.require_one(p.batch_shape)
    for model in (p, q):
        if isinstance(model, Mixture):
            model.require_gaussian(what)
    return names


def _table(function: Callable[[Gaussian, Gaussian], Array], p: Mixture, q: Mixture) -> Array:
    """`function` of each component of `p` and each of `q`."""
    row = lambda g: jax.vmap(function, (None, 0))(g, q.components)
    floats = q.means.size * (1 if isinstance(q.components.scale, Independent) else q.n_features)
    return lax.map(row, p.components, batch_size=max(machine.BATCH_FLOATS // floats, 1))


def kl_divergence(
    p: Model, q: Model, *, key: PRNGKeyArray | None = None, n_samples: int = sampling.N_SAMPLES
) -> Any:
    """KL(p ‖ q) = E_p[ln p − ln q].

    For two Gaussians and no key it is a number, in closed form. With a key it is an `Estimate`,
    which for mixtures comes from about `n_samples` draws.
    """
    _names(p, q)
    inputs.require_one(p.batch_shape)
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        exact = geometry.kl_divergence(p, q)
        return exact if key is None else Estimate(exact, jnp.zeros_like(exact))
    if key is None:
        raise TypeError("For mixtures, KL is estimated from draws. Pass key=jax.random.key(seed).")
    inputs.require_key(key)
    return _estimate_kl(p, q, key, inputs.count(n_samples, "n_samples"))


@nameless(3)
def _estimate_kl(p: Model, q: Model, key: PRNGKeyArray, n_samples: int) -> Estimate:
    p, q = _alike(p, q)
    return Estimate.of(lambda x: p.log_prob(x) - q.log_prob(x), p, key, n_samples)


def l2_distance(p: Model, q: Model) -> Float[Array, ""]:
    """√∫ (p − q)², in closed form, since ∫ N(x | a, A) N(x | b, B) dx = N(a | b, A + B)."""
    _gaussians(p, q, "l2_distance")
    return _l2_distance(p, q)


@nameless()
def _l2_distance(p: Model, q: Model) -> Float[Array, ""]:
    def log_integral(p: Mixture, q: Mixture) -> Array:
        weights = safe_log(p.shares)[:, None] + safe_log(q.shares)[None]
        return jax.nn.logsumexp(weights + _table(geometry.log_overlap, p, q))

    p, q = _alike(p, q)
    logs = jnp.stack([log_integral(p, p), log_integral(q, q), log_integral(p, q)])
    peak = lax.stop_gradient(logs.max())  # In many dimensions the integrals overflow.
    own, other, both = jnp.exp(logs - peak)
    return jnp.exp(peak / 2) * safe_sqrt(jnp.maximum((own - both) + (other - both), 0))


def wasserstein(p: Model, q: Model) -> Float[Array, ""]:
    """The 2-Wasserstein distance, and for mixtures that of Delon and Desolneux (2020).

    That is the cheapest transport of the weights, where each pair of components costs its own W₂².
    """
    _gaussians(p, q, "wasserstein")
    return _wasserstein(p, q)


@nameless()
def _wasserstein(p: Model, q: Model) -> Float[Array, ""]:
    p, q = _alike(p, q)
    costs = _table(geometry.squared_wasserstein, p, q)
    return safe_sqrt(transport.least_cost(p.shares, q.shares, costs))


def product(p: Model, q: Model) -> tuple[Any, Float[Array, ""]]:
    """r and ln Z in p(x) q(x) = Z r(x). For two Gaussians, Z = N(μ_q | μ_p, Σ_p + Σ_q).

    For mixtures r has a component for each pair, with those of `q` running fastest.
    """
    names = _gaussians(p, q, "product")
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        return named(geometry.product(p, q), names)
    return named(_product(p, q), names)


@nameless()
def _product(p: Model, q: Model) -> tuple[Mixture, Float[Array, ""]]:
    return combine(geometry.product, *_alike(p, q))


def align(mixture: M, reference: Mixture) -> M:
    """`mixture`, or each of a batch, with its components in the order of the reference's.

    The order is the one with the greatest product of overlaps ∫ N_k N'_k, so units do not matter.
    """
    for name, model in (("mixture", mixture), ("reference", reference)):
        inputs.require_kind(model, name, Mixture)
    _names(mixture, reference)
    if mixture.n_components != reference.n_components:
        raise ValueError("They differ in their number of components. Use reduce on the larger.")
    return named(_align(mixture, reference), mixture.columns)


@nameless()
def _align(mixture: M, reference: Mixture) -> M:
    def one(m: M) -> M:
        costs = -_table(geometry.log_overlap, *lax.stop_gradient(_alike(reference, m)))
        # One failed fit in a batch must not keep the search from ending.
        rows, picks = optax.assignment.hungarian_algorithm(jnp.nan_to_num(costs).clip(-1e30, 1e30))
        return m.map_components(lambda a: a[picks[jnp.argsort(rows)]])

    return over_members(one, mixture)
