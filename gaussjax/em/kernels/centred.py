"""The kernel that takes anything: every component measures every row from its own origin."""

import math
from functools import partial
from typing import Any

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, fold_rows
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels.interface import Expectation, Frame, Sums, assign, expectation


def expect(terms: Terms, frame: Frame, data: blocks.Data, memory: Any) -> tuple[Expectation, Any]:
    return expectation(blocks.summed(partial(_sums, terms, frame), data), frame), memory


@control.piece(fetch=False, hot=True)
def _sums(terms: Terms, frame: Frame, rows: Rows) -> Sums:
    def of_chunk(chunk: Rows, _: Array, terms: Terms, frame: Frame) -> Sums:
        observed = terms.observe(chunk)
        shares, log_likelihood = assign(terms.log_joint(observed), chunk)
        weights, tallies = terms.weigh(observed, shares)
        own = slice(len(weights))  # A background is not among them.
        uncertainty = observed.uncertainty(shares[own]) if observed.uncertainty else None
        moments = frame.moments(observed.expected[own], weights)
        return Sums(moments, log_likelihood, uncertainty, tallies)

    on_cpu, on_accelerator = terms.floats(rows)
    residuals = 3 * terms.means.size
    stored = frame.dense or frame.probe is not None  # A product reads them, so they cannot fuse.
    return fold_rows(
        of_chunk,
        rows,
        (max(on_cpu, residuals), max(on_accelerator, residuals * stored)),
        given=(terms, frame),
        widest=math.inf,  # Every component reads every column.
        on_cpu=machine.CPU if rows.length is None else machine.ONE_CORE,
    )
