import jax
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

from gaussjax.data.statistics import Statistics
from gaussjax.em.floor import Floor, raise_to
from tests.helpers import close


@pytest.mark.parametrize("d", [5, 24])
def test_only_what_is_under_the_floor_is_raised_and_its_derivative_is_right(d, x64):
    rng = np.random.default_rng(d)
    least, roots = rng.uniform(0.5, 2, d), rng.standard_normal((3, d, 9 * d))
    roots[1, :, d - 2 :] = 0  # Two directions have no variance at all.
    floor = Floor(np.ones(d), least, np.zeros(d), np.zeros(d))

    @jax.jit
    def raised(roots):
        return raise_to(floor, Statistics(np.ones(3), np.zeros((3, d)), roots @ roots.mT), None)

    found, amounts = raised(roots)
    values, axes = scipy.linalg.eigh(roots[1] @ roots[1].T, np.diag(least))
    basis = least[:, None] * axes
    close(found.scatter[1], basis * np.maximum(values, 1) @ basis.T)
    close(found.scatter[::2], (roots @ roots.mT)[::2])
    close(amounts, [0, np.maximum(1 - values, 0).sum(), 0])
    check_grads(lambda roots: raised(roots)[0].scatter, (roots,), 1, eps=1e-6, atol=1e-5, rtol=1e-5)
