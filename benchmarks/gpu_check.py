"""Accuracy and speed on a GPU, offline and in under 8 minutes: `make gpu-check`.

The stages compile side by side, each in a process of its own, and then take turns to be timed.
It fails if JAX has fallen back to the CPU. With JAX_PLATFORMS=cpu it rehearses, on fewer rows.
"""

import contextlib
import fcntl
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import numpy as np

from benchmarks import gpu_accuracy, harness, libraries
from benchmarks.cases import make_problem, overlapping, real_problem

BUDGET_SECONDS, STAGE_SECONDS, STEPS = 450, 200, 20

PATIENCE = 100

PEERS = ["pytorch", "array_api"]
ON_CPU = os.environ.get("JAX_PLATFORMS") == "cpu"

# All but the pixels hold several times more than a card's cache.
CASES = {
    "pixels": (real_problem, 546_560, 3, 16, "full"),
    "8x8 patches": (real_problem, 524_288, 64, 64, "full"),
    "8x8 patches, diagonal": (real_problem, 524_288, 64, 256, "diag"),
    "narrow": (make_problem, 20_000_000, 2, 8, "full"),
    "full": (make_problem, 2_000_000, 32, 32, "full"),
    "overlapping": (overlapping, 2_000_000, 32, 32, "full"),
    "diagonal": (make_problem, 1_000_000, 128, 256, "diag"),
}


def problem(case):
    make, n, *rest = CASES[case]
    return make(n // 128 * 2 if ON_CPU else n, *rest)


@contextlib.contextmanager
def _locked(name, mode):
    harness.OUT.mkdir(exist_ok=True)
    with (harness.OUT / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, mode)
        yield


@contextlib.contextmanager
def device(alone=False):
    """The use of the device: shared with the other stages, or else while they all pause.

    A stage that is still compiling after `PATIENCE` seconds is not waited for.
    """
    with contextlib.ExitStack() as held:
        held.enter_context(
            _locked("timed", fcntl.LOCK_EX) if alone else _locked("any", fcntl.LOCK_SH)
        )
        deadline = time.time() + PATIENCE
        while alone and time.time() < deadline:
            with contextlib.suppress(BlockingIOError):
                held.enter_context(_locked("any", fcntl.LOCK_EX | fcntl.LOCK_NB))
                break
            time.sleep(0.2)
        yield


def timed(*jobs, rounds=3):
    """The seconds of each job's first call, and its least after that."""
    with device():
        first = [harness.seconds(job) for job in jobs]
    with device(alone=True):
        return first, harness.best_of(*jobs, rounds=rounds, least_seconds=0)


@device()
def check(name):
    return [{"case": name, **gpu_accuracy.CHECKS[name]()}]


def roofline():
    """The device's rate for float32 products at full precision, and its memory's."""
    import jax
    import jax.numpy as jnp

    size, floats = (2048, 1 << 26) if ON_CPU else (8192, 1 << 29)
    square = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    draw = lambda *shape: jax.random.normal(jax.random.key(0), shape)
    _, (product, copy) = timed(
        harness.awaited(square, draw(size, size)),
        harness.awaited(jax.jit(jnp.negative), draw(floats)),
        rounds=5,
    )
    return [{"GFLOP/s": 2 * size**3 / product / 1e9, "GB/s": 8 * floats / copy / 1e9}]


def steps(case):
    import jax

    import gaussjax as gj

    p = problem(case)
    (n, d), k, x, m = p.x.shape, len(p.weights), jax.device_put(p.x), p.start()
    em = lambda m, x: gj.run_em(m, x, STEPS, ridge=p.ridge or None)
    first, (plain, in_jit, from_host, log_prob) = timed(
        harness.awaited(em, m, x),
        harness.awaited(jax.jit(em), m, x),
        harness.awaited(em, m, p.x),
        harness.awaited(m.log_prob, x),
    )
    # A step must read the rows, and a dense one must make two products.
    features = (d + 1) * (d + 2) // 2 if p.covariance == "full" else 2 * d + 1
    row = {"N, D, K": str((n, d, k)), "GFLOP": 4e-9 * n * k * features, "GB": 1e-9 * p.x.nbytes}
    times = {"step": plain, "in jit": in_jit, "from NumPy": from_host}
    row |= {f"{name}, ms": 1e3 * seconds / STEPS for name, seconds in times.items()}
    return [row | {"first call, s": first[0], "log_prob, ms": 1e3 * log_prob}]


def fit(case):
    import jax

    import gaussjax as gj

    p, found = problem(case), []
    x, k = jax.device_put(p.x), len(p.weights)
    job = lambda: found.append(gj.fit(jax.random.key(0), x, k, covariance=p.covariance))
    (first,), (warm,) = timed(job, rounds=1)
    return [{"fit, s": warm, "first fit, s": first, "its steps": int(found[0].n_iter)}]


def batch():
    import jax

    import gaussjax as gj

    x = make_problem(40_000 if ON_CPU else 4_000_000, 2, 3, "full").x.reshape(-1, 400, 2)
    fits = jax.jit(jax.vmap(lambda x: gj.fit(jax.random.key(0), x, 3)))
    (first,), (warm,) = timed(harness.awaited(fits, jax.device_put(x)), rounds=1)
    return [{"fits of 400 rows": len(x), "s": warm, "first call, s": first}]


def peers(case):
    """Each one's time for a step, from the difference of two runs, or why it has none."""
    p, row = problem(case), {}
    for library in PEERS:
        try:
            run = libraries.LIBRARIES[library](p)
            _, (one, few) = timed(partial(run, 1), partial(run, 4), rounds=2)
            row[f"{library}, ms"] = 1e3 * (few - one) / 3
        except ValueError as error:  # scikit-learn refuses some starts in float32.
            row[library] = str(error)
    return [row]


def summary(case, found, roof):
    """One row from all the stages that took this case."""
    row = {"case": case}
    for stage, rows in found.items():
        row |= rows[0] if case in stage and "failure" not in rows[0] else {}
    if "step, ms" in row and "GB/s" in roof:
        least = 1e3 * max(row.pop("GFLOP") / roof["GFLOP/s"], row.pop("GB") / roof["GB/s"])
        best = min(row.get(f"{library}, ms", np.inf) for library in PEERS)
        step = row["step, ms"]
        row |= {"times the faster peer": best / step, "share of the roofline": least / step}
    return row


def main(names):
    """Runs the stages of these names, or all."""
    from gaussjax.core.machine import cores

    deadline, facts = time.time() + BUDGET_SECONDS, harness.isolated("harness", "describe_machine")
    if "failure" in facts or (facts["device"].startswith("cpu") and not ON_CPU):
        return f"JAX found no accelerator: {facts}. To rehearse, set JAX_PLATFORMS=cpu."
    os.environ["SCIPY_ARRAY_API"] = "1"
    stages = [("roofline",)]
    stages += [(name, case) for name in ("fit", "steps", "peers") for case in CASES]
    checks = [("batch",), *(("check", name) for name in gpu_accuracy.CHECKS)]

    def run(stage):
        rows = harness.isolated(
            "gpu_check", *stage, timeout=int(np.clip(deadline - time.time(), 1, STAGE_SECONDS))
        )
        return stage, [rows | {"holds": stage[0] == "peers"}] if "failure" in rows else rows

    found = {}
    for phase, workers in (checks, cores()), (stages, 2 * cores()):
        with ThreadPoolExecutor(workers) as pool:
            running = [pool.submit(run, stage) for stage in phase if stage[0] in names or not names]
            for stage, rows in (done.result() for done in as_completed(running)):
                found[stage] = rows
                print(*stage, rows, flush=True)
    for name in ("check", "batch"):
        harness.report(f"gpu_{name}", [rows[0] for s, rows in found.items() if s[0] == name])
    roof = found.get(("roofline",), [{}])[0]
    harness.report("gpu", [summary(case, found, roof) for case in CASES], **facts, **roof)
    faults = [stage for stage, rows in found.items() if not all(r.get("holds", 1) for r in rows)]
    return f"These failed: {faults}" if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
