"""Bad input is refused while tracing, with a message that names the argument."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_refused

import jax_rope
from jax_rope import RMSNorm, Rope
from jax_rope.scaling import Dynamic


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


def ints(*shape):
    return np.zeros(shape, np.int32)


X, K = ones(2, 5, 4, 8), ones(2, 5, 1, 8)
MROPE = Rope.multimodal(8, (2, 1, 1))
FLOAT8_CACHES = dict.fromkeys(["k_cache", "v_cache"], ones(2, 9, 2, 8, dtype="float8_e4m3fn"))
SEPARATE = dict(num_heads=None, num_kv_heads=None)

# For each function, a call that works.
GOOD = {
    "apply_rope": dict(x=X),
    "apply_rope_tables": dict(x=X, cos=ones(5, 4), sin=ones(5, 4), per="pair"),
    "apply_rope_qkv": dict(qkv=ones(2, 5, 64), num_heads=4, num_kv_heads=2),
    "apply_rope_and_cache": dict(
        qkv=ones(2, 5, 64),
        k_cache=ones(2, 9, 2, 8),
        v_cache=ones(2, 9, 2, 8),
        positions=ints(5),
        num_heads=4,
        num_kv_heads=2,
        cache_index=0,
    ),
    "pack_qkv": dict(wq=ones(3, 32), wk=ones(3, 16), wv=ones(3, 16), num_heads=4, num_kv_heads=2),
    "unpack_qkv": dict(w=ones(3, 64), num_heads=4, num_kv_heads=2),
    "packed_positions": dict(cu_seqlens=[0, 2, 5], total_tokens=5),
    "grid_positions": dict(grid_thw=[[1, 4, 6]], merge_size=2),
}


def tables(*shape, dtype="float32"):
    return dict(cos=ones(*shape, dtype=dtype), sin=ones(*shape, dtype=dtype))


def caches(*shape, dtype="float32"):
    return dict(k_cache=ones(*shape, dtype=dtype), v_cache=ones(*shape, dtype=dtype))


# What to change in the good call, then the words that the message must hold.
BAD_ANGLES = {
    "rope of None": (dict(rope=None), "rope", "identity"),
    "rope of another type": (dict(rope=10_000.0), "rope"),
    "rope narrower than the head, no span": (dict(rope=Rope(4)), "span", "4", "8"),
    "rope wider than the head": (dict(rope=Rope(10, span="front")), "10", "8"),
    "positions of another length": (dict(positions=ints(4)), "positions", "4"),
    "one position for five tokens": (dict(positions=ints(2, 1)), "positions"),
    "positions of another batch": (dict(positions=ints(3, 5)), "positions", "3"),
    "transposed positions": (dict(positions=ints(5, 2)), "positions"),
    "scalar positions": (dict(positions=3), "positions"),
    "position axes for a plain rope": (dict(positions=ints(3, 2, 5)), "positions"),
    "no position axes": (dict(rope=MROPE, positions=ints(2, 5)), "positions"),
    "position axes without a batch": (dict(rope=MROPE, positions=ints(3, 5)), "positions"),
    "too many position axes": (dict(rope=MROPE, positions=ints(4, 2, 5)), "positions"),
    "bfloat16 positions": (dict(positions=ones(5, dtype="bfloat16")), "positions", "bfloat16"),
    "float16 positions": (dict(positions=ones(5, dtype="float16")), "positions", "float16"),
    "a mask for positions": (dict(positions=ones(5, dtype="bool")), "positions", "bool"),
    "positions beyond int32": (dict(positions=np.arange(5) + 2**31), "positions", "int32"),
    "offset beyond int32": (dict(offset=2**31), "offset", "int32"),
    "offset below int32": (dict(offset=np.int64([0, -(2**31) - 1])), "offset", "int32"),
    "offset of another batch": (dict(offset=ints(5)), "offset"),
    "offset by token": (dict(offset=ints(2, 5)), "offset"),
    "inv_freq of another length": (dict(rope=Rope(8), inv_freq=ones(8)), "inv_freq"),
    "inv_freq for other heads": (dict(inv_freq=ones(3, 4)), "inv_freq"),
    "16-bit inv_freq": (dict(inv_freq=ones(4, dtype="bfloat16")), "inv_freq", "bfloat16"),
    "no seq_len for a dynamic rope": (dict(rope=Rope(8, scaling=Dynamic(2.0, 8))), "seq_len"),
    "an array for scale": (dict(scale=ones(4)), "scale"),
    "NaN for scale": (dict(scale=float("nan")), "scale"),
    "unknown layout": (dict(layout="bdsh"), "layout", "bshd"),
    "unknown implementation": (dict(implementation="cuda"), "implementation", "native"),
}
BAD_X = {
    "integer x": (dict(x=ints(2, 5, 4, 8)), "int32"),
    "complex x": (dict(x=X.astype(np.complex64)), "complex64"),
    "no arrays": (dict(x=()), "x"),
    "rank 3 with no layout": (dict(x=X[0]), "layout"),
    "rank 5": (dict(x=X[None]), "x"),
    "layout of another rank": (dict(layout="shd"), "layout"),
    "arrays of two ranks": (dict(x=(X, K[:, :, 0])), "x"),
    "arrays of two lengths": (dict(x=(X, K[:, :4])), "4", "5"),
    "arrays of two batches": (dict(x=(X, K[:1])), "1", "2"),
    "two widths, no span": (dict(x=(X, ones(2, 5, 1, 16))), "16"),
}
BAD_SPLIT = {
    "no heads": (dict(num_heads=0), "num_heads"),
    "fractional heads": (dict(num_heads=4.5), "num_heads"),
    "heads that do not divide the width": (dict(num_heads=6), "num_heads"),
    "unknown packing": (dict(packing="interleaved"), "packing", "grouped"),
}
BAD_QKV = {
    **BAD_SPLIT,
    "another number of heads": (dict(qkv=ones(2, 5, 7, 8)), "qkv", "7"),
    "uneven groups": (dict(qkv=ones(2, 5, 7, 8), num_heads=3, packing="grouped"), "grouped"),
    "integer qkv": (dict(qkv=ints(2, 5, 64)), "qkv", "int32"),
    "no batch and no layout": (dict(qkv=ones(5, 64)), "layout"),
    "layout without heads": (dict(layout="bsd"), "layout"),
    "a bare weight for a norm": (dict(q_norm=ones(8)), "RMSNorm"),
    "a weight for the whole projection": (dict(k_norm=RMSNorm(ones(64))), "weight", "64"),
    "inv_freq by head for fewer k heads": (dict(inv_freq=ones(4, 4)), "inv_freq"),
}
BAD = {
    "apply_rope": {
        **BAD_X,
        **BAD_ANGLES,
        "odd width": (dict(x=ones(2, 5, 4, 7)), "7"),
        "batched positions with no batch": (dict(x=X[0], layout="shd", positions=ints(2, 5)), "positions"),
        "inv_freq by head for fewer k heads": (dict(x=(X, K), inv_freq=ones(4, 4)), "inv_freq"),
        "norm with inverse": (dict(norm=RMSNorm(), inverse=True), "norm", "inverse"),
        "inverse of a zero scale": (dict(scale=0.0, inverse=True), "scale"),
        "too few norms": (dict(x=(X, K), norm=(RMSNorm(),)), "norm"),
        "a bare weight for a norm": (dict(norm=ones(8)), "RMSNorm"),
        "a weight for the span alone": (dict(rope=Rope(4, span="front"), norm=RMSNorm(ones(4))), "weight"),
        "a weight for other heads": (dict(norm=RMSNorm(ones(3, 8))), "weight"),
        "an integer weight": (dict(norm=RMSNorm(ints(8))), "weight", "int32"),
    },
    "apply_rope_tables": {
        **BAD_X,
        "unknown per": (dict(per="half"), "per", "channel"),
        "unknown pairing": (dict(pairing="neox"), "pairing", "interleaved"),
        "unknown span": (dict(span="middle"), "span", "front"),
        "tables of two shapes": (dict(sin=ones(6, 4)), "cos", "sin"),
        "integer tables": (tables(5, 4, dtype="int32"), "cos", "int32"),
        "tables of rank 1": (tables(4), "cos"),
        "tables with a head axis and axes": (dict(tables(1, 2, 5, 1, 4), axes=(0,) * 4), "cos"),
        "channel tables read as pairs": (tables(5, 8), "per"),
        "pair tables read as channels": (dict(per="channel"), "span"),
        "odd channel tables": (dict(tables(5, 3), per="channel", span="front"), "3"),
        "too few rows": (tables(4, 4), "rows"),
        "position past the table": (dict(positions=[0, 1, 2, 3, 5]), "positions", "5"),
        "negative position": (dict(positions=[0, 1, 2, 3, -1]), "positions", "-1"),
        "float positions": (dict(positions=ones(5)), "positions", "float32"),
        "positions with tables by token": (dict(tables(2, 5, 4), positions=ints(5)), "positions"),
        "tables for other tokens": (tables(2, 6, 4), "cos", "6"),
        "tables for another batch": (tables(3, 5, 4), "cos", "3"),
        "axes of another length": (dict(tables(2, 5, 4), axes=(0, 1)), "axes"),
        "an axis with no table": (dict(tables(2, 5, 4), axes=(0, 1, 2, 0)), "axes"),
        "a negative axis": (dict(tables(2, 5, 4), axes=(0, 1, -1, 0)), "axes"),
        "blocks that do not divide": (dict(blocks=3), "blocks"),
    },
    "apply_rope_qkv": BAD_ANGLES | BAD_QKV,
    "apply_rope_and_cache": {
        **BAD_ANGLES,
        **BAD_QKV,
        "nowhere to write": (dict(cache_index=None), "cache_index", "slots"),
        "two places to write": (dict(slots=ints(2, 5)), "cache_index", "slots"),
        "packed with no head count": (SEPARATE, "num_heads"),
        "two arrays for qkv": (dict(SEPARATE, qkv=(X, K)), "qkv"),
        "v for other tokens": (dict(SEPARATE, qkv=(X, X[:, :, :2], X[:, :4, :2])), "4"),
        "cache_index of another batch": (dict(cache_index=ints(5)), "cache_index"),
        "float cache_index": (dict(cache_index=1.0), "cache_index"),
        "cache_index beyond int32": (dict(cache_index=2**32), "cache_index", "int32"),
        "slots of another shape": (dict(cache_index=None, slots=ints(10)), "slots"),
        "float slots": (dict(cache_index=None, slots=ones(2, 5)), "slots"),
        "caches for another batch": (caches(3, 9, 2, 8), "k_cache", "3"),
        "caches with heads first": (caches(2, 2, 9, 8), "k_cache"),
        "v_cache of another width": (dict(v_cache=ones(2, 9, 2, 16)), "v_cache", "16"),
        "caches of rank 3": (caches(18, 2, 8), "k_cache"),
        "integer caches": (caches(2, 9, 2, 8, dtype="int8"), "k_cache", "int8"),
        "a scale for a cache that stores none": (dict(k_scale=2.0), "k_scale", "float8_e4m3fn"),
        "a zero scale": (dict(FLOAT8_CACHES, v_scale=0.0), "v_scale"),
        "scales for other heads": (dict(FLOAT8_CACHES, k_scale=ones(4)), "k_scale"),
    },
    "pack_qkv": {
        **BAD_SPLIT,
        "wk of another width": (dict(wk=ones(3, 32)), "wk"),
        "wv for other inputs": (dict(wv=ones(4, 16)), "wv"),
    },
    "unpack_qkv": BAD_SPLIT,
    "packed_positions": {
        "lengths for boundaries": (dict(cu_seqlens=[2, 3]), "cu_seqlens", "0"),
        "decreasing": (dict(cu_seqlens=[0, 4, 3]), "cu_seqlens"),
        "more than total_tokens": (dict(total_tokens=4), "cu_seqlens", "total_tokens"),
        "floats": (dict(cu_seqlens=[0.0, 2.0]), "cu_seqlens"),
        "rank 2": (dict(cu_seqlens=[[0, 2, 5]]), "cu_seqlens"),
        "no boundaries": (dict(cu_seqlens=[]), "cu_seqlens"),
        "negative total_tokens": (dict(total_tokens=-1), "total_tokens"),
        "an offset for each boundary": (dict(offsets=[0, 0, 0]), "offsets"),
        "positions beyond int32": (dict(offsets=[0, 2**31 - 2]), "int32"),
    },
    "grid_positions": {
        "a side that is not divided": (dict(grid_thw=[[1, 4, 5]]), "grid_thw", "merge_size"),
        "a negative side": (dict(grid_thw=[[1, -4, 6]]), "grid_thw"),
        "two columns": (dict(grid_thw=[[4, 6]]), "grid_thw"),
        "floats": (dict(grid_thw=[[1.0, 4.0, 6.0]]), "grid_thw"),
        "no merge_size": (dict(merge_size=0), "merge_size"),
        "more than total_tokens": (dict(total_tokens=23), "total_tokens", "24"),
    },
}


def call(name, **changes):
    return getattr(jax_rope, name)(**GOOD[name] | changes)


@pytest.mark.parametrize("name", GOOD)
def test_the_unchanged_call_is_accepted(name):
    assert all(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda: call(name))))


@pytest.mark.parametrize(("name", "mistake"), [(name, mistake) for name in BAD for mistake in BAD[name]])
def test_bad_arguments(name, mistake):
    changes, *words = BAD[name][mistake]
    for choice in [{}] if name.endswith("pack_qkv") else [{}, {"implementation": "xla"}]:
        assert_refused(lambda choice=choice: jax.eval_shape(lambda: call(name, **choice | changes)), *words)


@pytest.mark.parametrize(
    ("name", "argument", "value", "word"),
    [
        ("apply_rope", "scale", 2.0, "scale"),
        ("apply_rope_tables", "scale", 2.0, "scale"),
        ("apply_rope_qkv", "num_heads", 4, "num_heads"),
        ("packed_positions", "total_tokens", 5, "total_tokens"),
        ("grid_positions", "merge_size", 2, "merge_size"),
        ("grid_positions", "grid_thw", ints(1, 3), "total_tokens"),
    ],
)
def test_what_must_be_known_cannot_be_traced(name, argument, value, word):
    assert_refused(lambda: jax.eval_shape(lambda value: call(name, **{argument: value}), value), word)


@pytest.mark.parametrize("eps", [-1e-6, float("nan")])
def test_bad_eps(eps):
    assert_refused(lambda: call("apply_rope", norm=RMSNorm(eps=eps)), "eps")


def test_per_has_no_default():
    assert_refused(lambda: jax_rope.apply_rope_tables(X, **tables(5, 4)), "per")


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("argument", ["qkv", "v_cache"])
def test_the_cache_write_has_no_derivative(implementation, derivative, argument):
    def loss(value):
        outputs = call("apply_rope_and_cache", implementation=implementation, **{argument: value})
        return sum(output.sum() for output in outputs)

    value = GOOD["apply_rope_and_cache"][argument]
    assert_refused(lambda: jax.eval_shape(derivative(loss), value), "apply_rope_and_cache", "apply_rope_qkv")


@pytest.mark.parametrize("name", [name for name in GOOD if not name.endswith("pack_qkv")])
def test_a_platform_without_kernels_falls_back_unless_native_is_demanded(name):
    first, value = next(iter(GOOD[name].items()))
    known = {"total_tokens": 24} if name == "grid_positions" else {}

    def lower(implementation):
        function = jax.jit(lambda value: call(name, implementation=implementation, **known, **{first: value}))
        return function.trace(np.asarray(value)).lower(lowering_platforms=("tpu",)).as_text()

    assert not re.search(r"custom_call @jax_rope", lower(None))
    with pytest.raises((ValueError, RuntimeError), match="native"):
        lower("native")
