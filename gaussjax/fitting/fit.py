"""`fit`, the one to call."""

from typing import Any, Unpack

import numpy as np
from jaxtyping import PRNGKeyArray

from gaussjax.fitting import implicit, loop
from gaussjax.fitting.blocks import BLOCK_BYTES, BY_ROW
from gaussjax.fitting.options import Options
from gaussjax.fitting.problem import pose
from gaussjax.fitting.result import Fit
from gaussjax.fitting.solver import check_request, solver_for
from gaussjax.fitting.stream import fit_stream
from gaussjax.mixture import Mixture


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
    **options: Unpack[Options],
) -> Fit:
    """Fits a mixture: searches for the best sound optimum, then runs EM to its limit.

    Args:
        key: A random key, such as `jax.random.key(0)`.
        x: The rows, (N, D). NaN is a missing value. A large `numpy.memmap` is streamed.
        n_components: K.
        n_init: The number of starts. The default is 6 to 160, by what they cost.
        init: A start of your own, in place of the search.
        max_iter: The most passes over all the rows.
        tol: Stop when the limit is estimated to be this many standard deviations away. The default
            is 3e-4 in float32 and 1e-6 in float64.
        accelerate: Whether to jump ahead of EM. The likelihood still never falls.
        criterion: "likelihood" makes `tol` a bound on one step's gain for each row instead.
        on_unconverged: The derivative of a fit that missed its limit, "nan" or "zero".
        **options: See `Options`.
    """
    k, n_trials = check_request(key, n_components, n_init, init)
    implicit.fallback(on_unconverged)
    if isinstance(x, np.memmap) and x.nbytes > BLOCK_BYTES:
        # Each option with a value for each row travels with the rows.
        whole = {"x": x} | {name: options.pop(name, None) for name in BY_ROW}  # pyright: ignore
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
            **options,
        )
    problem, init = pose(x, init or k, options)
    stopping = loop.Stopping.of(max_iter, tol, problem.rows.x.dtype, accelerate, criterion)
    solve = solver_for(problem, k, (key, init, stopping))
    return solve(key, problem, init, stopping, n_trials, k, on_unconverged)[0]
