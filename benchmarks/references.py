"""Fits beside mclust's recorded results. It needs reference data that is not shipped.

    python -m benchmarks.references [SECTION ...]

GAUSSJAX_SHARED names the folder that holds `hard_inputs.py` and `reference/`.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import gaussjax as gj
from benchmarks import harness

SHARED = Path(os.environ.get("GAUSSJAX_SHARED", "../shared"))


def reference(name):
    return json.loads((SHARED / "reference" / f"{name}.json").read_text())


def dataset(name):
    return np.genfromtxt(
        SHARED / f"reference/data/{name}.csv", delimiter=",", skip_header=1, ndmin=2
    )


def is_sound(mixture, x):
    """The reference's own rule: enough rows in each component, and no eigenvalue near zero."""
    fewest, spread = 3 if x.shape[1] == 1 else 2 * (x.shape[1] + 1), x.std(0)
    thinnest = np.linalg.eigvalsh(np.asarray(mixture.covariances) / spread / spread[:, None]).min()
    return bool(thinnest >= 1e-4 and mixture.weights.min() * len(x) > fewest - 0.05)


def hard_inputs():
    sys.path.insert(0, str(SHARED))
    import hard_inputs as cases

    warnings.simplefilter("ignore")
    by_seed, rows = {seed: cases.cases(seed) for seed in cases.SEEDS}, []
    for name in by_seed[0]:
        row = {"case": name}
        for library, fitter in cases.FITTERS.items():
            faults = (cases.fault(case[name], fitter, seed) for seed, case in by_seed.items())
            row[library] = next(filter(None, faults), "ok")
        rows.append(row)
    return rows


def optima():
    rows = []
    for known in reference("optima"):
        x = dataset(known["data"])
        fits = [gj.fit(jax.random.key(seed), x, known["n_components"]) for seed in range(21)]
        median = float(np.median([fit.log_likelihood for fit in fits]))
        rows.append(
            known
            | {"gaussjax": median, "unsound of 21": sum(not is_sound(f.mixture, x) for f in fits)}
        )
        jax.clear_caches()
    return rows


def structures():
    """All 14 from mclust's starts: the log-likelihood that EM reaches, less mclust's."""
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, known in reference("em").items():
        x, labels, row = dataset(name), np.array(known["start_labels"]), {"data": name}
        parts = [gj.Statistics.from_data(x, labels == k) for k in range(known["n_components"])]
        seen = jax.tree.map(lambda *a: np.stack(a), *parts)
        for kind, theirs in known["structures"].items():
            fit = gj.run_em(gj.m_step(seen, covariance=kind), x, 5000, 1e-6)
            assert fit.n_parameters == theirs["n_parameters"]
            row[kind] = round(float(fit.log_likelihood) - theirs["log_likelihood"], 2) + 0.0
            if kind in ("VVV", "EEE", "VVI", "VII"):
                by_gradient = gj.optimize(gj.m_step(seen, covariance=kind), x)
                row[f"{kind}, L-BFGS"] = (
                    round(float(by_gradient.log_likelihood - fit.log_likelihood), 2) + 0.0
                )
        rows.append(row)
        jax.clear_caches()
    return rows


def selection():
    """K = 1 to 9 in all 14 structures, as mclust searches by default."""
    rows = []
    for name, known in reference("selection").items():
        x = dataset(name)
        best = gj.select(jax.random.key(0), x, covariance="all" if x.shape[1] > 1 else ["E", "V"])
        rows.append(
            {
                "data": name,
                "mclust": f"{known['structure']}, {known['n_components']}",
                "mclust's BIC": known["bic"],
                "gaussjax": f"{best.covariance}, {best.n_components}",
                "BIC": float(best.fit.bic),
                "status": gj.Status(int(best.fit.status)).name,
                "floored": int(best.fit.floored.sum()),
                "least rows": float(best.fit.mixture.weights.min() * len(x)),
            }
        )
        jax.clear_caches()
    return rows


def selection_time():
    """K = 1 to 9 over the four common types on Old Faithful, with compilation."""
    start = time.perf_counter()
    gj.select(jax.random.key(0), dataset("faithful"))
    return [{"s": time.perf_counter() - start}]


if __name__ == "__main__":
    sections = [
        "hard_inputs",
        "optima",
        "structures",
        "selection",
        "selection_time",
    ]
    harness.run_sections("references", sections, sys.argv[1:])
