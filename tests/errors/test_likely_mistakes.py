"""Calls that once gave a wrong result in silence, or advice that led to one."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_all_close, assert_refused, assert_same_bits, normal, run

from jax_rope import Rope, apply_rope, apply_rope_and_cache, apply_rope_qkv, pack_qkv

X = normal((1, 2, 3, 8))


def weights(*shape):
    return [normal(shape, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("packing", ["concat", "grouped"])
@pytest.mark.parametrize("shape", [(5, 4, 8), (4, 4, 8), (4, 8), (2, 5, 4, 8)], ids=str)
def test_flax_kernels_are_packed_by_head_given_head_dim(shape, packing):
    packed = pack_qkv(*weights(*shape), num_heads=4, head_dim=8, packing=packing)
    assert_same_bits(packed, oracle.join_qkv(*weights(*shape), packing).reshape(*shape[:-2], -1))


@pytest.mark.parametrize("shape", [(5, 4, 8), (4, 8)], ids=str)
def test_weights_that_can_be_read_both_ways_need_head_dim(shape):
    assert_refused(lambda: pack_qkv(*weights(*shape), num_heads=4), "head_dim=8", "head_dim=2")
    packed = pack_qkv(*weights(*shape), num_heads=4, head_dim=2)
    assert_same_bits(packed, np.concatenate(weights(*shape), axis=-1))


@pytest.mark.parametrize(
    ("shape", "options"), [((5, 32), {}), ((32,), {}), ((4, 5, 32), {}), ((4, 32), {"head_dim": 8})]
)
def test_weights_with_one_reading_are_packed_flat(shape, options):
    packed = pack_qkv(*weights(*shape), num_heads=4, **options)
    assert_same_bits(packed, np.concatenate(weights(*shape), axis=-1))


def test_flax_kernels_of_unequal_heads_are_told_of_head_dim():
    kv = normal((5, 2, 8))
    assert_refused(lambda: pack_qkv(normal((5, 4, 8)), kv, kv, num_heads=4, num_kv_heads=2), "head_dim")


@pytest.mark.parametrize("counts", [{}, {"num_heads": 3}], ids=str)
def test_a_tuple_of_equal_shapes_is_q_k_and_v(implementation, counts):
    q, k, v = weights(*X.shape)
    found = run(implementation, lambda *qkv: apply_rope_qkv(qkv, implementation=implementation, **counts), q, k, v)
    assert_all_close(found, (oracle.rotate(q), oracle.rotate(k), v))


def test_head_dim_catches_a_wrong_head_count_under_a_partial_rope():
    qkv, rope, cache = normal((1, 2, 6 * 16)), Rope(4, span="front"), np.zeros((1, 2, 4, 8), np.float32)
    assert apply_rope_qkv(qkv, None, rope, num_heads=2, head_dim=16)[0].shape == (1, 2, 2, 16)
    wrong = dict(num_heads=4, head_dim=16)
    assert_refused(lambda: apply_rope_qkv(qkv, None, rope, **wrong), "head_dim", "num_heads")
    assert_refused(lambda: apply_rope_and_cache(qkv, cache, cache, None, rope, cache_index=0, **wrong), "head_dim")


@pytest.mark.parametrize(
    ("call", "mend"),
    [
        (lambda: apply_rope(X.reshape(1, 2, 24), None, Rope(8), layout="bsd"), "reshape"),
        (lambda: apply_rope(X.reshape(1, 2, 1, 24), None, Rope(8)), "reshape"),
        (lambda: apply_rope(np.concatenate([X, X], -1), None, Rope(8)), "gate"),
        (lambda: apply_rope_qkv((np.concatenate([X, X], -1), X, X), None, Rope(8)), "gate"),
        (lambda: apply_rope_qkv(normal((1, 2, 6 * 8)), None, Rope(8), num_heads=2, num_kv_heads=1), "gate"),
    ],
    ids=["flat", "flat, one head", "gated", "gated, separate", "gated, packed"],
)
def test_the_reshape_or_the_gate_is_named_before_span(call, mend):
    with pytest.raises(ValueError) as raised:
        call()
    assert mend in str(raised.value).lower().partition("span=")[0]


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "traced"])
def test_a_ref_as_a_cache_is_told_to_pass_its_value(wrap):
    def step(cache):
        return apply_rope_and_cache((X, X, X), cache, X, None, cache_index=0)

    assert_refused(lambda: wrap(step)(jax.new_ref(jnp.asarray(X))), "k_cache", "Ref", r"\w+\[\.\.\.\]")


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_a_flax_norm_is_told_what_to_pass(kind):
    nnx = pytest.importorskip("flax.nnx")
    module = getattr(nnx, kind)(8, rngs=nnx.Rngs(0))
    words = "[Ff]lax", "scale", rf"jax_rope\.{kind}"
    assert_refused(lambda: apply_rope(X, norm=module), *words)
    assert_refused(lambda: apply_rope_qkv((X, X, X), k_norm=module), "k_norm", *words)
