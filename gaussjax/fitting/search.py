"""The search for the best sound optimum: many short runs of EM on a sample, judged fairly."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from gaussjax.core.batching import any_in_batch
from gaussjax.core.pytree import choose
from gaussjax.core.rows import Rows
from gaussjax.fitting import loop, starts
from gaussjax.fitting.collapse import Candidate, judge
from gaussjax.fitting.maximisation import Spec
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.structures import Structure

_TRIAL_STEPS = 60
_TRIAL_TOL = 0.01

# The arithmetic that the default search may spend on one step of all its trials.
_WORK = 2.5e7


def step_cost(n_rows: Any, k: Any, d: int, structure: Structure) -> Any:
    """About the arithmetic in one step of EM."""
    return n_rows * k * ((d + 4) ** 2 if structure.dense else 8 * (d + 4))


def default_trials(
    n_rows: Array, n_sampled: Array, k: Array, d: int, structure: Structure
) -> Array:
    """Many where a trial is cheap and optima are plentiful, and few on large data."""
    trials = _WORK / step_cost(n_sampled, k, d, structure) * jnp.minimum(1, 1e4 / n_rows)
    return jnp.where(k > 1, trials.clip(6, 160), 1).astype(jnp.int32)


def blank(k: int, d: int, dtype: Any, structure: Structure) -> Mixture:
    """K standard Gaussians: the model to return when the input allows no other."""
    components = Gaussian(jnp.zeros((k, d), dtype), structure.unit(k, d, dtype))
    return Mixture(jnp.full(k, 1 / k, dtype), components, structure)


def search(
    key: PRNGKeyArray, sample: Rows, spec: Spec, k: int, n_trials: Int[Array, ""]
) -> Candidate:
    """The best of `n_trials` runs. The first few, and then every fourth, start afresh."""
    dtype, d = sample.x.dtype, sample.x.shape[1]
    active = jnp.ones(k, bool) if spec.active is None else spec.active
    weight, n_rows = sample.counted.sum(), (sample.counted > 0).astype(dtype).sum()
    views = starts.views(sample, spec)
    stopping = loop.Stopping(
        jnp.int32(_TRIAL_STEPS), jnp.asarray(_TRIAL_TOL, dtype), accelerate=True
    )
    margin = 0.01 * weight / n_rows  # Less than this is the same optimum, found again.

    def trial(state: tuple[Array, Candidate, Candidate]) -> tuple[Array, Candidate, Candidate]:
        t, best, current = state
        dice = starts.Dice.roll(jax.random.fold_in(key, t), k, sample)

        def afresh() -> starts.Labels:
            view = views[jnp.where(t < starts.N_VIEWS, t, t // 4) % starts.N_VIEWS]
            emphasis = jnp.where(t < starts.N_VIEWS - 1, 1, 0.01 + dice.columns**2)
            return starts.k_means(view * emphasis[:, None], sample, active, dice)

        varied = lambda: starts.vary(current.mixture, current.suspect, sample, spec, dice)
        labels = lax.cond((t < starts.N_VIEWS) | (t % 4 == 0), afresh, varied)

        def promising(run: loop.State) -> Array:
            hope = run.objective + 30 * jnp.abs(run.gain)
            return (t < n_trials) & ((run.n_passes < 6) | (hope > bar))

        bar = best.score - 3 * weight / n_rows
        run = loop.begin(starts.from_partition(labels, sample, spec, k), stopping, remember=False)
        run = loop.run(run, sample, spec, stopping, promising)
        new = judge(run.best, run.objective, weight, n_rows, spec)
        first = t == 0
        return (
            t + 1,
            choose(first | (new.score > best.score + margin), new, best),
            choose(first | (new.score > bar), new, current),
        )

    none = Candidate(
        blank(k, d, dtype, spec.structure), jnp.asarray(-jnp.inf, dtype), jnp.zeros(k, bool)
    )
    # One counter for a whole batch lets `lax.cond` skip the kind of start that is not wanted.
    unfinished = lambda state: any_in_batch(state[0] < n_trials)
    return lax.while_loop(unfinished, trial, (jnp.int32(0), none, none))[1]
