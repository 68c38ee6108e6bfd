"""Chooses the number of components and the structure."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from gaussjax.core import control
from gaussjax.core.arrays import Array
from gaussjax.core.numerics import normalise, weighted_log
from gaussjax.core.progress import with_progress
from gaussjax.core.pytree import is_concrete
from gaussjax.core.status import Status
from gaussjax.covariance import structures
from gaussjax.covariance.structures import Structure
from gaussjax.data import inputs
from gaussjax.data.census import take_census
from gaussjax.data.rows import Rows
from gaussjax.distributions import queries
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.observation import Observation
from gaussjax.em.options import Options, read_request
from gaussjax.em.problem import Problem, cut, read
from gaussjax.iterate.result import Fit
from gaussjax.iterate.stopping import Stopping
from gaussjax.search.score import Judged
from gaussjax.search.solver import Plan, check_request, solve, takes_auto_prior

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
    shrinks = takes_auto_prior(options)
    width, n_runs = check_request(key, counts[-1], n_init, None)
    with control.plainly(), np.errstate(all="ignore"):
        whole, _, rows, _ = call = read(
            x, width, Options(**options, covariance="diag"), whole=False
        )
        d, dtype = rows.x.shape[1], rows.x.dtype
        stopping = Stopping.of(max_iter, tol, dtype, accelerate=True)
        training = held = rows
        if criterion == "heldout":
            out = np.asarray(jax.random.uniform(jax.random.fold_in(key, 1), (len(rows),))) < holdout
            training, held = (replace(rows, weights=rows.counted * mask) for mask in (~out, out))

        def attempt(rows: Rows, kind: str | Structure, k: int) -> tuple[Fit, float]:
            """A candidate's fit, and what its floor or a collapse has added to its likelihood."""
            request = read_request(k, d, dtype, None, Options(**options, covariance=kind))
            data = cut(rows, request, k)
            problem = Problem.of(
                data, request, take_census(data) if rows.weights is not None else whole.census
            )
            fit, outcome, setup = solve(
                key, problem, None, stopping, n_runs, Plan(k, width=width, shrinks=shrinks)
            )
            return fit, float(fit.n_rows * Judged.of(outcome, setup, max(fit.n_rows, 2)).unearned)

        candidates = [(kind, k) for kind in kinds for k in counts]
        results = [attempt(training, *c) for c in with_progress(candidates, progress, "fits")]
        records = [
            {"covariance": kind if isinstance(kind, str) else kind.name, "n_components": k}
            | _record(*result, criterion, held)
            for (kind, k), result in zip(candidates, results, strict=True)
        ]
        table = {name: [record[name] for record in records] for name in records[0]}
        winner = rank(table, criterion)[0]
        if (status := Status[table["status"][winner]]).blames_input:
            raise ValueError(status.message)
        kind, k = candidates[winner]
        fit = attempt(rows, kind, k)[0] if criterion == "heldout" else results[winner][0]
        return Selection(call.deliver(fit), k, kind, criterion, table)


def _record(fit: Fit, gained: float, criterion: str, rows: Rows) -> dict[str, Any]:
    """A candidate's entries in the table. Where its input was at fault, the scores are NaN."""
    status, log_likelihood, n = (
        Status(int(fit.status)),
        float(fit.log_likelihood),
        int(fit.n_parameters),
    )
    record = {
        "log_likelihood": log_likelihood,
        "n_parameters": n,
        "bic": float(fit.bic),
        "unearned": 0.0 if criterion == "heldout" else 2 * gained,
        "sound": status.is_sound,
        "status": status.name,
    }
    if status.blames_input:
        record[criterion] = np.nan
    elif criterion == "icl":
        record["icl"] = record["bic"] + 2 * _total(_entropy, fit.mixture, rows)
    elif criterion == "heldout":
        record["heldout"] = -2 * _total(queries.log_prob, fit.mixture, rows)
    return record


def _total(report: queries.Report, mixture: Mixture, rows: Rows) -> float:
    values, weights = queries.answer(report, mixture, rows, (len(rows),)), np.asarray(rows.counted)
    return float(np.asarray(values, np.float64)[weights > 0] @ weights[weights > 0])


def _entropy(log_joint: Array, _: Observation) -> Array:
    """−Σ_k r_k ln r_k."""
    responsibilities = normalise(log_joint)[0]
    return -weighted_log(responsibilities, responsibilities).sum(0)
