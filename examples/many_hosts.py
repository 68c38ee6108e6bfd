"""One fit over several processes, each of which holds only its own rows.

Under Slurm or on a TPU pod, start it once on each host with no arguments. By hand:

    python examples/many_hosts.py 127.0.0.1:9000 2 0 &
    python examples/many_hosts.py 127.0.0.1:9000 2 1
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
    address, n_hosts, host = (sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[1:] else [None] * 3
    jax.distributed.initialize(address, n_hosts, host, coordinator_bind_address=address)

    by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    x = jax.make_array_from_process_local_data(by_rows, rows_of(jax.process_index()))
    fit = gj.fit(jax.random.key(0), x, 2)  # The same call, with the same key, on every host.
    print(f"{len(x)} rows, log-likelihood {fit.log_likelihood:.2f}")
