"""What can be asked of each row, and the walk over the rows that answers it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array, to_host
from gaussjax.core.numerics import largest, normalise
from gaussjax.core.pytree import cast
from gaussjax.covariance.storage import Cholesky
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, map_rows
from gaussjax.distributions.batches import pair
from gaussjax.distributions.log_joint import Terms, farthest, work_per_row
from gaussjax.distributions.observation import Observation
from gaussjax.distributions.padding import padded_count

# From the log-joint, (K, C), and what was observed, to an answer with the rows on its first axis.
Report = Callable[[Array, Observation], Array]


def _saturated(log_density: Array) -> Array:
    """One value for all that is out of reach, however the covariances are stored."""
    least = -(farthest(log_density.dtype) ** 2) / 2.5
    return jnp.where((log_density < least) & (log_density > -jnp.inf), least, log_density)


def log_joint(log_joint: Array, _: Observation) -> Array:
    return _saturated(log_joint.T)


def log_prob(log_joint: Array, _: Observation) -> Array:
    return _saturated(log_joint[0] if len(log_joint) == 1 else normalise(log_joint)[1])


def responsibilities(log_joint: Array, _: Observation) -> Array:
    return normalise(log_joint)[0].T


def predict(log_joint: Array, _: Observation) -> Array:
    """The first maximum, by elementwise steps: XLA's own argmax does not vectorise on a CPU."""
    k, peak = len(log_joint), largest(log_joint)
    countdown = jnp.arange(k, 0, -1, dtype=log_joint.dtype)[:, None]
    best = k - largest(jnp.where(log_joint == peak[None], countdown, 0))
    return jnp.where(best < k, best, -1).astype(int)


def impute(log_joint: Array, observed: Observation) -> Array:
    # Measured from one component's answer, cells on which all agree come back exactly.
    first, shares = observed.expected[:1], normalise(log_joint)[0][:, None]
    return (first[0] + (shares * (observed.expected - first)).sum(0)).T


def answer(report: Report, model: Any, rows: Rows, shape: tuple[int, ...]) -> Array:
    """`report` for every row, with the leading axes that the rows came with."""
    if batch := model.batch_shape:
        paired = rows.map(lambda a: pair(batch, a.reshape(shape + a.shape[1:]), a.ndim - 1))
        return _of_batch(report, replace(paired, mesh=None, axes=()), model)
    k, d = math.prod(model.components.mean.shape[:-1]), rows.x.shape[1]
    scale = model.components.scale
    by_component = report in (log_joint, responsibilities)
    work = work_per_row(isinstance(scale, Cholesky), scale.rank, rows)
    if not control.is_plain() or not isinstance(rows.x, np.ndarray) or len(rows) == 0:
        return _as_shaped(report, rows, model, shape)
    data = blocks.cut(rows, k * work, k if by_component else d)
    model = cast(to_host(model), rows.x.dtype)
    if isinstance(data, Rows):
        count = padded_count(k, len(rows) * work) if k > 1 else k
        found = to_host(_of_model(report, data, model.padded(count)))[: len(rows)]
        found = np.delete(found, np.s_[k:count], 1) if by_component else np.array(found)
    else:
        terms = terms_of(model)
        found = blocks.joined(blocks.each(lambda block: of_block(report, block, terms), data), data)
    return control.delivered(found.reshape(shape + found.shape[1:]))


@control.piece(fetch=False)
def terms_of(model: Any) -> Terms:
    return model.terms()


def _of_rows(report: Report, rows: Rows, terms: Terms) -> Array:
    def of_chunk(chunk: Rows, terms: Terms, box: tuple[Array, Array]) -> Array:
        observed = terms.observe(replace(chunk, x=jnp.clip(chunk.x, *box)))
        return report(terms.log_joint(observed, chunk.labels), observed)

    given = terms, terms.reach()
    return map_rows(of_chunk, rows, terms.floats(rows), given, on_cpu=machine.QUERY)


of_block = control.piece(0, fetch=False, hot=True)(_of_rows)


@control.piece(0, fetch=False)
def _of_model(report: Report, rows: Rows, model: Any) -> Array:
    return _of_rows(report, rows, model.terms())


@control.piece(0, 3, fetch=False, by_rows=True, hot=True)
def _as_shaped(report: Report, rows: Rows, model: Any, shape: tuple[int, ...]) -> Array:
    found = _of_rows(report, rows, cast(model, rows.x.dtype).terms())
    return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), found)


@control.piece(0, fetch=False, hot=True)
def _of_batch(report: Report, rows: Rows, model: Any) -> Array:
    batch, shape = model.batch_shape, rows.x.shape[:-1]
    size, n = math.prod(batch), math.prod(shape[len(batch) :])
    model = jax.tree.map(lambda a: a.reshape(size, *a.shape[len(batch) :]), model)
    rows = rows.map(lambda a: a.reshape(size, n, *a.shape[len(shape) :]))
    floats = (n + rows.x.shape[-1]) * math.prod(model.components.mean.shape[1:])
    of_member = lambda own: _of_rows(report, own[0], cast(own[1], rows.x.dtype).terms())
    few = max(machine.BATCH_FLOATS // floats, 1)
    found = jax.lax.map(of_member, (rows, model), batch_size=few)
    return found.reshape(shape + found.shape[2:])
