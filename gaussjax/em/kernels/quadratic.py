"""For clusters that overlap: with φ(x) = (1, x, x xᵀ), the E-step and the sums are a product each.

That is half the arithmetic of the centred kernel, and far less memory traffic. But all components
measure from one centre, so the terms cancel for those that lie far from it, or are thin along a
direction that mixes columns. Whitening the rows by the mixture as a whole cures much of the second.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from gaussjax.core import control, linalg, machine
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import exp_relative, exp_relative_quickly, normalise
from gaussjax.covariance.storage import Cholesky, Diagonal, Factors, Independent, Storage
from gaussjax.covariance.whitening import Triangular
from gaussjax.data import blocks
from gaussjax.data.rows import Rows, fold_rows
from gaussjax.distributions.log_joint import Terms
from gaussjax.em.kernels import features
from gaussjax.em.kernels.interface import Expectation, Frame, assign

# Terms of size B round to about eps · B / √D in any one direction. This keeps that under 1e-4 of
# a variance in float32.
_LARGEST_TERMS = 512

# In place of a log-weight of −∞, which a product would turn into NaN.
_NO_WEIGHT = -1e30


def suits(terms: Terms, frame: Frame, complete: bool) -> bool:
    """Whether this kernel applies, and would save anything."""
    scale, (k, d) = terms.scale, terms.means.shape
    low_rank = isinstance(scale, Factors) or frame.probe is not None
    same_features = isinstance(scale, Independent) != frame.dense
    # The D² / 2 features cost the same however few components share them.
    shared = k >= 2 + d // 16 if frame.dense else k >= 2
    return terms.is_gaussian and complete and not low_rank and same_features and shared


class _Axes(NamedTuple):
    """The coordinates y of the features: x = centre + root · y, or with no root, centre + y."""

    centre: Float[Array, " d"]
    root: Float[Array, "d d"] | None = None
    whiten: Triangular | None = None

    @staticmethod
    def of(terms: Terms) -> tuple["_Axes", Terms]:
        """Also the terms in these coordinates. They still give the log-joint of x."""
        shares = normalise(terms.offsets)[0]
        centre = (shares[:, None] * terms.means).sum(0)
        offsets = terms.means - centre[None]
        # An accelerator has better kernels than this one for rows that need whitening.
        if not isinstance(terms.whiten, Triangular) or not machine.is_cpu():
            return _Axes(centre), replace(terms, means=offsets)
        roots = jnp.concatenate([terms.scale.root(), offsets[..., None]], 2)
        root = linalg.cholesky(linalg.einsum("kim,kjm->ij", shares[:, None, None] * roots, roots))
        inverse = linalg.invert_lower(root)
        roots = linalg.einsum("ij,kjm->kim", inverse, roots)
        whiten = Triangular(linalg.einsum("kij,jm->kim", terms.whiten.matrix, root))
        local = replace(terms, means=roots[..., -1], scale=Cholesky(roots[..., :-1]), whiten=whiten)
        return _Axes(centre, root, Triangular(inverse)), local

    def are_near(self, means: Float[Array, "k d"], scale: Storage) -> Bool[Array, " k"]:
        """Whether rounding spares each of these components, which are in these coordinates."""
        variances, precisions = scale.variances, scale.precisions
        offsets = (precisions * means**2).sum(1, keepdims=True)
        near = cancellation(offsets, variances, precisions)[:, 0] <= 1
        if self.root is None or self.whiten is None:
            return near
        # Whitening cancels too. Its terms are of this size, and are not squared in the log-joint.
        gain = linalg.matmul(self.whiten.matrix**2, self.root**2)
        sizes = linalg.matmul(means**2 + variances, gain.T)
        return near & ((precisions * sizes).sum(1) ** 0.5 <= _limit(len(gain)))


def is_promising(terms: Terms) -> Bool[Array, ""]:
    """Whether the model's own spreads would leave the result accurate."""
    return _is_promising(*_Axes.of(terms))


def _is_promising(axes: _Axes, local: Terms) -> Bool[Array, ""]:
    return (axes.are_near(local.means, local.scale) | jnp.isneginf(local.offsets)).all()


def _limit(n_features: int) -> float:
    return _LARGEST_TERMS * n_features**0.5


def cancellation(
    offsets: Float[Array, "k t"], variances: Float[Array, "k d"], precisions: Float[Array, "k d"]
) -> Float[Array, "k t"]:
    """B = Σ_j Λ_jj E[(x_j − centre_j)²], the size of the terms that cancel, over its limit.

    `offsets` is Σ_j Λ_jj (μ_j − centre_j)² for each centre. With a diagonal Σ, that is Δ².
    """
    return (offsets + (precisions * variances).sum(1, keepdims=True)) / _limit(variances.shape[1])


def expect(
    terms: Terms, frame: Frame, data: blocks.Data, memory: Any, is_wanted: Any = np.True_
) -> tuple[Expectation, Any]:
    """A CPU's blocks are read only if the pass `is_wanted`."""
    axes, local, coefficients = _coefficients(terms, frame.dense)
    of_block = lambda block: _sums(axes, coefficients, block, frame.dense, is_wanted)
    return _expectation(local, frame, axes, *blocks.summed(of_block, data)), memory


@control.piece(1, fetch=False)
def _coefficients(terms: Terms, dense: bool) -> tuple[_Axes, Terms, Float[Array, "k f"]]:
    """`_Axes.of`, and the coefficients whose product with φ(y) is the log-joint."""
    axes, terms = _Axes.of(terms)
    offsets, d = terms.means, terms.means.shape[1]
    if dense:
        (i, j), _ = linalg.triangle(d)
        precision = linalg.gram(terms.whiten(linalg.embed(jnp.ones_like(offsets))).mT)
        halves = np.where(i == j, 0.5, 1).astype(offsets.dtype)[None]
        pull, curvature = linalg.matvec(precision, offsets), precision[:, i, j] * halves
    else:
        pull, curvature = terms.scale.precisions * offsets, terms.scale.precisions / 2
    constant = jnp.maximum(terms.at((pull * offsets).sum(-1, keepdims=True)), _NO_WEIGHT)
    return axes, terms, jnp.hstack([constant, pull, -curvature])


@control.piece(3, fetch=False, hot=True)
def _sums(
    axes: _Axes, coefficients: Float[Array, "k f"], rows: Rows, dense: bool, is_wanted: Any
) -> tuple[Float[Array, "f k"], Float[Array, ""]]:
    (k, size), one_core = coefficients.shape, rows.length is not None and machine.is_cpu()
    parts = machine.feature_parts(size) if one_core else [slice(None)]
    own = [coefficients[:, part] for part in parts]

    def of_chunk(chunk: Rows, start: Array) -> tuple[list[Array], Array]:
        y = chunk.x.T - axes.centre[:, None]
        y = axes.whiten(y) if axes.whiten else y
        phi = [features.of(y, dense, part) for part in parts]
        log_joint = reduce(jnp.add, map(linalg.matmul, own, phi))
        relative = partial(exp_relative_quickly, start >= 0) if one_core else exp_relative
        weights, log_likelihood = assign(log_joint, chunk, relative)
        return [linalg.einsum("fc,kc->fk", part, weights) for part in phi], log_likelihood

    budget = machine.ALL_CORES if k <= machine.SHORT_AXIS else machine.CPU
    floats = (size + 2 * k, 2 * size + 2 * k)  # An accelerator may pad the features, in a copy.
    widest = machine.TINY_ROW if axes.whiten else machine.NARROW_ROW  # Its product transposes.
    on_cpu = machine.ONE_CORE if one_core else budget
    rows = rows.only_if(is_wanted) if one_core else rows
    sums, log_likelihood = fold_rows(of_chunk, rows, floats, widest=widest, on_cpu=on_cpu)
    return jnp.vstack(sums), log_likelihood


@control.piece(fetch=False)
def _expectation(
    local: Terms, frame: Frame, axes: _Axes, sums: Float[Array, "f k"], log_likelihood: Array
) -> Expectation:
    found = features.as_moments(sums, len(axes.centre), frame.dense).centred(
        jnp.zeros_like(local.means)
    )
    # What was found may be much tighter than the model was, so it must pass the bound too.
    mean, scatter, spread = found.mean, found.scatter, found.covariance
    scale = Cholesky(linalg.cholesky(spread)) if frame.dense else Diagonal(jnp.sqrt(spread))
    near = axes.are_near(mean, scale) | jnp.isneginf(local.offsets)
    if frame.whiten is not None:
        scatter = replace(frame, whiten=local.whiten).scatter(scatter)
    if axes.root is not None:
        mean = linalg.matmul(mean, axes.root.T)
        if frame.whiten is None:
            scatter = linalg.symmetrise(
                linalg.einsum("ij,kjm,lm->kil", axes.root, scatter, axes.root)
            )
    found = replace(found, mean=axes.centre[None] + mean, scatter=scatter)
    return Expectation(found, log_likelihood, _is_promising(axes, local) & near.all())
