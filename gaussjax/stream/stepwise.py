"""Stepwise EM: one step for each block, with the sample standing in for rows not yet reached.

The statistics then always describe the whole stream, so sorted data cannot drag the model.
"""

import jax.numpy as jnp

from gaussjax.core import control
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose
from gaussjax.data import blocks
from gaussjax.data.rows import Rows
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.families.base import Setup
from gaussjax.em.problem import Problem
from gaussjax.iterate import loop


def one_pass(outcome: run.Outcome, problem: Problem, sample: Rows, setup: Setup) -> run.Outcome:
    model, past, total = outcome.following, None, 0.0
    for rows in blocks.parts(problem.data):
        model, past, log_likelihood = _step(model, past, rows, sample, setup, problem.census.weight)
        total += float(log_likelihood)
    history = loop.record(outcome.history, outcome.n_passes, outcome.history.dtype.type(total))
    return outcome._replace(following=model, n_passes=outcome.n_passes + 1, history=history)


@control.piece(hot=True)
def _step(
    model: Mixture, past: Statistics | None, rows: Rows, sample: Rows, setup: Setup, weight: Array
) -> tuple[Mixture, Statistics, Array]:
    new, log_likelihood, _ = run.step(model, rows, setup, maximising=False)
    past = new if past is None else new.merge(past)
    guess = run.step(model, sample, setup, maximising=False)[0]
    # Each component lacks its own share of rows, so the sample fills in for each one apart.
    lacking = jnp.maximum(guess.rows - past.rows, 0)
    to_come = jnp.maximum(weight - past.rows.sum(), 0)
    share = safe_divide(lacking, guess.rows) * safe_divide(to_come, lacking.sum())
    updated, _ = setup.family.maximise(past.merge(guess.scaled(share)), setup, model, None)
    return choose(updated.is_valid(), updated, model), past, log_likelihood
