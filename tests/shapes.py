"""A type checker for jaxtyping that looks at array annotations alone. pyright has the rest."""

import functools
import inspect
import types
import typing

from jaxtyping import AbstractArray


def _choices(annotation):
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    return tuple(m for m in members if isinstance(m, type) and issubclass(m, AbstractArray))


def arrays_only(function):
    signature = inspect.signature(function)
    wanted = {name: _choices(p.annotation) for name, p in signature.parameters.items()}
    wanted["return"] = _choices(signature.return_annotation)

    def check(name, value):
        if wanted[name] and hasattr(value, "shape") and not isinstance(value, wanted[name]):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {wanted[name]}")
        return value

    @functools.wraps(function)
    def checked(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            check(name, value)
        return check("return", function(*arguments, **keywords))

    return checked
