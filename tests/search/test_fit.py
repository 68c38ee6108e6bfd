"""`fit` with its defaults, in float32. Most data is padded to one shape, to compile once."""

import importlib.util

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_iris

import gaussjax as gj
from gaussjax.core import machine
from gaussjax.data.rows import Rows
from gaussjax.search import sample, starts
from gaussjax.search.chance import Chance
from tests.helpers import (
    CENTRES,
    KEY,
    SHARED,
    blobs,
    close,
    dataset,
    needs_shared,
    parameters,
    reference,
)

X, GROUPS = blobs()
NOISE = np.random.default_rng(1).standard_normal(900)
X3 = np.c_[X, NOISE]


def padded(x, n=1024):
    return np.pad(x, [(0, n - len(x)), (0, 0)], constant_values=np.nan), np.arange(n) < len(x)


def fit_padded(x, k, seed=0, **options):
    x, weights = padded(x)
    return gj.fit(jax.random.key(seed), x, k, sample_weight=weights, **options)


def assert_recovers(fit, x, groups, columns=(0, 1)):
    labels, spreads = np.asarray(fit.mixture.predict(x)), np.sqrt(fit.mixture.components.variance)
    homes = [np.bincount(labels[groups == g]).argmax() for g in range(groups.max() + 1)]
    assert len(set(homes)) == len(homes)
    for g, home in enumerate(homes):
        assert (labels[groups == g] == home).mean() > 0.98
        for j in columns:
            assert spreads[home, j] == pytest.approx(x[groups == g, j].std(), rel=0.02)
    assert_usable(fit)


def assert_usable(fit):
    assert fit.mixture.is_valid()
    assert np.isfinite(fit.log_likelihood)
    covariances = np.asarray(fit.mixture.covariances, float)
    spread = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    assert np.linalg.eigvalsh(covariances / spread[:, None] / spread[..., None]).min() > 0


AWKWARD = {
    "offset": (X3 + 1e6).astype(np.float32).astype(float),
    "tiny": X3 * 1e-12,
    "huge": X3 * 1e12,
    "loud noise": X3 * [1, 1, 1e4],
    "far": X3 + 1e5 * (GROUPS == 2)[:, None],
    "constant": np.c_[X, np.full(900, 2020.0)],
    "zeros": np.c_[X, np.zeros(900)],
    "collinear": np.c_[X, X @ [2, -1]],
    "copied column": X[:, [0, 1, 0]],
    "binary noise": np.c_[X, NOISE > 0],
    "rating noise": np.c_[X, np.clip(np.round(NOISE), -2, 2)],
    "cluster id": np.c_[X, GROUPS],
    "one tight cluster": np.where(GROUPS[:, None] == 0, 1e-3 * X3, X3),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_data_gives_the_true_groups_and_spreads(name):
    for seed in range(3):
        fit = fit_padded(AWKWARD[name], 3, seed)
        assert_recovers(fit, AWKWARD[name], GROUPS)
        assert fit.converged


@pytest.mark.parametrize(
    "extra",
    [np.full((1, 3), 1e8), np.full((1, 3), 300.0), np.full((40, 3), -999.0)],
    ids=["outlier", "near outlier", "sentinel"],
)
def test_far_rows_keep_a_component_of_their_own_and_the_fit_says_which(extra):
    fit = fit_padded(np.vstack([X3, extra]), 4)
    assert_recovers(fit, X3, GROUPS)
    assert np.flatnonzero(fit.floored) == fit.mixture.predict(extra[0])
    assert fit.converged
    assert "Floored" in repr(fit)


def test_a_clump_inside_a_cluster_does_not_win():
    for seed in range(3):
        fit = fit_padded(np.vstack([X3, np.tile(X3[0], (3, 1))]), 4, seed)
        assert not fit.floored.any()


@given(st.lists(st.lists(st.integers(1, 5), min_size=3, max_size=3), min_size=4, max_size=60))
def test_few_distinct_rows_give_a_usable_model(rows):
    fit = fit_padded(np.array(rows, float), 4)
    assert_usable(fit)
    assert (fit.mixture.weights > 0).all()


def test_more_columns_than_rows():
    x, groups = blobs(0, np.outer([0.0, 6.0], np.ones(60)), (20, 25))
    assert_recovers(gj.fit(KEY, x, 2), x, groups, columns=(0, 59))


def test_a_derived_column_does_not_change_the_clusters():
    x = np.where(GROUPS[:, None] == 0, 0.3 * X + [3, 2], X - 0.7 * CENTRES[GROUPS])
    plain = fit_padded(x, 3).mixture
    for seed in range(3):
        derived = fit_padded(np.c_[x, x.sum(1)], 3, seed).mixture.marginal([0, 1])
        close(parameters(derived), parameters(plain), 1.5e-3)


@pytest.fixture(scope="module")
def in_plain_units():
    x = X3 - 0.65 * np.c_[CENTRES, [0, 0, 0]][GROUPS]
    return x, fit_padded(x, 3)


@given(powers=st.lists(st.floats(-12, 12), min_size=3, max_size=3), shift=st.floats(-100, 100))
def test_units_change_the_fit_only_by_the_same_map(in_plain_units, powers, shift):
    (x, plain), unit = in_plain_units, 10 ** np.array(powers)
    mapped = fit_padded((x + shift) * unit, 3)
    weights, means, covariances = (np.asarray(p, float) for p in parameters(mapped.mixture))
    close(
        (weights, means / unit - shift, covariances / unit / unit[:, None]),
        parameters(plain.mixture),
        2e-3,
    )
    # Each row's log-density rounds with the size of its terms, though those may cancel.
    rounding = 4 * np.finfo(np.float32).eps * 900 * (np.abs(np.log(unit)).sum() + 5)
    assert (np.diff(mapped.history) > -rounding).all()


def test_vmap_gives_what_a_loop_gives_and_a_failure_stays_in_its_member():
    members = [X3, X3[:500], X3[:2], X3 * 20 + [1.7e9, 0, 0], np.vstack([X3, [0, np.inf, 0]])]
    x, weights = map(np.stack, zip(*map(padded, members), strict=True))
    keys = jax.vmap(jax.random.key)(np.arange(5))
    batch = jax.vmap(lambda key, x, w: gj.fit(key, x, 3, sample_weight=w))(
        keys, x.astype(np.float32), weights
    )
    names = [gj.Status(int(s)).name for s in batch.status]
    assert names == ["CONVERGED", "CONVERGED", "TOO_FEW_ROWS", "LOW_PRECISION", "INFINITE_VALUE"]
    assert jax.vmap(gj.Mixture.is_valid)(batch.mixture).all()
    pick = lambda i: jax.tree.map(lambda a: a[i], (batch.mixture, batch.bic))
    for i, alone in ((0, fit_padded(X3, 3, 0)), (1, gj.fit(keys[1], X3[:500], 3))):
        close(pick(i), (alone.mixture, alone.bic), 1e-4)


def test_rows_of_zero_weight_change_no_start(x64):
    x = np.random.default_rng(0).random((400, 3))  # No clusters, so every start ends elsewhere.
    spread_out, weights = np.full((1024, 3), 1e30), np.arange(1024) % 5 > 2
    weights[1000:], spread_out[np.flatnonzero(weights)[:400]] = False, x
    fits = gj.fit(KEY, spread_out, 4, sample_weight=weights, n_init=1), fit_padded(x, 4, n_init=1)
    close(*((fit.mixture, fit.history[0], fit.bic) for fit in fits), 1e-3)


def test_the_subsample_finds_rare_far_rows_among_many():
    x, groups = blobs(
        0, np.vstack([CENTRES, [[60, 60], [1e7, -1e7]]]), (40_000, 40_000, 40_000, 8, 1)
    )
    for seed in range(3):
        assert_recovers(gj.fit(jax.random.key(seed), x, 5), x[groups < 4], groups[groups < 4])


@np.errstate(over="ignore")
def test_k_means_on_an_accelerator_finds_the_partition_that_numpy_does(monkeypatch):
    points = starts.Points.of(Rows(blobs(0, 4 * CENTRES, (50, 50, 50))[0].astype(np.float32)))[0]
    partition = lambda: starts.lloyd(points, starts.seeds(points, 3, Chance.of(KEY)))
    expected = partition()
    monkeypatch.setattr(machine, "is_cpu", lambda: False)
    monkeypatch.setattr(machine, "MOST_FOR_NUMPY", 0)
    monkeypatch.setattr(np, "vstack", pytest.fail)
    assert (partition() == expected).all()
    assert np.bincount(expected).tolist() == [50, 50, 50]


def test_a_small_cluster_in_the_tail_of_a_large_one_is_found_on_every_seed():
    edges, peaks = np.linspace(0, 40, 57), np.array([8.0, 17, 30])
    below = stats.norm(peaks, [2, 3, 1.2]).cdf(edges[:, None]) @ [0.88, 0.11, 0.01]
    x, counts = (edges[1:] + edges[:-1]) / 2, 30_000 * np.diff(below)
    for seed in range(12):
        fit = gj.fit(jax.random.key(seed), x, 3, sample_weight=counts)
        assert abs(fit.mixture.means[:, 0] - peaks).max() < 0.1


@np.errstate(over="ignore")
def test_one_wild_row_does_not_hide_a_rare_group_in_its_block():
    x = np.random.default_rng(0).standard_normal((200_000, 2)).astype(np.float32)
    x[0], x[1:9] = 1e7, x[1:9] + 60
    drawn = sample.draw(Chance.of(KEY), Rows(x), 2048)
    assert (np.asarray(drawn.x)[:, 0] > 50).sum() == 9


@pytest.mark.parametrize("flaw", ["empty", "two empty", "collapsed"])
def test_a_lost_component_of_the_users_start_is_restarted(flaw):
    x, groups = np.vstack([X, np.tile(X[0], (5, 1))]), np.r_[GROUPS, [GROUPS[0]] * 5]
    means, variances = {
        "empty": ([[0, 0], [6, 6], [1e3, 1e3]], [1, 20, 1]),
        "two empty": ([[-1e3, 0], [4, 4], [1e3, 1e3]], [1, 20, 1]),
        "collapsed": ([[0, 0], [6, 6], X[0]], [1, 20, 1e-6]),
    }[flaw]
    start = gj.Mixture.from_covariances(
        np.ones(3) / 3, means, np.eye(2) * np.c_[variances][:, None]
    )
    fit = fit_padded(x, 3, init=start)
    assert fit.converged
    assert_recovers(fit, x, groups)
    # With no steps left for a restart, the loss is reported.
    assert fit_padded(x, 3, init=start, max_iter=2).status == gj.Status.COLLAPSED


def test_a_single_start_that_collapses_gives_way_to_a_sound_one():
    x = np.vstack([X3, np.tile([2.0, 2, 0], (25, 1))])
    spike = gj.Mixture.from_variances(
        np.ones(4) / 4, [*np.c_[CENTRES, [0] * 3], x[-1]], [1, 1, 1, 0.01]
    )
    assert gj.run_em(spike, x, covariance="full").status == gj.Status.COLLAPSED
    assert not any(fit_padded(x, 4, seed, n_init=1).floored.any() for seed in range(8))


@pytest.mark.parametrize(("n", "n_init"), [(40, None), (30, 1)])
def test_few_rows_and_a_spare_component_give_no_splinter(n, n_init):
    # Four sound full covariances need 32 rows, so most trials have a suspect.
    for seed in range(15):
        fit = fit_padded(X3[0 if n_init else 60 * seed :][:n], 4, seed, n_init=n_init)
        assert fit.converged
        assert not fit.floored.any()


def test_every_one_of_many_clusters_gets_a_component():
    centres = 3 * np.random.default_rng(0).standard_normal((48, 32))
    x, groups = blobs(0, centres, (50,) * 48)
    for seed in range(2):
        fit = gj.fit(jax.random.key(seed), x, 48, covariance="diag", n_init=3)
        assert len(set(zip(groups, np.asarray(fit.mixture.predict(x)), strict=True))) == 48
        close(fit.mixture.weights, np.full(48, 1 / 48), 1e-3)


def test_iris_reaches_its_known_optimum_from_every_seed():
    for seed in range(10):
        assert gj.fit(jax.random.key(seed), load_iris().data, 3).log_likelihood == pytest.approx(
            -180.1855, abs=0.01
        )


@needs_shared
@pytest.mark.parametrize(
    ("name", "k"), [("faithful", 4), ("crabs", 4), ("wine", 3), ("galaxies", 4)]
)
def test_the_best_known_optimum_is_reached_by_a_sound_fit(name, k):
    x, (known,) = (
        dataset(name),
        [c for c in reference("optima") if (c["data"], c["n_components"]) == (name, k)],
    )
    fits = [gj.fit(jax.random.key(seed), x, k) for seed in range(7)]
    assert (
        np.median([fit.log_likelihood for fit in fits])
        > max(known["sklearn"], known["mclust"]) - 0.05
    )
    for fit in fits:
        standard = np.asarray(fit.mixture.covariances) / x.std(0) / x.std(0)[:, None]
        assert np.linalg.eigvalsh(standard).min() > 1e-4


@needs_shared
def test_the_shared_hard_inputs_in_two_dimensions():
    spec = importlib.util.spec_from_file_location("hard_inputs", SHARED / "hard_inputs.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    names = [
        n
        for n, case in module.cases(0).items()
        if (case.x.shape, case.n_components) == ((900, 2), 3)
    ]
    assert module.report(module.cases, module.fit_gaussjax, names, range(2)) == 0
