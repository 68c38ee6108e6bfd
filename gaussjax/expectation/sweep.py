"""Chooses the fastest pass that is accurate for this model, and gives it a derivative."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.core import linalg
from gaussjax.core.batching import any_in_batch
from gaussjax.core.pytree import choose, sparse_jvp
from gaussjax.core.rows import Rows
from gaussjax.expectation import centred, quadratic
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics
from gaussjax.storage import Cholesky, Diagonal
from gaussjax.structures import Structure

Result = tuple[Statistics, Float[Array, ""]]

_ATTEMPTS = 3


@partial(jax.custom_jvp, nondiff_argnums=(2,))
@partial(jax.jit, static_argnums=2)
def expect(mixture: Mixture, rows: Rows, structure: Structure) -> Result:
    """The E-step: the statistics that `structure` needs, and the log-likelihood of `mixture`."""
    result, accurate = _nothing(mixture, structure), jnp.array(False)
    if quadratic.suits(mixture, rows, structure):
        scale = mixture.components.scale
        precision = scale.precision() if structure.dense else scale.precisions
        diagonal = linalg.diagonal(precision) if structure.dense else precision
        promising = quadratic.is_accurate(mixture, mixture.means, scale.variances, diagonal)
        fast = lambda: quadratic.expect(mixture, precision, rows)
        result = lax.cond(any_in_batch(promising), fast, lambda: result)
        accurate = promising & _was_accurate(mixture, result[0])

    # From a distant start, the scatter about the old means cancels. So measure again, from the new.
    def measure(state: tuple) -> tuple:
        old, accurate, attempt = state
        origins = jnp.where(attempt == 0, mixture.means, old[0].mean)
        new = centred.about(origins, mixture, rows, structure)
        far = (new[0].mean - origins) ** 2 * new[0].count[:, None] > 16 * jnp.abs(new[0].diagonal)
        return choose(accurate, old, new), accurate | ~far.any(), attempt + 1

    unfinished = lambda state: any_in_batch(~state[1]) & (state[2] < _ATTEMPTS)
    return lax.while_loop(unfinished, measure, (result, accurate, 0))[0]


@partial(expect.defjvp, symbolic_zeros=True)
def _expect_jvp(structure: Structure, primals: tuple, tangents: tuple) -> tuple[Result, Result]:
    """With the right origins known, one centred pass is accurate, and plain enough to transpose."""
    result = expect(*primals, structure)
    once = partial(centred.about, lax.stop_gradient(result[0].mean), structure=structure)
    return result, sparse_jvp(once, primals, tangents)


def _nothing(mixture: Mixture, structure: Structure) -> Result:
    zeros, probe = jnp.zeros_like(mixture.means), structure.probe(mixture.components.scale)
    scatter = linalg.embed(zeros) if structure.dense else zeros
    sketch = None if probe is None else jnp.zeros_like(probe.mT)
    return Statistics(zeros[:, 0], mixture.means, scatter, sketch, probe), zeros[0, 0]


def _was_accurate(mixture: Mixture, found: Statistics) -> Array:
    """The bound again, for what was found: it may be much tighter than the model was."""
    spread = found.covariance
    scale = Cholesky(linalg.cholesky(spread)) if found.dense else Diagonal(jnp.sqrt(spread))
    return quadratic.is_accurate(mixture, found.mean, scale.variances, scale.precisions)
