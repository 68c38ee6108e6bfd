import jax
import numpy as np
import pytest
from scipy import stats

import gaussjax as gj
from tests.helpers import STORAGES, close, covariance, gaussian, overlapping

pytestmark = pytest.mark.usefixtures("x64")
X = overlapping(n=30, d=4)[0]
COUNTS = np.arange(30) % 4


@pytest.mark.parametrize("storage", STORAGES)
def test_gradient_equals_autodiff_and_finite_differences(storage):
    g, mean, matrix = gaussian(storage)
    by_mean, by_matrix = gj.gaussian_gradient(g, X)
    total = lambda m, c: gj.Gaussian.from_covariance(m, c).log_prob(X).sum()
    close((by_mean, by_matrix), jax.grad(total, (0, 1))(mean, matrix))
    u, v = X[0], covariance(np.random.default_rng(1), 4)
    along = lambda t: stats.multivariate_normal(mean + t * u, matrix + t * v).logpdf(X).sum()
    close(by_mean @ u + (by_matrix * v).sum(), (along(1e-6) - along(-1e-6)) / 2e-6, 1e-7)


def test_the_gradient_vanishes_at_the_weighted_sample_moments():
    for unbiased in (True, False):
        g = gj.mle(X, sample_weight=COUNTS, unbiased=unbiased)
        close(g.mean, np.average(X, 0, COUNTS))
        close(g.covariance, np.cov(X.T, fweights=COUNTS, bias=not unbiased))
    close(gj.gaussian_gradient(g, X, sample_weight=COUNTS), (np.zeros(4), np.zeros((4, 4))))
    close(gj.mle(X, "diag").covariance, np.diag(X.var(0)))
    close(gj.mle(X, "spherical").covariance, X.var(0).mean() * np.eye(4))


@pytest.mark.parametrize("x", [X[:3], np.c_[X, X.sum(1)], np.c_[X, np.ones(30)]])
def test_a_singular_sample_is_refused_and_is_nan_under_jit(x):
    with pytest.raises(ValueError, match="not positive definite"):
        gj.mle(x)
    assert np.isnan(jax.jit(gj.mle)(x).mean).all()
