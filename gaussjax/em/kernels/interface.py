"""What every kernel is given and gives back, and the arithmetic that they share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from gaussjax.core import control, linalg
from gaussjax.core.arrays import Array
from gaussjax.core.fusion import stored
from gaussjax.core.numerics import exp_relative, largest, normalise, safe_divide
from gaussjax.core.pytree import pytree, static
from gaussjax.covariance import whitening
from gaussjax.covariance.storage import Storage
from gaussjax.covariance.structures import Structure
from gaussjax.data.blocks import Data
from gaussjax.data.rows import Rows
from gaussjax.data.statistics import Moments, Probe, Scatter, Statistics
from gaussjax.distributions.log_joint import Terms, given_labels

# Sums about an origin that is over this many deviations from the mean lose too many digits.
_FARTHEST_ORIGIN = 4

# A component that takes less than this much of its expected share may have been denied a part that
# matters, and so the pass is repeated.
_LEAST_TAKEN = 1e-3

# A typical row is taken from the component at each of these quantiles of the shares.
_QUANTILES = (np.arange(64) + 0.5) / 64


@pytree
class Frame:
    """Where each component measures the rows from, and in what coordinates.

    Attributes:
        origins: They affect only the rounding, which is least at the new means.
        shares: The share of the rows that each is expected to take. A kernel may leave out one
            rounding step of that.
        probe: For a low-rank model, the directions in which the scatter is sketched.
        whiten: If given, the scatter is that of the whitened rows. That stays near the identity,
            and so keeps directions that are too thin to survive in the scatter of the rows.
        scale: The covariances that `whiten` belongs to.
        dense: Whether the whole scatter is wanted, and not just its diagonal.
    """

    origins: Float[Array, "k d"]
    shares: Float[Array, " k"]
    probe: Probe
    whiten: whitening.Whitener | None
    scale: Storage | None
    dense: bool = static()

    @staticmethod
    def of(terms: Terms, structure: Structure, whitened: bool = False) -> "Frame":
        fixed = lax.stop_gradient(terms)
        whiten, scale = (fixed.whiten, fixed.scale) if whitened else (None, None)
        shares, probe = normalise(fixed.offsets)[0], structure.probe(terms.scale)
        return Frame(fixed.means, shares, probe, whiten, scale, structure.dense)

    @property
    def negligible(self) -> Float[Array, " k"]:
        """The responsibility under which a row is nothing to a component."""
        return jnp.finfo(self.shares.dtype).eps * self.shares

    def around(self, found: Statistics) -> "Frame":
        """The frame for another attempt, after one that found this."""
        return replace(self, origins=found.mean, shares=safe_divide(found.count, found.count.sum()))

    def moments(self, x: Float[Array, "#k d c"], weights: Float[Array, "k c"]) -> Moments:
        """Of these columns, with each component's own weights."""
        return Moments.of(self.residuals(x), weights, self.dense, self.probe)

    def residuals(self, x: Float[Array, "#k d c"]) -> Float[Array, "k d c"]:
        d = x - self.origins[..., None]
        return self.whiten(d) if self.whiten else d

    def each_residual(self, always: Bool[Array, ""], columns: list[Array]) -> list[Array]:
        """`residuals`, with an array for each column. `always` is as for `stored`."""
        whiten, raw = self.whiten, partial(whitening.residuals, columns, self.origins)
        return stored(always, lambda: whiten.each(raw())) if whiten else raw()

    def scatter(self, raw: Scatter) -> Scatter:
        """A scatter of the rows themselves, in these coordinates."""
        return self.whiten(self.whiten(raw).mT) if self.whiten else raw

    def adopt(self, raw: Moments) -> Moments:
        """Moments of the rows themselves about the origins, in these coordinates."""
        first = self.whiten(raw.first[..., None])[..., 0] if self.whiten else raw.first
        return Moments(raw.count, first, self.scatter(raw.second))

    def statistics(self, moments: Moments) -> tuple[Statistics, Bool[Array, ""]]:
        """The statistics, and whether the origins were near enough for them to be accurate."""
        found, shift = moments.centred(self.origins, self.probe), moments.shift
        spread = jnp.abs(found.diagonal)
        if self.scale is not None:
            found = replace(found, mean=self.origins + linalg.matvec(self.scale.root(), shift))
            spread += found.count[:, None]  # What is lost under the old spread is regained later.
        return found, ~(found.count[:, None] * shift**2 > _FARTHEST_ORIGIN**2 * spread).any()


class Sums(NamedTuple):
    """What a kernel finds in some rows. Those of different rows add."""

    moments: Moments
    log_likelihood: Float[Array, ""]
    uncertainty: Scatter | None = None  # What gaps and noise add to the scatter.
    tallies: Float[Array, "k t"] | None = None


class Expectation(NamedTuple):
    """What a kernel finds in all the rows, and whether rounding has left that accurate."""

    statistics: Statistics
    log_likelihood: Float[Array, ""]
    accurate: Bool[Array, ""]


class Kernel(Protocol):
    """Each module in this folder is one. `memory` is what it kept from its last pass, if any."""

    def expect(
        self, terms: Terms, frame: Frame, data: Data, memory: Any
    ) -> tuple[Expectation, Any]: ...


@control.piece(fetch=False)
def expectation(sums: Sums, frame: Frame) -> Expectation:
    statistics, accurate = frame.statistics(sums.moments)
    if sums.uncertainty is not None:
        statistics = statistics.add_scatter(sums.uncertainty)
    return Expectation(replace(statistics, tallies=sums.tallies), sums.log_likelihood, accurate)


@control.piece(fetch=False)
def sparse_expectation(sums: Sums, frame: Frame) -> Expectation:
    """`expectation`, for a kernel that leaves out what is `frame.negligible`."""
    found, count = expectation(sums, frame), sums.moments.count
    served = (count >= _LEAST_TAKEN * frame.shares * count.sum()).all()
    return found._replace(accurate=found.accurate & served)


@control.piece(2)
def crowding(terms: Terms, frame: Frame, reach: float = 0) -> Float[Array, ""]:
    """The share of the components that matter to a row, judged at a few that are typical.

    Each may be moved `reach` deviations towards each component, as some row in its tile will be.
    """
    d, quantiles = terms.means.shape[1], _QUANTILES.astype(frame.shares.dtype)
    owners = jnp.searchsorted(frame.shares.cumsum(), quantiles, method="compare_all")
    apart = terms.squared_distance(terms.means[owners].T)
    own = largest(terms.at(apart + d))
    relative = terms.at(apart - 2 * reach * apart**0.5 + d) - own[None]
    return (relative > jnp.log(frame.negligible)[:, None]).mean(dtype=apart.dtype)


def assign(
    log_joint: Float[Array, "k c"], chunk: Rows, relative: Callable = exp_relative
) -> tuple[Float[Array, "k c"], Float[Array, ""]]:
    """The chunk's responsibilities times its weights, and its log-likelihood."""
    weights = 1.0 if chunk.weights is None else chunk.weights
    responsibilities, log_prob = normalise(given_labels(log_joint, chunk.labels), weights, relative)
    return responsibilities, (log_prob * weights).sum()
