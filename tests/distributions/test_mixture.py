import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import gaussjax as gj
from tests.helpers import (
    KEY,
    STORAGES,
    close,
    conditional,
    gaussian,
    log_joint,
    mixture,
    parameters,
    scratch_bytes,
    shaped,
)

every_storage = pytest.mark.parametrize("storage", STORAGES)
X = np.random.default_rng(4).standard_normal((25, 4))


@every_storage
def test_samples_follow_the_generative_process(storage):
    m = mixture(storage)
    x, labels = map(np.asarray, m.sample_with_labels(KEY, 60_000))
    close(np.bincount(labels) / len(x), m.weights, 0.02)
    close(np.cov(x[labels == 1].T), m.covariances[1], 0.05)
    close((x.mean(0), np.cov(x.T)), (m.mean, m.covariance), 0.04)
    assert m.sample(KEY).shape == (4,)


@every_storage
@pytest.mark.parametrize("chunk_size", [None, 7])
def test_joint_density_and_responsibilities(storage, chunk_size, x64):
    m, options = mixture(storage), {"chunk_size": chunk_size}
    joint = log_joint(m, X)
    close(m.log_joint(X, **options), joint)
    close(m.log_prob(X.reshape(5, 5, 4), **options), logsumexp(joint, 1).reshape(5, 5))
    close(m.responsibilities(X, **options), softmax(joint, 1))
    assert (m.predict(X, **options) == joint.argmax(1)).all()


def test_a_row_beyond_every_component_still_has_responsibilities():
    close(mixture().responsibilities(np.array([[1e4] * 4, [1e30] * 4])).sum(1), np.ones(2), 1e-6)


@every_storage
def test_marginal_conditional_and_regression(storage, x64):
    m = mixture(storage)
    part, rest = m.marginal([3, 1]), m.condition([3, 1], X[0, [3, 1]])
    close(part.log_prob(X[0, [3, 1]]) + rest.log_prob(X[0, [0, 2]]), m.log_prob(X[0]))
    _, means, covariances = map(np.asarray, parameters(m))
    close(
        (rest.means[1], rest.covariances[1]),
        conditional(means[1], covariances[1], [3, 1], X[0, [3, 1]]),
    )
    many = m.condition([3, 1], X[:, [3, 1]])
    close((many.mean[0], many.covariance[0]), (rest.mean, rest.covariance))
    close(m.regress([3, 1], X[:, [3, 1]]), (many.mean, many.covariance))


def test_the_density_threshold_holds_its_mass():
    m = mixture()
    levels = m.log_prob(m.sample(jax.random.key(1), 50_000))
    for mass, threshold in zip([0.5, 0.99], m.density_threshold(KEY, [0.5, 0.99]), strict=True):
        assert abs((levels > threshold).mean() - mass) < 0.02 * np.sqrt(mass * (1 - mass))


@every_storage
def test_nan_is_integrated_out_and_imputed(storage, x64):
    m, g = mixture(storage), gaussian(storage)[0]
    x = X[:3].copy()
    x[0, [0, 2]], x[1] = np.nan, np.nan
    seen = X[0, [1, 3]]
    for model in (m, g):
        close(
            model.log_prob(x),
            np.array([model.marginal([1, 3]).log_prob(seen), 0, model.log_prob(X[2])]),
        )
        filled = np.array(X[:3])
        filled[0, [0, 2]], filled[1] = model.condition([1, 3], seen).mean, model.mean
        close(model.impute(x), filled)
        assert (model.impute(x)[2] == X[2]).all()
    close(m.responsibilities(x)[:2], np.stack([m.condition([1, 3], seen).weights, m.weights]))
    close(jax.jit(lambda x: m.log_prob(x, missing=True))(x), m.log_prob(x))
    assert np.isnan(jax.jit(m.log_prob)(x)[0])
    assert jax.jit(m.predict)(x)[0] == -1


@pytest.mark.parametrize("storage", ["full", "diag"])
def test_noise_widens_each_row_by_its_own_amount(storage, x64):
    m, noise = mixture(storage), np.abs(X[::-1])
    widened = lambda n: gj.Mixture.from_covariances(
        m.weights, m.means, np.asarray(m.covariances) + np.diag(n)
    )
    expected = np.array(
        [logsumexp(log_joint(widened(n), x)) for x, n in zip(X, noise, strict=True)]
    )
    close(m.log_prob(X, noise=noise), expected)
    close(m.log_prob(X, noise=noise[:, None] * np.eye(4)), expected)


@pytest.mark.parametrize("method", ["log_prob", "predict"])
def test_queries_need_no_more_memory_for_more_rows(cpu, method):
    query = getattr(mixture(), method)
    assert scratch_bytes(query, shaped(2_000_003, 4)) <= 1.1 * scratch_bytes(
        query, shaped(200_003, 4)
    )


def test_scikit_learns_shapes_keep_their_structure():
    weights, means, matrix = [0.5, 0.5], np.zeros((2, 3)), gaussian(d=3)[2]
    cases = {"EEE": matrix, "VVI": np.ones((2, 3)), "VII": [1.0, 2.0], "VVV": [matrix, 2 * matrix]}
    for name, covariances in cases.items():
        m = gj.Mixture.from_covariances(weights, means, covariances)
        assert (m.structure.name, m.covariances.shape) == (name, (2, 3, 3))
    close(
        gj.Mixture.from_covariances(weights, means, cases["VVV"], "VEE").covariances,
        np.array(cases["VVV"]),
        1e-5,
    )
    assert "2 components in 3 dimensions" in repr(m)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.5, 0.6], np.zeros((2, 3)), np.eye(3)), "sum to 1"),
        (([1.5, -0.5], np.zeros((2, 3)), np.eye(3)), "negative"),
        (([0.5, 0.5], np.zeros((3, 3)), np.eye(3)), r"means has shape \(3, 3\)"),
        (([0.5, 0.5], np.zeros((2, 2)), np.eye(2)), 'covariance="tied"'),
        (
            ([0.5, 0.5], np.zeros((2, 3)), [np.eye(3), -np.eye(3)]),
            r"covariances\[1\] is not positive",
        ),
        (
            ([0.5, 0.5], np.zeros((2, 3)), [np.eye(3), 2 * np.eye(3)], "tied"),
            "do not have the structure",
        ),
        (([0.5, 0.5], np.zeros((2, 3)), np.eye(3), "round"), "not a structure"),
    ],
)
def test_bad_parameters_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gj.Mixture.from_covariances(*arguments)


def test_gradients_of_samples_are_unbiased(x64):
    def build(theta):
        means = jnp.stack([theta[1:3], jnp.array([1.0, -0.5])])
        covariances = jnp.stack([theta[3] * jnp.array([[1, 0.5], [0.5, 1]]), jnp.eye(2)])
        return gj.Mixture.from_covariances(jnp.stack([theta[0], 1 - theta[0]]), means, covariances)

    moments = lambda x: jnp.concatenate([x, jnp.outer(x, x).ravel()])

    def exact(theta):
        m = build(theta)
        return jnp.concatenate([m.mean, (m.covariance + jnp.outer(m.mean, m.mean)).ravel()])

    by_samples = lambda theta: jax.vmap(moments)(build(theta).sample(KEY, 200_000)).mean(0)
    by_strata = lambda theta: build(theta).expectation(KEY, moments, 100_000)
    theta = jnp.array([0.3, -1.0, 0.5, 1.5])
    for estimate in (by_samples, by_strata):
        close(jax.jit(jax.jacrev(estimate))(theta), jax.jacfwd(exact)(theta), 0.02)


@every_storage
def test_a_far_row_goes_to_the_widest_component_and_an_infinite_one_has_no_density(storage):
    parts = [gaussian(storage)[0]] * 2
    m = gj.Mixture.from_components([0.9, 0.1], parts)
    wide = m.components.scale.times(jnp.array([1.0, 4.0]))
    m = gj.Mixture(m.weights, gj.Gaussian(m.means, wide), m.structure)
    far = np.array([[1e20] * 4, [1e20, 0, 0, 0], [np.inf, 0, 0, 0], [0, 0, -np.inf, 0]], np.float32)
    assert m.predict(far[:2]).tolist() == jax.jit(m.predict)(far)[:2].tolist() == [1, 1]
    close(jax.jit(m.log_prob)(far), np.full(4, mixture().log_prob(far[0])), 0)
    assert m.log_prob(far[0]) < -1e30
