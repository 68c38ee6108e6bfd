"""`log_prob` and conditioning beside SciPy, distrax and gmr, all in float64."""

import gmr
import jax
import numpy as np
from scipy import stats

import gaussjax as gj
from benchmarks import harness


def compare(task, jobs):
    """Times jobs that must all return the same array."""
    jobs = {name: lambda job=job: np.asarray(job()) for name, job in jobs.items()}
    ours, *theirs = (job() for job in jobs.values())
    for result in theirs:
        np.testing.assert_allclose(result, ours, rtol=1e-6, atol=1e-8)
    # Not in turns: the BLAS threads of one library would still be spinning during the next.
    times = [harness.best_of(job, least_seconds=0.7)[0] for job in jobs.values()]
    return {"task": task} | {f"{name}, ms": 1e3 * t for name, t in zip(jobs, times, strict=True)}


def rows_for(n, d, k):
    rng = np.random.default_rng(0)
    roots = rng.standard_normal((k, d, d))
    weights, means, covariances = (
        np.ones(k) / k,
        rng.standard_normal((k, d)),
        roots @ roots.mT / d + np.eye(d),
    )
    x, given = rng.standard_normal((n, d)), np.arange(d // 2)
    on_device, values = jax.device_put(x), x[:, given]
    m, their_m = (
        gj.Mixture.from_covariances(weights, means, covariances),
        gmr.GMM(k, weights, means, covariances),
    )
    g, their_g = m.component(0), gmr.MVN(means[0], covariances[0])
    frozen = [stats.multivariate_normal(*p) for p in zip(means, covariances, strict=True)]
    by_distrax = lambda model: jax.jit(gj.to_distrax(model).log_prob)
    distrax_g, distrax_m = by_distrax(g), by_distrax(m)
    our_g, our_m = jax.jit(g.log_prob), jax.jit(m.log_prob)
    means_given = jax.jit(lambda g, v: g.condition(given, v).mean)
    regress = jax.jit(lambda m, v: m.regress(given, v)[0])
    few, device_values = values[:2000], jax.device_put(values)
    tasks = {
        f"Gaussian log_prob, N = {n:,}, D = {d}": {
            "gaussjax": lambda: our_g(on_device),
            "SciPy": lambda: frozen[0].logpdf(x),
            "distrax": lambda: distrax_g(on_device),
            "gmr": lambda: np.log(their_g.to_probability_density(x)),
        },
        f"Mixture log_prob, N = {n:,}, D = {d}, K = {k}": {
            "gaussjax": lambda: our_m(on_device),
            "SciPy": lambda: np.logaddexp.reduce([f.logpdf(x) for f in frozen]) - np.log(k),
            "distrax": lambda: distrax_m(on_device),
            "gmr": lambda: np.log(their_m.to_probability_density(x)),
        },
        f"Gaussian condition, N = {n:,}, D = {d}": {
            "gaussjax": lambda: means_given(g, device_values),
            "gmr": lambda: their_g.predict(given, values)[0],
        },
        f"Mixture regression, N = 2,000, D = {d}, K = {k}": {
            "gaussjax": lambda: regress(m, few),
            "gmr": lambda: their_m.predict(given, few),
        },
    }
    return [compare(task, jobs) for task, jobs in tasks.items()]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    harness.report("algebra", rows_for(200_000, 4, 8) + rows_for(20_000, 64, 8))
