"""Maximum likelihood for one Gaussian."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gaussjax.core import inputs
from gaussjax.core.devices import compiled
from gaussjax.core.pytree import choose, take
from gaussjax.fitting import implicit, loop
from gaussjax.fitting.em import begin_from
from gaussjax.fitting.maximisation import maximise
from gaussjax.fitting.options import Options
from gaussjax.fitting.problem import Problem, pose
from gaussjax.fitting.result import Status
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.statistics import summarise
from gaussjax.storage import Diagonal
from gaussjax.structures import LowRank, Structure, resolve

_MOST_STEPS = 10_000


def mle(
    x: Any,
    covariance: str | Structure = "full",
    sample_weight: Any = None,
    *,
    unbiased: bool = False,
    **options: Any,
) -> Gaussian:
    """The most likely Gaussian: the sample mean, and Σ = scatter / N (E3).

    Gaps, noise and `LowRank` have no closed form, and run EM to its limit. Inside `jit`, rows that
    allow no estimate give NaN.

    Args:
        x: The rows, (N, D).
        covariance: The structure.
        sample_weight: How many times each row counts.
        unbiased: Whether to divide by N − 1, where N is the total weight.
        **options: See `Options`.
    """
    problem, _ = pose(x, 1, Options(covariance=covariance, sample_weight=sample_weight, **options))
    if unbiased:
        message = (
            "The unbiased covariance needs a total weight above 1. Weigh rows by their counts."
        )
        inputs.require(problem.census.weight, lambda n: n > 1, message)
    gaussian = _mle(problem, unbiased)
    inputs.require(
        gaussian.mean,
        np.isfinite,
        "The sample covariance is not positive definite: a column is constant or depends on "
        "others, or the rows are too few. Drop such columns, pass ridge=, or use fit(key, x, 1).",
    )
    return gaussian


@compiled(1)
def _mle(problem: Problem, unbiased: bool) -> Gaussian:
    rows, spec = problem.rows, problem.spec
    sound = problem.fault(1) < 0
    if rows.complete and not isinstance(spec.structure, LowRank):
        mixture = maximise(take(summarise(rows, spec.structure.dense), None), spec)
    else:
        fixed = lax.stop_gradient(problem)
        low, high = fixed.census.low[None], fixed.census.high[None]
        broad = Gaussian((low + high) / 2, Diagonal(jnp.where(high > low, high - low, 1)))
        start = Mixture(jnp.ones(1, low.dtype), broad, resolve("diag"))
        tol = loop.default_tol(low.dtype) * (1e-3 if low.dtype.itemsize == 8 else 0.1)
        stopping = loop.Stopping.of(_MOST_STEPS, tol, low.dtype, accelerate=True)
        state = loop.run(begin_from(start, fixed, stopping), fixed.rows, fixed.spec, stopping)
        mixture = implicit.conclude(state, problem, "nan").mixture
        sound &= state.status <= int(Status.MAX_ITER)
    gaussian = take(mixture.components, 0)
    if unbiased:
        n = rows.counted.sum()
        gaussian = replace(gaussian, scale=gaussian.scale.times(n / (n - 1)))
        sound &= n > 1
    # A singular matrix may round to one that just factors.
    conditioning = (gaussian.scale.precisions * gaussian.variance).max()
    sound &= mixture.is_valid() & (conditioning * jnp.finfo(conditioning.dtype).eps < 0.1)
    return choose(sound, gaussian, jax.tree.map(lambda a: jnp.full_like(a, jnp.nan), gaussian))
