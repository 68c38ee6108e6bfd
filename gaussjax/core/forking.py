"""JAX's threads do not survive a fork, so a child that used them would hang. It is told instead."""

import os

from jax._src.xla_bridge import backends_are_initialized

_fork = {"after_jax_started": False, "in_child": False}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _fork.update(after_jax_started=backends_are_initialized()),
        after_in_child=lambda: _fork.update(in_child=_fork["after_jax_started"]),
    )


def require_unforked() -> None:
    if _fork["in_child"]:
        raise RuntimeError(
            "This process was forked after JAX had started, and would hang. Start it with spawn: "
            'multiprocessing.get_context("spawn").'
        )
