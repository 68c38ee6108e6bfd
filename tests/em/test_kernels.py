import tracemalloc
import warnings
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.mixture import GaussianMixture

import gaussjax as gj
from gaussjax.core import machine
from gaussjax.core.arrays import to_host
from gaussjax.core.pytree import take
from gaussjax.covariance import structures, whitening
from gaussjax.covariance.storage import Cholesky
from gaussjax.data import blocks, repeats
from gaussjax.data.rows import Rows
from gaussjax.em.kernels import centred, features, fused, lanes, paired, pruned, quadratic
from gaussjax.em.kernels.interface import Frame
from tests.helpers import (
    CENTRES,
    blobs,
    close,
    from_labels,
    log_joint,
    log_likelihood,
    overlapping,
    shaped,
)

X, GROUPS = overlapping()


def scattered(d, k, covariance, spread, n=17_001):
    """Rows around K centres that have this spread, and a model near them."""
    rng = np.random.default_rng(0)
    centres, variances = spread * rng.standard_normal((k, d)), rng.uniform(1, 2, (k, d))
    x = centres[rng.integers(k, size=n)] + rng.standard_normal((n, d))
    spreads = variances if covariance == "diag" else variances[..., None] * np.eye(d) + 0.3
    return gj.Mixture.from_covariances(np.ones(k) / k, centres + 0.2, spreads, covariance), x


def assert_scipys(statistics, total, m, x):
    r = softmax(log_joint(m, x), 1)
    means = r.T @ x / r.sum(0)[:, None]
    scatter = np.stack([(x - mean).T * w @ (x - mean) for mean, w in zip(means, r.T, strict=True)])
    close((statistics.count, statistics.mean, total), (r.sum(0), means, log_likelihood(m, x)))
    close(statistics.scatter, scatter if statistics.dense else scatter.diagonal(0, 1, 2))


def start(covariance="full"):
    return from_labels(X, (X[:, 0] > 1).astype(int), covariance)


@pytest.fixture
def no_lanes(monkeypatch):
    """Narrow rows then take the kernels of wide ones."""
    monkeypatch.setattr(machine, "fits_lanes", lambda *_: False)


@pytest.mark.parametrize("in_lanes", [True, False])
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
def test_float32_gives_the_float64_answer(covariance, centres, first, in_lanes, request):
    if not in_lanes:
        request.getfixturevalue("no_lanes")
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


def test_the_quadratic_pass_equals_the_centred_one_with_every_option(ran, no_lanes, x64):
    x, groups = overlapping(n=9000)
    labels, weights = np.where(np.arange(9000) % 9, -1, groups), np.arange(9000) % 3
    for covariance in ("full", "diag"):
        part = lambda rows, c=covariance: gj.e_step(
            start(c), x[rows], labels=labels[rows], sample_weight=weights[rows]
        )
        close(part(np.s_[:]), part(np.s_[:4500]).merge(part(np.s_[4500:])))
    assert "quadratic" in ran


@pytest.mark.parametrize(
    ("kernel", "d", "k", "covariance", "spread"),
    [
        (centred, 3, 4, "full", 30),
        (centred, 20, 3, "diag", 30),
        (fused, 2, 5, "full", 30),
        (fused, 1, 19, "full", 30),
        (fused, 4, 3, "diag", 1),
        (lanes, 1, 1, "full", 1),
        (lanes, 5, 19, "full", 30),
        (lanes, 20, 3, "diag", 1),
        (lanes, 16, 3, "full", 1),
        (paired, 6, 9, "full", 1),
        (paired, 20, 19, "diag", 2),
        (quadratic, 1, 3, "diag", 1),
        (quadratic, 50, 17, "diag", 0.3),
        (quadratic, 2, 17, "full", 1),
        (quadratic, 41, 4, "full", 0.2),  # Its features come in three parts.
        (pruned, 2, 9, "full", 30),
        (pruned, 18, 5, "full", 1),
        (pruned, 20, 19, "diag", 2),
        (pruned, 26, 5, "full", 1),  # By panels, and its last block overlaps.
        (pruned, 26, 19, "diag", 2),  # By bands, and its last overlaps.
        (pruned, 56, 3, "diag", 0.3),
    ],
)
def test_each_kernel_gives_scipys_statistics(kernel, d, k, covariance, spread, x64):
    m, x = scattered(d, k, covariance, spread)
    data, terms = blocks.cut(Rows(x), work=1e4), m.terms()
    frame = Frame.of(terms, m.structure)
    memory = pruned.init(terms, frame, data) if kernel is pruned else None
    for _ in range(2):  # The second pass has the first one's bounds.
        found, memory = kernel.expect(terms, frame, data, memory)
        assert found.accurate
        chex.assert_shape(found.statistics.scatter, (k, d, d) if frame.dense else (k, d))
        assert_scipys(found.statistics, found.log_likelihood, m, x)


def test_the_quadratic_kernel_says_when_its_terms_cancel():
    m, x = scattered(2, 3, "full", 300)
    data, terms = blocks.cut(Rows(x.astype(np.float32)), work=1e4), m.terms()
    assert not quadratic.expect(terms, Frame.of(terms, m.structure), data, None)[0].accurate


@given(st.integers(0, 999), st.sampled_from([10, 100, 1e5]), st.booleans())
def test_the_quadratic_kernel_whitens_correlated_columns_or_says_that_it_cannot(
    seed, ratio, whitened
):
    """The columns share one level, as a patch's pixels do, `ratio` times wider than the rest."""
    rng = np.random.default_rng(seed)
    mixing = (np.eye(6) + ratio * np.eye(6)[0]) * rng.uniform(0.5, 2, (6, 1))
    means, groups = rng.standard_normal((3, 6)), rng.integers(3, size=20_000)
    x = ((means[groups] + rng.standard_normal((20_000, 6))) @ mixing.T).astype(np.float32)
    root = np.linalg.cholesky(mixing @ mixing.T).astype(np.float32)
    components = gj.Gaussian((means @ mixing.T).astype(np.float32), Cholesky(np.stack([root] * 3)))
    m = gj.Mixture(np.ones(3, np.float32) / 3, components, structures.resolve("full"))
    with jax.default_device(jax.devices("cpu")[0]):
        frame = Frame.of(terms := m.terms(), m.structure, whitened)
        found, _ = quadratic.expect(terms, frame, blocks.cut(Rows(x), work=1e4), None)
    assert found.accurate == (ratio < 1e5)
    if found.accurate:  # In deviations, along the thin directions too.
        inverse = np.linalg.inv(root.astype(float))
        y, ours = x @ inverse.T, jax.tree.map(np.float64, found.statistics)
        r = softmax(-((y[:, None] - components.mean @ inverse.T) ** 2).sum(2) / 2, 1)
        assert np.abs(ours.mean @ inverse.T - r.T @ y / r.sum(0)[:, None]).max() < 1e-3
        exact = np.stack([np.cov((y if whitened else x).T, aweights=w, bias=True) for w in r.T])
        close(ours.covariance, exact, 1e-4)


def test_pruning_skips_most_components_and_its_bounds_survive_a_model_that_jumps(x64):
    m, x = scattered(2, 9, "full", 30)
    data, memory = blocks.cut(Rows(x, chunk_size=64), work=1e4), None
    wider = gj.Mixture.from_covariances(m.weights, m.means[::-1] + 3, 40 * m.covariances)
    for model in (m, m, wider):
        terms = model.terms()
        frame = Frame.of(terms, m.structure)
        found, memory = pruned.expect(terms, frame, data, memory or pruned.init(terms, frame, data))
        assert model is wider or memory.work < 0.5
        assert_scipys(found.statistics, found.log_likelihood, model, x)


@pytest.mark.parametrize(
    ("k", "spread", "options", "kernel"),
    [
        (9, 1, {}, "lanes, briskly"),
        (9, 300, {}, "lanes, briskly"),
        (33, 1, {}, "quadratic"),
        (33, 300, {}, "pruned"),
        (9, 1, {"chunk_size": 100}, "quadratic"),
        (9, 1, {"noise": 0.0}, "centred"),
    ],
)
def test_a_run_takes_the_kernel_that_suits_its_rows(k, spread, options, kernel, ran, x64):
    m, x = scattered(2, k, "full", spread)
    fit = gj.run_em(m, x, 3, **options)
    assert ran == [kernel] * 4
    close(fit.log_likelihood, log_likelihood(fit.mixture, x))


@pytest.fixture(params=["in registers", "whole", "launched"])
def each_loop(request, monkeypatch, cpu):
    """Each way to compile a CPU's elementwise loops, whichever this release of JAX would take."""
    monkeypatch.setattr(machine, "compiles_loops_whole", lambda _: request.param != "launched")
    monkeypatch.setattr(machine, "sums_in_registers", lambda _: request.param == "in registers")
    return ["in registers", "whole", "launched"].index(request.param)  # For a shape of its own.


def test_lanes_keep_their_digits_over_many_equal_terms(each_loop):
    """Equal terms all round the same way, so one long sum of them would drift."""
    n = 4_000_000 + each_loop
    m = gj.Mixture.from_covariances([0.3, 0.7], [[0], [1]], [[[1]], [[2]]])
    x, terms = np.full((n, 1), 0.4, np.float32), m.terms()
    found = lanes.expect(terms, Frame.of(terms, m.structure), Rows(x), None)[0]
    close(found.statistics.count / n, softmax(log_joint(m, x[:1])[0]), 2e-5)
    close(found.log_likelihood / n, log_likelihood(m, x[:1]), 2e-5)


@pytest.mark.parametrize(("kernel", "d"), [(lanes, 6), (pruned, 6), (pruned, 28)])
def test_whitened_sums_equal_the_centred_kernels_about_any_origin(kernel, d, each_loop, x64):
    m, x = scattered(d + each_loop, 5, "full", 2, 9001)
    data, terms = blocks.cut(Rows(x, np.arange(len(x)) % 3 * 0.5), work=1e4), m.terms()
    frame = Frame.of(terms, m.structure, whitened=True)
    memory = pruned.init(terms, frame, data) if kernel is pruned else None
    for _ in range(2):
        expected = centred.expect(terms, frame, data, None)[0]
        found, memory = kernel.expect(terms, frame, data, memory)
        close(found[:2], expected[:2])
        frame = frame.around(expected.statistics)


@pytest.mark.parametrize(("d", "covariance"), [(3, "full"), (27, "diag")])
def test_a_batch_of_programs_prunes_in_one_kernel(d, covariance, monkeypatch, cpu, x64):
    monkeypatch.setattr(machine, "sums_in_registers", lambda _: True)  # As it is with one device.
    m, x = scattered(d, 5, covariance, 1, 3002)
    frame, both = Frame.of(terms := m.terms(), m.structure), x.reshape(2, -1, d)
    run = lambda x: pruned.expect(terms, frame, Rows(x), pruned.init(terms, frame, Rows(x)))[0]
    program = jax.jit(jax.vmap(run)).lower(both).compile()
    assert 'inlineable="false"' in program.as_text()
    for member, rows in enumerate(both):
        assert_scipys(*take(program(both)[:2], member), m, rows)


@given(st.integers(1, 13), st.booleans())
def test_the_blocks_of_sums_cover_every_feature_in_order(d, dense):
    x, weights = np.split(np.random.default_rng(d).random((d + 2, 7), np.float32), [d])
    y = np.vstack([np.ones(7), x])
    phi = (y[:, None] * y)[np.triu_indices(d + 1)] if dense else np.vstack([y, x**2])
    found = jax.jit(features.summed, static_argnums=0)(dense, weights, list(x[:, None]))
    close(found, phi @ weights.T, 1e-6)


@pytest.mark.skipif(not machine.sums_in_registers(True), reason="Tiles never go singly.")
class TestARunThatCouldPruneSingly:
    @pytest.fixture(autouse=True)
    def at_any_size(self, monkeypatch):
        monkeypatch.setattr(machine, "SUMS_WORTH_SORTING", (0, 0))

    @pytest.mark.parametrize(
        ("d", "k", "covariance", "spread", "kernel"),
        [
            (4, 9, "full", 1, "lanes, briskly"),
            (4, 9, "full", 300, "pruned"),
            (4, 33, "full", 1, "quadratic"),
            (4, 33, "full", 7, "pruned"),
            (50, 17, "diag", 1, "quadratic"),  # Few matter to a typical row, but most to a tile.
            (50, 17, "diag", 2, "pruned"),
        ],
    )
    def test_does_so_unless_most_components_matter_to_a_tile(
        self, d, k, covariance, spread, kernel, ran, x64
    ):
        m, x = scattered(d, k, covariance, spread)
        assert quadratic.is_promising(m.terms()) == (spread < 300)
        fit = gj.run_em(m, x, 3)
        assert ran == [kernel] * 4
        close(fit.log_likelihood, log_likelihood(fit.mixture, x))

    def test_leaves_the_lanes_once_its_clusters_draw_apart(self, monkeypatch, ran, x64):
        monkeypatch.setattr(machine, "STEPS_PER_CALL", 2)
        m, x = scattered(2, 9, "full", 300)
        stepped = broad = gj.Mixture.from_covariances(m.weights, m.means, 3e4 * m.covariances)
        fit = gj.run_em(broad, x, 12, 0.0)
        assert (ran[0], ran[-1]) == ("lanes, briskly", "pruned")
        for _ in range(fit.n_iter):
            stepped = gj.em_step(stepped, x)[0]
        close(fit.mixture, stepped)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
@pytest.mark.parametrize("chunk_size", [None, 64])
def test_pruning_never_passes_over_a_broken_component(nan, chunk_size, x64):
    m, x = scattered(2, 9, "full", 30)
    data, terms = blocks.cut(Rows(x, chunk_size=chunk_size), work=1e4), to_host(m.terms())
    frame = Frame.of(terms, m.structure)
    terms = replace(terms, log_det=np.where(np.arange(9) == 4, nan, terms.log_det))
    found, _ = pruned.expect(terms, frame, data, pruned.init(terms, frame, data))
    assert np.isnan(found.log_likelihood)


def test_an_accelerator_is_sent_its_rows_once_and_takes_the_fused_kernel(monkeypatch, ran):
    (m, x), sent, send = scattered(2, 9, "full", 300, 90_000), [], jax.device_put
    expected = gj.run_em(m, x, 3)
    monkeypatch.setattr(machine, "is_cpu", lambda: False)
    monkeypatch.setattr(jax, "device_put", lambda tree: (sent.append(tree), send(tree))[1])
    ran.clear()
    close(gj.run_em(m, x, 3).mixture, expected.mixture, 1e-5)
    assert ran.count("fused") == 1  # Traced once, into a compiled loop.
    assert x.size <= sum(a.size for a in jax.tree.leaves(sent)) < 1.2 * x.size


@pytest.mark.parametrize(
    ("kernel", "d", "k", "family"),
    [
        (fused, 3, 4, {}),
        (fused, 2, 17, {}),
        (lanes, 3, 4, {}),
        (paired, 5, 9, {}),
        (paired, 5, 9, {"tails": 3.0}),
    ],
)
def test_the_other_kernels_equal_the_centred_one_with_every_option(kernel, d, k, family, x64):
    m, x = scattered(d, k, "full", 4, 3001)
    m = gj.StudentMixture.from_mixture(m, family["tails"]) if family else m
    x[5, 0], numbers = 1e4, np.arange(len(x))
    rows = Rows(x, numbers % 3 * 0.5, labels=np.where(numbers % 7, -1, numbers % k), chunk_size=999)
    frame = Frame.of(terms := m.terms(), m.structure, whitened=True)
    ours, theirs = (each.expect(terms, frame, rows, None)[0] for each in (kernel, centred))
    close(ours[:2], theirs[:2])


@given(st.integers(0, 99), st.sampled_from([0.0, 0.02, 0.5, 1.0]))
def test_packed_pairs_list_each_flag_once(seed, share):
    flags = np.random.default_rng(seed).random((3, 333)) < share
    pairs = paired.Pairs.of(flags)
    for k, own in enumerate(flags):
        listed = np.asarray(pairs.row(k, np.arange(333)))[: pairs.totals[k, -1]]
        assert sorted(listed) == list(np.flatnonzero(own))


def test_only_clusters_that_overlap_are_too_crowded_for_pairs():
    for spread in (0.3, 5):
        terms = (m := scattered(8, 12, "full", spread)[0]).terms()
        assert paired.is_crowded(terms, Frame.of(terms, m.structure)) == (spread < 1)


@pytest.mark.parametrize("dense", [True, False])
def test_an_accelerator_has_the_same_features(dense, monkeypatch):
    x = np.random.default_rng(0).standard_normal((5, 7), np.float32)
    monkeypatch.setattr(machine, "is_cpu", lambda: False)
    y = np.vstack([np.ones(7), x])
    expected = (y[:, None] * y)[np.triu_indices(6)] if dense else np.vstack([y, y[1:] ** 2])
    close(features.of(x, dense), expected.astype(np.float32), 1e-6)


def test_an_accelerator_has_the_same_diagonal_distance(x64):
    m, x = scattered(70, 3, "diag", 2, 200)
    found = whitening._launch_by_launch(m.terms().whiten, x.T[None], 0, m.means)
    close(found, ((x - np.asarray(m.means)[:, None]) ** 2 / m.components.variance[:, None]).sum(2))


def test_past_the_budget_for_a_sorted_copy_the_rows_are_walked_as_they_lie(monkeypatch, ran, x64):
    m, x = scattered(2, 33, "full", 300)
    expected = gj.run_em(m, x, 3)
    monkeypatch.setattr(machine, "SORTED_COPY_BYTES", 1000)
    monkeypatch.setattr(pruned.tiling, "arrange", pytest.fail)
    close(gj.run_em(m, x, 3), expected)
    assert set(ran) == {"pruned"}


@pytest.mark.parametrize("k", [9, 33])
def test_both_drivers_agree_and_a_plain_call_repeats_to_the_bit(k, x64):
    chex.clear_trace_counter()
    plain = lambda m, x: gj.run_em(m, x, 5)
    traced = jax.jit(chex.assert_max_traces(plain, n=1))
    for spread in (1, 300):
        problem = scattered(2, k, "full", spread, 70_001)
        chex.assert_trees_all_equal(plain(*problem), plain(*problem))
        chex.assert_trees_all_equal_shapes_and_dtypes(traced(*problem), plain(*problem))
        close(traced(*problem), plain(*problem))


@pytest.mark.parametrize(
    ("n", "k", "fast"),
    [(20_000, 9, set()), (70_001, 9, {"lanes"}), (70_001, 33, {"quadratic", "pruned"})],
)
def test_a_program_holds_the_fast_kernels_only_if_they_repay_compiling(n, k, fast, ran):
    jax.eval_shape(gj.run_em, scattered(2, k, "full", 1)[0], shaped(n, 2))
    assert set(ran) & {"lanes", "quadratic", "pruned"} == fast


def test_tracing_a_diagonal_step_lists_no_pairs_of_columns():
    m = gj.Mixture.from_variances([0.5, 0.5], np.zeros((2, 6000)), np.ones((2, 6000)))
    tracemalloc.start()
    jax.eval_shape(gj.e_step, m, shaped(3000, 6000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2


@pytest.mark.parametrize("weighted", [False, True])
def test_rows_that_repeat_are_merged_and_give_the_same_run(weighted, x64):
    m, x = scattered(2, 9, "full", 5, 60_000)
    x, weights = x.round(), np.arange(len(x)) % 3 * 1.0 if weighted else None
    distinct = repeats.merged(Rows(x, weights))
    assert len(distinct) < len(np.unique(x, axis=0)) + len(x) / 100
    assert repeats.merged(Rows(x + np.linspace(0, 1, len(x))[:, None])) is None
    stepped = m
    for _ in range(5):
        stepped = gj.em_step(stepped, x, sample_weight=weights)[0]
    close(gj.run_em(m, x, 5, sample_weight=weights).mixture, stepped)


@pytest.mark.parametrize("k", [9, 33])
def test_a_program_merges_rows_that_repeat_too(k, cpu, x64):
    m, x = scattered(2, k, "full", 300, 70_001)
    x = x.round()
    x[::50] += np.random.default_rng(0).random((1401, 2))  # Some of these share a slot.
    left = to_host(jax.jit(repeats.merged_and_padded)(Rows(x, length=np.int32(70_000)))).trimmed()
    assert len(left) < len(x) / 10
    restored = np.repeat(left.x, left.weights.astype(int), 0)
    np.testing.assert_array_equal(restored[np.lexsort(restored.T)], x[np.lexsort(x[:-1].T)])
    close(jax.jit(gj.run_em, static_argnums=2)(m, x, 3), gj.run_em(m, x, 3))


def test_lanes_serve_a_batch_whose_members_repeat_their_rows_or_do_not(cpu):
    m, x = scattered(2, 9, "full", 3, 70_001)
    x[0, 0], run = 1e15, lambda x: gj.run_em(m, x, 1).log_likelihood
    both = np.stack([x, x.round()]).astype(np.float32)
    close(jax.vmap(run)(both), np.array([run(each) for each in both]), 1e-5)
