"""Cuts a stream of batches of any sizes into blocks of one size, so that nothing recompiles."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gaussjax.core.naming import Names
from gaussjax.data import inputs
from gaussjax.data.columns import in_order, names_of

Block = dict[str, np.ndarray]
Batches = Callable[[], Iterable[Any]]

BLOCK_BYTES = 8 << 20
BY_ROW = ("sample_weight", "noise", "labels")
_FIELDS = ("x", *BY_ROW)


def as_fields(batch: Any, names: Names) -> Block:
    """A batch is rows, or a dict with "x" and any per-row options. A frame follows `names`."""
    first: Any = batch[0] if isinstance(batch, list | tuple) and batch else None
    if np.ndim(first) > 1 or (isinstance(batch, tuple) and hasattr(first, "shape")):
        raise TypeError(
            "A batch is several arrays, such as a loader's (x, y), and nothing says what they are. "
            'Yield x alone, or a dict: {"x": x, "labels": y} or {"x": x, "sample_weight": w}.'
        )
    batch = batch if isinstance(batch, Mapping) else {"x": batch}
    if "x" not in batch or set(batch) - set(_FIELDS):
        raise ValueError(f"A batch has the keys {list(batch)}. Use x, and any of {BY_ROW}.")
    if names is None and names_of(batch["x"]):
        raise ValueError(
            "The batches differ: only some have column names. Give all the same columns."
        )
    ordered = {k: in_order(v, names, k) if k in ("x", "noise") else v for k, v in batch.items()}
    fields = {
        k: np.asarray(inputs.numeric(v, k)) for k, v in ordered.items() if v is not None or k == "x"
    }
    x = fields["x"] = fields["x"][:, None] if fields["x"].ndim == 1 else fields["x"]
    inputs.require_shape(x, "A batch", (len(x) if x.ndim else "N", "D"))
    fields.setdefault("sample_weight", np.broadcast_to(np.float32(1), len(x)))
    if "noise" in fields and fields["noise"].shape in ((), x.shape[1:]):
        fields["noise"] = np.broadcast_to(fields["noise"], x.shape)
    for name, array in fields.items():
        inputs.require_shape(array, f"A batch's {name}", (len(x), *array.shape[1:]))
    return fields


def blocks(batches: Batches, size: int, names: Names) -> Iterator[Block]:
    """One pass over the stream. The last block may be short."""
    pieces: list[Block] = []
    room, first = size, None
    for batch in batches():
        fields = as_fields(batch, names)
        layout = {name: array.shape[1:] for name, array in fields.items()}
        first = first or layout
        if layout != first:
            raise ValueError(
                f"The batches differ: {first}, then {layout}. Give all the same columns."
            )
        start, n = 0, len(fields["x"])
        while start < n:
            # Copied, because a reader may fill the same buffer again for its next batch.
            pieces.append({name: np.array(a[start : start + room]) for name, a in fields.items()})
            taken = len(pieces[-1]["x"])
            start, room = start + taken, room - taken
            _release(batch)
            if room == 0:
                yield _join(pieces)
                pieces, room = [], size
    if pieces:
        yield _join(pieces)


def _join(pieces: list[Block]) -> Block:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _release(batch: Any) -> None:
    """Tells the system that the pages read from a memory map need not stay resident."""
    for array in batch.values() if isinstance(batch, Mapping) else [batch]:
        # A copy-on-write map would lose its changes. Windows has no such advice.
        if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
            owner: Any = array
            while isinstance(owner, np.ndarray):
                owner = owner.base
            if isinstance(owner, mmap.mmap):
                owner.madvise(mmap.MADV_DONTNEED)
