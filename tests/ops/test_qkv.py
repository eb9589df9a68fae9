"""`apply_rope_qkv`, and `pack_qkv` and `unpack_qkv`, which prepare its weights."""

import numpy as np
import oracle
import pytest
from checks import Norm, check_qkv, named
from helpers import DTYPES, assert_all_close, assert_same_bits, normal, run

from jax_rope import apply_rope_qkv, pack_qkv, unpack_qkv

PACKINGS = ["concat", "grouped"]

CASES = {
    "flat": dict(flat=True),
    "flat, grouped": dict(flat=True, packing="grouped", heads=(6, 2), pairing="interleaved"),
    "flat, no batch": dict(flat=True, layout="shd", norm=Norm()),
    "one kv head": dict(heads=(5, 1), packing="grouped"),
    "as many kv heads as q heads": dict(heads=(3, 3), packing="grouped", inv_freq=normal((3, 8))),
    "scale and span leave v alone": dict(dim=8, span="back", scale=2.0),
    "default positions, offset": dict(positions=None, offset=np.int32([7, -2])),
    "axes and blocks": dict(axes=(0, 0, 0, 0, 1, 1, 1, 1), blocks=2, norm=Norm(None)),
    "only q normed": dict(norm=(Norm(weight_offset=1.0), None)),
    "only k normed": dict(norm=(None, Norm(eps=0.1)), packing="grouped", dim=4, span="front"),
    "identity": dict(identity=True, d=7, packing="grouped"),
    "identity with a norm": dict(identity=True, norm=Norm(), flat=True),
}


@pytest.mark.parametrize(("dtype", "packing"), list(zip(DTYPES, PACKINGS * 2, strict=True)))
def test_dtypes_with_a_norm(implementation, dtype, packing):
    check_qkv(implementation, d=32, dtype=dtype, packing=packing, norm=Norm(dtype))


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_qkv(implementation, **case)


def test_defaults_are_native_concat_with_as_many_kv_heads():
    qkv = normal((2, 5, 6, 8))
    q, k, v = oracle.split_qkv(qkv, 2, 2)
    result = run("native", lambda qkv: apply_rope_qkv(qkv, num_heads=2), qkv.reshape(2, 5, 48))
    assert_all_close(result, (oracle.rotate(q), oracle.rotate(k), v))


@pytest.mark.parametrize(
    ("packing", "order"),
    [("concat", [0, 1, 2, 3, 10, 11, 20, 21]), ("grouped", [0, 1, 10, 20, 2, 3, 11, 21])],
)
def test_order_of_packed_heads(packing, order):
    q, k, v = np.float32([0, 1, 2, 3]), np.float32([10, 11]), np.float32([20, 21])
    assert pack_qkv(q, k, v, num_heads=4, num_kv_heads=2, packing=packing).tolist() == order
    assert oracle.join_qkv(q[:, None], k[:, None], v[:, None], packing).ravel().tolist() == order


@pytest.mark.parametrize("leading", [(), (5,), (2, 5)], ids=["bias", "weight", "stacked weights"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_pack_and_unpack(packing, leading):
    packed = normal((*leading, 10, 4), "bfloat16")
    weights = [w.reshape(*leading, -1) for w in oracle.split_qkv(packed, 6, 2, packing)]
    options = {"num_heads": 6, "num_kv_heads": 2, "packing": packing}
    assert_same_bits(pack_qkv(*weights, **options), packed.reshape(*leading, 40))
    assert_same_bits(unpack_qkv(packed.reshape(*leading, 40), **options), weights)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_projection_equals_three_separate_ones(implementation, packing):
    x = normal((2, 5, 6))
    weights = [normal((6, heads * 8), seed=seed) for seed, heads in enumerate((4, 2, 2))]
    options = {"num_heads": 4, "num_kv_heads": 2, "packing": packing}
    qkv = x @ np.asarray(pack_qkv(*weights, **options))
    result = run(implementation, lambda x: apply_rope_qkv(x, implementation=implementation, **options), qkv)
    q, k, v = ((oracle.f64(x) @ weight).reshape(2, 5, -1, 8) for weight in weights)
    assert_all_close(result, (oracle.rotate(q), oracle.rotate(k), v))
