"""Time per EM step beside the peers: `make bench`."""

import argparse
import importlib.util
import sys

from benchmarks import harness
from benchmarks.libraries import LIBRARIES, PEERS, make_problem

SHAPES = [
    (524_288, 2, 8, "full"),
    (131_072, 16, 16, "full"),
    (32_768, 64, 32, "full"),
    (32_768, 64, 128, "diag"),
]
FEW, MANY = 1, 9  # A step's time is the difference of two runs, so set-up counts against no one.
AGREEMENT = 1e-4


def measure(library, shape, separation):
    run = LIBRARIES[library](make_problem(*shape, separation))
    first = harness.seconds(lambda: run(FEW))
    log_likelihood = float(run(MANY)())
    few, many = harness.best_of(lambda: run(FEW), lambda: run(MANY), least_seconds=6)
    return {
        "step, ms": 1e3 * (many - few) / (MANY - FEW),
        "compile, s": max(first - few, 0.0),
        "peak, MB": round(harness.peak_megabytes()),
        "log-likelihood": log_likelihood,
    }


def machine():
    import jax
    import jax.numpy as jnp

    size = 2048 if jax.default_backend() == "cpu" else 8192
    square = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    (best,) = harness.best_of(harness.awaited(square, jnp.ones((size, size))))
    return harness.describe_machine() | {"GFLOP/s": 2 * size**3 / best / 1e9}


def operations(n, d, k, covariance):
    """Those of the two products that no EM step can do without."""
    features = (d + 1) * (d + 2) // 2 if covariance == "full" else 2 * d + 1
    return 4 * n * k * features


def draw(rows, device):
    import matplotlib.pyplot as plt

    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    figure, axes = plt.subplots(
        1,
        len(shapes),
        figsize=(3.2 * len(shapes), 2.6),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for ax, shape in zip(axes[0], shapes, strict=True):
        part = [row for row in rows if row["shape"] == shape][::-1]
        colours = ["C0" if row["library"] == "gaussjax" else "0.7" for row in part]
        bars = ax.barh(
            [r["library"] for r in part], [r.get("step, ms", 0) for r in part], color=colours
        )
        ax.bar_label(
            bars, [r.get("failure", "")[:20] or f"{r['step, ms']:.3g}" for r in part], padding=2
        )
        ax.margins(x=0.2)
        ax.set(title=shape, xlabel="ms per EM step")
    figure.suptitle(f"N, D, K and covariance, in float32 on {device}")
    figure.savefig(harness.OUT / "em.png", dpi=90)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=list(LIBRARIES))
    parser.add_argument("--timeout", type=int, default=90, help="seconds for each measurement")
    parser.add_argument(
        "--separation", type=float, default=3.0, help="of the clusters, in deviations"
    )
    options = parser.parse_args(arguments)
    facts, rows, sound = harness.isolated("em", "machine"), [], True
    for shape in SHAPES:
        ours, *peers = results = [
            {"shape": "{:,}, {}, {}, {}".format(*shape), "library": library}
            | harness.isolated(
                "em", "measure", library, shape, options.separation, timeout=options.timeout
            )
            for library in ["gaussjax", *options.peers]
        ]
        rows += results
        if "failure" in ours:
            sound = False
            continue
        ours["share of rate"] = operations(*shape) / ours["step, ms"] / 1e6 / facts["GFLOP/s"]
        for peer in (peer for peer in peers if "failure" not in peer):
            peer["times slower"] = peer["step, ms"] / ours["step, ms"]
            peer["agrees"] = abs(peer["log-likelihood"] / ours["log-likelihood"] - 1) < AGREEMENT
            sound &= peer["agrees"]
    harness.report("em", rows, **facts)
    if importlib.util.find_spec("matplotlib"):
        draw(rows, f"{facts['device']}, {facts['host']}")
    return 0 if sound else "gaussjax failed, or its log-likelihood differs from a peer's."


if __name__ == "__main__":
    sys.exit(main())
