"""What a covariance structure must say, and the pieces that structures share."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from gaussjax.core import linalg
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.pytree import leading
from gaussjax.covariance.storage import Cholesky, Storage
from gaussjax.data.statistics import Probe, Statistics

Raw = dict[str, Array]


class Structure:
    """A constraint on the K covariances of a mixture. Instances are hashable and static."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def dense(self) -> bool:
        """Whether the M-step needs the whole scatter, and not just its diagonal."""
        raise NotImplementedError

    @property
    def shares(self) -> bool:
        """Whether the components have anything in common."""
        return False

    @property
    def mixes_units(self) -> bool:
        """Whether rescaling one column changes the family of models."""
        return False

    @property
    def is_affine(self) -> bool:
        """Whether the M-step is the same in the coordinates that each component whitens."""
        return False

    def n_parameters(self, k: int, d: int) -> int:
        """The free parameters of the covariances."""
        raise NotImplementedError

    def fewest_rows(self, d: int) -> int:
        """The rows that a component needs before its own covariance means anything."""
        raise NotImplementedError

    def probe(self, scale: Storage) -> Probe:
        """The directions in which the M-step after `scale` needs the scatter, if only a few."""
        return None

    def maximise(
        self, sample: Statistics, shares: Float[Array, " k"], previous: Storage | None
    ) -> Storage:
        """The M-step, from statistics scaled to a count of 1 and each one's share of the rows.

        Where that takes an iteration, it starts from `previous` and never does worse.
        """
        raise NotImplementedError

    def raw_shapes(self, k: int, d: int) -> dict[str, tuple[int, ...]]:
        """The unconstrained parameters. The first axis of each is K, or 1 if it is shared."""
        raise NotImplementedError

    def constrain(self, raw: Raw, k: int, d: int) -> Storage:
        """Valid covariances from any values. Zeros give the identity."""
        raise NotImplementedError

    def unconstrain(self, scale: Storage) -> Raw:
        """The inverse of `constrain`."""
        raise NotImplementedError

    def nearby(self, start: Storage, raw: Raw) -> Storage:
        """`constrain` in coordinates that `start` whitens. Zeros give `start`."""
        raise NotImplementedError

    def zeros(self, k: int, d: int, dtype: Any) -> Raw:
        return {name: jnp.zeros(shape, dtype) for name, shape in self.raw_shapes(k, d).items()}

    def like(self, deviations: Float[Array, "k d"]) -> Storage:
        """Covariances in this structure's storage, about as wide as these along each column."""
        return Cholesky(linalg.embed(deviations))

    def pooled(self, sample: Statistics, shares: Float[Array, " k"]) -> Statistics:
        """The sample covariances, averaged wherever the M-step would only average them."""
        return sample


def pool(values: Array, shares: Float[Array, " k"]) -> Array:
    """The average over components, as a first axis of length 1."""
    return (leading(shares, values) * values).sum(0, keepdims=True)


def for_all(tree: Any, k: int) -> Any:
    """Repeats shared parameters for each of the components."""
    return jax.tree.map(lambda a: namespace(a).broadcast_to(a, (k, *a.shape[1:])), tree)


def to_log_scale(raw: Array) -> Array:
    """A log-deviation: `raw` itself near zero, and ever slower beyond.

    So 1e3 is a deviation of 1e6, whose density and gradient float32 can hold, and yet every
    deviation from 1e-15 to 1e15 has a raw value.
    """
    return 2 * jnp.arcsinh(raw / 2)


def from_log_scale(log_deviation: Array) -> Array:
    return 2 * jnp.sinh(log_deviation / 2)


def deviation(log_deviation: Array) -> Array:
    """exp, stopped where a variance would overflow."""
    limit = 0.45 * jnp.log(jnp.finfo(log_deviation.dtype).max)
    return jnp.exp(jnp.clip(log_deviation, -limit, limit))
