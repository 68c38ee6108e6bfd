"""Student-t mixtures and variational Bayes beside their peers, and what a background recovers."""

import sys
import warnings

import jax
import numpy as np
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score

import gaussjax as gj
from benchmarks import harness
from benchmarks.cases import make_problem
from benchmarks.harness import awaited, best_of
from gaussjax.sklearn import BayesianGaussianMixture

KEY = jax.random.key(0)
SHAPES = [(100_000, 2, 4), (100_000, 8, 8), (100_000, 32, 8)]


def step_ms(run, steps):
    """The time of a step, without the set-up."""
    run(1)
    few, many = best_of(lambda: run(1), lambda: run(1 + steps), rounds=2, least_seconds=1)
    return 1e3 * (many - few) / steps


def heavy_tailed(n, d, k):
    p, rng = make_problem(n, d, k, "full"), np.random.default_rng(1)
    centres = p.means[np.asarray(p.start().predict(p.x))]
    return p, centres + (p.x - centres) / np.sqrt(rng.chisquare(4, (n, 1)) / 4)


def student():
    """A step with ν learnt for each component, and each library's own limit on 5,000 rows."""
    from studenttmixture import EMStudentMixture

    rows = []
    for n, d, k in SHAPES:
        p, x = heavy_tailed(n, d, k)
        peer = EMStudentMixture(k, fixed_df=False, max_iter=2000, tol=1e-7)
        peer.fit(x[:5000])
        state = (peer.df_, peer.location_, peer.scale_cholesky_, peer.mix_weights_)

        def theirs(steps, x=x, peer=peer, state=state, room=np.empty((n, k))):  # noqa: B008
            for _ in range(steps):
                shares, weights, _ = peer.Estep(x, *state, room)
                peer.Mstep(x, shares, weights, peer.scale_, state[2], state[0].copy())

        start, narrow = p.start(), x.astype(np.float32)
        ours = lambda steps, a=(start, narrow): awaited(gj.run_em, *a, steps, family="student")()
        limit = gj.fit(KEY, x[:5000], k, family="student").log_likelihood / 5000
        row = {"N, D, K": str((n, d, k)), "ms": step_ms(ours, 20), "peer, ms": step_ms(theirs, 2)}
        row["times faster"] = row["peer, ms"] / row["ms"]
        rows.append(row | {"limit less peer's, a row": float(limit) - peer.score(x[:5000])})
    return rows


def variational():
    """A step through the two estimators, in float32 and from the same start."""
    warnings.simplefilter("ignore")
    rows = []
    for n, d, k in SHAPES:
        x, row = make_problem(n, d, k, "full").x, {"N, D, K": str((n, d, 2 * k))}
        for name, kind, steps in [
            ("ms", BayesianGaussianMixture, 30),
            ("peer, ms", mixture.BayesianGaussianMixture, 2),
        ]:
            model = kind(
                n_components=2 * k, init_params="kmeans", tol=0, max_iter=1, reg_covar=1e-6
            )
            model.set_params(warm_start=True, random_state=0).fit(x)
            row[name] = step_ms(lambda n, m=model, x=x: m.set_params(max_iter=n).fit(x), steps)
        rows.append(row | {"times faster": row["peer, ms"] / row["ms"]})
    return rows


def strays():
    """The worst of 10 seeds, for five clusters in 3,000 rows, with stray rows all around them."""
    rows = []
    for d, share in [(2, 0.02), (2, 0.1), (2, 0.3), (8, 0.02), (8, 0.3)]:
        found = {"Gaussian": [], "Student-t": [], "background": [], "error in the share": []}
        for seed in range(10):
            rng, n = np.random.default_rng(seed), round(3000 * (1 - share))
            labels, angles = rng.integers(5, size=n), np.arange(5) * 2 * np.pi / 5
            x = rng.standard_normal((n, d))
            x[:, :2] += 6 * np.c_[np.cos(angles), np.sin(angles)][labels]
            both = np.r_[x, rng.uniform(-40, 40, (3000 - n, d))]
            kinds = ({}, {"family": "student"}, {"background": True})
            for name, options in zip(found, kinds, strict=False):
                m = gj.fit(jax.random.key(seed), both, 5, **options).mixture
                found[name].append(adjusted_rand_score(labels, m.predict(x)))
            found["error in the share"].append(-abs(float(m.background_weight) - share))
        rows.append({"D": d, "share": share} | {k: abs(min(v)) for k, v in found.items()})
    return rows


def returns():
    """Held-out nats a row, over five folds of the share prices that matplotlib ships."""
    from matplotlib.cbook import get_sample_data

    monthly = np.genfromtxt(get_sample_data("Stocks.csv"), delimiter=",", skip_header=2)
    monthly = monthly[:, [1, 2, 3, 4, 8, 9]]
    prices = {
        "Google, daily": get_sample_data("goog.npz")["price_data"]["adj_close"][:, None],
        "six series, monthly": monthly[~np.isnan(monthly).any(1)],
    }
    rows = []
    for name, series in prices.items():
        x, row = np.diff(np.log(series), axis=0), {"data": name}
        folds = np.arange(len(x)) % 5
        for family in ("gaussian", "student"):

            def score(k, x=x, folds=folds, family=family):
                fits = [gj.fit(KEY, x[folds != i], k, family=family).mixture for i in range(5)]
                return sum(float(m.log_prob(x[folds == i]).sum()) for i, m in enumerate(fits))

            scores = [score(k) / len(x) for k in range(1, 6)]
            row[family] = f"{max(scores):.3f} (K = {np.argmax(scores) + 1})"
        rows.append(row)
    return rows


def level(n_tests=600):
    """How often the bootstrap test rejects a true null hypothesis at the 5% level."""
    rng, rows = np.random.default_rng(0), []
    draw = lambda k: rng.standard_normal(100) + 5 * rng.integers(k, size=100)
    for k in (1, 2):
        tests = (
            gj.likelihood_ratio_test(jax.random.key(seed), draw(k), k, n_replicates=19)
            for seed in range(n_tests)
        )
        rows.append({"K": k, "rejected": float(np.mean([t.p_value < 0.051 for t in tests]))})
    return rows


if __name__ == "__main__":
    sections = ["student", "variational", "strays", "returns", "level"]
    harness.run_sections("families", sections, sys.argv[1:])
