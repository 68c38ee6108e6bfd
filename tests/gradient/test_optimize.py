import numpy as np
import optax
import pytest
from sklearn.datasets import load_wine

import gaussjax as gj
from tests.helpers import (
    KEY,
    close,
    dataset,
    from_labels,
    gaussian,
    needs_shared,
    overlapping,
    reference,
)

X, GROUPS = overlapping()


@pytest.mark.parametrize("covariance", ["full", "diag", "VEV", gj.LowRank(2)], ids=str)
def test_lbfgs_reaches_ems_optimum_on_raw_columns(covariance):
    x, labels = load_wine(return_X_y=True)
    first = gj.run_em(from_labels(x, labels, covariance), x, 3).mixture
    fit = gj.optimize(first, x)
    assert fit.status <= gj.Status.MAX_ITER
    assert fit.log_likelihood > gj.run_em(first, x, 500).log_likelihood - 0.01
    close(fit.log_likelihood, fit.mixture.log_prob(x).sum(), 1e-5)


@needs_shared
@pytest.mark.parametrize(
    ("name", "kind"), [("thyroid", "VVV"), ("diabetes", "VVI"), ("crabs", "EEE")]
)
def test_lbfgs_reaches_mclusts_optimum(name, kind):
    known, x = reference("em")[name], dataset(name)
    fit = gj.optimize(from_labels(x, np.array(known["start_labels"]), kind), x)
    assert fit.converged
    assert fit.log_likelihood > known["structures"][kind]["log_likelihood"] - 0.01


def test_optimize_takes_any_optimiser_minibatches_and_a_gaussian():
    first = from_labels(X, (X[:, 0] > 1).astype(int))
    top = gj.run_em(first, X, 500).log_likelihood
    assert gj.optimize(first, X, optax.sgd(0.1, momentum=0.9)).log_likelihood > top - 0.01
    assert gj.optimize(first, X, key=KEY, batch_size=64).log_likelihood > top - 0.5
    g = gj.optimize(gaussian(d=3)[0], X).gaussian
    close((g.mean, g.covariance), (X.mean(0), np.cov(X.T, bias=True)), 1e-3)
    with pytest.raises(ValueError, match="key="):
        gj.optimize(first, X, batch_size=64)
