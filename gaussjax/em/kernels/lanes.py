"""For narrow rows and few components on a CPU, where products are too thin to run at full speed.

The arithmetic is the centred kernel's, but all of it is elementwise, and so is compiled as one
loop. Where XLA can, a strip's sums are taken in registers. Otherwise each sum is kept as a row of
lanes, which are added up only at the end.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Float

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array
from gaussjax.core.fusion import as_one_kernel, stored
from gaussjax.core.numerics import bayes, exp_relative_quickly
from gaussjax.covariance import whitening
from gaussjax.covariance.storage import Cholesky
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, chunk_at, for_chunks, n_chunks
from gaussjax.distributions.log_joint import Terms, given_labels
from gaussjax.em.kernels import features
from gaussjax.em.kernels.interface import Expectation, Frame, Sums, expectation

# Each component's weighted φ(x − its origin), in lanes or not, and the log-likelihood.
Lanes = tuple[Float[Array, "f k"] | list[Float[Array, "k l"]], Float[Array, " l"]]

# The lanes are emptied after this many rows, or their rounding would grow without limit.
_ROWS_IN_LANES = 1 << 17


def suits(terms: Terms, frame: Frame, rows: Rows) -> bool:
    """Whether this kernel applies, and has few enough sums to keep."""
    k, d = terms.means.shape
    low_rank = terms.scale.rank or frame.probe is not None
    plain = rows.complete and rows.mesh is None and rows.chunk_size is None
    size = features.count(d, dense := frame.dense or isinstance(terms.scale, Cholesky))
    fits = machine.fits_lanes(k, d, size, dense, control.is_plain())
    return terms.is_gaussian and plain and not low_rank and fits and len(rows) >= machine.LONG_STRIP


def expect(
    terms: Terms, frame: Frame, data: blocks.Data, memory: Rows | None
) -> tuple[Expectation, Rows | None]:
    """`memory` is the same rows with their repeats merged. Its weights cost a fifth more time."""
    of_block = lambda rows: sums(terms, frame, rows, control.is_plain())
    if memory is None:
        return expectation(blocks.summed(of_block, data), frame), None
    rows = blocks.source(data)
    has_repeats = control.for_any(memory.n_in_use < rows.n_in_use)
    found = control.cond(has_repeats, partial(of_block, memory), partial(of_block, rows))
    return expectation(found, frame), memory


@control.piece(3, fetch=False, hot=True)
def sums(terms: Terms, frame: Frame, rows: Rows, plain: bool) -> Sums:
    """`plain` is whether this is for a block of a plain call."""
    in_registers, size = machine.sums_in_registers(plain), machine.strip_rows(plain)
    # Rounding is least with as many runs as there are strips in each. But lanes are slow to empty.
    count = math.isqrt(len(rows) // size) if in_registers else _ROWS_IN_LANES // size
    run = partial(_of_run, size, count, in_registers)
    run = partial(as_one_kernel, run) if machine.compiles_loops_whole(plain) else run
    at_means = frame.whiten and control.for_any((frame.origins != terms.means).any()) == 0

    def add_run(number: Array, total: tuple) -> tuple:
        moments, log_likelihood = run(number, terms, frame, at_means, rows)
        moments = moments if in_registers else jnp.stack(moments).sum(-1)
        return optax.tree.add(total, (moments, log_likelihood.sum()))

    (k, d), zeros = terms.means.shape, partial(jnp.zeros, dtype=rows.x.dtype)
    nothing = zeros((features.count(d, frame.dense), k)), zeros(())
    found, log_likelihood = for_chunks(add_run, nothing, rows, size * count)
    return Sums(features.as_moments(found, d, frame.dense), log_likelihood)


def _of_run(size: int, count: int, in_registers: bool, number: Array, *given: Any) -> Lanes:
    """The sums of `count` strips. `given` ends with the rows."""
    of_strip = jax.jit(partial(_of_strip, size, in_registers, *given))  # Traced once, for two uses.
    first = number * count
    end = jnp.minimum(first + count, n_chunks(given[-1], size))
    empty = optax.tree.zeros_like(jax.eval_shape(of_strip, first))
    return lax.fori_loop(first, end, lambda i, lanes: optax.tree.add(lanes, of_strip(i)), empty)


def _of_strip(
    size: int, in_registers: bool, terms: Any, frame: Any, at_means: Any, rows: Rows, number: Array
) -> Lanes:
    always = control.for_any(number >= 0)
    keep, relative = partial(stored, always), partial(exp_relative_quickly, always)

    def read() -> tuple:
        strip, _ = chunk_at(rows, number, size, widest=0)
        columns = [column[None] for column in jnp.unstack(strip.x, axis=1)]
        return columns, strip.counted, strip.labels

    columns, weights, labels = keep(read)
    at = lambda distance: given_labels(terms.at(distance), labels)
    measure = lambda: at(whitening.elementwise_distance(terms.whiten, columns, terms.means))
    residuals = frame.each_residual(always, columns)
    if frame.whiten:  # Whitened residuals from the means give Δ² too.
        log_joint = lax.cond(at_means, lambda: at(whitening.squared_length(residuals)), measure)
    else:
        log_joint = keep(measure)
    joint, peak, evidence = keep(lambda: bayes(log_joint, relative, sliced=True))
    scaling = keep(lambda: (weights / evidence)[None])
    if in_registers:
        moments = features.summed(frame.dense, joint * scaling, residuals)
    else:
        shares = keep(lambda: joint * scaling)
        moments = [_folded(term) for term in features.weighted(frame.dense, shares, residuals)]
    if rows.weights is not None:
        return moments, _folded((peak + jnp.log(evidence)) * weights)
    # A row then counts once or not at all, so one logarithm can serve all those in a lane.
    product = _folded(jnp.where(weights > 0, evidence, 1), lax.mul)
    return moments, _folded(peak * weights) + jnp.log(product)


def _folded(values: Float[Array, "*k c"], combine: Callable = lax.add) -> Float[Array, "*k l"]:
    return reduce(combine, jnp.split(values, machine.ROWS_IN_LANE, -1))
