"""Chooses the number of components and the structure."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gaussjax import structures
from gaussjax.core import extras, inputs
from gaussjax.core.devices import compiled
from gaussjax.core.numerics import safe_log, weighted_log
from gaussjax.core.pytree import is_concrete, take
from gaussjax.core.rows import Rows, fold_rows
from gaussjax.density import observer
from gaussjax.expectation import expect
from gaussjax.expectation.centred import assign
from gaussjax.fitting import loop
from gaussjax.fitting.census import take_census
from gaussjax.fitting.options import Options, pack_spec
from gaussjax.fitting.problem import pose
from gaussjax.fitting.result import Fit, Status
from gaussjax.fitting.solver import check_request, solver_for
from gaussjax.mixture import Mixture
from gaussjax.structures import Structure

_CRITERIA = ("bic", "icl", "heldout")


@dataclass(frozen=True, repr=False)
class Selection:
    """The winner of `select`, and how all the candidates did.

    Attributes:
        fit: The winner's fit, on all the rows.
        n_components: Its K.
        covariance: Its structure, as it was asked for.
        criterion: The column of `table` that decided. Lower is better.
        table: Columns by name, with a row for each candidate. `pandas.DataFrame(table)` takes it.
    """

    fit: Fit
    n_components: int
    covariance: str | Structure
    criterion: str
    table: dict[str, list]

    def __repr__(self) -> str:
        table, order = self.table, rank(self.table, self.criterion)
        lines = [
            f"  {table['covariance'][i]}, K = {table['n_components'][i]}: "
            f"{table[self.criterion][i]:.2f}"
            + f" + {table['unearned'][i]:.2f} unearned"
            * (table["unearned"][i] > 0)
            for i in order[:5]
        ]
        return "\n".join([f"Best of {len(order)} candidates, by {self.criterion}:", *lines])


def rank(table: dict[str, list], criterion: str) -> list[int]:
    """The rows of a table, best first. Sound fits come before all others, and NaN comes last."""
    values = np.add(table[criterion], table["unearned"])
    return np.lexsort((values, np.logical_not(table["sound"]))).tolist()


def select(
    key: PRNGKeyArray,
    x: Any,
    n_components: int | Iterable[int] = range(1, 10),
    covariance: str | Structure | Iterable[str | Structure] = tuple(structures.COMMON),
    *,
    criterion: str = "bic",
    holdout: float = 0.25,
    progress: bool = False,
    n_init: int | None = None,
    max_iter: Any = 1000,
    tol: Any = None,
    **options: Any,
) -> Selection:
    """Fits every candidate as `fit` would, and returns the best that has no collapsed component.

    K is padded to its largest value, so each structure compiles once. The winner's shapes depend on
    the data, so `select` itself cannot run under `jit`, `vmap` or `grad`.

    Args:
        key: A random key.
        x: The rows, (N, D).
        n_components: The values of K to try.
        covariance: The structures to try. "all" is mclust's fourteen.
        criterion: "bic"; "icl", which adds twice the entropy of the responsibilities and so favours
            separate clusters; or "heldout", −2 times the log-likelihood of rows left out.
        holdout: The share of the rows that "heldout" leaves out. The winner is refitted on all.
        progress: Whether to show a progress bar.
        n_init: As for `fit`.
        max_iter: As for `fit`.
        tol: As for `fit`.
        **options: See `Options`.
    """
    if not is_concrete((key, x, options)):
        raise TypeError("The shapes that select returns depend on the data. Call it outside jit.")
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion={criterion!r} is unknown. Use one of {', '.join(_CRITERIA)}.")
    if not 0 < holdout < 1:
        raise ValueError("holdout is a share of the rows. Pass a number between 0 and 1.")
    counts = n_components if isinstance(n_components, Iterable) else [n_components]
    counts = sorted({inputs.count(k, "n_components") for k in counts})
    kinds = [covariance] if isinstance(covariance, str | Structure) else list(covariance)
    kinds = list(structures.MCLUST) if kinds == ["all"] else kinds
    if not counts or not kinds:
        raise ValueError("There are no candidates. Pass at least one K and one structure.")
    width, n_trials = check_request(key, counts[-1], n_init, None)
    whole, _ = pose(x, width, Options(**options, covariance="diag"), whole=False)
    rows = whole.rows
    d, dtype = rows.x.shape[1], rows.x.dtype
    specs = {
        kind: pack_spec(width, d, dtype, None, Options(**options, covariance=kind))
        for kind in kinds
    }
    stopping = loop.Stopping.of(max_iter, tol, dtype, accelerate=True)

    training = held = whole
    if criterion == "heldout":
        out = jax.random.uniform(jax.random.fold_in(key, 1), (len(rows),)) < holdout
        parts = [
            replace(rows, weights=jnp.where(mask, rows.counted, 0))
            for mask in (~out, out, out | ~out)
        ]
        training, held, whole = (replace(whole, rows=r, census=take_census(r)) for r in parts)

    def attempt(problem: Any, kind: str | Structure, k: int) -> tuple[Fit, Any]:
        spec = replace(specs[kind], active=jax.device_put(np.arange(width) < k))
        problem = replace(problem, spec=spec)
        solve = solver_for(problem, width, (key, stopping), len(counts))
        return solve(key, problem, None, stopping, n_trials, width, "nan")

    candidates = [(kind, k) for kind in kinds for k in counts]
    results = []
    for kind, k in extras.with_progress(candidates, progress, "fits"):
        # Unless a bar must be truthful, these fits run on while the next structure compiles.
        result = attempt(training, kind, k)
        results.append(jax.block_until_ready(result) if progress else result)
    records = [
        {"covariance": kind if isinstance(kind, str) else kind.name, "n_components": k}
        | _record(fit, score, criterion, held.rows)
        for (kind, k), (fit, score) in zip(candidates, results, strict=True)
    ]
    table = {name: [record[name] for record in records] for name in records[0]}
    winner = rank(table, criterion)[0]
    if (status := Status[table["status"][winner]]) >= Status.TOO_FEW_ROWS:
        raise ValueError(status.message)
    kind, k = candidates[winner]
    fit = attempt(whole, kind, k)[0] if criterion == "heldout" else results[winner][0]
    return Selection(_without_padding(fit, k), k, kind, criterion, table)


@partial(jax.jit, static_argnums=1)
def _without_padding(fit: Fit, k: int) -> Fit:
    return replace(fit, mixture=take(fit.mixture, slice(k)), floored=fit.floored[:k])


def _record(fit: Fit, score: Array, criterion: str, rows: Rows) -> dict[str, Any]:
    """A candidate's entries in the table. Where its input was at fault, the scores are NaN."""
    status, log_likelihood = Status(int(fit.status)), float(fit.log_likelihood)
    record = {
        "log_likelihood": log_likelihood,
        "n_parameters": int(fit.n_parameters),
        "bic": float(fit.bic),
        # What a floor or a handful of rows adds to the likelihood must not decide the choice.
        "unearned": 0.0 if criterion == "heldout" else 2 * (log_likelihood - float(score)),
        "sound": status <= Status.MAX_ITER,
        "status": status.name,
    }
    if status >= Status.TOO_FEW_ROWS:
        record[criterion] = np.nan
    elif criterion == "icl":
        record["icl"] = record["bic"] + 2 * float(_entropy(fit.mixture, rows))
    elif criterion == "heldout":
        record["heldout"] = -2 * float(_log_likelihood(fit.mixture, rows))
    return record


@compiled()
def _log_likelihood(mixture: Mixture, rows: Rows) -> Float[Array, ""]:
    return expect(mixture, rows, mixture.structure)[1]


@compiled()
def _entropy(mixture: Mixture, rows: Rows) -> Float[Array, ""]:
    """−Σₙ wₙ Σ_k r_nk ln r_nk."""
    observe, floats_per_row = observer(mixture.means, mixture.components.scale, rows)

    def of_chunk(chunk: Rows, _: Array) -> Array:
        log_joint = safe_log(mixture.weights)[:, None] + observe(chunk).log_density
        responsibilities, _ = assign(log_joint, replace(chunk, weights=None))
        return -(chunk.counted * weighted_log(responsibilities, responsibilities).sum(0)).sum()

    return fold_rows(of_chunk, rows, floats_per_row)
