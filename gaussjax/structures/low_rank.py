"""Σ_k = F_k F_kᵀ + Ψ_k: a mixture of factor analysers, at a cost linear in D."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.core import inputs, linalg
from gaussjax.core.linalg import matmul
from gaussjax.statistics import Statistics
from gaussjax.storage import Factors, Storage
from gaussjax.structures.base import Raw, Structure, deviation, from_log_scale, to_log_scale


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
        shape = (1, self.rank, variances.shape[-1])
        directions = jax.random.normal(jax.random.key(0), shape, variances.dtype)
        return directions / jnp.sqrt(variances[:, None] * shape[-1])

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
