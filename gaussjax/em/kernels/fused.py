"""For narrow rows on an accelerator, where moving a number costs more than computing it again.

No log-joint is stored. It is found for each row's evidence, and again in the loop that sums it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Float

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array
from gaussjax.core.pytree import take
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, fold_rows
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels import features
from gaussjax.em.kernels.interface import Expectation, Frame, Sums, expectation

# Each component's weighted sum of φ(x − its origin), and the log-likelihood.
Found = tuple[Float[Array, "f k"], Float[Array, ""]]


def suits(terms: Terms, frame: Frame, complete: bool) -> bool:
    """Whether this kernel applies, and its sums fit in a thread's registers."""
    low_rank = terms.scale.rank or frame.probe is not None
    narrow = terms.means.shape[1] <= machine.TINY_ROW
    return terms.is_gaussian and complete and narrow and not low_rank


def expect(terms: Terms, frame: Frame, data: blocks.Data, memory: Any) -> tuple[Expectation, Any]:
    return expectation(blocks.summed(partial(_sums, terms, frame), data), frame), memory


@control.piece(fetch=False, hot=True)
def _sums(terms: Terms, frame: Frame, rows: Rows) -> Sums:
    d = rows.x.shape[1]
    terms_of = partial(features.weighted, frame.dense)

    def of_chunk(chunk: Rows, _: Array, terms: Terms, frame: Frame) -> Found:
        by_xla = partial(_by_reductions, terms_of)
        is_suited = len(chunk) >= machine.HOPPER_ROWS and chunk.labels is None
        if not (is_suited and machine.has_kernels(chunk.x.dtype)):
            return by_xla(terms, frame, chunk)
        from gaussjax.em.kernels import hopper  # Slow to import.

        by_kernel = partial(hopper.narrow_sums, terms_of)
        return lax.platform_dependent(terms, frame, chunk, cuda=by_kernel, default=by_xla)

    sums, log_likelihood = fold_rows(of_chunk, rows, 3 + d, given=(terms, frame))
    return Sums(features.as_moments(sums, d, frame.dense), log_likelihood)


def _by_reductions(terms_of: Callable, terms: Terms, frame: Frame, chunk: Rows) -> Found:
    # XLA fuses slices into what reads them, where it would store a transpose.
    chunk = replace(chunk, x=jnp.stack(jnp.unstack(chunk.x, axis=1)).T)
    k, zero = len(terms.means), np.zeros((), chunk.x.dtype)

    def log_joint(first: int = 0, count: int = k) -> Float[Array, "count c"]:
        """Found anew each time. Without the barrier XLA would share the work, and so store it."""
        own = take(lax.optimization_barrier(terms), slice(first, first + count))
        labels = chunk.labels
        if labels is not None:  # Those of other components point past these.
            labels = jnp.where(labels < 0, -1, (labels - first) % k)
        return own.log_joint(own.observe(chunk), labels)

    if k <= machine.SHORT_AXIS:
        peak = reduce(jnp.maximum, (log_joint(i, 1)[0] for i in range(k)))
        evidence = sum(jnp.exp(_below(log_joint(i, 1)[0], peak)) for i in range(k))
    else:
        each, first = log_joint(), (np.array(np.finfo(zero.dtype).min), zero)
        peak, evidence = lax.reduce((each, jnp.ones_like(each)), first, _add_exponentials, [0])
    gap = _below(log_joint(), peak[None])
    weights = jnp.exp(gap) * (chunk.counted / evidence)[None]
    columns = list(jnp.unstack(frame.residuals(chunk.x.T[None]), axis=1))

    # A state is a row and some sums. Were each sum to read the weights, XLA would store those.
    settle = lambda state: optax.tree.add(terms_of(*state[:2]), state[2])
    blank = [zero] * len(columns)
    merge = lambda a, b: (zero, blank, optax.tree.add(settle(a), settle(b)))
    nothing = terms_of(zero, blank)
    rows = (weights, columns, [jnp.zeros_like(weights)] * len(nothing))
    sums = settle(lax.reduce(rows, (zero, blank, nothing), merge, [1]))
    return jnp.stack(sums), ((peak + jnp.log(evidence)) * chunk.counted).sum()


def _below(log_joint: Array, peak: Array) -> Array:
    """Their difference. What was found twice may differ by its rounding, which is no difference."""
    gap = log_joint - peak
    return jnp.where(gap > -4 * jnp.finfo(gap.dtype).eps * abs(peak), 0, gap)


def _add_exponentials(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each is a peak p and a sum s, and stands for s · exp(p)."""
    smaller = jnp.exp(-abs(a[0] - b[0]))
    total = jnp.where(a[0] > b[0], a[1] + smaller * b[1], b[1] + smaller * a[1])
    return jnp.maximum(a[0], b[0]), total
