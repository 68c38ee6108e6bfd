"""Tests K against K + 1 by the parametric bootstrap, since the usual χ² law does not hold there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, PRNGKeyArray

from gaussjax.core import machine
from gaussjax.core.arrays import Array
from gaussjax.core.naming import nameless
from gaussjax.data import inputs
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.problem import read
from gaussjax.search.fit import fit
from gaussjax.search.search import N_VIEWS

# Every data set gets the same effort, so the test keeps its level. More would only add power.
_EFFORT: dict[str, Any] = {"n_init": N_VIEWS, "tol": 0.01, "max_iter": 100}

_OPTIONS = ("covariance", "family", "degrees_of_freedom", "background", "missing")


class LikelihoodRatio(NamedTuple):
    """What `likelihood_ratio_test` returns.

    Attributes:
        statistic: Twice the log-likelihood that one more component gains on the rows.
        p_value: The share of the data sets, the real one included, on which it gains as much.
        replicates: The statistic of each data set that was drawn from the fit with K.
    """

    statistic: Float[Array, ""]
    p_value: Float[Array, ""]
    replicates: Float[Array, " b"]

    def __repr__(self) -> str:
        return f"LikelihoodRatio(statistic={self.statistic}, p_value={self.p_value})"


def likelihood_ratio_test(
    key: PRNGKeyArray, x: Any, n_components: int, *, n_replicates: int = 199, **options: Any
) -> LikelihoodRatio:
    """Whether the rows need more than `n_components`. A small p-value says that they do.

    Args:
        key: A random key.
        x: The rows, (N, D). The replicates have their gaps.
        n_components: K under the null hypothesis.
        n_replicates: The data sets to draw. No p-value is under 1 / (n_replicates + 1).
        **options: `covariance`, `family`, `degrees_of_freedom`, `background` and `missing`.
    """
    if extra := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"Replicates cannot be drawn under {extra[0]}=. Pass only {_OPTIONS}.")
    k, n = inputs.count(n_components, "n_components"), inputs.count(n_replicates, "n_replicates")
    rows = read(x, k + 1, options).rows  # pyright: ignore[reportArgumentType]
    null = fit(key, x, k, **options).mixture
    options["missing"] = rows.missing
    static = {
        name: a for name, a in options.items() if name == "covariance" or type(a) in (str, bool)
    }
    traced = {name: a for name, a in options.items() if name not in static}
    return _test(key, rows.x, null, n, tuple(static.items()), traced)


@nameless(3, 4)
def _test(
    key: PRNGKeyArray, x: Array, null: Mixture, n: int, static: tuple, traced: dict
) -> LikelihoodRatio:
    key, x, null = lax.stop_gradient((key, x, null))
    k, options = null.n_components, dict(static) | traced | _EFFORT

    def statistic(number: Array) -> Array:
        own = jax.random.fold_in(key, number)
        drawn = jnp.where((number == 0) | jnp.isnan(x), x, null.sample(own, len(x)))
        smaller, larger = (fit(own, drawn, count, **options) for count in (k, k + 1))
        return jnp.maximum(2 * (larger.log_likelihood - smaller.log_likelihood), 0)

    # Equal batches, since a last one of another size would be compiled apart.
    n_batches = -(-(n + 1) * x.size // (machine.REPLICATE_BYTES // x.dtype.itemsize))
    size = -(-(n + 1) // n_batches)
    found = lax.map(jax.vmap(statistic), jnp.arange(n_batches * size).reshape(-1, size)).ravel()
    observed, replicates = found[0], found[1 : n + 1]
    p_value = (1 + (~(replicates < observed)).astype(x.dtype).sum()) / (n + 1)
    return LikelihoodRatio(observed, jnp.where(jnp.isnan(observed), jnp.nan, p_value), replicates)
