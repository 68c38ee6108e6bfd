"""What users call after a fit, in a plain call, beside the peer that has it: small and large."""

import itertools
import sys
import warnings

import jax
import numpy as np
from scipy import optimize, stats
from sklearn import datasets, discriminant_analysis, mixture

import gaussjax as gj
from benchmarks import harness
from benchmarks.cases import photographs, real_problem
from benchmarks.harness import awaited
from gaussjax.sklearn import GaussianMixture, MixtureClassifier, to_sklearn

KEY = jax.random.key(0)


def compare(task, ours, peer=None, theirs=None, agree=0):
    """`agree` is the relative difference that the two results may have, or 0 if they are unlike."""
    found = []
    first = harness.seconds(lambda: found.append(awaited(ours)()))
    row = {"task": task, "first call, s": first}
    row["ms"] = 1e3 * harness.best_of(awaited(ours), rounds=2, least_seconds=0.3)[0]
    if theirs is not None:
        slow = harness.seconds(lambda: found.append(theirs()))
        if agree:
            np.testing.assert_allclose(*found, agree, agree)
        best = slow if slow > 1 else harness.best_of(theirs, rounds=2, least_seconds=0.3)[0]
        row |= {"peer": peer, "peer, ms": 1e3 * best, "times faster": 1e3 * best / row["ms"]}
    return row


def random_mixture(k, d, seed=0):
    rng = np.random.default_rng(seed)
    roots, weights = rng.standard_normal((k, d, d)), rng.dirichlet(np.full(k, 5.0))
    arrays = weights, 2 * rng.standard_normal((k, d)), roots @ roots.mT / d + 0.3 * np.eye(d)
    return gj.Mixture.from_covariances(*arrays), arrays


def scoring():
    """On photographs, in float32."""

    def rows_for(n, d, k):
        p = real_problem(n, d, k, "full")
        x, m, size = p.x, p.start(), f"{n:,} x {d}, K = {k}"
        peer = to_sklearn(m)
        yield compare(
            f"log_prob, {size}",
            lambda: m.log_prob(x),
            "sklearn",
            lambda: peer.score_samples(x),
            0.01,
        )
        yield compare(f"predict, {size}", lambda: m.predict(x), "sklearn", lambda: peer.predict(x))
        shares = lambda: m.responsibilities(x)
        yield compare(f"responsibilities, {size}", shares, "sklearn", lambda: peer.predict_proba(x))

    shapes = [(500, 3, 4), (500_000, 3, 16), (50_000, 64, 16)]
    return [row for shape in shapes for row in rows_for(*shape)]


def fitting():
    """Twenty steps on photographs through each interface, and whole default fits."""
    warnings.simplefilter("ignore")

    def rows_for(n, d, k):
        p = real_problem(n, d, k, "full")
        x, m, size = p.x, p.start(), f"{n:,} x {d}, K = {k}"
        given = {"weights_init": p.weights / p.weights.sum(), "means_init": p.means}
        given |= {"precisions_init": np.asarray(m.components.precision, np.float64)}
        given |= {"tol": 0, "max_iter": 20, "reg_covar": p.ridge, "init_params": "random_from_data"}
        theirs = lambda: mixture.GaussianMixture(k, **given).fit(x)
        batches = lambda: np.array_split(x, 10)
        jobs = {
            "estimator": lambda: GaussianMixture(k, **given).fit(x).means_,
            "fit_stream": lambda: gj.fit_stream(KEY, batches, k, init=m, max_iter=20, tol=0),
            "optimize": lambda: gj.optimize(m, x + noise, max_iter=20, tol=0),
        }
        noise = np.random.default_rng(0).random(x.shape, np.float32)
        return [compare(f"{name}, {size}", job, "sklearn", theirs) for name, job in jobs.items()]

    rows = rows_for(2000, 3, 4) + rows_for(100_000, 16, 8)
    for name, x, k in [
        ("iris", datasets.load_iris().data, 3),
        ("pixels", photographs(10**5, 3), 8),
    ]:
        theirs = lambda x=x, k=k: mixture.GaussianMixture(k, random_state=0).fit(x)
        ours = lambda x=x, k=k: gj.fit(KEY, x, k)
        rows.append(compare(f"default fit, {name}, K = {k}", ours, "sklearn", theirs))
    return rows


def tails():
    """In float64, as are the sections below."""
    jax.config.update("jax_enable_x64", True)
    m, (weights, means, variances) = random_mixture(5, 1)
    laws = [
        stats.Normal(mu=a, sigma=b**0.5) for a, b in zip(means.flat, variances.flat, strict=True)
    ]
    peer = stats.Mixture(laws, weights=weights)

    def rows_for(n):
        x, p = np.linspace(-9, 9, n), np.linspace(0.001, 0.999, n)
        yield compare(f"cdf, {n:,} values", lambda: m.cdf(x), "SciPy", lambda: peer.cdf(x), 1e-9)
        quantiles = lambda: m.quantile(p)
        yield compare(f"quantile, {n:,} values", quantiles, "SciPy", lambda: peer.icdf(p), 1e-9)

    entropy = compare("entropy", lambda: m.entropy(KEY).value, "SciPy", peer.entropy, 0.02)
    return [*rows_for(10), *rows_for(100_000), entropy]


def comparing():
    import ot.gmm

    jax.config.update("jax_enable_x64", True)

    def rows_for(k, d):
        (p, a), (q, b), size = random_mixture(k, d), random_mixture(k, d, 1), f"K = {k}, D = {d}"
        laws = [list(map(stats.multivariate_normal, *own[1:])) for own in (a, b)]
        first, second = to_sklearn(p), to_sklearn(q)
        pot = lambda: ot.gmm.gmm_ot_loss(a[1], b[1], a[2], b[2], a[0], b[0]) ** 0.5

        def overlaps(a, b):
            pairs = itertools.product(zip(*a[1:], strict=True), zip(*b[1:], strict=True))
            logs = [stats.multivariate_normal.logpdf(m, n, s + t) for (m, s), (n, t) in pairs]
            return np.reshape(logs, (k, k))

        def kl():
            x = first.sample(16_384)[0]
            return (first.score_samples(x) - second.score_samples(x)).mean()

        def modes():
            logs = lambda x: np.log(a[0]) + [law.logpdf(x) for law in laws[0]]
            depth = lambda x: -np.logaddexp.reduce(logs(x))
            return [optimize.minimize(depth, mean).x for mean in a[1]]

        integral = lambda a, b: a[0] @ np.exp(overlaps(a, b)) @ b[0]
        l2 = lambda: (integral(a, a) + integral(b, b) - 2 * integral(a, b)) ** 0.5
        order = lambda: b[1][optimize.linear_sum_assignment(-overlaps(a, b))[1]]
        return [
            compare(f"wasserstein, {size}", lambda: gj.wasserstein(p, q), "POT", pot, 1e-6),
            compare(f"kl, {size}", lambda: gj.kl_divergence(p, q, key=KEY)[0], "sklearn", kl, 0.1),
            compare(f"l2_distance, {size}", lambda: gj.l2_distance(p, q), "SciPy", l2, 1e-9),
            compare(f"align, {size}", lambda: gj.align(q, p).means, "SciPy", order, 1e-9),
            compare(f"modes, {size}", p.modes, "SciPy", modes),
            compare(f"product, {size}", lambda: gj.product(p, q)),
            compare(f"reduce to 2, {size}", lambda: p.reduce(2)),
        ]

    return rows_for(3, 2) + rows_for(48, 16)


def classifying():
    """scikit-learn's quadratic discriminant has one Gaussian a class, and needs its ridge tuned."""
    from sklearn.model_selection import GridSearchCV, train_test_split

    warnings.simplefilter("ignore")

    def rows_for(name):
        data = getattr(datasets, f"load_{name}")(return_X_y=True)
        x, held, y, truth = train_test_split(*data, random_state=1)
        ours, qda = (
            MixtureClassifier(random_state=0),
            discriminant_analysis.QuadraticDiscriminantAnalysis(),
        )
        peer = GridSearchCV(qda, {"reg_param": np.geomspace(1e-4, 0.9, 9)}, cv=3)
        fit = compare(f"fit, {name}", lambda: ours.fit(x, y), "sklearn", lambda: peer.fit(x, y))
        yield fit | {"score": ours.score(held, truth), "peer's score": peer.score(held, truth)}
        predict = lambda: ours.predict(held)
        yield compare(f"predict, {name}", predict, "sklearn", lambda: peer.predict(held))

    return [*rows_for("iris"), *rows_for("digits")]


def batches():
    """A prediction interval for each row, a denoised row's covariance, and a step of online EM."""
    m, _ = random_mixture(5, 3)
    step = jax.jit(gj.online_step)

    def rows_for(n):
        x, state = np.asarray(m.sample(KEY, n)), gj.online_init(m)
        given = m.condition([0, 1], x[:, :2])
        yield compare(f"log_prob of a batch, {n:,}", lambda: given.log_prob(x[:, 2:]))
        yield compare(f"interval of a batch, {n:,}", lambda: given.quantile([0.05, 0.95]))
        yield compare(f"posterior, {n:,}", lambda: m.posterior(x, noise=0.1).covariance)
        yield compare(f"online_step in jit, {n:,}", lambda: step(state, x, 0.01))

    return [*rows_for(100), *rows_for(100_000)]


if __name__ == "__main__":
    sections = ["scoring", "fitting", "tails", "comparing", "classifying", "batches"]
    harness.run_sections("queries", sections, sys.argv[1:])
