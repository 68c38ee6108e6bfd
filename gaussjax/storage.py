"""Four ways to store a covariance Σ, each as a square root.

Every method allows leading axes, so one object can hold all the components of a mixture. Vectors
come as columns, (..., D, C), so that small D still fills the vector lanes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gaussjax.core import linalg
from gaussjax.core.linalg import matmul
from gaussjax.core.pytree import leading, pytree, static

Columns = Float[Array, "... d c"]
Vector = Float[Array, "... d"]
Matrix = Float[Array, "... d d"]
Indices = Int[np.ndarray | Array, " i"]
LinearMap = Callable[[Columns], Columns]


class Storage:
    """What the rest of the library may ask of a covariance."""

    @property
    def variances(self) -> Vector:
        """The diagonal of Σ."""
        return (self.root() ** 2).sum(-1)

    @property
    def pivots(self) -> Vector:
        """Deviations that are all positive if this is a valid covariance."""
        raise NotImplementedError

    @property
    def log_det(self) -> Float[Array, "..."]:
        """ln det Σ."""
        return 2 * jnp.log(self.pivots).sum(-1)

    def root(self) -> Float[Array, "... d m"]:
        """Some R with R Rᵀ = Σ."""
        raise NotImplementedError

    def mapped_root(self, matrix: Float[Array, "... n d"]) -> Float[Array, "... n m"]:
        """A R, a root of A Σ Aᵀ."""
        return matmul(matrix, self.root())

    def cholesky(self) -> Matrix:
        """The lower triangular root."""
        return self.root()

    def dense(self) -> Matrix:
        """Σ."""
        return linalg.gram(self.root())

    def whitener(self) -> LinearMap:
        """d ↦ W d, where WᵀW = Σ⁻¹. It factors once, however often it is called."""
        raise NotImplementedError

    def whitening(self) -> Matrix:
        """W as a matrix."""
        return self.whitener()(linalg.embed(jnp.ones_like(self.pivots)))

    def precision(self) -> Matrix:
        """Σ⁻¹."""
        return linalg.gram(self.whitening().mT)

    @property
    def precisions(self) -> Vector:
        """The diagonal of Σ⁻¹."""
        return (self.whitening() ** 2).sum(-2)

    def trace_solve(self, scatter: Matrix | Vector) -> Float[Array, "..."]:
        """tr(Σ⁻¹ S), for a matrix S or a diagonal one given as a vector."""
        if scatter.ndim == self.pivots.ndim:
            return (self.precisions * scatter).sum(-1)
        whitening = self.whitening()
        return (matmul(whitening, scatter) * whitening).sum((-2, -1))

    @property
    def n_normals(self) -> int:
        """How many standard normals one sample takes."""
        return self.pivots.shape[-1]

    def colour(self, normals: Float[Array, "... m c"]) -> Columns:
        """R z, which turns standard normals into samples."""
        return matmul(self.root(), normals)

    def times(self, factor: Float[Array, "..."]) -> Self:
        """factor · Σ."""
        return jax.tree.map(lambda a: a * leading(jnp.sqrt(factor).astype(a.dtype), a), self)

    def widen(self, variances: Vector) -> "Storage":
        """Σ + diag(variances), in the same storage."""
        raise NotImplementedError

    def marginal(self, kept: Indices) -> "Storage":
        """Σ_aa (B1)."""
        raise NotImplementedError

    def regress(self, kept: Indices, given: Indices) -> tuple[LinearMap, "Storage"]:
        """d ↦ Σ_ab Σ_bb⁻¹ d (B2), and Σ_aa − Σ_ab Σ_bb⁻¹ Σ_ba (B3)."""
        raise NotImplementedError


@pytree
class Cholesky(Storage):
    """Σ = L Lᵀ, with L lower triangular."""

    factor: Matrix

    @property
    def pivots(self) -> Vector:
        return linalg.diagonal(self.factor)

    def root(self) -> Matrix:
        return jnp.tril(self.factor)  # So that no derivative reaches the unused triangle.

    def whitening(self) -> Matrix:
        return linalg.invert_lower(self.root())

    def whitener(self) -> LinearMap:
        whitening = self.whitening()
        return lambda d: matmul(whitening, d)

    def widen(self, variances: Vector) -> "Cholesky":
        return Cholesky(linalg.cholesky(self.dense() + linalg.embed(variances)))

    def marginal(self, kept: Indices) -> "Cholesky":
        return Cholesky(linalg.triangularise(self.root()[..., kept, :]))

    def regress(self, kept: Indices, given: Indices) -> tuple[LinearMap, "Cholesky"]:
        order = jnp.concatenate([given, kept])
        return self.marginal(order).regress_on_first(len(given))

    def regress_on_first(self, b: int) -> tuple[LinearMap, "Cholesky"]:
        """`regress` on the leading coordinates, which the factor holds ready.

        With L = [[L_bb, 0], [L_ab, L_aa]], the gain is L_ab L_bb⁻¹ and L_aa is a root of the Schur
        complement. Nothing is subtracted, so it stays positive definite.
        """
        gain = self.factor[..., b:, :b]
        gain = matmul(gain, Cholesky(self.factor[..., :b, :b]).whitening()) if b else gain
        return lambda d: matmul(gain, d), Cholesky(self.factor[..., b:, b:])


class Independent(Storage):
    """A diagonal Σ, whose `pivots` are the standard deviations."""

    @property
    def variances(self) -> Vector:
        return self.pivots**2

    @property
    def precisions(self) -> Vector:
        return self.pivots**-2

    def root(self) -> Matrix:
        return linalg.embed(self.pivots)

    def mapped_root(self, matrix: Float[Array, "... n d"]) -> Float[Array, "... n d"]:
        return matrix * self.pivots[..., None, :]

    def dense(self) -> Matrix:
        return linalg.embed(self.variances)

    def whitener(self) -> LinearMap:
        inverse = 1 / self.pivots[..., None]
        return lambda d: inverse * d

    def colour(self, normals: Columns) -> Columns:
        return self.pivots[..., None] * normals

    def regress(self, kept: Indices, given: Indices) -> tuple[LinearMap, Storage]:
        gain = lambda d: jnp.zeros((*d.shape[:-2], len(kept), d.shape[-1]), d.dtype)
        return gain, self.marginal(kept)


@pytree
class Diagonal(Independent):
    """Σ = diag(deviations²)."""

    deviations: Vector

    @property
    def pivots(self) -> Vector:
        return self.deviations

    def widen(self, variances: Vector) -> "Diagonal":
        return Diagonal(jnp.sqrt(self.variances + variances))

    def marginal(self, kept: Indices) -> "Diagonal":
        return Diagonal(self.deviations[..., kept])


@pytree
class Scalar(Independent):
    """Σ = deviation² I."""

    deviation: Float[Array, "..."]
    size: int = static()

    @property
    def pivots(self) -> Vector:
        return jnp.broadcast_to(self.deviation[..., None], (*self.deviation.shape, self.size))

    def widen(self, variances: Vector) -> "Scalar":
        return replace(self, deviation=jnp.sqrt(self.deviation**2 + variances.mean(-1)))

    def marginal(self, kept: Indices) -> "Scalar":
        return replace(self, size=len(kept))


@pytree
class Factors(Storage):
    """Σ = F Fᵀ + diag(deviations²): x = F z + noise, with z a short standard normal vector.

    Below, G = F / deviations and C Cᵀ = I + GᵀG, the precision of z given x.
    """

    loadings: Float[Array, "... d r"]
    deviations: Vector

    def _latent(self) -> tuple[Float[Array, "... d r"], Float[Array, "... r r"]]:
        """G and C."""
        g = self.loadings / self.deviations[..., None]
        identity = linalg.embed(jnp.ones_like(g[..., 0, :]))
        return g, linalg.triangularise(jnp.concatenate([g.mT, identity], -1))

    def latent_posterior(self) -> tuple[Float[Array, "... r d"], Float[Array, "... r r"]]:
        """β, with E[z | x] = β (x − μ), and a root of the covariance of z given x."""
        g, c = self._latent()
        inverse = linalg.invert_lower(c)
        projection = matmul(inverse.mT, matmul(inverse, g.mT)) / self.deviations[..., None, :]
        return projection, inverse.mT

    @property
    def pivots(self) -> Vector:
        return self.deviations

    @property
    def variances(self) -> Vector:
        return (self.loadings**2).sum(-1) + self.deviations**2

    @property
    def precisions(self) -> Vector:
        explained = (self.loadings * self.latent_posterior()[0].mT).sum(-1)
        return (1 - explained) / self.deviations**2

    @property
    def log_det(self) -> Float[Array, "..."]:
        return Diagonal(self.deviations).log_det + Cholesky(self._latent()[1]).log_det

    def root(self) -> Float[Array, "... d m"]:
        return jnp.concatenate([self.loadings, linalg.embed(self.deviations)], -1)

    def mapped_root(self, matrix: Float[Array, "... n d"]) -> Float[Array, "... n m"]:
        noise = Diagonal(self.deviations).mapped_root(matrix)
        return jnp.concatenate([matmul(matrix, self.loadings), noise], -1)

    def cholesky(self) -> Matrix:
        return linalg.triangularise(self.root())

    def dense(self) -> Matrix:
        return linalg.gram(self.loadings) + linalg.embed(self.deviations**2)

    def whitener(self) -> LinearMap:
        # W = (I − G (C + I)⁻ᵀ C⁻¹ Gᵀ) / deviations, a square root of the Woodbury identity.
        g, c = self._latent()
        down = matmul(linalg.invert_lower(c), g.mT)
        up = matmul(g, linalg.invert_lower(c + linalg.identity_like(c)).mT)
        scale = Diagonal(self.deviations).whitener()
        return lambda d: scale(d) - matmul(up, matmul(down, scale(d)))

    @property
    def n_normals(self) -> int:
        return sum(self.loadings.shape[-2:])

    def colour(self, normals: Float[Array, "... m c"]) -> Columns:
        latent, noise = jnp.split(normals, [self.loadings.shape[-1]], axis=-2)
        return matmul(self.loadings, latent) + self.deviations[..., None] * noise

    def widen(self, variances: Vector) -> "Factors":
        return replace(self, deviations=jnp.sqrt(self.deviations**2 + variances))

    def marginal(self, kept: Indices) -> "Factors":
        return Factors(self.loadings[..., kept, :], self.deviations[..., kept])

    def regress(self, kept: Indices, given: Indices) -> tuple[LinearMap, "Factors"]:
        rest = self.marginal(kept)
        if len(given) == 0:
            return Diagonal(self.deviations).regress(kept, given)[0], rest
        projection, root = self.marginal(given).latent_posterior()
        gain = lambda d: matmul(rest.loadings, matmul(projection, d))
        return gain, replace(rest, loadings=matmul(rest.loadings, root))
