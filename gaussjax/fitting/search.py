"""The search for the best sound optimum: many short runs of EM on a sample, judged fairly."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gaussjax.core.batching import any_in_batch
from gaussjax.core.pytree import choose, take
from gaussjax.core.rows import Rows
from gaussjax.fitting import loop, starts
from gaussjax.fitting.maximisation import Spec
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.storage import Storage
from gaussjax.structures import Structure

_TRIAL_STEPS = 60
_TRIAL_TOL = 0.01
_THIN = 50.0**2  # A deviation 50 times under the local spread.

# The arithmetic that the default search may spend on one step of all its trials.
_WORK = 2.5e7


class Candidate(NamedTuple):
    mixture: Mixture
    score: Float[Array, ""]
    suspect: Bool[Array, " k"]


def default_trials(
    n_rows: Array, n_sampled: Array, k: Array, d: int, structure: Structure
) -> Array:
    """Many where a trial is cheap and optima are plentiful, and few on large data."""
    cost = n_sampled * k * ((d + 4) ** 2 if structure.dense else 8 * (d + 4))
    trials = _WORK / cost * jnp.minimum(1, 1e4 / n_rows)
    return jnp.where(k > 1, trials.clip(6, 160), 1).astype(jnp.int32)


def blank(k: int, d: int, dtype: Any, structure: Structure) -> Mixture:
    """K standard Gaussians: the model to return when the input allows no other."""
    components = Gaussian(jnp.zeros((k, d), dtype), structure.unit(k, d, dtype))
    return Mixture(jnp.full(k, 1 / k, dtype), components, structure)


def release(found: Candidate, spec: Spec, movable: bool) -> Mixture:
    """Readies a sample's winner for all the rows, among which its suspects have more to grow into.

    A suspect is widened by the typical spread. If it has collapsed close to a sound component, it
    would only collapse again, and so starts afresh as a twin of one of the heaviest.
    """
    assert spec.floor is not None
    mixture, _, suspect = found
    scale, sound = mixture.components.scale, (mixture.weights > 0) & ~suspect
    wide = scale.widen(jnp.broadcast_to(spec.floor.spread**2, mixture.means.shape))
    widened = replace(mixture, components=Gaussian(mixture.means, choose(suspect, wide, scale)))
    if not movable:
        return widened
    restart = suspect & spec.floor.touches(scale, spec.structure) & _is_near(mixture, sound, wide)
    turn, n_hosts = jnp.cumsum(restart) - 1, jnp.maximum(sound.sum(), 1)
    twins = take(mixture, jnp.argsort(jnp.where(sound, -mixture.weights, 0))[turn % n_hosts])
    # Half a deviation apart, and further for a host's second twin, so that EM can tell them apart.
    apart = (1 + turn // n_hosts).astype(mixture.weights.dtype) / (2 * scale.n_normals**0.5)
    normals = jnp.broadcast_to(apart[:, None, None], (len(apart), scale.n_normals, 1))
    means = twins.means + twins.components.scale.colour(normals)[..., 0]
    start = choose(
        restart, replace(twins, components=replace(twins.components, mean=means)), widened
    )
    return replace(start, weights=start.weights / start.weights.sum())


def _is_near(mixture: Mixture, hosts: Bool[Array, " k"], scale: Storage) -> Bool[Array, " k"]:
    """Which components have their mean inside another that is a host, given these covariances."""
    distances = (scale.whitener()(mixture.means.T[None] - mixture.means[..., None]) ** 2).sum(1)
    inside = distances < (mixture.n_features**0.5 + 3) ** 2
    return (inside & hosts[:, None] & ~jnp.eye(len(hosts), dtype=bool)).any(0)


def judge(
    mixture: Mixture, objective: Array, weight: Array, n_rows: Array, spec: Spec
) -> Candidate:
    """Scores a fit so that shrinking onto a few rows earns nothing (M9).

    A component is suspect if it has too few rows for its covariance, or rests on the floor close to
    another. Its rows are then scored as if it had the data's typical spread. A far outlier is still
    better off with a component of its own, and a clump inside a cluster is not.
    """
    assert spec.floor is not None
    scale, used = mixture.components.scale, mixture.weights > 0
    typical = jnp.broadcast_to(spec.floor.spread**2, mixture.means.shape)
    fewest = 0 if spec.informed else spec.structure.fewest_rows(mixture.n_features)
    rows, floored = mixture.weights * n_rows, spec.floor.touches(scale, spec.structure)

    # Among many rows, a handful will line up by chance, far more thinly than any real cluster.
    thinness = (scale.precisions * typical).sum(-1)
    thin = thinness > jnp.maximum(_THIN, 10 * jnp.where(used, thinness, jnp.inf).min())
    suspect = (rows < fewest - 0.01) | (thin & (rows < 4 * fewest))
    suspect |= floored & _is_near(mixture, used, scale.widen(typical / 4))
    suspect = suspect if spec.active is None else suspect & spec.active

    # A cluster that stands apart may well be constant in some column. It is only not infinitely so.
    widening = jnp.where(suspect, 1, jnp.where(floored, 1 / _THIN, 0)).astype(typical.dtype)
    unearned = (scale.widen(widening[:, None] * typical).log_det - scale.log_det) / 2
    score = objective - weight * (mixture.weights * unearned).sum(where=widening > 0)
    score -= suspect.astype(score.dtype).sum() * mixture.n_features * weight / n_rows
    return Candidate(mixture, jnp.where(jnp.isnan(score), -jnp.inf, score), suspect)


def is_collapsed(mixture: Mixture, spec: Spec) -> Bool[Array, ""]:
    """Whether a component rests on the floor inside a sound one, where no gap excuses it."""
    assert spec.floor is not None
    scale, used = mixture.components.scale, mixture.weights > 0
    floored = spec.floor.touches(scale, spec.structure)
    return (used & floored & _is_near(mixture, used & ~floored, scale)).any()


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
