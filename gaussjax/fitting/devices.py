"""Finds how the rows are split over devices, so that the pass can run on each shard."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from gaussjax.core.pytree import is_concrete
from gaussjax.core.rows import Rows

F = TypeVar("F", bound=Callable[..., Any])


def place(rows: Rows, mesh: Mesh | None) -> Rows:
    """Records the mesh: the one that `x` shows, or else the one given, with all its axes."""
    shown = rows.x.sharding if is_concrete(rows.x) else jax.typeof(rows.x).sharding
    first = shown.spec[0] if isinstance(shown, NamedSharding) and len(shown.spec) else None
    if first:
        mesh, axes = shown.mesh, (first,) if isinstance(first, str) else tuple(first)  # pyright: ignore
    elif mesh is not None:
        axes = tuple(mesh.axis_names)
    else:
        return rows
    assert mesh is not None
    n_shards = int(np.prod([mesh.shape[axis] for axis in axes]))
    if len(rows) % n_shards:
        raise ValueError(
            f"{len(rows)} rows cannot be split evenly over {n_shards} devices. "
            "Pad x, and give the padding a sample_weight of zero."
        )
    return replace(rows, mesh=mesh, axes=axes)
