"""The least that a covariance may be. EM is exact under this constraint, and no other is needed.

Along every direction in which a component is thinner than the floor, it is raised to the floor. A
sound component is left exactly as the textbook M-step made it.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gaussjax.core import control, linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.linalg import Square, matmul
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import pytree
from gaussjax.data.statistics import Statistics

# Where values are exact, no deviation falls below this share of its column's spread.
LEAST = 1e-5


@pytree
class Floor:
    """The resolution of each column, as variances.

    Attributes:
        spread: The `Spacing.spread` of the column, which is a deviation.
        on_grid: That of the grid that the values lie on, or zero.
        tie: The value that is repeated most.
        at_tie: That of this value, which stands for more than the others do.
    """

    spread: Float[Array, " d"]
    on_grid: Float[Array, " d"]
    tie: Float[Array, " d"]
    at_tie: Float[Array, " d"]

    @property
    def least(self) -> Float[Array, " d"]:
        """That of values which are exact. It is far under any real spread."""
        tiny = float(np.finfo(self.spread.dtype).tiny)
        return namespace(self.spread).maximum((LEAST * self.spread) ** 2, 100 * tiny)

    @property
    def cell_width(self) -> Float[Array, " d"]:
        """The most that one value stands for."""
        return (12 * namespace(self.tie).maximum(self.on_grid + self.least, self.at_tie)) ** 0.5

    def of_values(self, means: Float[Array, "k d"]) -> Float[Array, "k d"]:
        """The variances that the grid and the tie stand for, to components with these means."""
        near_tie = self.at_tie[None] - (means - self.tie[None]) ** 2
        return namespace(means, self.tie).maximum(self.on_grid[None], near_tie)


def raise_to(
    floor: Floor, sample: Statistics, whitening: Square | None
) -> tuple[Statistics, Float[Array, " k"]]:
    """K sample covariances on or above the floor, and by how many whole floors each was raised."""
    least, diagonal = lax.stop_gradient(
        (jnp.maximum(floor.of_values(sample.mean), floor.least[None]), sample.diagonal)
    )
    if not sample.dense:
        lacking = jnp.maximum(least - diagonal, 0)
        raised = replace(sample, scatter=jnp.where(lacking > 0, least, sample.scatter))
        return raised, jnp.minimum(lacking / least, 1).sum(1)
    # A full matrix must also be thick enough, beside its own diagonal, to survive rounding.
    rounding = linalg.resolution(least.shape[1], least.dtype) * (
        abs(diagonal) + (whitening is not None)
    )
    matrix = in_frame(least, whitening) + linalg.embed(rounding + 2 * jnp.maximum(-diagonal, 0))
    sound = linalg.is_definite(lax.stop_gradient(sample.scatter) - matrix)
    # A sound component is given a floor of zero, whose eigenvalues take little finding.
    scatter, amounts = control.when(
        ~sound.all(),
        lambda: _larger(sample.scatter, jnp.where(sound[:, None, None], 0, matrix)),
        (sample.scatter, jnp.zeros_like(sample.count)),
    )
    return replace(sample, scatter=scatter), amounts


def in_frame(variances: Float[Array, "k d"], whitening: Square | None) -> Square:
    """diag(variances), in the coordinates that the scatter was taken in."""
    if whitening is None:
        return linalg.embed(variances)
    return matmul(whitening * variances[:, None], whitening.mT)


def _together(scatter: Square, floor: Square) -> tuple[Square, Square, Float[Array, "k d"]]:
    """B, B⁻¹ and t, where floor = B diag(t) Bᵀ and scatter = B diag(1 − t) Bᵀ.

    Measured against their sum, the directions that matter have the largest eigenvalues, which are
    accurate however thick the others are.
    """
    root = linalg.cholesky(scatter + floor)
    inverse = linalg.invert_lower(root)
    shares, axes = linalg.eigh(matmul(matmul(inverse, floor), inverse.mT))
    return matmul(root, axes), matmul(axes.mT, inverse), shares


@jax.custom_jvp
def _larger(scatter: Square, floor: Square) -> tuple[Square, Float[Array, " k"]]:
    """B diag(max(t, 1 − t)) Bᵀ, which is the most likely covariance that is at least the floor."""
    basis, _, shares = _together(scatter, floor)
    lacking = jnp.maximum(2 * shares - 1, 0)
    added = matmul(basis * lacking[:, None], basis.mT)
    return scatter + added, (lacking / jnp.maximum(shares, 0.5)).sum(1)


@_larger.defjvp
def _larger_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The derivative of a function of eigenvalues, by their divided differences."""
    basis, inverse, t = _together(*lax.stop_gradient(primals))
    free = jnp.maximum(1 - 2 * t, 0)
    (t_i, free_i), (t_j, free_j) = (t[..., None], free[..., None]), (t[:, None], free[:, None])
    across = safe_divide(abs(free_i * t_j - free_j * t_i), abs(t_j - t_i))
    held = 1 - jnp.where((free_i > 0) & (free_j > 0), 1, across)
    lost = held * matmul(matmul(inverse, tangents[0]), inverse.mT)
    result = _larger(*primals)
    return result, (tangents[0] - matmul(matmul(basis, lost), basis.mT), jnp.zeros_like(result[1]))
