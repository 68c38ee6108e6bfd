"""What is asked of the model, and the M-step that honours it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gaussjax.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose, pytree, static
from gaussjax.fitting.floor import Floor
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics
from gaussjax.structures import Structure
from gaussjax.structures.base import pool


@pytree
class Frozen:
    """Which parameters of which components keep the values that they have in `values`."""

    values: Mixture
    weights: Bool[Array, " k"]
    means: Bool[Array, " k"]
    covariances: Bool[Array, " k"]

    def hold(self, mixture: Mixture) -> Mixture:
        """Puts the frozen values back. The free weights share what the frozen ones leave."""
        old, new = self.values, mixture
        free = jnp.where(self.weights, 0, new.weights)
        left = jnp.where(self.weights, 0, old.weights).sum()
        keep = self.weights | (free.sum() == 0)
        weights = jnp.where(keep, old.weights, left * safe_divide(free, free.sum()))
        scale = choose(self.covariances, old.components.scale, new.components.scale)
        return Mixture(
            weights, Gaussian(choose(self.means, old.means, new.means), scale), new.structure
        )


@pytree
class Spec:
    """All that is asked of the model."""

    structure: Structure = static()
    prior: MixturePrior | None = None
    frozen: Frozen | None = None
    ridge: Float[Array, ""] | None = None
    floor: Floor | None = None
    active: Bool[Array, " k"] | None = None  # Where K is padded, the components in use.

    @property
    def informed(self) -> NormalInverseWishart | None:
        """The prior on the means and covariances, if there is one."""
        return None if self.prior is None else self.prior.components

    @property
    def anchored(self) -> bool:
        """Whether each component has a prior or frozen values, and so must keep its place."""
        return self.prior is not None or self.frozen is not None

    def hold(self, mixture: Mixture) -> Mixture:
        """Puts any frozen values back."""
        return mixture if self.frozen is None else self.frozen.hold(mixture)

    def log_prior(self, mixture: Mixture) -> Float[Array, ""] | float:
        return 0.0 if self.prior is None else self.prior.log_kernel(mixture, self.active)

    def n_parameters(self, k: int, d: int) -> Int[Array, ""]:
        """The number of parameters that are fitted."""
        used = jnp.ones(k, bool) if self.active is None else self.active
        free = [used] * 3
        if self.frozen is not None:
            free = [~self.frozen.weights, ~self.frozen.means, ~self.frozen.covariances]
        weights, means, covariances = (mask.sum(dtype=jnp.int32) for mask in free)
        own = self.structure.n_parameters(2, d) - self.structure.n_parameters(1, d)
        shared = jnp.where(covariances > 0, self.structure.n_parameters(1, d) - own, 0)
        return jnp.maximum(weights - 1, 0) + d * means + own * covariances + shared


def maximise(seen: Statistics, spec: Spec, previous: Mixture | None = None) -> Mixture:
    """The M-step (M5): π_k = N_k / N, μ_k = the mean, and Σ_k from the scatter by the structure."""
    mass = rows = seen.count
    if spec.prior is not None:
        mass = mass + spec.prior.concentration - 1
    if spec.informed is not None:
        seen, rows = spec.informed.absorb(seen), rows + spec.informed.covariance_count
    if spec.active is not None:
        mass, rows = jnp.where(spec.active, mass, 0), jnp.where(spec.active, rows, 0)
    if spec.frozen is not None:
        gap = choose(spec.frozen.means, seen.mean - spec.frozen.values.means, 0 * seen.mean)
        seen = seen.add_outer(gap, seen.count)

    shares = safe_divide(rows, rows.sum())
    empty = shares < jnp.finfo(rows.dtype).eps ** 2
    sample = seen.scaled(jnp.where(empty, 0, safe_divide(jnp.ones_like(rows), rows)))
    if spec.ridge is not None:
        sample = sample.add_scatter(
            jnp.where(empty[:, None], 0, jnp.full_like(seen.mean, spec.ridge))
        )
    if spec.floor is not None:
        sample = choose(empty, sample, spec.floor.apply(sample))
    sample = _fill_empty(sample, empty, shares, previous)

    scale = spec.structure.maximise(sample, shares, previous.components.scale if previous else None)
    weights = safe_divide(mass, mass.sum())
    if previous is not None:
        weights = jnp.where(mass.sum() > 0, weights, previous.weights)
    return spec.hold(Mixture(weights, Gaussian(sample.mean, scale), spec.structure))


def _fill_empty(
    sample: Statistics, empty: Array, shares: Array, previous: Mixture | None
) -> Statistics:
    """A component with no rows stays as it was, or takes the others' variances."""
    mean, spread = sample.mean, jnp.broadcast_to(pool(sample.diagonal, shares), sample.mean.shape)
    if previous is not None:
        old = jax.lax.stop_gradient(previous.components)
        mean, spread = old.mean, old.covariance if sample.dense else old.variance
    filled = sample.add_scatter(choose(empty, spread, jnp.zeros_like(spread)))
    return replace(filled, mean=choose(empty, mean, sample.mean))
