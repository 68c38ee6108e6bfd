"""What the user asks of the model. Nothing here is derived from the rows."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int

from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import choose, pytree, static
from gaussjax.covariance.structures import Structure
from gaussjax.distributions.conjugate import MixturePrior, NormalInverseWishart
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.padding import repeat_last

if TYPE_CHECKING:
    from gaussjax.em.families.base import Family


@pytree
class Frozen:
    """Which parameters of which components keep the values that they have in `values`."""

    values: Mixture
    weights: Bool[Array, " k"]
    means: Bool[Array, " k"]
    covariances: Bool[Array, " k"]

    def hold(self, mixture: Mixture) -> Mixture:
        """Puts the frozen values back. The free weights share what the frozen ones leave."""
        old, new = self.values, mixture
        xp = namespace(old.weights, new.weights)
        free = xp.where(self.weights, 0, new.weights)
        left = xp.where(self.weights, 0, old.weights).sum()
        keep = self.weights | (free.sum() == 0)
        weights = xp.where(keep, old.weights, left * safe_divide(free, free.sum()))
        scale = choose(self.covariances, old.components.scale, new.components.scale)
        means = choose(self.means, old.means, new.means)
        return replace(new, weights=weights, components=Gaussian(means, scale))


@pytree
class Request:
    """The structure, the family, and whatever else is to shape the fit."""

    structure: Structure = static()
    family: "Family"  # pyright: ignore[reportGeneralTypeIssues]
    prior: MixturePrior | None = None
    frozen: Frozen | None = None
    ridge: Float[Array, ""] | None = None

    @property
    def component_prior(self) -> NormalInverseWishart | None:
        """The prior on the means and covariances, if there is one."""
        return None if self.prior is None else self.prior.components

    @property
    def anchored(self) -> bool:
        """Whether each component has a prior or frozen values, and so must keep its place."""
        return self.prior is not None or self.frozen is not None

    def hold(self, mixture: Mixture) -> Mixture:
        """Puts any frozen values back."""
        return mixture if self.frozen is None else self.frozen.hold(mixture)

    def fewest_rows(self, k: int) -> int:
        """Those without which no fit can be made."""
        return 0 if self.component_prior else 1 if self.frozen is not None else k

    def n_parameters(self, k: int, d: int) -> Int[Array, ""]:
        """The number of parameters that are fitted."""
        free = [np.ones(k, bool)] * 3
        if self.frozen is not None:
            free = [~self.frozen.weights, ~self.frozen.means, ~self.frozen.covariances]
        weights, means, covariances = (mask.sum(dtype=np.int32) for mask in free)
        own = self.structure.n_parameters(2, d) - self.structure.n_parameters(1, d)
        shared = (covariances > 0) * np.int32(self.structure.n_parameters(1, d) - own)
        shared += np.int32(self.family.n_parameters(k))
        return namespace(weights).maximum(weights - 1, 0) + d * means + own * covariances + shared

    def padded(self, count: int) -> "Request":
        """The same, for a mixture that is padded to this many components."""
        prior, frozen = repeat_last((self.prior, self.frozen), count)
        if self.frozen is not None and frozen is not None:
            frozen = replace(frozen, values=self.frozen.values.padded(count))
        return replace(self, family=self.family.padded(count), prior=prior, frozen=frozen)
