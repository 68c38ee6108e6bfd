"""The keywords that the fitting functions share, and the `Request` that they make."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from jax.sharding import Mesh

from gaussjax.core import machine
from gaussjax.core.arrays import Array, namespace
from gaussjax.covariance import structures
from gaussjax.covariance.structures import Structure
from gaussjax.data import inputs
from gaussjax.distributions.conjugate import MixturePrior
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.families.choice import read_family
from gaussjax.em.request import Frozen, Request

ROW_OPTIONS = ("sample_weight", "noise", "labels", "missing", "chunk_size", "mesh")
_PARTS = ("weights", "means", "covariances")

# A fit plans for 15.5 arrays the size of all the covariances, and its start and result add two.
_COPIES = 18


class Options(TypedDict, total=False):
    """The keywords that the fitting functions share.

    Attributes:
        covariance: "full", "tied", "diag", "spherical", one of mclust's three-letter names, or
            `LowRank(rank)`. The default is the start's own structure, or else "full".
        family: "gaussian", or "student" for heavy tails. The default is the start's own.
        degrees_of_freedom: For "student": "each", "shared", or the values at which to fix them.
        background: True for a uniform background over the rows' box, or its corners, (low, high).
        sample_weight: (N,). A weight of 2 is two rows. A row of weight 0 may hold anything.
        noise: Known measurement noise: variances, (N, D) or (D,), or covariances, (N, D, D).
        labels: (N,) known components, with −1 for unknown.
        missing: Whether NaN is integrated out. It is detected if `x` is concrete.
        prior: A `MixturePrior`, for the most probable model in place of the most likely.
            In `fit`, "auto" shrinks the covariances by a strength that comes from the data.
        frozen: Any of "weights", "means" and "covariances", or a dict from them to the indices
            or the mask of the components that keep the start's values.
        ridge: A variance to add to every diagonal, like scikit-learn's `reg_covar`.
        chunk_size: The rows in a chunk. The default follows a byte budget.
        mesh: The devices over which the rows are split, where `x` does not show them.
    """

    covariance: str | Structure | None
    family: Any
    degrees_of_freedom: Any
    background: Any
    sample_weight: Any
    noise: Any
    labels: Any
    missing: bool | None
    prior: MixturePrior | str | None
    frozen: Any
    ridge: Any
    chunk_size: int | None
    mesh: Mesh | None


def read_request(k: int, d: int, dtype: Any, start: Mixture | None, options: Options) -> Request:
    """What the options ask of a model with K components in D dimensions."""
    if unknown := sorted(set(options) - set(Options.__annotations__)):
        raise TypeError(
            f"Unknown keyword {unknown[0]!r}. Use {', '.join(Options.__annotations__)}."
        )
    covariance = options.get("covariance") or (start.structure if start else "full")
    structure = structures.resolve(covariance)
    if structure.dense:
        _require_memory(k, d, dtype)
    prior, ridge = options.get("prior"), options.get("ridge")
    if prior is not None:
        if not isinstance(prior, MixturePrior):
            raise TypeError(
                "prior must be a MixturePrior, such as MixturePrior.shared(wishart). "
                'fit, fit_stream and select also take "auto".'
            )
        prior = inputs.converted(prior, dtype).matched(k, d, dtype)
    if ridge is not None:
        (ridge,) = inputs.parameters(ridge=ridge)
        inputs.require_shape(ridge, "ridge", ())
        inputs.require(ridge, lambda r: r >= 0, "ridge is negative. Use 0 or more.")
        ridge = inputs.converted(ridge, dtype)
    frozen = _read_frozen(options.get("frozen"), start and start.gaussians(), structure)
    return Request(structure, read_family(k, d, dtype, start, options), prior, frozen, ridge)


def _require_memory(k: int, d: int, dtype: Any) -> None:
    needed = _COPIES * k * d * d * np.dtype(dtype).itemsize
    if needed < 1e9:
        return
    available = machine.memory_bytes()
    if needed > available:
        raise ValueError(
            f"Full covariances for {k} components in {d:,} dimensions need about "
            f"{needed / 1e9:,.0f} GB of memory to fit, and there are {available / 1e9:,.0f} GB. "
            'Use covariance="diag" or covariance=LowRank(rank).'
        )


def _read_frozen(frozen: Any, start: Mixture | None, structure: Structure) -> Frozen | None:
    if not frozen:
        return None
    if start is None:
        raise ValueError("frozen= keeps the values of a start. Pass one, as init= or previous=.")
    if not isinstance(frozen, Mapping):
        frozen = dict.fromkeys([frozen] if isinstance(frozen, str) else frozen, True)
    if unknown := sorted(set(frozen) - set(_PARTS)):
        raise ValueError(f"frozen= names {unknown[0]!r}. Use any of {', '.join(_PARTS)}.")
    if structure != start.structure:
        raise ValueError(
            f"frozen= needs a start with the structure {structures.label(structure)!r}. "
            "Pass covariance= when you build the start."
        )
    weights, means, covariances = (_mask(frozen.get(p, False), start.n_components) for p in _PARTS)
    if structure.shares:
        inputs.require(
            covariances,
            lambda mask: mask == mask[0],
            f"Under {structures.label(structure)!r} the components share their covariance, so one "
            "cannot be frozen alone. Freeze all, or use a structure that shares nothing.",
        )
    return Frozen(start, weights, means, covariances)


def _mask(which: Any, k: int) -> Array:
    which = inputs.numeric(which, "frozen")
    if which.dtype != bool:
        which = np.isin(np.arange(k), inputs.split_indices(which, k)[0])
    inputs.require_shape(which, "A mask in frozen", (k,), ())
    which = inputs.converted(which, bool)
    return namespace(which).broadcast_to(which, (k,))
