"""Δ² from every component to every row, as kernels for NVIDIA's Hopper cards, in Mosaic GPU.

XLA stores K · D residuals for each row, or reads three numbers for each term. These kernels keep a
tile of rows in registers, and write only Δ². They subtract the mean first, so nothing cancels.

A last tile or group overlaps its neighbour and writes the same values, so nothing is masked.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from gaussjax.core import machine
from gaussjax.core.arrays import Array

# A float32 is the sum of three bfloat16s. These are the products of two such sums that are not
# under its rounding, with the smallest first.
_PRODUCTS = [(0, 2), (2, 0), (1, 1), (0, 1), (1, 0), (0, 0)]


def _thirds(a: Array, shorten: Callable[[Array], Array]) -> list[Array]:
    high = shorten(a)
    middle = shorten(a - high)
    return [part.astype(jnp.bfloat16) for part in (high, middle, a - high - middle)]


def _truncated(a: Array) -> Array:
    """To the digits of a bfloat16. A mask is four times faster than a conversion."""
    kept = lax.bitcast_convert_type(a, np.int32) & np.int32(-1 << 16)
    return lax.bitcast_convert_type(kept, np.float32)


def load(ref: Any, layout: Any) -> Array:
    """From the card's memory straight into registers, spread over the threads in this layout."""
    return plgpu.load(ref, layout=layout, optimized=False)  # pyright: ignore[reportCallIssue]


def _span(number: Array, size: int, length: int) -> Array:
    return jnp.minimum(number * size, length - size)


def launch(
    name: str, body: Callable, results: list, grid: tuple[int, ...], *scratch: Any
) -> Callable:
    """`body(*its place, *refs)` for each block in this grid, for float32 of these shapes."""
    # A single instruction then gives each exponential, right to two rounding steps.
    options = {"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane}
    names = tuple(f"gaussjax_grid_{axis}" for axis in range(len(grid)))  # No mesh may share them.
    return plgpu.kernel(
        lambda *refs: body(*map(lax.axis_index, names), *refs),
        out_type=[jax.ShapeDtypeStruct(shape, np.float32) for shape in results],
        scratch_types=scratch,
        grid=grid,
        kernel_name=name,
        grid_names=names,
        compiler_params=plgpu.CompilerParams(**options),
    )


def _over_pairs(body: Callable, k: int, n: int, group: int, rows: int, *scratch: Any) -> Callable:
    """Runs `body` with the number of each group of components, and the start of each span."""

    located = lambda span, number, *refs: body(number, _span(span, rows, n), *refs)
    return launch("distances", located, [(k, n)], (-(-n // rows), -(-k // group)), *scratch)


@jax.enable_x64(False)
def dense(
    matrix: Float[Array, "k d d"], x: Float[Array, "d c"], means: Float[Array, "k d"]
) -> Float[Array, "k c"]:
    """|W (x − μ)|², by six products on the tensor cores that are as exact as one in float32."""
    (k, d), n, layout = means.shape, x.shape[1], plgpu.Layout.WGMMA
    extra = (0, -d % 16)
    x, means = (jnp.pad(a, ((0, 0), extra)) for a in (x.T, means))
    matrix, d = jnp.pad(matrix.mT, ((0, 0), extra, extra)), d + extra[1]
    # W is rounded, so that the products which are left out have no bias.
    thirds = jnp.stack(_thirds(matrix, lambda a: lax.reduce_precision(a, 8, 7)), 1)
    group, tile, n_tiles = machine.hopper_tiles(k, d)

    def body(number: Array, start: Array, *refs: Any) -> None:
        x, means, thirds, out, held, arrived = refs
        first = _span(number, group, k)
        plgpu.copy_gmem_to_smem(thirds.at[pl.ds(3 * first, 3 * group)], held, arrived)
        plgpu.barrier_wait(arrived)

        @pl.loop(0, n_tiles)
        def _(t: Array) -> None:
            rows = pl.ds(start + t * tile, tile)
            points = load(x.at[rows], layout)

            @pl.loop(0, group)
            def _(i: Array) -> None:
                mean = load(means.at[first + i], layout.reduce(0))
                parts = _thirds(points - lax.broadcast_in_dim(mean, (tile, d), [1]), _truncated)

                def whiten(total: Any) -> Array:
                    for left, right in _PRODUCTS:
                        plgpu.wgmma(total, parts[left], held.at[3 * i + right])
                    return total[...]

                whitened = pl.run_scoped(whiten, plgpu.WGMMAAccumulatorRef((tile, d), points.dtype))
                out[first + i, rows] = (whitened * whitened).sum(1)

    width = int(np.gcd(d, 64))
    stripes = (plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width))
    held = plgpu.SMEM((3 * group, d, d), jnp.bfloat16, transforms=stripes)
    run = _over_pairs(body, k, n, group, tile * n_tiles, held, plgpu.Barrier())
    return run(x, means, thirds.reshape(-1, d, d))[0]


@jax.enable_x64(False)
def diagonal(
    inverse: Float[Array, "k d"], x: Float[Array, "d c"], means: Float[Array, "k d"]
) -> Float[Array, "k c"]:
    """Σ ((x − μ) / σ)². Each thread takes 4 rows and a group of components, 4 columns at a time."""
    (k, d), n, (group, tile) = means.shape, x.shape[1], machine.HOPPER_DIAGONAL
    group, layout = min(group, k), plgpu.Layout.WG_STRIDED((tile,), vec_size=4)
    x = jnp.pad(x, ((0, -d % 4), (0, -n % 4)))
    # A group's means and scales lie in the order in which they are read.
    members = np.minimum(np.arange(0, k, group), k - group)[:, None] + np.arange(group)
    table = jnp.stack([means, inverse], 2)[members].swapaxes(1, 2)
    table = jnp.pad(table, ((0, 0), (0, -d % 64), (0, 0), (0, 0))).reshape(len(members), -1)

    def body(number: Array, start: Array, x: Any, table: Any, out: Any, held: Any) -> None:
        held[...], rows = table[number], pl.ds(start, tile)

        def add_columns(step: Array, totals: list[Array]) -> list[Array]:
            numbers = [4 * step + j for j in range(4)]
            columns = [load(x.at[j, rows], layout) for j in numbers]
            for j, column in zip(numbers, columns, strict=True):
                for i, at in enumerate(2 * (j * group + i) for i in range(group)):
                    totals[i] += lax.square((column - held[at]) * held[at + 1])
            return totals

        zeros = [plgpu.layout_cast(jnp.zeros(tile, np.float32), layout)] * group
        for i, total in enumerate(lax.fori_loop(0, x.shape[0] // 4, add_columns, zeros)):
            out[_span(number, group, k) + i, rows] = total

    run = _over_pairs(body, k, x.shape[1], group, tile, plgpu.SMEM(table.shape[1:], np.float32))
    return run(x, table)[0][:, :n]
