"""The derivative of a fit, by the implicit function theorem.

At the limit θ = M(θ, data), where M is one EM step. So (I − ∂M/∂θ) dθ = ∂M/∂data · d data, however
the limit was reached. The system is solved without forming the matrix, one pass for each product.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from gaussjax.core.pytree import all_finite, sparse_jvp
from gaussjax.core.rows import Rows
from gaussjax.expectation import expect
from gaussjax.fitting import loop
from gaussjax.fitting.maximisation import Spec, maximise
from gaussjax.fitting.problem import Problem
from gaussjax.fitting.result import Fit, Status
from gaussjax.mixture import Mixture

Result = tuple[Mixture, Float[Array, ""]]

_RESTART, _MOST_RESTARTS = 16, 40


def fallback(on_unconverged: str) -> float:
    """The derivative of a fit that has none to offer."""
    if on_unconverged not in ("nan", "zero"):
        raise ValueError(f'on_unconverged={on_unconverged!r} is unknown. Use "nan" or "zero".')
    return 0.0 if on_unconverged == "zero" else float("nan")


def report(state: loop.State, problem: Problem) -> Fit:
    """The end of a loop, as users see it."""
    mixture, spec, rows = state.best, problem.spec, problem.rows
    floored = jnp.zeros(mixture.n_components, bool)
    if spec.floor is not None:
        floored = spec.floor.touches(mixture.components.scale, spec.structure) & (
            mixture.weights > 0
        )
    n_rows = problem.census.weight
    if rows.weights is not None:  # The census carries no derivative, and BIC needs this one.
        n_rows = n_rows + (rows.counted - lax.stop_gradient(rows.counted)).sum()
    return Fit(
        mixture=mixture,
        log_likelihood=state.log_likelihood,
        n_iter=jnp.maximum(state.n_passes - 1, 0),
        status=state.status,
        floored=floored,
        n_rows=n_rows,
        n_parameters=spec.n_parameters(*mixture.means.shape),
        history=state.history,
    )


def conclude(state: loop.State, problem: Problem, on_unconverged: str) -> Fit:
    """`report`, for a state found without derivatives. This gives it those of a fixed point."""
    near = state.distance <= 30 * loop.default_tol(state.distance.dtype)
    settled = near & (state.status <= int(Status.MAX_ITER))
    found = (state.best, state.log_likelihood)
    best, log_likelihood = _fixed_point(on_unconverged, found, settled, problem.rows, problem.spec)
    return report(replace(state, best=best, log_likelihood=log_likelihood), problem)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed_point(
    on_unconverged: str, found: Result, settled: Array, rows: Rows, spec: Spec
) -> Result:
    return found


@partial(_fixed_point.defjvp, symbolic_zeros=True)
def _fixed_point_jvp(on_unconverged: str, primals: tuple, tangents: tuple) -> tuple[Result, Result]:
    mixture, _ = found = _fixed_point(on_unconverged, *primals)
    settled, data = primals[1], primals[2:]
    failure = fallback(on_unconverged)

    def guard(t: Array) -> Array:
        """Goes on both ends, since reverse mode runs the other way and 0 · NaN is NaN."""
        if isinstance(t, SymbolicZero):
            return t
        return (
            jnp.where(settled, t, 0)
            if failure == 0
            else t * jnp.where(settled, 1, failure).astype(t.dtype)
        )

    theta, unravel = ravel_pytree(mixture)
    unit = ravel_pytree(loop.units(mixture))[0]

    def step(theta: Array, rows: Rows, spec: Spec) -> tuple[Array, Array]:
        model = unravel(theta)
        seen, log_likelihood = expect(model, rows, spec.structure)
        return ravel_pytree(maximise(seen, spec, model))[0] / unit, log_likelihood

    push, direct = sparse_jvp(partial(step, theta), data, jax.tree.map(guard, tangents[2:]))
    _, by_theta = jax.linearize(lambda theta: step(theta, *data), theta)
    solve = partial(_solve, wanted=settled, failure=failure)
    moved = unit * lax.custom_linear_solve(lambda v: v - by_theta(v * unit)[0], push, solve, solve)
    # Without a prior the likelihood is flat in θ here, and needs no solve.
    spec = data[1]
    if spec.prior is not None or spec.ridge is not None:
        direct = direct + by_theta(moved)[1]
    return found, jax.tree.map(guard, (unravel(moved), direct))


def _solve(
    product: Callable[[Array], Array], target: Array, wanted: Bool[Array, ""], failure: float
) -> Array:
    """GMRES. The residual is checked here, where a failure can show in either mode."""
    import lineax  # Only derivatives need it, and it is slow to import.

    size = jnp.abs(target).max()
    unit_target = jnp.where(wanted & (size > 0) & all_finite(target), target / size, 0)
    tol = 1e-4 if jnp.finfo(target.dtype).bits < 64 else 1e-8
    solver = lineax.GMRES(tol, tol, max_steps=_MOST_RESTARTS, restart=min(_RESTART, len(target)))
    shape = jax.ShapeDtypeStruct(target.shape, target.dtype)
    operator = lineax.FunctionLinearOperator(product, shape)
    with jax.default_matmul_precision("highest"):
        solution = lineax.linear_solve(operator, unit_target, solver, throw=False).value
    solved = jnp.abs(product(solution) - unit_target).max() <= 30 * tol
    return jnp.where(size == 0, 0, jnp.where(solved & wanted, size * solution, failure))
