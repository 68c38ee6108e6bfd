"""Whole fits as a user runs them: in a new process, on one device and with no flags set.

Every call is checked against the shapes in its signature on the way.
"""

import signal
import threading

import jax
import numpy as np
import pytest
from jaxtyping import TypeCheckError, install_import_hook

from tests import shapes

with install_import_hook("gaussjax", f"{shapes.__name__}.arrays_only"):
    import gaussjax as gj
    from gaussjax.core import linalg, machine

from tests.helpers import CENTRES, KEY, STORAGES, blobs, close, log_likelihood, mixture


def a_wrong_shape_is_caught():
    with pytest.raises(TypeCheckError):
        linalg.matvec(np.ones((2, 3)), np.ones(4))


def fits_agree_through_every_driver():
    small, large = (blobs(0, CENTRES, (n,) * 3)[0].astype(np.float32) for n in (100, 100_000))
    for x in (small, large):
        fit = gj.fit(KEY, x, 3)
        assert fit.converged
        close(fit.mixture.means, CENTRES[[0, 2, 1]], 0.03)
        close(fit.log_likelihood, log_likelihood(fit.mixture, x), 1e-5)
        close(fit.mixture.log_prob(x).sum(), fit.log_likelihood, 1e-5)
    both = jax.jit(jax.vmap(lambda x: gj.fit(KEY, x, 3).mixture))(np.stack([small, small[::-1]]))
    close(both.means, np.stack([gj.fit(KEY, small, 3).mixture.means] * 2), 1e-4)
    close(jax.jit(gj.run_em)(fit.mixture, large, 3).mixture, fit.mixture, 1e-4)


def a_loop_compiled_whole_takes_constants_batches_and_unused_results():
    x = blobs(0, CENTRES, (100_000,) * 3)[0].astype(np.float32)
    m = gj.Mixture.from_covariances(np.ones(3) / 3, CENTRES, np.stack([np.eye(2)] * 3))
    total = lambda weights: gj.e_step(m, x, sample_weight=weights).log_likelihood
    weights = np.ones((2, len(x)), np.float32) * np.float32([[1], [2]])
    program = jax.jit(jax.vmap(total)).lower(weights).compile()
    assert ('inlineable="false"' in program.as_text()) == machine.compiles_loops_whole(False)
    close(program(weights), log_likelihood(m, x) * np.array([1, 2]), 1e-5)


def the_algebra_keeps_its_shapes():
    x = np.random.default_rng(0).standard_normal((50, 4))
    for m in map(mixture, STORAGES):
        close(m.log_prob(x).sum(), log_likelihood(m, x), 1e-5)
        close(m.condition([0], x[:, :1]).mean, m.regress([0], x[:, :1])[0], 1e-4)
        assert gj.em_step(m, np.where(x > 2, np.nan, x))[0].is_valid()


def ctrl_c_stops_a_run_that_would_take_hours():
    for n in (100, 100_000):
        x = blobs(0, CENTRES, (n,) * 3)[0].astype(np.float32)
        start = gj.fit(KEY, x, 3).mixture
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            gj.run_em(start, x, 10**9)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert jax.device_count() == 1
    a_wrong_shape_is_caught()
    fits_agree_through_every_driver()
    a_loop_compiled_whole_takes_constants_batches_and_unused_results()
    the_algebra_keeps_its_shapes()
    ctrl_c_stops_a_run_that_would_take_hours()
