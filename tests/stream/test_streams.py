import itertools
import shutil

import jax
import numpy as np
import pytest

import gaussjax as gj
from gaussjax.core import machine
from gaussjax.data import census
from gaussjax.data.rows import Rows
from tests.helpers import CENTRES, KEY, ROOT, blobs, close

X, GROUPS = blobs(0, 0.35 * CENTRES, (9000, 6000, 5000))
# Sorted by cluster, the worst order for a stream.
X = X[np.argsort(GROUPS, stable=True)].astype(np.float32)
CUTS = [0, 1, 700, 700, 9000, 15_001, len(X)]
FIXTURES = ROOT / "tests" / "fixtures"
SMALL = {"block_size": 1024}


def batches(x=X):
    return lambda: (x[a:b] for a, b in itertools.pairwise(CUTS))


def start():
    return gj.Mixture.from_covariances(np.ones(3) / 3, 0.35 * CENTRES + 0.7, [np.eye(2)] * 3)


def test_exact_em_over_batches_equals_em_in_memory(x64):
    x, weights = X.astype(float), np.arange(len(X)) % 3
    x[::7, 0] = np.nan
    stream = lambda: (
        {"x": a, "sample_weight": w} for a, w in zip(batches(x)(), batches(weights)(), strict=True)
    )
    ours = gj.fit_stream(KEY, stream, 3, init=start(), max_iter=6, tol=0, accelerate=False, **SMALL)
    close(ours, gj.run_em(start(), x, 6, sample_weight=weights))


def test_sorted_data_does_not_spoil_the_start_and_ragged_batches_compile_nothing(
    compilations, capsys
):
    top = float(gj.run_em(start(), X, 500).log_likelihood)
    assert gj.fit_stream(KEY, batches(), 3, **SMALL).log_likelihood == pytest.approx(top, abs=0.1)
    assert capsys.readouterr().err == ""
    compilations.clear()
    gj.fit_stream(KEY, lambda: np.array_split(X[77:], 13), 3, progress=True, **SMALL)
    assert compilations == []
    assert "survey" in capsys.readouterr().err


@pytest.mark.parametrize("own_start", [False, True])
def test_stepwise_em_is_within_a_hundredth_of_a_nat_after_one_pass(own_start):
    fit = gj.fit_stream(
        KEY, batches(), 3, method="stepwise", init=start() if own_start else None, **SMALL
    )
    assert fit.n_iter == 1
    close(fit.log_likelihood, fit.mixture.log_prob(X).sum(), 1e-5)
    assert (gj.run_em(start(), X, 500).log_likelihood - fit.log_likelihood) / len(X) < 0.01


def test_an_empty_component_is_restarted_in_a_stream():
    m = start()
    far = gj.Mixture.from_covariances(m.weights, m.means.at[2].add(1e3), m.covariances)
    top = float(gj.run_em(m, X, 500).log_likelihood)
    fit = gj.fit_stream(KEY, batches(), 3, init=far, **SMALL)
    assert fit.log_likelihood == pytest.approx(top, abs=0.1)


def test_an_interrupted_fit_resumes_to_the_same_result(tmp_path):
    passes, path = itertools.count(), tmp_path / "state"

    def dies_on_the_seventh_pass():
        number = next(passes)
        for batch in batches()():
            yield batch
            if number == 6:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gj.fit_stream(KEY, dies_on_the_seventh_pass, 3, checkpoint=path, **SMALL)
    resumed = gj.fit_stream(KEY, dies_on_the_seventh_pass, 3, checkpoint=path, **SMALL)
    close(resumed, gj.fit_stream(KEY, batches(), 3, **SMALL), 0)
    assert next(passes) == resumed.n_iter + 6  # Two looks, two surveys and the pass cut short.
    with pytest.raises(ValueError, match="other data"):
        gj.fit_stream(KEY, batches(X + 1), 3, checkpoint=path, **SMALL)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="not a whole"):
        gj.fit_stream(KEY, batches(), 3, checkpoint=path, **SMALL)


def test_a_version_1_checkpoint_becomes_the_start(tmp_path):
    path = shutil.copy(FIXTURES / "v1" / "checkpoint.npz", tmp_path)
    saved = np.load(path)[".best.components.mean"]
    close(
        gj.fit_stream(KEY, batches(), 3, checkpoint=path, max_iter=0, **SMALL).mixture.means,
        saved,
        0,
    )
    assert gj.fit_stream(KEY, batches(), 3, checkpoint=path, **SMALL).converged


def test_a_version_2_checkpoint_resumes_with_or_without_the_loops_state(tmp_path):
    entries = dict(np.load(FIXTURES / "v2" / "checkpoint.npz"))
    bare = {name: a for name, a in entries.items() if not name.startswith("loop")}
    for kept in (entries, bare):
        np.savez(path := tmp_path / "checkpoint.npz", **kept)
        fit = gj.fit_stream(KEY, batches(X.round(2)), 3, checkpoint=path, max_iter=0, **SMALL)
        assert fit.n_iter == entries["n_passes"] > 0
        close(fit.mixture.means, entries["model.components.mean"], 1e-2)


def test_a_checkpoint_resumes_only_on_the_same_rows_weights_and_options(tmp_path):
    swapped, path = X.copy(), tmp_path / "state"
    swapped[[5000, 5001], 0] = X[[5001, 5000], 0]  # No column's count, sum or range changes.
    gj.fit_stream(KEY, batches(), 3, checkpoint=path, max_iter=2, **SMALL)
    for stream, options in (
        (batches(swapped), {}),
        (lambda: [{"x": X, "sample_weight": np.where(np.arange(len(X)) == 9, 2, 1)}], {}),
        (batches(), {"accelerate": False}),
    ):
        with pytest.raises(ValueError, match="other data, options or key"):
            gj.fit_stream(KEY, stream, 3, checkpoint=path, **options, **SMALL)


def test_a_census_counts_past_the_range_of_int32():
    found = census.count(Rows(X[:1024]))
    for _ in range(23):
        found = found.merge(found)
    assert (found.n_rows, found.weight) == (2.0**33, 2.0**33)
    assert not any(flag.any() for flag in found.faults(3, 3, False).values())


def test_a_small_memory_map_is_loaded_and_so_works_under_vmap(tmp_path):
    np.save(tmp_path / "x.npy", X[:500])
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    fits = jax.vmap(lambda key: gj.fit(key, x, 1))(jax.random.split(KEY))
    close(fits.mixture.mean, np.stack([x.mean(0)] * 2), 1e-4)


def test_fit_streams_a_large_memory_map_and_keeps_its_private_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1e8)
    monkeypatch.setattr("gaussjax.search.fit.read", pytest.fail)
    np.save(tmp_path / "x.npy", np.tile(X, (60, 1)))
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x += 1e4
    fit = gj.fit(KEY, x, 1)
    assert fit.n_rows == len(x)
    assert np.abs(fit.gaussian.mean - x.mean(0, dtype=float)).max() < 1e-3
    assert x.min() > 9000


def test_a_stream_that_cannot_be_trusted_is_refused():
    spent = batches()()
    for stream, message in (
        (lambda: spent, "from the beginning"),
        (lambda: [], "no rows"),
        (lambda: [X, X[:, :1]], "batches differ"),
        (lambda: [X, X * np.inf], "infinity"),
        ([X], "Pass a function"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            gj.fit_stream(KEY, stream, 3, **SMALL)
    with pytest.raises(TypeError, match="Unknown keyword 'covariance_type'"):
        gj.fit_stream(KEY, batches(), 3, covariance_type="diag")
