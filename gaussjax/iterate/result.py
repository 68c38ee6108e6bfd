"""What a fit returns."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from gaussjax.core.arrays import Array, namespace, to_host
from gaussjax.core.display import is_printable
from gaussjax.core.pytree import pytree
from gaussjax.core.status import Status
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture

# A variance this many times under its column's is worth pointing out.
_THIN = 100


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
        penalty = self.n_parameters.astype(self.n_rows.dtype) * namespace(self.n_rows).log(
            self.n_rows
        )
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
        self.mixture.require_gaussian("fit.gaussian")
        axis = self.status.ndim
        return jax.tree.map(lambda a: a.squeeze(axis), self.mixture.components)

    @property
    def message(self) -> str:
        """How one fit ended, and the remedy. After a collapse it names the columns at fault."""
        status = Status(int(self.status))
        everyone = np.ones(self.mixture.n_components, bool)
        return status.message + (self._thinnest(everyone) if status == Status.COLLAPSED else "")

    def _thinnest(self, which: Any) -> str:
        """Names the columns along which these components are far thinner than the whole mixture."""
        m = to_host(self.mixture.gaussians())
        overall = m.shares @ (m.components.scale.variances + (m.means - m.mean) ** 2)
        thinness = (m.components.scale.precisions * overall)[np.asarray(which)].max(0)
        thin = np.flatnonzero(thinness >= max(thinness.max() / 100, _THIN)).tolist()
        names = ", ".join(repr(m.columns[j] if m.columns else j) for j in thin[:5])
        return f" The thinnest direction lies in column {names}." if thin else ""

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
            lines.append(self.message)
        if self.floored.any():
            lines.append(
                f"Floored components: {np.flatnonzero(self.floored).tolist()}."
                + self._thinnest(self.floored)
            )
        return "\n".join([*lines, repr(self.mixture)])
