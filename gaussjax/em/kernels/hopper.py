"""The whole of the fused kernel in one launch, for NVIDIA's Hopper cards, in Mosaic GPU."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from gaussjax.core import machine
from gaussjax.core.arrays import Array
from gaussjax.data.rows import Rows
from gaussjax.distributions.hopper import launch, load
from gaussjax.distributions.log_joint import Terms, log_normal
from gaussjax.em.kernels.interface import Frame


def _residuals(columns: list[Array], origins: Any, whitening: Any, i: Array) -> list[Array]:
    """Those of component i. `whitening` holds triangular matrices, their diagonals, or is None."""
    gaps = [column - origins[i, j] for j, column in enumerate(columns)]
    if whitening is None:
        return gaps
    if len(whitening.shape) == 2:
        return [gap * whitening[i, j] for j, gap in enumerate(gaps)]
    row = lambda j: reduce(jnp.add, (gaps[m] * whitening[i, j, m] for m in range(j + 1)))
    return [row(j) for j in range(len(gaps))]


@jax.enable_x64(False)
def narrow_sums(
    features: Callable, terms: Terms, frame: Frame, chunk: Rows
) -> tuple[Float[Array, "f k"], Float[Array, ""]]:
    """A tile of rows stays in registers while the components pass by three times.

    They give each row's peak, then its evidence, and then the sums of its weighted `features`.
    """
    (k, d), tile = terms.means.shape, machine.HOPPER_NARROW_TILE
    layout, n_tiles = plgpu.Layout.WG_STRIDED((tile,), vec_size=4), -(-len(chunk) // tile)
    padded = lambda column: jnp.pad(column, (0, -len(chunk) % tile))
    table = [padded(column) for column in (*jnp.unstack(chunk.x, axis=1), chunk.counted)]
    array_of = lambda whiten: whiten and jax.tree.leaves(whiten)[0]
    model = (terms.offsets, terms.log_det, terms.means, array_of(terms.whiten))
    given, structure = jax.tree.flatten((table, model, (frame.origins, array_of(frame.whiten))))

    def body(number: Array, *refs: Any) -> None:
        table, (offsets, log_det, means, whitening), (origins, own) = structure.unflatten(refs[:-2])
        sums, log_likelihood = refs[-2:]
        rows = pl.ds(number * tile, tile)
        *columns, weights = (load(a.at[rows], layout) for a in table)

        def log_joint(i: Array) -> Array:
            distance = reduce(jnp.add, map(lax.square, _residuals(columns, means, whitening, i)))
            return offsets[i] + log_normal(d, log_det[i], distance)

        peak = lax.fori_loop(1, k, lambda i, top: jnp.maximum(top, log_joint(i)), log_joint(0))
        joint = lambda i: jnp.exp(log_joint(i) - peak)
        evidence = lax.fori_loop(1, k, lambda i, total: total + joint(i), joint(0))
        log_likelihood[number] = ((peak + jnp.log(evidence)) * weights).sum()
        weights = weights / evidence

        @pl.loop(0, k)
        def _(i: Array) -> None:
            residuals = _residuals(columns, origins, own, i)
            for f, term in enumerate(features(joint(i) * weights, residuals)):
                sums[number, f, i] = term.sum()

    shapes = [(n_tiles, len(features(0, [0] * d)), k), (n_tiles,)]
    sums, log_likelihood = launch("narrow_sums", body, shapes, (n_tiles,))(*given)
    return sums.sum(0), log_likelihood.sum()
