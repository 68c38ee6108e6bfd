"""What is asked of a fitted model: tails, modes, entropy, maps, and batches of models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

import gaussjax as gj
from gaussjax.core.pytree import take
from tests.helpers import KEY, close, conditional, gaussian, mixture

X = np.random.default_rng(0).standard_normal((6, 4))
WEIGHTS, MEANS, DEVIATIONS = np.array([[0.5, 0.3, 0.2], [-1, 2, 9], [0.5, 2, 0.1]])


def line(means=MEANS):
    return gj.Mixture.from_variances(WEIGHTS, means[:, None], DEVIATIONS**2)


@pytest.mark.parametrize(("x64", "tol"), [(False, 3e-5), (True, 1e-11)])
def test_cdf_and_quantile_keep_their_digits_in_both_tails(x64, tol):
    x, p = np.array([-18, -3, 0.5, 9, 20]), np.array([1e-25, 1e-6, 0.3, 0.75])
    tail = lambda x, side: special.ndtr(side * (MEANS - np.c_[x]) / DEVIATIONS) @ WEIGHTS
    with jax.enable_x64(x64):
        for upper, side in ((False, -1), (True, 1)):
            np.testing.assert_allclose(line().cdf(x, upper=upper), tail(x, side), tol)
            np.testing.assert_allclose(tail(line().quantile(p, upper=upper), side), p, 3 * tol)
        close(line().quantile(1 - 2.0**-40), line().quantile(2.0**-40, upper=True), tol)
        assert line().quantile([0, 1]).tolist() == [-np.inf, np.inf]
        close(gj.Gaussian.from_variance(1.0, 4.0).quantile(p), stats.norm(1, 2).ppf(p), tol)


def test_a_quantiles_derivatives_are_those_of_the_implicit_function(x64):
    quantile = jax.jit(lambda shift, p: line(MEANS + shift * jnp.eye(3)[1]).quantile(p))
    slope = jax.jit(jax.grad(quantile, (0, 1)))
    close(slope(0.0, 0.7)[0], (quantile(1e-6, 0.7) - quantile(-1e-6, 0.7)) / 2e-6, 1e-7)
    close(slope(0.0, 0.7)[1], np.exp(-line().log_prob(quantile(0.0, 0.7))))


def test_several_columns_and_impossible_levels_are_refused():
    with pytest.raises(ValueError, match="marginal"):
        mixture().cdf(0.0)
    with pytest.raises(ValueError, match=r"0\.95"):
        line().quantile(95)
    assert np.isnan(jax.jit(line().quantile)(95.0))


@given(st.lists(st.floats(-6, 6), min_size=3, max_size=3))
def test_modes_on_a_line_are_those_of_a_fine_grid(means):
    grid = np.linspace(-7, 7, 14_001)
    density = stats.norm(means, DEVIATIONS).pdf(grid[:, None]) @ WEIGHTS
    peaks = np.flatnonzero(np.diff(np.sign(np.diff(density))) < 0) + 1
    found = line(np.array(means)).modes()
    np.testing.assert_allclose(found[:, 0], grid[peaks[np.argsort(-density[peaks])]], atol=2e-3)


def test_two_crossing_components_have_a_third_mode_and_modes_have_derivatives(x64):
    cigars = lambda a: gj.Mixture.from_variances([0.5, 0.5], a * jnp.eye(2), [[1, 0.01], [0.01, 1]])
    modes = cigars(1.0).modes()
    assert len(modes) == 3
    found = optimize.minimize(lambda x: -cigars(1.0).log_prob(x), [0.02, 0], tol=1e-10).x
    close(modes[0], found, 1e-4)
    top = lambda a: cigars(a).modes()[0, 0]
    close(jax.jit(jax.grad(top))(1.0), (top(1.001) - top(0.999)) / 0.002, 1e-3)
    heavy = gj.StudentMixture.from_mixture(line(), 3.0)
    assert abs(jax.vmap(jax.grad(heavy.log_prob))(heavy.modes())).max() < 1e-5


def test_entropy_is_within_its_error_of_quadrature():
    density = lambda x: stats.norm(MEANS, DEVIATIONS).pdf(x) @ WEIGHTS
    exact = integrate.quad(lambda x: special.entr(density(x)), -20, 20, points=MEANS)[0]
    estimates = jax.vmap(line().entropy)(jax.random.split(KEY, 100))
    close(np.sqrt(((estimates.value - exact) ** 2).mean()), estimates.error.mean(), 0.2)


def test_an_affine_map_moves_the_moments_and_keeps_the_family():
    m, matrix = gj.StudentMixture.from_mixture(mixture(), 5.0), X[:2]
    image = m.affine(matrix, [1.0, 2.0])
    close(
        (image.mean, image.covariance),
        (matrix @ m.mean + np.r_[1, 2], matrix @ m.covariance @ matrix.T),
        1e-5,
    )


def test_a_noisy_rows_true_value_has_a_posterior(x64):
    (g, mean, matrix), noise = gaussian(), np.abs(X[:3]) + 0.1
    row = np.where([0, 0, 0, 1], np.nan, X[3:])
    found = gj.Mixture.from_components([1.0], [g]).posterior(row, noise=noise)
    for i in range(3):
        joint = np.block([[matrix, matrix], [matrix, matrix + np.diag(noise[i])]])[:7, :7]
        expected = conditional(np.r_[mean, mean[:3]], joint, [4, 5, 6], row[i, :3])
        close((found.mean[i], found.covariance[i]), expected)
    m = mixture()
    close(m.posterior(row, noise=noise).mean, m.impute(row, noise=noise))
    close(m.posterior(row, noise=noise).weights, m.responsibilities(row, noise=noise))


@pytest.mark.parametrize("make", [mixture, lambda: gaussian()[0]])
def test_a_batch_answers_as_its_members_do(make):
    batch, rest = make().condition([0], X[:, :1]), X[:, 1:]
    members = [take(batch, i) for i in range(6)]
    each = lambda f, *more: np.stack(list(map(f, members, *more)))
    close(batch.log_prob(rest), each(lambda m, x: m.log_prob(x), rest), 1e-5)
    close(batch.log_prob(rest[None]), each(lambda m: m.log_prob(rest)), 1e-5)
    close(batch.condition([0], rest[:, :1]).mean, make().condition([0, 1], X[:, :2]).mean, 1e-4)
    close(batch.sample(KEY, 20_000).mean(1), batch.mean, 0.05)
    last = batch.marginal([2])
    close(last.quantile(last.cdf(rest[:, 2])), rest[:, 2], 1e-4)
    close(
        last.quantile([0.05, 0.95]).T, each(lambda m: m.marginal([2]).quantile([0.05, 0.95])), 1e-5
    )
    assert repr(batch).startswith("Batch of")
    assert len(repr(batch)) < 100
    with pytest.raises(ValueError, match=r"x\[None\]"):
        batch.log_prob(rest[:5])


def test_a_networks_head_makes_a_batch_with_a_gradient():
    raw = np.random.default_rng(0).standard_normal((2, 3, gj.n_unconstrained(2, 2)))
    y, head = X[:, :2].reshape(2, 3, 2), lambda raw: gj.Mixture.from_unconstrained(raw, 2, 2)
    slope = jax.jit(jax.grad(lambda raw, y: head(raw).log_prob(y).sum()))
    close(slope(raw, y)[1, 2], slope(raw[1, 2], y[1, 2]), 1e-5)
    assert head(raw).predict(y).shape == head(raw).component(1).log_prob(y).shape == (2, 3)
