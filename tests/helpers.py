"""Data and independent references that the tests share."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import gaussjax as gj

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
KEY = jax.random.key(0)
STORAGES = ("full", "diag", "scalar", "factors")
COMMON = ("full", "tied", "diag", "spherical")
CENTRES = np.array([[0.0, 0.0], [10.0, 2.0], [3.0, 11.0]])

needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the reference data")


def reference(name):
    return json.loads((SHARED / "reference" / f"{name}.json").read_text())


def dataset(name):
    path = SHARED / "reference" / "data" / f"{name}.csv"
    return np.genfromtxt(path, delimiter=",", skip_header=1, ndmin=2)


def close(actual, expected, tol=1e-9):
    """Equal to `tol`, relative to the largest entry, leaf by leaf."""
    if not isinstance(actual, list):
        actual, expected = jax.tree.leaves(actual), _leaves_like(actual, expected)
    for a, b in zip(actual, expected, strict=True):
        scale = np.abs(np.asarray(b, float)).max(initial=0)
        assert_allclose(a, b, rtol=0, atol=tol * (scale or 1), equal_nan=False)


def _leaves_like(actual, expected):
    return jax.tree.structure(actual).flatten_up_to(expected)


def parameters(mixture):
    return mixture.weights, mixture.means, mixture.covariances


def covariance(rng, d):
    root = rng.standard_normal((d, d))
    return root @ root.T / d + 0.5 * np.eye(d)


def gaussian(storage="full", d=4, seed=0):
    """A Gaussian, and its mean and covariance as NumPy built them."""
    rng = np.random.default_rng(seed)
    mean, variances, factors = (
        rng.standard_normal(d),
        rng.uniform(0.5, 2, d),
        rng.standard_normal((d, 2)),
    )
    if storage == "full":
        matrix = covariance(rng, d)
        return gj.Gaussian.from_covariance(mean, matrix), mean, matrix
    if storage == "diag":
        return gj.Gaussian.from_variance(mean, variances), mean, np.diag(variances)
    if storage == "scalar":
        return gj.Gaussian.from_variance(mean, variances[0]), mean, variances[0] * np.eye(d)
    return (
        gj.Gaussian.from_factors(mean, factors, variances),
        mean,
        factors @ factors.T + np.diag(variances),
    )


def mixture(storage="full", d=4):
    return gj.Mixture.from_components(
        [0.5, 0.3, 0.2], [gaussian(storage, d, s)[0] for s in range(3)]
    )


def blobs(seed=0, centres=CENTRES, sizes=(300, 300, 300)):
    """Rows of unit clusters, and the cluster of each."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return centres[groups] + rng.standard_normal((len(groups), centres.shape[1])), groups


def overlapping(seed=0, n=240, d=3):
    """Two correlated clusters that share some rows, and the cluster of each row."""
    rng = np.random.default_rng(seed)
    groups = (np.arange(n) % 5 < 2).astype(int)
    roots = np.stack([np.linalg.cholesky(covariance(rng, d)) for _ in range(2)])
    roots *= np.array([1.0, 0.6])[:, None, None] * np.linspace(0.7, 1.6, d)[:, None]
    noise = np.einsum("nij,nj->ni", roots[groups], rng.standard_normal((n, d)))
    return 2.2 * groups[:, None] + noise, groups


def from_labels(x, labels, covariance="full"):
    """The M-step on hard labels, with the statistics taken by NumPy."""
    parts = [x[labels == k] for k in range(labels.max() + 1)]
    scatters = [(p - p.mean(0)).T @ (p - p.mean(0)) for p in parts]
    arrays = ([float(len(p)) for p in parts], [p.mean(0) for p in parts], scatters)
    seen = gj.Statistics(*(jax.numpy.asarray(np.array(a)) for a in arrays))
    return gj.m_step(seen, covariance=covariance)


def log_joint(model, x):
    """SciPy's ln p(x, z), (N, K)."""
    weights, means, covariances = (np.asarray(p, float) for p in parameters(model))
    each = [multivariate_normal(m, c).logpdf(x) for m, c in zip(means, covariances, strict=True)]
    return np.log(weights) + np.reshape(each, (len(weights), -1)).T


def log_likelihood(model, x):
    return logsumexp(log_joint(model, x), axis=1).sum()


def conditional(mean, matrix, given, values):
    """The conditional mean and covariance, as the textbook writes them."""
    given = np.asarray(given) % len(mean)
    kept = np.setdiff1d(np.arange(len(mean)), given)
    gain = np.linalg.solve(matrix[np.ix_(given, given)], matrix[np.ix_(given, kept)]).T
    rest = matrix[np.ix_(kept, kept)] - gain @ matrix[np.ix_(given, kept)]
    return mean[kept] + gain @ (values - mean[given]), rest


def scratch_bytes(function, *arguments):
    """The working memory that the compiler plans, which needs no run."""
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)
