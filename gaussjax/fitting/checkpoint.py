"""Saves the state of a streamed fit between passes, and finds it again."""

import hashlib
import io
import os
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from gaussjax.core.files import write_atomically

T = TypeVar("T")

_FORMAT = 1


def fingerprint(*facts: Any) -> str:
    """Tells one fit from another, by the arrays that define it."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(facts):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _named(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def write(path: str | os.PathLike, identity: str, state: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, format=_FORMAT, identity=identity, **_named(state))
    write_atomically(path, buffer.getvalue())


def read(path: str | os.PathLike, identity: str, like: T) -> T | None:
    """The state that was saved, or None if there is no file yet."""
    if not Path(path).exists():
        return None
    remedy = "Delete it to start again, or pass another path."
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as saved:
            same = saved["format"] == _FORMAT and saved["identity"] == identity
            leaves = [jax.device_put(saved[name]) for name in _named(like)] if same else []
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a whole gaussjax checkpoint. {remedy}") from error
    if not same:
        raise ValueError(f"{path} is the checkpoint of other data, options or key. {remedy}")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
