"""`fit`, the one to call."""

from typing import Any, Unpack

import numpy as np
from jaxtyping import PRNGKeyArray

from gaussjax.core import machine
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.options import Options
from gaussjax.em.problem import read
from gaussjax.iterate import fixed_point
from gaussjax.iterate.result import Fit
from gaussjax.iterate.stopping import Stopping
from gaussjax.search.solver import Plan, check_request, solve, takes_auto_prior
from gaussjax.search.streamed import fit_stream
from gaussjax.stream.blocks import BY_ROW


def fit(
    key: PRNGKeyArray,
    x: Any,
    n_components: int,
    *,
    n_init: int | None = None,
    init: Mixture | None = None,
    max_iter: Any = 1000,
    tol: Any = None,
    accelerate: bool = True,
    criterion: str = "distance",
    on_unconverged: str = "nan",
    progress: bool = False,
    **options: Unpack[Options],
) -> Fit:
    """Fits a mixture: searches for the best sound optimum, then runs EM to its limit.

    Args:
        key: A random key, such as `jax.random.key(0)`.
        x: The rows, (N, D). NaN is a missing value. A `numpy.memmap` that is large beside the
            memory is streamed.
        n_components: K.
        n_init: The number of starts. By default they go on until they stop finding better optima.
        init: A start of your own, in place of the search.
        max_iter: The most passes over all the rows.
        tol: Stop when the limit is estimated to be this many standard deviations away. The default
            is 3e-4 in float32 and 1e-6 in float64.
        accelerate: Whether to jump ahead of EM. The likelihood still never falls.
        criterion: "likelihood" makes `tol` a bound on one step's gain for each row instead.
        on_unconverged: The derivative of a fit that missed its limit, "nan" or "zero".
        progress: Whether a plain call shows progress bars.
        **options: See `Options`.
    """
    k, n_runs = check_request(key, n_components, n_init, init)
    fixed_point.fallback(on_unconverged)
    if isinstance(x, np.memmap) and x.nbytes > machine.memory_bytes() * machine.LOADED_SHARE:
        # Each option with a value for each row travels with the rows.
        whole = {"x": x} | {name: options.pop(name, None) for name in BY_ROW}
        return fit_stream(
            key,
            lambda: [whole],
            k,
            n_init=n_init,
            init=init,
            max_iter=max_iter,
            tol=tol,
            accelerate=accelerate,
            criterion=criterion,
            progress=progress,
            **options,
        )
    shrinks = takes_auto_prior(options)
    problem, init, *_ = call = read(x, init or k, options)
    stopping = Stopping.of(max_iter, tol, problem.rows.x.dtype, accelerate, criterion)
    plan = Plan(k, on_unconverged, progress, shrinks=shrinks)
    return call.deliver(solve(key, problem, init, stopping, n_runs, plan)[0])
