"""Turns what users pass into arrays, or says what is wrong with it.

Shapes are always checked. Values are checked when they can be read, that is outside `jit`.
"""

import contextlib
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gaussjax.core import control, linalg
from gaussjax.core.arrays import Array, is_on_host, namespace
from gaussjax.core.forking import require_unforked
from gaussjax.core.naming import Names
from gaussjax.core.pytree import is_concrete
from gaussjax.core.status import USE_FLOAT64
from gaussjax.data.columns import is_frame, names_of, positions

T = TypeVar("T")


def numeric(value: Any, name: str) -> Any:
    """A JAX array as it is, and anything else as a NumPy array of its own precision."""
    require_unforked()
    if is_frame(value):
        names_of(value)  # Refuses a name that two columns share.
        columns = [_column(value[label], f"column {label!r} of {name}") for label in value.columns]
        return np.stack(columns, axis=1) if columns else np.empty((len(value), 0))
    if isinstance(value, list | tuple):
        value = unmasked(value) if is_concrete(value) else jnp.asarray(value)
    return _column(value, name)


def unmasked(value: Any) -> Any:
    """Nested lists with NaN for whatever is masked in them. NumPy would drop the masks."""
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data)
    return [unmasked(item) for item in value] if isinstance(value, list | tuple) else value


def _column(value: Any, name: str) -> Any:
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass a dense one: {name}.toarray().")
    if isinstance(value, np.ma.MaskedArray):
        value = unmasked(value)
    if hasattr(value, "isna") and value.isna().any() and value.dtype.kind not in "mM":
        value = value.astype(object).where(value.notna(), np.nan)  # pandas' NA has no float value.
    if value is None or (isinstance(value, jax.Array) and is_key(value)):
        raise TypeError(f"{name} is {'None' if value is None else 'a random key'}. Pass numbers.")
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Pad them with NaN.") from error
    if array.dtype.kind in "cmM":
        raise TypeError(f"{name} has dtype {array.dtype}. Convert it to real numbers.")
    if array.dtype.kind in "OSUT":
        for index, cell in np.ndenumerate(array):
            if isinstance(cell, str | bytes) or not (cell is None or hasattr(cell, "__float__")):
                place = f"column {index[1]} of {name}" if array.ndim == 2 else name
                raise TypeError(
                    f"Found text or another non-number in {place}: {cell!r}. "
                    "Drop it, or encode it as numbers."
                )
        return array.astype(np.float64)
    return array


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def require_key(key: Any) -> None:
    require_unforked()
    if not (isinstance(key, jax.Array | np.ndarray) and (is_key(key) or key.dtype == np.uint32)):
        raise TypeError(
            f"Expected a random key, not {type(key).__name__}. Pass jax.random.key(seed)."
        )
    if key.ndim != (not is_key(key)):
        raise TypeError(
            f"Expected one random key, not an array of shape {key.shape}. Use jax.vmap."
        )


def require_kind(value: Any, name: str, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted, hint = " or a ".join(kind.__name__ for kind in kinds), hasattr(value, "mixture")
        raise TypeError(
            f"{name} must be a {wanted}, not {type(value).__name__}." + " Pass its .mixture." * hint
        )


def float_dtype(*arrays: Any) -> np.dtype:
    """The precision to work in: the widest among the floats given, and at least float32."""
    floats = [a.dtype for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    wide = not floats or any(dtype.itemsize >= 8 for dtype in floats)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def eagerly(tree: Any) -> contextlib.AbstractContextManager:
    """A context in which work on `tree`, if it is concrete, is not staged into a caller's `jit`."""
    return control.plainly() if is_concrete(tree) else contextlib.nullcontext()


def to_device(array: Any, dtype: Any) -> Array:
    """`array` as a JAX array, which stays concrete even inside a caller's `jit`."""
    with eagerly(array), np.errstate(over="ignore"):
        if isinstance(array, jax.Array):
            return array.astype(dtype)
        # A copy, because JAX may share memory with an array that its owner goes on to change.
        return jax.device_put(np.array(array, dtype, order="C"))


def converted(tree: T, dtype: Any) -> T:
    """`tree` in this type. What NumPy can read stays with it, and so needs nothing compiled."""

    def convert(array: Any) -> Any:
        if not (is_concrete(array) and is_on_host(array)):
            return to_device(array, dtype)
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(dtype, copy=False)

    return jax.tree.map(convert, tree)


def narrowed(array: Any, dtype: Any, name: str) -> Array:
    """A parameter on the device, unless it is out of this type's range."""
    if (
        isinstance(array, np.ndarray | np.generic)
        and np.dtype(dtype).itemsize < 8 <= array.itemsize
    ):
        sizes, limits = np.abs(np.atleast_1d(array)).max(-1, initial=0), np.finfo(dtype)
        if (sizes > limits.max).any() or (
            (sizes < limits.tiny) & (sizes > 0) & (name != "mean")
        ).any():
            raise ValueError(f"{name} is out of float32's range. Rescale it, or {USE_FLOAT64}.")
    return to_device(array, dtype)


def parameters(**named: Any) -> list[Any]:
    """The parameters of a model, checked to be finite. Host arrays stay on the host."""
    arrays = [numeric(value, name) for name, value in named.items()]
    for name, array in zip(named, arrays, strict=True):
        require(array, np.isfinite, f"{name} holds NaN or infinity. Pass finite values.")
    return arrays


def require(array: Any, holds: Any, message: str) -> None:
    """Raises unless `holds(array)` is true throughout. Traced arrays pass."""
    if is_concrete(array) and not np.all(holds(np.asarray(array))):
        raise ValueError(message)


def require_shape(array: Any, name: str, *shapes: tuple[int | str, ...]) -> None:
    """Raises unless `array` has one of these shapes. A letter stands for any positive size."""
    for shape in shapes:
        if array.ndim == len(shape) and all(
            size > 0 if isinstance(wanted, str) else size == wanted
            for size, wanted in zip(array.shape, shape, strict=True)
        ):
            return
    wanted = " or ".join(str(shape).replace("'", "") for shape in shapes)
    raise ValueError(f"{name} has shape {array.shape}. Pass an array of shape {wanted}.")


def require_symmetric(matrix: Any, name: str) -> None:
    """Compares each entry with its own two variances, so that units do not matter."""

    def symmetric(a: np.ndarray) -> np.ndarray:
        spread = np.sqrt(np.abs(np.diagonal(a, axis1=-2, axis2=-1).astype(np.float64)))
        slack = (3e-4 if a.itemsize < 8 else 1e-5) * spread[..., None] * spread[..., None, :]
        return np.abs(a - a.mT.astype(np.float64)) <= slack

    require(
        matrix,
        symmetric,
        f"{name} is not symmetric. If that is rounding, pass (matrix + matrix.T) / 2.",
    )


def require_semidefinite(matrix: Any, name: str) -> None:
    def semidefinite(a: np.ndarray) -> np.ndarray:
        variances = np.abs(np.diagonal(a, axis1=-2, axis2=-1)).astype(np.float64)
        spread = np.sqrt(np.where(variances > 0, variances, 1))
        least = np.linalg.eigvalsh(a / spread[..., None] / spread[..., None, :])
        return least > -linalg.resolution(a.shape[-1], float_dtype(a))

    require_symmetric(matrix, name)
    message = f"{name} is not positive semi-definite. Remove its negative eigenvalues."
    require(matrix, semidefinite, message)


def checked_cholesky(matrix: Any, name: str, dtype: Any) -> Float[Array, "... d d"]:
    """The factor of a user's matrix. It is taken in float64 where the values can be read."""
    if not is_concrete(matrix):
        return linalg.cholesky(matrix.astype(dtype))
    require_symmetric(matrix, name)
    wide = np.asarray(matrix, np.float64)
    factor = np.empty_like(wide)
    for index in np.ndindex(wide.shape[:-2]):
        try:
            factor[index] = np.linalg.cholesky((wide[index] + wide[index].T) / 2)
        except np.linalg.LinAlgError:
            raise ValueError(
                f"{name}{list(index) or ''} is not positive definite: some direction has no "
                "variance, or less than none. Drop redundant columns, or add a little to the "
                "diagonal."
            ) from None
    return narrowed(factor, dtype, name)


def has_missing(x: Array, missing: bool | None) -> bool:
    """Resolves `missing=` for a query, and refuses infinities where they can be seen."""
    if not is_concrete(x):
        return bool(missing)
    x = np.asarray(x) if is_on_host(x) else x
    xp = namespace(x)
    with control.plainly():
        if xp.isfinite(x).all():
            return bool(missing)
        if xp.isinf(x).any():
            raise ValueError("x holds an infinity. Drop its row, or mark it missing with NaN.")
        return missing is None or missing


def split_indices(
    indices: Any, size: int, names: Names = None
) -> tuple[Int[np.ndarray, " b"], Int[np.ndarray, " a"]]:
    """The coordinates named, in the order given, and the others, in their own order.

    This runs on the host, because JAX would clamp an index that is out of range.
    """
    if not is_concrete(indices):
        raise TypeError(
            "indices decide the shape of the result, so they cannot be traced. "
            "Make them static, or use condition_on_mask."
        )
    indices = positions(indices, names)
    given = np.arange(size)[indices] if isinstance(indices, slice) else np.atleast_1d(indices)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be a list of integers or names, not {indices!r}. "
            "For a boolean mask, pass np.flatnonzero(mask)."
        )
    seen: set[int] = set()
    for index in given.tolist():
        if not -size <= index < size:
            raise ValueError(f"Index {index} is out of range. Use {-size} to {size - 1}.")
        if index % size in seen:
            raise ValueError(f"Index {index} is repeated. Name coordinate {index % size} once.")
        seen.add(index % size)
    named = given.astype(np.int32) % size
    return named, np.setdiff1d(np.arange(size, dtype=np.int32), named)


def sample_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    """Lets a count stand for a shape."""
    return tuple(count(size, "A size in shape", 0) for size in np.atleast_1d(shape).tolist())


def flatten_rows(x: Float[Array, "... d"]) -> Float[Array, "n d"]:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def count(value: Any, name: str, least: int = 1) -> int:
    """A whole number that sets a shape, and so cannot be traced."""
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Mark it static in jit.")
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not is_number or np.asarray(value).dtype.kind == "f" or value < least:
        raise (ValueError if is_number else TypeError)(
            f"{name} is {value!r}. Pass a whole number, at least {least}."
        )
    return int(value)


def require_one(batch_shape: tuple[int, ...]) -> None:
    if batch_shape:
        raise ValueError(
            f"This is a batch of distributions, of shape {batch_shape}. "
            "Call the method under jax.vmap, or pick one with jax.tree.map(lambda a: a[i], batch)."
        )
