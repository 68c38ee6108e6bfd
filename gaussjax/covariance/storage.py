"""Four ways to store a covariance Σ, each as a square root.

Every method allows leading axes, so one object can hold all the components of a mixture. Vectors
come as columns, (..., D, C), so that small D still fills the vector lanes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Float, Int

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.linalg import matmul
from gaussjax.core.pytree import leading, pytree, static
from gaussjax.covariance.whitening import Columns, Scaling, Triangular, Whitener, Woodbury

Vector = Float[Array, "... d"]
Matrix = Float[Array, "... d d"]
Indices = Int[Array, " _"]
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
        return 2 * namespace(self.pivots).log(abs(self.pivots)).sum(-1)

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

    def whitener(self) -> Whitener:
        """d ↦ W d, where WᵀW = Σ⁻¹. It factors once, however often it is called."""
        raise NotImplementedError

    def whitening(self) -> Matrix:
        """W as a matrix."""
        return self.whitener()(linalg.embed(namespace(self.pivots).ones_like(self.pivots)))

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
    def rank(self) -> int:
        """The number of factors, if it has any."""
        return 0

    @property
    def n_normals(self) -> int:
        """How many standard normals one sample takes."""
        return self.pivots.shape[-1] + self.rank

    def colour(self, normals: Float[Array, "... m c"]) -> Columns:
        """R z, which turns standard normals into samples."""
        return matmul(self.root(), normals)

    def times(self, factor: Float[Array, "..."]) -> Self:
        """factor · Σ."""
        return jax.tree.map(lambda a: a * leading((factor**0.5).astype(a.dtype), a), self)

    def with_unit_pivots(self) -> Self:
        """Ones where the pivots are stored, and zeros elsewhere."""
        return jax.tree.map(np.ones_like, self)

    def marginal(self, kept: Indices) -> "Storage":
        """Σ_aa."""
        raise NotImplementedError

    def regress(self, kept: Indices, given: Indices) -> tuple[LinearMap, "Storage"]:
        """d ↦ Σ_ab Σ_bb⁻¹ d, and Σ_aa − Σ_ab Σ_bb⁻¹ Σ_ba."""
        raise NotImplementedError


@pytree
class Cholesky(Storage):
    """Σ = L Lᵀ, with L lower triangular."""

    factor: Matrix

    @property
    def pivots(self) -> Vector:
        return linalg.diagonal(self.factor)

    def root(self) -> Matrix:
        # Masked, so that no derivative reaches the unused triangle.
        return namespace(self.factor).tril(self.factor)

    def dense(self) -> Matrix:
        """A factor can hold directions that are too thin for Σ itself, which rounding would leave
        indefinite. Only then is the diagonal rounded up, by a few steps."""
        matrix, xp = super().dense(), namespace(self.factor)
        variances = linalg.diagonal(matrix)
        thinnest = (self.pivots**2 / xp.where(variances > 0, variances, 1)).min(
            -1, keepdims=True, initial=1
        )
        lacking = xp.maximum(linalg.resolution(variances.shape[-1], matrix.dtype) / 5 - thinnest, 0)
        return matrix + linalg.embed((lacking if xp is np else stop_gradient(lacking)) * variances)

    def whitening(self) -> Matrix:
        return linalg.invert_lower(self.root())

    def whitener(self) -> Whitener:
        return Triangular(self.whitening())

    def with_unit_pivots(self) -> Self:
        return replace(self, factor=linalg.identity_like(self.factor))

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

    def whitener(self) -> Whitener:
        return Scaling(1 / self.pivots)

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

    def marginal(self, kept: Indices) -> "Diagonal":
        return Diagonal(self.deviations[..., kept])


@pytree
class Scalar(Independent):
    """Σ = deviation² I."""

    deviation: Float[Array, "..."]
    size: int = static()

    @property
    def pivots(self) -> Vector:
        shape = (*self.deviation.shape, self.size)
        return namespace(self.deviation).broadcast_to(self.deviation[..., None], shape)

    def marginal(self, kept: Indices) -> "Scalar":
        return replace(self, size=len(kept))


class _Split(NamedTuple):
    """A low-rank covariance, factored."""

    whitener: Woodbury
    gain: Float[Array, "... r b"]  # Gives E[z] from the first columns, once they are whitened.
    root: Float[Array, "... r r"]  # Of the covariance of z given all the columns.
    log_det: Float[Array, "..."]


@pytree
class Factors(Storage):
    """Σ = F Fᵀ + diag(deviations²): x = F z + noise, with z a short standard normal vector.

    The Woodbury identity alone cancels where some noise is far smaller than the factors. So the few
    columns that say most about z are taken first, as one dense block. Given those, no other column
    says much more than is known already, and the identity is accurate.
    """

    loadings: Float[Array, "... d r"]
    deviations: Vector

    def _split(self) -> "_Split":
        xp, (*_, d, r) = namespace(self.loadings), self.loadings.shape
        first, b = linalg.pivot_rows(self.loadings / self.deviations[..., None]), min(r, d)
        loadings = xp.take_along_axis(self.loadings, first[..., None], -2)
        noise, identity = (
            linalg.embed(xp.take_along_axis(self.deviations, first, -1)),
            linalg.embed(xp.ones_like(self.loadings[..., 0, :])),
        )
        joint = linalg.triangularise(
            xp.block([[loadings, noise], [identity, xp.zeros_like(loadings.mT)]])
        )
        block, gain, root = Cholesky(joint[..., :b, :b]), joint[..., b:, :b], joint[..., b:, b:]

        numbers = xp.arange(d, dtype=np.int32).reshape(*[1] * (first.ndim - 1), d, 1)
        deviations = xp.where((numbers == first[..., None, :]).any(-1), np.inf, self.deviations)
        g = matmul(self.loadings, root) / deviations[..., None]
        c = linalg.triangularise(xp.concatenate([g.mT, identity], -1))
        down, up = (
            matmul(linalg.invert_lower(c), g.mT),
            matmul(g, linalg.invert_lower(c + identity).mT),
        )
        whitener = Woodbury(
            first, block.whitening(), matmul(self.loadings, gain), Scaling(1 / deviations), up, down
        )
        log_det = 2 * xp.log(xp.where(deviations == np.inf, 1, abs(deviations))).sum(-1)
        return _Split(
            whitener,
            gain,
            matmul(root, linalg.invert_lower(c).mT),
            log_det + block.log_det + Cholesky(c).log_det,
        )

    def latent_posterior(self) -> tuple[Float[Array, "... r d"], Float[Array, "... r r"]]:
        """β, with E[z | x] = β (x − μ), and a root of the covariance of z given x."""
        w, gain, root, _ = self._split()
        from_rest = matmul(root, w.down) * w.scale.inverse[..., None, :]
        from_first = matmul(gain - matmul(from_rest, w.gain), w.whiten_first)
        return from_rest + matmul(from_first, w.places.mT), root

    @property
    def pivots(self) -> Vector:
        return self.deviations

    @property
    def variances(self) -> Vector:
        return (self.loadings**2).sum(-1) + self.deviations**2

    @property
    def precisions(self) -> Vector:
        w = self.whitener()
        of_rest = (1 - (w.down**2).sum(-2)) * w.scale.inverse**2
        return of_rest + linalg.matvec(w.places, (w(w.places) ** 2).sum(-2))

    @property
    def log_det(self) -> Float[Array, "..."]:
        return self._split().log_det

    def root(self) -> Float[Array, "... d m"]:
        return namespace(self.loadings).concatenate(
            [self.loadings, linalg.embed(self.deviations)], -1
        )

    def mapped_root(self, matrix: Float[Array, "... n d"]) -> Float[Array, "... n m"]:
        noise = Diagonal(self.deviations).mapped_root(matrix)
        return jnp.concatenate([matmul(matrix, self.loadings), noise], -1)

    def cholesky(self) -> Matrix:
        return linalg.triangularise(self.root())

    def dense(self) -> Matrix:
        return linalg.gram(self.loadings) + linalg.embed(self.deviations**2)

    def whitener(self) -> Woodbury:
        return self._split().whitener

    @property
    def rank(self) -> int:
        return self.loadings.shape[-1]

    def colour(self, normals: Float[Array, "... m c"]) -> Columns:
        latent, noise = namespace(normals).split(normals, [self.loadings.shape[-1]], axis=-2)
        return matmul(self.loadings, latent) + self.deviations[..., None] * noise

    def with_unit_pivots(self) -> Self:
        return replace(super().with_unit_pivots(), loadings=np.zeros_like(self.loadings))

    def marginal(self, kept: Indices) -> "Factors":
        return Factors(self.loadings[..., kept, :], self.deviations[..., kept])

    def regress(self, kept: Indices, given: Indices) -> tuple[LinearMap, "Factors"]:
        rest = self.marginal(kept)
        if len(given) == 0:
            return Diagonal(self.deviations).regress(kept, given)[0], rest
        projection, root = self.marginal(given).latent_posterior()
        gain = lambda d: matmul(rest.loadings, matmul(projection, d))
        return gain, replace(rest, loadings=matmul(rest.loadings, root))
