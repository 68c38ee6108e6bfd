"""The cheapest way to move one set of weights onto another, exactly, by shortest paths."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gaussjax.core.arrays import Array


class _Plan(NamedTuple):
    """A best plan for part of the weight, and the prices (dual variables) that prove it best."""

    flow: Float[Array, "k l"]
    supply: Float[Array, " k"]  # What is still to be sent.
    demand: Float[Array, " l"]
    row_prices: Float[Array, " k"]
    column_prices: Float[Array, " l"]


def least_cost(
    supply: Float[Array, " k"], demand: Float[Array, " l"], cost: Float[Array, "k l"]
) -> Float[Array, ""]:
    """Its derivative by the costs is the plan, and by the weights the prices."""
    a, b, fixed = lax.stop_gradient((supply, demand, cost))

    def going(plan: _Plan) -> Array:
        return (plan.supply > 0).any() & (plan.demand > 0).any() & jnp.isfinite(fixed).all()

    first = _Plan(jnp.zeros_like(fixed), a, b, jnp.zeros_like(a), fixed.min(0))
    plan = lax.while_loop(going, lambda plan: _send(plan, fixed), first)
    shifts = (plan.row_prices * (supply - a)).sum() + (plan.column_prices * (demand - b)).sum()
    return (plan.flow * cost).sum() + shifts


def _send(plan: _Plan, cost: Float[Array, "k l"]) -> _Plan:
    """Sends all that fits along the cheapest path from a row with supply to a column with demand.

    A path goes forward along any edge, and back for nothing along one that carries flow.
    """
    reduced = jnp.maximum(cost - plan.row_prices[:, None] - plan.column_prices[None], 0)

    def improved(best: tuple[Array, Array], offers: Array) -> tuple[Array, Array]:
        better = offers.min(0) < best[0]
        return jnp.minimum(offers.min(0), best[0]), jnp.where(better, offers.argmin(0), best[1])

    def relax(state: tuple) -> tuple:
        rows, columns, _ = state
        columns = improved(columns, rows[0][:, None] + reduced)
        new = improved(rows, jnp.where(plan.flow.T > 0, columns[0][:, None], jnp.inf))
        return new, columns, (new[0] < rows[0]).any()

    unreached = lambda like: (jnp.full_like(like, jnp.inf), jnp.full(len(like), -1))
    sources = (jnp.where(plan.supply > 0, 0 * plan.supply, jnp.inf), unreached(plan.supply)[1])
    (to_row, row_from), (to_column, column_from), _ = lax.while_loop(
        lambda state: state[2], relax, (sources, unreached(plan.demand), True)
    )
    end = jnp.where(plan.demand > 0, to_column, jnp.inf).argmin()

    def retrace(state: tuple) -> tuple:
        path, row = state
        column = row_from[row]
        return path.at[row, column].add(-1).at[column_from[column], column].add(1), column_from[
            column
        ]

    last = (jnp.zeros_like(cost).at[column_from[end], end].set(1), column_from[end])
    path, start = lax.while_loop(lambda state: row_from[state[1]] >= 0, retrace, last)
    room = jnp.where(path < 0, plan.flow, jnp.inf).min()
    amount = jnp.minimum(room, jnp.minimum(plan.supply[start], plan.demand[end]))
    return _Plan(
        plan.flow + amount * path,
        plan.supply.at[start].add(-amount),
        plan.demand.at[end].add(-amount),
        plan.row_prices - jnp.minimum(to_row, to_column[end]),
        plan.column_prices + jnp.minimum(to_column, to_column[end]),
    )
