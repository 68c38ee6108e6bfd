"""Student's t, alone and in mixtures: a Gaussian whose covariance is divided by a χ²(ν) / ν draw.

The formulas use η = 1 / ν, in which the Gaussian limit is the ordinary point η = 0.
"""

import math
from dataclasses import field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, PRNGKeyArray

from gaussjax.core import numerics
from gaussjax.core.arrays import Array
from gaussjax.core.naming import named
from gaussjax.core.pytree import leading, pytree
from gaussjax.covariance.storage import Indices
from gaussjax.data import inputs
from gaussjax.data.rows import Rows
from gaussjax.distributions import sampling
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.log_joint import Terms, log_normal
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.observation import Observation

# From this argument on, these coefficients of Stirling's series give ln Γ to 1e-13.
_STIRLING_FROM, _STIRLING = 10, (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


def _log_gamma_ratio(a: Array, h: Array) -> Array:
    """ln Γ(a + h) − ln Γ(a) − h ln a, which for a large `a` would cancel if it were taken so."""
    b = a + _STIRLING_FROM
    series = lambda x: sum(c * (1 / x) ** (2 * i + 1) for i, c in enumerate(_STIRLING))
    at_b = (b + h - 0.5) * jnp.log1p(h / b) - h + series(b + h) - series(b)
    steps = jnp.arange(_STIRLING_FROM, dtype=a.dtype).reshape(-1, *[1] * a.ndim)
    return at_b + h * jnp.log1p(_STIRLING_FROM / a) - jnp.log1p(h[None] / (a[None] + steps)).sum(0)


def log_student(size: Any, log_det: Array, squared_distance: Array, eta: Array) -> Array:
    """ln t = ln Γ((ν + D)/2) − ln Γ(ν/2) − ½ (D ln πν + ln det Σ + (ν + D) ln(1 + Δ²/ν))."""
    penalty = (1 / eta + size) * jnp.log1p(eta * squared_distance)
    half = size / 2 + jnp.zeros_like(eta)
    return _log_gamma_ratio(0.5 / eta, half) + log_normal(size, log_det, penalty)


@pytree
class StudentT:
    """A multivariate t: `gaussian`, with its covariance divided by a χ²(dof) / dof variable."""

    gaussian: Gaussian
    dof: Float[Array, "..."]

    def log_prob(self, x: Any) -> Float[Array, "..."]:
        """The log-density."""
        distance = (self.gaussian.whiten(x) ** 2).sum(-1)
        own = (self.dof, self.gaussian.scale.log_det)
        dof, log_det = (leading(a, distance).astype(distance.dtype) for a in own)
        return log_student(self.gaussian.n_features, log_det, distance, 1 / dof)


@pytree
class StudentTerms(Terms):
    """Those of a Gaussian mixture, with another function of Δ²."""

    eta: Float[Array, " k"]

    def observe(self, chunk: Rows) -> Observation:
        if chunk.noise is not None:
            raise ValueError("Heavy tails have no closed density under noise=. Leave it out.")
        return super().observe(chunk)

    def _log_joint(self, size: Any, log_det: Array, squared_distance: Array) -> Array:
        eta = self.eta[:, None]
        return self.offsets[:, None] + log_student(size, log_det, squared_distance, eta)

    def weigh(self, observed: Observation, shares: Float[Array, "k c"]) -> tuple[Array, Array]:
        """A row weighs r u in the mean and scatter, with u = (ν + D) / (ν + Δ²).

        The tallies are the rows, and the slope of ln t in η with two measures of its curvature.
        """
        size, log_det, distance, *_ = observed
        eta = self.eta[:, None]
        by_eta = numerics.slope(partial(log_student, size, log_det, distance))
        slope, bend = by_eta(eta), numerics.slope(by_eta)(eta)
        tallies = [shares, shares * slope, shares * slope**2, -shares * bend]
        weights = shares * (1 + eta * size) / (1 + eta * distance)
        return weights, jnp.stack([tally.sum(1) for tally in tallies], 1)


@pytree
class StudentMixture(Mixture):
    """K weighted Student-t laws, from `fit(..., family="student")` or `from_mixture`.

    Attributes:
        components: The centres and the scale matrices, as Gaussians.
        degrees_of_freedom: ν, (K,).
        tails: How ν is fitted: "each", "shared" or "fixed".
    """

    degrees_of_freedom: Float[Array, "... k"] = field(kw_only=True)
    tails: str = field(default="each", kw_only=True, metadata={"static": True})

    @staticmethod
    def from_mixture(mixture: Mixture, degrees_of_freedom: Any) -> "StudentMixture":
        """With the covariances of `mixture` for scale matrices, and one ν or K of them."""
        inputs.require_kind(mixture, "mixture", Mixture)
        dof = read_dof(degrees_of_freedom, mixture.n_components, mixture.weights.dtype)
        dof = jnp.broadcast_to(dof, mixture.weights.shape)
        return StudentMixture(**vars(mixture.gaussians()), degrees_of_freedom=dof)

    @property
    def scales(self) -> Float[Array, "... k d d"]:
        """The scale matrices."""
        return self.components.covariance

    @property
    def covariances(self) -> Float[Array, "... k d d"]:
        """ν / (ν − 2) times the scale matrices. They are infinite where ν ≤ 2."""
        dof, scales = self.degrees_of_freedom[..., None, None], self.scales
        endless = jnp.where(scales == 0, 0, jnp.copysign(jnp.inf, scales))
        return jnp.where(dof > 2, scales * dof / jnp.where(dof > 2, dof - 2, 1), endless)

    @property
    def n_parameters(self) -> int:
        return super().n_parameters + count_tails(self.tails, self.n_components)

    def is_valid(self) -> Array:
        return super().is_valid() & (self.degrees_of_freedom > 0).all()

    def component(self, index: int) -> Any:
        """One of the K laws, as a `StudentT`."""
        return StudentT(super().component(index), self.degrees_of_freedom[..., index])

    def terms(self) -> StudentTerms:
        return StudentTerms(**vars(super().terms()), eta=1 / self.degrees_of_freedom)

    def nudged(self, gaussians: Mixture, steps: Float[Array, " k"]) -> Self:
        own = {"each": steps, "shared": steps[0], "fixed": 0}[self.tails]
        dof = self.degrees_of_freedom * jnp.exp(own)
        return replace(self, **vars(gaussians), degrees_of_freedom=dof)

    @property
    def extras(self) -> dict[str, Array]:
        return {"degrees of freedom": self.degrees_of_freedom}

    def _widening(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "... k"]:
        """√(ν / χ²(ν)) for each component."""
        half = jnp.broadcast_to(self.degrees_of_freedom / 2, (*shape, self.n_components))
        return (jax.random.gamma(key, half, dtype=half.dtype) / half) ** -0.5

    def _draw(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> tuple[Array, Int[Array, "..."]]:
        first, second = jax.random.split(key)
        widening = self._widening(first, (math.prod(shape),))
        return sampling.draw(second, self.shares, self.components, shape, widening)

    def strata(self, key: PRNGKeyArray, n: int) -> Float[Array, "k n d"]:
        first, second = jax.random.split(key)
        gaps = super().strata(first, n) - self.means[:, None]
        return self.means[:, None] + gaps * self._widening(second, (n,)).T[..., None]

    def _given(self, kept: Indices, given: Indices, values: Array) -> Self:
        """Given b columns, ν grows by b, and the scale by (ν + Δ²) / (ν + b)."""
        rest = self.gaussians()._given(kept, given, values)
        if len(given) == 0:
            return replace(self, **vars(rest))
        seen, dof = self._marginal(given), self.degrees_of_freedom
        distance = seen.terms().squared_distance(values[:, None])[:, 0]
        scale = rest.components.scale.times((dof + distance) / (dof + len(given)))
        rest = Mixture(seen.responsibilities(values), Gaussian(rest.means, scale), rest.structure)
        return replace(self, **vars(named(rest, None)), degrees_of_freedom=dof + len(given))

    def _standard_tail(self, z: Array, k: Int[Array, ""]) -> Array:
        return upper_tail(z, 1 / self.degrees_of_freedom[k])


def upper_tail(t: Array, eta: Float[Array, ""]) -> Array:
    """P(T > t) = (1/π) ∫ (1 + η t² / sin² φ)^(−ν/2) dφ over a quarter turn, for t > 0.

    With cot φ = eʸ the trapezoid rule converges exponentially. Unlike the incomplete beta
    function's usual series, this keeps its digits for any ν, and has a derivative in it.
    """
    eps = float(jnp.finfo(t.dtype).eps)
    reach = 3 - math.log(eps)
    count = math.ceil(2 * reach**2 / 4.9)
    nodes, step = jnp.linspace(-reach, reach, count, dtype=t.dtype), 2 * reach / (count - 1)
    squares = jnp.minimum(eta * t**2, jnp.finfo(t.dtype).max)

    def add(total: Array, y: Array) -> tuple[Array, None]:
        height = jnp.exp(-0.5 / eta * jnp.log1p(squares * (1 + jnp.exp(2 * y))))
        return total + height * (step / 2 / math.pi / jnp.cosh(y)), None

    far = jax.lax.scan(add, jnp.zeros_like(t), nodes)[0]
    near = 0.5 - t * jnp.exp(log_student(1, 0 * eta, 0 * eta, eta))
    return jnp.where(abs(t) < eps ** (1 / 3), near, jnp.where(t > 0, far, 1 - far))


def count_tails(tails: str, k: int) -> int:
    """The degrees of freedom that are fitted."""
    return {"each": k, "shared": 1, "fixed": 0}[tails]


def read_dof(value: Any, k: int, dtype: Any) -> Array:
    (dof,) = inputs.parameters(degrees_of_freedom=value)
    inputs.require_shape(dof, "degrees_of_freedom", (), (k,))
    inputs.require(dof, lambda a: a > 0, "degrees_of_freedom must be positive. 4 is usual.")
    return inputs.converted(dof, dtype)
