"""The search for variational Bayes: start with every component, and empty those that do not pay."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.pytree import choose, take
from gaussjax.covariance.structures.base import for_all
from gaussjax.data.rows import Rows
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.families.base import Setup
from gaussjax.em.families.variational import Variational
from gaussjax.em.problem import cut
from gaussjax.search.search import stopping
from gaussjax.search.shrinkage import typical_scale

# A component with fewer rows than this is not in use.
FEWEST_ROWS = 0.5

# The steps of plain EM that give the first belief.
FIRST_STEPS = 5


def with_default_prior(setup: Setup, found: run.Outcome, n_rows: Array) -> Setup:
    """A weak prior that expects components like those of this fit, anywhere among the rows.

    Set by the covariance of all the rows, it would widen clusters that lie far apart.
    """
    model, xp = found.model, namespace(found.raised)
    (k, d), scale = model.means.shape, typical_scale(found, setup, n_rows)
    centre = model.mean
    apart = (take(scale, 0).whitener()((model.means - centre[None]).T) ** 2).mean(0)
    dof, mean_count = xp.full(1, d + 2, centre.dtype), 1 / (1 + (model.shares * apart).sum())
    wishart = NormalInverseWishart(centre[None], mean_count[None], dof, scale.times(dof))
    prior = for_all(MixturePrior(xp.ones_like(dof), wishart), k)
    return replace(setup, request=replace(setup.request, prior=prior))


def prune(start: Mixture, sample: Rows, setup: Setup, n_rows: Array) -> run.Outcome:
    """Tries each component once, the lightest first, and drops it if the bound then rises."""
    xp, family, k = namespace(sample.x), setup.family, start.n_components
    assert isinstance(family, Variational)
    # The sample is judged as the rows that it is, and not as all that it stands for.
    weights = sample.counted
    weights = xp.maximum(weights * (n_rows / weights.sum()), xp.minimum(weights, 1))
    sample, total = replace(sample, weights=weights), weights.sum()
    data = cut(sample, setup.request, k) if control.is_plain() else replace(sample, is_small=True)

    def attempt(state: tuple[run.Outcome, Bool[Array, " k"], Any]) -> tuple:
        best, untried, is_first = state
        lightest = xp.where(untried, best.model.weights, np.inf).argmin()
        dropped = (xp.arange(k) == lightest) & ~is_first
        weights = xp.where(dropped, 0, best.model.weights)
        # Stick-breaking favours the first components, so the heaviest go there.
        order = xp.argsort(-weights, stable=True) if sample.labels is None else xp.arange(k)
        model = take(replace(best.model.gaussians(), weights=weights), order)
        begun = run.Outcome.at(family.believe(model, model.weights * total, setup))
        found = run.converge(begun, data, setup, stopping(sample, to_beat=best.objective))
        best, untried = choose(
            is_first | (found.objective > best.objective),
            (found, (untried & ~dropped)[order]),
            (best, untried & ~dropped),
        )
        in_use = best.model.weights * total >= FEWEST_ROWS
        return best, untried & in_use & (in_use.sum() > 1), xp.asarray(False)

    first = run.Outcome.at(family.believe(start, start.weights * total, setup))
    first = (first, xp.ones(k, bool), xp.asarray(True))
    return control.while_loop(lambda state: state[1].any(), attempt, first)[0]
