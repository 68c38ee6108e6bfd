import jax
import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import gaussjax as gj
from tests.helpers import KEY, close


def test_the_test_keeps_its_level_and_finds_a_second_component():
    rng = np.random.default_rng(0)
    test = lambda seed, x: gj.likelihood_ratio_test(jax.random.key(seed), x, 1, n_replicates=9)
    p_values = np.array([test(seed, rng.normal(size=60)).p_value for seed in range(60)])
    assert 0.4 < p_values.mean() < 0.7
    assert (p_values < 0.15).sum() <= 12

    x = rng.normal(size=(60, 1)) + 6 * (np.arange(60)[:, None] % 2)
    one, two = (GaussianMixture(k, tol=1e-8).fit(x).score(x) for k in (1, 2))
    close([*test(0, x)[:2]], [120 * (two - one), 0.1], 1e-3)


def test_what_cannot_be_drawn_again_is_refused():
    with pytest.raises(TypeError, match="sample_weight"):
        gj.likelihood_ratio_test(KEY, np.arange(9.0), 1, sample_weight=np.ones(9))
