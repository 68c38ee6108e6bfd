"""The search for the best optimum: short runs of EM on a sample, until they stop finding more."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gaussjax.core import control, linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.progress import Counter
from gaussjax.core.pytree import choose
from gaussjax.data.rows import Rows
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import problem, run
from gaussjax.em.families.base import Setup
from gaussjax.iterate.stopping import Stopping
from gaussjax.search import moves, starts
from gaussjax.search.chance import Chance
from gaussjax.search.score import Score, collapsed

# A run need only come near enough to its optimum to be ranked.
_MOST_STEPS, _TOL = 60, 0.01

# Where the runs start. The first few take one view each, and the rest go round the cycle.
_LOCAL, _STANDARD, _WHITENED, _FITTED, _SWAP, _NEST, _SHAKE = range(7)
_FIRST = [_LOCAL, _STANDARD, _WHITENED]
N_VIEWS = len(_FIRST)
_REPAIRS = [_SWAP, _NEST, _SHAKE]
_CYCLE = [kind for view in (_FITTED, _WHITENED, _STANDARD) for kind in (*_REPAIRS, view)]

# A shake takes this many steps on rows that are weighted at random.
_SHAKE_STEPS = 3

# In nats for each row: a score this near the best is the same optimum, and one this near a rival.
_SAME, _RIVAL = 2e-4, 0.2

# A gain of under this many nats in all is kept, but gives the search no new patience.
_NOTABLE = 1

# The search ends after this many runs with nothing better, and waits this many more for each rival.
_PATIENCE, _PER_RIVAL = 3, 3

# Its patience is also bounded by the multiplications in one step of all those runs.
_WORK, _MOST_PATIENCE = 1e7, 21

# Without a rival it waits for this many times fewer.
_CHEAP = 100

_MOST_RUNS = 160


class Effort(NamedTuple):
    """Bounds on a search, beyond the number of its runs."""

    first: int = 0  # The place in the schedule of the first run.
    most_steps: int = _MOST_STEPS


def stopping(sample: Rows, steps: Any = _MOST_STEPS, to_beat: Any = -np.inf) -> Stopping:
    xp = namespace(sample.x)
    tol, to_beat = (xp.asarray(value, sample.x.dtype) for value in (_TOL, to_beat))
    return Stopping(xp.asarray(steps, np.int32), tol, xp.asarray(False), to_beat, accelerate=True)


class Progress(NamedTuple):
    n_runs: Int[Array, ""]
    best: run.Outcome
    score: Score
    top: Float[Array, ""]  # The highest evidence of any run.
    idle: Int[Array, ""]  # The runs since the best was found.
    rivals: Int[Array, ""]


def blank(k: int, d: int, like: Array, setup: Setup) -> Mixture:
    """K standard Gaussians: the model to return when the input allows no other."""
    xp, structure = namespace(like), setup.request.structure
    ones = xp.ones((k, d), like.dtype)
    standard = Mixture(ones[:, 0] / k, Gaussian(0 * ones, structure.like(ones)), structure)
    return setup.family.start(standard, setup)


def search(
    chance: Chance,
    sample: Rows,
    setup: Setup,
    k: int,
    n_rows: Array,
    n_runs: Int[Array, ""],
    effort: Effort,
    count: Counter,
) -> run.Outcome:
    """The best run. Of `n_runs`, or as many as pay if that is negative or the best collapsed."""
    xp, (m, d), structure = namespace(sample.x), sample.x.shape, setup.request.structure
    floor = setup.floor
    assert floor is not None
    points, origin = starts.Points.of(sample)
    if setup.family.expects_strays:
        points = points.without_strays(xp.maximum(floor.spread, floor.cell_width))
    views, weight = starts.Views.of(points, floor, structure), sample.counted.sum()
    data, dtype = problem.cut(sample, setup.request, k), sample.x.dtype
    affordable = _WORK / (m * k * problem.work(sample, setup.request))
    most_patience = int(np.clip(affordable, _PATIENCE, _MOST_PATIENCE))
    least_patience = int(np.clip(affordable / _CHEAP, _PATIENCE, _MOST_PATIENCE / 3))

    schedule = xp.asarray(np.r_[_FIRST, np.resize(_CYCLE, _MOST_RUNS)], np.int32)
    # The evidence's own scatter, which grows with the number of parameters that it integrates out.
    doubt = (2 * structure.n_parameters(k, d)) ** 0.5 / n_rows

    def partition(kind: Array, now: Progress, own: Chance) -> starts.Labels:
        best, view = now.best.model, xp.minimum(kind, _FITTED)
        # The last view scales each column by its spread within the best fit's components.
        within = linalg.matvec(best.components.scale.variances.T, best.shares) ** 0.5
        fitted = xp.maximum(within, floor.cell_width)
        if (
            structure.mixes_units
        ):  # Such a model has no use for views, and takes the rows as they are.
            fitted = xp.full_like(fitted, fitted.max())
        scaling = xp.stack([views.local, views.standard, views.standard, fitted])[view]
        seen = points.scaled(scaling)
        if views.whitening is not None:
            seen = seen._replace(
                x=choose(view == 2, linalg.matmul(views.whitening, seen.x), seen.x)
            )
        boldness, centres = (
            (now.idle // 4).clip(0, 3).astype(dtype),
            (best.means - origin[None]) / scaling[None],
        )
        seeded, swapped = (
            partial(starts.seeds, seen, k, own),
            partial(moves.swap, seen, centres, boldness, own, setup.family.expects_strays),
        )
        clustered = lambda: starts.lloyd(seen, control.cond(kind == _SWAP, swapped, seeded))
        return control.cond(
            kind == _NEST, partial(moves.nest, seen, centres, boldness, own), clustered
        )

    def broad(labels: starts.Labels) -> Mixture:
        means = origin[None] + points.means(points.x, points.members(labels, k))
        scale = structure.like(xp.broadcast_to(views.local, (k, d)))
        return Mixture(xp.full(k, 1 / k, dtype), Gaussian(means, scale), structure)

    def run_from(now: Progress) -> run.Outcome:
        """A run has a short first phase on altered rows, which gives the second its start.

        Either they carry a partition as their labels, or their weights are those of a bootstrap.
        """
        own, kind = chance.fork(now.n_runs), schedule[(effort.first + now.n_runs) % len(schedule)]
        shakes, known = (
            kind == _SHAKE,
            xp.full(m, -1, np.int32) if sample.labels is None else sample.labels,
        )

        def partitioned() -> tuple[Mixture, starts.Labels]:
            labels = partition(kind, now, own)
            return broad(labels), labels

        start, labels = control.cond(
            shakes, lambda: (now.best.model.gaussians(), known), partitioned
        )
        bootstrap = -xp.log(own.at(xp.cumsum(points.weights > 0), dtype))
        altered = replace(
            sample, labels=labels, weights=points.weights * xp.where(shakes, bootstrap**2, 1)
        )

        def phase(i: Any, outcome: run.Outcome) -> run.Outcome:
            steps = xp.where(i > 0, effort.most_steps, xp.where(shakes, _SHAKE_STEPS, 0))
            to_beat = xp.where(i > 0, (now.score.likelihood - _RIVAL) * weight, -np.inf)
            if control.is_plain():
                rows = data if i else problem.cut(altered, setup.request, k)
            else:
                rows = replace(choose(i > 0, replace(sample, labels=known), altered), is_small=True)
            # What altered rows say of the tails or the background is forgotten.
            begun = run.Outcome.at(setup.family.adopt(outcome.following.gaussians()))
            return run.converge(begun, rows, setup, stopping(sample, steps, to_beat))

        return control.fori_loop(2, phase, run.Outcome.at(setup.family.adopt(start)))

    def another(now: Progress) -> Progress:
        """The evidence rules out what overfits. Among the rest, the likelihood decides."""
        found = run_from(now)
        old, is_new = now.score, ~(abs(found.objective - now.best.objective) <= _SAME * weight)
        new = choose(
            is_new, control.when(is_new, partial(Score.of, found, setup, weight, n_rows), old), old
        )
        top, gain = xp.maximum(now.top, new.evidence), new.likelihood - old.likelihood
        credible = new.evidence >= top - doubt
        better = (now.n_runs == 0) | (credible & ((gain > _SAME) | (old.evidence < top - doubt)))
        is_rival = (abs(gain) > _SAME) & (abs(new.evidence - old.evidence) < _RIVAL)
        count(int(now.n_runs) + 1) if control.is_plain() else None
        return Progress(
            now.n_runs + 1,
            *choose(better, (found, new), (now.best, old)),
            top,
            xp.where(better & ~(abs(gain) * n_rows < _NOTABLE), 0, now.idle + 1).astype(np.int32),
            now.rivals + is_rival.astype(np.int32),
        )

    def going(now: Progress) -> Array:
        patience = xp.minimum(least_patience + _PER_RIVAL * now.rivals, most_patience)
        pays = (now.idle < patience) & (now.n_runs < (_MOST_RUNS if k > 1 else 1))
        has_spike = lambda: collapsed(now.best, setup, n_rows).any()
        unsettled = (n_runs < 0) | ((n_runs > 0) & control.when(n_runs > 0, has_spike, np.False_))
        return (now.n_runs < n_runs) | (unsettled & pays)

    zero, nothing = xp.asarray(0, np.int32), run.Outcome.at(blank(k, d, sample.x, setup))
    worst = xp.asarray(-np.inf, dtype)
    first = Progress(zero, nothing, Score(worst, worst), worst, zero, zero)
    # One counter serves a whole batch, so that all its members take the same branches.
    step = lambda now: choose(going(now), another(now), now)._replace(n_runs=now.n_runs + 1)
    return control.while_loop(lambda now: control.for_any(going(now)), step, first).best
