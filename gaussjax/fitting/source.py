"""Walks over a stream, a block on the device at a time, and surveys it on the first pass."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from gaussjax.core import extras, inputs
from gaussjax.core.devices import compiled
from gaussjax.core.rows import Rows
from gaussjax.fitting import blocks, subsample
from gaussjax.fitting.census import Census, take_census
from gaussjax.fitting.maximisation import Spec
from gaussjax.fitting.options import Options, column_names, pack_rows
from gaussjax.fitting.problem import check

T = TypeVar("T")


class Source:
    """The stream, as blocks on the device."""

    def __init__(
        self,
        batches: blocks.Batches,
        size: int | None,
        small: bool,
        progress: bool,
        options: Options,
    ) -> None:
        if not callable(batches):
            raise TypeError("The data is read many times. Pass a function that starts a new pass.")
        if per_row := [n for n in blocks.BY_ROW if options.get(n) is not None]:
            raise ValueError(
                f"In a stream {per_row[0]} comes with each batch. Yield dicts that hold it."
            )
        first = next(iter(batches()), None)
        if first is None:
            raise ValueError("The stream has no rows. Pass a function that yields batches.")
        x = blocks.as_fields(first)["x"]
        self.names, self.d, self.dtype = column_names(first), x.shape[1], inputs.float_dtype(x)
        self.first_row = x[:1].astype(np.float64)
        by_bytes = max(
            1024, 1 << (blocks.BLOCK_BYTES // (self.d * self.dtype.itemsize)).bit_length() - 1
        )
        by_bytes = min(by_bytes, 8192 if small else 1 << 18)
        self.size = by_bytes if size is None else inputs.count(size, "block_size")
        self.batches, self.progress, self.options = batches, progress, options
        self.missing, self.weight = options.get("missing"), 0.0

    def rows(self, surveying: bool) -> Iterator[Rows]:
        """One pass. A stream that changes between passes would give a wrong fit, and is refused."""
        weight = 0.0
        for block in blocks.blocks(self.batches, self.size):
            weight += block["sample_weight"].sum(dtype=np.float64)
            x = block.pop("x")
            rows = pack_rows(
                x if surveying else x.astype(self.dtype, copy=False),  # Checked only once.
                self.dtype,
                self.names,
                missing=self.missing is not False if surveying else self.missing,
                chunk_size=self.options.get("chunk_size"),
                mesh=self.options.get("mesh"),
                **block,
            )
            yield rows
        if not surveying and not np.isclose(weight, self.weight, rtol=1e-9, atol=0):
            raise ValueError(
                f"One pass had {self.weight:,.0f} rows, and another {weight:,.0f}. "
                "batches() must start from the beginning each time, and yield the same rows."
            )
        self.weight = weight

    def fold(self, step: Callable[[T | None, Rows], T], label: str, surveying: bool = False) -> T:
        """Runs `step` over one pass, while the host reads and transfers the block after."""
        total = None
        for rows in extras.with_progress(self.rows(surveying), self.progress, f"blocks ({label})"):
            # Waiting only now keeps one block in flight, and no more than one in the queue.
            total = step(jax.block_until_ready(total), rows)
        if total is None:
            raise ValueError(
                "A pass had no rows. batches() must start from the beginning each time."
            )
        return total

    def survey(self, key: PRNGKeyArray, k: int, spec: Spec) -> tuple[Census, Rows]:
        """The first pass."""
        numbers, capacity = itertools.count(), subsample.capacity(k, self.d, spec.structure)
        step = lambda total, rows: _survey(total, rows, key, next(numbers), capacity)
        census, reservoir = self.fold(step, "survey", surveying=True)
        found = jax.device_get(census)
        self.missing = bool(found.has_nan) if self.missing is None else self.missing
        check(found, spec, k, self.missing, self.names, whole=True)
        return census, replace(_sample(reservoir), missing=self.missing)


_sample = jax.jit(subsample.Reservoir.sample)


@compiled(4)
def _survey(total: Any, rows: Rows, key: PRNGKeyArray, number: Any, capacity: int) -> Any:
    reservoir = subsample.draw(jax.random.fold_in(key, number), rows, capacity)
    # Each block fills the slots from where the last one stopped.
    offset = (number % capacity) * (len(rows) % capacity) % capacity
    found = take_census(rows), jax.tree.map(lambda a: jnp.roll(a, offset, axis=0), reservoir)
    return found if total is None else (total[0].merge(found[0]), total[1].merge(found[1]))
