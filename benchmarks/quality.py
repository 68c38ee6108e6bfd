"""What the default fit finds, beside scikit-learn's."""

import sys
import warnings

import jax
import numpy as np
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import train_test_split

import gaussjax as gj
from benchmarks import harness

# The last column of a table, as real ones have them.
QUIRKS = [
    lambda rng, x: rng.normal(size=len(x)),
    lambda rng, x: rng.random(len(x)) < 0.02,
    lambda rng, x: rng.geometric(0.5, len(x)),
    lambda rng, x: rng.choice([0.99, 1.49, 4.99], len(x), p=[0.6, 0.3, 0.1]),
    lambda rng, x: rng.normal(size=len(x)).clip(0, None),
    lambda rng, x: x[:, 0].round(2),
]


def table(seed):
    """2 to 8 clusters, at least 6 deviations apart, with 15 to 200 rows each in 3 to 30 columns."""
    rng = np.random.default_rng(seed)
    k, d = rng.integers(2, 9), rng.choice([2, 5, 11, 29])
    labels = rng.integers(k, size=k * rng.choice([15, 50, 200]))
    centres = rng.normal(size=(k, d))
    gaps = np.linalg.norm(centres[:, None] - centres, axis=2)[np.triu_indices(k, 1)]
    x = centres[labels] * rng.uniform(6, 10) / gaps.min()
    x += rng.uniform(0.6, 1.3, (k, d))[labels] * rng.normal(size=x.shape)
    return np.c_[x, QUIRKS[seed % len(QUIRKS)](rng, x)], labels, k


def tables(count=300):
    """Adjusted Rand indices. A table is lost or won by a margin of 0.15."""
    warnings.simplefilter("ignore")
    rows = []
    for kind in ("full", "diag", "tied"):
        scores = []
        for seed, (x, labels, k) in enumerate(map(table, range(count))):
            ours = gj.fit(jax.random.key(seed), x, k, covariance=kind).mixture.predict(x)
            theirs = GaussianMixture(k, covariance_type=kind, random_state=seed).fit_predict(x)
            scores.append([adjusted_rand_score(labels, found) for found in (ours, theirs)])
        ours, theirs = np.transpose(scores)
        counts = {
            "lost": int((ours < theirs - 0.15).sum()),
            "won": int((ours > theirs + 0.15).sum()),
        }
        priced = np.arange(count) % len(QUIRKS) == 3
        counts["lost with prices"] = int((priced & (ours < theirs - 0.15)).sum())
        means = {"mean": f"{ours.mean():.3f}", "scikit-learn's": f"{theirs.mean():.3f}"}
        rows.append({"covariance": kind} | counts | means)
    return rows


def many_clusters():
    """Clear clusters on a grid, in 100,000 rows: those with no component, and a warm fit's time."""
    rows = []
    for k, seeds in ((100, 5), (1000, 1)):
        centres, row = 10.0 * np.c_[np.divmod(np.arange(k), round(k**0.5))], {"K": k}
        fitters = {
            "gaussjax": lambda x, seed, k=k: gj.fit(jax.random.key(seed), x, k).mixture.means,
            "sklearn": lambda x, seed, k=k: GaussianMixture(k, random_state=seed).fit(x).means_,
        }
        for name, fit in fitters.items():
            missed, times = [], []
            for seed in range(seeds):
                rng, found = np.random.default_rng(seed), []
                x = centres[rng.integers(k, size=100_000)] + rng.standard_normal((100_000, 2))
                times.append(harness.seconds(lambda: found.append(np.asarray(fit(x, seed)))))  # noqa: B023
                missed.append(
                    int((np.linalg.norm(centres[:, None] - found[0], axis=2).min(1) > 2).sum())
                )
            row |= {f"{name} missed": str(missed), f"{name}, s": float(np.median(times))}
        rows.append(row)
    return rows


def shrinkage():
    """Held-out nats a row with prior="auto", less scikit-learn's at its best ridge in hindsight.

    That is the one ridge that is best over all the splits, or else the best for each split.
    """
    warnings.simplefilter("ignore")
    rows = []
    for name, k in (("digits", 10), ("wine", 3), ("breast_cancer", 2)):
        data, gains = getattr(datasets, f"load_{name}")().data, []
        for seed in range(32):
            x, held = train_test_split(data, random_state=seed)
            ours = gj.fit(jax.random.key(seed), x, k, prior="auto").mixture.log_prob(held).mean()
            ridges = (GaussianMixture(k, reg_covar=10.0**e, random_state=0) for e in range(-7, 1))
            gains.append([float(ours) - model.fit(x).score(held) for model in ridges])
        gains = np.array(gains)
        best = gains[:, gains.mean(0).argmin()]
        found = {"one ridge": best.mean(), "its error": best.std() / len(best) ** 0.5}
        rows.append({"data": name, "K": k} | found | {"for each split": gains.min(1).mean()})
    return rows


def acceleration():
    """Passes to the default tolerance, from the same start, for two clusters this far apart."""
    start = gj.Mixture.from_covariances([0.5, 0.5], [[-0.3, 0.1], [1.2, 0]], [np.eye(2)] * 2)
    rows = []
    for gap in (1.0, 1.6, 2.5, 4.0, 8.0):
        passes, gains = [], []
        for rng in map(np.random.default_rng, range(15)):
            x = rng.standard_normal((2000, 2)) + [gap, 0] * (rng.random((2000, 1)) < 0.4)
            plain, fast = (gj.run_em(start, x, 30_000, None, accelerate=a) for a in (False, True))
            passes.append([int(plain.n_iter), int(fast.n_iter)])
            gains.append(float(fast.log_likelihood - plain.log_likelihood))
        plain, fast = np.transpose(passes)
        rows.append(
            {
                "gap": gap,
                "plain": np.median(plain),
                "accelerated": np.median(fast),
                "least ratio": (plain / fast).min(),
                "ended lower": int((np.array(gains) < -0.01).sum()),
                "ended higher": int((np.array(gains) > 0.01).sum()),
            }
        )
    return rows


if __name__ == "__main__":
    sections = ["tables", "many_clusters", "shrinkage", "acceleration"]
    harness.run_sections("quality", sections, sys.argv[1:])
