"""Models in safetensors files: the arrays as they are, and the tree around them as JSON.

The names of the classes in `_KINDS`, and of their fields, are the file format. Renaming one takes
a new version, and a migration from the old. Version 2 added the checksum and the fields that hold
names, which in a version 1 file take their defaults.
"""

import dataclasses
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gaussjax.core import extras
from gaussjax.core.files import fingerprint, require_path, write_atomically
from gaussjax.core.pytree import assemble
from gaussjax.core.status import USE_FLOAT64
from gaussjax.covariance import structures
from gaussjax.covariance.storage import Cholesky, Diagonal, Factors, Scalar
from gaussjax.covariance.structures import LowRank, Structure
from gaussjax.distributions.background import BackgroundMixture
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.distributions.gaussian import Canonical, Gaussian, Masked
from gaussjax.distributions.linear import LinearGaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.posterior import Posterior
from gaussjax.distributions.student import StudentMixture, StudentT
from gaussjax.em.online import OnlineState
from gaussjax.iterate.result import Fit
from gaussjax.search.variational import VariationalFit

FORMAT_VERSION = 2

_MODELS = (
    Gaussian,
    Canonical,
    Masked,
    LinearGaussian,
    Mixture,
    Fit,
    NormalInverseWishart,
    MixturePrior,
    StudentT,
    StudentMixture,
    BackgroundMixture,
    Posterior,
    VariationalFit,
    OnlineState,
)
_KINDS = {kind.__name__: kind for kind in (*_MODELS, Cholesky, Diagonal, Scalar, Factors)}


def save(path: str | os.PathLike, model: Any) -> None:
    """Writes a model or a `Fit`, bit for bit. A crash never leaves a partial file."""
    require_path(path)
    if type(model) not in _MODELS:
        names = ", ".join(kind.__name__ for kind in _MODELS)
        raise TypeError(
            f"A {type(model).__name__} cannot be saved. save(path, model) takes {names}."
        )
    arrays: dict[str, np.ndarray] = {}

    def describe(node: Any, name: str) -> Any:
        if node is None or isinstance(node, int):
            return node
        if isinstance(node, str):
            return {"text": node}
        if isinstance(node, tuple):
            return list(node)
        if isinstance(node, Structure):
            return {"rank": node.rank} if isinstance(node, LowRank) else {"structure": node.name}
        if type(node) in _KINDS.values():
            fields = {k: describe(v, f"{name}.{k}".lstrip(".")) for k, v in vars(node).items()}
            return {"kind": type(node).__name__, "fields": fields}
        arrays[name] = np.array(node, order="C")
        return name

    metadata = {"gaussjax": str(FORMAT_VERSION), "model": json.dumps(describe(model, ""))}
    metadata["sha256"] = _checksum(metadata, arrays)
    write_atomically(path, extras.require("safetensors.numpy", "save").save(arrays, metadata))


def load(path: str | os.PathLike, *, dtype: Any = None) -> Any:
    """Reads what `save` wrote. No code in the file is run.

    A float64 model is refused where JAX would round it, unless `dtype=` asks for that.
    """
    safetensors = extras.require("safetensors", "save")
    require_path(path)
    open(path, "rb").close()  # Its errors name the path, which those of safetensors do not.
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            _require_known(path, metadata.get("gaussjax", ""))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a safetensors file. Copy it or save it again."
        ) from error

    # Only version 1 may lack a checksum.
    checked = metadata["gaussjax"] != "1" or len(metadata) > 2
    if checked and metadata.get("sha256") != _checksum(metadata, arrays):
        raise ValueError(f"{path} is damaged: its checksum differs. Copy it or save it again.")

    for name, array in arrays.items():
        if jnp.issubdtype(array.dtype, jnp.floating):
            array = arrays[name] = array.astype(dtype or array.dtype)
            if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
                raise ValueError(
                    f"{path} would be rounded from float64. To keep every digit, {USE_FLOAT64}. "
                    'To round it, pass dtype="float32".'
                )

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(node)
        if not isinstance(node, dict):
            return jax.device_put(arrays[node]) if isinstance(node, str) else node
        if "text" in node:
            return node["text"]
        if "kind" not in node:
            return (
                LowRank(node["rank"]) if "rank" in node else structures.resolve(node["structure"])
            )
        kind = _KINDS[node["kind"]]
        saved = {f.name: None for f in dataclasses.fields(kind) if f.default is None} | node[
            "fields"
        ]
        return assemble(kind, {f.name: build(saved[f.name]) for f in dataclasses.fields(kind)})

    try:
        return build(json.loads(metadata["model"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its model is incomplete. Save it again.") from error


def _checksum(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    return fingerprint(
        metadata["gaussjax"], metadata.get("model", ""), sorted(arrays), arrays
    ).hex()


def _require_known(path: str | os.PathLike, version: str) -> None:
    if not version.isdecimal():
        raise ValueError(f"{path} is not a gaussjax file. Load it with the library that wrote it.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}. "
            "Upgrade gaussjax."
        )
