"""Measures the resolution of each column, under which no component may shrink.

A value that has been rounded stands for its whole cell, and so has the variance width² / 12.
Otherwise a component could gain without end by shrinking onto a flag, a count or a run of zeros.
"""

import numpy as np
from jaxtyping import Float

from gaussjax.core import control, linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.data.census import Census
from gaussjax.data.rows import Rows
from gaussjax.data.spacing import Spacing
from gaussjax.em.floor import LEAST, Floor
from gaussjax.em.request import Request

# Gaps that agree this well are the same step of a grid.
_SAME_GAP = 0.01

# A tie is looked for at this many quantiles, and counts if it holds one row in this many.
_QUANTILES = 16


def measure(sample: Rows, census: Census, request: Request) -> Floor:
    xp, weights = namespace(sample.x), sample.counted
    x = xp.where(weights[:, None] > 0, sample.x, np.nan)
    spacing, width = Spacing.of(x), census.high - census.low
    # Where the sample shows only one value, the step is to the others, or else to zero.
    token = census.widths
    if request.structure.mixes_units:  # There a constant column must not widen the others.
        token = xp.where(width > 0, width, LEAST * xp.where(width > 0, width, token.max()).min())
    limits = np.finfo(x.dtype)
    token, varies = (
        token.clip(float(limits.tiny) ** 0.4, float(limits.max) ** 0.45),
        spacing.n_gaps > 0,
    )
    spread = xp.where(varies, spacing.spread, token)

    n_distinct = _distinct_rows(x / spread[None]) if x.shape[1] > 1 else weights.sum()
    regular = (
        abs(spacing.gaps - spacing.median_gap[:, None]) <= _SAME_GAP * spacing.median_gap[:, None]
    )
    on_grid = (2 * (spacing.n_gaps + 1) <= n_distinct) | (
        2 * regular.sum(1).astype(x.dtype) > spacing.n_gaps
    )
    step = xp.where(varies, xp.where(on_grid, spacing.short_gap, 0), token)

    # A tie among values that are otherwise all different is as wide as its rows would be if they
    # were spaced like the rest. On a grid it has no more than its cell.
    tie, share = _heaviest_value(x, weights, spacing)
    novelty = xp.minimum(safe_divide(spacing.n_gaps, n_distinct * (1 - share)), 1)
    tie_width = 3 * spread * xp.maximum(share - 1 / (spacing.n_gaps + 1), 0) * novelty

    # Nor can it stand for more than half of all that the column varies by.
    shares, apart = safe_divide(weights, weights.sum()), xp.nan_to_num(x - tie[None])
    variance = linalg.matvec(((apart - linalg.matvec(apart.T, shares)[None]) ** 2).T, shares)
    at_tie = xp.where(share * _QUANTILES >= 1, xp.minimum(tie_width**2 / 12, variance / 2), 0)
    if request.component_prior is not None:  # The prior knows the scale, however few the rows.
        known = request.component_prior.mode().variance ** 0.5
        spread, step = xp.where(known > 0, known, spread[None]).min(0), xp.where(varies, step, 0)
    return Floor(spread, step**2 / 12, tie, at_tie)


def _distinct_rows(x: Float[Array, "n d"]) -> Float[Array, ""]:
    """Rows that differ all but surely differ along a direction in general position."""
    xp, direction = namespace(x), np.sqrt(np.arange(2, x.shape[1] + 2)).astype(x.dtype)
    along = xp.sort((xp.nan_to_num(x) * direction[None]).sum(1))
    return 1 + (xp.diff(along) > 0).sum().astype(x.dtype)


def _heaviest_value(
    x: Float[Array, "n d"], weights: Float[Array, " n"], spacing: Spacing
) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """The value that holds most of each column's weight, and its share."""
    xp, columns = namespace(x), x.T.copy()
    observed = ~xp.isnan(columns)
    last = xp.maximum(observed.sum(1, keepdims=True, dtype=np.int32) - 1, 0)
    ranks = last * np.arange(_QUANTILES + 1, dtype=np.int32)[None] // _QUANTILES
    candidates = xp.hstack(
        [xp.take_along_axis(spacing.ordered, ranks, 1), x[weights.argmax()][:, None]]
    )

    def consider(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        held = linalg.matvec((columns == candidates[:, i, None]).astype(x.dtype), weights)
        return xp.where(held > best[1], candidates[:, i], best[0]), xp.maximum(held, best[1])

    nothing = xp.zeros(len(columns), x.dtype)
    value, held = control.fori_loop(candidates.shape[1], consider, (nothing, nothing))
    return value, safe_divide(held, linalg.matvec(observed.astype(x.dtype), weights))
