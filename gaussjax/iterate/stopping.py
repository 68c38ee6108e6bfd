"""When to stop: how far an iteration still is from its limit, judged by the steps that it takes."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import is_concrete, pytree, static
from gaussjax.data import inputs

# Fast modes hide slow ones at first, and rounding hides the rate at the end. So the steps still to
# come are taken to be at least this many, and as many again as it took to get here.
LEAST_HORIZON = 20.0


def default_tol(dtype: Any) -> float:
    """In standard deviations: far inside any statistical error, and clear of the rounding."""
    return 3e-4 if np.finfo(dtype).bits < 64 else 1e-6


@pytree
class Stopping:
    """When to stop. Only `accelerate` is static, so new values of the rest compile nothing.

    Attributes:
        max_iter: The most steps.
        tol: Zero runs on to `max_iter`, and still reports then whether the limit was met.
        by_gain: Whether `tol` bounds one step's gain for each row, and not the distance to go.
        to_beat: A run also stops once it has no hope of reaching this objective.
    """

    max_iter: Int[Array, ""]
    tol: Float[Array, ""]
    by_gain: Bool[Array, ""]
    to_beat: Float[Array, ""]
    accelerate: bool = static(default=False)

    @staticmethod
    def of(
        max_iter: Any, tol: Any, dtype: Any, accelerate: bool = False, criterion: str = "distance"
    ) -> "Stopping":
        if criterion not in ("distance", "likelihood"):
            raise ValueError(f'criterion={criterion!r} is unknown. Use "distance" or "likelihood".')
        tol = default_tol(dtype) if tol is None else tol
        max_iter, tol = inputs.parameters(max_iter=max_iter, tol=tol)
        inputs.require(max_iter, lambda n: n >= 0, "max_iter is negative. Use 0 or more.")
        inputs.require(tol, lambda t: t >= 0, "tol is negative. Use 0 or more.")
        if is_concrete(max_iter):
            max_iter = np.asarray(min(float(max_iter), 2**30))
        by_gain = criterion == "likelihood"
        settings = (max_iter.astype(np.int32), inputs.converted(tol, dtype), np.bool_(by_gain))
        return Stopping(*settings, np.asarray(-np.inf, dtype), accelerate and not by_gain)

    def is_met(self, distance: Array, gain_per_row: Array, last_pass: Array) -> Bool[Array, ""]:
        xp = namespace(distance)
        near = xp.where(
            self.tol > 0,
            distance <= self.tol,
            last_pass & (distance <= default_tol(distance.dtype)),
        )
        return xp.where(self.by_gain, abs(gain_per_row) < self.tol, near)

    def is_hopeless(self, objective: Array, gain: Array, n_passes: Array) -> Bool[Array, ""]:
        """Whether it would fall short even if every step to come gained as much as the last."""
        return self.to_beat - objective > abs(gain) * (self.max_iter - n_passes).astype(gain.dtype)


def compare(move: Float[Array, " p"], last: Float[Array, " p"]) -> Float[Array, " 4"]:
    """The squared lengths of two successive steps and of their difference, and their product."""
    products = (move * move, last * last, (move - last) ** 2, move * last)
    return namespace(move, last).stack(products).sum(1)


def steps_to_go(compared: Float[Array, " 4"]) -> Float[Array, ""]:
    """Steps that shrink by ρ have 1 / (1 − ρ) times their length still to go."""
    return safe_divide(compared[1] ** 0.5, compared[2] ** 0.5)


def distance_to_limit(
    compared: Float[Array, " 4"], successive: Array, horizon: Array, rounding: Array
) -> Float[Array, ""]:
    """Infinite unless two successive steps show that they shrink."""
    xp, size = namespace(compared), compared[0] ** 0.5
    distance = size * xp.maximum(steps_to_go(compared), horizon)
    distance = xp.where(successive & (compared[0] <= compared[1]), distance, np.inf)
    # Real steps keep their direction. Small ones that turn back are rounding, and the limit is met.
    turned = successive & (compared[3] <= 0) & (size <= rounding)
    return xp.where(turned | (size == 0), 0, distance)
