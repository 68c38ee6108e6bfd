"""One look at every row before a fit, to find what would make it meaningless."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gaussjax.core import linalg
from gaussjax.core.batching import in_blocks
from gaussjax.core.devices import compiled
from gaussjax.core.pytree import pytree
from gaussjax.core.rows import Rows, fold_rows
from gaussjax.fitting.result import Status

# A column narrower than this many rounding steps has lost its shape.
_FEWEST_STEPS = 16


@pytree
class Census:
    """Facts about the rows that count: those of positive weight that are not wholly empty."""

    n_rows: Float[Array, ""]
    weight: Float[Array, ""]
    seen: Bool[Array, " d"]  # Whether the column holds any value.
    low: Float[Array, " d"]
    high: Float[Array, " d"]
    top_label: Int[Array, ""]
    has_nan: Bool[Array, ""]
    bad_weight: Bool[Array, ""]
    bad_noise: Bool[Array, ""]
    bad_label: Bool[Array, ""]

    def merge(self, other: "Census") -> "Census":
        def extreme(pick: Callable, a: Array, b: Array) -> Array:
            return jnp.where(self.seen & other.seen, pick(a, b), jnp.where(self.seen, a, b))

        return replace(
            jax.tree.map(jnp.maximum, self, other),
            n_rows=self.n_rows + other.n_rows,
            weight=self.weight + other.weight,
            low=extreme(jnp.minimum, self.low, other.low),
            high=extreme(jnp.maximum, self.high, other.high),
        )

    def faults(
        self, k: Array | int, fewest_rows: Array | int, missing: bool
    ) -> dict[Status, Array]:
        """Each fault's flag, or flags by column, with the one to report first."""
        limits = np.finfo(self.low.dtype)  # All of this runs on the host too, without compiling.
        width, size = self.high - self.low, abs(self.low).clip(abs(self.high))
        varies = self.seen & (width > 0)
        coarse = varies & (width < _FEWEST_STEPS * limits.eps * size) & (limits.bits < 64)
        extreme = (width > limits.max**0.5 / 4) | (width < limits.tiny**0.5 * 1e4)
        return {
            Status.INVALID_WEIGHT: self.bad_weight,
            Status.INFINITE_VALUE: self.seen & (size == np.inf),
            Status.MISSING_VALUE: self.has_nan & (not missing),
            Status.TOO_FEW_ROWS: self.n_rows.astype(np.int32) < fewest_rows,
            Status.EMPTY_COLUMN: ~self.seen & (self.n_rows > 0),
            Status.LOW_PRECISION: coarse,
            Status.OUT_OF_RANGE: varies & extreme,
            Status.INVALID_NOISE: self.bad_noise,
            Status.INVALID_LABEL: self.bad_label | (self.top_label >= k),
        }


@compiled()
def take_census(rows: Rows) -> Census:
    def count(chunk: Rows, _: Array) -> Census:
        x, weights = chunk.x.T, chunk.counted
        seen = ~jnp.isnan(x) & (weights != 0)[None]
        live = seen.any(0)
        labels = jnp.zeros(1, jnp.int32) if chunk.labels is None else chunk.labels
        return Census(
            n_rows=live.astype(x.dtype).sum(),
            weight=jnp.where(live, weights, 0).sum(),
            seen=seen.any(1),
            low=jnp.where(seen, x, jnp.inf).min(1),
            high=jnp.where(seen, x, -jnp.inf).max(1),
            top_label=labels.max(),
            has_nan=(jnp.isnan(x) & (weights != 0)[None]).any(),
            bad_weight=~((weights >= 0) & (weights < jnp.inf)).all(),
            bad_noise=_bad_noise(chunk.noise, seen.T),
            bad_label=labels.min() < -1,
        )

    rows = jax.lax.stop_gradient(replace(rows, missing=False))
    floats = 4 * rows.x.shape[1]
    walk = lambda rows: fold_rows(count, rows, floats, Census.merge)
    return in_blocks(walk, floats * min(len(rows), 4096))(rows)


def _bad_noise(noise: Array | None, seen: Bool[Array, "c d"]) -> Bool[Array, ""]:
    if noise is None:
        return jnp.array(False)
    if noise.ndim == 2:
        return (seen & ~((noise >= 0) & (noise < jnp.inf))).any()
    noise = jnp.where(seen[:, None] & seen[..., None], noise, 0)
    variances = linalg.diagonal(noise)
    spread = jnp.sqrt(jnp.where(variances == 0, 1, variances))
    unit = noise / spread[:, None] / spread[..., None]
    definite = jnp.isfinite(linalg.cholesky(unit + 1e-3 * linalg.identity_like(unit)))
    return ~(definite & (jnp.abs(unit - unit.mT) < 1e-3)).all()


def refuse(faults: dict[Status, Array], names: list | None) -> None:
    """Raises for the first fault, and names its columns."""
    for status, flag in faults.items():
        if flag.any():
            columns = [names[j] if names else j for j in np.flatnonzero(flag).tolist()]
            place = f" See column {', '.join(map(repr, columns[:5]))}." if flag.ndim else ""
            raise ValueError(status.message + place)
