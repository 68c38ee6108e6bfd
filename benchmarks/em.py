"""Time per EM step beside the peers, on real and made-up data: `make bench`.

A peer's work does not depend on the values, and some give up on real data. So each is timed on
overlapping clusters of the same shape, where its log-likelihood must also agree with gaussjax's.
"""

import argparse
import functools
import os
import sys

from benchmarks import harness, libraries
from benchmarks.cases import CASES, overlapping

STEPS, FEW_STEPS, AGREEMENT = 20, 3, 1e-4


def ours(name, cores):
    """With all set-up included, such as sorting the rows."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    make, shape = CASES[name]
    problem = make(*shape)
    plain = functools.partial(libraries.gaussjax(problem), STEPS)
    first = harness.seconds(plain)
    found = {"plain": 1e3 * harness.best_of(plain)[0] / STEPS}
    if not cores:
        found["compile, s"] = first - found["plain"] * STEPS / 1e3
        traced = functools.partial(libraries.gaussjax(problem, jit=True), STEPS)
        found["jit"] = 1e3 * harness.best_of(traced, least_seconds=0)[0] / STEPS
        found["score"] = float(libraries.gaussjax(overlapping(*shape))(FEW_STEPS)())
    return found


def theirs(library, shape):
    """The slow ones take fewer steps, and are spared their set-up."""
    run = libraries.LIBRARIES[library](overlapping(*shape))
    score = float(run(FEW_STEPS)())
    if library == "onedal":
        return {"ms": 1e3 * harness.best_of(lambda: run(STEPS))[0] / STEPS, "score": score}
    steps = FEW_STEPS
    while True:
        one, few = harness.best_of(lambda: run(1), lambda n=steps: run(n), rounds=1)
        if few > 1.5 * one:  # Otherwise the steps are lost in the variation of the set-up.
            return {"ms": 1e3 * (few - one) / (steps - 1), "score": score}
        steps *= 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--peers", nargs="*", default=libraries.PEERS)
    parser.add_argument("--timeout", type=int, default=30, help="seconds for each peer and shape")
    options = parser.parse_args()
    peer = functools.cache(
        functools.partial(harness.isolated, "em", "theirs", timeout=options.timeout)
    )
    rows, sound = [], True
    for name in options.cases:
        shape, found = CASES[name][1], harness.isolated("em", "ours", name, 0)
        if "failure" in found:
            return f"{name}: {found['failure']}"
        score, peers = found.pop("score"), {p: peer(p, shape) for p in options.peers}
        timed = [result for result in peers.values() if "ms" in result]
        sound &= all(abs(result["score"] / score - 1) < AGREEMENT for result in timed)
        row = {"data": name, "N, D, K": "{:,}, {}, {}".format(*shape)} | found
        row["one core"] = harness.isolated("em", "ours", name, 1).get("plain")
        row |= {p: result.get("ms") or result["failure"] for p, result in peers.items()}
        if timed:
            row["times the fastest"] = min(result["ms"] for result in timed) / found["plain"]
        rows.append(row)
        print(name, "is done", file=sys.stderr, flush=True)
    harness.report("em", rows, unit="ms a step", **harness.isolated("harness", "describe_machine"))
    return 0 if sound else "A peer's log-likelihood differs from gaussjax's."


if __name__ == "__main__":
    sys.exit(main())
