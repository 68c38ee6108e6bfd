"""Lets a compiled function take arrays that are split over an explicit mesh."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.sharding import PartitionSpec


def on_any_mesh(function: Callable, by_rows: bool = False) -> Callable:
    """`function`, to be traced with the axes of any explicit mesh made automatic.

    Otherwise every operation would have to state its sharding. The results are replicated, or if
    `by_rows`, split over the `axes` of the argument that has them.
    """

    @wraps(function)
    def run(*arguments: Any) -> Any:
        arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
        meshes = (jax.typeof(array).sharding.mesh for array in arrays)
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*arguments)
        import equinox  # Slow to import, and plain calls seldom need it.

        traced, static = equinox.partition(arguments, equinox.is_array)
        of_traced = lambda traced: function(*equinox.combine(traced, static))
        axes = [a.axes for a in arguments if by_rows and getattr(a, "axes", None)]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(of_traced, out_sharding=PartitionSpec(*axes))(traced)

    return run
