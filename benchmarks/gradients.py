"""What gradients cost: optimisers against EM, and the implicit derivative against unrolling."""

import sys

import jax
import numpy as np
import optax
from sklearn import datasets
from sklearn.cluster import KMeans

import gaussjax as gj
from benchmarks import harness
from benchmarks.cases import make_problem
from benchmarks.harness import awaited, best_of, scratch_megabytes
from gaussjax.data.rows import Rows
from gaussjax.gradient.optimize import likelihood


def problem(*shape, separation=3.0):
    p = make_problem(*shape, "full", separation)
    return gj.Mixture.from_covariances(p.weights, p.means, p.covariances), jax.device_put(p.x)


def counting(optimizer, counter):
    """`optimizer`, with each evaluation that its line search makes added to `counter`."""

    def update(*arguments, **options):
        updates, state = optimizer.update(*arguments, **options)
        jax.debug.callback(counter.append, optax.tree.get(state, "num_linesearch_steps"))
        return updates, state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def optimisers():
    """Passes and time until the log-likelihood is within 0.01 of EM's limit, from k-means."""
    photo = datasets.load_sample_image("china.jpg").reshape(-1, 3)[::32]
    data = {
        "iris": (datasets.load_iris().data, 3),
        "wine": (datasets.load_wine().data, 3),
        "breast cancer": (datasets.load_breast_cancer().data[:, :10], 2),
        "pixel colours": (photo + np.random.default_rng(0).random(photo.shape), 4),
    }
    jax.config.update("jax_enable_x64", True)  # float32 cannot resolve 0.01 in 8,540 rows.
    rows, adam, lbfgs = [], optax.adam(0.03), optax.lbfgs(memory_size=20)
    for name, (x, k) in data.items():
        labels = KMeans(k, random_state=0).fit_predict(x / x.std(0))
        parts = [gj.mle(x, sample_weight=labels == j) for j in range(k)]
        start, x = (
            gj.Mixture.from_components(np.bincount(labels) / len(x), parts),
            jax.device_put(x),
        )
        methods = {
            "EM": lambda n, start=start, x=x: gj.run_em(start, x, n),
            "Accelerated EM": lambda n, start=start, x=x: gj.run_em(start, x, n, accelerate=True),
            "L-BFGS": lambda n, start=start, x=x: gj.optimize(start, x, lbfgs, max_iter=n),
            "Adam": lambda n, start=start, x=x: gj.optimize(start, x, adam, max_iter=n),
        }
        goal, row = (
            methods["EM"](1000).log_likelihood - 0.01,
            {"data": f"{name}, {x.shape}, K = {k}"},
        )
        for method, run in methods.items():
            low, high = 0, 1024
            if (short := goal - run(high).log_likelihood) > 0:
                row[method] = f"{short:.2g} short"
                continue
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if run(middle).log_likelihood >= goal else (middle, high)
            passes = [high]
            if method == "L-BFGS":
                passes = []
                awaited(
                    gj.optimize,
                    start,
                    x,
                    counting(lbfgs, passes),
                    max_iter=high - 1,
                )()
            (time,) = best_of(awaited(run, high), least_seconds=0.3)
            row[method] = f"{sum(map(int, passes))} passes, {1e3 * time:.3g} ms"
        rows.append(row)
    return rows


def gradient_cost():
    """The full-batch gradient that `optimize` uses, beside one EM step."""
    rows = []
    for shape in [(524_288, 2, 8), (131_072, 16, 16), (32_768, 64, 32)]:
        m, x = problem(*shape)
        gradient = jax.jit(
            jax.value_and_grad(lambda raw, x: likelihood(gj.constrain(raw), Rows(x)))
        )
        step = jax.jit(lambda m, x: gj.em_step(m, x)[0])
        ours, em = best_of(awaited(gradient, gj.unconstrain(m), x), awaited(step, m, x))
        rows.append({"N, D, K": str(shape), "gradient, ms": 1e3 * ours, "em_step, ms": 1e3 * em})
    return rows


def log_prob_memory():
    """Scratch memory for the gradient of a summed `log_prob`, at K = 512 and D = 64."""
    m, _ = problem(512, 64, 512)
    gradient = jax.grad(lambda m, x: m.log_prob(x).sum())
    like = lambda n: jax.ShapeDtypeStruct((n, 64), np.float32)
    return [
        {"N": n, "scratch, MB": scratch_megabytes(gradient, m, like(n))}
        for n in (10**4, 10**5, 10**6)
    ]


def through_a_fit():
    """The gradient of 100 steps' result with respect to the data."""
    rows = []
    for shape in [(20_000, 8, 4), (20_000, 32, 8)]:
        m, x = problem(*shape, separation=3.0 / shape[1] ** 0.5)

        def scanned(x, m=m):
            return jax.lax.scan(lambda m, _: (gj.em_step(m, x)[0], None), m, length=100)[0]

        ways = {"implicit": lambda x, m=m: gj.run_em(m, x, 100).mixture, "unrolled": scanned}
        ways = {
            name: jax.jit(jax.grad(lambda x, f=f: (f(x).means ** 2).sum()))
            for name, f in ways.items()
        }
        ways = {name: gradient.lower(x).compile() for name, gradient in ways.items()}
        row, times = (
            {"N, D, K": str(shape)},
            best_of(*(awaited(g, x) for g in ways.values()), rounds=2),
        )
        for (name, gradient), time in zip(ways.items(), times, strict=True):
            row |= {
                f"{name}, ms": 1e3 * time,
                f"{name}, MB": gradient.memory_analysis().temp_size_in_bytes / 1e6,
            }
        a, b = (gradient(x) for gradient in ways.values())
        rows.append(row | {"difference": float(abs(a - b).max() / abs(b).max())})
    return rows


if __name__ == "__main__":
    sections = ["optimisers", "gradient_cost", "log_prob_memory", "through_a_fit"]
    harness.run_sections("gradients", sections, sys.argv[1:])
