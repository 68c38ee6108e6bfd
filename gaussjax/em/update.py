"""One E-step and one M-step, as the map that the loop iterates."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core import control
from gaussjax.core.arrays import Array
from gaussjax.core.pytree import Layout, leading, ravel
from gaussjax.data import blocks
from gaussjax.data.rows import Rows
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.log_joint import Terms
from gaussjax.em import expectation
from gaussjax.em.families.base import Setup
from gaussjax.em.kernels.interface import Frame
from gaussjax.iterate import driver
from gaussjax.iterate.loop import Evaluation
from gaussjax.iterate.stopping import Stopping

# A step is taken for rounding up to this many rounding steps, and more if the covariances are
# badly conditioned, but never beyond this many standard deviations.
_ROUNDING_STEPS, _MOST_ROUNDING = 1000, 0.01


def prepare(
    layout: Layout,
    point: Float[Array, " p"],
    data: blocks.Data,
    setup: Setup,
    textbook: bool = False,
) -> tuple[Terms, Frame]:
    """Factors the model, once for all the blocks. A `textbook` scatter is never whitened."""
    return factor(layout, point, setup, not textbook and setup.whitens(blocks.like(data).complete))


@control.piece(0, 3, fetch=False)
def factor(
    layout: Layout, point: Float[Array, " p"], setup: Setup, whitened: bool
) -> tuple[Terms, Frame]:
    terms = setup.family.terms(layout.unravel(point), setup)
    return terms, Frame.of(terms, setup.request.structure, whitened)


@control.piece(0)
def maximise(
    layout: Layout,
    point: Float[Array, " p"],
    found: tuple[Statistics, Float[Array, ""]],
    setup: Setup,
    whiten: Any,
) -> Evaluation:
    model, family, (statistics, log_likelihood) = layout.unravel(point), setup.family, found
    updated, raised = family.maximise(statistics, setup, model, whiten and whiten.matrix)
    log_likelihood = family.score(log_likelihood, model, setup)
    following, eps = ravel(updated), jnp.finfo(point.dtype).eps

    model, here, there = lax.stop_gradient((model, point, following))
    gauge = family.gauge(model)
    if (used := setup.used) is not None:
        gauge = gauge.map_components(lambda a: jnp.where(leading(used, a), a, 0))
    gauge = ravel(gauge)
    # A mean far from zero may flip between two neighbouring floats for ever.
    move = jnp.where(jnp.abs(there - here) <= eps * jnp.abs(here), 0, (there - here) * gauge)
    scale = model.components.scale
    conditioning = (model.weights * (scale.variances / scale.pivots**2).max(-1)).sum()
    return Evaluation(
        following=following,
        is_valid=jnp.isfinite(following).all() & (updated.components.scale.pivots > 0).all(),
        move=move,
        gauge=gauge,
        rounding=jnp.minimum(eps * (_ROUNDING_STEPS + conditioning), _MOST_ROUNDING),
        log_likelihood=log_likelihood,
        objective=lax.stop_gradient(log_likelihood + family.penalty(model, setup)),
        weight=lax.stop_gradient(statistics.rows.sum()),
        notes=lax.stop_gradient(raised),
    )


def evaluate(
    layout: Layout, data: blocks.Data, setup: Setup, point: Float[Array, " p"], memory: Any
) -> tuple[Evaluation, Any]:
    terms, frame = prepare(layout, point, data, setup)
    found, memory = expectation.expect(terms, frame, data, memory)
    return maximise(layout, point, found, setup, frame.whiten), memory


def evaluate_once(
    layout: Layout, point: Float[Array, " p"], data: tuple[Rows, Setup]
) -> Evaluation:
    """`evaluate` within one program, with a derivative."""
    rows, setup = data
    terms, frame = prepare(layout, point, rows, setup)
    return maximise(layout, point, expectation.expect_once(terms, frame, rows), setup, frame.whiten)


def as_map(layout: Layout, setup: Setup, evaluate: Callable) -> driver.Map:
    zeros = lambda: layout.unravel(np.zeros(layout.size, np.float16))
    return driver.Map(evaluate, cache(lambda: ravel(setup.family.positive(zeros())) > 0))


def until_done(
    layout: Layout, run: driver.Run, data: blocks.Data, setup: Setup, stopping: Stopping, pause: Any
) -> driver.Run:
    """`driver.until_done`, for steps of EM over these rows."""
    mapping = as_map(layout, setup, partial(evaluate, layout, data, setup))
    return driver.until_done(run, mapping, stopping, pause)
