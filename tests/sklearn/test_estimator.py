import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import mixture
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gaussjax as gj
from gaussjax.sklearn import GaussianMixture, from_sklearn, to_sklearn
from tests.helpers import COMMON, blobs, close

IRIS = load_iris().data


@parametrize_with_checks([GaussianMixture()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", COMMON)
def test_explicit_parameters_mean_what_they_mean_there(kind):
    options = {
        "covariance_type": kind,
        "tol": 1e-3,
        "reg_covar": 0.02,
        "init_params": "kmeans",
        "random_state": 0,
    }
    ours, theirs = (
        GaussianMixture(3, **options).fit(IRIS),
        mixture.GaussianMixture(3, **options).fit(IRIS),
    )
    assert ours.get_params().keys() == theirs.get_params().keys()
    assert {name for name in vars(theirs) if name.endswith("_")} <= set(vars(ours))
    for name in (
        "weights_",
        "means_",
        "covariances_",
        "precisions_",
        "precisions_cholesky_",
        "n_iter_",
    ):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name))
        close(np.array(getattr(ours, name)), getattr(theirs, name), 1e-7)
    # Ours describe the model after each step, and theirs the one before it.
    close(np.array(ours.lower_bounds_), [*theirs.lower_bounds_[1:], theirs.score(IRIS)], 1e-7)
    assert ours.lower_bound_ == ours.lower_bounds_[-1]
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        close(getattr(ours, method)(IRIS), getattr(theirs, method)(IRIS), 1e-7)
    assert [a.shape for a in ours.sample(5)] == [a.shape for a in theirs.sample(5)]
    with jax.enable_x64():
        close(to_sklearn(from_sklearn(theirs)).score_samples(IRIS), theirs.score_samples(IRIS))


def test_given_starts_are_used_and_a_short_run_warns():
    options = {
        "max_iter": 2,
        "tol": 1e-9,
        "reg_covar": 0.02,
        "means_init": IRIS[[0, 60, 120]],
        "weights_init": [0.2, 0.3, 0.5],
        "precisions_init": [4 * np.eye(4)] * 3,
        "warm_start": True,
    }
    ours, theirs = GaussianMixture(3, **options), mixture.GaussianMixture(3, **options)
    for _ in range(2):
        with pytest.warns(ConvergenceWarning):
            ours.fit(IRIS)
        with warnings.catch_warnings(action="ignore"):
            close(ours.covariances_, theirs.fit(IRIS).covariances_)


def test_float64_timestamps_work_without_a_global_setting():
    x, groups = blobs()
    x = x * [20, 1] + [1.7e9, 0]
    model = GaussianMixture(3, random_state=0).fit(x)
    assert (model.means_.dtype, model.score_samples(x).dtype) == (np.float64, np.float64)
    assert not jax.config.jax_enable_x64
    close(
        np.sort(model.covariances_[:, 0, 0]),
        np.sort([x[groups == g, 0].var() for g in range(3)]),
        1e-4,
    )


def test_pipelines_searches_clones_and_pickles():
    x, _ = blobs(sizes=(500, 500, 500))
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    search = GridSearchCV(
        pipeline, {"gaussianmixture__n_components": [1, 3]}, cv=KFold(3), refit=False
    ).fit(x)
    assert search.best_params_ == {"gaussianmixture__n_components": 3}
    fitted = clone(pipeline).set_params(**search.best_params_).fit(x[:1000])
    close(pickle.loads(pickle.dumps(fitted)).score_samples(x), fitted.score_samples(x), 0)


def test_frames_keep_their_names_and_further_structures_take_gaps_and_weights():
    frame = pd.DataFrame(IRIS.copy(), columns=list("abcd"))
    frame.iloc[::9, 2] = np.nan
    counts = np.arange(150) % 3
    model = GaussianMixture(covariance_type=gj.LowRank(1)).fit(frame, sample_weight=counts)
    repeated = clone(model).fit(frame.loc[frame.index.repeat(counts)])
    close(
        pickle.loads(pickle.dumps(model)).score_samples(frame), repeated.score_samples(frame), 1e-4
    )
    assert model.feature_names_in_.tolist() == list("abcd")
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("bacd")])


def test_partial_fit_accumulates_even_single_rows():
    x, _ = blobs(sizes=(600, 600, 600))
    model = GaussianMixture(3, random_state=0)
    for batch in np.split(x, [900, 901, 902, 1100, 1300, 1550]):
        model.partial_fit(batch)
    whole = mixture.GaussianMixture(3, random_state=0).fit(x)
    close(model.covariances_, whole.covariances_[np.argsort(whole.means_[:, 0])], 1e-4)


def test_partial_fit_recovers_from_a_first_batch_that_shows_too_little():
    x, model = blobs(sizes=(200, 200, 200))[0], GaussianMixture(3, random_state=0)
    for batch in np.split(x, range(4, 600, 20)):
        model.partial_fit(batch)
    close(model.score(x), mixture.GaussianMixture(3, random_state=0).fit(x).score(x), 1e-3)


def test_reg_covar_is_the_only_floor_once_it_is_set():
    x = np.c_[IRIS[:, :3], 1e4 * (np.arange(150) >= 50)]
    given = {"reg_covar": 1e-6, "tol": 1e-3, "init_params": "kmeans", "random_state": 0}
    ours, theirs = (kind(3, **given).fit(x) for kind in (GaussianMixture, mixture.GaussianMixture))
    close(ours.score(x), theirs.score(x), 1e-6)


def test_max_iter_bounds_all_the_steps_and_more_starts_never_lower_the_bound():
    with pytest.warns(ConvergenceWarning):
        short = GaussianMixture(5, max_iter=3, random_state=0).fit(IRIS)
    assert short.n_iter_ == len(short.lower_bounds_) == 3
    close(short.lower_bounds_[-1], short.score(IRIS))
    bounds = [
        GaussianMixture(5, n_init=n, random_state=0).fit(IRIS).lower_bound_ for n in (1, 2, 6)
    ]
    assert bounds == sorted(bounds)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_warm_starts_converge_and_survive_conversion():
    model = GaussianMixture(
        3, warm_start=True, max_iter=1, tol=1e-3, init_params="kmeans", random_state=0
    )
    assert any(model.fit(IRIS).converged_ for _ in range(40))
    theirs = to_sklearn(from_sklearn(model)).set_params(warm_start=True, max_iter=1, random_state=5)
    close(theirs.fit(IRIS).means_, model.means_, 0.01)


def test_a_model_built_from_its_attributes_scores():
    theirs, ours = mixture.GaussianMixture(3, random_state=0).fit(IRIS), GaussianMixture(3)
    for name in ("weights_", "means_", "precisions_cholesky_"):
        setattr(ours, name, getattr(theirs, name))
    close(ours.score_samples(IRIS), theirs.score_samples(IRIS))


def test_several_starts_are_never_worse_than_the_default():
    for seed in range(6):
        x = np.random.default_rng(seed).normal(size=(50, 4))
        scores = [
            GaussianMixture(2, n_init=n, random_state=seed).fit(x).score(x) for n in (None, 2)
        ]
        assert scores[1] >= scores[0]
