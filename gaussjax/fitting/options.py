"""Packs the keywords that the fitting functions share into `Rows` and a `Spec`, once."""

from collections.abc import Mapping
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh
from jaxtyping import Array

from gaussjax import structures
from gaussjax.conjugate import MixturePrior
from gaussjax.core import devices, inputs
from gaussjax.core.pytree import cast, is_concrete
from gaussjax.core.rows import Rows
from gaussjax.fitting.census import refuse
from gaussjax.fitting.floor import local_spread
from gaussjax.fitting.maximisation import Frozen, Spec
from gaussjax.fitting.result import Status
from gaussjax.mixture import Mixture
from gaussjax.structures import Structure

ROW_OPTIONS = ("sample_weight", "noise", "labels", "missing", "chunk_size", "mesh")
_PARTS = ("weights", "means", "covariances")

# About this many arrays the size of all the covariances are alive at once in a step.
_COPIES = 12


class Options(TypedDict, total=False):
    """The keywords that the fitting functions share.

    Attributes:
        covariance: "full", "tied", "diag", "spherical", one of mclust's three-letter names, or
            `LowRank(rank)`. The default is the start's own structure, or else "full".
        sample_weight: (N,). A weight of 2 is two rows. A row of weight 0 may hold anything.
        noise: Known measurement noise: variances, (N, D) or (D,), or covariances, (N, D, D).
        labels: (N,) known components, with −1 for unknown.
        missing: Whether NaN is integrated out. It is detected if `x` is concrete.
        prior: A `MixturePrior`, for the most probable model in place of the most likely.
        frozen: Any of "weights", "means" and "covariances", or a dict from them to the indices
            or the mask of the components that keep the start's values.
        ridge: A variance to add to every diagonal, like scikit-learn's `reg_covar`.
        chunk_size: The rows in a chunk. The default follows a byte budget.
        mesh: The devices over which the rows are split, where `x` does not show them.
    """

    covariance: str | Structure | None
    sample_weight: Any
    noise: Any
    labels: Any
    missing: bool | None
    prior: MixturePrior | None
    frozen: Any
    ridge: Any
    chunk_size: int | None
    mesh: Mesh | None


def column_names(x: Any) -> list | None:
    return list(x.columns) if hasattr(x, "columns") else None


def pack(x: Any, start: Mixture | int, options: Options) -> tuple[Rows, Spec, Mixture | None]:
    """Converts the arguments and checks their shapes."""
    if not isinstance(start, Mixture | int | np.integer):
        raise TypeError(f"Expected a Mixture to start from, not {type(start).__name__}.")
    model = start if isinstance(start, Mixture) else None
    by_row = {name: options.get(name) for name in ROW_OPTIONS}
    exact = jnp.issubdtype((array := inputs.numeric(x, "x")).dtype, jnp.floating)
    dtype = inputs.float_dtype(array if exact or model is None else model.means)
    rows = pack_rows(array, dtype, column_names(x), **by_row)  # pyright: ignore
    model = cast(model, rows.x.dtype)
    k = model.n_components if model else inputs.count(start, "n_components")
    if model is not None:
        inputs.require_shape(model.weights, "The start's weights", ("K",))
        inputs.require_shape(rows.x, "x", ("N", model.n_features))
        for leaf in jax.tree.leaves(model):
            inputs.require(leaf, np.isfinite, Status.INVALID_START.message)
    return rows, pack_spec(k, rows.x.shape[1], rows.x.dtype, model, options), model


def pack_rows(
    x: Any,
    dtype: np.dtype,
    names: list | None = None,
    sample_weight: Any = None,
    noise: Any = None,
    labels: Any = None,
    missing: bool | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> Rows:
    """The rows on their devices, in this precision."""
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(
            f"x has shape {x.shape}. Pass an array of shape (N, D), with one point in each row. "
            "For a batch of data sets, use jax.vmap."
        )
    n = len(x)
    if sample_weight is not None:
        sample_weight = inputs.numeric(sample_weight, "sample_weight")
        inputs.require_shape(sample_weight, "sample_weight", (n,))
    if isinstance(x, np.ndarray) and not np.can_cast(x.dtype, dtype) and dtype.itemsize < 8:
        _require_room(x, sample_weight, names)
    if labels is not None:
        labels = inputs.numeric(labels, "labels")
        inputs.require_shape(labels, "labels", (n,))
        inputs.require(labels, lambda a: a == np.round(a), Status.INVALID_LABEL.message)
        labels = inputs.to_device(labels, np.int32)
    x = inputs.to_device(x, dtype)
    rows = Rows(
        x,
        None if sample_weight is None else inputs.to_device(sample_weight, dtype),
        inputs.noise_of_rows(noise, x),
        labels,
        missing=bool(missing),
        chunk_size=None if chunk_size is None else inputs.count(chunk_size, "chunk_size"),
    )
    if n == 0:  # One row of zero weight says the same, and needs no special case.
        rows = Rows(
            inputs.to_device(np.zeros((1, x.shape[1])), dtype), inputs.to_device(np.zeros(1), dtype)
        )
    return devices.place(rows, mesh)


def _require_room(x: np.ndarray, weights: Any, names: list | None) -> None:
    """Refuses data that float32 would blur, while its digits can still be seen."""
    live = (
        np.flatnonzero(np.asarray(weights))
        if weights is not None and is_concrete(weights)
        else None
    )
    n = len(x) if live is None else len(live)
    picks = np.linspace(0, n - 1, min(n, 2048)).astype(int)
    sample = x[picks if live is None else live[picks]].astype(np.float64)
    if n < 2:
        return
    with np.errstate(all="ignore"):
        sample = np.where(np.isfinite(sample), sample, np.nan)
        narrow = sample.astype(np.float32)
        # A few far values may round coarsely without harm. A tenth of the column may not.
        error = np.quantile(np.nan_to_num(np.abs(narrow - sample), posinf=0), 0.9, axis=0)
        spread = local_spread(sample, np)
        real = spread > 1e-14 * np.nan_to_num(np.abs(sample)).max(0)  # Not float64's own rounding.
    blurred = {
        Status.OUT_OF_RANGE: np.isinf(narrow).any(0),
        Status.LOW_PRECISION: real & (error > 0.1 * spread),
    }
    refuse(blurred, names)  # pyright: ignore[reportArgumentType]


def pack_spec(k: int, d: int, dtype: Any, start: Mixture | None, options: Options) -> Spec:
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
            raise TypeError("prior must be a MixturePrior. Wrap it: MixturePrior.shared(prior).")
        prior = prior.matched(k, d, dtype)
    if ridge is not None:
        (ridge,) = inputs.parameters(ridge=ridge)
        inputs.require_shape(ridge, "ridge", ())
        inputs.require(ridge, lambda r: r >= 0, "ridge is negative. Use 0 or more.")
        ridge = inputs.to_device(ridge, dtype)
    return Spec(structure, prior, _pack_frozen(options.get("frozen"), start, structure), ridge)


def _require_memory(k: int, d: int, dtype: Any) -> None:
    needed = _COPIES * k * d * d * np.dtype(dtype).itemsize
    if needed < 1e9:
        return
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    available = on_device or psutil.virtual_memory().total
    if needed > available:
        raise ValueError(
            f"Full covariances for {k} components in {d:,} dimensions need about "
            f"{needed / 1e9:,.0f} GB of memory to fit, and there are {available / 1e9:,.0f} GB. "
            'Use covariance="diag" or covariance=LowRank(rank).'
        )


def _pack_frozen(frozen: Any, start: Mixture | None, structure: Structure) -> Frozen | None:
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
    with inputs.eagerly(which):
        return jnp.broadcast_to(which, (k,))
