"""Seeded random calls of the kernels at real models' sizes, with every option drawn for each array on its own.

Each call runs four times and must give the same bits, and its values and gradients must be the oracle's. By default a
few seeds run on the CPU, and a few hundred on a GPU. To go on through further seeds for five minutes:

    JAX_ROPE_RANDOM_SECONDS=300 pytest -n 16 tests/kernels/test_random.py

`JAX_ROPE_RANDOM_SEED` sets the first seed, which also repeats a failure.
"""

import dataclasses
import functools
import itertools
import os
import time

import jax
import pytest
from checks import check_cache, check_latent, check_qkv, check_rope
from projection_checks import check_projection, check_projection_and_cache
from sampling import (
    FILLING,
    REAL,
    Draw,
    cache_case,
    fused_case,
    fused_step_case,
    joint_case,
    latent_case,
    qkv_case,
    rope_case,
)

SECONDS = float(os.environ.get("JAX_ROPE_RANDOM_SECONDS", 0))
FIRST_SEED = int(os.environ.get("JAX_ROPE_RANDOM_SEED", 0))
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))

ON_GPU = jax.default_backend() == "gpu"
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
OPS = [
    *[(check_rope, rope_case)] * 3,
    *[(check_qkv, qkv_case)] * 4,
    (check_qkv, joint_case),
    *[(check_cache, cache_case)] * 3,
    (check_latent, latent_case),
    *[(functools.partial(check_projection, fuse_matmul=ON_HOPPER), fused_case)] * 2,
    *[(functools.partial(check_projection_and_cache, fuse_matmul=ON_HOPPER), fused_step_case)] * (2 if ON_GPU else 1),
]


def check_seed(seed):
    check, draw_case = OPS[seed % len(OPS)]
    sizes = FILLING if Draw(seed).chance(0.07) else REAL
    case = draw_case(seed, sizes if ON_GPU else dataclasses.replace(REAL, most=3 * 10**5))
    try:
        check("native", repeats=3, **case)
    except Exception as error:
        error.add_note(f"JAX_ROPE_RANDOM_SEED={seed} gives {draw_case.__name__} {case}")
        raise


if SECONDS:

    @pytest.mark.parametrize("worker", range(WORKERS))
    def test_for_as_long_as_asked(worker):
        end = time.monotonic() + SECONDS
        for count, seed in enumerate(itertools.count(FIRST_SEED + worker, WORKERS), 1):
            check_seed(seed)
            jax.clear_caches()
            if time.monotonic() > end:
                print(f"{count} cases passed")
                break

else:

    @pytest.mark.parametrize("number", range(len(OPS) * (20 if ON_GPU else 3)))
    def test_a_seed(number):
        check_seed(FIRST_SEED + number)
