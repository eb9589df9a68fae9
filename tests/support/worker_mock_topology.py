"""Compiles sharded cases for 8 devices and checks the programs. On "gpu", one real card stands in for 8.

Usage: worker_mock_topology.py PLATFORM CASE:MODE...
"""

import sys

import jax
from sharding_cases import Sharded

platform, *jobs = sys.argv[1:]
if platform == "gpu":
    jax.config.update("jax_mock_gpu_topology", "8x1x1")
jax.config.update("jax_num_cpu_devices", 8)


failures = 0
for job in jobs:
    sharded = Sharded.named(*job.split(":"), platform)
    try:
        sharded.assert_costs_nothing(sharded.compile())
    except Exception as error:
        failures += 1
        print(f"FAILED {job}: {error!r}", flush=True)
    else:
        print(f"passed {job} on {sharded.mesh.size} {sharded.mesh.devices.flat[0].platform}", flush=True)
sys.exit(failures > 0)
