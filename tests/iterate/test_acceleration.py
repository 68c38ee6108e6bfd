import numpy as np
import pytest

import gaussjax as gj
from tests.helpers import (
    CENTRES,
    blobs,
    close,
)


def slow_problem(dtype):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2000, 2)) + [1.6, 0] * (rng.random((2000, 1)) < 0.4)
    return gj.Mixture.from_covariances(
        [0.5, 0.5], [[-0.3, 0.1], [1.2, 0]], [np.eye(2)] * 2
    ), x.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_slow_em_stops_near_its_limit_and_acceleration_gets_there_sooner(dtype, x64):
    first, x = slow_problem(dtype)
    x = x[:700]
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
