"""A uniform background: it takes the stray rows, and its weight is their share."""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import pytree
from gaussjax.data.census import Census
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.background import BackgroundMixture, over
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.families.base import LIGHTEST, Family, Setup

_FIRST_WEIGHT = 0.1


@pytree
class Background(Family):
    """`box` is its two corners. Unless it is given, it is the one around the rows."""

    box: tuple[Float[Array, " d"], Float[Array, " d"]] | None = None

    expects_strays = True

    def knowing(self, census: Census) -> Self:
        if self.box is not None:
            return self
        xp, low, high = namespace(census.low), census.low, census.high
        margin = xp.where(high > low, 0, census.widths / 2)
        return replace(self, box=(low - margin, high + margin))

    def adopt(self, model: Mixture) -> BackgroundMixture:
        weight = np.asarray(_FIRST_WEIGHT, model.weights.dtype)
        if isinstance(model, BackgroundMixture):
            weight = model.probabilities[-1]
        return self._over(model.gaussians(), weight)

    def _over(self, clusters: Mixture, weight: Array) -> BackgroundMixture:
        assert self.box is not None
        return over(clusters, weight, *self.box)

    def n_parameters(self, k: int) -> int:
        return 1

    def maximise(
        self, statistics: Statistics, setup: Setup, previous: Any, whitening: Any
    ) -> tuple[Mixture, Float[Array, " k"]]:
        assert statistics.tallies is not None
        clusters, raised = super().maximise(statistics, setup, previous, whitening)
        rows, strays = statistics.tallies.sum(0)
        if (prior := setup.request.prior) is not None:  # Its pseudo-counts are no strays.
            rows += (prior.concentration - 1).sum(where=setup.used)
        return self._over(clusters, safe_divide(strays, rows)), raised

    def gauge(self, model: Any) -> Any:
        across, weight = (
            1 / (model.high - model.low),
            jnp.maximum(model.background_weight, LIGHTEST),
        )
        return replace(
            super().gauge(model), background_weight=weight**-0.5, low=across, high=across
        )

    def positive(self, model: Any) -> Any:
        return replace(super().positive(model), low=model.low, high=model.high)
