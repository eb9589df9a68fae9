"""Calls from several Python threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, check_cache, check_qkv, check_rope, check_tables
from helpers import assert_close, assert_same_bits, compile_for, kernel_calls, normal, with_vjp

from jax_rope import RMSNorm, apply_rope

pytestmark = pytest.mark.threads


def run_together(jobs):
    barrier = threading.Barrier(len(jobs))

    def start(job):
        barrier.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(start, jobs))


def test_threads_trace_and_compile_different_ops(implementation):
    run_together(
        [
            lambda: check_rope(implementation, d=12),
            lambda: check_tables(implementation, d=12, per="channel"),
            lambda: check_qkv(implementation, d=12, norm=Norm()),
            lambda: check_cache(implementation, d=12),
        ]
    )


def test_threads_share_one_compiled_program():
    """Each call is large enough to be spread over the CPU's thread pool, which the calls then share."""
    inputs = [(normal((2, 515, 8, 64), seed=i), normal((64,), seed=i), np.int32(1000 * i)) for i in range(6)]

    def program(x, weight, offset):
        return with_vjp(lambda x, weight: apply_rope(x, offset=offset, norm=RMSNorm(weight)))(x, x, weight)

    compiled = compile_for(program, *inputs[0])
    assert len(kernel_calls(compiled)) == 2
    alone = [jax.device_get(compiled(*args)) for args in inputs]

    def repeat(i):
        for _ in range(10):
            assert_same_bits(compiled(*inputs[i]), alone[i])

    run_together([lambda i=i: repeat(i) for i in range(len(inputs))])
    x, weight, offset = inputs[-1]
    assert_close(alone[-1][0], oracle.rotate(oracle.rms_norm(x, weight), offset=offset))
