"""One of two processes, with four CPU devices each. It saves its shards of each case's results.

Usage: worker_distributed.py PORT PROCESS_ID OUTPUT CASE:MODE...
"""

import functools
import pickle
import sys

import jax
import numpy as np
from jaxlib import _jax
from sharding_cases import Sharded

port, process_id, output, *jobs = sys.argv[1:]
# Gloo listens on whatever the host's name resolves to, and JAX has no setting to keep it on loopback.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 4)
jax.distributed.initialize(
    f"127.0.0.1:{port}",
    num_processes=2,
    process_id=int(process_id),
    coordinator_bind_address=f"127.0.0.1:{port}",
    cluster_detection_method="deactivate",
    initialization_timeout=120,
)


def local_part(x, sharding):
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


shards = {}
for job in jobs:
    sharded = Sharded.named(*job.split(":"))
    compiled = sharded.compile()
    sharded.assert_costs_nothing(compiled)
    results = compiled(*jax.tree.map(local_part, sharded.case.arguments(), sharded.argument_shardings))
    shards[job] = [
        [(shard.index, np.asarray(shard.data)) for shard in result.addressable_shards]
        for result in jax.tree.leaves(results)
    ]
with open(output, "wb") as file:
    pickle.dump(shards, file)
jax.distributed.shutdown()
