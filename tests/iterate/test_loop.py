"""The loop knows nothing of Gaussians, so here it iterates a linear contraction."""

import chex
import numpy as np
import pytest

from gaussjax.core.arrays import namespace
from gaussjax.core.status import Status
from gaussjax.iterate import driver, loop
from gaussjax.iterate.stopping import Stopping

LIMIT, RATES = np.array([1, -2, 3], np.float32), np.array([0.5, 0.9, 0.99], np.float32)


def contraction(point, memory, valid_beyond=0.0):
    xp, following = namespace(point), LIMIT + RATES * (point - LIMIT)
    objective, one = -((point - LIMIT) ** 2).sum(), xp.ones((), np.float32)
    found = loop.Evaluation(
        following=following,
        is_valid=-objective >= valid_beyond,
        move=following - point,
        gauge=xp.ones_like(point),
        rounding=1e-6 * one,
        log_likelihood=objective,
        objective=objective,
        weight=one,
        notes=None,
    )
    return found, memory


def iterate(start, max_iter=5000, accelerate=False, evaluate=contraction):
    stopping = Stopping.of(max_iter, 1e-2, np.float32, accelerate)
    begun = driver.begin(loop.init(start, None), stopping)
    return driver.until_done(begun, driver.Map(evaluate, lambda: np.zeros(3, bool)), stopping).state


class TestBothDrivers(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_stops_within_tol_of_the_limit_and_sooner_with_jumps(self):
        start = np.zeros(3, np.float32)
        plain, fast = (self.variant(lambda s, a=a: iterate(s, accelerate=a))(start) for a in (0, 1))
        chex.assert_trees_all_equal_shapes_and_dtypes(plain, fast)
        for state in (plain, fast):
            assert state.status == Status.CONVERGED
            assert np.linalg.norm(state.best - LIMIT) < 1e-2
            assert (np.diff(state.history) >= 0).all()
        assert 10 * fast.n_passes < plain.n_passes


def test_the_steps_run_out_at_the_closed_form():
    state = iterate(np.zeros(3, np.float32), max_iter=7)
    assert state.status == Status.MAX_ITER
    assert state.best == pytest.approx(LIMIT * (1 - RATES**7), rel=1e-5)


def test_an_invalid_step_ends_the_loop_at_the_last_point_before_it():
    state = iterate(np.zeros(3, np.float32), evaluate=lambda p, m: contraction(p, m, 4.0))
    assert state.status == Status.COLLAPSED
    assert -4 < state.objective < -3.8
