"""Products and factorisations, safe under any `vmap` and on any device.

Two batched LAPACK calls in one program can wait for each other's threads for ever. So on the CPU
a large batch is factored one matrix at a time, or in plain JAX if the matrices are small, and every
derivative here is written with products alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Float, Int

from gaussjax.core import machine
from gaussjax.core.arrays import Array, namespace

Square = Float[Array, "... d d"]
Spectrum = tuple[Float[Array, "... d"], Square]

# GPUs would otherwise round the factors to TF32, and TPUs to bfloat16.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def matmul(a: Float[Array, "... m n"], b: Float[Array, "... n p"]) -> Float[Array, "... m p"]:
    """a b, at full precision."""
    return a @ b if namespace(a, b) is np else einsum("...mn,...np->...mp", a, b)


def matvec(a: Float[Array, "... m n"], v: Float[Array, "... n"]) -> Float[Array, "... m"]:
    """a v, at full precision."""
    return (a @ v[..., None])[..., 0] if namespace(a, v) is np else einsum("...mn,...n->...m", a, v)


def gram(root: Float[Array, "... d m"]) -> Square:
    """root rootᵀ."""
    return symmetrise(matmul(root, root.mT))


def symmetrise(a: Square) -> Square:
    return (a + a.mT) / 2


def diagonal(a: Square) -> Float[Array, "... d"]:
    return namespace(a).diagonal(a, axis1=-2, axis2=-1)


def embed(v: Float[Array, "... d"]) -> Square:
    """The diagonal matrices that hold `v`."""
    xp, shape = namespace(v), (*v.shape, v.shape[-1])
    return xp.where(xp.broadcast_to(xp.eye(shape[-1], dtype=bool), shape), v[..., None], 0)


def triangle(d: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Packs symmetric matrices: `packed = a[i, j]` is the upper half, and `a = packed[place]`."""
    i, j = np.triu_indices(d)
    place = np.zeros((d, d), np.int32)
    place[i, j] = place[j, i] = np.arange(len(i))
    return (i, j), place


def identity_like(a: Square) -> Square:
    xp = namespace(a)
    return xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype), a.shape)


def _factorise(
    native: Callable[[Array], Any], a: Array, small: Callable[[Array], Any] | None = None
) -> Any:
    """Applies a function of one matrix over the leading axes of `a`, and over any `vmap`."""

    def over_leading_axes(function: Callable[[Array], Any], a: Array) -> Any:
        for _ in range(a.ndim - 2):
            function = jax.vmap(function)
        return function(a)

    @custom_vmap
    def on_cpu(a: Array) -> Any:
        if a.ndim == 2 or a.size * a.shape[-1] <= machine.SINGLE_THREADED_LAPACK:
            return over_leading_axes(native, a)
        if small and a.shape[-1] <= machine.SMALL_MATRIX:
            return over_leading_axes(small, a)
        results = lax.map(native, a.reshape(-1, *a.shape[-2:]))
        return jax.tree.map(lambda r: r.reshape(a.shape[:-2] + r.shape[1:]), results)

    @on_cpu.def_vmap
    def with_one_more_axis(_size: int, _batched: list[bool], a: Array) -> tuple[Any, Any]:
        results = on_cpu(a)
        return results, jax.tree.map(lambda _: True, results)

    return lax.platform_dependent(a, cpu=on_cpu, default=partial(over_leading_axes, native))


def _eliminate(step: Callable[[Array, Any], tuple[Array, Array]], a: Array) -> Array:
    """Stacks what `step` yields for each pivot."""
    return lax.scan(step, a, jnp.arange(len(a)), unroll=len(a) <= 2)[1]


def _small_cholesky(a: Array) -> Array:
    def step(rest: Array, j: Array) -> tuple[Array, Array]:
        column = jnp.where(jnp.arange(len(a)) >= j, rest[j] / jnp.sqrt(rest[j, j]), 0)
        return rest - jnp.outer(column, column), column

    return _eliminate(step, a).T


def _small_inverse(factor: Array) -> Array:
    def step(rest: Array, j: Array) -> tuple[Array, Array]:
        row = rest[j] / factor[j, j]
        return rest - jnp.outer(factor[:, j], row), row

    return _eliminate(step, identity_like(factor))


def _by_numpy(function: Callable[[Any], Any], a: Array) -> Array:
    """In float64, and with NaN where NumPy would raise."""
    try:
        return function(a.astype(np.float64)).astype(a.dtype)
    except np.linalg.LinAlgError:
        return np.full((*a.shape[:-1], a.shape[-2]), np.nan, a.dtype)


def invert_lower(factor: Square) -> Square:
    """L⁻¹ for a lower triangular L. With it, one product whitens any number of rows."""
    if namespace(factor) is np:  # Transposed, it needs no pivoting, which would fill in its zeros.
        return _by_numpy(lambda a: np.linalg.inv(a.mT).mT, factor)
    return _invert_lower(factor)


def cholesky(a: Square) -> Square:
    """The lower triangular L with L Lᵀ = a. It holds NaN if `a` is not positive definite."""
    return _by_numpy(np.linalg.cholesky, a) if namespace(a) is np else _cholesky(a)


def triangularise(root: Float[Array, "... d m"]) -> Square:
    """The Cholesky factor of root rootᵀ, by QR, so that the product is never formed. m ≥ d."""
    if namespace(root) is jnp:
        return _triangularise(root)
    lower = _by_numpy(lambda a: np.asarray(np.linalg.qr(a.mT, "r")).mT, root)
    return lower * np.sign(diagonal(lower))[..., None, :]


@jax.custom_jvp
@jax.jit
def _invert_lower(factor: Square) -> Square:
    d, half = factor.shape[-1], -(-factor.shape[-1] // 2)
    if d >= machine.WAKES_BLAS:  # [[A, 0], [B, C]]⁻¹ = [[A⁻¹, 0], [−C⁻¹ B A⁻¹, C⁻¹]]
        # If D is odd the two diagonal blocks overlap by one, and so stack.
        first, last = invert_lower(
            jnp.stack([factor[..., :half, :half], factor[..., -half:, -half:]])
        )
        last = last[..., d % 2 :, d % 2 :]
        corner = -matmul(last, matmul(factor[..., half:, :half], first))
        return jnp.block([[first, jnp.zeros_like(corner.mT)], [corner, last]])
    return _factorise(
        lambda a: lax.linalg.triangular_solve(a, identity_like(a), left_side=True, lower=True),
        factor,
        _small_inverse,
    )


@_invert_lower.defjvp
def _invert_lower_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = invert_lower(*primals)
    return inverse, -matmul(matmul(inverse, jnp.tril(*tangents)), inverse)


def _factor_tangent(factor: Square, whitened: Square) -> Square:
    """dL, given L⁻¹ dΣ L⁻ᵀ: L times its lower triangle, with the diagonal halved."""
    return matmul(factor, jnp.tril(whitened) - embed(diagonal(whitened)) / 2)


@jax.custom_jvp
@jax.jit
def _cholesky(a: Square) -> Square:
    return _factorise(lax.linalg.cholesky, symmetrise(a), _small_cholesky)


@_cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = cholesky(*primals)
    inverse = invert_lower(factor)
    whitened = matmul(matmul(inverse, symmetrise(*tangents)), inverse.mT)
    return factor, _factor_tangent(factor, whitened)


@jax.custom_jvp
@jax.jit
def _triangularise(root: Float[Array, "... d m"]) -> Square:
    def by_qr(a: Array) -> Array:
        # Householder QR keeps small entries beside large ones only if the large ones are the
        # pivots. LU finds that order, whatever the units of each variable.
        order = lax.linalg.lu(a.T)[2]
        upper = jnp.linalg.qr(a.T[order], mode="r")
        return jnp.where(diagonal(upper)[:, None] < 0, -upper, upper).T

    return _factorise(by_qr, root)


@_triangularise.defjvp
def _triangularise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = triangularise(*primals)
    inverse = invert_lower(factor)
    half = matmul(matmul(inverse, *tangents), matmul(inverse, *primals).mT)
    return factor, _factor_tangent(factor, half + half.mT)


@jax.custom_jvp
@jax.jit
def spectrum(root: Square) -> Spectrum:
    """The eigenvalues of root rootᵀ, largest first, and its eigenvectors as columns.

    Taken from the root by SVD, small eigenvalues keep twice the digits that `eigh` leaves them.
    """

    def by_svd(a: Array) -> Spectrum:
        order = jnp.argsort(-jnp.abs(a).max(1))  # Graded matrices fare best largest first.
        # A GPU's default method stops once the small values are right beside the largest.
        by_qr = partial(lax.linalg.svd, algorithm=lax.linalg.SvdAlgorithm.QR)
        _, singular, axes = lax.platform_dependent(a[order].T, cuda=by_qr, default=lax.linalg.svd)
        axes = axes.T[jnp.argsort(order)]
        largest = jnp.take_along_axis(axes, jnp.abs(axes).argmax(0)[None], 0)
        return singular**2, axes * jnp.sign(largest)

    return _factorise(by_svd, root)


@spectrum.defjvp
def _spectrum_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Spectrum, Spectrum]:
    values, axes = spectrum(*primals)
    change = 2 * symmetrise(matmul(matmul(axes.mT, *tangents), matmul(axes.mT, *primals).mT))
    # Between equal eigenvalues the axes are arbitrary, so they are held still.
    gap = values[..., None, :] - values[..., :, None]
    distinct = jnp.abs(gap) > 16 * jnp.finfo(gap.dtype).eps * values[..., None, :]
    turn = jnp.where(distinct, change / jnp.where(distinct, gap, 1), 0)
    return (values, axes), (diagonal(change), matmul(axes, turn))


def eigh(a: Square) -> Spectrum:
    """Eigenvalues, smallest first, and eigenvectors of a symmetric matrix. No derivative."""
    return _factorise(lambda one: tuple(jnp.linalg.eigh(one)), lax.stop_gradient(a))


def nearest_rotation(a: Square) -> Square:
    """U Vᵀ, where a = U S Vᵀ. No derivative."""
    u, _, vt = _factorise(lambda one: tuple(jnp.linalg.svd(one)), lax.stop_gradient(a))
    return matmul(u, vt)


def resolution(n_features: int, dtype: Any) -> float:
    """The least eigenvalue of a correlation matrix that survives rounding and refactoring."""
    return max(8 * (n_features**0.5 + 1) * float(jnp.finfo(dtype).eps), 1e-13)


def is_definite(a: Square) -> Bool[Array, "..."]:
    """Whether each of these matrices is positive definite. In NumPy, one that is not fails all."""
    return namespace(a).isfinite(cholesky(a)).all((-2, -1))


def weighted_sums(values: Float[Array, "*batch m n"], weights: Float[Array, "*batch n"]) -> Array:
    """`matvec`, for values that are cheap to make. An accelerator then never stores them."""
    if namespace(values, weights) is np:
        return matvec(values, weights)
    fused = lambda values, weights: (values * weights[..., None, :]).sum(-1)
    return lax.platform_dependent(values, weights, cpu=matvec, default=fused)


def pivot_rows(a: Float[Array, "... d r"]) -> Int[Array, "... b"]:
    """The rows that pivoted Gram-Schmidt would take: each is the longest beside those before it."""
    xp, (*batch, d, r) = namespace(a), a.shape
    numbers = xp.arange(d, dtype=np.int32).reshape(*[1] * len(batch), d)

    def take_one(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        rest, taken = state
        best = xp.where(taken, -1, (rest**2).sum(-1)).argmax(-1, keepdims=True).astype(np.int32)
        row = xp.take_along_axis(rest, best[..., None], -2)
        along = matmul(rest, row.mT) / xp.maximum((row**2).sum(-1, keepdims=True), 1e-30)
        return (rest - along * row, taken | (numbers == best)), best[..., 0]

    state, picks = (a, xp.zeros((*batch, d), bool)), []
    if xp is jnp:
        return jnp.moveaxis(
            lax.scan(take_one, lax.stop_gradient(state), length=min(r, d))[1], 0, -1
        )
    for _ in range(min(r, d)):
        state, pick = take_one(state, None)
        picks.append(pick)
    return xp.stack(picks, -1)
