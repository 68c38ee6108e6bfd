"""The derivative of an iteration's limit, by the implicit function theorem.

At the limit θ = M(θ, data), where M is one step. So (I − ∂M/∂θ) dθ = ∂M/∂data · d data, however the
limit was reached. The system is solved without forming the matrix, one pass for each product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float

from gaussjax.core.arrays import Array
from gaussjax.core.pytree import all_finite, sparse_jvp
from gaussjax.iterate.loop import Evaluation

Limit = tuple[Float[Array, " p"], Float[Array, ""]]  # The point, and its log-likelihood.

# GMRES keeps this many directions, and starts again at most this often.
_DIRECTIONS, _MOST_RESTARTS = 16, 40


class Rule(NamedTuple):
    """How to differentiate a limit.

    Attributes:
        evaluate: M, as a function of the point and the data.
        is_peak: Whether the likelihood is flat in θ at the limit, and so needs no solve.
        on_unconverged: "nan" or "zero", the derivative where the limit was missed.
    """

    evaluate: Callable[[Array, Any], Evaluation]
    is_peak: bool
    on_unconverged: str


def fallback(on_unconverged: str) -> float:
    """The derivative of a fit that has none to offer."""
    if on_unconverged not in ("nan", "zero"):
        raise ValueError(f'on_unconverged={on_unconverged!r} is unknown. Use "nan" or "zero".')
    return 0.0 if on_unconverged == "zero" else float("nan")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative(rule: Rule, limit: Limit, reached: Bool[Array, ""], data: Any) -> Limit:
    """`limit`, which was found without derivatives, as a function of `data`."""
    return limit


@partial(with_derivative.defjvp, symbolic_zeros=True)
def _limit_jvp(rule: Rule, primals: tuple, tangents: tuple) -> tuple[Limit, Limit]:
    point, _ = limit = with_derivative(rule, *primals)
    reached, data, failure = *primals[1:], fallback(rule.on_unconverged)

    def guard(t: Array) -> Array:
        """Goes on both ends, since reverse mode runs the other way and 0 · NaN is NaN."""
        if isinstance(t, SymbolicZero):
            return t
        if failure == 0:
            return jnp.where(reached, t, 0)
        return t * jnp.where(reached, 1, failure).astype(t.dtype)

    def step(point: Array, data: Any) -> tuple[tuple[Array, Array], Array]:
        found = rule.evaluate(point, data)
        return (found.following * found.gauge, found.log_likelihood), found.gauge

    _, by_point, gauge = jax.linearize(lambda point: step(point, data), point, has_aux=True)
    of_data = lambda data: step(point, data)[0]
    push, direct = sparse_jvp(of_data, (data,), (jax.tree.map(guard, tangents[2]),))
    solve = partial(_solve, wanted=reached, failure=failure)
    product = lambda v: v - by_point(v / gauge)[0]
    moved = lax.custom_linear_solve(product, push, solve, solve) / gauge
    if not rule.is_peak:
        direct = direct + by_point(moved)[1]
    return limit, (guard(moved), guard(direct))


def _solve(
    product: Callable[[Array], Array], target: Array, wanted: Bool[Array, ""], failure: float
) -> Array:
    """GMRES. The residual is checked here, where a failure can show in either mode."""
    import lineax  # Only derivatives need it, and it is slow to import.

    size = jnp.abs(target).max()
    unit_target = jnp.where(wanted & (size > 0) & all_finite(target), target / size, 0)
    tol = 1e-4 if jnp.finfo(target.dtype).bits < 64 else 1e-8
    solver = lineax.GMRES(tol, tol, max_steps=_MOST_RESTARTS, restart=min(_DIRECTIONS, len(target)))
    shape = jax.ShapeDtypeStruct(target.shape, target.dtype)
    operator = lineax.FunctionLinearOperator(product, shape)
    with jax.default_matmul_precision("highest"):
        solution = lineax.linear_solve(operator, unit_target, solver, throw=False).value
    solved = jnp.abs(product(solution) - unit_target).max() <= 30 * tol
    return jnp.where(size == 0, 0, jnp.where(solved & wanted, size * solution, failure))
