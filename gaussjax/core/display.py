"""What the printed summaries of models share."""

from typing import Any

import jax
import numpy as np

from gaussjax.core.pytree import is_concrete


def is_printable(model: Any) -> bool:
    """Whether a model holds numbers, and not tracers or the placeholders of a `jax.tree.map`."""
    leaves = jax.tree.leaves(model)
    return bool(leaves) and is_concrete(leaves) and all(isinstance(a, jax.Array) for a in leaves)


def brief(vector: Any) -> str:
    """A short vector whole, and the ends of a long one."""
    cells = (
        [str(a) for a in vector]
        if isinstance(vector, tuple)
        else [f"{a:.4g}" for a in np.asarray(vector)]
    )
    return "[" + " ".join(cells if len(cells) <= 6 else [*cells[:3], "...", *cells[-2:]]) + "]"
