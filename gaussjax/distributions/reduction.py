"""Merges components in pairs, each time the pair that loses least (Runnalls, 2007)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from gaussjax.core import linalg
from gaussjax.core.arrays import Array
from gaussjax.core.pytree import take
from gaussjax.covariance.storage import Cholesky


class Parts(NamedTuple):
    """Weighted Gaussians."""

    weights: Float[Array, " ..."]
    means: Float[Array, "... d"]
    covariances: Float[Array, "... d d"]

    def merged(self, members: Float[Array, "n k"]) -> "Parts":
        """One for each row of zeros and ones, with the weight, mean and covariance of its group."""
        # A group of no weight is a plain average.
        shares = members * (self.weights[None] + jnp.finfo(members.dtype).tiny ** 0.25 / 1e6)
        shares /= shares.sum(1, keepdims=True)
        means = linalg.matmul(shares, self.means)
        gaps = self.means[None] - means[:, None]
        between = linalg.matmul((shares[..., None] * gaps).mT, gaps)
        within = linalg.einsum("nk,kij->nij", shares, self.covariances)
        return Parts(linalg.matvec(members, self.weights), means, within + between)

    @property
    def size(self) -> Float[Array, " ..."]:
        """w ln det Σ. Half of what a merge adds to it bounds the KL divergence that it causes."""
        return self.weights * Cholesky(linalg.cholesky(self.covariances)).log_det


def reduce(parts: Parts, count: int) -> Parts:
    """`count` components. If there are fewer, the last is repeated with no weight."""
    k, numbers = len(parts.weights), jnp.arange(count)
    if k <= count:
        kept = take(parts, jnp.minimum(numbers, k - 1))
        return kept._replace(weights=jnp.where(numbers < k, kept.weights, 0))
    groups = _groups(lax.stop_gradient(parts), count)
    return parts.merged((groups[None] == numbers[:, None]).astype(parts.weights.dtype))


def _groups(parts: Parts, count: int) -> Int[Array, " k"]:
    k, dtype = len(parts.weights), parts.weights.dtype
    numbers, both = jnp.arange(k), jnp.ones((1, 2), dtype)
    merge = lambda parts, i, j: take(take(parts, jnp.stack([i, j])).merged(both), 0)

    def costs(parts: Parts, sizes: Array, i: Array) -> Float[Array, " k"]:
        together = jax.vmap(merge, (None, None, 0))(parts, i, numbers).size
        return jnp.nan_to_num(together - sizes - sizes[i], nan=jnp.finfo(dtype).max)

    def merge_best(_: int, state: tuple) -> tuple:
        parts, sizes, table, groups = state
        alive = groups == numbers
        allowed = alive[None] & alive[:, None] & (numbers[:, None] < numbers[None])
        i, j = jnp.divmod(jnp.where(allowed, table, jnp.inf).argmin(), k)
        new = merge(parts, i, j)
        parts, sizes = jax.tree.map(lambda a, b: a.at[i].set(b), (parts, sizes), (new, new.size))
        row = costs(parts, sizes, i)
        return (
            parts,
            sizes,
            table.at[i].set(row).at[:, i].set(row),
            jnp.where(groups == j, i, groups),
        )

    sizes = parts.size
    first = (parts, sizes, lax.map(lambda i: costs(parts, sizes, i), numbers), numbers)
    groups = lax.fori_loop(0, k - count, merge_best, first)[3]
    return (jnp.cumsum(groups == numbers) - 1)[groups]
