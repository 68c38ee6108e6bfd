"""A fit's estimates beside their standard errors, to read."""

import html
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from gaussjax.core import extras
from gaussjax.core.arrays import to_host
from gaussjax.core.pytree import is_concrete
from gaussjax.data.columns import names_of
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.mixture import Mixture, as_mixture
from gaussjax.distributions.student import StudentMixture
from gaussjax.em.options import Options
from gaussjax.gradient.fisher import all_standard_errors
from gaussjax.iterate.result import Fit

_FIELDS: tuple[str, ...] = ("component", "parameter", "column", "other_column", "estimate", "error")

_NO_ERRORS = (
    "There are no standard errors, because this is not a strict maximum of these rows' "
    "likelihood. Pass the rows and options of a fit that converged with nothing floored."
)


@dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. Its text leaves out the covariances between columns.

    Attributes:
        title: The lines that describe the fit.
        table: Columns by name, with a row for each parameter.
    """

    title: str
    table: dict[str, list]

    def to_frame(self) -> Any:
        """`table` as a pandas DataFrame."""
        return extras.require("pandas", "pandas").DataFrame(self.table)

    def _cells(self) -> list[list[str]]:
        shown = ("component", "parameter", "column", "estimate", "error")
        text = lambda value: "" if value is None else str(value)
        return [list(shown)] + [
            [text(component), name, text(column), _rounded(estimate, error), f"{error:.2g}"]
            for component, name, column, other, estimate, error in zip(
                *self.table.values(), strict=True
            )
            if other is None
        ]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        line = lambda row: "  ".join(map("{:{}{}}".format, row, "<<<>>", widths))
        return "\n".join([self.title, *map(line, cells)])

    def _repr_html_(self) -> str:
        head, *body = ([html.escape(cell) for cell in row] for row in self._cells())
        line = lambda tag, row: f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in row)}</tr>"
        rows = line("th", head) + "".join(line("td", row) for row in body)
        # These classes keep a notebook from reading dollar signs in a name as mathematics.
        plain = 'class="tex2jax_ignore mathjax_ignore"'
        return f"<div {plain}><pre>{html.escape(self.title)}</pre><table>{rows}</table></div>"


def _rounded(estimate: float, error: float) -> str:
    """To the second digit of the error, and to at least four of its own."""
    known = np.isfinite([estimate, error]).all() and estimate != 0 and error > 0
    digits = 2 + np.floor(np.log10(abs(estimate))) - np.floor(np.log10(error)) if known else 0
    return f"{estimate:.{max(int(digits), 4)}g}"


def summary(fit: Fit | Mixture | Gaussian, x: Any, **options: Unpack[Options]) -> Summary:
    """The weights, means, deviations and covariances, each with its `standard_errors`.

    Pass the rows and the options that the fit had.
    """
    if not is_concrete((fit, x)):
        raise TypeError("summary makes text, so call it outside jit. Inside, use standard_errors.")
    (weights, means, covariances), more = to_host(all_standard_errors(fit, x, options))
    m = to_host(fit.mixture if isinstance(fit, Fit) else as_mixture(fit))
    names, matrices = m.columns or names_of(x) or range(m.n_features), m.components.covariance
    own, shared = (
        ("scale", "co-scale") if isinstance(m, StudentMixture) else ("deviation", "covariance")
    )
    pairs = np.transpose(np.triu_indices(len(names), 1))
    is_dense = m.structure.dense or m.components.scale.rank
    rows = []
    for k in range(m.n_components):
        rows.append((k, "weight", None, None, m.probabilities[k], weights[k]))
        rows += [
            (k, "mean", name, None, m.means[k, j], means[k, j]) for j, name in enumerate(names)
        ]
        for j, name in enumerate(names):
            deviation = matrices[k, j, j] ** 0.5
            rows.append((k, own, name, None, deviation, covariances[k, j, j] / (2 * deviation)))
        for i, j in pairs if is_dense else []:
            rows.append((k, shared, names[i], names[j], matrices[k, i, j], covariances[k, i, j]))
        rows += [(k, n, None, None, a[k], more[n][k]) for n, a in m.extras.items() if a.ndim]
    rows += [(-1, n, None, None, a, more[n]) for n, a in m.extras.items() if not a.ndim]

    rows = [(*row[:4], float(row[4]), float(row[5])) for row in rows]
    title = [repr(fit).splitlines()[0]] * isinstance(fit, Fit) + [_NO_ERRORS] * int(
        np.isnan(means).any()
    )
    table = dict(zip(_FIELDS, map(list, zip(*rows, strict=True)), strict=True))
    return Summary("\n".join(title or ["Estimates and standard errors"]), table)
