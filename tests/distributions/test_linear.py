import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import gaussjax as gj
from tests.helpers import (
    STORAGES,
    close,
    dataset,
    gaussian,
    log_joint,
    mixture,
    needs_shared,
    reference,
)

A = np.random.default_rng(3).standard_normal((3, 4))
B, Y = np.array([1.0, -2, 0.5]), np.array([0.3, 0.1, -1])


@pytest.mark.parametrize("storage", STORAGES)
def test_joint_evidence_and_posterior_match_the_textbook(storage, x64):
    (prior, mean, matrix), (noise, bias, spread) = gaussian(storage), gaussian(storage, 3, seed=1)
    channel, offset = gj.LinearGaussian(A, B, noise), B + bias
    own, heard = np.linalg.inv(matrix), np.linalg.inv(spread)
    joint, evidence = channel.joint(prior), channel.marginal(prior)
    close(joint.mean, np.r_[mean, A @ mean + offset])
    close(joint.precision, np.block([[own + A.T @ heard @ A, -A.T @ heard], [-heard @ A, heard]]))
    close((evidence.mean, evidence.covariance), (A @ mean + offset, spread + A @ matrix @ A.T))
    posterior, log_evidence = channel.update(prior, Y)
    s = np.linalg.inv(own + A.T @ heard @ A)
    close(
        (posterior.mean, posterior.covariance), (s @ (A.T @ heard @ (Y - offset) + own @ mean), s)
    )
    close(log_evidence, evidence.log_prob(Y))
    close(channel.posterior(prior, np.stack([B, Y])).mean[1], posterior.mean)


def test_bayes_rule_holds_pointwise_for_a_mixture_prior(x64):
    prior, (noise, bias, spread) = mixture(), gaussian(d=3)
    channel, x = gj.LinearGaussian(A, B, noise), np.array([0.2, -1, 0.4, 1])
    both = np.log(np.exp(log_joint(prior, x)).sum()) + stats.multivariate_normal(
        A @ x + B + bias, spread
    ).logpdf(Y)
    close(channel.joint(prior).log_prob(np.r_[x, Y]), both)
    close(channel.posterior(prior, Y).log_prob(x) + channel.marginal(prior).log_prob(Y), both)


@pytest.mark.parametrize(
    "matrix", [[[1.0]], [[0.7], [1.3]], [[0.0, 0.7], [1.3, 0.0]], [[1.0, 0.4], [-0.3, 2.0]]]
)
@pytest.mark.parametrize(("wide", "narrow"), [(1e6, 1e-6), (3.7e6, 2.3e-7), (1e-6, 1e6)])
def test_a_nearly_exact_observation_keeps_its_variance_in_float32(matrix, wide, narrow):
    a = np.array(matrix)
    noise, prior = (
        gj.Gaussian.from_variance(np.zeros(n), v)
        for n, v in zip(a.shape, (narrow, wide), strict=True)
    )
    posterior = gj.LinearGaussian(a, 0.0, noise).posterior(prior, np.ones(len(a)))
    assert posterior.covariance.dtype == np.float32
    close(posterior.covariance, np.linalg.inv(np.eye(a.shape[1]) / wide + a.T @ a / narrow), 1e-4)


def kalman(variances, first, ys):
    observe, drift = (
        gj.LinearGaussian(jnp.eye(1), 0.0, gj.Gaussian.from_variance(jnp.zeros(1), v))
        for v in variances
    )

    def step(prior, y):
        posterior, log_evidence = observe.update(prior, y)
        return drift.marginal(posterior), (posterior, log_evidence)

    _, (filtered, log_evidence) = jax.lax.scan(step, first, ys)
    return log_evidence.sum(), filtered


def test_a_kalman_filter_is_one_big_gaussian(x64):
    ys = np.random.default_rng(0).standard_normal(12).cumsum()
    steps = np.arange(12)
    matrix = 5 + 0.3 * np.minimum(steps, steps[:, None]) + 2 * np.eye(12)
    found, _ = kalman((2.0, 0.3), gj.Gaussian.from_covariance(1.0, 5.0), ys[:, None])
    close(found, stats.multivariate_normal(np.ones(12), matrix).logpdf(ys))


@needs_shared
def test_a_kalman_filter_and_its_gradient_reproduce_statsmodels(x64):
    known, ys = reference("kalman"), dataset("nile")
    first = gj.Gaussian.from_covariance(*known["first_state"].values())
    names = ("observation_variance", "level_variance")
    found, filtered = kalman([known[name] for name in names], first, ys)
    close(found, known["log_likelihood"])
    for t, state in known["filtered"].items():
        close(
            (filtered.mean[int(t), 0], filtered.variance[int(t), 0]),
            (state["mean"], state["variance"]),
        )

    loss = lambda logs: -kalman(jnp.exp(logs), first, ys)[0]
    solver, logs = optax.adam(optax.cosine_decay_schedule(0.2, 600)), jnp.array([8.0, 8.0])

    def step(carry, _):
        updates, state = solver.update(jax.grad(loss)(carry[0]), carry[1])
        return (carry[0] + updates, state), None

    (logs, _), _ = jax.lax.scan(step, (logs, solver.init(logs)), length=600)
    close(jnp.exp(logs) / np.array([known["maximum"][name] for name in names]), np.ones(2), 1e-3)


def test_shapes_are_checked():
    noise = gaussian(d=3)[0]
    with pytest.raises(ValueError, match=r"matrix has shape \(4, 3\)"):
        gj.LinearGaussian(A.T, B, noise)
    with pytest.raises(ValueError, match=r"\(3, 2\)"):
        gj.LinearGaussian(A, B, noise).marginal(gaussian(d=2)[0])
