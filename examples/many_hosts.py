"""One fit over several processes, each of which holds only its own rows.

Under Slurm or on a TPU pod, start it once on each host with no arguments. By hand, give the
first process's address, the number of processes, this one's number, and its GPU on its own host:

    python examples/many_hosts.py 127.0.0.1:9000 2 0 0 &
    python examples/many_hosts.py 127.0.0.1:9000 2 1 1
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import gaussjax as gj


def rows_of(host):
    """Stands in for reading this host's part of the data."""
    rng = np.random.default_rng(host)
    return (rng.standard_normal((4000, 3)) + 5 * (host % 2)).astype(np.float32)


if __name__ == "__main__":
    if sys.argv[1:]:
        address, (n_processes, number, gpu) = sys.argv[1], map(int, sys.argv[2:])
        jax.distributed.initialize(
            address, n_processes, number, local_device_ids=[gpu], coordinator_bind_address=address
        )
    else:
        jax.distributed.initialize()

    by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    x = jax.make_array_from_process_local_data(by_rows, rows_of(jax.process_index()))
    fit = gj.fit(jax.random.key(0), x, 2)  # The same call, with the same key, on every host.
    print(f"{len(x)} rows, log-likelihood {fit.log_likelihood:.2f}")
