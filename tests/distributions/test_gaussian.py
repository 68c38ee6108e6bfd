import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import gaussjax as gj
from tests.helpers import KEY, STORAGES, close, conditional, gaussian, scratch_bytes

pytestmark = pytest.mark.usefixtures("x64")
every_storage = pytest.mark.parametrize("storage", STORAGES)
POINTS = np.random.default_rng(9).standard_normal((5, 3, 4))


@every_storage
def test_log_density_matches_scipy(storage):
    g, mean, matrix = gaussian(storage)
    close((g.mean, g.covariance, g.precision), (mean, matrix, np.linalg.inv(matrix)))
    close(g.log_prob(POINTS), stats.multivariate_normal(mean, matrix).logpdf(POINTS))
    assert g.log_prob(POINTS[0, 0]).shape == ()
    assert g.log_prob(np.empty((0, 4))).shape == (0,)


def test_density_integrates_to_one():
    grid = np.linspace(-12, 12, 401)
    density = np.exp(gaussian(d=2)[0].log_prob(np.stack(np.meshgrid(grid, grid), -1)))
    close(integrate.trapezoid(integrate.trapezoid(density, grid), grid), 1.0)


@pytest.mark.parametrize("condition", [1e4, 1e10])
def test_densities_and_conditionals_are_as_accurate_as_scipy_and_the_textbook(condition):
    """Rounding is luck on any one matrix, so this compares typical errors over twenty."""
    ours, theirs = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        axes = np.linalg.qr(rng.standard_normal((6, 6)))[0]
        matrix = axes * np.geomspace(1, 1 / condition, 6) @ axes.T
        matrix = (matrix + matrix.T) / 2
        x = np.linalg.cholesky(matrix) @ rng.standard_normal(6)
        with mpmath.workdps(60):
            a, v = mpmath.matrix(matrix), mpmath.matrix(x)
            log_density = -(mpmath.log(mpmath.det(2 * mpmath.pi * a)) + (v.T * a**-1 * v)[0]) / 2
            gain = a[:3, 3:] * a[3:, 3:] ** -1
            blocks = [(gain * v[3:]).tolist(), (a[:3, :3] - gain * a[3:, :3]).tolist()]
        exact = [float(log_density), *(np.array(b, float).squeeze() for b in blocks)]
        g = gj.Gaussian.from_covariance(np.zeros(6), matrix)
        rest = g.condition([3, 4, 5], x[3:])
        law = stats.multivariate_normal(
            cov=stats.Covariance.from_eigendecomposition(np.linalg.eigh(matrix))
        )
        errors = lambda found, exact=exact: [
            np.abs(f - e).max() for f, e in zip(found, exact, strict=True)
        ]
        ours.append(errors([g.log_prob(x), rest.mean, rest.covariance]))
        theirs.append(errors([law.logpdf(x), *conditional(np.zeros(6), matrix, [3, 4, 5], x[3:])]))
    assert (np.median(ours, 0) <= 2 * np.median(theirs, 0)).all(), (
        np.median(ours, 0),
        np.median(theirs, 0),
    )


@every_storage
def test_squared_distance_of_samples_is_chi_squared(storage):
    g, mean, matrix = gaussian(storage)
    gap = POINTS[0] - mean
    close(g.mahalanobis(POINTS[0]) ** 2, (gap @ np.linalg.inv(matrix) * gap).sum(1))
    assert stats.kstest(g.mahalanobis(g.sample(KEY, 5000)) ** 2, stats.chi2(4).cdf).pvalue > 0.001


@every_storage
def test_principal_axes_factor_the_density(storage):
    g, mean, matrix = gaussian(storage)
    variances, axes = map(np.asarray, g.principal_axes())
    close(axes.T * variances @ axes, matrix)
    assert (np.diff(variances) <= 0).all()
    close(
        g.log_prob(POINTS), stats.norm(0, variances**0.5).logpdf((POINTS - mean) @ axes.T).sum(-1)
    )


@every_storage
def test_moments_match_samples_and_entropy_matches_scipy(storage):
    g, mean, matrix = gaussian(storage)
    x = np.asarray(g.sample(KEY, (200, 500))).reshape(-1, 4)
    close((x.mean(0), x.T @ x / len(x)), (mean, g.second_moment()), 0.03)
    close(np.cov(g.whiten(x).T), np.eye(4), 0.02)
    close(g.entropy(), stats.multivariate_normal(mean, matrix).entropy())


@pytest.mark.parametrize(("storage", "count"), [("full", 14), ("diag", 8), ("scalar", 5)])
def test_free_parameters(storage, count):
    assert sum(a.size for a in jax.tree.leaves(gj.unconstrain(gaussian(storage)[0]))) == count


def test_constructors_agree():
    g, mean, matrix = gaussian()
    close(gj.Gaussian.from_precision(mean, np.linalg.inv(matrix)), g)
    close(gj.Gaussian.from_cholesky(mean, np.linalg.cholesky(matrix)), g)
    close(jax.jit(gj.Gaussian.from_covariance)(mean, matrix), g)
    close(gj.Gaussian.from_covariance(1, 4).log_prob([0, 1, 2]), stats.norm(1, 2).logpdf([0, 1, 2]))


@every_storage
@pytest.mark.parametrize("other", ["full", "diag", "factors"])
def test_divergence_and_product(storage, other):
    (p, a, first), (q, b, second) = gaussian(storage), gaussian(other, seed=1)
    ratio = np.linalg.solve(second, first)
    distance = (a - b) @ np.linalg.solve(second, a - b)
    close(
        gj.kl_divergence(p, q), (np.trace(ratio) + distance - 4 - np.log(np.linalg.det(ratio))) / 2
    )
    both, log_normaliser = gj.product(p, q)
    close(both.log_prob(POINTS) + log_normaliser, p.log_prob(POINTS) + q.log_prob(POINTS))


@every_storage
def test_affine_map(storage):
    g, mean, matrix = gaussian(storage)
    a = POINTS[0]
    image = g.affine(a, [1, 2, 3])
    close((image.mean, image.covariance), (a @ mean + [1, 2, 3], a @ matrix @ a.T))
    with pytest.raises(ValueError, match="not independent"):
        g.affine(a[[0, 0]])


@pytest.mark.parametrize("d", [1, 2, 50])
def test_radius_is_the_chi_quantile(d):
    p = np.array([1e-6, 0.3, 0.95, 1 - 1e-9])
    close(gj.mahalanobis_radius(p, d) / stats.chi(d).ppf(p), np.ones(4), 1e-7)


@every_storage
@given(order=st.permutations(range(4)), shift=st.sampled_from([0, -4]))
def test_marginals_and_conditionals_match_the_textbook_in_both_forms(storage, order, shift):
    g, mean, matrix = gaussian(storage)
    block, x = np.array(order[:2]) + shift, POINTS[0, 0]
    for form, back in ((g, lambda g: g), (g.to_canonical(), gj.Canonical.to_gaussian)):
        part, rest = back(form.marginal(block)), back(form.condition(block, x[block]))
        close((part.mean, part.covariance), (mean[block], matrix[np.ix_(block, block)]))
        close((rest.mean, rest.covariance), conditional(mean, matrix, block, x[block]))
        close(part.log_prob(x[block]) + rest.log_prob(np.delete(x, block)), g.log_prob(x))
    assert (
        type(g.condition(block, x[block]).scale) is type(g.marginal(block).scale) is type(g.scale)
    )


@every_storage
def test_conditioning_twice_or_on_nothing(storage):
    g = gaussian(storage)[0]
    twice, once = g.condition([3], [1.0]).condition([0], [2.0]), g.condition([0, 3], [2.0, 1.0])
    close((twice.mean, twice.covariance), (once.mean, once.covariance))
    close(g.condition([], []).covariance, g.covariance)
    close(gj.conditional(g, [0, 3])([2.0, 1.0]), once)


def test_many_rows_of_values_factorise_once():
    g, mean, matrix = gaussian()
    rows = POINTS[:, 0, :2]
    close(
        g.condition([2, 0], rows).mean,
        np.array([conditional(mean, matrix, [2, 0], r)[0] for r in rows]),
    )
    program = jax.jit(lambda g, v: g.condition([2, 0], v).mean).lower(g, rows).as_text()
    assert program.count("geqrf") == 1
    assert "stablehlo.while" not in program.split("geqrf")[0].split("func.func")[-1]
    with pytest.raises(ValueError, match="vmap"):
        gj.kl_divergence(g.condition([2, 0], rows), g.marginal([1, 3]))


@every_storage
def test_a_traced_mask_may_differ_from_row_to_row(storage):
    g, mean, matrix = gaussian(storage)
    masks = np.array([[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]], bool)
    x = POINTS[0, 0]
    found = jax.jit(g.condition_on_mask)(masks, np.where(masks, x, np.nan))
    for i, mask in enumerate(masks):
        centre, spread = x.copy(), np.zeros((4, 4))
        centre[~mask], spread[np.ix_(~mask, ~mask)] = conditional(
            mean, matrix, np.flatnonzero(mask), x[mask]
        )
        one = jax.tree.map(lambda a, i=i: a[i], found)
        close((one.mean, one.covariance), (centre, spread))
        close(one.log_evidence + one.log_prob(x), g.log_prob(x))
        assert (np.asarray(one.sample(KEY, 3))[:, mask] == x[mask]).all()


def test_a_canonical_may_be_flat():
    # Only the difference of the first two coordinates is known, and nothing of the third.
    flat = gj.Canonical.from_information([2.0, -2, 0], [[4.0, -4, 0], [-4, 4, 0], [0, 0, 0]])
    pinned = flat.marginal([0, 1]).condition([1], [3.0]).to_gaussian()
    close((pinned.mean, pinned.covariance), ([3.5], [[0.25]]))
    assert flat.marginal([0]).precision == 0
    with pytest.raises(ValueError, match="not positive definite"):
        flat.to_gaussian()


def test_low_rank_never_builds_a_square_matrix(
    cpu,
):
    rng, d = np.random.default_rng(0), 20_000
    factors = rng.standard_normal((d, 3))
    g = gj.Gaussian.from_factors(np.zeros(d), factors, np.full(d, 2.0))

    def use(g):
        x = g.sample(KEY, 8)
        half = g.marginal(np.arange(d // 2))
        return g.log_prob(x), half.log_prob(x[:, : d // 2]), g.condition([0], x[0, :1]).entropy()

    assert scratch_bytes(use, g) < 100 * d * 8
    log_det = d * np.log(2) + np.linalg.slogdet(np.eye(3) + factors.T @ factors / 2)[1]
    close(g.log_prob(np.zeros(d)), -(d * np.log(2 * np.pi) + log_det) / 2)
    close(use(g)[0].mean(), -g.entropy(), 0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_input_is_refused_for_its_units(dtype):
    g, mean, matrix = gaussian()
    unit, x = np.array([1e-6, 1e6, 1e-6, 1e6]), POINTS[0, 0]
    scaled = gj.Gaussian.from_covariance(
        (mean * unit).astype(dtype), (matrix * unit * unit[:, None]).astype(dtype)
    )
    y = (x * unit).astype(dtype)
    assert scaled.log_prob(y).dtype == dtype
    close(scaled.log_prob(y), g.log_prob(x), 1e-5)
    for form in (
        scaled.condition([0, 1], y[:2]),
        scaled.to_canonical().condition([0, 1], y[:2]).to_gaussian(),
    ):
        close(form.mean / unit[2:], g.condition([0, 1], x[:2]).mean, 1e-5)
    close(jnp.log(scaled.principal_axes()[0]).sum(), np.linalg.slogdet(matrix)[1], 1e-3)


def test_a_gaussian_process_posterior_matches_scikit_learn():
    seen, new = np.linspace(0, 5, 20)[:, None], np.array([[0.3], [2.2], [6.0]])
    y = np.sin(seen[:, 0])
    prior = gj.Gaussian.from_covariance(
        np.zeros(23), RBF()(np.vstack([seen, new])) + np.diag([0.01] * 20 + [0] * 3)
    )
    posterior = prior.condition(range(20), y)
    theirs = GaussianProcessRegressor(RBF(), alpha=0.01, optimizer=None).fit(seen, y)
    close((posterior.mean, posterior.covariance), theirs.predict(new, return_cov=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.from_covariance([0, 0], [[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda g: g.from_covariance([0, 0], [[1, 2], [2, 1]]), "not positive definite"),
        (lambda g: g.from_covariance([0, 0], np.eye(3)), r"shape \(3, 3\).*\(2, 2\)"),
        (lambda g: g.from_covariance([0, np.inf], np.eye(2)), "mean holds NaN or infinity"),
        (lambda g: g.from_cholesky([0, 0], [[1, 1], [0, 1]]), "transpose"),
        (lambda g: g.from_variance([0, 0], [1, 0]), "must be positive"),
        (lambda g: g.log_prob(np.zeros((2, 3))), "4 columns"),
        (lambda g: g.log_prob([0, 0, 0, np.inf]), "infinity"),
        (lambda g: g.marginal([0, 4]), "Index 4 is out of range"),
        (lambda g: g.marginal([3, -1]), "Index -1 is repeated"),
        (lambda g: g.condition([-5], [0.0]), "Index -5 is out of range"),
        (lambda g: g.condition([0], [np.nan]), "NaN"),
        (lambda g: g.condition(range(4), np.zeros(4)), "Keep at least one"),
        (lambda g: g.marginal([True, False, True, True]), "flatnonzero"),
        (lambda g: jax.jit(g.marginal)(jnp.array([0])), "condition_on_mask"),
        (lambda g: gj.Canonical.from_information([0, 0], [[1, 2], [2, 1]]), "semi-definite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(gaussian()[0])


def test_low_rank_with_one_tiny_variance_is_as_accurate_as_the_dense_form():
    rng = np.random.default_rng(1)
    factors, variances = rng.normal(size=(9, 3)), np.r_[np.ones(4), 1e-8, np.ones(4)]
    matrix, zeros = factors @ factors.T + np.diag(variances), np.zeros(9, np.float32)
    x = rng.multivariate_normal(zeros, matrix, 5).astype(np.float32)
    g = gj.Gaussian.from_factors(zeros, np.float32(factors), np.float32(variances))
    assert g.log_prob(x).dtype == np.float32
    close(g.log_prob(x), stats.multivariate_normal(zeros, matrix).logpdf(x), 1e-5)
    rest = g.condition([4, 0], x[0, [4, 0]])
    close((rest.mean, rest.covariance), conditional(zeros, matrix, [4, 0], x[0, [4, 0]]), 1e-5)
    assert abs(gj.kl_divergence(gj.Gaussian.from_covariance(zeros, np.float32(matrix)), g)) < 1e-4
