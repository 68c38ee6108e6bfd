"""The data that the benchmarks time: photographs that scikit-learn ships, and made-up clusters."""

import warnings
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Problem:
    """Rows in float32, and a start."""

    x: np.ndarray
    covariance: str
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray  # (K, D, D) if full, (K, D) if diagonal
    ridge: float = 0.0

    def start(self):
        import gaussjax as gj

        arrays = (self.weights, self.means, self.covariances)
        return gj.Mixture.from_covariances(*arrays, self.covariance)


def make_problem(n, d, k, covariance, separation=3.0):
    """K clusters, and a start that is off by half a deviation.

    Along each axis the centres have a spread of `separation` deviations.
    """
    rng = np.random.default_rng(0)
    centres = separation * rng.standard_normal((k, d))
    labels = rng.integers(k, size=n)
    x = centres[labels] + rng.uniform(0.7, 1.4, (k, d))[labels] * rng.standard_normal((n, d))
    means = centres + 0.5 * rng.standard_normal((k, d))
    covariances = np.tile(np.eye(d), (k, 1, 1)) if covariance == "full" else np.ones((k, d))
    arrays = [a.astype(np.float32) for a in (x, np.full(k, 1 / k), means, covariances)]
    return Problem(arrays[0], covariance, *arrays[1:])


def photographs(n, d):
    """Pixels if D is 3, and otherwise square grey patches."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    images, side = np.stack(load_sample_images().images), round(d**0.5)
    if d == 3:
        return images.reshape(-1, 3)[:n].astype(np.float32)
    cut = lambda grey: extract_patches_2d(grey, (side, side), max_patches=n // 2, random_state=1)
    return np.concatenate([cut(grey) for grey in images.mean(3)]).reshape(n, d).astype(np.float32)


def real_problem(n, d, k, covariance):
    """The start is scikit-learn's after two steps on a sample. The ridge is that of rounding."""
    from sklearn.mixture import GaussianMixture

    x, ridge = photographs(n, d), 1 / 12
    model = GaussianMixture(
        k, covariance_type=covariance, reg_covar=ridge, max_iter=2, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit(x[:: max(n // 16_000, 1)].astype(np.float64))
    start = (a.astype(np.float32) for a in (model.weights_, model.means_, model.covariances_))
    return Problem(x, covariance, *start, ridge)


def overlapping(n, d, k, covariance):
    return make_problem(n, d, k, covariance, 3 / d**0.5)


def apart(n, d, k, covariance):
    return make_problem(n, d, k, covariance, 300 / d**0.5)


CASES = {
    "pixels": (real_problem, (546_560, 3, 16, "full")),
    "4x4 patches": (real_problem, (131_072, 16, 16, "full")),
    "8x8 patches": (real_problem, (65_536, 64, 32, "full")),
    "8x8 patches, diagonal": (real_problem, (65_536, 64, 256, "diag")),
    "apart, D = 2": (apart, (524_288, 2, 8, "full")),
    "apart, D = 16": (apart, (131_072, 16, 16, "full")),
    "overlapping, D = 2": (overlapping, (524_288, 2, 8, "full")),
    "overlapping, D = 16": (overlapping, (131_072, 16, 16, "full")),
    "overlapping, D = 64": (overlapping, (32_768, 64, 32, "full")),
    "overlapping, diagonal": (overlapping, (32_768, 64, 128, "diag")),
}
