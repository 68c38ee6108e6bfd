"""Maximum likelihood for one Gaussian."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.pytree import choose, is_concrete, take
from gaussjax.core.status import RUNNING, is_sound
from gaussjax.covariance.structures import LowRank, Structure, resolve
from gaussjax.data import columns, inputs
from gaussjax.data.statistics import Statistics, summarise
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.families.base import Family, Setup
from gaussjax.em.maximisation import maximise
from gaussjax.em.options import Options
from gaussjax.em.problem import Problem, read
from gaussjax.em.request import Request
from gaussjax.iterate.stopping import Stopping, default_tol

_MOST_STEPS = 10_000


def mle(
    x: Any,
    covariance: str | Structure = "full",
    sample_weight: Any = None,
    *,
    unbiased: bool = False,
    **options: Any,
) -> Gaussian:
    """The most likely Gaussian: the sample mean, and Σ = scatter / N.

    Gaps, noise and `LowRank` have no closed form, and run EM to its limit. Inside `jit`, rows that
    allow no estimate give NaN.

    Args:
        x: The rows, (N, D).
        covariance: The structure.
        sample_weight: How many times each row counts.
        unbiased: Whether to divide by N − 1, where N is the total weight.
        **options: See `Options`.
    """
    problem, *_ = call = read(
        x, 1, Options(covariance=covariance, sample_weight=sample_weight, **options)
    )
    if type(problem.request.family) is not Family:
        raise ValueError("mle is for one Gaussian. For another family, use fit(key, x, 1, ...).")
    if unbiased:
        message = (
            "The unbiased covariance needs a total weight above 1. Weigh rows by their counts."
        )
        inputs.require(problem.census.weight, lambda n: n > 1, message)
    gaussian = _mle(problem, unbiased)
    if is_concrete(gaussian) and not np.isfinite(gaussian.mean).all():
        flat = np.flatnonzero(problem.census.low == problem.census.high).tolist()
        names = columns.subset(call.columns, flat) or flat
        cause = (
            f"column {names[0]!r} is constant"
            if flat
            else "a column depends on others, or the rows are too few"
        )
        raise ValueError(
            f"The sample covariance is not positive definite: {cause}. Drop such columns, pass "
            "ridge=, or use fit(key, x, 1)."
        )
    return call.deliver(gaussian)


@control.driven(1)
def _mle(problem: Problem, unbiased: bool) -> Gaussian:
    rows, request, status = problem.rows, problem.request, problem.status(1)
    n_rows = problem.census.weight if control.is_plain() else rows.counted.sum()
    if rows.complete and not isinstance(request.structure, LowRank):
        mixture = _closed_form(summarise(problem.data, request.structure.dense), request)
        return _checked(mixture, status == RUNNING, n_rows, unbiased)
    fixed = control.constant(problem)
    low, high, xp = fixed.census.low[None], fixed.census.high[None], namespace(problem.census.low)
    diagonal = resolve("diag")
    broad = Gaussian((low + high) / 2, diagonal.like(xp.where(high > low, high - low, 1)))
    tol = default_tol(low.dtype) * (1e-3 if low.dtype.itemsize == 8 else 0.1)
    stopping, setup = (
        Stopping.of(_MOST_STEPS, tol, low.dtype, accelerate=True),
        Setup(fixed.request),
    )
    begun = run.begin(Mixture(xp.ones(1, low.dtype), broad, diagonal), fixed.data, setup, status)
    outcome = run.converge(begun, fixed.data, setup, stopping)
    outcome = run.with_derivative(outcome, problem.data, Setup(request), "nan")
    return _checked(outcome.model, is_sound(outcome.status), n_rows, unbiased)


@control.piece(fetch=False)
def _closed_form(statistics: Statistics, request: Request) -> Mixture:
    return maximise(take(statistics, None), request)[0]


@control.piece(3, fetch=False)
def _checked(mixture: Mixture, sound: Array, n_rows: Array, unbiased: bool) -> Gaussian:
    gaussian = take(mixture.components, 0)
    if unbiased:
        gaussian = replace(gaussian, scale=gaussian.scale.times(n_rows / (n_rows - 1)))
        sound &= n_rows > 1
    # A singular matrix may round to one that just factors.
    conditioning = (gaussian.scale.precisions * gaussian.variance).max()
    sound &= mixture.is_valid() & (conditioning * jnp.finfo(conditioning.dtype).eps < 0.1)
    return choose(sound, gaussian, jax.tree.map(lambda a: jnp.full_like(a, jnp.nan), gaussian))
