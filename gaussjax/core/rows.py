"""What is known about the rows, and the two ways to walk over them in chunks."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from gaussjax.core.pytree import leading, pytree, static, take

T = TypeVar("T")

# Bytes of scratch space for a chunk, and the most rows that it takes. A CPU wants the chunk in its
# cache. An accelerator wants enough work in each kernel to hide the launch.
_CPU = (3 << 20, 4000)
_ACCELERATOR = (256 << 20, 1 << 20)
_FEWEST_ROWS = 64

# XLA shares a kernel between cores only if it is long, but is many times slower to reduce a short
# axis of a long chunk. So chunks this long are only for work that has no such reduction.
_LONG_ROWS = 16_000

# A row of zero weight keeps values below this, so the derivative by its weight is the true one.
_HARMLESS = 1e12


@pytree
class Rows:
    """The data, with all that is known of each row and how to walk over it."""

    x: Float[Array, "n d"]
    weights: Float[Array, " n"] | None = None
    noise: Float[Array, "n d"] | Float[Array, "n d d"] | None = None
    labels: Int[Array, " n"] | None = None
    missing: bool = static(default=False)
    chunk_size: int | None = static(default=None)
    mesh: Mesh | None = static(default=None)
    axes: tuple[str, ...] = static(default=())  # The mesh axes over which the rows are split.

    def __len__(self) -> int:
        return len(self.x)

    @property
    def complete(self) -> bool:
        """Whether every value is seen exactly."""
        return not self.missing and self.noise is None

    @property
    def counted(self) -> Float[Array, " n"]:
        """The weight of each row, where a wholly empty one has none."""
        weights = jnp.ones(len(self), self.x.dtype) if self.weights is None else self.weights
        return jnp.where(jnp.isnan(self.x).all(1), 0, weights) if self.missing else weights


def add(a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


def _sized(
    run: Callable[[int], T],
    rows: Rows,
    floats_per_row: int,
    fewest: int = _FEWEST_ROWS,
    long: bool = False,
) -> T:
    """Calls `run` with the number of rows in a chunk, on whichever device this is compiled for."""
    if rows.chunk_size is not None:
        return run(min(rows.chunk_size, len(rows)))

    def size(budget: int, most: int) -> int:
        fitting = budget // (floats_per_row * rows.x.dtype.itemsize)
        n_chunks = max(1, math.ceil(len(rows) / min(max(fitting, fewest), most)))
        even = math.ceil(len(rows) / n_chunks)
        # An odd number of cache lines, or the rows of a transposed chunk would evict each other.
        return min(16 * (math.ceil(even / 16) | 1) if even > 128 else even, len(rows))

    cpu, accelerator = size(_CPU[0], _LONG_ROWS if long else _CPU[1]), size(*_ACCELERATOR)
    if cpu == accelerator:
        return run(cpu)
    return lax.platform_dependent(cpu=lambda: run(cpu), default=lambda: run(accelerator))


def _chunk(rows: Rows, number: Any, size: int) -> tuple[Rows, Array]:
    """One chunk and its first row. The last one overlaps its neighbour, so nothing is copied."""
    start = jnp.minimum(number * size, len(rows) - size)
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows), start


def _silence(chunk: Rows) -> Rows:
    """Clears what would turn 0 · value into NaN from the rows of zero weight."""
    live = chunk.counted != 0
    x = jnp.where(live[:, None] | (jnp.abs(chunk.x) < _HARMLESS), chunk.x, 0)
    noise = chunk.noise
    noise = None if noise is None else jnp.where(leading(live, noise), noise, 0)
    labels = None if chunk.labels is None else jnp.where(live, chunk.labels, -1)
    return replace(chunk, x=x, weights=chunk.counted, noise=noise, labels=labels)


def _on_each_shard(function: Callable[[Rows], T], rows: Rows, results: PartitionSpec) -> T:
    current = (
        jax.sharding.get_abstract_mesh()
    )  # The same devices, if their axes were made automatic.
    mesh = rows.mesh if current.empty else current
    split = PartitionSpec(rows.axes)
    return jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=results, check_vma=False)(
        rows
    )


def fold_rows(
    summarise: Callable[[Rows, Int[Array, " c"]], T],
    rows: Rows,
    floats_per_row: int,
    merge: Callable[[T, T], T] = add,
    long: bool = False,
) -> T:
    """Merges `summarise(chunk, row_numbers)` over all chunks, on all devices.

    A tree of zeros must be the summary of no rows. Memory does not grow with the number of rows,
    in reverse mode either, and devices exchange summaries alone.
    """

    def merge_all(part: Callable[[Any], T], count: int) -> T:
        if count == 1:
            return part(0)
        part = jax.jit(part)  # Traced once, for its shapes and for the loop.
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0)))
        numbers = jnp.arange(count, dtype=jnp.int32)
        return lax.scan(lambda total, i: (merge(total, part(i)), None), zeros, numbers)[0]

    def on_one_device(local: Rows, first_row: Any = 0) -> T:
        def run(size: int) -> T:
            def part(number: Any) -> T:
                chunk, start = _chunk(local, number, size)
                numbers = start + jnp.arange(size, dtype=jnp.int32)
                if local.weights is not None or local.missing:
                    chunk = _silence(chunk)
                if len(local) % size:
                    weights = jnp.where(numbers >= number * size, chunk.counted, 0)
                    chunk = replace(chunk, weights=weights)
                return summarise(chunk, first_row + numbers)

            return merge_all(jax.checkpoint(part, prevent_cse=False), math.ceil(len(local) / size))

        return _sized(run, local, floats_per_row, long=long)

    if len(rows) == 0:
        return summarise(rows, jnp.zeros(0, jnp.int32))
    if rows.mesh is None:
        return on_one_device(rows)

    def on_shard(local: Rows) -> T:
        total = on_one_device(local, lax.axis_index(rows.axes) * len(local))
        if merge is add:
            return lax.psum(total, rows.axes)
        shards = lax.all_gather(total, rows.axes)
        return merge_all(lambda i: take(shards, i), lax.axis_size(rows.axes))

    return _on_each_shard(on_shard, rows, PartitionSpec())


def map_rows(
    function: Callable[[Rows], T], rows: Rows, floats_per_row: int, fewest: int = _FEWEST_ROWS
) -> T:
    """`function(rows)`, whose results have the rows on their first axis, a chunk at a time."""
    if rows.mesh is not None:
        local = lambda shard: map_rows(function, replace(shard, mesh=None), floats_per_row)
        return _on_each_shard(local, rows, PartitionSpec(rows.axes))

    def run(size: int) -> T:
        if size == len(rows):
            return function(rows)

        @jax.jit
        def part(number: Array) -> tuple[T, Array]:
            chunk, start = _chunk(rows, number, size)
            return function(chunk), start

        def write(results: T, number: Array) -> tuple[T, None]:
            values, start = jax.checkpoint(part, prevent_cse=False)(number)
            place = lambda whole, new: lax.dynamic_update_slice_in_dim(whole, new, start, 0)
            return jax.tree.map(place, results, values), None

        shapes, _ = jax.eval_shape(part, jnp.int32(0))
        empty = jax.tree.map(lambda s: jnp.zeros((len(rows), *s.shape[1:]), s.dtype), shapes)
        return lax.scan(write, empty, jnp.arange(math.ceil(len(rows) / size), dtype=jnp.int32))[0]

    return _sized(run, rows, floats_per_row, fewest)
