"""Compiles sharded cases for 8 devices and checks the programs. On "gpu", one real card stands in for 8.

Usage: worker_mock_topology.py PLATFORM CASE:MODE...
"""

import sys

import fused_sharding_cases
import jax
from sharding_cases import Sharded

platform, *jobs = sys.argv[1:]
if platform == "gpu":
    jax.config.update("jax_mock_gpu_topology", "8x1x1")
jax.config.update("jax_num_cpu_devices", 8)


failures = 0
for job in jobs:
    name, mode = job.split(":")
    try:
        if name in fused_sharding_cases.CASES:
            mesh = fused_sharding_cases.check(name, mode, platform)
        else:
            sharded = Sharded.named(name, mode, platform)
            sharded.assert_costs_nothing(sharded.compile())
            mesh = sharded.mesh
    except Exception as error:
        failures += 1
        print(f"FAILED {job}: {error!r}", flush=True)
    else:
        print(f"passed {job} on {mesh.size} {mesh.devices.flat[0].platform}", flush=True)
sys.exit(failures > 0)
