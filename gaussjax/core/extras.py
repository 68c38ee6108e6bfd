"""Optional dependencies, imported when they are first needed."""

import importlib
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def require(module: str, extra: str) -> Any:
    """Imports `module`, or says how to install the extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}. Install it with: pip install "gaussjax[{extra}]", '
            f'or in a clone: pip install ".[{extra}]"'
        ) from error


def with_progress(items: Iterable[T], shown: bool, unit: str) -> Iterable[T]:
    """`items`, behind a progress bar if one was asked for."""
    return require("tqdm.auto", "progress").tqdm(items, unit=f" {unit}") if shown else items
