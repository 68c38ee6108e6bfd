"""Saves a streamed fit between passes, and finds it again.

The format is a NumPy archive: `format`, `identity`, `n_passes`, `n_restarts`, `history`, and the
model's arrays under `model`. Entries under `loop` are no part of it. They let the release that
wrote them go on bit for bit, and any other goes on from the model alone.
"""

import io
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from gaussjax.core.files import fingerprint, require_path, write_atomically
from gaussjax.distributions.mixture import Mixture

T = TypeVar("T")

_FORMAT = 2
_DAMAGE = (EOFError, KeyError, TypeError, ValueError, NotImplementedError, zipfile.BadZipFile)
_REMEDY = "Delete it to start again, or pass another path."


def _named(prefix: str, tree: Any) -> dict[str, Any]:
    return {prefix + jax.tree_util.keystr(path): a for path, a in jax.tree.leaves_with_path(tree)}


def identify(asked: dict[str, Any]) -> bytes:
    """By the names and values of the leaves alone, so that a later release finds the same."""
    entries = _named("", asked)
    return fingerprint(sorted(entries), entries)


class Saved(NamedTuple):
    """What a checkpoint holds."""

    model: Mixture
    n_passes: int
    n_restarts: int
    history: np.ndarray | None
    entries: dict[str, np.ndarray]

    def loop(self, fresh: T) -> T:
        """The loop's saved state if it has the layout of this one, and otherwise this one."""
        return _filled(fresh, "loop", self.entries) or fresh


def _filled(like: T, prefix: str, entries: dict[str, np.ndarray]) -> T | None:
    wanted = _named(prefix, like)
    if any(name not in entries or entries[name].shape != np.shape(a) for name, a in wanted.items()):
        return None
    leaves = [entries[name].astype(a.dtype)[()] for name, a in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def write(
    path: str | os.PathLike, identity: bytes, model: Mixture, loop: Any, **counts: Any
) -> None:
    buffer, arrays = io.BytesIO(), _named("model", model) | _named("loop", loop) | counts
    np.savez(buffer, format=_FORMAT, identity=identity.hex(), **arrays)
    write_atomically(path, buffer.getvalue())


def read(path: str | os.PathLike, identity: bytes, like: Mixture) -> Saved | None:
    """What was saved, or None if there is no file yet."""
    require_path(path)
    if not Path(path).exists():
        return None
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            entries = dict(archive)
        version, model, progress = int(entries["format"]), None, (0, 0, None, {})
        if version == 1:  # It cannot prove which rows it was made from, and so is only a start.
            model = _filled(like, ".best", entries)
        elif version == _FORMAT and entries["identity"] == identity.hex():
            counts = int(entries["n_passes"]), int(entries["n_restarts"])
            model, progress = (
                _filled(like, "model", entries),
                (*counts, entries["history"], entries),
            )
    except _DAMAGE as error:
        raise ValueError(f"{path} is not a whole gaussjax checkpoint. {_REMEDY}") from error
    if version > _FORMAT:
        raise ValueError(f"{path} is the checkpoint of a newer release. Upgrade gaussjax.")
    if model is None:
        raise ValueError(f"{path} is the checkpoint of other data, options or key. {_REMEDY}")
    return Saved(model, *progress)
