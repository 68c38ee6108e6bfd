import jax
import numpy as np
import pytest

import gaussjax as gj
from gaussjax.core import effort
from gaussjax.core.rows import Rows
from tests.helpers import KEY, blobs, close, log_likelihood, parameters

X = blobs(sizes=(40, 40, 40))[0].astype(np.float32)


@pytest.fixture
def no_flags(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")


def test_only_a_small_call_at_the_top_level_compiles_with_less_effort(no_flags, monkeypatch):
    rows = Rows(jax.device_put(X))
    assert [effort.level_for(rows, work) for work in (1e4, 1e6, 1e8)] == [0, 1, None]
    assert effort.level_for(Rows(jax.device_put(np.zeros((5000, 1)))), 1e4) is None
    inside = []
    jax.jit(lambda: inside.append(effort.level_for(rows, 1e4)))()
    jax.vmap(lambda key: inside.append(effort.level_for(rows, 1e4, key)))(KEY[None])
    assert inside == [None, None]
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert effort.level_for(rows, 1e4) is None


def test_a_quickly_compiled_fit_is_the_same_fit_inside_any_transformation(no_flags):
    fit = lambda: gj.fit(KEY, X, 3, covariance="spherical")
    quick = fit()
    assert quick.converged
    close(quick.log_likelihood, log_likelihood(quick.mixture, X), 1e-5)
    close(parameters(jax.jit(fit)().mixture), parameters(quick.mixture), 1e-5)
    scaled = lambda t: t * fit().log_likelihood  # The fit's own arguments stay concrete.
    close(jax.vmap(jax.grad(scaled))(np.ones(2)), np.full(2, quick.log_likelihood))
