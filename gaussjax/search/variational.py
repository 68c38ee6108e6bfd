"""`fit_variational`, for when K is not known."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.display import is_printable
from gaussjax.core.naming import named
from gaussjax.core.pytree import pytree
from gaussjax.core.status import Status
from gaussjax.data import inputs
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.posterior import Posterior
from gaussjax.distributions.student import StudentMixture
from gaussjax.em.families.variational import Belief, Variational
from gaussjax.search.fit import fit
from gaussjax.search.pruning import FEWEST_ROWS
from gaussjax.search.streamed import fit_stream


@pytree
class VariationalFit:
    """What `fit_variational` returns.

    Attributes:
        mixture: The expected weights, means and precisions. Unused components weigh 0.
        posterior: The law of the parameters, which can be drawn from.
        predictive: The law of a new row, a mixture of Student-t laws.
        lower_bound: On the log-evidence of all the rows, with every constant.
        n_iter: As for `Fit`.
        status: As for `Fit`.
        history: As for `Fit`, of the bound.
    """

    mixture: Mixture
    posterior: Posterior
    predictive: StudentMixture
    lower_bound: Float[Array, ""]
    n_iter: Int[Array, ""]
    status: Int[Array, ""]
    history: Float[Array, " 128"]

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the fit reached its limit."""
        return self.status == int(Status.CONVERGED)

    @property
    def n_used(self) -> Int[Array, ""]:
        """The number of components that hold any rows."""
        return (self.mixture.weights > 0).sum(-1)

    def __repr__(self) -> str:
        if not is_printable(self):
            return f"VariationalFit(mixture={self.mixture!r}, status={self.status!r}, ...)"
        if self.status.ndim:
            return f"Batch of fits, of shape {self.status.shape}: {self.converged.sum()} converged"
        used = np.flatnonzero(self.mixture.weights)
        return (
            f"VariationalFit: {Status(int(self.status)).name}, lower bound {self.lower_bound:.2f}, "
            f"{len(used)} of {self.mixture.n_components} components in use\n"
            f"{self.mixture.map_components(lambda a: a[used])!r}"
        )


def fit_variational(
    key: PRNGKeyArray,
    x: Any,
    max_components: int,
    *,
    weight_prior: str = "dirichlet_process",
    concentration: Any = None,
    prior: NormalInverseWishart | None = None,
    **options: Any,
) -> VariationalFit:
    """Variational Bayes, which leaves empty the components that the rows do not need.

    Args:
        key: A random key.
        x: The rows, (N, D), or a function that yields batches as for `fit_stream`.
        max_components: The most that may be used. Two or three times the likely K is enough.
        weight_prior: "dirichlet_process" or "dirichlet".
        concentration: That of the weights' prior, by default 1 / `max_components`. A larger one
            favours more components.
        prior: That of every component. The default is weak, and follows the data's units.
        **options: Those of `fit`, or of `fit_stream`. `init` skips the search.
    """
    if prior is not None:
        inputs.require_kind(prior, "prior", NormalInverseWishart)
        options["prior"] = MixturePrior.shared(prior)
    if "family" in options:
        raise TypeError("Variational Bayes is for Gaussian components. Leave family= out.")
    k = inputs.count(max_components, "max_components")
    family = weights_prior(weight_prior, concentration, k)
    fitter: Any = fit_stream if callable(x) else fit
    found = fitter(key, x, k, family=family, **options)
    found = control.fetched(found)
    belief: Any = found.mixture
    xp, posterior = namespace(belief.weights), as_posterior(belief)
    weights = xp.where(belief.weights * found.n_rows < FEWEST_ROWS, 0, posterior.weights)
    weights = xp.where(weights.sum() > 0, weights, posterior.weights)
    models = (replace(belief.gaussians(), weights=weights / weights.sum()), posterior)
    run = (found.log_likelihood, found.n_iter, found.status, found.history)
    result = VariationalFit(*models, posterior.predictive(), *run)
    return named(control.delivered(result), belief.columns)


def weights_prior(kind: str, concentration: Any, k: int) -> Variational:
    if kind not in ("dirichlet_process", "dirichlet"):
        raise ValueError(
            f'weight_prior={kind!r} is unknown. Use "dirichlet_process" or "dirichlet".'
        )
    (alpha,) = inputs.parameters(concentration=1 / k if concentration is None else concentration)
    inputs.require_shape(alpha, "concentration", ())
    inputs.require(alpha, lambda a: a > 0, "concentration must be positive. 1 / K is usual.")
    xp = namespace(alpha)
    return Variational(xp.stack([alpha] if kind == "dirichlet" else [1 + 0 * alpha, alpha])[None])


def as_posterior(belief: Belief) -> Posterior:
    tied = belief.structure.shares
    dof = belief.dof * (belief.n_components if tied else 1)
    scale = belief.components.scale.times(dof)
    wishart = NormalInverseWishart(belief.means, belief.mean_count, dof, scale)
    return Posterior(belief.concentration, wishart, tied)
