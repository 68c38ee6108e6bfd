"""The one way in for users' rows, with all that comes with each of them.

Rows that NumPy can read stay in NumPy, where a plain call cuts them into blocks.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.naming import Names
from gaussjax.core.pytree import is_concrete
from gaussjax.core.status import Status
from gaussjax.data import inputs
from gaussjax.data.census import refuse
from gaussjax.data.columns import in_order, names_of
from gaussjax.data.rows import Rows
from gaussjax.data.space import BLUR, Space, is_narrowed, rounding_error, spaced
from gaussjax.data.spacing import local_spread


def read_rows(
    x: Any,
    dtype: Any = None,
    names: Names = None,
    sample_weight: Any = None,
    noise: Any = None,
    labels: Any = None,
    missing: bool | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> Rows:
    """The rows in this precision or their own, with shapes checked. A frame follows `names`."""
    names, x = names or names_of(x), inputs.numeric(in_order(x, names), "x")
    dtype = np.dtype(dtype or inputs.float_dtype(x))
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(
            f"x has shape {x.shape}. Pass an array of shape (N, D), with one point in each row. "
            "For a batch of data sets, use jax.vmap."
        )
    if sample_weight is not None:
        sample_weight = inputs.numeric(sample_weight, "sample_weight")
        inputs.require_shape(sample_weight, "sample_weight", (len(x),))
    if is_narrowed(x, dtype):
        _require_room(x, sample_weight, names)
    if labels is not None:
        labels = inputs.numeric(labels, "labels")
        inputs.require_shape(labels, "labels", (len(x),))
        labels = np.nan_to_num(labels, nan=-1) if isinstance(labels, np.ndarray) else labels
        inputs.require(labels, lambda a: a == np.round(a), Status.INVALID_LABEL.message)
    rows = Rows(
        inputs.converted(x, dtype),
        None if sample_weight is None else inputs.converted(sample_weight, dtype),
        noise_of_rows(in_order(noise, names, "noise"), x.shape, dtype),
        None if labels is None else inputs.converted(labels, np.int32),
        missing=bool(missing),
        chunk_size=None if chunk_size is None else inputs.count(chunk_size, "chunk_size"),
    )
    if len(x) == 0:  # One row of zero weight says the same, and needs no special case.
        rows = Rows(np.zeros((1, x.shape[1]), dtype), np.zeros(1, dtype))
    return place(rows, mesh)


def read_points(
    x: Any, space: Space, missing: bool | None, noise: Any, chunk_size: int | None
) -> tuple[Rows, tuple[int, ...]]:
    """The points of a query as rows, and the leading axes that they came with."""
    x, dtype = space.read(x)
    flat = inputs.converted(x if x.ndim == 2 else inputs.flatten_rows(x), dtype)
    rows = Rows(
        flat,
        noise=noise_of_rows(in_order(noise, space.names, "noise"), x.shape, dtype),
        missing=inputs.has_missing(flat, missing),
        chunk_size=None if chunk_size is None else inputs.count(chunk_size, "chunk_size"),
    )
    return place(rows, None), x.shape[:-1]


def noise_of_rows(noise: Any, shape: tuple[int, ...], dtype: Any) -> Array | None:
    """`noise=`, for points of this shape, as variances, (N, D), or covariances, (N, D, D)."""
    if noise is None:
        return None
    noise, size = inputs.numeric(noise, "noise"), shape[-1]
    column = [shape[:-1]] if size == 1 else []
    inputs.require_shape(noise, "noise", shape, (*shape, size), (size,), (), *column)
    noise = inputs.converted(noise, dtype)
    if noise.ndim > len(shape):
        return noise.reshape(-1, size, size)
    noise = noise[..., None] if noise.shape in column else noise
    return inputs.flatten_rows(namespace(noise).broadcast_to(noise, shape))


def place(rows: Rows, mesh: Mesh | None) -> Rows:
    """Records the mesh: the one that `x` shows, or else the one given, with all its axes."""
    if mesh is not None:
        inputs.require_kind(mesh, "mesh", Mesh)
    x: Any = rows.x
    shown: Any = getattr(x, "sharding", None) if is_concrete(x) else jax.typeof(x).sharding
    first = shown.spec[0] if isinstance(shown, NamedSharding) and len(shown.spec) else None
    if first:
        found, axes = shown.mesh, (first,) if isinstance(first, str) else tuple(first)
    elif mesh is not None:
        found, axes = mesh, tuple(mesh.axis_names)
    else:
        on_host = isinstance(x, np.ndarray) and is_concrete(rows)
        return rows.map(np.asarray) if on_host else rows
    n_shards = math.prod(found.shape[axis] for axis in axes)
    if len(rows) % n_shards:
        raise ValueError(
            f"{len(rows)} rows cannot be split evenly over {n_shards} devices. "
            "Pad x, and give the padding a sample_weight of zero."
        )
    if is_concrete(rows):
        with control.plainly():
            rows = jax.device_put(rows, NamedSharding(found, PartitionSpec(axes)))
    return replace(rows, mesh=found, axes=axes)


def _require_room(x: np.ndarray, weights: Any, names: Sequence | None) -> None:
    """Refuses data that float32 would blur, while its digits can still be seen."""
    known = weights is not None and is_concrete(weights)
    live = np.flatnonzero(np.asarray(weights)) if known else None
    n = len(x) if live is None else len(live)
    if n < 2:
        return
    picks = spaced(n)
    sample = x[picks if live is None else live[picks]].astype(np.float64)
    with np.errstate(all="ignore"):
        sample = np.where(np.isfinite(sample), sample, np.nan)
        narrow = sample.astype(np.float32)
        # A few far values may round coarsely without harm. A tenth of the column may not.
        error = np.quantile(rounding_error(sample), 1 - BLUR, axis=0)
        spread = local_spread(sample)
        real = spread > 1e-14 * np.nan_to_num(np.abs(sample)).max(0)  # Not float64's own rounding.
    blurred = {
        Status.OUT_OF_RANGE: np.isinf(narrow).any(0),
        Status.LOW_PRECISION: real & (error > BLUR * spread),
    }
    refuse(blurred, names)
