"""Keeps a model's column names out of compiled code, so that new names compile nothing."""

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax

from gaussjax.core.pytree import assemble

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Names = tuple[str | int, ...] | None


def _has_names(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and "columns" in vars(node)


def named(tree: T, columns: Names) -> T:
    """`tree`, with these names on each of the outermost nodes that can have any."""

    def rename(node: Any) -> Any:
        if not _has_names(node) or node.columns == columns:
            return node
        return assemble(type(node), vars(node) | {"columns": columns})

    return jax.tree.map(rename, tree, is_leaf=_has_names)


def nameless(*static: int) -> Callable[[F], F]:
    """`jit` with these static arguments, for a function that has no use for names."""

    def decorate(function: F) -> F:
        compiled = jax.jit(function, static_argnums=static)

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            bare = (a if i in static else named(a, None) for i, a in enumerate(arguments))
            return compiled(*bare, **named(keywords, None))

        return cast(F, call)

    return decorate
