"""How a fit can end, each way with its cause and remedy."""

import enum
import operator
from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from gaussjax.core.arrays import Array, namespace

RUNNING = -1  # In place of a status, until there is one.
USE_FLOAT64 = 'use float64, by calling jax.config.update("jax_enable_x64", True) at start-up'


class Status(enum.IntEnum):
    """How a fit ended. `Status(int(fit.status)).message` gives the cause and the remedy.

    Outside `jit`, a status that `blames_input` is raised as an error. The numbers are saved in
    files, and their order means nothing.
    """

    CONVERGED = 0
    MAX_ITER = 1
    COLLAPSED = 2
    STALLED = 3
    TOO_FEW_ROWS = 4
    INFINITE_VALUE = 5
    MISSING_VALUE = 6
    EMPTY_COLUMN = 7
    LOW_PRECISION = 8
    OUT_OF_RANGE = 9
    INVALID_WEIGHT = 10
    INVALID_NOISE = 11
    INVALID_LABEL = 12
    INVALID_START = 13
    STEPPED = 14

    @property
    def message(self) -> str:
        """The cause, and the remedy."""
        return _MESSAGES[self]

    @property
    def is_sound(self) -> bool:
        """Whether the model is one that EM reached with nothing going wrong."""
        return bool(is_sound(np.int32(self)))

    @property
    def blames_input(self) -> bool:
        """Whether the rows or the start allowed no fit."""
        return bool(blames_input(np.int32(self)))


_MESSAGES = {
    Status.CONVERGED: "The estimated distance to the limit is under tol.",
    Status.MAX_ITER: "The steps ran out before convergence. Raise max_iter.",
    Status.COLLAPSED: "A component emptied, came to equal another, or shrank onto too few distinct "
    "rows. Use fewer components, a simpler covariance or a prior.",
    Status.STALLED: "The optimiser found no better point. Continue with run_em, or in float64.",
    Status.TOO_FEW_ROWS: "There are no rows of positive weight, or fewer than components. Pass "
    "more rows, or ask for fewer components.",
    Status.INFINITE_VALUE: "x holds an infinity. Drop its row, or mark it missing with NaN.",
    Status.MISSING_VALUE: "x holds NaN. Pass missing=True to integrate it out, or give its row "
    "zero weight.",
    Status.EMPTY_COLUMN: "A column of x is all NaN. Drop it.",
    Status.LOW_PRECISION: "A column of x is only a few rounding steps wide in float32. Subtract "
    f"its mean before it is rounded, drop it if it should be constant, or {USE_FLOAT64}.",
    Status.OUT_OF_RANGE: "A column of x is too large or too small for its variance to be held. "
    f"Rescale it, or {USE_FLOAT64}.",
    Status.INVALID_WEIGHT: "sample_weight is negative, infinite or NaN. Use finite weights of 0 "
    "or more.",
    Status.INVALID_NOISE: "noise is not a valid covariance. Pass finite variances of 0 or more, "
    "or symmetric positive semi-definite matrices.",
    Status.INVALID_LABEL: "A label is out of range. Use 0 to K - 1, and -1 for unknown.",
    Status.INVALID_START: "The start is not finite, has a covariance that is not positive "
    "definite, or gives a row no probability. Build it outside jit to see which.",
    Status.STEPPED: "One step was taken.",
}


def is_among(status: Array, *codes: int) -> Bool[Array, "..."]:
    return reduce(operator.or_, (status == int(code) for code in codes))


def is_sound(status: Array) -> Bool[Array, "..."]:
    return is_among(status, Status.CONVERGED, Status.MAX_ITER, Status.STEPPED)


def blames_input(status: Array) -> Bool[Array, "..."]:
    return ~is_sound(status) & ~is_among(status, RUNNING, Status.COLLAPSED, Status.STALLED)


def first_flagged(flags: dict[Status, Any], otherwise: Any = RUNNING) -> Int[Array, ""]:
    """The first status that has any flag set."""
    xp = namespace(*flags.values(), otherwise)
    status = xp.asarray(otherwise, np.int32)
    for code, flag in reversed(flags.items()):
        status = xp.where(xp.any(flag), np.int32(code), status)
    return status[()]
