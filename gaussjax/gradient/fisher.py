"""The gradient of the log-likelihood in closed form, and standard errors from its curvature."""

from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from gaussjax.core import control, linalg
from gaussjax.core.arrays import Array
from gaussjax.core.linalg import matmul
from gaussjax.core.naming import nameless
from gaussjax.core.numerics import safe_divide, safe_sqrt
from gaussjax.core.pytree import cast, take
from gaussjax.core.status import RUNNING
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture, as_mixture
from gaussjax.distributions.unconstrained import nearby, origin
from gaussjax.em import run
from gaussjax.em.families.base import Setup
from gaussjax.em.options import Options
from gaussjax.em.problem import Problem, read
from gaussjax.em.steps import e_step
from gaussjax.iterate.result import Fit

# The information matrix is dense: P² numbers, from P passes.
_MOST_PARAMETERS = 10_000


class Parameters(NamedTuple):
    """One number for each of a mixture's weights, means and dense covariances."""

    weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Float[Array, "k d d"]


def mixture_gradient(mixture: Mixture, x: Any, **options: Unpack[Options]) -> Parameters:
    """∇ℓ from one E-step, by Fisher's identity: `gaussian_gradient` for each component.

    The weights' part is N_k / π_k − N, the gradient of ℓ(π / Σπ). The covariances' part treats
    them as free symmetric matrices; under a structure, only its projection vanishes at a maximum.
    """
    as_mixture(mixture).require_gaussian("mixture_gradient")
    return _gradient(mixture, e_step(mixture, x, **{**options, "covariance": "full"}))


def gaussian_gradient(
    gaussian: Gaussian, x: Any, **options: Unpack[Options]
) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """∂ℓ/∂μ = Λ Σₙ (xₙ − μ), and ∂ℓ/∂Σ = ½ Λ (Σₙ (xₙ − μ)(xₙ − μ)ᵀ − N Σ) Λ."""
    _, mean, covariance = take(mixture_gradient(as_mixture(gaussian), x, **options), 0)
    return mean, covariance


@nameless()
def _gradient(mixture: Mixture, statistics: Statistics) -> Parameters:
    mixture = cast(mixture, statistics.mean.dtype)
    precisions, gap = mixture.components.precision, statistics.mean - mixture.means
    excess = (
        statistics.add_outer(gap, statistics.count).scatter
        - statistics.count[:, None, None] * mixture.covariances
    )
    return Parameters(
        safe_divide(statistics.count, mixture.weights) - statistics.count.sum(),
        statistics.count[:, None] * linalg.matvec(precisions, gap),
        matmul(matmul(precisions, excess), precisions) / 2,
    )


def standard_errors(
    fit: Fit | Mixture | Gaussian, x: Any, **options: Unpack[Options]
) -> Parameters:
    """From the observed information −∇²ℓ at the fit, carried to each parameter by the delta method.

    Pass the options that the fit had. Where the fit is not a strict maximum, such as one that did
    not converge or has a floored component, all are NaN. For a Student-t mixture, `covariances` is
    about the scale matrices.
    """
    return all_standard_errors(fit, x, options)[0]


def all_standard_errors(
    fit: Fit | Mixture | Gaussian, x: Any, options: Options
) -> tuple[Parameters, dict[str, Array]]:
    """Also those of the mixture's `extras`."""
    sound = fit.converged & ~fit.floored.any() if isinstance(fit, Fit) else True
    mixture = fit.mixture if isinstance(fit, Fit) else as_mixture(fit)
    if mixture.n_parameters > _MOST_PARAMETERS:
        raise ValueError(
            f"This model has {mixture.n_parameters:,} parameters, and standard errors allow "
            f"{_MOST_PARAMETERS:,}. Bootstrap instead: vmap fit over resampled sample_weight."
        )
    call = read(x, mixture, options)
    return _standard_errors(call.start, call.whole(), sound)


@control.piece(fetch=False, hot=True)
def _standard_errors(mixture: Mixture, problem: Problem, sound: Array | bool) -> Any:
    steps = jnp.zeros(mixture.n_components * len(mixture.extras), mixture.weights.dtype)
    zeros, unravel = ravel_pytree((origin(gaussians := mixture.gaussians()), steps))
    size, setup = len(zeros), Setup(replace(problem.request, structure=mixture.structure))

    def model(raw: Array) -> Mixture:
        own, steps = unravel(raw)
        return mixture.nudged(problem.request.hold(nearby(gaussians, own)), steps)

    def exact(raw: Array) -> Array:
        moved = model(raw)
        return run.step(moved, problem.rows, setup, False)[1] + setup.family.penalty(moved, setup)

    _, curvature = jax.linearize(jax.grad(exact), zeros)
    information = -lax.map(curvature, jnp.eye(size, dtype=zeros.dtype))
    values, axes = linalg.eigh(linalg.symmetrise(information))
    # Some directions change nothing, such as adding a constant to the logits. They come first.
    free = jnp.arange(size, dtype=jnp.int32) >= size - problem.request.n_parameters(
        *mixture.means.shape
    )
    noise = size * jnp.finfo(values.dtype).eps * values[-1]
    sound &= jnp.where(free, values > noise, True).all() & (values[0] > -1e-2 * values[-1])
    sound &= problem.status(mixture.n_components) == RUNNING

    def parameters(raw: Array) -> Any:
        moved = model(raw)
        return Parameters(moved.weights, moved.means, moved.components.covariance), moved.extras

    # In each column's own units, so that the variance of a variance cannot overflow.
    spread = jnp.sqrt(mixture.components.variance)
    unit = Parameters(jnp.ones_like(mixture.weights), spread, spread[:, None] * spread[..., None])
    unit = (unit, jax.tree.map(jnp.ones_like, mixture.extras))
    _, slope = jax.linearize(parameters, zeros)

    def add(total: Any, direction: Array) -> tuple[Any, None]:
        return jax.tree.map(lambda t, s, u: t + (s / u) ** 2, total, slope(direction), unit), None

    directions = axes.T * jnp.where(free, values**-0.5, 0)[:, None]
    variances, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, unit), directions)
    return jax.tree.map(lambda v, u: jnp.where(sound, u * safe_sqrt(v), jnp.nan), variances, unit)
