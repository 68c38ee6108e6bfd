"""Writes a file so that a crash leaves the old one or the new one, and never a part of either."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np


def require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, not {type(path).__name__}. The path comes first.")


def write_atomically(path: str | os.PathLike, content: bytes) -> None:
    require_path(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:  # It would name the temporary file.
        raise (
            type(error)(error.errno, error.strerror, os.fspath(path)) if error.errno else error
        ) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def fingerprint(*facts: Any) -> bytes:
    """Tells one tree of arrays and plain values from any other."""
    digest = hashlib.sha256()
    for leaf in map(np.ascontiguousarray, jax.tree.leaves(facts)):
        digest.update(f"{leaf.dtype.str}{leaf.shape}".encode())
        digest.update(leaf.reshape(-1).view(np.uint8).data)
    return digest.digest()
