"""Pictures of models and fits. Each function takes an `ax`, or makes one, and returns it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaussjax.core import extras
from gaussjax.data import inputs
from gaussjax.data.columns import names_of
from gaussjax.distributions.gaussian import Gaussian
from gaussjax.distributions.geometry import mahalanobis_radius
from gaussjax.distributions.mixture import Mixture, as_mixture
from gaussjax.distributions.student import StudentMixture
from gaussjax.iterate.result import Fit
from gaussjax.search.selection import Selection, rank
from gaussjax.search.variational import VariationalFit

plt = extras.require("matplotlib.pyplot", "plot")

Model = Gaussian | Mixture | Fit | VariationalFit
Column = int | str

_MOST_POINTS = 5000
_MOST_PANELS = 12
_MOST_IN_LEGEND = 12
_STRAY = "0.6"

# A log-likelihood is known to about this many rounding steps.
_ROUNDING_STEPS = 32


class _Scene:
    """A model, and the data and column names that go with it."""

    def __init__(self, model: Model, x: Any) -> None:
        self.mixture = (
            model.mixture if isinstance(model, Fit | VariationalFit) else as_mixture(model)
        )
        size = self.mixture.n_features
        self.names = [
            str(name)
            for name in self.mixture.columns or names_of(x) or [f"x{j}" for j in range(size)]
        ]
        self.x = None
        if x is not None:
            self.x = np.asarray(self.mixture.space.points(x)).reshape(-1, size)

    def index(self, column: Column) -> int:
        if not isinstance(column, str):
            return int(inputs.split_indices(column, len(self.names))[0][0])
        if column not in self.names:
            raise ValueError(
                f"There is no column {column!r}. Use a number, or one of {self.names}."
            )
        return self.names.index(column)

    def grid(self, j: int) -> np.ndarray:
        """Points over the data, or over the model if there is none."""
        if self.x is not None:
            return np.linspace(np.nanmin(self.x[:, j]), np.nanmax(self.x[:, j]), 400)
        means, spreads = self.mixture.means[:, j], self.mixture.components.variance[:, j] ** 0.5
        return np.linspace(
            float((means - 3.5 * spreads).min()), float((means + 3.5 * spreads).max()), 400
        )

    def scatter(self, ax: Any, i: int, j: int, coloured: bool) -> None:
        if self.x is None:
            return
        x = self.x[np.random.default_rng(0).permutation(len(self.x))[:_MOST_POINTS]]
        labels = np.asarray(self.mixture.predict(x)) if coloured else np.full(len(x), -1)
        colours = [f"C{k}" if k >= 0 else _STRAY for k in labels]
        ax.scatter(x[:, i], x[:, j], s=9, c=colours, alpha=0.5, linewidths=0)

    def style(self, k: Any) -> dict[str, str]:
        """The colour and the label of a component, or after the last, of the background."""
        share = f"({self.mixture.probabilities[k]:.0%})"
        if k == self.mixture.n_components:
            return {"color": _STRAY, "label": f"background {share}"}
        alone = len(self.mixture.probabilities) == 1
        return {"color": f"C{k}"} | ({} if alone else {"label": f"component {k} {share}"})

    def label(self, ax: Any, i: int, j: int | None) -> Any:
        # A name such as "cost in $ or $k" is text, and not mathematics.
        plain = {"parse_math": False, "usetex": False}
        ax.set_xlabel(self.names[i], **plain)
        ax.set_ylabel("density" if j is None else self.names[j], **plain)
        if 0 < len(ax.get_legend_handles_labels()[0]) <= _MOST_IN_LEGEND:
            ax.legend(fontsize="small")
        return ax


def _axes(ax: Any) -> Any:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def ellipses(
    model: Model,
    x: Any = None,
    columns: Sequence[Column] = (0, 1),
    mass: float = 0.95,
    ax: Any = None,
) -> Any:
    """The rows, coloured by component, and the ellipse that holds `mass` of each component."""
    scene = _Scene(model, x)
    i, j = (scene.index(column) for column in columns)
    pair, ax = scene.mixture.marginal([i, j]), _axes(ax)
    scene.scatter(ax, i, j, coloured=True)
    angles = np.linspace(0, 2 * np.pi, 100)
    radii = np.full(pair.n_components, float(mahalanobis_radius(mass, 2)))
    if isinstance(pair, StudentMixture):
        dof = np.asarray(pair.degrees_of_freedom, np.float64)
        radii = np.sqrt(dof * np.expm1(radii**2 / dof))
    outlines = np.asarray(pair.components.scale.cholesky()) @ [np.cos(angles), np.sin(angles)]
    outlines = np.asarray(pair.means)[..., None] + radii[:, None, None] * outlines
    for k in np.flatnonzero(pair.probabilities):
        if k < len(outlines):
            ax.plot(*outlines[k], **scene.style(k))
        else:
            ax.plot([], [], ".", **scene.style(k))
    return scene.label(ax, i, j)


def density(
    model: Model, x: Any = None, column: Column = 0, bins: Any = "rice", ax: Any = None
) -> Any:
    """The marginal density of one column and of each component in it, over a histogram."""
    scene = _Scene(model, x)
    j, ax = scene.index(column), _axes(ax)
    if scene.x is not None:
        values = scene.x[:, j]
        ax.hist(values[~np.isnan(values)], bins, density=True, color="0.85")
    grid = scene.grid(j)
    each = np.exp(scene.mixture.marginal([j]).log_joint(grid[:, None]))
    for k in np.flatnonzero(scene.mixture.probabilities):
        ax.plot(grid, each[:, k], linewidth=1, **scene.style(k))
    ax.plot(grid, each.sum(1), color="black", label="mixture")
    return scene.label(ax, j, None)


def pairs(
    model: Model, x: Any = None, columns: Sequence[Column] | None = None, ax: Any = None
) -> Any:
    """`ellipses` for each pair of columns, and `density` on the diagonal.

    `ax` is a square array of axes, or one to divide into that.
    """
    scene = _Scene(model, x)
    shown = [scene.index(c) for c in (range(len(scene.names)) if columns is None else columns)]
    n = len(shown)
    if n > _MOST_PANELS:
        raise ValueError(
            f"{n} columns are too many to see. Pick up to {_MOST_PANELS} with columns=."
        )
    if ax is None:
        ax = plt.subplots(n, n, figsize=(2.1 * n, 2.1 * n), squeeze=False, layout="constrained")[1]
    panels = ax
    if not isinstance(ax, np.ndarray):
        ax.set_axis_off()
        box = lambda row, column: (column / n, (n - 1 - row) / n, 0.95 / n, 0.95 / n)
        panels = np.array([[ax.inset_axes(box(r, c)) for c in range(n)] for r in range(n)])
    for (row, column), panel in np.ndenumerate(panels):
        if row == column:
            density(model, x, shown[row], ax=panel)
        else:
            ellipses(model, x, (shown[column], shown[row]), ax=panel)
            panel.sharex(panels[column, column])
        if panel.get_legend() and (row, column) != (0, n - 1):
            panel.get_legend().remove()
        # The first row begins with a density, so its column's scale goes on the right.
        on_right = row == 0 and column == n - 1 > 0
        panel.tick_params(labelbottom=row == n - 1, labelleft=column == 0)
        if on_right:
            panel.tick_params(left=False, right=True, labelright=True)
            panel.yaxis.set_label_position("right")
        panel.xaxis.label.set_visible(row == n - 1)
        panel.yaxis.label.set_visible(column == 0 or on_right)
    return ax


def band(model: Model, x: Any = None, given: Column = 0, target: Column = 1, ax: Any = None) -> Any:
    """The mean of one column given another, with a band of two standard deviations."""
    scene = _Scene(model, x)
    i, j, ax = scene.index(given), scene.index(target), _axes(ax)
    scene.scatter(ax, i, j, coloured=False)
    grid = scene.grid(i)
    mean, variance = (
        np.ravel(a) for a in scene.mixture.marginal([i, j]).regress([0], grid[:, None])
    )
    ax.fill_between(
        grid, mean - 2 * variance**0.5, mean + 2 * variance**0.5, alpha=0.2, label="± 2 deviations"
    )
    ax.plot(grid, mean, label="mean")
    return scene.label(ax, i, j)


def convergence(fit: Fit | VariationalFit, label: str | None = None, ax: Any = None) -> Any:
    """The log-likelihood, or the bound, after each of the first 127 steps and at the end.

    Of `fit`, this is the last run alone. It may be very short, as the search has done the work.
    A fall that is only rounding is drawn as level.
    """
    inputs.require_kind(fit, "fit", Fit, VariationalFit)
    if isinstance(fit, Fit):
        name, last, n_rows = "log-likelihood", fit.log_likelihood, float(fit.n_rows)
    else:
        name, last, n_rows = "lower bound", fit.lower_bound, 0
    ax, n_iter = _axes(ax), int(fit.n_iter)
    values = np.append(fit.history[:n_iter], last)
    size = np.nan_to_num(abs(values)).max() + n_rows
    rounding = _ROUNDING_STEPS * np.finfo(values.dtype).eps * size
    level = lambda last, value: last if 0 < last - value <= rounding else value
    values = np.array(list(itertools.accumulate(values, level)))
    ax.plot([*range(len(values) - 1), n_iter], values, ".-", label=label)
    if np.isfinite(values[-1]):  # Or a run that is all rounding would fill the picture.
        ax.update_datalim([(0, values[-1] - 10 * rounding), (0, values[-1] + rounding)])
    ax.set(xlabel="step", ylabel=name)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.xaxis.get_major_locator().set_params(integer=True)
    if label is not None:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
    return ax


def selection(result: Selection, ax: Any = None) -> Any:
    """The criterion against K, a line for each structure. Unsound fits are left out.

    The picture holds the better half of the candidates, and poorer ones run off its top.
    """
    inputs.require_kind(result, "result", Selection)
    ax, table = _axes(ax), {name: np.array(column) for name, column in result.table.items()}
    values = np.where(table["sound"], table[result.criterion] + table["unearned"], np.nan)
    for number, kind in enumerate(dict.fromkeys(result.table["covariance"])):
        rows = table["covariance"] == kind
        ax.plot(
            table["n_components"][rows], values[rows], "o-" if number < 10 else "s--", label=kind
        )
    if np.isfinite(values).any():
        best = rank(result.table, result.criterion)[0]
        ax.plot(table["n_components"][best], values[best], "ko", markersize=14, fillstyle="none")
        least, middle, most = np.nanquantile(values, [0, 0.5, 1])
        if least < middle and (top := least + 2 * (middle - least)) < most:
            ax.set_ylim(least - (top - least) / 20, top)
    ax.set(xlabel="components", ylabel=f"{result.criterion} (lower is better)")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(ncols=2)
    return ax
