"""Frozen dataclasses that JAX can pass through `jit`, `vmap` and `grad`."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike

T = TypeVar("T")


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

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in dynamic]
        return children, tuple(getattr(node, name) for name in fixed)

    def unflatten(constants: tuple[Any, ...], children: Any) -> T:
        return assemble(cls, dict(zip(dynamic + fixed, (*children, *constants), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def leading(vector: Array, like: Array) -> Array:
    """`vector` with trailing axes added, so that it broadcasts along the first axes of `like`."""
    return vector.reshape(vector.shape + (1,) * (like.ndim - vector.ndim))


def choose(condition: ArrayLike, if_true: T, if_false: T) -> T:
    """`jnp.where` over two trees. A vector condition picks along their first axis."""
    mask = jnp.asarray(condition)
    return jax.tree.map(
        lambda a, b: jnp.where(leading(mask, jnp.asarray(a)), a, b), if_true, if_false
    )


def take(tree: T, index: Any) -> T:
    """Indexes every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def cast(tree: T, dtype: Any) -> T:
    """Converts every leaf."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def all_finite(tree: Any) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def is_concrete(tree: Any) -> bool:
    """Whether the values can be read now, as they cannot inside `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def restrict(
    function: Callable[..., T], arguments: tuple, moves: list[bool]
) -> tuple[Callable[[list], T], list]:
    """`function` of only those leaves of its arguments that move, and those leaves."""
    leaves, tree = jax.tree.flatten(arguments)

    def of_moving(values: list) -> T:
        new = iter(values)
        merged = [next(new) if flag else leaf for leaf, flag in zip(leaves, moves, strict=True)]
        return function(*tree.unflatten(merged))

    return of_moving, list(itertools.compress(leaves, moves))


def sparse_jvp(function: Callable[..., T], primals: tuple, tangents: tuple) -> T:
    """The tangent from `jax.jvp`, with no work or memory for tangents that are symbolic zeros."""
    leaves = jax.tree.leaves(tangents)
    moves = [not isinstance(t, SymbolicZero) for t in leaves]
    of_moving, moving = restrict(function, primals, moves)
    return jax.jvp(of_moving, (moving,), (list(itertools.compress(leaves, moves)),))[1]
