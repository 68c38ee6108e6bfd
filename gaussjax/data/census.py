"""One look at every row before a fit, to find what would make it meaningless."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from gaussjax.core import linalg, machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.pytree import pytree
from gaussjax.core.status import Status
from gaussjax.data import blocks
from gaussjax.data.rows import Rows

# A column narrower than this many rounding steps has lost its shape.
_FEWEST_STEPS = 16

# A noise matrix may miss being symmetric and semi-definite by this share of its variances.
_NOISE_SLACK = 1e-3


@pytree
class Census:
    """Facts about the rows that count: those of positive weight that are not wholly empty."""

    n_rows: Float[Array, ""]
    weight: Float[Array, ""]
    observed: Bool[Array, " d"]  # Whether the column holds any value.
    low: Float[Array, " d"]
    high: Float[Array, " d"]
    top_label: Int[Array, ""]
    has_nan: Bool[Array, ""]
    bad_weight: Bool[Array, ""]
    bad_noise: Bool[Array, ""]
    bad_label: Bool[Array, ""]

    def merge(self, other: "Census") -> "Census":
        xp, both = namespace(self.low), self.observed & other.observed

        def extreme(pick: Callable, a: Array, b: Array) -> Array:
            return xp.where(both, pick(a, b), xp.where(self.observed, a, b))

        return replace(
            jax.tree.map(xp.maximum, self, other),
            n_rows=self.n_rows + other.n_rows,
            weight=self.weight + other.weight,
            low=extreme(xp.minimum, self.low, other.low),
            high=extreme(xp.maximum, self.high, other.high),
        )

    @property
    def widths(self) -> Float[Array, " d"]:
        """The range of each column. A constant one is taken to reach to zero, or else to one."""
        xp, width = namespace(self.low), self.high - self.low
        return xp.where(width > 0, width, xp.where(self.low != 0, abs(self.low), 1))

    def faults(self, k: Any, fewest_rows: Any, missing: bool) -> dict[Status, Array]:
        """Each fault's flag, or flags by column, with the one to report first."""
        limits = np.finfo(self.low.dtype)
        width, size = self.high - self.low, abs(self.low).clip(abs(self.high))
        varies = self.observed & (width > 0)
        coarse = varies & (width < _FEWEST_STEPS * limits.eps * size) & (limits.bits < 64)
        extreme = (width > limits.max**0.5 / 4) | (width < limits.tiny**0.5 * 1e4)
        return {
            Status.INVALID_WEIGHT: self.bad_weight,
            Status.INFINITE_VALUE: self.observed & (size == np.inf),
            Status.MISSING_VALUE: self.has_nan & (not missing),
            Status.TOO_FEW_ROWS: self.n_rows.clip(max=2**30).astype(np.int32) < fewest_rows,
            Status.EMPTY_COLUMN: ~self.observed & (self.n_rows > 0),
            Status.LOW_PRECISION: coarse,
            Status.OUT_OF_RANGE: varies & extreme,
            Status.INVALID_NOISE: self.bad_noise,
            Status.INVALID_LABEL: self.bad_label | (self.top_label >= k),
        }


def take_census(data: blocks.Data) -> Census:
    return blocks.survey(count, data, Census.merge)


def count(chunk: Rows, _first_row: Any = 0) -> Census:
    xp, x = namespace(chunk.x), chunk.x
    alike = chunk.complete and chunk.weights is None and chunk.length is None
    weights = xp.ones(1, x.dtype) if alike else replace(chunk, missing=False).counted
    stands_for = len(x) if alike else 1  # The rows behind each of those.
    live, bad_noise = weights != 0, np.False_
    if chunk.missing or chunk.noise is not None:
        cells = ~xp.isnan(x) & live[:, None]
        has_nan = (xp.isnan(x) & live[:, None]).any()
        low, high = _extremes(x, cells)
        live, bad_noise = cells.any(1), _bad_noise(chunk.noise, cells)
    else:  # One look is enough, since the extremes show any NaN.
        low, high = _extremes(x, None if xp is np and live.all() else live[:, None])
        has_nan = xp.isnan(low).any()
    labels = xp.zeros(1, np.int32) if chunk.labels is None else xp.where(live, chunk.labels, -1)
    return Census(
        n_rows=xp.asarray(xp.count_nonzero(live)).astype(x.dtype) * stands_for,
        weight=(weights * live.astype(x.dtype)).sum() * stands_for,
        observed=low <= high,
        low=low,
        high=high,
        top_label=labels.max(),
        has_nan=has_nan,
        bad_weight=~((weights.min() >= 0) & (weights.max() < xp.inf)),
        bad_noise=bad_noise,
        bad_label=labels.min() < -1,
    )


def _extremes(x: Float[Array, "n d"], cells: Array | None) -> tuple[Array, Array]:
    xp = namespace(x)
    among = lambda otherwise: x if cells is None else xp.where(cells, x, otherwise)
    return _by_column(xp.min, among(np.inf)), _by_column(xp.max, among(-np.inf))


def _by_column(extreme: Callable, x: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Narrow rows are laid side by side first, or most of the vector lanes would be idle."""
    (n, d), xp = x.shape, namespace(x)
    side = max(min(machine.SIDE_BY_SIDE[xp is not np] // d, n), 1)
    even = n - n % side

    def side_by_side() -> Array:
        folded = extreme(x[:even].reshape(-1, side * d), axis=0).reshape(side, d)
        return extreme(xp.concatenate([folded, x[even:]]), axis=0)

    if xp is np:
        return side_by_side()
    return jax.lax.platform_dependent(cpu=side_by_side, default=lambda: extreme(x, axis=0))


def _bad_noise(noise: Array | None, cells: Bool[Array, "c d"]) -> Bool[Array, ""]:
    xp = namespace(cells)
    if noise is None:
        return xp.asarray(False)
    if noise.ndim == 2:
        return (cells & ~((noise >= 0) & (noise < xp.inf))).any()
    noise = xp.where(cells[:, None] & cells[..., None], noise, 0)
    variances = linalg.diagonal(noise)
    spread = xp.sqrt(xp.where(variances == 0, 1, variances))
    unit = noise / spread[:, None] / spread[..., None]
    definite = linalg.is_definite(unit + _NOISE_SLACK * linalg.identity_like(unit)).all()
    return ~(definite & (xp.abs(unit - unit.mT) < _NOISE_SLACK).all())


def refuse(faults: dict[Status, Array], names: Sequence | None, name: str = "x") -> None:
    """Raises for the first fault, and names its columns."""
    for status, flag in faults.items():
        if flag.any():
            columns = [names[j] if names else j for j in np.flatnonzero(flag).tolist()]
            place = f" See column {', '.join(map(repr, columns[:5]))}." if flag.ndim else ""
            raise ValueError(status.message.replace(" x ", f" {name} ") + place)
