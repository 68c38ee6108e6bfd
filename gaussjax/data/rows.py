"""What is known about the rows, and the ways to walk over them in chunks inside one program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Bool, Float, Int

from gaussjax.core import machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.fusion import stored
from gaussjax.core.pytree import leading, pytree, static, take

T = TypeVar("T")

# The scratch floats that each row needs, or one figure for a CPU and one for an accelerator.
Floats = int | tuple[int, int]

# A row of zero weight keeps values below this, so the derivative by its weight is the true one.
_HARMLESS = 1e12

_IN_ORDER: dict[str, Any] = {"mode": "promise_in_bounds", "unique_indices": True}


@pytree
class Rows:
    """The data, with all that is known of each row and how to walk over it."""

    x: Float[Array, "n d"]
    weights: Float[Array, " n"] | None = None
    noise: Float[Array, "n _"] | Float[Array, "n d d"] | None = None
    labels: Int[Array, " n"] | None = None
    length: Int[Array, ""] | None = None  # In a block of fixed size, the rows that are in use.
    is_small: bool = static(default=False)  # Whether this is the one block of a small job.
    missing: bool = static(default=False)
    chunk_size: int | None = static(default=None)
    mesh: Mesh | None = static(default=None)
    axes: tuple[str, ...] = static(default=())  # The mesh axes over which the rows are split.

    def __len__(self) -> int:
        return len(self.x)

    @property
    def n_in_use(self) -> Int[Array, ""]:
        """The rows before any padding."""
        return np.int32(len(self)) if self.length is None else self.length

    @property
    def complete(self) -> bool:
        """Whether every value is seen exactly."""
        return not self.missing and self.noise is None

    @property
    def counted(self) -> Float[Array, " n"]:
        """The weight of each row, where padding and a wholly empty row have none."""
        xp = namespace(self.x, self.weights)
        weights = xp.ones(len(self), self.x.dtype) if self.weights is None else self.weights
        if self.length is not None:
            weights = xp.where(xp.arange(len(self), dtype=np.int32) < self.length, weights, 0)
        return xp.where(xp.isnan(self.x).all(1), 0, weights) if self.missing else weights

    def map(self, function: Callable[[Array], Array]) -> "Rows":
        """Applies `function` to each array that has an entry for every row."""
        return jax.tree.map(function, replace(self, length=None))

    def only_if(self, is_wanted: Bool[Array, ""]) -> "Rows":
        """With none in use otherwise. A pass can thus be queued before Python knows the flag."""
        return replace(self, length=self.n_in_use * is_wanted)

    def trimmed(self) -> "Rows":
        """Without the padding, which must be concrete."""
        return self if (n := self.length) is None else self.map(lambda a: a[: int(n)])

    def silenced(self) -> "Rows":
        """Without what would turn 0 · value into NaN in the rows of zero weight."""
        xp, weights = namespace(self.x, self.weights), self.counted
        live, noise = weights != 0, self.noise
        return replace(
            self,
            x=xp.where(live[:, None] | (xp.abs(self.x) < _HARMLESS), self.x, 0),
            weights=weights,
            noise=None if noise is None else xp.where(leading(live, noise), noise, 0),
            labels=None if self.labels is None else xp.where(live, self.labels, -1),
        )


def _slice(rows: Rows, start: Array, size: int, widest: float = machine.NARROW_ROW) -> Rows:
    """Kernels take the rows as columns, and each kind of device needs help with that."""
    chunk = rows.map(lambda a: lax.dynamic_slice_in_dim(a, start, size))
    x = lambda: lax.dynamic_slice_in_dim(rows.x, start, size)

    def on_cpu() -> Array:
        """Rows up to the `widest` are stored as columns, since XLA would not vectorise their use.

        They are kept flat, or it would lay them out as they were.
        """
        if not 0 < (width := rows.x.shape[1]) <= widest or size < machine.FEWEST_CHUNK_ROWS:
            return x()
        return stored(start >= 0, lambda: x().T.ravel()).reshape(width, size).T

    def on_gpu() -> Array:
        """From a slice of rows, XLA would move the transpose out of the loop and copy them all."""
        if size == len(rows):
            return rows.x
        if rows.x.size >= 2**31:  # Its values cannot be numbered, so a slower gather must do.
            return rows.x.at[start + jnp.arange(size, dtype=jnp.int32)].get(**_IN_ORDER)
        width = rows.x.shape[1]
        values = lax.dynamic_slice_in_dim(rows.x.ravel(), start * width, size * width)
        return values.reshape(size, width)

    return replace(chunk, x=lax.platform_dependent(cpu=on_cpu, cuda=on_gpu, default=x))


def chunk_at(
    rows: Rows, number: Any, size: int, widest: float = machine.NARROW_ROW
) -> tuple[Rows, Array]:
    """One chunk and its first row. Rows that it must not count have zero weight.

    The last chunk overlaps its neighbour, so that nothing is copied.
    """
    start = jnp.minimum(number * size, len(rows) - size)
    chunk = _slice(rows, start, size, widest)
    if rows.length is not None or len(rows) % size:
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        own = (numbers >= number * size) & (numbers < rows.n_in_use)
        chunk = replace(chunk, weights=jnp.where(own, chunk.counted, 0))
    return chunk.silenced() if rows.weights is not None or rows.missing else chunk, start


def n_chunks(rows: Rows, size: int) -> Int[Array, ""]:
    """Those that are in use."""
    return -(-rows.n_in_use // size)


def for_chunks(step: Callable[[Array, T], T], state: T, rows: Rows, size: int) -> T:
    """Only the chunks in use are visited, so padding costs no time."""
    if rows.length is None and len(rows) == size:
        return step(np.int32(0), state)
    return lax.fori_loop(np.int32(0), n_chunks(rows, size), step, state)


def with_chunk_size(
    run: Callable[[int], T],
    rows: Rows,
    floats: Floats,
    fewest: int = machine.FEWEST_CHUNK_ROWS,
    on_cpu: machine.Budget = machine.CPU,
) -> T:
    """Calls `run` with the number of rows in a chunk, on whichever device this is compiled for."""
    if rows.chunk_size is not None:
        return run(min(rows.chunk_size, len(rows)))
    floats = floats if isinstance(floats, tuple) else (floats, floats)
    cpu, accelerator = (
        budget.rows(len(rows), each * rows.x.dtype.itemsize, fewest)
        for budget, each in zip((on_cpu, machine.ACCELERATOR), floats, strict=True)
    )
    if cpu == accelerator:
        return run(cpu)
    return lax.platform_dependent(cpu=lambda: run(cpu), default=lambda: run(accelerator))


def _on_each_shard(
    function: Callable[..., T], rows: Rows, given: tuple, results: PartitionSpec
) -> T:
    """A model must be `given`, and not closed over, or its arrays would keep the outer mesh."""
    # If their axes were made automatic, the current mesh holds the same devices.
    current = jax.sharding.get_abstract_mesh()
    mesh, specs = (
        rows.mesh if current.empty else current,
        (PartitionSpec(rows.axes), PartitionSpec()),
    )
    local = lambda shard, given: function(replace(shard, mesh=None), given)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)(
        rows, given
    )


def fold_rows(
    summarise: Callable[..., T],
    rows: Rows,
    floats: Floats,
    merge: Callable[[T, T], T] = optax.tree.add,
    given: tuple = (),
    widest: float = machine.NARROW_ROW,
    **limits: Any,
) -> T:
    """Merges `summarise(chunk, its first row's number, *given)` over all chunks, on all devices.

    A tree of zeros must be the summary of no rows. Memory does not grow with the number of rows,
    in reverse mode either, and devices exchange summaries alone.
    """

    def zeros_like(part: Callable[[Any], T]) -> T:
        return optax.tree.zeros_like(jax.eval_shape(part, jnp.int32(0)))

    def on_one_device(local: Rows, given: tuple, first_row: Any = 0) -> T:
        def run(size: int) -> T:
            def part(number: Any) -> T:
                chunk, start = chunk_at(local, number, size, widest)
                return summarise(chunk, first_row + start, *given)

            if local.length is None and len(local) == size:
                return part(np.int32(0))
            part = jax.jit(part)  # Traced once, for its shapes and for the loop.
            step = lambda i, total: merge(total, jax.checkpoint(part, prevent_cse=False)(i))
            return for_chunks(step, zeros_like(part), local, size)

        return with_chunk_size(run, local, floats, **limits)

    if len(rows) == 0:
        return summarise(rows, jnp.int32(0), *given)
    if rows.mesh is None:
        return on_one_device(rows, given)

    def on_shard(local: Rows, given: tuple) -> T:
        own = on_one_device(local, given, lax.axis_index(rows.axes) * len(local))
        if merge is optax.tree.add:
            return lax.psum(own, rows.axes)
        shards = lax.all_gather(own, rows.axes)
        step = lambda total, shard: (merge(total, shard), None)
        return lax.scan(step, take(shards, 0), take(shards, slice(1, None)))[0]

    return _on_each_shard(on_shard, rows, given, PartitionSpec())


def map_rows(
    function: Callable[..., T],
    rows: Rows,
    floats: Floats,
    given: tuple = (),
    **limits: Any,
) -> T:
    """`function(rows, *given)` a chunk at a time. Its results have the rows on their first axis."""
    if rows.mesh is not None:
        local = lambda shard, given: map_rows(function, shard, floats, given, **limits)
        return _on_each_shard(local, rows, given, PartitionSpec(rows.axes))

    def run(size: int) -> T:
        if size == len(rows):
            return function(replace(rows, length=None), *given)

        @jax.jit
        def part(number: Array) -> tuple[T, Array]:
            start = jnp.minimum(number * size, len(rows) - size)
            return function(_slice(rows, start, size), *given), start

        def write(number: Array, results: T) -> T:
            values, start = jax.checkpoint(part, prevent_cse=False)(number)
            place = lambda whole, new: lax.dynamic_update_slice_in_dim(whole, new, start, 0)
            return jax.tree.map(place, results, values)

        shapes, _ = jax.eval_shape(part, jnp.int32(0))
        empty = jax.tree.map(lambda s: jnp.zeros((len(rows), *s.shape[1:]), s.dtype), shapes)
        return for_chunks(write, empty, rows, size)

    return with_chunk_size(run, rows, floats, **limits)
