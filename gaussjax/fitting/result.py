"""What a fit returns."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gaussjax.core.display import is_printable
from gaussjax.core.inputs import USE_FLOAT64
from gaussjax.core.pytree import pytree
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture

HISTORY = 128
RUNNING = -1  # In place of a status, until there is one.


class Status(enum.IntEnum):
    """How a fit ended. `Status(int(fit.status)).message` gives the cause and the remedy.

    From `TOO_FEW_ROWS` on, the input is at fault. Outside `jit` those are raised as errors.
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

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The estimated distance to the limit is under tol.",
    Status.MAX_ITER: "The steps ran out before convergence. Raise max_iter.",
    Status.COLLAPSED: "A component emptied, or shrank onto too few distinct rows. Use fewer "
    "components, a simpler covariance or a prior, and fit in place of run_em.",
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
}


def first_flagged(flags: dict[Status, Array]) -> Int[Array, ""]:
    """The first status that has any flag set, or `RUNNING`."""
    status = jnp.int32(RUNNING)
    for code, flag in reversed(flags.items()):
        status = jnp.where(flag.any(), int(code), status)
    return status


@pytree
class Fit:
    """A fitted mixture, and how it came about.

    Attributes:
        mixture: The model. After a failure, the last finite one.
        log_likelihood: Of that model, summed over rows. NaN if the input was at fault.
        n_iter: The steps that led to it, each one pass over the data.
        status: A `Status`, as an integer array.
        floored: Which components have a spread that the floor set, and not the data.
        n_rows: The total weight of the rows.
        n_parameters: The free parameters, without those that were frozen.
        history: The log-likelihood at the start and after each of the first 127 steps, with the
            final value repeated to the end. It falls only where `fit` restarted a component, and
            carries no gradient.
    """

    mixture: Mixture
    log_likelihood: Float[Array, ""]
    n_iter: Int[Array, ""]
    status: Int[Array, ""]
    floored: Bool[Array, " k"]
    n_rows: Float[Array, ""]
    n_parameters: Int[Array, ""]
    history: Float[Array, " 128"]

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the fit reached its limit."""
        return self.status == int(Status.CONVERGED)

    @property
    def bic(self) -> Float[Array, ""]:
        """−2 ℓ + p ln N. Lower is better."""
        penalty = self.n_parameters.astype(self.n_rows.dtype) * jnp.log(self.n_rows)
        return -2 * self.log_likelihood + penalty

    @property
    def aic(self) -> Float[Array, ""]:
        """−2 ℓ + 2 p. Lower is better."""
        return -2 * self.log_likelihood + 2 * self.n_parameters.astype(self.n_rows.dtype)

    @property
    def gaussian(self) -> Gaussian:
        """The model, if it has one component."""
        if self.mixture.n_components != 1:
            raise ValueError("This fit has several components. Use fit.mixture.component(k).")
        axis = self.status.ndim
        return jax.tree.map(lambda a: a.squeeze(axis), self.mixture.components)

    def __repr__(self) -> str:
        if not is_printable(self):
            return f"Fit(mixture={self.mixture!r}, status={self.status!r}, ...)"
        if self.status.ndim:
            return f"Batch of fits, of shape {self.status.shape}: {self.converged.sum()} converged"
        status = Status(int(self.status))
        lines = [
            f"Fit: {status.name} after {self.n_iter} step{'s' * int(self.n_iter != 1)}, "
            f"log-likelihood {self.log_likelihood:.2f}, BIC {self.bic:.2f}"
        ]
        if status != Status.CONVERGED:
            lines.append(status.message)
        if self.floored.any():
            lines.append(f"Floored components: {jnp.flatnonzero(self.floored).tolist()}")
        return "\n".join([*lines, repr(self.mixture)])
