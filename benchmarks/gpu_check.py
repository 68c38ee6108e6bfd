"""Checks float32 on whatever device JAX finds against NumPy in float64: `make gpu-check`."""

import sys

import numpy as np

from benchmarks import em, harness
from benchmarks.libraries import make_problem

# In standard deviations, and in nats. TF32 or bfloat16 products would miss it.
TOLERANCE = 1e-3


def reference_step(x, weights, means, covariances):
    """The log-density of each row, and the model after one EM step."""
    joint = np.empty((len(weights), len(x)))
    for k, factor in enumerate(np.linalg.cholesky(covariances)):
        distance = (np.linalg.solve(factor, (x - means[k]).T) ** 2).sum(0)
        joint[k] = (
            np.log(weights[k]) - distance / 2 - np.log(np.sqrt(2 * np.pi) * np.diag(factor)).sum()
        )
    log_prob = np.logaddexp.reduce(joint)
    r = np.exp(joint - log_prob)
    covariances = np.stack([np.cov(x.T, aweights=row, bias=True) for row in r])
    return log_prob, (r.mean(1), r @ x / r.sum(1)[:, None], covariances)


def accuracy(n=20_000):
    import gaussjax as gj

    rows = []
    cases = [
        (2, "full", 3, 0),
        (32, "full", 3, 0),
        (32, "diag", 3, 0),
        (8, "full", 3, 1e4),
        (8, "full", 1e5, 0),
    ]
    for d, kind, separation, offset in cases:
        p = make_problem(n, d, 8, kind, separation)
        x, means = p.x + np.float32(offset), p.means + np.float32(offset)
        start = gj.Mixture.from_covariances(p.weights, means, p.covariances, kind)
        wide = [
            np.asarray(a, np.float64) for a in (x, start.weights, start.means, start.covariances)
        ]
        log_prob, (_, means, covariances) = reference_step(*wide)
        stepped = gj.run_em(start, x, max_iter=1).mixture
        rounding = np.spacing(np.abs(means).astype(np.float32))
        errors = {
            "log_prob": np.abs(np.asarray(start.log_prob(x)) - log_prob),
            "means": (np.abs(np.asarray(stepped.means) - means) - rounding).clip(0),
            "covariances": np.abs(
                np.asarray(stepped.covariances) - covariances * (np.eye(d) if kind == "diag" else 1)
            ),
        }
        errors = {name: float(error.max()) for name, error in errors.items()}
        holds = all(error < TOLERANCE for error in errors.values())
        rows.append(
            {
                "case": f"D = {d}, {kind}, separation {separation:g}, offset {offset:g}",
                **errors,
                "holds": holds,
            }
        )
    return rows


if __name__ == "__main__":
    rows = harness.isolated("gpu_check", "accuracy")
    if "failure" in rows:
        sys.exit(rows["failure"])
    harness.report("accuracy", rows, **harness.isolated("harness", "describe_machine"))
    if not all(row["holds"] for row in rows):
        sys.exit("float32 on this device does not match the float64 reference.")
    sys.exit(em.main(["--peers", "gmmx", "pytorch", "--timeout", "60"]))
