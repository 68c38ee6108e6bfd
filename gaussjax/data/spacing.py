"""How far apart the values of each column lie. These measures follow a column's own units."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gaussjax.core.arrays import Array, namespace


class Spacing(NamedTuple):
    """Of each column, with NaN skipped."""

    ordered: Float[Array, "d n"]  # The values.
    gaps: Float[Array, "d n"]  # From each to the next.
    n_gaps: Float[Array, " d"]  # Those between distinct values.
    median_gap: Float[Array, " d"]
    short_gap: Float[Array, " d"]  # The lower quartile. On a grid with holes, it is still the step.

    @staticmethod
    def of(x: Float[Array, "n d"]) -> "Spacing":
        xp = namespace(x)
        ordered = xp.sort(x.T, axis=1)
        gaps = xp.diff(ordered, axis=1, append=xp.full_like(ordered[:, :1], np.nan))
        count = (gaps > 0).sum(1, keepdims=True, dtype=np.int32)
        by_size = xp.sort(xp.where(gaps > 0, gaps, np.inf), axis=1)
        ranks = xp.maximum(count - 1, 0) // np.array([[2, 4]], np.int32)
        quantiles = xp.where(count > 0, xp.take_along_axis(by_size, ranks, axis=1), 0)
        return Spacing(ordered, gaps, count[:, 0].astype(x.dtype), *quantiles.T)

    @property
    def spread(self) -> Float[Array, " d"]:
        """Near the deviation of one cluster, and a few times that for a few.

        Unlike the overall deviation it does not grow with the distance between the clusters, nor
        for outliers or repeats.
        """
        return self.median_gap * (self.n_gaps + 1) / 3


def local_spread(x: Float[Array, "n d"]) -> Float[Array, " d"]:
    return Spacing.of(x).spread
