import jax
import numpy as np
import pytest

import gaussjax as gj
from gaussjax.core.pytree import all_finite
from tests.helpers import (
    COMMON,
    close,
    gaussian,
)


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
