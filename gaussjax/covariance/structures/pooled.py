"""Σ_k = volume_k · shape_k, where each of the two is shared (E) or each component's own (V).

The shape has determinant 1. It is the identity, diagonal or a full matrix. That makes ten of
mclust's fourteen structures, with full (VVV), tied (EEE), diagonal (VVI) and spherical (VII).
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.pytree import all_finite, choose, leading
from gaussjax.covariance.storage import Cholesky, Diagonal, Scalar, Storage
from gaussjax.covariance.structures.base import (
    Raw,
    Structure,
    deviation,
    for_all,
    from_log_scale,
    pool,
    to_log_scale,
)
from gaussjax.data.statistics import Scatter, Statistics

_INNER_STEPS = 12


@dataclass(frozen=True)
class Pooled(Structure):
    volume: str  # E or V
    shape: str  # I, E or V
    full: bool

    @property
    def name(self) -> str:
        return self.volume + self.shape + (self.shape if self.full else "I")

    @property
    def dense(self) -> bool:
        return self.full

    @property
    def shares(self) -> bool:
        return "E" in self.name

    @property
    def mixes_units(self) -> bool:
        return self.shape == "I"

    @property
    def is_affine(self) -> bool:
        return self.full and not self._apart

    @property
    def _apart(self) -> bool:
        """Whether only one of volume and shape is shared, so that they are fitted apart."""
        return self.shape not in ("I", self.volume)

    def n_parameters(self, k: int, d: int) -> int:
        copies = {"I": 0, "E": 1, "V": k}
        in_shape = (d * (d + 1) // 2 if self.full else d) - 1
        return copies[self.volume] + copies[self.shape] * in_shape

    def fewest_rows(self, d: int) -> int:
        if self.full and self.shape == "V" and d > 1:
            return 2 * (d + 1)
        return 3 if "V" in self.name else 0

    def maximise(
        self, sample: Statistics, shares: Float[Array, " k"], previous: Storage | None
    ) -> Storage:
        return self.fit(sample.scatter if self.full else sample.diagonal, shares, previous)

    def fit(self, spread: Scatter, shares: Float[Array, " k"], previous: Storage | None) -> Storage:
        """The M-step, from each component's sample covariance or variances."""
        k, d = spread.shape[:2]

        def store(s: Array) -> Storage:
            if self.shape == "I":
                return Scalar(jnp.sqrt(s.mean(-1)), d)
            return Cholesky(linalg.cholesky(s)) if self.full else Diagonal(jnp.sqrt(s))

        if not self._apart:
            return for_all(store(spread if self.volume == "V" else pool(spread, shares)), k)
        if self.volume == "E":
            volumes = jnp.exp(store(spread).log_det / d)
            return store(spread).times(pool(volumes, shares) / volumes)

        # A shared shape and own volumes: each has a closed form given the other.
        def shape_given(volumes: Array) -> Storage:
            return for_all(store(pool(spread / leading(volumes, spread), shares)), k)

        def improve(_: int, volumes: Array) -> Array:
            return shape_given(volumes).trace_solve(spread) / d

        start = jnp.ones_like(shares)
        if previous is not None:
            start = jnp.exp((previous.log_det - previous.log_det.max()) / d)
        volumes = jax.lax.fori_loop(0, _INNER_STEPS, improve, start)
        return shape_given(volumes).times(volumes)

    def raw_shapes(self, k: int, d: int) -> dict[str, tuple[int, ...]]:
        copies = {"E": 1, "V": k}
        if self.shape == "I":
            return {"scale": (copies[self.volume], 1)}
        shapes: dict[str, tuple[int, ...]] = {"scale": (copies[self.shape], d)}
        if self.full:
            shapes["correlation"] = (copies[self.shape], d * (d - 1) // 2)
        if self._apart:
            shapes["volume"] = (copies[self.volume], 1)
        return shapes

    def constrain(self, raw: Raw, k: int, d: int) -> Storage:
        logs = to_log_scale(raw["scale"])
        if self.shape == "I":
            return for_all(Scalar(deviation(logs[:, 0]), d), k)
        unit = _correlation_factor(raw["correlation"], d) if self.full else None
        if self._apart:
            pivots = logs if unit is None else logs + jnp.log(linalg.diagonal(unit))
            logs = logs - pivots.mean(-1, keepdims=True) + to_log_scale(raw["volume"])
        if unit is None:
            return for_all(Diagonal(deviation(logs)), k)
        return for_all(Cholesky(deviation(logs)[..., None] * unit), k)

    def like(self, deviations: Float[Array, "k d"]) -> Storage:
        if self.shape == "I":
            return Scalar((deviations**2).mean(-1) ** 0.5, deviations.shape[-1])
        return super().like(deviations) if self.full else Diagonal(deviations)

    def pooled(self, sample: Statistics, shares: Float[Array, " k"]) -> Statistics:
        spread = sample.scatter if self.full else sample.diagonal
        if self.volume == "E" and not self._apart:
            spread = for_all(pool(spread, shares), len(shares))
        return replace(sample, scatter=spread)

    def unconstrain(self, scale: Storage) -> Raw:
        logs = jnp.log(scale.variances) / 2
        k, d = logs.shape
        raw = {"scale": from_log_scale(logs)}
        if self.full:
            raw["correlation"] = _correlation_raw(scale.cholesky() * jnp.exp(-logs)[..., None])
        if self._apart:
            volume = scale.log_det[:, None] / (2 * d)
            raw |= {"scale": from_log_scale(logs - volume), "volume": from_log_scale(volume)}
        return {name: raw[name][:n, :m] for name, (n, m) in self.raw_shapes(k, d).items()}

    def nearby(self, start: Storage, raw: Raw) -> Storage:
        local = self.constrain(raw, *start.pivots.shape)
        if self.full:
            return Cholesky(linalg.matmul(start.root(), local.root()))
        return jax.tree.map(jnp.multiply, start, local)


def _correlation_factor(raw: Float[Array, "k p"], d: int) -> Float[Array, "k d d"]:
    """The factor of a correlation matrix, from the rows of a unit lower triangle, normalised.

    Alone they can be conditioned exponentially badly, so a rounding's worth of I is mixed in.
    """
    identity = jnp.broadcast_to(jnp.eye(d, dtype=raw.dtype), (len(raw), d, d))
    rows = identity.at[:, *np.tril_indices(d, -1)].set(raw)
    rows = rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)
    least = linalg.resolution(d, raw.dtype)
    return linalg.cholesky((1 - least) * linalg.gram(rows) + least * identity)


def _correlation_raw(unit: Float[Array, "k d d"]) -> Float[Array, "k p"]:
    d = unit.shape[-1]
    unmixed = linalg.gram(unit) - linalg.resolution(d, unit.dtype) * linalg.identity_like(unit)
    # A matrix that is thinner than the mixing allows comes back wider, by that rounding's worth.
    possible = jax.vmap(all_finite)(linalg.cholesky(jax.lax.stop_gradient(unmixed)))
    rows = choose(
        possible, linalg.cholesky(choose(possible, unmixed, linalg.identity_like(unit))), unit
    )
    return (rows / linalg.diagonal(rows)[..., None])[:, *np.tril_indices(d, -1)]
