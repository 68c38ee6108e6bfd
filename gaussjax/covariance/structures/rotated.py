"""Σ_k = U_k A_k U_kᵀ: a diagonal structure A, along axes U that are shared (E) or own (V).

These are the four of mclust's structures that share only one of shape and orientation.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.linalg import matmul
from gaussjax.covariance.storage import Cholesky, Diagonal, Storage
from gaussjax.covariance.structures.base import Raw, Structure, for_all, pool
from gaussjax.covariance.structures.pooled import Pooled
from gaussjax.data.statistics import Statistics

Axes = Float[Array, "#k d d"]


@dataclass(frozen=True)
class Rotated(Structure):
    along_axes: Pooled
    orientation: str  # E or V

    @property
    def name(self) -> str:
        return self.along_axes.name[:2] + self.orientation

    @property
    def dense(self) -> bool:
        return True

    @property
    def shares(self) -> bool:
        return True

    @property
    def mixes_units(self) -> bool:
        return True

    def n_parameters(self, k: int, d: int) -> int:
        copies = k if self.orientation == "V" else 1
        return self.along_axes.n_parameters(k, d) + copies * d * (d - 1) // 2

    def fewest_rows(self, d: int) -> int:
        return max(3, d + 1)

    def maximise(
        self, sample: Statistics, shares: Float[Array, " k"], previous: Storage | None
    ) -> Storage:
        if self.orientation == "V":  # The best axes are the sample's own, matched by rank.
            spreads, axes = linalg.spectrum(linalg.cholesky(sample.scatter))
            return _compose(axes, self.along_axes.fit(spreads, shares, previous))

        def lengths(axes: Axes) -> Storage:
            spreads = (matmul(sample.scatter, axes) * axes).sum(-2)
            return self.along_axes.fit(spreads, shares, previous)

        def improve(_: int, axes: Axes) -> Axes:
            return _jacobi_sweep(axes, sample.scatter, shares[:, None] * lengths(axes).precisions)

        if previous is None:
            axes = linalg.spectrum(linalg.cholesky(pool(sample.scatter, shares)))[1]
        else:
            axes = self._decompose(previous)[0]
        axes = lax.fori_loop(0, 2 if previous else 20, improve, axes)
        return _compose(axes, lengths(axes))

    def _decompose(self, scale: Storage) -> tuple[Axes, Diagonal]:
        root = scale.cholesky()
        if self.orientation == "V":
            spreads, axes = linalg.spectrum(root)
            return axes, Diagonal(jnp.sqrt(spreads))
        # Any blend of the covariances has their axes. An uneven one does not tie its eigenvalues.
        k, d, _ = root.shape
        blend = root * jnp.linspace(1, 1.6, k, dtype=root.dtype)[:, None, None]
        blend = blend * jnp.exp((scale.log_det.min() - scale.log_det) / (2 * d))[:, None, None]
        axes = linalg.spectrum(linalg.triangularise(blend.transpose(1, 0, 2).reshape(1, d, -1)))[1]
        return axes, Diagonal(jnp.linalg.norm(matmul(axes.mT, root), axis=-1))

    def raw_shapes(self, k: int, d: int) -> dict[str, tuple[int, ...]]:
        copies = k if self.orientation == "V" else 1
        return self.along_axes.raw_shapes(k, d) | {"axes": (copies, d * (d - 1) // 2)}

    def constrain(self, raw: Raw, k: int, d: int) -> Storage:
        return _compose(_axes_from(raw["axes"], d), self.along_axes.constrain(raw, k, d))

    def unconstrain(self, scale: Storage) -> Raw:
        axes, lengths = self._decompose(scale)
        return self.along_axes.unconstrain(lengths) | {"axes": jax.vmap(_reflections)(axes)}

    def nearby(self, start: Storage, raw: Raw) -> Storage:
        axes, lengths = self._decompose(start)
        d = axes.shape[-1]
        # A turn between a long axis and a short one matters more, so it is taken in smaller steps.
        i, j = np.tril_indices(d, -1)
        ratio = lengths.pivots[:, i] / lengths.pivots[:, j]
        stiffness = (1 + (ratio - 1 / ratio) ** 2).reshape(len(axes), len(ratio) // len(axes), -1)
        turn = _axes_from(raw["axes"] / (2 * jnp.sqrt(stiffness.mean(1))), d)
        return _compose(matmul(axes, turn), self.along_axes.nearby(lengths, raw))


def _compose(axes: Axes, lengths: Storage) -> Cholesky:
    axes = for_all(axes, len(lengths.pivots))
    return Cholesky(linalg.triangularise(lengths.mapped_root(axes)))


def _jacobi_sweep(axes: Axes, samples: Array, weights: Float[Array, "k d"]) -> Axes:
    """Lowers Σ_k Σ_i weights_ki u_iᵀ S_k u_i, by the best turn in the plane of each pair of axes.

    Round r pairs axis i with axis r − i, so its planes are disjoint and all turn at once.
    """
    d = axes.shape[-1]
    index = jnp.arange(d)

    def turn(r: Array, axes: Axes) -> Axes:
        partner = (r - index) % d
        image = matmul(samples, axes)
        own, cross = (image * axes).sum(-2), (image * axes[..., partner]).sum(-2)
        contrast = weights[:, partner] - weights
        # In each plane the objective is a constant − cosine · cos 2θ − sine · sin 2θ.
        cosine = (contrast * (own - own[:, partner])).sum(0) / 2
        sine = (contrast * cross).sum(0)
        idle = (cosine == 0) & (sine == 0)
        angle = jnp.arctan2(sine, jnp.where(idle, 1, cosine)) / 2
        angle = jnp.where(index < partner, angle, -angle[partner])[None, None]
        return axes * jnp.cos(angle) + axes[..., partner] * jnp.sin(angle)

    return lax.fori_loop(0, d, turn, axes)


def _reflect(matrix: Array, normal: Array) -> Array:
    return matrix - jnp.outer(2 * normal / (normal**2).sum(), linalg.matvec(matrix.T, normal))


def _axes_from(raw: Float[Array, "k p"], d: int) -> Axes:
    """An orthogonal matrix as D reflections, whose normals are the columns of a unit triangle."""
    identity = jnp.eye(d, dtype=raw.dtype)

    def one(values: Array) -> Array:
        normals = identity.at[np.tril_indices(d, -1)].set(values).T
        return -lax.scan(lambda q, n: (_reflect(q, n), None), identity, normals, reverse=True)[0]

    return jax.vmap(one)(raw)


def _reflections(axes: Float[Array, "d d"]) -> Float[Array, " p"]:
    """The inverse of `_axes_from`, up to the signs of the axes: Householder's QR."""
    index = jnp.arange(len(axes))

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        pivot = rest[j, j] + jnp.where(rest[j, j] < 0, -1, 1).astype(rest.dtype)
        normal = jnp.where(index > j, rest[:, j] / pivot, (index == j).astype(rest.dtype))
        return _reflect(rest, normal), normal

    return lax.scan(eliminate, axes, index)[1].T[np.tril_indices(len(axes), -1)]
