"""Σ_k = F_k F_kᵀ + Ψ_k: a mixture of factor analysers, at a cost linear in D."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.linalg import matmul
from gaussjax.covariance.storage import Factors, Storage
from gaussjax.covariance.structures.base import (
    Raw,
    Structure,
    deviation,
    from_log_scale,
    to_log_scale,
)
from gaussjax.data import inputs
from gaussjax.data.statistics import Statistics


@dataclass(frozen=True)
class LowRank(Structure):
    """Each covariance is a matrix of this rank plus a diagonal. Pass it as `covariance=`."""

    rank: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", inputs.count(self.rank, "rank"))

    @property
    def name(self) -> str:
        return f"LowRank({self.rank})"

    @property
    def dense(self) -> bool:
        return False

    def n_parameters(self, k: int, d: int) -> int:
        # Rotating the factors changes nothing, and no covariance has more than a full one.
        rank = min(self.rank, d)
        return k * min(d + d * rank - rank * (rank - 1) // 2, d * (d + 1) // 2)

    def fewest_rows(self, d: int) -> int:
        return 2 * (self.rank + 1)

    def _holds(self, scale: Storage | None) -> bool:
        return isinstance(scale, Factors) and scale.loadings.shape[-1] == self.rank

    def probe(self, scale: Storage) -> Float[Array, "k r d"]:
        if isinstance(scale, Factors) and self._holds(scale):
            return scale.latent_posterior()[0]
        return self._any_probe(scale.variances)

    def _any_probe(self, variances: Float[Array, "k d"]) -> Float[Array, "k r d"]:
        """Fixed directions in general position, for a first step that has no factors to go by."""
        d = variances.shape[-1]
        return self._directions(d, variances.dtype).mT / jnp.sqrt(variances[:, None] * d)

    def _directions(self, d: int, dtype: Any) -> Float[np.ndarray, "1 d r"]:
        return np.random.default_rng(0).standard_normal((1, d, self.rank)).astype(dtype)

    def like(self, deviations: Float[Array, "k d"]) -> Storage:
        # Factors of zero would stay zero under EM.
        directions = self._directions(deviations.shape[-1], deviations.dtype)
        return Factors(deviations[..., None] * directions / (4 * self.rank) ** 0.5, deviations)

    def maximise(
        self, sample: Statistics, shares: Float[Array, " k"], previous: Storage | None
    ) -> Storage:
        """One EM step on the latent z: F = S βᵀ E[z zᵀ]^(−½), and Ψ = diag(S − F Fᵀ).

        Fitting the covariance of z too, and folding it into F, speeds EM at no cost.
        """
        probe, sketch = sample.probe, sample.sketch
        if probe is None or sketch is None:
            probe = self.probe(previous) if previous else self._any_probe(sample.diagonal)
            sketch = matmul(sample.scatter, probe.mT)
        explained = matmul(probe, sketch)
        if isinstance(previous, Factors) and self._holds(previous):
            doubt = linalg.gram(previous.latent_posterior()[1])
        else:
            doubt = linalg.embed(linalg.diagonal(explained))
        loadings = matmul(sketch, linalg.invert_lower(linalg.cholesky(explained + doubt)).mT)
        rest = sample.diagonal - (loadings**2).sum(-1)
        least = linalg.resolution(self.rank, rest.dtype) * sample.diagonal
        return Factors(loadings, jnp.sqrt(jnp.maximum(rest, least)))

    def raw_shapes(self, k: int, d: int) -> dict[str, tuple[int, ...]]:
        return {"scale": (k, d), "loadings": (k, d, self.rank)}

    def constrain(self, raw: Raw, k: int, d: int) -> Storage:
        deviations = deviation(to_log_scale(raw["scale"]))
        return Factors(raw["loadings"] * deviations[..., None], deviations)

    def unconstrain(self, scale: Storage) -> Raw:
        assert isinstance(scale, Factors)
        loadings = scale.loadings / scale.deviations[..., None]
        return {"scale": from_log_scale(jnp.log(scale.deviations)), "loadings": loadings}

    def nearby(self, start: Storage, raw: Raw) -> Storage:
        assert isinstance(start, Factors)
        loadings = start.loadings + raw["loadings"] * start.deviations[..., None]
        return Factors(loadings, start.deviations * deviation(to_log_scale(raw["scale"])))
