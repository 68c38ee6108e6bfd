"""The kernel that takes anything: every component measures every row from its own origin."""

from typing import Any

from gaussjax.core import control
from gaussjax.core.arrays import Array
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, fold_rows
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels.interface import Expectation, Frame, Sums, assign, expectation


def expect(terms: Terms, frame: Frame, data: blocks.Data, memory: Any) -> tuple[Expectation, Any]:
    sums = blocks.merged(blocks.each(lambda block: _sums(terms, frame, block), data))
    return expectation(sums, frame), memory


@control.piece(fetch=False, hot=True)
def _sums(terms: Terms, frame: Frame, rows: Rows) -> Sums:
    observe, floats = terms.observer(rows)

    def of_chunk(chunk: Rows, _: Array) -> Sums:
        observed = observe(chunk)
        weights, log_likelihood = assign(terms.log_joint(observed), chunk)
        uncertainty = observed.uncertainty(weights) if observed.uncertainty else None
        return Sums(frame.moments(observed.expected, weights), log_likelihood, uncertainty)

    on_cpu, on_accelerator = floats if isinstance(floats, tuple) else (floats, floats)
    residuals = 3 * terms.means.size
    stored = frame.dense or frame.probe is not None  # A product reads them, so they cannot fuse.
    return fold_rows(
        of_chunk, rows, (max(on_cpu, residuals), max(on_accelerator, residuals * stored))
    )
