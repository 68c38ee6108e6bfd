import numpy as np
from sklearn.datasets import load_digits, make_moons
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

from gaussjax.sklearn import MixtureClassifier
from tests.helpers import CENTRES, blobs, close


@parametrize_with_checks([MixtureClassifier((1, 2))])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_held_out_digits_score_98_in_100():
    x, held, y, truth = train_test_split(*load_digits(return_X_y=True), random_state=0)
    assert MixtureClassifier(random_state=0).fit(x, y).score(held, truth) >= 0.98


def test_each_class_has_its_own_k_in_any_units_and_with_gaps():
    x, groups = blobs(0, CENTRES)
    y = np.array(["one", "two", "two"])[groups]
    model = MixtureClassifier((1, 2, 3), random_state=0).fit(x, y)
    assert model.n_components_.tolist() == [1, 2]
    scaled = MixtureClassifier((1, 2, 3), random_state=0).fit(x * [1e-6, 1e3], y)
    close(scaled.predict_proba(x * [1e-6, 1e3]), model.predict_proba(x), 1e-4)
    assert model.predict([[np.nan, 11], [0, 0]]).tolist() == ["two", "one"]


def test_curved_classes_are_not_blurred_by_the_shrinkage():
    model = MixtureClassifier(random_state=0).fit(*make_moons(600, noise=0.08, random_state=0))
    assert model.score(*make_moons(600, noise=0.08, random_state=1)) > 0.99
