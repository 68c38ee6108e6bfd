"""The loop that stays on the device, beside the one that Python steps through."""

import numpy as np
import pytest

import gaussjax as gj
from gaussjax.core import machine
from gaussjax.em import brisk, update
from gaussjax.em.kernels import quadratic
from tests.helpers import close, from_labels, overlapping

X, _ = overlapping(n=20_000)


@pytest.fixture
def rows_read(monkeypatch, cpu):
    """For each pass that is queued, the rows that it counts."""
    found, conclude = [], brisk._conclude

    def watch(layout, run, plan, sums, *rest):
        found.append(round(float(np.sum(sums.moments.count))))
        return conclude(layout, run, plan, sums, *rest)

    monkeypatch.setattr(brisk, "_conclude", watch)
    return found


def start():
    return from_labels(X, (X[:, 0] > 1).astype(int), "full")


@pytest.mark.parametrize("steps_in_call", [1, 3, 256])
@pytest.mark.parametrize("accelerate", [False, True])
def test_lanes_stop_at_the_same_step_and_read_no_row_beyond(
    accelerate, steps_in_call, monkeypatch, rows_read, x64
):
    monkeypatch.setattr(machine, "STEPS_PER_CALL", steps_in_call)
    ours = gj.run_em(start(), X, 500, 1e-4, accelerate=accelerate)
    assert ours.converged
    assert sum(rows_read) == (ours.n_iter + 1) * len(X)
    monkeypatch.setattr(brisk, "until_done", update.until_done)
    close(ours, gj.run_em(start(), X, 500, 1e-4, accelerate=accelerate))


@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize(
    ("kernel", "shift", "options"),
    [
        ("quadratic", 0, {"chunk_size": 500}),
        ("pruned", 300, {"chunk_size": 500}),
        ("centred", 0, {"noise": 0.01}),
    ],
)
def test_the_other_kernels_stop_at_the_same_step_too(
    kernel, shift, options, accelerate, monkeypatch, ran, x64
):
    x = np.vstack([X, X[:3000] + shift])
    first = from_labels(x, np.r_[X[:, 0] > 1, [2] * 3000], "full")
    run = lambda: gj.run_em(first, x, 14, 1e-2, accelerate=accelerate, **options)
    monkeypatch.setattr(machine, "STEPS_PER_CALL", 4)
    ours = run()
    assert set(ran) == {kernel}
    monkeypatch.setattr(brisk, "until_done", update.until_done)
    close(ours, run())


def test_a_quadratic_pass_that_is_queued_in_vain_reads_no_row(monkeypatch, cpu, x64):
    counts, expect = [], quadratic.expect

    def watch(*arguments):
        found = expect(*arguments)
        counts.append(round(float(found[0].statistics.count.sum())))
        return found

    monkeypatch.setattr(quadratic, "expect", watch)
    fit = gj.run_em(start(), X, 500, 1e-2, chunk_size=500)
    assert fit.converged
    assert counts == [len(X)] * (int(fit.n_iter) + 1) + [0]


def test_a_run_drops_the_quadratic_passes_from_the_first_that_is_inaccurate(monkeypatch, ran):
    x = np.float32(np.vstack([X, X[:9000] + np.array([1e4, 0, 0])]))
    broad = gj.Mixture.from_covariances(
        [0.5, 0.5], [[3e3, 0, 0], [7e3, 0, 0]], [2e7 * np.eye(3)] * 2
    )
    run = lambda: gj.run_em(broad, x, 12, 0.0, chunk_size=500)
    ours = run()
    assert (ran[:3], ran[-1]) == (["quadratic"] * 3, "pruned")
    close(ours.mixture.covariances[1], np.cov(x[len(X) :].T, bias=True), 1e-4)
    monkeypatch.setattr(brisk, "until_done", update.until_done)
    close(ours.mixture, run().mixture, 1e-5)


def test_lanes_queue_nothing_past_the_last_step(rows_read, x64):
    gj.run_em(start(), X, 4)
    assert rows_read == [len(X)] * 5


def test_lanes_end_a_run_that_is_past_its_last_step_already(rows_read, x64):
    """A start of another structure takes its first step before the loop."""
    assert gj.run_em(start(), X, 0, covariance="diag").status == gj.Status.MAX_ITER
    assert rows_read == [len(X)]


@pytest.mark.parametrize("steps_in_call", [1, 256])
def test_lanes_measure_again_after_a_distant_start(steps_in_call, monkeypatch, rows_read):
    monkeypatch.setattr(machine, "STEPS_PER_CALL", steps_in_call)
    far, x = gj.Mixture.from_covariances([1.0], [[1e6, -1e6, 1e6]], [np.eye(3)]), np.float32(X)
    fit = gj.run_em(far, x, 1)
    close(fit.mixture.covariances[0], np.cov(x.T, bias=True), 1e-5)
    assert (fit.n_iter, rows_read) == (1, [len(X)] * 3)
