import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gaussjax.core.numerics import exp_up_to_one

exp = jax.jit(exp_up_to_one)


@given(st.integers(0, 999), st.sampled_from([1e-6, 1, 87]))
def test_the_short_exponential_is_right_to_its_stated_bound(seed, reach):
    x = -reach * np.random.default_rng(seed).random(100_000, np.float32)
    error = np.asarray(exp(x)) / np.exp(x.astype(float)) - 1
    assert (np.abs(error) <= (2 - x) * np.finfo(np.float32).eps).all()


def test_the_short_exponential_is_exact_at_its_ends_and_passes_nan_on():
    x = np.float32([0, -88, -1e30, -np.inf, np.nan])
    np.testing.assert_array_equal(exp(x), [1, 0, 0, 0, np.nan])
