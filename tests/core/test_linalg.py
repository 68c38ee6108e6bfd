import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from gaussjax.core import linalg
from tests.helpers import close, covariance


@pytest.mark.parametrize("d", [2, 11, 35])
def test_factorisations_match_numpy_and_finite_differences(d, x64):
    rng = np.random.default_rng(d)
    matrices = np.stack([covariance(rng, d) for _ in range(4)])
    factors, roots = np.linalg.cholesky(matrices), rng.standard_normal((4, d, d + 3))
    close(linalg.cholesky(matrices), factors)
    close(linalg.invert_lower(factors), np.linalg.inv(factors))
    close(linalg.triangularise(roots), np.linalg.cholesky(roots @ roots.mT))
    close(linalg.spectrum(factors)[0], np.linalg.eigvalsh(matrices)[:, ::-1])
    assert not np.isfinite(linalg.cholesky(matrices - 10 * np.eye(d))).all()
    chain = lambda r: linalg.spectrum(
        linalg.invert_lower(linalg.cholesky(linalg.gram(linalg.triangularise(r))))
    )
    check_grads(jax.jit(chain), (roots,), order=2, eps=1e-6, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("batch", "d"), [(32, 64), (3000, 8), (1000, 16), (30000, 2)])
def test_two_large_batches_of_factorisations_do_not_hang(batch, d):
    def work(a):
        return linalg.invert_lower(linalg.triangularise(linalg.cholesky(a))).sum()

    @jax.jit
    def both(a, x):
        scale = (x @ x)[0, 0] / len(x)  # An earlier product moves the work onto the thread pool.
        return jax.vmap(jax.grad(work))(scale * a) + jax.vmap(jax.grad(work))(4 * scale * a)

    identities = jnp.tile(jnp.eye(d), (batch, 1, 1))
    for _ in range(10):
        result = both(identities, jnp.ones((512, 512)))
    close(result[-1], np.full((d, d), -0.5 * (1 + 1 / 8)), 1e-5)
