import re
import tracemalloc
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr, softmax
from sklearn.datasets import load_iris, load_wine
from sklearn.mixture import GaussianMixture

import gaussjax as gj
from gaussjax.sklearn import to_sklearn
from tests.helpers import (
    CENTRES,
    COMMON,
    KEY,
    blobs,
    close,
    from_labels,
    log_joint,
    log_likelihood,
    overlapping,
    parameters,
    scratch_bytes,
    shaped,
)

X, GROUPS = overlapping()


def start(covariance="full"):
    return from_labels(X, (X[:, 0] > 1).astype(int), covariance)


@pytest.mark.parametrize("covariance", COMMON)
@pytest.mark.parametrize("load", [load_iris, load_wine])
def test_run_em_follows_scikit_learn_step_by_step(load, covariance, x64):
    x, labels = load(return_X_y=True)
    first = from_labels(x, np.roll(labels, 20), covariance)
    theirs = to_sklearn(first)
    theirs = GaussianMixture(
        3,
        covariance_type=covariance,
        reg_covar=0,
        tol=0,
        weights_init=theirs.weights_,
        means_init=theirs.means_,
        precisions_init=theirs.precisions_,
    )
    for steps in (1, 2, 5, 25):
        with warnings.catch_warnings(action="ignore"):
            theirs.set_params(max_iter=steps).fit(x)
        fit = gj.run_em(first, x, max_iter=steps)
        ours = to_sklearn(fit.mixture)
        for name in ("weights_", "means_", "covariances_"):
            np.testing.assert_allclose(
                getattr(ours, name), getattr(theirs, name), rtol=1e-8, atol=1e-12
            )
        close(
            (fit.n_iter, fit.log_likelihood, fit.bic, fit.aic),
            (steps, theirs.score(x) * len(x), theirs.bic(x), theirs.aic(x)),
        )


def test_m4_m5_m6_the_halves_of_a_step(x64):
    m = start()
    r, seen = softmax(log_joint(m, X), 1), gj.e_step(m, X)
    close(seen.count, r.sum(0))
    close(seen.mean, r.T @ X / r.sum(0)[:, None])
    close(seen.scatter[1], np.cov(X.T, aweights=r[:, 1], bias=True) * r[:, 1].sum())
    best, (stepped, info) = gj.m_step(seen), gj.em_step(m, X)
    close(best, stepped)
    close(gj.expected_log_joint(best, seen), (r * log_joint(best, X)).sum())
    slope = jax.grad(lambda raw: gj.expected_log_joint(gj.constrain(raw), seen))(
        gj.unconstrain(best)
    )
    close(slope, jax.tree.map(np.zeros_like, slope), 1e-9)
    close(gj.expected_log_joint(m, seen) + entr(r).sum(), log_likelihood(m, X))
    close(info.log_likelihood, log_likelihood(m, X))
    close(gj.e_step(m, X[:120]).merge(gj.e_step(m, X[120:])), seen)


@given(seed=st.integers(0, 10_000), accelerate=st.booleans())
def test_m6_no_step_lowers_the_likelihood(seed, accelerate, x64):
    x, _ = overlapping(seed)
    fit = gj.run_em(start(), x, max_iter=40, accelerate=accelerate)
    assert (np.diff(fit.history) > -1e-10).all()
    close(fit.log_likelihood, log_likelihood(fit.mixture, x))


def test_integer_weights_are_repeated_rows_and_zero_weight_is_no_row(x64):
    counts = np.arange(len(X)) % 4
    junk = np.resize([np.nan, np.inf, 1e300, -5.0], X.shape)
    weighted = gj.run_em(
        start(), np.where(counts[:, None] > 0, X, junk), 10, sample_weight=counts, chunk_size=50
    )
    repeated = gj.run_em(start(), np.repeat(X, counts, 0), 10)
    close((weighted.mixture, weighted.bic), (repeated.mixture, repeated.bic))


@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize(
    ("centres", "first"),
    [
        (0.3 * CENTRES, None),  # Near enough for the quadratic pass.
        (4 * CENTRES, None),
        (0.3 * CENTRES + 1e4, None),
        (np.array([[0, 0], [3, 1], [1e5, 1e5]]), None),
        (
            np.array([[0, 0], [1e5, 0], [0, 1e5]]),
            3e7,
        ),  # A broad start, that only then turns out far.
    ],
)
def test_float32_gives_the_float64_answer(covariance, centres, first):
    x = blobs(0, centres, (20_000,) * 3)[0].astype(np.float32)
    means = (centres + 0.5).astype(np.float32)
    spreads = (first or 1) * (
        np.stack([np.eye(2)] * 3) if covariance == "full" else np.ones((3, 2))
    )
    steps = 1 if first else 8
    ours = gj.run_em(gj.Mixture.from_covariances(np.ones(3) / 3, means, spreads), x, steps).mixture
    theirs = GaussianMixture(
        3,
        covariance_type=covariance,
        reg_covar=0,
        tol=0,
        max_iter=steps,
        init_params="random_from_data",
        means_init=means.astype(float),
        weights_init=np.ones(3) / 3,
        precisions_init=np.where(spreads > 0, 1 / (first or 1), 0),
    )
    with warnings.catch_warnings(action="ignore"):
        theirs.fit(x.astype(float))
    variances = (
        theirs.covariances_
        if covariance == "diag"
        else np.diagonal(theirs.covariances_, axis1=1, axis2=2)
    )
    assert ours.means.dtype == np.float32
    assert (np.abs(ours.means - theirs.means_) <= 1e-3 + np.spacing(np.abs(means))).all()
    assert np.abs(np.sqrt(ours.components.variance) - np.sqrt(variances)).max() <= 1e-3


def test_a_start_far_from_the_data_loses_nothing():
    far = gj.Mixture.from_covariances([1.0], [[1e6, -1e6, 1e6]], [np.eye(3)])
    close(gj.em_step(far, X)[0].covariances[0], np.cov(X.T, bias=True), 1e-5)


def test_the_quadratic_pass_equals_the_centred_one_with_every_option(x64):
    x, groups = overlapping(n=3000)
    labels, weights = np.where(np.arange(3000) % 9, -1, groups), np.arange(3000) % 3
    for covariance in ("full", "diag"):
        part = lambda rows, c=covariance: gj.e_step(
            start(c), x[rows], labels=labels[rows], sample_weight=weights[rows]
        )
        close(part(np.s_[:]), part(np.s_[:1500]).merge(part(np.s_[1500:])))


@pytest.mark.parametrize(
    ("d", "k", "covariance"), [(1, 3, "diag"), (50, 17, "diag"), (2, 16, "full"), (2, 17, "full")]
)
def test_each_layout_of_the_quadratic_pass_gives_scipys_statistics(d, k, covariance, x64):
    rng = np.random.default_rng(0)
    x, variances = rng.standard_normal((17_001, d)), rng.uniform(1, 2, (k, d))
    spreads = variances if covariance == "diag" else variances[..., None] * np.eye(d)
    m = gj.Mixture.from_covariances(np.ones(k) / k, x[:k] / 3, spreads, covariance)
    seen, r = gj.e_step(m, x), softmax(log_joint(m, x), 1)
    means = r.T @ x / r.sum(0)[:, None]
    close((seen.count, seen.mean), (r.sum(0), means))
    close(seen.diagonal, r.T @ x**2 - r.sum(0)[:, None] * means**2)
    close(seen.log_likelihood, log_likelihood(m, x))


def test_tracing_a_diagonal_step_lists_no_pairs_of_columns():
    m = gj.Mixture.from_variances([0.5, 0.5], np.zeros((2, 6000)), np.ones((2, 6000)))
    tracemalloc.start()
    jax.eval_shape(gj.e_step, m, shaped(3000, 6000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2


def test_vmap_over_starts_and_data_gives_what_a_loop_gives(x64):
    data = np.stack([X, X[::-1] * 1.1, X])
    data[2, 7, 1] = np.nan
    starts = jax.tree.map(lambda *a: jnp.stack(a), start(), from_labels(X, GROUPS), start())
    batch = jax.vmap(lambda m, x: gj.run_em(m, x, 200, 1e-4))(starts, data)
    for i in range(2):
        pick = lambda tree, i=i: jax.tree.map(lambda a: a[i], tree)
        close(pick(batch), gj.run_em(pick(starts), data[i], 200, 1e-4))
    assert batch.status.tolist() == [0, 0, gj.Status.MISSING_VALUE]
    close(jax.tree.map(lambda a: a[2], batch.mixture), start())


def test_on_one_device_a_large_vmap_runs_in_blocks_with_the_same_results(monkeypatch):
    data = (X[None, :200] * np.linspace(0.8, 1.2, 701)[:, None, None]).astype(np.float32)
    each = lambda: jax.vmap(lambda x: gj.run_em(start(), x, 5).mixture)
    whole, whole_bytes = each()(data), scratch_bytes(each(), shaped(20_000, 200, 3))
    jax.clear_caches()
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    close(each()(data), whole, 1e-4)
    assert scratch_bytes(each(), shaped(20_000, 200, 3)) < whole_bytes / 2
    jax.clear_caches()


def test_a_start_may_have_another_structure(x64):
    fit = gj.run_em(start(), X, 3, covariance="diag")
    m = start()
    for _ in range(3):
        m, _ = gj.em_step(m, X, covariance="diag")
    close((fit.mixture, fit.n_iter), (m, 3))


def test_m9_a_collapse_keeps_the_last_finite_model_and_an_empty_component_stays():
    x = np.vstack([X, [[50.0, 50, 50]]])
    means = [X.mean(0), x[-1], [1e4, 0, 0]]
    fit = gj.run_em(
        gj.Mixture.from_covariances([0.9, 0.1], means[:2], np.eye(3)), x, covariance="full"
    )
    assert (fit.status, fit.converged, fit.mixture.is_valid()) == (gj.Status.COLLAPSED, False, True)
    fit = gj.run_em(
        gj.Mixture.from_covariances([0.9, 0.1], means[::2], np.eye(3)), x, covariance="full"
    )
    assert (fit.converged, fit.mixture.weights[1], fit.mixture.means[1, 0]) == (True, 0, 1e4)


def slow_problem(dtype):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2000, 2)) + [1.6, 0] * (rng.random((2000, 1)) < 0.4)
    return gj.Mixture.from_covariances(
        [0.5, 0.5], [[-0.3, 0.1], [1.2, 0]], [np.eye(2)] * 2
    ), x.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_slow_em_stops_near_its_limit_and_acceleration_gets_there_sooner(dtype, x64):
    first, x = slow_problem(dtype)
    limit = gj.run_em(first, x.astype(float), 20_000, 1e-9, accelerate=True)
    plain, fast = (gj.run_em(first, x, 20_000, None, accelerate=a) for a in (False, True))
    for fit in (plain, fast):
        assert fit.converged
        close(fit.mixture.means, limit.mixture.means, 3e-3 if dtype == np.float32 else 1e-5)
    assert 5 * fast.n_iter <= plain.n_iter


def test_acceleration_costs_little_on_easy_data():
    x, _ = blobs(0, 0.5 * CENTRES, (700, 700, 600))
    first = gj.Mixture.from_covariances(np.ones(3) / 3, 0.5 * CENTRES + 1, [np.eye(2)] * 3)
    plain, fast = (gj.run_em(first, x, 100, None, accelerate=a) for a in (False, True))
    assert fast.converged
    assert fast.n_iter <= 1.2 * plain.n_iter


@pytest.mark.parametrize(
    ("x", "options", "message", "status"),
    [
        (np.where(X[5, 1] == X, np.inf, X), {}, "infinity.*column 1", "INFINITE_VALUE"),
        (X, {"sample_weight": X[:, 0]}, "negative", "INVALID_WEIGHT"),
        (X, {"sample_weight": np.arange(240.0) < 1}, "fewer than components", "TOO_FEW_ROWS"),
        (X * [1, np.nan, 1], {"missing": True}, "all NaN.*column 1", "EMPTY_COLUMN"),
        (X * [1, 1e25, 1], {}, "too large.*column 1", "OUT_OF_RANGE"),
        (X * 30 + [0, 0, 1.7e9], {}, "float32.*x64.*column 2", "LOW_PRECISION"),
        (X, {"labels": GROUPS + 1}, "label", "INVALID_LABEL"),
        (X, {"noise": X}, "noise", "INVALID_NOISE"),
    ],
)
def test_bad_rows_raise_outside_jit_and_set_a_status_inside(x, options, message, status):
    with pytest.raises(ValueError, match=message):
        gj.run_em(start(), x, **options)
    m, info = jax.jit(lambda x: gj.em_step(start(), x, **options))(x)
    assert gj.Status(int(info.status)).name == status
    close(parameters(m), parameters(start()), 1e-5)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X[:, :2], {}, r"\(N, 3\)"),
        (X[None], {}, "vmap"),
        (X[:0], {}, "no rows"),
        (X, {"sample_weight": np.ones(3)}, r"\(240,\)"),
        (X, {"weights": 1}, "Unknown keyword 'weights'"),
        (X, {"chunk_size": 0}, "at least 1"),
    ],
)
def test_bad_shapes_and_keywords_are_named(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gj.run_em(start(), x, **options)


def test_a_second_call_compiles_nothing(compilations):
    m = start()

    @jax.jit
    @chex.assert_max_traces(1)
    def own(x, tol):
        return gj.run_em(m, x, tol=tol)

    def everything(x, tol):
        gj.m_step(gj.e_step(m, x)), gj.em_step(m, x), m.log_prob(x), m.predict(x), own(x, tol)
        gj.run_em(m, x, int(1 / tol), tol), gj.fit(KEY, x, 2, tol=tol), m.sample(KEY, 3)

    everything(X, 0.1)
    assert compilations
    compilations.clear()
    everything(X + 1, 0.01)
    assert compilations == []


def test_a_fit_needs_no_more_memory_for_more_rows():
    job = lambda x: gj.fit(KEY, x, 4).mixture
    assert scratch_bytes(job, shaped(3_000_001, 4)) <= 1.1 * scratch_bytes(job, shaped(300_001, 4))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_large_chunks_full_precision_and_no_callback(platform):
    m = start()
    jobs = [m.log_prob, lambda x: gj.em_step(m, x), lambda x: gj.fit(KEY, x, 3)]
    for job in jobs:
        text = jax.export.export(jax.jit(job), platforms=[platform])(
            shaped(3_000_000, 3)
        ).mlir_module()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products
        assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
        assert not re.search(r"custom_call @\w*(callback|lapack)|stablehlo\.(send|outfeed)", text)
        assert "x1000016xf32" in text
