import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import gaussjax as gj
from gaussjax import plot
from tests.helpers import close, conditional, from_labels, gaussian, overlapping

X, GROUPS = overlapping()
FRAME = pd.DataFrame(X, columns=[r"cost in $ or \nope$", "b", "c"])


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()  # Would raise if a column's name were parsed as mathematics.
    plt.close("all")


def test_ellipses_hold_their_mass(ax):
    m = from_labels(X, GROUPS)
    assert plot.ellipses(m, FRAME, ("c", 0), mass=0.9, ax=ax) is ax
    distances = m.component(1).marginal([2, 0]).mahalanobis(ax.lines[1].get_xydata())
    close(distances, np.full(100, stats.chi(2).ppf(0.9)), 1e-4)
    assert ax.get_ylabel() == FRAME.columns[0]


def test_the_density_integrates_to_one(ax):
    x, y = plot.density(from_labels(X, GROUPS), column=1, ax=ax).lines[-1].get_data()
    close(integrate.trapezoid(y, x), 1.0, 1e-3)


def test_the_band_follows_the_conditional_mean(ax):
    g, mean, matrix = gaussian(d=3)
    x, y = plot.band(g, FRAME, ax=ax).lines[0].get_xydata()[0]
    close(y, conditional(mean[:2], matrix[:2, :2], [0], x)[0][0], 1e-4)


def test_pairs_has_a_panel_for_each_pair(ax):
    assert len(plot.pairs(from_labels(X, GROUPS), FRAME, ax=ax).child_axes) == 9
    assert plot.pairs(from_labels(X, GROUPS), columns=[0, 2]).shape == (2, 2)


def test_the_trace_and_the_table_show_their_figures(ax):
    fit = gj.run_em(from_labels(X, GROUPS), X, 3)
    close(plot.convergence(fit, FRAME.columns[0], ax).lines[0].get_ydata(), fit.history[:4], 1e-7)
    table = {
        "covariance": ["full"] * 3,
        "n_components": [1, 2, 3],
        "bic": [9.0, 5, 1],
        "unearned": [0.0] * 3,
        "sound": [True, True, False],
    }
    drawn = plot.selection(gj.Selection(fit, 2, "full", "bic", table))
    assert drawn.lines[-1].get_xydata().tolist() == [[2, 5]]


def test_the_legend_names_the_components_and_the_background(ax):
    m = gj.BackgroundMixture.from_mixture(from_labels(X, GROUPS), 0.5, -9.0, 9.0)
    for picture in (plot.ellipses(m, FRAME, ax=ax), plot.density(m, FRAME)):
        labels = [text.get_text() for text in picture.get_legend().get_texts()]
        assert labels[:3] == ["component 0 (30%)", "component 1 (20%)", "background (50%)"]


def test_a_heavy_tailed_ellipse_holds_its_mass(ax):
    m = gj.StudentMixture.from_mixture(from_labels(X[:, :2], GROUPS), 3.0)
    outline = plot.ellipses(m, mass=0.9, ax=ax).lines[0].get_xydata()
    distances = m.component(0).gaussian.mahalanobis(outline)
    close(distances**2 / 2, np.full(100, stats.f(2, 3).ppf(0.9)), 1e-4)


def test_rounding_is_no_fall_and_a_poor_structure_does_not_set_the_scale(ax):
    fit = gj.run_em(from_labels(X, GROUPS), X, 120)
    assert (np.diff(fit.history) < 0).any()
    assert (np.diff(plot.convergence(fit, ax=ax).lines[0].get_ydata()) >= 0).all()
    table = {"covariance": ["full"] * 3 + ["spherical"], "n_components": [1, 2, 3, 1]}
    table |= {"bic": [9.0, 5, 7, 1e4], "unearned": [0.0] * 4, "sound": [True] * 4}
    low, high = plot.selection(gj.Selection(fit, 2, "full", "bic", table)).get_ylim()
    assert low < 5 < 9 < high < 20
