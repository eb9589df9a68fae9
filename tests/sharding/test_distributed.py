"""Two real processes on loopback compute what one device does, forward and backward."""

import pickle
import socket

import jax
import numpy as np
from helpers import assert_close
from sharding_cases import CASES, expected_of
from workers import started

JOBS = ["default_positions:auto", "qkv_grouped:auto", "qkv_grouped:explicit", "inv_freq:manual"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_two_processes_equal_one(tmp_path):
    port, outputs = free_port(), [tmp_path / "0", tmp_path / "1"]
    with (
        started("worker_distributed.py", port, 0, outputs[0], *JOBS, JAX_PLATFORMS="cpu") as finish_first,
        started("worker_distributed.py", port, 1, outputs[1], *JOBS, JAX_PLATFORMS="cpu") as finish_second,
    ):
        finish_first()
        finish_second()
    first, second = (pickle.loads(output.read_bytes()) for output in outputs)

    for job in JOBS:
        expected = jax.tree.leaves(expected_of(CASES[job.split(":")[0]]))
        for wanted, mine, yours in zip(expected, first[job], second[job], strict=True):
            assert len(mine) == len(yours) == 4
            for shards in mine + yours, yours + mine:  # where both hold a replica, check each one's
                joined = np.full_like(wanted, np.nan)
                for index, values in shards:
                    joined[index] = values
                assert_close(joined, wanted)
