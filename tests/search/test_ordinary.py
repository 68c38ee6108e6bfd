"""Random tables with the quirks of real ones: the default fit beside scikit-learn's."""

import jax
import numpy as np
import pytest
from scipy.stats import norm
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import gaussjax as gj
from tests.helpers import KEY, close, parameters

QUIRKS = {
    "flag": lambda rng, x: rng.random(len(x)) < 0.03,
    "count": lambda rng, x: rng.geometric(0.6, len(x)),
    "price": lambda rng, x: rng.choice([0.99, 1.49, 4.99, 9.99], len(x), p=[0.5, 0.3, 0.1, 0.1]),
    "clipped": lambda rng, x: rng.normal(size=len(x)).clip(-0.3, None),
    "rainfall": lambda rng, x: rng.gamma(0.7, size=len(x)) * (rng.random(len(x)) < 0.25),
    "rounded copy": lambda rng, x: x[:, 1].round(2),
    "blank": lambda rng, x: np.zeros(len(x)),
}


def table(seed, quirk, n=400, d=6, k=3):
    rng = np.random.default_rng(seed)
    labels, axes = rng.integers(k, size=n), np.linalg.qr(rng.normal(size=(d - 1, k)))[0].T
    x = 5.5 * axes[labels] + rng.normal(size=(n, d - 1)) * rng.uniform(0.7, 1.2, (k, d - 1))[labels]
    return np.c_[x, QUIRKS[quirk](rng, x)], labels


@pytest.mark.parametrize("covariance", ["full", "diag", "tied"])
def test_no_table_is_lost_to_one_k_means_start(covariance):
    for seed, quirk in enumerate(3 * list(QUIRKS)):
        x, labels = table(seed, quirk)
        ours = gj.fit(jax.random.key(seed), x, 3, covariance=covariance).mixture.predict(x)
        theirs = GaussianMixture(3, covariance_type=covariance, random_state=seed).fit_predict(x)
        ours, theirs = (adjusted_rand_score(labels, found) for found in (ours, theirs))
        assert ours > theirs - 0.15, (seed, quirk)


def test_with_few_rows_for_the_columns_the_evidence_finds_what_the_likelihood_misses():
    for seed in range(3):
        x, labels = table(seed, "count", n=150, d=40, k=2)
        assert adjusted_rand_score(labels, gj.fit(KEY, 1.5 * x, 2).mixture.predict(x)) > 0.9


@pytest.mark.parametrize("quirk", ["flag", "count", "rainfall"])
def test_a_value_that_a_component_has_never_seen_is_unlikely_and_not_absurd(quirk):
    x, labels = table(0, quirk)
    x[labels == 0, -1] = 0
    fit, new = gj.fit(KEY, x, 3), np.r_[x[labels == 0, :-1].mean(0), 1]
    assert fit.floored[fit.mixture.predict(x[labels == 0][0])]
    assert fit.mixture.log_prob(new) > -60


def test_identical_components_are_never_the_result():
    x, labels = table(0, "count")
    start = gj.Mixture.from_covariances(np.ones(3) / 3, np.zeros((3, 6)), [np.eye(6)] * 3)
    assert adjusted_rand_score(labels, gj.fit(KEY, x, 3, init=start).mixture.predict(x)) > 0.9


def test_a_histogram_fits_as_its_rows_would():
    grid = np.arange(-6, 20, 0.5)
    counts = np.round(700 * norm([0, 7, 15], [1.5, 1, 1]).pdf(grid[:, None]) @ [0.8, 0.17, 0.03])
    weighted, rows = gj.fit(KEY, grid, 3, sample_weight=counts), grid.repeat(counts.astype(int))
    close(parameters(weighted.mixture), parameters(gj.fit(KEY, rows, 3).mixture), 1e-3)
    close(weighted.mixture.means[:, 0], np.array([0, 7, 15]), 0.01)


def test_nearly_equal_columns_keep_their_thin_direction():
    x, labels = table(0, "blank")
    x[:, 5] = x[:, 4] + 1e-3 * np.random.default_rng(0).normal(size=len(x))
    fit = gj.fit(KEY, x, 3)
    gaps = [fit.mixture.component(k).affine([[0, 0, 0, 0, 1, -1]]).variance[0] for k in range(3)]
    true = [(x[labels == k, 4] - x[labels == k, 5]).var() for k in range(3)]
    close(np.sort(gaps), np.sort(true), 0.02)
    assert not fit.floored.any()


def test_a_frozen_point_mass_has_not_collapsed():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(400) < 0.5, 0, rng.normal(2, 3, 400)) + rng.normal(0, 0.5, 400)
    start = gj.Mixture.from_covariances([0.5, 0.5], [[0.0], [0.0]], [[[1e-12]], [[4.0]]])
    fit = gj.fit(KEY, x, 2, init=start, noise=0.25, frozen={"means": [0], "covariances": [0]})
    assert fit.converged
    assert fit.mixture.weights[0] == pytest.approx(0.5, abs=0.08)


def test_the_automatic_prior_matches_the_best_ridge_on_held_out_rows():
    x = load_wine().data
    x, held = (x - x.mean(0)) / x.std(0), np.arange(len(x)) % 3 == 0
    ridged = lambda ridge: GaussianMixture(3, reg_covar=ridge, random_state=0).fit(x[~held])
    best = max(ridged(ridge).score(x[held]) for ridge in np.geomspace(1e-3, 1, 7))
    assert gj.fit(KEY, x[~held], 3, prior="auto").mixture.log_prob(x[held]).mean() > best - 0.5
