"""One conformance suite for the families, and what is particular to each."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec
from scipy import optimize, stats
from sklearn.metrics import adjusted_rand_score

import gaussjax as gj
from tests.helpers import CENTRES, KEY, blobs, close, from_labels, parameters

RNG = np.random.default_rng(0)
CLEAN, GROUPS = blobs(sizes=(160, 120, 120))
HEAVY = CENTRES[GROUPS] + (CLEAN - CENTRES[GROUPS]) / np.sqrt(RNG.chisquare(4, (400, 1)) / 4)
STRAY = np.where(np.arange(400)[:, None] % 8, CLEAN, RNG.uniform(-20, 30, (400, 2)))
WEIGHTS, GAPS = RNG.integers(3, size=400), RNG.random((400, 2)) < [0.15, 0]
FAMILIES = {
    "student": (HEAVY, {"family": "student"}),
    "shared": (HEAVY, {"degrees_of_freedom": "shared", "covariance": "tied"}),
    "fixed": (HEAVY, {"degrees_of_freedom": 5.0, "covariance": "diag"}),
    "background": (STRAY, {"background": (-20, 30)}),
}


def start(options):
    return from_labels(CLEAN, GROUPS, options.get("covariance", "full"))


@pytest.mark.parametrize("name", FAMILIES)
def test_conformance(name, x64, tmp_path):
    x, options = FAMILIES[name]
    x = np.where(GAPS, np.nan, x) if name in ("student", "background") else x
    fit = gj.run_em(start(options), x, 500, 1e-9, sample_weight=WEIGHTS, **options)
    m = fit.mixture
    assert fit.converged
    assert m.is_valid()
    assert (np.diff(fit.history) > -1e-9).all()
    close(fit.log_likelihood, m.log_prob(x) @ WEIGHTS)
    assert fit.n_parameters == m.n_parameters

    # The limit is stationary in every parameter, by the derivative of the density alone.
    raw, unravel = ravel_pytree((gj.unconstrain(m.gaussians()), jnp.zeros(3)))
    moved = lambda raw, steps: m.nudged(gj.constrain(raw), steps)
    slope = jax.jit(jax.grad(lambda raw: moved(*unravel(raw)).log_prob(x) @ WEIGHTS))(raw)
    assert abs(slope).max() < 1e-5

    close(gj.run_em(start(options), x.repeat(WEIGHTS, 0), 500, 1e-9, **options).mixture, m, 1e-7)
    halves = (gj.e_step(m, x[part], sample_weight=WEIGHTS[part]) for part in np.s_[:150, 150:])
    close(gj.m_step(next(halves).merge(next(halves)), m), m, 1e-7)
    gj.save(tmp_path / "fit", fit)
    chex.assert_trees_all_equal(gj.load(tmp_path / "fit"), fit)


@pytest.mark.parametrize("name", ["student", "background"])
def test_a_fit_is_the_same_when_traced_streamed_or_sharded(name):
    x, options = FAMILIES[name]
    fit = lambda x: gj.fit(KEY, x, 3, n_init=2, **options).mixture
    expected, mesh = fit(x), jax.make_mesh((jax.device_count(),), ("rows",))
    close(jax.jit(jax.vmap(fit))(x[None]), jax.tree.map(lambda a: a[None], expected), 3e-3)
    close(gj.fit_stream(KEY, lambda: np.split(x, 4), 3, **options).mixture, expected, 3e-3)
    shards = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
    close(gj.run_em(start(options), shards, 200, None, **options).mixture.mean, expected.mean, 3e-3)


@pytest.mark.parametrize("name", ["student", "background"])
def test_the_derivative_through_a_fit_matches_a_refit(name, x64):
    (x, options), direction = FAMILIES[name], np.random.default_rng(1).normal(size=(400, 2))
    run = lambda x: gj.run_em(start(options), x, 500, 1e-11, **options).mixture
    total = lambda m: sum(a.sum() for a in (*m.extras.values(), m.means))
    value = lambda x: total(run(x))
    expected = (value(x + 1e-5 * direction) - value(x - 1e-5 * direction)) / 2e-5
    close((jax.jit(jax.grad(value))(x) * direction).sum(), expected, 1e-4)


def test_one_student_component_is_scipys_maximum(x64):
    x = stats.t(3, 1, 2).rvs(500, 0)
    dof, centre, scale = stats.t.fit(x, optimizer=lambda *a, **k: optimize.fmin(*a, xtol=1e-9, **k))
    m = gj.fit(KEY, x, 1, family="student").mixture
    close(
        [m.degrees_of_freedom[0], m.means[0, 0], m.scales[0, 0, 0]], [dof, centre, scale**2], 1e-4
    )


def test_large_degrees_of_freedom_give_the_gaussian_fit():
    plain = gj.fit(KEY, CLEAN, 3)
    fixed, free = (gj.fit(KEY, CLEAN, 3, degrees_of_freedom=dof) for dof in (1e8, "shared"))
    close(parameters(fixed.mixture), parameters(plain.mixture), 1e-4)
    close(fixed.log_likelihood, plain.log_likelihood, 1e-6)
    assert free.converged
    assert free.mixture.degrees_of_freedom.min() > 30


@pytest.mark.parametrize("share", [0.02, 0.3])
@pytest.mark.parametrize("options", [{"background": True}, {"family": "student"}], ids=str)
def test_stray_rows_take_no_component(share, options):
    for seed in range(4):
        rng, (x, groups) = np.random.default_rng(seed), blobs(seed, 0.6 * CENTRES)
        strays = rng.uniform(-40, 40, (round(900 * share / (1 - share)), 2))
        m = gj.fit(jax.random.key(seed), np.r_[x, strays], 3, **options).mixture
        if "background" in options:
            assert abs(m.background_weight - share) < 0.015
            assert (m.predict(strays) == -1).mean() > 0.75
        assert adjusted_rand_score(groups, m.predict(x)) > 0.95


def test_select_counts_a_familys_parameters_and_finds_its_k():
    for x, options in (FAMILIES["student"], FAMILIES["background"]):
        best = gj.select(KEY, x, range(2, 5), "full", criterion="icl", **options)
        assert best.n_components == 3
        assert best.fit.n_parameters == 17 + (3 if "family" in options else 1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gj.fit(KEY, CLEAN, 2, family="cauchy"), "unknown"),
        (lambda: gj.fit(KEY, CLEAN, 2, family="student", background=True), "same stray rows"),
        (lambda: gj.fit(KEY, CLEAN, 2, family="student", noise=0.1), "no closed density"),
        (lambda: gj.fit(KEY, CLEAN, 2, background=(1, 0)), "box is empty"),
        (lambda: gj.fit(KEY, CLEAN, 2, degrees_of_freedom=-1), "positive"),
        (lambda: gj.mle(CLEAN, family="student"), "one Gaussian"),
        (lambda: gj.optimize(start({}), CLEAN, background=True), "for Gaussian mixtures"),
        (lambda: gj.unconstrain(gj.StudentMixture.from_mixture(start({}), 3)), "gaussians"),
        (lambda: gj.m_step(gj.e_step(start({}), CLEAN, family="student")), "another family"),
        (lambda: gj.select(KEY, CLEAN, family="variational"), "chooses K itself"),
        (lambda: gj.fit_variational(KEY, CLEAN, 4, covariance="VEV"), "no prior for VEV"),
    ],
)
def test_a_combination_with_no_meaning_says_why(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
