"""How time and memory grow, and what the largest and the smallest jobs cost."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import gaussjax as gj
from benchmarks import harness
from benchmarks.cases import make_problem
from benchmarks.harness import awaited, best_of, peak_megabytes, scratch_megabytes, seconds
from benchmarks.libraries import sklearn_estimator

KEY = jax.random.key(0)


def step_time(start, x, steps=8, **options):
    run = lambda n: awaited(gj.run_em, start, jax.device_put(x), n, **options)
    run(1)()
    few, many = best_of(run(1), run(1 + steps))
    return (many - few) / steps


def growth():
    rows = []
    for n, k in [(100_000, 16), (1_000_000, 16), (100_000, 64), (100_000, 128), (100_000, 256)]:
        p = make_problem(n, 16, k, "full")
        scratch = scratch_megabytes(gj.run_em, p.start(), p.x)
        rows.append(
            {"N": n, "K": k, "step, ms": 1e3 * step_time(p.start(), p.x), "scratch, MB": scratch}
        )
    return rows


def many_small_fits(n_fits=10_000, steps=20):
    """The same steps from the same start. scikit-learn's time is that of 300 fits, scaled up."""
    p = make_problem(400 * n_fits, 2, 3, "full")
    data, start = p.x.reshape(n_fits, 400, 2), p.start()
    theirs = sklearn_estimator(p, steps)
    one, on_device = lambda x: gj.run_em(start, x, steps).log_likelihood, jax.device_put(data)
    ours = awaited(jax.jit(jax.vmap(one)), on_device)
    np.testing.assert_allclose(ours()[0], 400 * theirs.fit(data[0]).score(data[0]), 1e-4)
    loop, time = best_of(lambda: [theirs.fit(x) for x in data[:300]], ours)
    loop *= n_fits / 300
    return [{"s": time, "scikit-learn, s": loop, "times faster": loop / time}]


def ragged_fits(n_fits=5000):
    """Default fits of 200 to 4,000 rows each, with D = 8 and K = 4, in one call."""
    rng = np.random.default_rng(0)
    data = make_problem(200_000, 8, 4, "full").x[
        rng.integers(200_000, size=(n_fits, 4000), dtype=np.int32)
    ]
    weights = np.arange(4000) < rng.integers(200, 4001, (n_fits, 1))
    one = lambda a: gj.fit(a[0], a[1], 4, sample_weight=a[2])
    arguments = (jax.random.split(KEY, n_fits), data, weights)
    program = jax.jit(jax.vmap(one)).lower(arguments).compile()
    fits = []
    time = seconds(lambda: fits.append(awaited(program, arguments)()))
    return [
        {
            "s": time,
            "converged": int(fits[0].converged.sum()),
            "data, MB": data.nbytes / 1e6,
            "peak, MB": peak_megabytes(),
            "scratch, MB": program.memory_analysis().temp_size_in_bytes / 1e6,
        }
    ]


def default_cost():
    """The default search beside a single k-means start."""
    rows = []
    for shape in [(200_000, 8, 4), (1_000_000, 2, 4), (131_072, 16, 16)]:
        x, k = jax.device_put(make_problem(*shape, "full").x), shape[2]
        jobs = [awaited(gj.fit, KEY, x, k, **options) for options in ({}, {"n_init": 1})]
        for job in jobs:
            job()
        default, once = best_of(*jobs, rounds=2)
        rows.append(
            {
                "N, D, K": str(shape),
                "default, s": default,
                "n_init=1, s": once,
                "ratio": default / once,
            }
        )
    return rows


def stream(n=100_000_000):
    """`fit` on a memory map of 100 million rows of 8 columns."""
    block, rng = make_problem(1_000_000, 8, 4, "full").x, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows"
        with path.open("wb") as file:
            for _ in range(n // len(block)):
                (block + 0.1 * rng.standard_normal(block.shape, np.float32)).tofile(file)
        x, fits = np.memmap(path, np.float32, "r", shape=(n, 8)), []
        time = seconds(lambda: fits.append(gj.fit(KEY, x, 4)))
    status = gj.Status(int(fits[0].status)).name
    return [
        {
            "file, MB": x.nbytes / 1e6,
            "peak, MB": peak_megabytes(),
            "s": time,
            "steps": int(fits[0].n_iter),
            "status": status,
        }
    ]


def cold_start():
    """From a new process to the result, on iris."""
    from sklearn.datasets import load_iris

    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "iris.npy", load_iris().data)
        load = f"import numpy; x = numpy.load({str(path)!r}); "
        ours = load + "import jax, gaussjax; gaussjax.fit(jax.random.key(0), x, 3).status.item()"
        theirs = load + "from sklearn.mixture import GaussianMixture; GaussianMixture(3).fit(x)"
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        run = lambda code, extra: (
            lambda: subprocess.run(
                [sys.executable, "-c", code],
                env=os.environ | extra,
                check=True,
                capture_output=True,
            )
        )
        base, cold, cached = best_of(run(theirs, {}), run(ours, {}), run(ours, cache))
    return [
        {
            "scikit-learn, s": base,
            "gaussjax, s": cold,
            "ratio": cold / base,
            "with the cache, s": cached,
        }
    ]


def low_rank():
    rng, rows = np.random.default_rng(0), []
    for d in (1024, 4096):
        arrays = (
            rng.standard_normal((32, d)),
            rng.standard_normal((32, d, 16)) / 4,
            np.ones((32, d)),
        )
        m = gj.Mixture.from_factors(np.ones(32) / 32, *arrays)
        x = m.sample(KEY, 2048)
        rows.append(
            {
                "D": d,
                "step, s": step_time(m, x, 1),
                "scratch, MB": scratch_megabytes(gj.run_em, m, x),
            }
        )
    return rows


def noise():
    """One step of extreme deconvolution with full noise covariances, beside pygmmis."""
    import pygmmis

    jax.config.update("jax_enable_x64", True)
    rows = []
    for n, d, k in [(20_000, 2, 8), (20_000, 5, 8)]:
        p = make_problem(n, d, k, "full", 1.5)
        x, roots = p.x.astype(float), 0.3 * np.random.default_rng(0).standard_normal((n, d, d))
        covariances, found = roots @ roots.mT, []

        def theirs(steps, p=p, x=x, covariances=covariances, found=found):
            model = pygmmis.GMM(*p.means.shape)
            model.amp[:], model.mean[:], model.covar[:] = p.weights, p.means, p.covariances
            pygmmis.fit(
                model, x, covariances, init_method="none", tol=-np.inf, miniter=steps, maxiter=steps
            )
            found.append(model.mean)

        few, many = best_of(lambda f=theirs: f(1), lambda f=theirs: f(9), rounds=2)
        means = gj.run_em(p.start(), x, 1, noise=covariances).mixture.means
        ours, peer = step_time(p.start(), x, noise=jax.device_put(covariances)), (many - few) / 8
        rows.append(
            {
                "N, D, K": str((n, d, k)),
                "gaussjax, ms": 1e3 * ours,
                "pygmmis, ms": 1e3 * peer,
                "times faster": peer / ours,
                "difference": float(abs(means - found[0]).max()),
            }
        )
    return rows


def adaptation():
    """One MAP step of the means, for 64 speakers of 1,000 rows each, with K = 512 and D = 39."""
    p = make_problem(64_000, 39, 512, "diag", 1.0)
    options = {
        "prior": gj.MixturePrior.from_mixture(p.start()),
        "frozen": ("weights", "covariances"),
    }
    adapt = jax.jit(
        lambda data: jax.lax.map(lambda x: gj.em_step(p.start(), x, **options)[0].means, data)
    )
    job = awaited(adapt, p.x.reshape(64, 1000, 39))
    job()
    return [{"s": best_of(job)[0]}]


if __name__ == "__main__":
    sections = ["growth", "many_small_fits", "default_cost", "cold_start", "low_rank", "noise"]
    harness.run_sections("scale", [*sections, "adaptation", "stream", "ragged_fits"], sys.argv[1:])
