import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris

import gaussjax as gj
from tests.helpers import (
    KEY,
    blobs,
    close,
    dataset,
    from_labels,
    needs_shared,
    overlapping,
    parameters,
    reference,
)

X, GROUPS = overlapping()


@pytest.mark.parametrize("covariance", ["full", "diag", gj.LowRank(1)], ids=str)
def test_fit_finds_clusters_through_gaps(covariance):
    x, groups = blobs(0, 6 * np.eye(3) @ [[1, 1, 0], [0, 1, 1], [1, 0, 1]], (200,) * 3)
    gaps = np.where(np.random.default_rng(0).random(x.shape) < 0.25, np.nan, x)
    fit = gj.fit(KEY, gaps, 3, covariance=covariance)
    assert fit.n_rows == (~np.isnan(gaps)).any(1).sum()
    homes = fit.mixture.predict(np.stack([x[groups == g].mean(0) for g in range(3)]))
    assert (fit.mixture.predict(x) == homes[groups]).mean() > 0.99
    seen = np.stack([np.nanvar(gaps[groups == g], 0) for g in range(3)])
    close(fit.mixture.components.variance[homes], seen, 0.05)


def test_a_monotone_gap_has_andersons_closed_form(x64):
    x = X[:, :2].copy()
    x[:90, 1] = np.nan
    slope, intercept = np.polyfit(*x[90:].T, 1)
    residual, mean, variance = (x[90:, 1] - slope * x[90:, 0]).var(), x[:, 0].mean(), x[:, 0].var()
    g = gj.mle(np.vstack([x, [np.nan, np.nan]]))
    close(g.mean, [mean, intercept + slope * mean], 1e-7)
    close(g.covariance, variance * np.outer([1, slope], [1, slope]) + np.diag([0, residual]), 1e-7)


@needs_shared
def test_mle_matches_norm_on_airquality(x64):
    known, x = reference("missing"), dataset("airquality")
    g = gj.mle(x)
    close(
        (g.mean, g.covariance, g.log_prob(x).sum()),
        (known["mean"], known["covariance"], known["log_likelihood"]),
        1e-7,
    )


def test_noise_is_deconvolved_and_zero_noise_is_plain_em():
    truth = gj.Mixture.from_covariances(
        [0.5, 0.5], [[0.0, 0], [3, 1]], [[[0.5, 0.3], [0.3, 0.4]], 0.3 * np.eye(2)]
    )
    rng = np.random.default_rng(0)
    noise = rng.uniform(0.1, 1.2, (100_000, 2))
    x = np.asarray(truth.sample(KEY, 100_000)) + noise**0.5 * rng.standard_normal(noise.shape)
    close(parameters(gj.fit(KEY, x, 2, noise=noise).mixture), parameters(truth), 0.04)
    close(gj.run_em(truth, x, 5, noise=0 * noise).mixture, gj.run_em(truth, x, 5).mixture, 1e-4)


def test_a_few_labels_name_the_components():
    x, y = load_iris(return_X_y=True)
    names = np.array([2, 0, 1])[y]
    fit = gj.fit(KEY, x, 3, labels=np.where(np.arange(150) % 25 == 0, names, -1))
    assert (fit.mixture.predict(x) == names).mean() > 0.95


def test_a_background_model_adapts_to_each_speaker():
    rng = np.random.default_rng(0)
    background = gj.Mixture.from_variances(
        np.ones(512) / 512, rng.standard_normal((512, 6)), rng.uniform(0.1, 0.3, (512, 6))
    )
    x, weights = rng.standard_normal((3, 200, 6)), np.arange(200) < np.array([[200], [5], [0]])
    options = {
        "prior": gj.MixturePrior.from_mixture(background, relevance=16),
        "frozen": ("weights", "covariances"),
    }
    adapted = jax.vmap(lambda x, w: gj.em_step(background, x, sample_weight=w, **options)[0])(
        x, weights
    )
    for i in range(3):
        r = np.asarray(background.responsibilities(x[i])) * weights[i, :, None]
        close(
            adapted.means[i],
            (r.T @ x[i] + 16 * np.asarray(background.means)) / (r.sum(0)[:, None] + 16),
            1e-5,
        )
    assert (adapted.components.variance == background.components.variance[None]).all()
    close(gj.em_step(background, x[0, :0], prior=options["prior"])[0], background, 1e-5)


@pytest.mark.parametrize(
    ("covariance", "frozen", "message"),
    [
        ("tied", {"covariances": [0]}, "share their covariance"),
        ("full", "mean", "names 'mean'"),
        ("full", {"means": [2]}, "Index 2"),
    ],
)
def test_freezing_that_has_no_meaning_is_refused(covariance, frozen, message):
    with pytest.raises(ValueError, match=message):
        gj.run_em(from_labels(X, GROUPS, covariance), X, frozen=frozen)
    with pytest.raises(ValueError, match="init="):
        gj.fit(KEY, X, 2, frozen="means")
