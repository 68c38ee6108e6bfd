import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, stats

import gaussjax as gj
from gaussjax.core import transport
from tests.helpers import KEY, close, gaussian, mixture

GRID = np.stack(np.meshgrid(*[np.linspace(-12, 12, 241)] * 2), -1)
CELL = 0.1**2


def pair():
    return mixture(d=2), gj.Mixture.from_variances([0.6, 0.4], [[0, 1], [2, -1]], [[1, 2], [3, 1]])


def density(m):
    laws = map(stats.multivariate_normal, m.means, m.covariances)
    return sum(float(w) * law.pdf(GRID) for w, law in zip(m.weights, laws, strict=True))


def by_linear_programming(a, b, cost):
    sums = np.r_[np.kron(np.eye(len(a)), np.ones(len(b))), np.tile(np.eye(len(b)), len(a))]
    return optimize.linprog(np.ravel(cost), A_eq=sums, b_eq=np.r_[a, b]).fun


def test_kl_l2_and_the_product_match_quadrature(x64):
    p, q = pair()
    f, g = density(p), density(q)
    value, error = gj.kl_divergence(p, q, key=KEY)
    assert abs(value - CELL * (f * np.log(f / g)).sum()) < 3 * error < 0.05
    close(gj.l2_distance(p, q), np.sqrt(CELL * ((f - g) ** 2).sum()))
    both, log_z = gj.product(p, q)
    close(np.exp(log_z) * density(both), f * g)
    assert gj.l2_distance(p, p) == 0


def test_gaussians_are_mixtures_of_one(x64):
    p, q = gaussian(seed=1)[0], gaussian("factors", seed=2)[0]
    exact, alone = gj.kl_divergence(p, q), gj.Mixture.from_components([1.0], [q])
    assert gj.kl_divergence(p, q, key=KEY) == (exact, 0)
    value, error = gj.kl_divergence(p, alone, key=KEY)
    assert abs(value - exact) < 3 * error
    with pytest.raises(TypeError, match="key="):
        gj.kl_divergence(p, alone)


_least_cost = jax.jit(transport.least_cost)


@given(st.integers(0, 10_000))
def test_transport_is_the_linear_programs_optimum_with_ties_and_empty_weights(seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.multinomial(12, np.ones(n) / n) / 12 for n in (7, 5))
    cost = rng.integers(4, size=(7, 5)) + seed % 2 * rng.random((7, 5))
    close(_least_cost(a, b, cost) + 1, by_linear_programming(a, b, cost) + 1, 1e-5)


def test_wasserstein_is_the_best_transport_at_the_bures_cost(x64):
    p, q = pair()

    def cost(i, j):
        a, b = np.asarray(p.covariances[i]), np.asarray(q.covariances[j])
        cross = linalg.sqrtm(linalg.sqrtm(a) @ b @ linalg.sqrtm(a))
        return ((p.means[i] - q.means[j]) ** 2).sum() + np.trace(a + b - 2 * cross)

    costs = [[cost(i, j) for j in range(2)] for i in range(3)]
    close(gj.wasserstein(p, q) ** 2, by_linear_programming(p.weights, q.weights, costs), 1e-8)
    close(gj.wasserstein(p.component(0), q.component(1)) ** 2, costs[0][1], 1e-8)
    assert gj.wasserstein(p, p) < 1e-12


@pytest.mark.parametrize(
    "measure", [gj.l2_distance, gj.wasserstein, lambda p, q: p.reduce(2).log_prob(q.mean)]
)
def test_derivatives_match_finite_differences(measure, x64):
    raw = np.random.default_rng(0).standard_normal((2, gj.n_unconstrained(3, 2)))
    value = lambda t: measure(gj.Mixture.from_unconstrained(raw[0] + t * raw[1], 3, 2), pair()[1])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(jnp.array([-1e-6, 1e-6]))
    close(slopes.mean(), (values[1] - values[0]) / 2e-6, 1e-6)


def test_align_undoes_every_order_of_a_batch():
    m, orders = mixture(), np.array(list(itertools.permutations(range(3))))
    shuffled = m.map_components(lambda a: 1.02 * a[orders])
    close(gj.align(shuffled, m), m.map_components(lambda a: 1.02 * jnp.stack([a] * 6)), 0)


def test_reduce_keeps_the_moments_and_merges_the_pair_that_costs_least(x64):
    m = gj.product(*pair())[0]
    for count in (1, 3, 8):
        fewer = m.reduce(count)
        close((fewer.mean, fewer.covariance), (m.mean, m.covariance))
        assert fewer.n_components == count

    def merged(i, j):
        w = m.weights[np.array([i, j])]
        both = gj.Mixture.from_components(w / w.sum(), [m.component(i), m.component(j)])
        sizes = np.linalg.slogdet([both.covariance, m.covariances[i], m.covariances[j]])[1]
        return sizes @ np.r_[w.sum(), -w], i, both.covariance

    _, i, covariance = min(merged(i, j) for i, j in itertools.combinations(range(6), 2))
    close(m.reduce(5).covariances[i], covariance)


def test_a_gaussian_sum_filter_matches_a_grid_filter():
    noise = lambda *a: gj.Mixture.from_variances(a[0], np.c_[a[1]], a[2])
    kicks, errors = ([0.8, 0.2], [0.0, 2.0], [0.1, 0.5]), ([0.9, 0.1], [0.0, 0.0], [0.2, 9.0])
    move, observe = (
        gj.LinearGaussian([[a]], 0.0, noise(*n)) for a, n in ((0.9, kicks), (1, errors))
    )
    ys = np.array([0.3, 2.5, 2.1, -4.0, 1.7, 4.2, 3.1, 3.3])

    def step(prior, y):
        posterior, log_evidence = observe.update(prior, y)
        return move.marginal(posterior).reduce(12), (posterior.mean[0], log_evidence)

    means, evidence = jax.lax.scan(step, noise([1.0], [0.0], [1.0]).reduce(12), ys)[1]
    grid = np.linspace(-15, 15, 1501)
    pdf = lambda x, w, mean, variance: stats.norm(mean, np.sqrt(variance)).pdf(x[..., None]) @ w
    belief, transition = stats.norm.pdf(grid), 0.02 * pdf(grid[:, None] - 0.9 * grid, *kicks)
    for y, mean, log_evidence in zip(ys, means, evidence, strict=True):
        belief = belief * pdf(y - grid, *errors)
        assert abs(mean - belief @ grid / belief.sum()) < 0.01
        assert abs(log_evidence - np.log(0.02 * belief.sum())) < 0.01
        belief = transition @ belief / (0.02 * belief.sum())
