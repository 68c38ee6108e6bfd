"""Keeps a mixture up to date with a stream of batches, inside a caller's own compiled step."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gaussjax.core.arrays import Array
from gaussjax.core.naming import named, nameless
from gaussjax.core.pytree import cast, choose, pytree, take
from gaussjax.core.status import RUNNING
from gaussjax.covariance.structures.base import pool
from gaussjax.data import inputs
from gaussjax.data.rows import Rows
from gaussjax.distributions.conjugate import MixturePrior
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import run
from gaussjax.em.families.base import Setup
from gaussjax.em.floor import Floor
from gaussjax.em.problem import Problem, read

# No deviation falls below this share of the first model's, along the same column.
_THINNEST = 1e-3

# A component has emptied once it has this share of the average weight.
_EMPTY = 1e-3


@pytree
class OnlineState:
    """What `online_step` carries from one batch to the next.

    Attributes:
        mixture: The model so far.
        floor: The least variance along each column, so that a dead feature keeps a density.
    """

    mixture: Mixture
    floor: Float[Array, " d"]


def online_init(mixture: Mixture) -> OnlineState:
    """The state that starts from this mixture, whose spreads should be about those of the rows."""
    inputs.require_kind(mixture, "mixture", Mixture)
    inputs.require_one(mixture.batch_shape)
    mixture.require_gaussian("online_init")
    return OnlineState(mixture, _THINNEST**2 * pool(mixture.components.variance, mixture.shares)[0])


def online_step(state: OnlineState, batch: Any, rate: Any, **options: Any) -> OnlineState:
    """One step of online EM: the statistics move this share of the way to those of the batch.

    A component that has emptied starts again as half of the one that is heaviest and widest.
    Inside `jit`, a batch that `run_em` would refuse leaves the state as it was.

    Args:
        state: From `online_init`, or from the last step.
        batch: The rows, (N, D).
        rate: From 0 to 1. A constant follows a drift, and 1 / (steps so far) averages.
        **options: `sample_weight`, `missing`, `noise` and `labels`, as in `Options`.
    """
    inputs.require_kind(state, "state", OnlineState)
    if extra := sorted(set(options) - {"sample_weight", "missing", "noise", "labels"}):
        raise TypeError(f"online_step takes no {extra[0]}=. Pass only what concerns the rows.")
    (rate,) = inputs.parameters(rate=rate)
    inputs.require_shape(rate, "rate", ())
    inputs.require(rate, lambda r: (r >= 0) & (r <= 1), "rate must lie from 0 to 1. 0.01 is usual.")
    call = read(batch, state.mixture, options, whole=False)  # pyright: ignore[reportArgumentType]
    return named(_step(state, replace(call.problem, data=call.rows), rate), call.columns)


@nameless()
def _step(state: OnlineState, problem: Problem, rate: Array) -> OnlineState:
    dtype, rows = problem.rows.x.dtype, problem.rows
    (old, least), rate = cast((state.mixture, state.floor), dtype), jnp.asarray(rate, dtype)
    weight = problem.census.weight
    rows = replace(rows, weights=rows.counted * rate / jnp.where(weight > 0, weight, 1))
    # The mixture is its own running statistics, which a prior can stand for.
    request = replace(problem.request, prior=MixturePrior.from_past(old, 1 - rate))
    setup = Setup(request, Floor(0 * least, least, 0 * least, 0 * least))
    faults = problem.status(old.n_components, whole=False)
    new, *_, status = run.checked_step(old, rows, setup, faults)
    emptied = (status == RUNNING) & (rate > 0) & (new.weights.min() * len(new.weights) < _EMPTY)
    new = lax.cond(emptied, lambda: _revived(new, lax.stop_gradient(rows)), lambda: new)
    return replace(state, mixture=cast(new, state.floor.dtype))


def _revived(mixture: Mixture, rows: Rows) -> Mixture:
    """The new component lies a deviation from its host, towards the host's least likely row."""
    x, fixed = rows.silenced().x, lax.stop_gradient(mixture)
    joint, empty = fixed.log_joint(x, missing=rows.missing), fixed.weights.argmin()
    host = (2 * jnp.log(fixed.weights) + fixed.components.scale.log_det).at[empty].set(-jnp.inf)
    host, own = host.argmax(), take(fixed.components, host.argmax())
    worst = jnp.where(
        (rows.counted > 0) & (joint.argmax(1) == host), joint[:, host], jnp.inf
    ).argmin()
    row = jnp.where(jnp.isnan(x[worst]), own.mean, x[worst])
    step = (row - own.mean) / jnp.maximum(own.mahalanobis(row), 1)
    copied = mixture.map_components(lambda a: a.at[empty].set(a[host]))
    both = jnp.stack([host, empty])
    weights = mixture.weights.at[both].set(mixture.weights[both].mean())
    components = replace(copied.components, mean=copied.means.at[empty].add(step))
    return choose(host != empty, replace(copied, weights=weights, components=components), mixture)
