"""Frozen dataclasses that JAX can pass through `jit`, `vmap` and `grad`.

Sums and casts of trees come from `optax.tree`. What is here works along a leading axis, or on
NumPy's arrays as they are, which its helpers do not.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.core
import numpy as np
import optax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gaussjax.core.arrays import Array, namespace

T = TypeVar("T")

# Each check of an index would be a kernel of its own, in the innermost loop.
TRUSTED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Marks a field as part of the compiled program, and not of its input."""
    return dataclasses.field(default=default, metadata={"static": True})


def assemble(cls: type[T], fields: dict[str, Any]) -> T:
    """An instance that skips `__init__` and its checks: JAX rebuilds trees around placeholders."""
    node = object.__new__(cls)
    vars(node).update(fields)
    return node


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass and registers it with JAX.

    `register_dataclass` is avoided: it can give two classes with the same fields the same tree
    structure, and `jit` then runs one class's code for the other.
    """
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]
    dynamic = [f.name for f in fields if not f.metadata.get("static")]
    fixed = [f.name for f in fields if f.metadata.get("static")]
    keys = [jax.tree_util.GetAttrKey(name) for name in dynamic]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(node)
        return [values[name] for name in dynamic], tuple([values[name] for name in fixed])

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(node)
        return list(zip(keys, children, strict=True)), constants

    def unflatten(constants: tuple[Any, ...], children: Any) -> Any:
        return assemble(cls, dict(zip(dynamic + fixed, (*children, *constants), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def leading(vector: Array, like: Array) -> Array:
    """`vector` with trailing axes added, so that it broadcasts along the first axes of `like`."""
    return vector.reshape(vector.shape + (1,) * (np.ndim(like) - vector.ndim))


def choose(condition: Any, if_true: T, if_false: T) -> T:
    """`where` over two trees. A vector condition picks along their first axis."""
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    pick = lambda a, b: namespace(condition, a, b).where(leading(condition, a), a, b)
    return jax.tree.map(lambda a, b: a if a is b else pick(a, b), if_true, if_false)


def cast(tree: T, dtype: Any) -> T:
    """`optax.tree.cast`, whose own signature forgets the type of the tree."""
    return optax.tree.cast(tree, dtype)  # pyright: ignore[reportArgumentType, reportReturnType]


def take(tree: T, index: Any) -> T:
    """Indexes every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def pick(tree: T, index: Array) -> T:
    """`take`, for indices that are known to be in range."""
    if index.size > 1:
        return jax.tree.map(lambda a: a.at[index].get(**TRUSTED), tree)
    first, keeps_axis = index.reshape(()), index.ndim > 0
    one = lambda a: lax.dynamic_index_in_dim(a, first, 0, keeps_axis, allow_negative_indices=False)
    return jax.tree.map(one, tree)


def put(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def ravel(tree: Any) -> Array:
    """All the leaves, as one vector."""
    leaves = jax.tree.leaves(tree)
    return namespace(*leaves).concatenate([leaf.ravel() for leaf in leaves])


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure and shapes of a tree. Unlike `ravel_pytree`'s, it can be a static argument."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(tree: Any) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return Layout(structure, tuple(leaf.shape for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unravel(self, vector: Array) -> Any:
        leaves, end = [], 0
        for shape in self.shapes:
            start, end = end, end + math.prod(shape)
            leaves.append(vector[start:end].reshape(shape))
        return self.structure.unflatten(leaves)


def all_finite(tree: Any) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    xp = namespace(*(leaves := jax.tree.leaves(tree)))
    return xp.stack([xp.isfinite(leaf).all() for leaf in leaves]).all()


def is_concrete(tree: Any) -> bool:
    """Whether the values can be read now, as they cannot inside `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def sparse_jvp(function: Callable[..., T], primals: tuple, tangents: tuple) -> T:
    """The tangent from `jax.jvp`, with no work or memory for tangents that are symbolic zeros."""
    import equinox  # Slow to import, and plain calls seldom need it.

    moves = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    moving, fixed = equinox.partition(primals, moves)
    of_moving = lambda moving: function(*equinox.combine(moving, fixed))
    return jax.jvp(of_moving, (moving,), (equinox.filter(tangents, moves),))[1]
