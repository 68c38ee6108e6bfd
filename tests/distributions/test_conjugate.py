import numpy as np
import pytest
from scipy import stats

import gaussjax as gj
from tests.helpers import STORAGES, close, covariance, gaussian, overlapping

pytestmark = pytest.mark.usefixtures("x64")
X = overlapping(n=30, d=4)[0]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("known", [covariance(np.random.default_rng(5), 4), np.arange(1.0, 5)])
def test_posterior_of_the_mean(storage, known):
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


def test_normal_inverse_wishart():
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
