"""EM over data that does not fit in memory: the same loop, with each pass fed by the host."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Unpack

import numpy as np
from jaxtyping import PRNGKeyArray

from gaussjax.core import control
from gaussjax.core.arrays import to_host
from gaussjax.core.naming import named
from gaussjax.core.pytree import Layout, is_concrete
from gaussjax.core.status import RUNNING
from gaussjax.data import blocks, census
from gaussjax.data.rows import Rows
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.options import Options, read_request
from gaussjax.em.problem import Problem, expected_names, read_start
from gaussjax.em.request import Request
from gaussjax.iterate import driver
from gaussjax.iterate.result import Fit
from gaussjax.iterate.stopping import Stopping
from gaussjax.search import sample, solver
from gaussjax.search.chance import Chance
from gaussjax.search.search import blank
from gaussjax.stream import checkpoint as checkpoints
from gaussjax.stream import stepwise
from gaussjax.stream.blocks import Batches
from gaussjax.stream.source import Source


def fit_stream(
    key: PRNGKeyArray,
    batches: Batches,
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
    k, n_runs = solver.check_request(key, n_components, n_init, init)
    if method not in ("exact", "stepwise"):
        raise ValueError(f'method={method!r} is unknown. Use "exact" or "stepwise".')
    if not is_concrete((key, init, options)):
        raise TypeError(
            "A stream is read by Python, so it cannot be traced. Call this outside jit."
        )
    with control.plainly(), np.errstate(all="ignore"):
        shrinks = solver.takes_auto_prior(options)
        source = Source(
            batches,
            block_size,
            method == "stepwise",
            progress,
            options,
            expected_names(init, options),
            checkpoint is not None,
        )
        init = None if init is None else read_start(init, source.d, source.dtype)
        request = read_request(k, source.d, source.dtype, init, options)
        max_iter = (1000 if method == "exact" else 1) if max_iter is None else max_iter
        stopping = Stopping.of(
            max_iter, tol, source.dtype, accelerate and method == "exact", criterion
        )

        chance = Chance.of(key)
        problem, drawn = _survey(chance.fork(0), source, request, k)
        prepared = solver.prepare(
            chance.fork(1), drawn, problem, init, n_runs, solver.Plan(k, shrinks=shrinks)
        )
        asked = {
            "rows": {name: digest.hexdigest() for name, digest in source.digests.items()},
            "model": (k, source.d, request.structure.name, type(request.family).__name__),
            "tails": getattr(request.family, "tails", None),
            "run": (method, stopping.accelerate, criterion, source.missing, shrinks, n_runs),
            "given": (chance, init, request),
        }
        identity = checkpoints.identify(asked)
        passes = _Passes(problem, drawn, prepared, stopping, method, checkpoint, identity)
        return named(control.delivered(run.report(passes.make(), problem)), source.names)


def _survey(chance: Chance, source: Source, request: Request, k: int) -> tuple[Problem, Rows]:
    """The first pass: checks the rows and draws the sample."""
    size = sample.capacity(k, source.d, request.structure)
    found, reservoir = blocks.survey(_both(size), source.data(), _merge_both, chance, fewest=size)
    source.missing = (
        bool(found.has_nan) if source.options.get("missing") is None else source.missing
    )
    problem = Problem.of(source.data(), request, to_host(found))
    census.refuse(problem.faults(k), source.names)
    return problem, to_host(reservoir).sample(source.missing)


@cache
def _both(size: int) -> Callable:
    return lambda chunk, first, chance: (
        census.count(chunk),
        sample.filler(size)(chunk, first, chance),
    )


def _merge_both(a: tuple, b: tuple) -> tuple:
    return a[0].merge(b[0]), a[1].merge(b[1])


@dataclass
class _Passes:
    """The passes after the first, each followed by a checkpoint if there is a path for one."""

    problem: Problem
    drawn: Rows
    prepared: solver.Prepared
    stopping: Stopping
    method: str
    path: str | os.PathLike | None
    identity: bytes
    saved: checkpoints.Saved | None = None

    def make(self) -> run.Outcome:
        setup, start, *_ = self.prepared
        if self.path is not None:
            like = blank(start.n_components, start.n_features, start.means, setup)
            self.saved = checkpoints.read(self.path, self.identity, like)
        outcome = run.begin(self.saved.model if self.saved else start, self.problem.data, setup)
        if self.saved and self.saved.history is not None:
            outcome = outcome._replace(
                n_passes=np.int32(self.saved.n_passes), history=self.saved.history
            )
        while self.method == "stepwise" and outcome.n_passes < self.stopping.max_iter:
            outcome = stepwise.one_pass(outcome, self.problem, self.drawn, setup)
            self._save(outcome.following, outcome, None, 0)
        n_restarts = self.saved.n_restarts if self.saved else 0
        return solver.finish(
            outcome, self.problem, self.prepared, self.stopping, self._converge, n_restarts
        )

    def _converge(self, outcome: run.Outcome, n_restarts: Any) -> run.Outcome:
        layout, saved, self.saved = Layout.of(outcome.following), self.saved, None

        def watch(now: driver.Run) -> None:
            # The state before the last pass is kept, so that a larger max_iter can go on from it.
            if now.state.status == RUNNING:
                self._save(layout.unravel(now.state.best), now.state, now, n_restarts)

        resume = saved.loop if saved else None
        return run.converge(
            outcome, self.problem.data, self.prepared.setup, self.stopping, watch, resume
        )

    def _save(self, model: Mixture, state: Any, inner: driver.Run | None, n_restarts: Any) -> None:
        if self.path is not None:
            counts = {
                "n_passes": state.n_passes,
                "history": state.history,
                "n_restarts": n_restarts,
            }
            checkpoints.write(self.path, self.identity, model, inner, **counts)
