"""Writes a file so that a crash leaves the old one or the new one, and never a part of either."""

import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike, content: bytes) -> None:
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
