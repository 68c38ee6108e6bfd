"""Reads points for a model: by its columns' names, and only if float32 can tell them apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gaussjax.core.arrays import Array, to_host
from gaussjax.core.naming import Names
from gaussjax.core.pytree import is_concrete
from gaussjax.core.status import USE_FLOAT64, Status
from gaussjax.data import columns, inputs
from gaussjax.data.census import refuse

# Rounding blurs a value if it moves it by over this share of a deviation, and blurs a column if it
# does that to over this share of its rows.
BLUR = 0.1

# The rows that are looked at to tell whether float32 would blur a column.
_ROWS_CHECKED = 2048

# Rounding does no harm to a value that is this many times its size from every mean.
_FAR = 1000


def spaced(n: int) -> np.ndarray:
    """The numbers of a few rows, from all over the data."""
    return np.linspace(0, n - 1, min(n, _ROWS_CHECKED)).astype(int)


def is_narrowed(x: Any, dtype: Any) -> bool:
    """Whether `x` is about to lose digits that can still be seen."""
    return (
        isinstance(x, np.ndarray)
        and np.dtype(dtype).itemsize < 8
        and not np.can_cast(x.dtype, dtype)
    )


def rounding_error(x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(x.astype(np.float32) - x.astype(np.float64)), posinf=0)


def require_room(means: Any, variances: Any, dtype: Any, name: str = "mean") -> None:
    """Refuses parameters that this precision would blur. `variances` has one for each column."""
    if not (is_narrowed(means, dtype) and is_concrete(variances)):
        return
    blurred = rounding_error(means) > BLUR * np.asarray(variances, np.float64) ** 0.5
    if blurred.any():
        raise ValueError(
            f"float32 would move {name} by over a tenth of a standard deviation, in column "
            f"{np.nonzero(blurred)[-1][0]}. Subtract an origin first, or {USE_FLOAT64}."
        )


class Space(NamedTuple):
    """What reading points needs to know of a model.

    Attributes:
        like: An array with the model's precision, and its columns on the last axis.
        names: Those of the columns.
        extent: Gives the means, (K, D), if they are known, and the variances within a component.
    """

    like: Array | np.ndarray
    names: Names = None
    extent: Callable[[], tuple[Any, Any]] = lambda: (None, None)

    def block(self, indices: np.ndarray) -> "Space":
        """That of some of the columns."""

        def extent() -> Any:
            return jax.tree.map(lambda a: a[..., indices], self.extent())

        names = columns.subset(self.names, indices)
        return Space(np.empty(len(indices), self.like.dtype), names or (), extent)

    def read(self, x: Any, name: str = "x") -> tuple[Any, np.dtype]:
        """`x` with the columns on its last axis, and the precision to work in."""
        x, size = inputs.numeric(columns.matched(x, self.names, name), name), self.like.shape[-1]
        if size == 1 and x.shape[-1:] != (1,) and x.ndim <= 1:  # There a vector is a column.
            x = x[..., None]
        if x.shape[-1:] != (size,):
            raise ValueError(
                f"{name} has shape {x.shape}, but {size} columns are expected. "
                f"Pass an array of shape (..., {size}), with one point in each row."
            )
        dtype = inputs.float_dtype(x, self.like)
        if is_narrowed(x, dtype) and x.size and is_concrete(self.like):
            self.require_room(inputs.flatten_rows(x), name)
        return x, dtype

    def points(self, x: Any, name: str = "x") -> Array:
        """`read`, on the device."""
        return inputs.to_device(*self.read(x, name))

    def require_room(self, x: Any, name: str) -> None:
        """Refuses rows near the model that float32 would move by much of a deviation."""
        means, variances = self.extent()
        if variances is None:
            return
        x = x[spaced(len(x))]
        error = rounding_error(x)
        blurred = error > BLUR * variances.reshape(-1, x.shape[1]).max(0) ** 0.5
        if means is not None:
            for j in np.flatnonzero(blurred.any(0)):
                gaps = np.abs(x[:, j, None] - means[..., j].ravel())
                blurred[:, j] &= gaps.min(1) < _FAR * error[:, j]
        refuse({Status.LOW_PRECISION: blurred.mean(0) > BLUR}, self.names, name)


def extent_of(means: Any, scale: Any, weights: Any = None) -> tuple[Any, Any]:
    """For `Space.extent`. Of a traced model nothing is known."""
    if not is_concrete((means, scale, weights)):
        return None, None
    means, scale, weights = to_host((means, scale, weights))
    return means, scale.variances if weights is None else (
        weights[..., None] * scale.variances
    ).sum(-2)
