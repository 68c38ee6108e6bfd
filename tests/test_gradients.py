import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from sklearn.datasets import load_wine

import gaussjax as gj
from gaussjax.core.pytree import all_finite
from tests.helpers import (
    COMMON,
    KEY,
    STORAGES,
    close,
    dataset,
    from_labels,
    gaussian,
    log_likelihood,
    mixture,
    needs_shared,
    overlapping,
    parameters,
    reference,
    scratch_bytes,
    shaped,
)

X, GROUPS = overlapping()


def flat(tree):
    return jnp.concatenate([jnp.ravel(a) for a in jax.tree.leaves(tree)])


def algebra(g, x):
    other, gaps = gaussian(d=3, seed=1)[0], x.at[0, 0].set(jnp.nan)
    channel = gj.LinearGaussian(x[:2], x[2, :2], g.marginal([0, 2]))
    canonical = g.to_canonical()
    prior = gj.NormalInverseWishart.from_scale(g.mean, 2.0, 5.0, g.covariance)
    return flat(
        [
            g.log_prob(gaps, missing=True),
            g.mahalanobis(x),
            g.whiten(x),
            g.sample(KEY, 2),
            g.entropy(),
            g.second_moment(),
            g.affine(x[:2]),
            g.condition([1], x[0, :1]),
            canonical.marginal([2]),
            canonical.condition([0], x[0, :1]).to_gaussian(),
            g.condition_on_mask(np.array([False, True, False]), x[0]).free,
            gj.kl_divergence(g, other),
            gj.product(other, g),
            channel.joint(g),
            channel.marginal(g),
            channel.posterior(g, x[3, :2]),
            gj.mean_posterior(g, g.covariance, x),
            prior.log_evidence(x),
            prior.predictive().log_prob(x),
            gj.mahalanobis_radius(jax.nn.sigmoid(x[0]), 3),
        ]
    )


def mixing(m, x):
    seen = gj.e_step(m, x, sample_weight=x[:, 0] ** 2, chunk_size=8)
    return flat(
        [
            m.log_prob(x, chunk_size=8),
            m.responsibilities(x),
            m.regress([1], x[:, :1]),
            m.covariance,
            m.condition([0], x[0, :1]),
            m.impute(x.at[0, 0].set(jnp.nan)),
            gj.expected_log_joint(m, seen),
            gj.m_step(seen, m),
            gj.constrain(gj.unconstrain(m)),
            gj.mle(x),
            m.expectation(KEY, jnp.sin, 4),
        ]
    )


@pytest.mark.parametrize("job", [algebra, mixing])
def test_derivatives_match_finite_differences_to_second_order(job, x64):
    model = gaussian(d=3)[0] if job is algebra else mixture(d=3)
    total = jax.jit(lambda model, x: jnp.sin(job(model, x)).sum())
    # Reverse mode transposes forward mode's rules, so this puts both to the test.
    check_grads(total, (model, jnp.asarray(X[:20] / 2)), order=2, modes=["rev"], eps=1e-6)


@pytest.mark.parametrize("storage", STORAGES)
def test_the_algebra_batches_and_has_a_gradient_for_every_storage(storage, x64):
    x, each = jnp.asarray(X[:20] / 2), mixture(storage, 3).components
    total = lambda g: jnp.sin(algebra(g, x)).sum()
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(each)
    pick = lambda tree, scale=1: jax.tree.map(lambda a: scale * a[1], tree)
    total = jax.jit(total)
    close(values[1], total(pick(each)))
    difference = (total(pick(each, 1 + 1e-6)) - total(pick(each, 1 - 1e-6))) / 2e-6
    close(flat(pick(slopes)) @ flat(pick(each)), difference, 1e-6)


def test_gradients_stay_finite_at_awkward_points():
    x = jnp.asarray(X[:20]).at[0].set(1e4).at[1].set(0)
    weights = jnp.ones(20).at[2].set(0)

    def total(pi, means, covariances, x, weights):
        m = gj.Mixture.from_covariances(pi, means, covariances)
        g, junk = m.component(0), x.at[2].set(jnp.nan)
        seen = gj.e_step(m, junk, sample_weight=weights)
        return flat(
            [
                m.log_prob(x),
                m.responsibilities(x),
                g.mahalanobis(x),
                g.principal_axes()[0],
                seen,
                gj.expected_log_joint(m, seen),
                m.condition([0], x[0, :1]),
                gj.unconstrain(m),
                m.sample(KEY, 5),
                gj.em_step(m, junk[1:], sample_weight=weights[1:])[0],
            ]
        ).sum()

    at = (
        jnp.array([0.5, 0.5, 0]),
        jnp.diag(jnp.array([0.0, 1, 1])),
        jnp.stack([jnp.eye(3)] * 3),
        x,
        weights,
    )
    assert all_finite(jax.jit(jax.value_and_grad(total, range(5)))(*at))


def test_m7_one_e_step_gives_the_gradient(x64):
    m = mixture(d=3)
    total = lambda *p: gj.Mixture.from_covariances(*p).log_prob(X).sum()
    found = gj.mixture_gradient(m, X)
    close(tuple(found), jax.grad(total, range(3))(*parameters(m)))
    moved = lambda t: gj.Mixture.from_covariances(
        m.weights + t * np.array([1, -1, 0]), m.means + t, m.covariances * (1 + t)
    )
    slope = (
        found.weights[0]
        - found.weights[1]
        + found.means.sum()
        + (found.covariances * m.covariances).sum()
    )
    close(slope, (log_likelihood(moved(1e-6), X) - log_likelihood(moved(-1e-6), X)) / 2e-6, 1e-6)
    top = gj.run_em(from_labels(X, GROUPS), X, 2000, 1e-12).mixture
    assert np.abs(flat(gj.mixture_gradient(top, X))).max() < 1e-7


@pytest.mark.parametrize("argument", [0, 1])
def test_the_gradient_of_log_prob_needs_no_memory_for_more_rows(argument):
    k, d = 512, 64
    m = jax.eval_shape(
        lambda: gj.Mixture.from_unconstrained(jnp.zeros(gj.n_unconstrained(k, d)), k, d)
    )
    gradient = jax.grad(lambda m, x: m.log_prob(x).sum(), argument)
    few, many = (scratch_bytes(gradient, m, shaped(n, d)) for n in (10_000, 100_000))
    assert many - few <= 90_000 * 4 * (2 + d * argument)  # The outputs, and their cotangents.


@pytest.mark.parametrize("covariance", COMMON)
def test_any_raw_values_are_a_valid_model_in_float32(covariance):
    size = gj.n_unconstrained(3, 12, covariance)
    build = lambda vector: gj.Mixture.from_unconstrained(vector, 3, 12, covariance)
    close(build(np.zeros(size)).covariances, np.stack([np.eye(12)] * 3), 1e-6)
    rng = np.random.default_rng(0)
    vectors = np.vstack(
        [
            rng.uniform(-1e3, 1e3, (20, size)),
            rng.choice([-1e3, 1e3], (20, size)),
            np.full((1, size), -1e3),
        ]
    )
    x = rng.standard_normal((5, 12))
    assert all_finite(jax.vmap(jax.value_and_grad(lambda v: build(v).log_prob(x).mean()))(vectors))
    covariances = np.asarray(jax.vmap(build)(vectors).covariances, float)
    spread = np.sqrt(np.diagonal(covariances, axis1=-2, axis2=-1))
    assert np.linalg.eigvalsh(covariances / spread[..., None] / spread[..., None, :]).min() > 0


def test_round_trips_keep_extreme_units_and_zero_weights():
    unit = np.array([1e-12, 1.0, 1e12])
    matrix = gaussian(d=3)[2]
    m = gj.Mixture.from_covariances([1.0, 0.0], np.zeros((2, 3)), matrix * unit * unit[:, None])
    raw = gj.unconstrain(m)
    assert all_finite(raw)
    back = gj.constrain(raw)
    close((back.weights, back.covariances[1] / (unit * unit[:, None])), (m.weights, matrix), 1e-4)
    assert back.structure == m.structure


@pytest.mark.parametrize("covariance", ["full", "diag", "VEV", gj.LowRank(2)], ids=str)
def test_lbfgs_reaches_ems_optimum_on_raw_columns(covariance):
    x, labels = load_wine(return_X_y=True)
    first = gj.run_em(from_labels(x, labels, covariance), x, 3).mixture
    fit = gj.optimize(first, x)
    assert fit.status <= gj.Status.MAX_ITER
    assert fit.log_likelihood > gj.run_em(first, x, 500).log_likelihood - 0.01
    close(fit.log_likelihood, fit.mixture.log_prob(x).sum(), 1e-5)


@needs_shared
@pytest.mark.parametrize(
    ("name", "kind"), [("thyroid", "VVV"), ("diabetes", "VVI"), ("crabs", "EEE")]
)
def test_lbfgs_reaches_mclusts_optimum(name, kind):
    known, x = reference("em")[name], dataset(name)
    fit = gj.optimize(from_labels(x, np.array(known["start_labels"]), kind), x)
    assert fit.converged
    assert fit.log_likelihood > known["structures"][kind]["log_likelihood"] - 0.01


def test_optimize_takes_any_optimiser_minibatches_and_a_gaussian():
    first = from_labels(X, (X[:, 0] > 1).astype(int))
    top = gj.run_em(first, X, 500).log_likelihood
    assert gj.optimize(first, X, optax.sgd(0.1, momentum=0.9)).log_likelihood > top - 0.01
    assert gj.optimize(first, X, key=KEY, batch_size=64).log_likelihood > top - 0.5
    g = gj.optimize(gaussian(d=3)[0], X).gaussian
    close((g.mean, g.covariance), (X.mean(0), np.cov(X.T, bias=True)), 1e-3)
    with pytest.raises(ValueError, match="key="):
        gj.optimize(first, X, batch_size=64)


def summary(fit):
    m = fit.mixture
    return (
        (jnp.sin(m.means).sum(1) * m.weights).sum() + jnp.tanh(m.covariances).sum() + fit.bic / 100
    )


def test_the_implicit_derivative_matches_a_refit_and_unrolling(x64):
    first, weights = from_labels(X, GROUPS), np.linspace(0, 2, len(X))
    through = lambda x, w, **kw: summary(gj.run_em(first, x, 300, sample_weight=w, **kw))
    implicit = jax.grad(through, (0, 1))(X, weights)
    close(implicit, jax.grad(through, (0, 1))(X, weights, derivative="unrolled"), 1e-6)
    dx, dw = X[::-1], np.abs(X[:, 0])
    slope = (implicit[0] * dx).sum() + implicit[1] @ dw
    close(slope, (through(X + 1e-7 * dx, weights + 1e-7 * dw) - through(X, weights)) / 1e-7, 1e-4)
    close(jax.jvp(through, (X, weights), (dx, dw))[1], slope, 1e-6)


def test_the_derivative_of_a_default_fit_in_both_precisions():
    through = lambda x: summary(gj.fit(KEY, x, 2))
    single = jax.grad(through)(X)
    with jax.enable_x64():
        step = lambda m, x: gj.em_step(m, x)[0]

        def unrolled(x):
            m, _ = jax.lax.scan(lambda m, _: (step(m, x), None), from_labels(X, GROUPS), length=300)
            return summary(gj.run_em(m, x, 0, derivative="unrolled"))

        exact = np.asarray(jax.grad(unrolled)(X))
        close(jax.grad(through)(X), exact, 1e-4)
    close(single, exact, 0.01)


def test_second_derivatives_pass_through_a_fit(x64):
    first, x = from_labels(X, GROUPS, "diag"), jnp.asarray(X)
    through = jax.jit(lambda t: gj.run_em(first, x + t * x**2 / 10, 300).mixture.means.sum())
    slope = jax.jit(jax.grad(through))
    close(jax.jit(jax.jacfwd(slope))(0.1), (slope(0.1 + 1e-5) - slope(0.1 - 1e-5)) / 2e-5, 1e-5)


def test_an_unconverged_member_gives_nan_or_exactly_zero_to_a_shared_encoder():
    first, data = from_labels(X, GROUPS), np.stack([X, X, X])
    poison, budgets = np.array([0, 0, np.nan]), np.array([500, 2, 500])

    def loss(encoder, live, mode):
        one = lambda x, p, n: gj.run_em(first, x @ encoder + p, n, None, on_unconverged=mode)
        fits = jax.vmap(one)(data, poison, budgets)
        return (live * (fits.mixture.means.sum((1, 2)) + fits.log_likelihood / 100)).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=2)
    assert np.isnan(gradient(np.eye(3), np.array([1.0, 1, 0]), "nan")).all()
    alone = gradient(np.eye(3), np.array([1.0, 0, 0]), "zero")
    assert np.abs(alone).min() > 0
    assert (gradient(np.eye(3), np.ones(3), "zero") == alone).all()
    assert (gradient(np.eye(3), np.array([0.0, 1, 1]), "zero") == 0).all()


def test_standard_errors_of_one_gaussian_match_the_closed_form(x64):
    g = gj.mle(X)
    errors, c = gj.standard_errors(g, X), np.asarray(g.covariance)
    close(errors.means[0], np.sqrt(np.diag(c) / len(X)))
    close(errors.covariances[0], np.sqrt((c**2 + np.outer(np.diag(c), np.diag(c))) / len(X)))


def test_intervals_cover_the_truth_95_times_in_100():
    truth = gj.Mixture.from_covariances(
        [0.6, 0.4], [[0.0, 0], [3, 1]], [[[1, 0.3], [0.3, 1]], 0.5 * np.eye(2)]
    )

    def covered(key):
        x = truth.sample(key, 2000)
        fit = gj.run_em(truth, x, 200, None, accelerate=True)
        within = lambda found, true, error: jnp.abs(found - true) <= 1.96 * error
        return flat(
            jax.tree.map(
                within,
                parameters(fit.mixture),
                parameters(truth),
                tuple(gj.standard_errors(fit, x)),
            )
        )

    coverage = jax.jit(jax.vmap(covered))(jax.random.split(KEY, 1000)).mean(0)
    assert ((coverage >= 0.93) & (coverage <= 0.97)).all(), coverage
