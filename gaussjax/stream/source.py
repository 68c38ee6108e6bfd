"""A stream of batches as blocks of rows, which can be gone over again and again."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gaussjax.core.arrays import aligned
from gaussjax.core.naming import Names
from gaussjax.core.progress import with_progress
from gaussjax.data import inputs
from gaussjax.data.blocks import Blocks, padded
from gaussjax.data.columns import names_of
from gaussjax.data.reading import read_rows
from gaussjax.data.rows import Rows
from gaussjax.em.options import Options
from gaussjax.stream import blocks

# The most rows in a block, and the most where each block is a step of its own.
_MOST_ROWS, _MOST_STEPWISE_ROWS = 1 << 18, 8192


class Source:
    """Iterating over it makes one pass. The first also checks the values."""

    def __init__(
        self,
        batches: blocks.Batches,
        size: int | None,
        stepwise: bool,
        progress: bool,
        options: Options,
        names: Names,
        digesting: bool,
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
        self.names = names or names_of(first.get("x") if isinstance(first, Mapping) else first)
        fields = blocks.as_fields(first, self.names)
        x = fields["x"]
        self.d, self.dtype = x.shape[1], inputs.float_dtype(x)
        fitting = max(
            1024, 1 << (blocks.BLOCK_BYTES // (self.d * self.dtype.itemsize)).bit_length() - 1
        )
        fitting = min(fitting, _MOST_STEPWISE_ROWS if stepwise else _MOST_ROWS)
        self.size = fitting if size is None else inputs.count(size, "block_size")
        self.batches, self.progress, self.options = batches, progress, options
        self.missing, self.weight = options.get("missing") is not False, None
        # If there are any, the first pass folds each field in, whatever the size of the blocks.
        self.digests: dict[str, Any] = {name: hashlib.sha256() for name in fields if digesting}
        self._like = self._rows({name: np.zeros_like(a[:0]) for name, a in fields.items()})

    def data(self) -> Blocks:
        return Blocks(self, replace(self._like, missing=self.missing))

    def _rows(self, block: blocks.Block) -> Rows:
        """In a block of the full size. Padding costs no time, except on a mesh."""
        options: Any = {name: self.options.get(name) for name in ("chunk_size", "mesh")}
        n = len(block["x"]) if options["mesh"] is None else self.size
        if self.weight is not None:  # Its precision is checked only once.
            block["x"] = aligned(block["x"], n, self.dtype)
        options |= {name: aligned(a, max(n, 1)) for name, a in block.items()}
        rows = read_rows(options.pop("x"), self.dtype, self.names, missing=self.missing, **options)
        return rows if rows.mesh else padded(rows, self.size)

    def __iter__(self) -> Iterator[Rows]:
        """One pass. A stream that changes between passes would give a wrong fit, and is refused."""
        weight, label = 0.0, "survey" if self.weight is None else "EM"
        for block in with_progress(
            blocks.blocks(self.batches, self.size, self.names), self.progress, f"blocks ({label})"
        ):
            weight += block["sample_weight"].sum(dtype=np.float64)
            for name, digest in self.digests.items() if self.weight is None else ():
                digest.update(np.ascontiguousarray(block[name], self.dtype))
            yield self._rows(block)
        if self.weight is None and weight == 0:
            raise ValueError(
                "A pass had no rows. batches() must start from the beginning each time."
            )
        if self.weight is not None and not np.isclose(weight, self.weight, rtol=1e-9, atol=0):
            raise ValueError(
                f"One pass had {self.weight:,.0f} rows, and another {weight:,.0f}. "
                "batches() must start from the beginning each time, and yield the same rows."
            )
        self.weight = weight
