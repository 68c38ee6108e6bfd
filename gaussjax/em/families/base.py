"""What a family of mixtures must say, for the one pass, loop and search to fit it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.pytree import leading, pytree, static
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.log_joint import Terms
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.floor import Floor
from gaussjax.em.maximisation import maximise
from gaussjax.em.request import Request

# A component lighter than this is gauged as if it had this weight.
_LIGHTEST = 1e-6


@dataclass(frozen=True)
class Family:
    """Gaussian mixtures. Another family overrides what it does differently."""

    def terms(self, model: Any, setup: "Setup") -> Terms:
        """Those of the log-joint that the E-step uses."""
        return model.terms()

    def maximise(
        self, statistics: Statistics, setup: "Setup", previous: Any, whitening: linalg.Square | None
    ) -> tuple[Mixture, Float[Array, " k"]]:
        """The M-step, and how far the floor raised each component."""
        return maximise(statistics, setup.request, previous, setup.floor, setup.used, whitening)

    def penalty(self, model: Any, setup: "Setup") -> Float[Array, ""] | float:
        """What EM raises together with the log-likelihood."""
        prior = setup.request.prior
        return 0.0 if prior is None else prior.log_kernel(model, setup.used)

    def gauge(self, model: Any) -> Any:
        """For each parameter, about how fast it moves the log-density of a typical row."""
        root = jnp.sqrt(jnp.maximum(model.weights, _LIGHTEST))
        means = root[:, None] * (model.components.scale.variances * model.n_features) ** -0.5
        like = lambda a: jnp.broadcast_to(leading(means if a.ndim > 1 else means[:, 0], a), a.shape)
        components = Gaussian(means, jax.tree.map(like, model.components.scale))
        return replace(model, weights=1 / root, components=components)

    def positive(self, model: Any) -> Any:
        """Which parameters must stay above zero. The model's leaves are zeros of NumPy's."""
        components = Gaussian(model.means, model.components.scale.with_unit_pivots())
        return replace(jax.tree.map(np.ones_like, model), components=components)


@pytree
class Setup:
    """All that a step of EM needs besides the model and the rows: the request, and what is derived.

    Attributes:
        request: What the user asked for.
        floor: What `fit` measured in the rows. Textbook EM has none.
        used: Where K is padded, the components that are real.
        family: The kind of mixture.
        width: What to pad K to, where several values of it are to share one program.
    """

    request: Request
    floor: Floor | None = None
    used: Bool[Array, " k"] | None = None
    family: Family = static(default=Family())
    width: int | None = static(default=None)

    def padded(self, k: int, count: int) -> "Setup":
        return replace(
            self, request=self.request.padded(count), used=np.arange(count) < k, width=None
        )

    def whitens(self, complete: bool) -> bool:
        """Whether the scatter is best taken of the whitened rows. Textbook EM never does that."""
        request = self.request
        suited = request.structure.is_affine and complete and not request.anchored
        return suited and self.floor is not None
