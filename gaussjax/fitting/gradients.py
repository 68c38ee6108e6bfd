"""The gradient of the log-likelihood in closed form, and standard errors from its curvature."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from gaussjax.core import linalg
from gaussjax.core.devices import compiled
from gaussjax.core.linalg import matmul
from gaussjax.core.numerics import safe_divide, safe_sqrt
from gaussjax.core.pytree import cast, take
from gaussjax.expectation import expect
from gaussjax.fitting.em import e_step
from gaussjax.fitting.options import Options
from gaussjax.fitting.problem import Problem, pose
from gaussjax.fitting.result import Fit
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics
from gaussjax.unconstrained import as_mixture, nearby, origin

# The information matrix is dense: P² numbers, from P passes.
_MOST_PARAMETERS = 10_000


class Parameters(NamedTuple):
    """One number for each of a mixture's weights, means and dense covariances."""

    weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Float[Array, "k d d"]


def mixture_gradient(mixture: Mixture, x: Any, **options: Unpack[Options]) -> Parameters:
    """∇ℓ from one E-step, by Fisher's identity (M7): E2 for each component, with its statistics.

    The weights' part is N_k / π_k − N, the gradient of ℓ(π / Σπ). The covariances' part treats
    them as free symmetric matrices; under a structure, only its projection vanishes at a maximum.
    """
    return _gradient(mixture, e_step(mixture, x, **{**options, "covariance": "full"}))


def gaussian_gradient(
    gaussian: Gaussian, x: Any, **options: Unpack[Options]
) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """∂ℓ/∂μ = Λ Σₙ (xₙ − μ), and ∂ℓ/∂Σ = ½ Λ (Σₙ (xₙ − μ)(xₙ − μ)ᵀ − N Σ) Λ (E2)."""
    _, mean, covariance = take(mixture_gradient(as_mixture(gaussian), x, **options), 0)
    return mean, covariance


@jax.jit
def _gradient(mixture: Mixture, seen: Statistics) -> Parameters:
    mixture = cast(mixture, seen.mean.dtype)
    precisions, gap = mixture.components.precision, seen.mean - mixture.means
    excess = (
        seen.add_outer(gap, seen.count).scatter - seen.count[:, None, None] * mixture.covariances
    )
    return Parameters(
        safe_divide(seen.count, mixture.weights) - seen.count.sum(),
        seen.count[:, None] * linalg.matvec(precisions, gap),
        matmul(matmul(precisions, excess), precisions) / 2,
    )


def standard_errors(
    fit: Fit | Mixture | Gaussian, x: Any, **options: Unpack[Options]
) -> Parameters:
    """From the observed information −∇²ℓ at the fit, carried to each parameter by the delta method.

    Pass the options that the fit had. Where the fit is not a strict maximum, such as one that did
    not converge or has a floored component, all are NaN.
    """
    sound = fit.converged & ~fit.floored.any() if isinstance(fit, Fit) else True
    mixture = fit.mixture if isinstance(fit, Fit) else as_mixture(fit)
    if mixture.n_parameters > _MOST_PARAMETERS:
        raise ValueError(
            f"This model has {mixture.n_parameters:,} parameters, and standard errors allow "
            f"{_MOST_PARAMETERS:,}. Bootstrap instead: vmap fit over resampled sample_weight."
        )
    problem, start = pose(x, mixture, options)
    return _standard_errors(start, problem, sound)


@compiled()
def _standard_errors(mixture: Mixture, problem: Problem, sound: Array | bool) -> Parameters:
    zeros, unravel = ravel_pytree(origin(mixture))
    size = len(zeros)

    def model(raw: Array) -> Mixture:
        return problem.spec.hold(nearby(mixture, unravel(raw)))

    def exact(raw: Array) -> Array:
        moved = model(raw)
        return expect(moved, problem.rows, moved.structure)[1] + problem.spec.log_prior(moved)

    _, curvature = jax.linearize(jax.grad(exact), zeros)
    information = -lax.map(curvature, jnp.eye(size, dtype=zeros.dtype))
    values, axes = linalg.eigh(linalg.symmetrise(information))
    # Some directions change nothing, such as adding a constant to the logits. They come first.
    free = jnp.arange(size, dtype=jnp.int32) >= size - problem.spec.n_parameters(
        *mixture.means.shape
    )
    noise = size * jnp.finfo(values.dtype).eps * values[-1]
    sound &= jnp.where(free, values > noise, True).all() & (values[0] > -1e-2 * values[-1])
    sound &= problem.fault(mixture.n_components) < 0

    def parameters(raw: Array) -> Parameters:
        moved = model(raw)
        return Parameters(moved.weights, moved.means, moved.covariances)

    # In each column's own units, so that the variance of a variance cannot overflow.
    spread = jnp.sqrt(mixture.components.variance)
    unit = Parameters(jnp.ones_like(mixture.weights), spread, spread[:, None] * spread[..., None])
    _, slope = jax.linearize(parameters, zeros)

    def add(total: Parameters, direction: Array) -> tuple[Parameters, None]:
        return jax.tree.map(lambda t, s, u: t + (s / u) ** 2, total, slope(direction), unit), None

    directions = axes.T * jnp.where(free, values**-0.5, 0)[:, None]
    variances, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, unit), directions)
    return jax.tree.map(lambda v, u: jnp.where(sound, u * safe_sqrt(v), jnp.nan), variances, unit)
