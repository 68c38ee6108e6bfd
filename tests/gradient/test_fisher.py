import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from tests.helpers import (
    KEY,
    close,
    from_labels,
    log_likelihood,
    mixture,
    overlapping,
    parameters,
)

X, GROUPS = overlapping()


def flat(tree):
    return jnp.concatenate([jnp.ravel(a) for a in jax.tree.leaves(tree)])


def test_one_e_step_gives_the_gradient(x64):
    m = mixture(d=3)
    total = lambda *p: gj.Mixture.from_covariances(*p).log_prob(X).sum()
    found = gj.mixture_gradient(m, X)
    close(tuple(found), jax.grad(total, range(3))(*parameters(m)))
    moved = lambda t: gj.Mixture.from_covariances(
        m.weights + t * np.array([1, -1, 0]), m.means + t, m.covariances * (1 + t)
    )
    slope = (
        found.weights[0]
        - found.weights[1]
        + found.means.sum()
        + (found.covariances * m.covariances).sum()
    )
    close(slope, (log_likelihood(moved(1e-6), X) - log_likelihood(moved(-1e-6), X)) / 2e-6, 1e-6)
    top = gj.run_em(from_labels(X, GROUPS), X, 2000, 1e-12).mixture
    assert np.abs(flat(gj.mixture_gradient(top, X))).max() < 1e-7


def test_standard_errors_of_one_gaussian_match_the_closed_form(x64):
    g = gj.mle(X)
    errors, c = gj.standard_errors(g, X), np.asarray(g.covariance)
    close(errors.means[0], np.sqrt(np.diag(c) / len(X)))
    close(errors.covariances[0], np.sqrt((c**2 + np.outer(np.diag(c), np.diag(c))) / len(X)))


def test_intervals_cover_the_truth_95_times_in_100():
    truth = gj.Mixture.from_covariances(
        [0.6, 0.4], [[0.0, 0], [3, 1]], [[[1, 0.3], [0.3, 1]], 0.5 * np.eye(2)]
    )

    def covered(key):
        x = truth.sample(key, 2000)
        fit = gj.run_em(truth, x, 200, None, accelerate=True)
        within = lambda found, true, error: jnp.abs(found - true) <= 1.96 * error
        return flat(
            jax.tree.map(
                within,
                parameters(fit.mixture),
                parameters(truth),
                tuple(gj.standard_errors(fit, x)),
            )
        )

    coverage = jax.jit(jax.vmap(covered))(jax.random.split(KEY, 1000)).mean(0)
    assert ((coverage >= 0.93) & (coverage <= 0.97)).all(), coverage
