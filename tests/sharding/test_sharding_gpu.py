"""The CUDA plugin partitions the kernels as the CPU does. The programs are compiled and never run."""

import os

import fused_sharding_cases
import pytest
from sharding_cases import MODES
from workers import run_worker

JOBS = [
    *(f"qkv_grouped:{mode}" for mode in MODES),
    *(
        f"{name}:{mode}"
        for name in ["rope", "default_positions", "inv_freq", "norm", "tables", "cache", "packed_positions"]
        for mode in ["auto", "explicit"]
    ),
    *(
        f"{name}:{mode}"
        for name in ["all_heads", "norms_by_head", "gate", "joint", "cache_bl2shd", "cache_quantized", "latent_cache"]
        for mode in ["auto", "explicit"]
    ),
    "paged_alternating_quantized:explicit",
    "grid_positions:auto",
    "vmap:auto",
    "wall_x:auto",
    "paged_cache:explicit",
]
FUSED_JOBS = [f"{name}:{mode}" for name in fused_sharding_cases.CASES for mode in ["auto", "explicit"]]
# Sharded autotuning would wait for ever for the 7 processes that do not exist.
NO_AUTOTUNING = "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0"


@pytest.mark.parametrize(
    ("platform", "jobs"),
    [
        pytest.param("gpu", JOBS, marks=pytest.mark.gpu),
        pytest.param("gpu", FUSED_JOBS, marks=pytest.mark.hopper),
        ("cpu", JOBS[:2] + FUSED_JOBS),
    ],
    ids=["gpu", "hopper", "cpu"],
)
def test_programs_for_8_devices_hold_no_needless_collective(platform, jobs):
    flags = f"{os.environ.get('XLA_FLAGS', '')} {NO_AUTOTUNING}".strip()
    output = run_worker("worker_mock_topology.py", platform, *jobs, XLA_FLAGS=flags)
    assert all(f"passed {job} on 8 {platform}" in output for job in jobs), output
