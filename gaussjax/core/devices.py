"""Finds how the rows are split over devices, so that each shard can be walked where it lies."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gaussjax.core.pytree import is_concrete, restrict
from gaussjax.core.rows import Rows

F = TypeVar("F", bound=Callable[..., Any])


def place(rows: Rows, mesh: Mesh | None) -> Rows:
    """Records the mesh: the one that `x` shows, or else the one given, with all its axes."""
    shown: Any = rows.x.sharding if is_concrete(rows.x) else jax.typeof(rows.x).sharding
    first = shown.spec[0] if isinstance(shown, NamedSharding) and len(shown.spec) else None
    if first:
        found, axes = shown.mesh, (first,) if isinstance(first, str) else tuple(first)
    elif mesh is not None:
        found, axes = mesh, tuple(mesh.axis_names)
    else:
        return rows
    n_shards = math.prod(found.shape[axis] for axis in axes)
    if len(rows) % n_shards:
        raise ValueError(
            f"{len(rows)} rows cannot be split evenly over {n_shards} devices. "
            "Pad x, and give the padding a sample_weight of zero."
        )
    return replace(rows, mesh=found, axes=axes)  # pyright: ignore[reportArgumentType]


def compiled(*static: int, by_rows: bool = False) -> Callable[[F], F]:
    """`jit` with these static arguments, for a function that walks over `Rows`.

    On an explicit mesh every operation would have to state its sharding. So the function runs with
    the axes made automatic. Its results are replicated, or if `by_rows`, split as the rows are.
    """

    def decorate(function: F) -> Any:
        def run(*arguments: Any) -> Any:
            is_traced = [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments)]
            of_traced, traced = restrict(function, arguments, is_traced)
            meshes = (jax.typeof(leaf).sharding.mesh for leaf in traced)
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return function(*arguments)
            axes = [a.axes for a in arguments if isinstance(a, Rows) and a.axes and by_rows]
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(of_traced, out_sharding=PartitionSpec(*axes))(traced)

        return jax.jit(wraps(function)(run), static_argnums=static)

    return decorate
