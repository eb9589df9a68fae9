"""The schedules, against worked values and in the ops. test_families.py compares them with transformers."""

import jax
import numpy as np
import oracle
import pytest
from helpers import assert_close, normal, run

from jax_rope import Rope, apply_rope, apply_rope_and_cache, apply_rope_qkv
from jax_rope.scaling import NTK, Dynamic, Linear, Llama3, LongRope, Proportional, YaRN

LONG = LongRope([1, 2], [4, 8], 8, factor=4)


@pytest.mark.parametrize(
    ("rope", "seq_len", "expected"),
    [
        (Rope(4, scaling=Linear(4)), None, [0.25, 0.0025]),
        (Rope(4, frequencies=(-2, 1), scaling=Linear(4)), None, [-0.5, 0.25]),
        (Rope(8, scaling=NTK(8)), None, oracle.frequencies(8, 1e4 * 8 ** (8 / 6))),
        (Rope(2, scaling=NTK(8)), None, [1]),
        (Rope(4, scaling=Dynamic(2, 8)), 2, [1, 0.01]),
        (Rope(4, scaling=Dynamic(2, 8)), 8, [1, 0.01]),
        (Rope(4, scaling=Dynamic(2, 8)), 16, [1, 0.01 / 3]),
        (Rope(8, 5e5, scaling=Llama3(8)), None, [1, 3.760603e-2, 5.248462e-4, 6.647870e-6]),
        (Rope(4, scaling=Llama3(16, 1, 1, 64)), None, [1, 0.01 / 16]),
        (Rope(4, scaling=LONG), 8, [1, 0.005]),
        (Rope(4, scaling=LONG), 9, [0.25, 0.00125]),
        (Rope(8, scaling=Proportional(0.5)), None, [1, 0.1, 0, 0]),
    ],
    ids=str,
)
def test_frequencies(rope, seq_len, expected):
    traced = jax.jit(rope.inv_freq)(seq_len or 5)
    for found in (rope.inv_freq(seq_len), rope.inv_freq(np.int64(seq_len or 5)), traced):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=3e-7)


@pytest.mark.parametrize(("truncate", "expected"), [(False, 0.00679496), (True, 0.00701571)])
def test_yarn_bounds(truncate, expected):
    rope = Rope(64, 150_000, scaling=YaRN(32, 4096, truncate=truncate))
    assert rope.inv_freq()[12] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("schedule", "attention", "softmax"),
    [
        (None, 1, 1),
        (Linear(4), 1, 1),
        (YaRN(4, 64), 1.138629, 1),
        (YaRN(0.5, 64), 1, 1),
        (YaRN(4, 64, mscale=0.5), 1.138629, 1),
        (YaRN(4, 64, attention_factor=0.9), 0.9, 1),
        (YaRN(40, 4096, mscale=1, mscale_all_dim=1), 1, 1.873854),
        (LongRope([1, 1], [2, 2], 4096, factor=32), 1.190238, 1),
        (LongRope([1, 1], [2, 2], 4096), 1, 1),
    ],
    ids=str,
)
def test_scales(schedule, attention, softmax):
    rope = Rope(4, scaling=schedule)
    assert type(rope.attention_factor) is float
    assert (rope.attention_factor, rope.softmax_scale_factor) == pytest.approx((attention, softmax), rel=1e-6)


def test_a_dynamic_rope_remembers_nothing():
    rope = Rope(4, scaling=Dynamic(2, 8))
    assert [rope.inv_freq(length)[1] for length in (2, 16, 2)] == pytest.approx([0.01, 0.01 / 3, 0.01])


@pytest.mark.parametrize("schedule", [Dynamic(2, 300), LongRope([1, 2], [4, 8], 300)], ids=str)
def test_a_traced_length_may_be_mapped_and_narrow(schedule, x64):
    rope = Rope(4, scaling=schedule)
    for lengths in (np.uint8([3, 200]), np.int64([300, 301, 2**31])):
        found = jax.vmap(rope.inv_freq)(lengths)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, [rope.inv_freq(length) for length in lengths], rtol=1e-6)


@pytest.mark.parametrize("schedule", [YaRN(4, 8), Dynamic(2, 4), LongRope([1] * 4, [2, 3, 4, 5], 4, factor=8)], ids=str)
def test_a_schedule_reaches_every_op(schedule, implementation):
    rope, qkv, cache = Rope(8, scaling=schedule), normal((2, 5, 4, 8)), np.zeros((2, 5, 1, 8), np.float32)

    def keys(qkv, seq_len):
        options = {"seq_len": seq_len, "implementation": implementation}
        heads = {"num_heads": 2, "num_kv_heads": 1}
        return (
            apply_rope(qkv[:, :, 2:3], None, rope, **options),
            apply_rope_qkv(qkv, None, rope, **heads, **options)[1],
            apply_rope_and_cache(qkv, cache, cache, None, rope, cache_index=0, **heads, **options)[1],
        )

    expected = oracle.rotate(qkv[:, :, 2:3], inv_freq=rope.inv_freq(9), scale=rope.attention_factor)
    for found in run(implementation, keys, qkv, 9, kernels=3):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Linear(0), ValueError, "Linear: factor"),
        (lambda: Linear("2"), TypeError, "number"),
        (lambda: Linear(True), TypeError, "number"),
        (lambda: NTK(float("inf")), ValueError, "finite"),
        (lambda: Dynamic(2, 0), ValueError, "original_length"),
        (lambda: Dynamic(2, 8.5), ValueError, "whole number"),
        (lambda: Llama3(8, 4, 1), ValueError, "high_freq_factor must be at least 4"),
        (lambda: YaRN(4, 64, beta_fast=1, beta_slow=32), ValueError, "beta_fast"),
        (lambda: YaRN(4, 64, attention_factor=0), ValueError, "attention_factor"),
        (lambda: YaRN(4, 64, truncate="false"), TypeError, "truncate"),
        (lambda: Rope(8, 1, scaling=YaRN(4, 64)), ValueError, "theta greater than 1"),
        (lambda: LongRope([1, 2], [1], 8), ValueError, "2 and 1"),
        (lambda: LongRope([1, 0], [1, 1], 8), ValueError, r"short_factor\[1\]"),
        (lambda: Rope(8, scaling=LONG), ValueError, "dim=8 needs 4"),
        (lambda: Proportional(1.5), ValueError, "at most 1"),
        (lambda: Rope(4, scaling=LONG).inv_freq(), ValueError, "pass seq_len="),
        (lambda: Rope(4, scaling=LONG).inv_freq(-1), ValueError, "seq_len"),
        (lambda: Rope(4, scaling=LONG).inv_freq(np.array([1, 2])), ValueError, "scalar"),
        (
            lambda: apply_rope(normal((1, 2, 1, 4)), None, Rope(4, scaling=Dynamic(2, 8))),
            ValueError,
            "seq_len",
        ),
    ],
)
def test_bad_parameters_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
