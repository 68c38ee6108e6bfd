import contextlib
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gaussjax as gj
from tests.conftest import FAST_COMPILE
from tests.helpers import KEY, ROOT, close, from_labels, overlapping

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs the eight CPU devices")

X, GROUPS = overlapping(n=8 * 1237)
X = X.astype(np.float32)
JOBS = {
    "fit": lambda x, **kw: gj.fit(KEY, x, 2, **kw),
    "run_em": lambda x, **kw: gj.run_em(from_labels(X, GROUPS), x, 10, **kw),
    "optimize": lambda x, **kw: gj.optimize(from_labels(X, GROUPS), x, **kw),
}


def sharded(array, kind):
    mesh = jax.make_mesh((8,), ("rows",), axis_types=(kind,))
    return jax.device_put(array, NamedSharding(mesh, P("rows"))), mesh


@pytest.mark.parametrize(
    ("job", "kind"), [("fit", AxisType.Auto), *((job, AxisType.Explicit) for job in JOBS)]
)
def test_shards_give_one_devices_result_and_are_never_gathered(job, kind):
    (x, mesh), job = sharded(X, kind), JOBS[job]
    alone, explicit = job(X), kind == AxisType.Explicit
    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        program = jax.jit(lambda x: job(x, mesh=None if explicit else mesh)).lower(x).compile()
        inside = program(x)
    for fit in (inside, job(x)):
        close((fit.mixture, fit.log_likelihood), (alone.mixture, alone.log_likelihood), 1e-3)
    text = program.as_text()
    assert "all-reduce" in text
    assert not re.search(rf"\[(\d+,)*({len(X)}|8,1237)[,\]]", text)


def test_gradients_and_queries_pass_through_shards():
    (x, mesh), m = sharded(X, AxisType.Auto), from_labels(X, GROUPS)
    slope = lambda x, **kw: jax.grad(lambda x: gj.run_em(m, x, **kw).mixture.means.sum())(x)
    close(slope(x, mesh=mesh), slope(X), 1e-3)
    for kind in (AxisType.Auto, AxisType.Explicit):
        close(m.log_prob(sharded(X, kind)[0]), m.log_prob(X), 1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_of_data_sets_shards(kind):
    data, _ = sharded(X.reshape(8, -1, 3), kind)
    each = jax.jit(jax.vmap(JOBS["run_em"]))
    fits = each(data)
    close(fits.mixture, each(X.reshape(8, -1, 3)).mixture, 1e-4)
    assert fits.log_likelihood.addressable_shards[0].data.shape == (1,)


def test_two_hosts_each_with_their_own_rows_agree_with_one():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"XLA_FLAGS": FAST_COMPILE, "PYTHONPATH": str(ROOT)}
    command = lambda i: [
        sys.executable,
        ROOT / "examples" / "many_hosts.py",
        address,
        "2",
        *[str(i)] * 2,
    ]
    hosts = [
        subprocess.Popen(command(i), env=environment, stdout=subprocess.PIPE, text=True)
        for i in range(2)
    ]
    try:
        printed = [
            re.findall(r"8000 rows.* (-[\d.]+)", host.communicate(timeout=200)[0]) for host in hosts
        ]
    finally:
        for host in hosts:
            host.kill()
    from examples.many_hosts import rows_of

    alone = gj.fit(KEY, np.vstack([rows_of(0), rows_of(1)]), 2)
    assert printed[0] == printed[1]
    close(float(printed[0][0]), alone.log_likelihood, 1e-5)
