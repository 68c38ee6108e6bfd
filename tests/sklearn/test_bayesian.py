import warnings

import numpy as np
import pytest
from sklearn import mixture
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import parametrize_with_checks

from gaussjax.sklearn import BayesianGaussianMixture
from tests.helpers import COMMON, blobs, close

IRIS = load_iris().data


@parametrize_with_checks([BayesianGaussianMixture()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", COMMON)
@pytest.mark.parametrize("weights", ["dirichlet_process", "dirichlet_distribution"])
def test_it_follows_scikit_learn_step_by_step(kind, weights):
    options = {"covariance_type": kind, "weight_concentration_prior_type": weights, "tol": 0}
    options |= {"reg_covar": 0.01, "init_params": "kmeans", "random_state": 0, "n_components": 5}
    for steps in (1, 2, 25):
        with warnings.catch_warnings(action="ignore"):
            ours = BayesianGaussianMixture(max_iter=steps, **options).fit(IRIS)
            theirs = mixture.BayesianGaussianMixture(max_iter=steps, **options).fit(IRIS)
        assert ours.get_params().keys() == theirs.get_params().keys()
        for name in (n for n in vars(theirs) if n.endswith("_") and "lower_bound" not in n):
            close(np.array(getattr(ours, name)), np.array(getattr(theirs, name)), 1e-8)
        for query in ("predict_proba", "score_samples"):
            close(getattr(ours, query)(IRIS), getattr(theirs, query)(IRIS), 1e-8)


def test_by_default_it_finds_k_and_a_weight_of_two_is_two_rows():
    x, weights = blobs()[0], np.arange(900) % 3
    fit = lambda *a, **k: BayesianGaussianMixture(8, random_state=0).fit(*a, **k)
    weighted, repeated = fit(x, sample_weight=weights), fit(x.repeat(weights, 0))
    assert (weighted.weights_ > 0.01).sum() == 3
    close(weighted.score_samples(x), repeated.score_samples(x), 2e-3)


@pytest.mark.parametrize("kind", ["full", "tied"])
def test_partial_fit_ends_where_one_fit_does(kind):
    x, options = blobs(sizes=(3000, 2000, 1000))[0], {"covariance_type": kind, "random_state": 0}
    whole, parts = (BayesianGaussianMixture(6, **options) for _ in range(2))
    for batch in np.split(x, 6):
        parts.partial_fit(batch)
    close(parts.score_samples(x), whole.fit(x).score_samples(x), 5e-3)
    close(parts.mean_precision_.sum(), 6000.0, 1e-3)
