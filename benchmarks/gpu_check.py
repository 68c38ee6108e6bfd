"""Accuracy and speed on a GPU, offline and in under 8 minutes: `make gpu-check`.

It fails if JAX has fallen back to the CPU. With JAX_PLATFORMS=cpu it rehearses, on fewer rows.
"""

import os
import sys
import time

import numpy as np

from benchmarks import harness, libraries
from benchmarks.cases import make_problem

# In standard deviations, and in nats. TF32 or bfloat16 products would miss it.
TOLERANCE = 1e-3
BUDGET_SECONDS, STEPS = 450, 10

ON_CPU = os.environ.get("JAX_PLATFORMS") == "cpu"

# Each holds several times more than a card's cache.
SHAPES = [(20_000_000, 2, 8, "full"), (2_000_000, 32, 32, "full"), (1_000_000, 128, 256, "diag")]


def problem(n, *rest):
    return make_problem(n // 100 if ON_CPU else n, *rest)


def reference_step(x, weights, means, covariances):
    """The log-density of each row, its gradient by the row, and the means and covariances after."""
    precisions, gaps = np.linalg.inv(covariances), means[:, None] - x
    pulls = gaps @ precisions
    constants = np.log(weights) - np.linalg.slogdet(2 * np.pi * covariances)[1] / 2
    joint = constants[:, None] - (pulls * gaps).sum(2) / 2
    r = np.exp(joint - (log_prob := np.logaddexp.reduce(joint)))
    covariances = np.stack([np.cov(x.T, aweights=row, bias=True) for row in r])
    return log_prob, (r[..., None] * pulls).sum(0), r @ x / r.sum(1)[:, None], covariances


def accuracy():
    """One step and one gradient in float32, against NumPy in float64."""
    import jax

    import gaussjax as gj

    gradient, rows = jax.jit(jax.grad(lambda x, m: m.log_prob(x).sum())), []
    for d, kind, separation, offset in [
        (2, "full", 3, 0),
        (2, "full", 1e5, 0),
        (32, "diag", 3, 0),
        (32, "full", 0.5, 0),
        (32, "full", 3, 1e4),
        (32, "full", 1e5, 0),
    ]:
        p = make_problem(20_000, d, 8, kind, separation)
        x, means = p.x + np.float32(offset), p.means + np.float32(offset)
        m = gj.Mixture.from_covariances(p.weights, means, p.covariances, kind)
        wide = (np.asarray(a, np.float64) for a in (x, m.weights, m.means, m.covariances))
        log_prob, slope, means, covariances = reference_step(*wide)
        stepped, rounding = gj.run_em(m, x, 1).mixture, np.spacing(abs(means).astype(np.float32))
        errors = {
            "log_prob": abs(np.asarray(m.log_prob(x)) - log_prob),
            "gradient": abs(np.asarray(gradient(x, m)) - slope),
            "means": (abs(np.asarray(stepped.means) - means) - rounding).clip(0),
            "covariances": abs(
                np.asarray(stepped.covariances) - covariances * (np.eye(d) if kind == "diag" else 1)
            ),
        }
        errors = {name: float(error.max()) for name, error in errors.items()}
        case = f"D = {d}, {kind}, separation {separation:g}, offset {offset:g}"
        rows.append({"case": case, **errors, "holds": max(errors.values()) < TOLERANCE})
    return rows


def awkward():
    """Default fits of three clear clusters, whose third column is of each awkward kind."""
    import jax

    import gaussjax as gj

    rng = np.random.default_rng(0)
    labels, (a, b, c) = rng.integers(3, size=30_000), rng.standard_normal((3, 30_000))
    a += 14 * labels
    tables = {
        "mixed units": (1e-6 * a, 1e6 * b, c),
        "an offset of 1e5": (a + 1e5, b, c),
        "a constant column": (a, b, 0 * c),
        "a near copy": (a, b, b + 1e-3 * c),
        "a rare flag": (a, b, c > 2),
        "gaps": (a, b, np.where(c > 1, np.nan, b + c)),
    }
    rows = []
    for name, columns in tables.items():
        fit = gj.fit(jax.random.key(0), x := np.stack(columns, 1), 3)
        wrong = int((np.asarray(fit.mixture.predict(x)) != labels).sum())
        rows.append({"case": name, "mislabelled": wrong, "holds": bool(fit.converged) > wrong})
    return rows


def roofline():
    """The device's rate for float32 products at full precision, and its memory's."""
    import jax
    import jax.numpy as jnp

    size, floats = (2048, 1 << 26) if ON_CPU else (8192, 1 << 29)
    square = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    product, copy = harness.best_of(
        harness.awaited(square, jnp.ones((size, size))),
        harness.awaited(jax.jit(jnp.negative), jnp.ones(floats)),
        least_seconds=1,
    )
    return {"GFLOP/s": 2 * size**3 / product / 1e9, "GB/s": 8 * floats / copy / 1e9}


def ours(shape, roof):
    import jax

    import gaussjax as gj

    p = problem(*shape)
    (n, d), k, x, m = p.x.shape, shape[2], jax.device_put(p.x), p.start()
    jobs = {
        "step, ms": harness.awaited(gj.run_em, m, x, STEPS),
        "step in jit, ms": harness.awaited(jax.jit(gj.run_em), m, x, STEPS),
        "log_prob, ms": harness.awaited(m.log_prob, x),
        "fit, ms": harness.awaited(gj.fit, jax.random.key(0), x, k, covariance=p.covariance),
    }
    row = {"N, D, K": str((n, d, k))}
    for name, job in jobs.items():
        best = harness.best_of(job, rounds=2, least_seconds=0)[0]
        row[name] = 1e3 * best / (STEPS if "step" in name else 1)
    # A step must read the rows, and a dense one must make two products.
    features = (d + 1) * (d + 2) // 2 if p.covariance == "full" else 2 * d + 1
    least = max(4 * n * k * features / roof["GFLOP/s"], p.x.nbytes / roof["GB/s"]) / 1e6
    return [row | {"share of the roofline": least / row["step, ms"]}]


def batch():
    import jax

    import gaussjax as gj

    x = jax.device_put(problem(4_000_000, 2, 3, "full").x.reshape(-1, 400, 2))
    fits = harness.awaited(jax.jit(jax.vmap(lambda x: gj.fit(jax.random.key(0), x, 3))), x)
    return [{"fits of 400 rows": len(x), "s": harness.best_of(fits, rounds=2, least_seconds=0)[0]}]


def peer(library, shape):
    run = libraries.LIBRARIES[library](p := problem(*shape))
    one, few = harness.best_of(lambda: run(1), lambda: run(3), rounds=2, least_seconds=0)
    return [{"N, D, K": str((*p.x.shape, shape[2])), "step, ms": 1e3 * (few - one) / 2}]


def main():
    deadline, facts = time.time() + BUDGET_SECONDS, harness.isolated("harness", "describe_machine")
    if "failure" in facts or (facts["device"].startswith("cpu") and not ON_CPU):
        return f"JAX found no accelerator: {facts}. To rehearse, set JAX_PLATFORMS=cpu."
    os.environ["SCIPY_ARRAY_API"] = "1"
    roof, faults = harness.isolated("gpu_check", "roofline", timeout=60), []
    harness.report("gpu_roofline", [facts | roof])
    stages = [("accuracy",), ("awkward",), *(("ours", shape, roof) for shape in SHAPES), ("batch",)]
    stages += [("peer", name, shape) for shape in SHAPES for name in ("pytorch", "array_api")]
    for number, (stage, *arguments) in enumerate(stages):
        name = f"gpu_{number}_{arguments[0] if stage == 'peer' else stage}"
        left = int(min(max(deadline - time.time(), 1), 30 if stage == "peer" else 100))
        rows = harness.isolated("gpu_check", stage, *arguments, timeout=left)
        rows = [rows | {"holds": stage == "peer"}] if "failure" in rows else rows
        harness.report(name, rows)
        faults += [name] * (not all(row.get("holds", True) for row in rows))
    return f"These failed: {', '.join(faults)}" if faults else 0


if __name__ == "__main__":
    sys.exit(main())
