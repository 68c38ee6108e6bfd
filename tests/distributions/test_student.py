import jax
import mpmath
import numpy as np
import pytest
from scipy import integrate, special, stats

import gaussjax as gj
from tests.helpers import KEY, close, mixture

X = 3 * np.random.default_rng(0).standard_normal((20, 4))
DOF = np.array([0.7, 5.0, 300.0])


def student(storage="full", dof=DOF, d=4):
    return gj.StudentMixture.from_mixture(mixture(storage, d), dof)


def boxed(d=4):
    return gj.BackgroundMixture.from_mixture(mixture(d=d), 0.2, -10.0, np.arange(d) + 30.0)


@pytest.mark.parametrize("storage", ["full", "diag", "factors"])
def test_the_density_is_scipys(storage, x64):
    m = student(storage)
    laws = map(stats.multivariate_t, m.means, m.scales, DOF)
    close(m.log_joint(X), np.log(m.weights) + np.transpose([law.logpdf(X) for law in laws]), 1e-12)
    close(m.component(1).log_prob(X), m.log_joint(X)[:, 1] - np.log(0.3))


def test_huge_degrees_of_freedom_keep_their_digits_in_float32():
    close(student(dof=1e9).log_prob(X), mixture().log_prob(X), 1e-6)


@pytest.mark.parametrize("make", [student, boxed])
def test_the_chain_rule_holds_and_gaps_are_marginals(make, x64):
    m = make()
    given, rest = m.marginal([3, 0]).log_prob(X[:, [3, 0]]), m.condition([3, 0], X[:, [3, 0]])
    close(given + rest.log_prob(X[:, 1:3]), m.log_prob(X), 1e-9)
    gaps = np.where([False, True, True, False], np.nan, X)
    close(m.log_prob(gaps), given)
    close(m.impute(gaps)[:, 1:3], m.regress([3, 0], X[:, [3, 0]])[0])


@pytest.mark.parametrize("make", [lambda d: student(dof=[6, 9, 30], d=d), boxed])
def test_samples_have_the_models_moments_and_law(make):
    m = make(2)
    x = np.asarray(m.sample(KEY, 40_000))
    close(np.cov(x.T), m.covariance, 0.05)
    for mean in (x.mean(0), m.expectation(KEY, lambda x: x, 20_000)):
        assert (abs(mean - m.mean) < 4 * x.std(0) / len(x) ** 0.5).all()
    assert stats.kstest(x[:2000, 0], m.marginal([0]).cdf).pvalue > 0.01


def test_covariances_are_true_ones():
    m = student()
    assert np.isinf(m.covariances[0]).all()
    close(m.covariances[1], 5 / 3 * m.scales[1], 1e-6)


def test_a_background_is_last_and_the_density_integrates_to_one_over_its_box(x64):
    m = boxed(1)
    close(integrate.quad(lambda x: np.exp(m.log_prob([x])), -10, 30, points=[0])[0], 1.0, 1e-6)
    close(m.log_joint(X[:, :1])[:, -1], np.full(20, np.log(0.2 / 40)))
    assert m.predict([[29.9], [1e6], m.means[0]]).tolist() == [-1, -1, 0]
    assert abs((m.sample_with_labels(KEY, 5000)[1] == -1).mean() - 0.2) < 0.02


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 2e-5), (np.float64, 1e-10)])
def test_the_tails_are_right_for_any_degrees_of_freedom(dtype, tol):
    t = np.array([1e-7, 1e-3, 0.02, 1, 9], dtype)
    with jax.enable_x64(dtype == np.float64):
        one = gj.Mixture.from_variances([1.0], np.zeros((1, 1), dtype), np.ones(1, dtype))
        for dof in (0.5, 3, 40, 1e6):
            m, expected = (
                gj.StudentMixture.from_mixture(one, dof),
                special.stdtr(dof, -t.astype(float)),
            )
            np.testing.assert_allclose(m.cdf(-t), expected, tol)
            np.testing.assert_allclose(m.cdf(t, upper=True), expected, tol)


def test_a_tail_has_a_derivative_in_the_degrees_of_freedom(x64):
    one = gj.Mixture.from_variances([1.0], [[0.0]], [1.0])
    tail = lambda dof: mpmath.betainc(dof / 2, 0.5, 0, dof / (dof + 4), regularized=True) / 2
    slope = jax.grad(lambda dof: gj.StudentMixture.from_mixture(one, dof).cdf(-2.0))(3.0)
    close(slope, float(mpmath.diff(tail, 3)), 1e-8)
