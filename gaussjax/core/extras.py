"""Optional dependencies, imported when they are first needed."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports `module`, or says how to install the extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}. Install it with: pip install "gaussjax[{extra}]", '
            f'or in a clone: pip install ".[{extra}]"'
        ) from error
