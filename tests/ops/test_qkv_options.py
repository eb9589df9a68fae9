"""`apply_rope_qkv`'s gate, multiplier and shapes of `qkv`, and all its options combined."""

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, check_qkv, named
from helpers import DTYPES, assert_all_close, assert_same_bits, normal, run
from sampling import qkv_case, seeds

from jax_rope import RMSNorm, Rope, apply_rope_qkv, pack_qkv, unpack_qkv

CASES = {
    "gate": dict(gate=True, norm=Norm(weight_offset=1.0), dim=4, span="front", scale=1.5),
    "gate, flat, grouped": dict(gate=True, flat=True, packing="grouped"),
    "gate, separate": dict(gate=True, packing=None, layout="bhsd", norm=Norm(shape="hd")),
    "gate, separate and flat": dict(gate=True, packing=None, flat=True, layout="shd"),
    "gate is no part of all heads": dict(gate=True, norm=Norm(over="all_heads", shape="(hd)"), q_multiplier=3.0),
    "multiplier reaches past the span": dict(q_multiplier=0.3, dim=8, span="back"),
    "multiplier comes after a late norm": dict(
        q_multiplier=-2.0, norm=Norm(centered=True, bias="float32", after_rope=True)
    ),
    "multiplier without a rope": dict(q_multiplier="batched", identity=True),
    "multiplier by token, B equal to S": dict(q_multiplier="batched", b=3, s=3, layout="sbhd", norm=Norm()),
    "multiplier by token, one row": dict(q_multiplier="one row", inv_freq=normal((8,)), learned=True),
    "multiplier by token, no batch": dict(q_multiplier="batched", layout="shd"),
    "separate": dict(packing=None, norm=Norm()),
    "separate, v of its own width": dict(packing=None, d=(24, 24, 16), dim=8, span="back"),
    "separate and flat, v of its own width": dict(packing=None, flat=True, d=(16, 16, 6)),
    "stacked": dict(stacked=True, heads=(4, 4), norm=Norm()),
    "stacked, three heads": dict(stacked=True, heads=(3, 3), s=3),
    "stacked, no batch": dict(stacked=True, heads=(2, 2), layout="shd"),
    "no tokens": dict(s=0, gate=True, q_multiplier="batched", v_norm=Norm()),
}


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_qkv(implementation, **case)


@pytest.mark.parametrize("dtype", DTYPES)
def test_everything_at_once_in_each_dtype(implementation, dtype):
    check_qkv(implementation, dtype=dtype, gate=True, q_multiplier=0.3, norm=Norm(dtype), v_norm=Norm(dtype))


@pytest.mark.parametrize(**seeds(native=36, xla=10))
def test_random_combinations(implementation, seed):
    check_qkv(implementation, **qkv_case(seed))


Q, K, V = (normal((2, 5, heads, 8), seed=seed) for seed, heads in enumerate((4, 2, 2)))


def flat(x):
    return x.reshape(2, 5, -1)


SPELLINGS = {
    "a list": ([Q, K, V], {}),
    "counts that agree": ((Q, K, V), dict(num_heads=4, num_kv_heads=2, head_dim=8)),
    "flat, by head_dim": (tuple(map(flat, (Q, K, V))), dict(head_dim=8)),
    "some flat": ((flat(Q), K, flat(V)), dict(head_dim=8)),
    "packed, with head_dim": (flat(oracle.join_qkv(Q, K, V)), dict(num_heads=4, num_kv_heads=2, head_dim=8)),
}


@pytest.mark.parametrize(**named(SPELLINGS))
def test_ways_to_say_the_same(case):
    qkv, options = case
    found = run("native", lambda qkv: apply_rope_qkv(qkv, **options), qkv)
    assert_all_close(found, (oracle.rotate(Q), oracle.rotate(K), V))


def test_head_dim_is_not_doubled_by_a_gate():
    q, k, v, gate = apply_rope_qkv((flat(Q), flat(K), flat(V)), head_dim=8, gate=True)
    assert_all_close((q, k), (oracle.rotate(Q[:, :, 0::2]), oracle.rotate(K)))
    assert_same_bits((v, gate), (V, Q[:, :, 1::2]))


def test_a_traced_scalar_may_multiply_q(implementation):
    def op(qkv, factor):
        return apply_rope_qkv(qkv, q_multiplier=factor, implementation=implementation)

    assert_all_close(run(implementation, op, (Q, K, V), 0.5), (oracle.rotate(Q) / 2, oracle.rotate(K), V))


@pytest.mark.parametrize("used", range(4), ids=["q", "k", "v", "gate"])
def test_the_gradient_through_one_result_is_zero_for_the_rest(implementation, used):
    qkv, norm = normal((1, 3, 6, 16)), RMSNorm(over="all_heads")
    heads = [[0, 2], [4], [5], [1, 3]][used]
    cotangent = normal((1, 3, len(heads), 16), seed=1)

    def loss(qkv):
        options = dict(num_heads=2, num_kv_heads=1, gate=True, q_norm=norm, implementation=implementation)
        return (apply_rope_qkv(qkv, **options)[used] * cotangent).sum()

    turned = oracle.rotate(cotangent, transpose=True) if used < 2 else cotangent
    expected = np.zeros(qkv.shape)
    expected[:, :, heads] = oracle.rms_norm_vjp(qkv[:, :, heads], turned, over="all_heads")[0] if used == 0 else turned
    assert_all_close(run(implementation, jax.grad(loss), qkv, kernels=int(used < 2)), expected)


@pytest.mark.parametrize("packing", ["concat", "grouped"])
def test_gated_weights_pack_and_unpack(packing):
    weights = (normal((5, 4 * 16)), normal((5, 2 * 8)), normal((5, 2 * 8), seed=1))
    options = dict(num_heads=4, num_kv_heads=2, packing=packing, gate=True)
    packed = pack_qkv(*weights, **options)
    assert_same_bits(unpack_qkv(packed, **options), weights)
    by_head = [w.reshape(5, heads, -1) for w, heads in zip(weights, (4, 2, 2), strict=True)]
    assert_same_bits(pack_qkv(*by_head, head_dim=8, **options), packed)
    found = apply_rope_qkv(packed, None, Rope.identity(), layout="shd", **options)
    assert_same_bits(found, (by_head[0][..., :8], *by_head[1:], by_head[0][..., 8:]))
