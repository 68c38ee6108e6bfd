"""EM over data that does not fit in memory: the same loop, with each pass fed by the host."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from gaussjax.core import inputs
from gaussjax.core.devices import compiled
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import cast, choose, is_concrete
from gaussjax.core.rows import Rows
from gaussjax.expectation import expect
from gaussjax.fitting import blocks, implicit, loop
from gaussjax.fitting import checkpoint as checkpoints
from gaussjax.fitting.collapse import revive
from gaussjax.fitting.maximisation import Spec, maximise
from gaussjax.fitting.options import Options, pack_spec
from gaussjax.fitting.problem import Problem
from gaussjax.fitting.result import Fit
from gaussjax.fitting.solver import check_request, prepare
from gaussjax.fitting.source import Source
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics

Sums = tuple[Statistics, Array]


def fit_stream(
    key: PRNGKeyArray,
    batches: blocks.Batches,
    n_components: int,
    *,
    method: str = "exact",
    n_init: int | None = None,
    init: Mixture | None = None,
    max_iter: int | None = None,
    tol: Any = None,
    accelerate: bool = True,
    criterion: str = "distance",
    block_size: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Fit:
    """`fit`, for data that comes in batches. Memory does not depend on the number of rows.

    A first pass checks the rows and draws the sample on which the search runs, so their order does
    not matter. The last pass scores the model that is returned.

    Args:
        key: A random key.
        batches: A function that yields one pass over the data. Each batch, of any size, is an array
            of rows, or a dict with "x" and any of "sample_weight", "noise" and "labels".
        n_components: K.
        method: "exact" takes one EM step for each pass. "stepwise" takes one for each block, which
            gets near the limit in one or two passes.
        n_init: As for `fit`.
        init: As for `fit`.
        max_iter: The most passes that update the model: 1000 if exact, and 1 if stepwise.
        tol: As for `fit`.
        accelerate: As for `fit`.
        criterion: As for `fit`.
        block_size: The rows sent to the device at a time. The default is 8 MB of them, or for
            "stepwise" at most 8,192.
        checkpoint: A file that is written after each pass, and resumed from if it exists.
        progress: Whether to show a progress bar for each pass.
        **options: See `Options`. Those with a value for each row come in the batches.
    """
    k, n_trials = check_request(key, n_components, n_init, init)
    if method not in ("exact", "stepwise"):
        raise ValueError(f'method={method!r} is unknown. Use "exact" or "stepwise".')
    if not is_concrete((key, init, options)):
        raise TypeError(
            "A stream is read by Python, so it cannot be traced. Call this outside jit."
        )
    source = Source(batches, block_size, method == "stepwise", progress, options)
    init = cast(init, source.dtype)
    if init is not None:
        inputs.require_shape(init.means, "The means of init", (k, source.d))
    spec = pack_spec(k, source.d, source.dtype, init, options)
    max_iter = (1000 if method == "exact" else 1) if max_iter is None else max_iter
    stopping = loop.Stopping.of(
        max_iter, tol, source.dtype, accelerate and method == "exact", criterion
    )

    census, sample = source.survey(key, k, spec)
    problem = Problem(sample, spec, census)  # The sample stands in for the rows.
    problem, state = _prepare(key, sample, problem, init, stopping, n_trials, k)
    data = (source.first_row, census.n_rows, census.low, census.high, jax.random.key_data(key))
    request = (k, spec.structure.name, method, stopping.accelerate, criterion, init, spec)
    identity, spec = checkpoints.fingerprint(data, request), problem.spec
    if checkpoint is not None and (saved := checkpoints.read(checkpoint, identity, state)):
        state = saved

    while state.running:
        learning = method == "stepwise" and state.n_passes < max_iter
        before = state
        if learning:
            state = _stepwise_pass(state, source, problem)
        else:
            sums = source.fold(partial(_gather, state.model, spec), "EM")
            state = _revive(_advance(state, sums, spec, stopping), problem, stopping)
        # The state before the last pass is kept, so that a larger max_iter can go on from it.
        if checkpoint is not None:
            checkpoints.write(checkpoint, identity, state if state.running else before)
    return _report(state, problem)


_prepare = compiled(6)(prepare)
_revive = compiled()(revive)
_report = compiled()(implicit.report)


@compiled()
def _gather(mixture: Mixture, spec: Spec, total: Sums | None, rows: Rows) -> Sums:
    """Adds a block. Means are kept from the model's, or small updates would round away."""
    seen, log_likelihood = expect(mixture, rows, spec.structure)
    seen = replace(seen, mean=seen.mean - mixture.means)
    return (
        (seen, log_likelihood)
        if total is None
        else (total[0].merge(seen), total[1] + log_likelihood)
    )


@compiled()
def _advance(state: loop.State, sums: Sums, spec: Spec, stopping: loop.Stopping) -> loop.State:
    seen = replace(sums[0], mean=sums[0].mean + state.model.means)
    return loop.advance(state, seen, sums[1], spec, stopping)


def _stepwise_pass(state: loop.State, source: Source, problem: Problem) -> loop.State:
    """Stepwise EM, with the sample standing in for the rows that this pass has not yet reached.

    The statistics then always describe the whole stream, so sorted data cannot drag the model.
    """
    step = lambda total, rows: _step_on(total or _no_rows(state.model, problem), rows, problem)
    model, _, log_likelihood = source.fold(step, "stepwise")
    history = loop.record(state.history, state.n_passes, log_likelihood)
    return replace(state, model=model, n_passes=state.n_passes + 1, history=history)


@compiled()
def _no_rows(model: Mixture, problem: Problem) -> tuple[Mixture, Statistics, Array]:
    seen, log_likelihood = expect(model, problem.rows, problem.spec.structure)
    return model, seen.scaled(jnp.zeros_like(seen.count)), jnp.zeros_like(log_likelihood)


@compiled()
def _step_on(total: tuple[Mixture, Statistics, Array], rows: Rows, problem: Problem) -> tuple:
    model, past, log_likelihood = total
    spec = problem.spec
    new, gained = expect(model, rows, spec.structure)
    past = new.merge(past)
    guess, _ = expect(model, problem.rows, spec.structure)
    # Each component lacks its own share of rows, so the sample fills in for each one apart.
    lacking = jnp.maximum(guess.count - past.count, 0)
    to_come = jnp.maximum(problem.census.weight - past.count.sum(), 0)
    share = safe_divide(lacking, guess.count) * safe_divide(to_come, lacking.sum())
    updated = maximise(past.merge(guess.scaled(share)), spec, model)
    return choose(updated.is_valid(), updated, model), past, log_likelihood + gained
