"""For narrow rows on an accelerator, where moving a number costs more than computing it again.

Only ln p(x) is stored. The responsibilities are found from it inside the loop that sums them.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import safe_divide
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, fold_rows
from gaussjax.data.statistics import Moments
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels.interface import Expectation, Frame, Sums, expectation


def suits(terms: Terms, frame: Frame, complete: bool) -> bool:
    """Whether this kernel applies, and its sums fit in a thread's registers."""
    low_rank = terms.scale.rank or frame.probe is not None
    narrow = terms.means.shape[1] <= machine.TINY_ROW
    return terms.is_gaussian and complete and narrow and not low_rank


def expect(terms: Terms, frame: Frame, data: blocks.Data, memory: Any) -> tuple[Expectation, Any]:
    sums = blocks.merged(blocks.each(lambda block: _sums(terms, frame, block), data))
    return expectation(sums, frame), memory


@control.piece(fetch=False, hot=True)
def _sums(terms: Terms, frame: Frame, rows: Rows) -> Sums:
    def of_chunk(chunk: Rows, _: Array, terms: Terms, frame: Frame) -> Sums:
        # XLA fuses slices into what reads them, where it would store a transpose.
        chunk = replace(chunk, x=jnp.stack(jnp.unstack(chunk.x, axis=1)).T)
        log_joint = lambda terms: terms.log_joint(terms.observe(chunk), chunk.labels)
        log_prob = lax.reduce(log_joint(terms), np.array(-np.inf, rows.x.dtype), jnp.logaddexp, [0])
        again = log_joint(lax.optimization_barrier(terms))  # Or XLA would store the first.
        weights = jnp.exp(jnp.minimum(again - log_prob[None], 0)) * chunk.counted[None]
        moments = _moments(frame.residuals(chunk.x.T[None]), weights, frame.dense)
        return Sums(moments, (log_prob * chunk.counted).sum())

    return fold_rows(of_chunk, rows, 2 + rows.x.shape[1], given=(terms, frame))


def _moments(d: Float[Array, "k d c"], weights: Float[Array, "k c"], dense: bool) -> Moments:
    """One reduction that merges counts, means and scatters, from those of single rows.

    Plain sums would each read the weights, and XLA would then store those.
    """
    size = d.shape[1]
    (i, j), place = linalg.triangle(size)
    pairs = list(zip(i, j, strict=True)) if dense else [(a, a) for a in range(size)]

    def merge(a: tuple, b: tuple) -> tuple:
        share = safe_divide(b[0], a[0] + b[0])
        gaps = [q - p for p, q in zip(a[1], b[1], strict=True)]
        mean = [p + share * gap for p, gap in zip(a[1], gaps, strict=True)]
        between = (a[0] * share * gaps[i] * gaps[j] for i, j in pairs)
        return a[0] + b[0], mean, [p + q + r for p, q, r in zip(a[2], b[2], between, strict=True)]

    zero = np.zeros((), d.dtype)
    rows = (weights, list(jnp.unstack(d, axis=1)), [jnp.zeros_like(weights)] * len(pairs))
    count, mean, scatter = lax.reduce(rows, (zero, [zero] * size, [zero] * len(pairs)), merge, [1])
    mean, scatter = jnp.stack(mean, 1), jnp.stack(scatter, 1)
    return Moments(count, 0 * mean, scatter[:, place] if dense else scatter).about(-mean)
