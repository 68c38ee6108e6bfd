"""What a family of mixtures must say, for the one pass, loop and search to fit it."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from gaussjax.core.arrays import Array
from gaussjax.core.pytree import leading, pytree, static
from gaussjax.data.census import Census
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.log_joint import Terms
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.floor import Floor
from gaussjax.em.maximisation import maximise
from gaussjax.em.request import Request

# A component lighter than this is gauged as if it had this weight.
LIGHTEST = 1e-6


@pytree
class Family:
    """Gaussian mixtures. Another family overrides what it does differently."""

    # Whether the search should keep lonely rows from drawing its starts to them.
    expects_strays = False

    def knowing(self, census: Census) -> Self:
        """This family, with whatever it needs to know of the rows."""
        return self

    def adopt(self, model: Mixture) -> Mixture:
        """Any mixture, as this family's kind of model."""
        return model.gaussians()

    def start(self, model: Mixture, setup: "Setup") -> Mixture:
        """The model that the loop starts from."""
        return self.adopt(model)

    def padded(self, count: int) -> Self:
        return self

    def n_parameters(self, k: int) -> int:
        """Those beyond the Gaussians' own."""
        return 0

    def terms(self, model: Any, setup: "Setup") -> Terms:
        """Those of the log-joint that the E-step uses."""
        return model.terms()

    def maximise(
        self, statistics: Statistics, setup: "Setup", previous: Any, whitening: Any
    ) -> tuple[Mixture, Float[Array, " k"]]:
        """The M-step, and how far the floor raised each component."""
        previous = previous and previous.gaussians()
        rows = self.rows(statistics)
        return maximise(
            statistics, setup.request, previous, setup.floor, setup.used, whitening, rows
        )

    def rows(self, statistics: Statistics) -> Float[Array, " k"]:
        """Those behind each weight and covariance."""
        return statistics.count

    def score(self, log_likelihood: Array, model: Any, setup: "Setup") -> Array:
        """What is reported of a model, given what the E-step found."""
        return log_likelihood

    def penalty(self, model: Any, setup: "Setup") -> Float[Array, ""] | float:
        """What EM raises together with the log-likelihood."""
        prior = setup.request.prior
        return 0.0 if prior is None else prior.log_kernel(model, setup.used)

    def gauge(self, model: Any) -> Any:
        """For each parameter, about how fast it moves the log-density of a typical row."""
        root = jnp.sqrt(jnp.maximum(model.weights, LIGHTEST))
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
        width: What to pad K to, where several values of it are to share one program.
    """

    request: Request
    floor: Floor | None = None
    used: Bool[Array, " k"] | None = None
    width: int | None = static(default=None)

    @property
    def family(self) -> Family:
        return self.request.family

    def padded(self, k: int, count: int) -> "Setup":
        return replace(
            self, request=self.request.padded(count), used=np.arange(count) < k, width=None
        )

    def whitens(self, complete: bool) -> bool:
        """Whether the scatter is best taken of the whitened rows. Textbook EM never does that."""
        request = self.request
        suited = request.structure.is_affine and complete and not request.anchored
        return suited and self.floor is not None
