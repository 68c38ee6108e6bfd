"""The checks in `make gpu-check`: against NumPy in float64, known answers, and the CPU."""

from functools import partial

import numpy as np

from benchmarks.cases import make_problem

# In standard deviations, and in nats. TF32 or bfloat16 products would miss it.
TOLERANCE = 1e-3

N_ROWS = 20_001


def reference_step(x, weights, means, covariances):
    """The log-density of each row, its gradient by the row, and the means and covariances after."""
    precisions, gaps = np.linalg.inv(covariances), means[:, None] - x
    pulls = gaps @ precisions
    constants = np.log(weights) - np.linalg.slogdet(2 * np.pi * covariances)[1] / 2
    joint = constants[:, None] - (pulls * gaps).sum(2) / 2
    r = np.exp(joint - (log_prob := np.logaddexp.reduce(joint)))
    covariances = np.stack([np.cov(x.T, aweights=row, bias=True) for row in r])
    return log_prob, (r[..., None] * pulls).sum(0), r @ x / r.sum(1)[:, None], covariances


def step(d, k, kind, separation, offset=0):
    """One step and one gradient in float32."""
    import jax

    import gaussjax as gj

    p = make_problem(N_ROWS, d, k, kind, separation)
    x, means = p.x + np.float32(offset), p.means + np.float32(offset)
    spreads = p.covariances + 0.3 * np.random.default_rng(0).random((k, 1, 1)[: p.covariances.ndim])
    m = gj.Mixture.from_covariances(p.weights, means, spreads, kind)
    wide = (np.asarray(a, np.float64) for a in (x, m.weights, m.means, m.covariances))
    log_prob, slope, means, covariances = reference_step(*wide)
    gradient = jax.jit(jax.grad(lambda x, m: m.log_prob(x).sum()))
    stepped, rounding = gj.run_em(m, x, 1).mixture, np.spacing(abs(means).astype(np.float32))
    covariances = covariances * (np.eye(d) if kind == "diag" else 1)
    errors = {
        "log_prob": abs(np.asarray(m.log_prob(x)) - log_prob),
        "gradient": abs(np.asarray(gradient(x, m)) - slope),
        "means": (abs(np.asarray(stepped.means) - means) - rounding).clip(0),
        "covariances": abs(np.asarray(stepped.covariances) - covariances),
    }
    errors = {name: float(error.max()) for name, error in errors.items()}
    return errors | {"holds": all(error < TOLERANCE for error in errors.values())}


def awkward():
    """Default fits of three clear clusters, whose columns are of each awkward kind."""
    import jax

    import gaussjax as gj

    rng = np.random.default_rng(0)
    labels, (a, b, c) = rng.integers(3, size=300_000), rng.standard_normal((3, 300_000))
    a += 14 * labels
    tables = [
        (1e-6 * a, 1e6 * b, c),
        (a + 1e5, b, c),
        (a, b, 0 * c),
        (a, b, b + 1e-3 * c),
        (a, b, c > 2),
        (a, b, np.where(c > 1, np.nan, b + c)),
    ]
    wrong = []
    for x in (np.stack(columns, 1) for columns in tables):
        fit = gj.fit(jax.random.key(0), x, 3)
        wrong += [int((np.asarray(fit.mixture.predict(x)) != labels).sum()) + (not fit.converged)]
    return {"mislabelled": sum(wrong), "holds": not any(wrong)}


def _options(gj, jax):
    """Calls that each take another path, and return a mixture."""
    rows, key = np.arange(N_ROWS), jax.random.key(0)
    weights, labels = rows % 3 * np.float32(0.5), np.where(rows % 50, -1, rows % 9)
    with_outlier = lambda x: np.where(np.arange(x.size).reshape(x.shape) == 7, 3e4, x)
    of_each = lambda m, x: jax.vmap(lambda x: gj.run_em(m, x, 2).mixture)(np.stack([x, x[::-1]]))
    mesh = lambda: jax.sharding.Mesh([gj.core.machine.device()], "rows")
    fitted = lambda **options: lambda m, x: gj.fit(key, x, 9, init=m, **options).mixture
    return {
        "weights": lambda m, x: gj.run_em(m, x, 3, sample_weight=weights).mixture,
        "labels": lambda m, x: gj.em_step(m, x, labels=labels)[0],
        "an outlier": lambda m, x: gj.em_step(m, with_outlier(x))[0],
        "vmap": lambda m, x: jax.tree.map(lambda a: a[1], of_each(m, x)),
        "a mesh": lambda m, x: gj.run_em(m, x, 2, mesh=mesh()).mixture,
        "fit": fitted(),
        "Student-t": fitted(family="student", max_iter=4),
        "a background": fitted(background=True, max_iter=4),
    }


def agreement(option, d):
    """The same call on the default device and on the CPU."""
    import jax

    import gaussjax as gj

    p, call = make_problem(N_ROWS, d, 9, "full", 15 / d**0.5), _options(gj, jax)[option]
    found = jax.device_get(call(p.start(), p.x))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(call(p.start(), p.x))
    spread = np.asarray(expected.components.variance) ** 0.5
    scales = {"weights": 1, "means": spread, "covariances": spread[:, None] * spread[..., None]}
    gap = lambda name: np.asarray(getattr(found, name)) - np.asarray(getattr(expected, name))
    errors = {name: float(abs(gap(name) / scale).max()) for name, scale in scales.items()}
    return errors | {"holds": all(error < TOLERANCE for error in errors.values())}


_STEPS = [
    (2, 8, "full", 3),
    (3, 20, "full", 1e5),
    (4, 5, "diag", 3, 1e4),
    (7, 9, "full", 3),
    (32, 8, "full", 0.5),
    (32, 8, "full", 3, 1e4),
    (39, 11, "full", 1e5),
    (100, 9, "full", 3),
    (32, 8, "diag", 0.5),
    (70, 19, "diag", 1e5),
]
_OPTIONS = ["weights", "labels", "an outlier", "vmap", "a mesh", "fit", "Student-t", "a background"]

CHECKS = {"awkward columns": awkward}
CHECKS |= {f"D, K, kind, separation, offset: {case}": partial(step, *case) for case in _STEPS}
CHECKS |= {f"{name}, D = {d}": partial(agreement, name, d) for name in _OPTIONS for d in (3, 20)}
