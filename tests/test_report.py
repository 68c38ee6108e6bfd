import numpy as np
import pandas as pd
from scipy import stats

import gaussjax as gj
from tests.helpers import KEY, close, overlapping

X = overlapping(d=2)[0]
FRAME = pd.DataFrame(X, columns=["<b>cost</b>", "age"])


def test_one_gaussians_summary_has_the_textbook_errors():
    table = gj.summary(gj.fit(KEY, FRAME, 1), FRAME).to_frame().set_index("parameter")
    close(table.loc["mean", "error"].to_numpy(), X.std(0) / len(X) ** 0.5, 1e-3)
    close(table.loc["deviation", "estimate"].to_numpy(), X.std(0), 1e-5)
    close(table.loc["deviation", "error"].to_numpy(), X.std(0) / (2 * len(X)) ** 0.5, 1e-3)
    assert table.loc["covariance", ["column", "other_column"]].tolist() == list(FRAME.columns)


def test_names_stay_text_and_a_fit_that_is_no_maximum_says_so():
    summary = gj.summary(gj.fit(KEY, FRAME, 1), FRAME)
    assert "<b>cost</b>" in repr(summary)
    assert "&lt;b&gt;cost" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    assert "no standard errors" in repr(
        gj.summary(gj.run_em(gj.fit(KEY, X + 1, 1).mixture, FRAME, 0), FRAME)
    )


def test_the_degrees_of_freedom_have_the_error_of_scipys_curvature(x64):
    x = stats.t(3).rvs(500, 0)
    table = gj.summary(gj.fit(KEY, x, 1, family="student"), x).to_frame().set_index("parameter")
    rows, steps = table.loc[["degrees of freedom", "mean", "scale"]], 1e-3 * np.eye(3)
    at = lambda step: stats.t.logpdf(x, *(rows["estimate"].to_numpy() + step)).sum()
    curvature = [[at(a - b) + at(b - a) - at(a + b) - at(-a - b) for a in steps] for b in steps]
    close(rows["error"].to_numpy(), np.diag(np.linalg.inv(curvature) * 4e-6) ** 0.5, 1e-3)
