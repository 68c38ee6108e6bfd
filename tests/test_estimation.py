import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gaussjax as gj
from tests.helpers import STORAGES, close, covariance, gaussian, overlapping

pytestmark = pytest.mark.usefixtures("x64")
X = overlapping(n=30, d=4)[0]
COUNTS = np.arange(30) % 4


@given(st.lists(st.booleans(), min_size=30, max_size=30))
def test_e1_statistics_merge_exactly(mask):
    left, right = (gj.Statistics.from_data(X + 1e6, np.array(mask) == side) for side in (0, 1))
    both = left.merge(right)
    close((both.count, both.mean, both.scatter), (30, X.mean(0) + 1e6, 29 * np.cov(X.T)))


def test_e1_no_rows_merge_as_nothing():
    none, some = gj.Statistics.from_data(X[:0]), gj.Statistics.from_data(X)
    close(none.merge(some), some)
    close(some.merge(none), some)


@pytest.mark.parametrize("storage", STORAGES)
def test_e2_gradient_equals_autodiff_and_finite_differences(storage):
    g, mean, matrix = gaussian(storage)
    by_mean, by_matrix = gj.gaussian_gradient(g, X)
    total = lambda m, c: gj.Gaussian.from_covariance(m, c).log_prob(X).sum()
    close((by_mean, by_matrix), jax.grad(total, (0, 1))(mean, matrix))
    u, v = X[0], covariance(np.random.default_rng(1), 4)
    along = lambda t: stats.multivariate_normal(mean + t * u, matrix + t * v).logpdf(X).sum()
    close(by_mean @ u + (by_matrix * v).sum(), (along(1e-6) - along(-1e-6)) / 2e-6, 1e-7)


def test_e3_the_gradient_vanishes_at_the_weighted_sample_moments():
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


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("known", [covariance(np.random.default_rng(5), 4), np.arange(1.0, 5)])
def test_e4_e5_posterior_of_the_mean(storage, known):
    prior, mean, matrix = gaussian(storage)
    own, each = np.linalg.inv(matrix), np.linalg.inv(known if known.ndim == 2 else np.diag(known))
    found, s = gj.mean_posterior(prior, known, X), np.linalg.inv(own + 30 * each)
    close((found.mean, found.covariance), (s @ (own @ mean + each @ X.sum(0)), s))
    unmoved = gj.mean_posterior(prior, known, X[:0])
    close((unmoved.mean, unmoved.covariance), (mean, matrix))
    for row in X:
        prior = gj.mean_posterior(prior, known, row[None])
    close(prior, found)
    close(gj.mean_posterior(gj.Gaussian.from_variance(mean, 1e12), known, X).mean, X.mean(0))


def test_e6_normal_inverse_wishart():
    _, mean, matrix = gaussian()
    prior = gj.NormalInverseWishart.from_scale(mean, 2.0, 6.0, matrix)
    after = prior.update(X)

    def log_density(law, m, c):
        wishart = stats.invwishart(float(law.dof), np.asarray(law.scale_matrix)).logpdf(c)
        return wishart + stats.multivariate_normal(law.mean, c / law.mean_count).logpdf(m)

    # prior · likelihood = posterior · evidence, at any parameters.
    for _, m, c in (gaussian(seed=1), gaussian(seed=2)):
        joint = log_density(prior, m, c) + stats.multivariate_normal(m, c).logpdf(X).sum()
        close(log_density(after, m, c) + prior.log_evidence(X), joint)
    m, c = np.asarray(after.mode().mean), np.asarray(after.mode().covariance)
    assert all(log_density(after, m, c) > log_density(after, m, f * c) for f in (0.999, 1.001))
    close(after.predictive().log_prob(mean), after.log_evidence(mean[None]))
    t = after.predictive()
    close(
        t.log_prob(X),
        stats.multivariate_t(t.gaussian.mean, t.gaussian.covariance, float(t.dof)).logpdf(X),
    )
    close(prior.update(X[:7]).update(gj.Statistics.from_data(X[7:])), after)
    close(prior.update(X[:0]), prior)
