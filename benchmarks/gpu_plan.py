"""What an H100 would be asked to do, counted from the program that XLA makes: `make gpu-plan`.

    python -m benchmarks.gpu_plan [--explain] [JOB ...]

It needs JAX's CUDA plugin, and no card. These are counts and not times. A loop of known length
counts that often and any other once, and a branch counts as its dearest arm.
"""

import argparse
import os
import sys
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_enable_cub_radix_sort=false"  # Its planner asks the card.

import jax
import numpy as np
from jax.experimental import topologies

import gaussjax as gj
from benchmarks import harness, hlo
from gaussjax.core import machine

# The card that is compiled for is not the one at hand.
machine.is_cpu, machine.is_hopper = lambda: False, lambda: True

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"  cub_version: "3.1.2"
}
"""


def step(m, x):
    return gj.em_step(m, x)


def run(m, x):
    return gj.run_em(m, x)


def log_prob(m, x):
    return m.log_prob(x)


def fit(m, x):
    return gj.fit(jax.random.key(0), x, m.n_components, covariance=m.structure)


class Job(NamedTuple):
    call: object
    shape: tuple
    k: int
    covariance: str
    launches: int  # The most that it may take, as are the next two.
    scratch_mb: float = 600
    traffic: float = np.inf  # In sizes of the data.


JOBS = {
    "wide step": Job(step, (10**6, 128), 1024, "diag", 1500),
    "wide run": Job(run, (8 * 10**6, 128), 1024, "diag", 25_000),
    "wide log_prob": Job(log_prob, (10**6, 128), 1024, "diag", 500),
    "wide fit": Job(fit, (10**6, 128), 1024, "diag", 10_000, 2000),
    "full step": Job(step, (10**6, 32), 64, "full", 2500),
    "narrow step": Job(step, (10**7, 2), 8, "full", 200, traffic=8),
    "narrow fit": Job(fit, (10**7, 2), 8, "full", 5000),
    "batch of steps": Job(step, (10_000, 400, 2), 3, "full", 200, traffic=8),
    "batch of fits": Job(fit, (10_000, 400, 2), 3, "full", 3000, 1000),
}


def compiled(job):
    (card,) = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x1"
    ).devices
    d, place = job.shape[-1], jax.sharding.SingleDeviceSharding(card)
    spreads = [np.eye(d) if job.covariance == "full" else np.ones(d)] * job.k
    start = gj.Mixture.from_covariances(
        np.ones(job.k) / job.k, np.zeros((job.k, d)), spreads, job.covariance
    )
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), start)
    call = jax.vmap(job.call, (None, 0)) if len(job.shape) == 3 else job.call
    x = jax.ShapeDtypeStruct(job.shape, np.float32, sharding=place)
    return jax.jit(call).lower(shapes, x).compile()


def count(name, explain):
    job = JOBS[name]
    program = compiled(job)
    launches = hlo.launches(program.as_text())
    for launch in sorted(launches, key=lambda a: -a.times * (a.bytes + 1e6))[: 20 * explain]:
        print(f"{launch.times:6,} x {launch.bytes / 1e6:9.1f} MB  {launch.text}")
    found = (
        sum(launch.times for launch in launches),
        program.memory_analysis().temp_size_in_bytes / 1e6,
        sum(launch.times * launch.bytes for launch in launches) / (4 * np.prod(job.shape)),
    )
    row = {"job": name, "data": str(job.shape), "K": f"{job.k}, {job.covariance}"}
    row |= dict(zip(["launches", "scratch, MB", "bytes moved / data"], found, strict=True))
    return row | {"holds": all(a <= most for a, most in zip(found, job[-3:], strict=True))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--explain", action="store_true", help="list the dearest launches")
    options = parser.parse_args()
    rows = [count(name, options.explain) for name in options.jobs]
    harness.report("gpu_plan", rows, jax=jax.__version__)
    sys.exit(not all(row["holds"] for row in rows))
