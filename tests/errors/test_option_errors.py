"""Bad norms, tables, gates, joined inputs and caches are refused while tracing, with a message that names them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_refused

import jax_rope
from jax_rope import LayerNorm, Quantized, RMSNorm, Rope, Tables


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


def ints(*shape):
    return np.zeros(shape, np.int32)


def tables(*shape, **fields):
    return Tables(ones(*shape), ones(*shape), **{"per": "pair", **fields})


def caches(*shape, dtype="float32", **more):
    return dict(k_cache=ones(*shape, dtype=dtype), v_cache=ones(*shape, dtype=dtype), **more)


def scaled(*scales, values="int8", dtype="float32"):
    return Quantized(ones(2, 9, 2, 8, dtype=values), ones(*scales, dtype=dtype))


Q, K = ones(2, 5, 4, 8), ones(2, 5, 2, 8)
HEADS, NO_HEADS = dict(num_heads=4, num_kv_heads=2), dict(num_heads=None, num_kv_heads=None)
PAGED = dict(cache_index=None, slots=ints(2, 5))
STACKED = caches(3, 2, 9, 2, 8, cache_layout="lbshd")

# For each function, a call that works.
GOOD = {
    "apply_rope": dict(x=(Q, K)),
    "apply_rope_tables": dict(x=(Q, K), cos=ones(2, 5, 1, 4), sin=ones(2, 5, 1, 4), per="pair"),
    "apply_rope_qkv": dict(qkv=ones(2, 5, 64), **HEADS),
    "apply_rope_joint": dict(qkvs=[ones(2, 2, 64), ones(2, 3, 64)], **HEADS),
    "apply_rope_and_cache": dict(qkv=ones(2, 5, 64), **caches(2, 9, 2, 8), positions=None, cache_index=0, **HEADS),
    "apply_rope_and_cache_latent": dict(
        q=Q, latent=ones(2, 5, 20), cache=ones(2, 9, 20), positions=None, rope=Rope(4, span="back"), cache_index=0
    ),
}

# What to change in the good call, then the words that the message must hold.
BAD_TABLES = {
    "inv_freq with tables": (dict(rope=tables(5, 4), inv_freq=ones(4)), "inv_freq"),
    "seq_len with tables": (dict(rope=tables(5, 4), seq_len=9), "seq_len"),
    "positions with tables by token": (dict(rope=tables(2, 5, 4), positions=ints(5)), "positions"),
    "offset with tables by token": (dict(rope=tables(2, 5, 4), offset=1), "offset"),
    "offset with tables by head": (dict(rope=tables(2, 5, 1, 4), offset=ints(2)), "offset"),
    "too few rows": (dict(rope=tables(4, 4)), "4", "5"),
    "tables of another length": (dict(rope=tables(2, 6, 1, 4)), "6"),
    "tables of one token": (dict(rope=tables(2, 1, 1, 4)), "5"),
    "tables of another batch": (dict(rope=tables(3, 5, 1, 4)), "3"),
    "tables for q's heads alone": (dict(rope=tables(2, 5, 4, 4)), "heads", "4", "2"),
    "tables narrower than the head": (dict(rope=tables(5, 2)), "span"),
}
BAD_PROJECTION = BAD_TABLES | {
    "a weight for other heads": (dict(k_norm=RMSNorm(ones(4, 8))), "k_norm", r"\(8,\)", r"\(2, 8\)"),
    "a flat weight by head": (dict(k_norm=RMSNorm(ones(16))), "k_norm", "over='all_heads'", "reshape", r"\(2, 8\)"),
    "a flat bias by head": (dict(k_norm=LayerNorm(bias=ones(16))), "bias", "over='all_heads'", "reshape"),
    "a flat weight for other heads": (dict(q_norm=RMSNorm(ones(16), over="all_heads")), "q_norm", r"\(32,\)"),
    "a transposed weight": (dict(q_norm=RMSNorm(ones(8, 4))), "q_norm", r"\(4, 8\)"),
    "a scalar weight": (dict(v_norm=RMSNorm(ones())), "v_norm", r"\(8,\)"),
    "a bias of another width": (dict(k_norm=LayerNorm(ones(8), ones(7))), "bias", "k_norm", r"\(2, 8\)"),
    "an integer bias": (dict(k_norm=LayerNorm(bias=ints(8))), "bias", "int32"),
    "a weight for a norm": (dict(v_norm=ones(8)), "v_norm"),
    "a multiplier of another length": (dict(q_multiplier=ones(2, 4)), "q_multiplier"),
    "a multiplier by head": (dict(q_multiplier=ones(2, 5, 4)), "q_multiplier"),
    "a word for a multiplier": (dict(q_multiplier="half"), "q_multiplier"),
    "a gate that is not there": (dict(gate=True), "gate"),
    "an array for the gate": (dict(gate=Q), "gate"),
    "another head_dim": (dict(head_dim=16), "head_dim", "16"),
    "a head_dim of 0": (dict(head_dim=0), "head_dim"),
    "packed, head_dim alone": (dict(NO_HEADS, head_dim=8), "num_heads"),
    "num_kv_heads is not inferred": (dict(num_kv_heads=None, head_dim=8), "num_kv_heads"),
}
BAD_QKV = {
    "two arrays": (dict(qkv=(Q, K)), "qkv", "2"),
    "flat arrays and no sizes": (dict(NO_HEADS, qkv=(ones(2, 5, 32), ones(2, 5, 16), ones(2, 5, 16))), "head_dim"),
    "separate, other counts": (dict(qkv=(Q, K, K), num_kv_heads=4), "num_kv_heads"),
    "separate, another head_dim": (dict(qkv=(Q, K, K), head_dim=4), "head_dim"),
    "separate, v of other tokens": (dict(qkv=(Q, K, ones(2, 4, 2, 8))), "4", "5"),
    "separate, v of other heads": (dict(qkv=(Q, K, ones(2, 5, 3, 8))), "3"),
    "separate, q too narrow for a gate": (dict(qkv=(Q, K, K), gate=True), "gate"),
    "stacked, other counts": (dict(qkv=ones(2, 5, 3, 4, 8)), "num_kv_heads"),
    "stacked, not three": (dict(NO_HEADS, qkv=ones(2, 5, 4, 4, 8)), "qkv"),
}
BAD = {
    "apply_rope": BAD_TABLES
    | {
        "inverse with tables": (dict(rope=tables(5, 4), inverse=True), "inverse"),
        "inverse with a layer norm": (dict(norm=(LayerNorm(), None), inverse=True), "inverse"),
        "a weight for other heads": (dict(norm=(None, RMSNorm(ones(32)))), "norm", r"\(2, 8\)"),
    },
    "apply_rope_tables": {
        "tables for q's heads alone": (dict(cos=ones(2, 5, 4, 4), sin=ones(2, 5, 4, 4)), "heads"),
        "heads before tokens": (
            dict(x=ones(2, 4, 5, 8), layout="bhsd", cos=ones(2, 1, 5, 4), sin=ones(2, 1, 5, 4)),
            "5",
        ),
        "positions with tables by head": (dict(positions=ints(5)), "positions"),
    },
    "apply_rope_qkv": BAD_PROJECTION | BAD_QKV,
    "apply_rope_joint": BAD_PROJECTION
    | {
        "no inputs": (dict(qkvs=[]), "qkvs"),
        "an array for the list": (dict(qkvs=ones(2, 5, 64), layout="shd"), "qkvs"),
        "batches differ": (dict(qkvs=[ones(2, 2, 64), ones(3, 3, 64)]), "qkvs"),
        "widths differ": (dict(qkvs=[ones(2, 2, 64), ones(2, 3, 128)], rope=Rope(4, span="front")), "qkvs"),
        "heads differ": (dict(NO_HEADS, qkvs=[(Q, K, K), (Q, Q, Q)]), "qkvs"),
        "dtypes differ": (dict(qkvs=[ones(2, 2, 64), ones(2, 3, 64, dtype="bfloat16")]), "bfloat16"),
        "three norms for two inputs": (dict(q_norm=[RMSNorm()] * 3), "q_norm", "3", "2"),
        "positions for one input": (dict(positions=ints(3)), "positions", "5"),
    },
    "apply_rope_and_cache": BAD_PROJECTION
    | BAD_QKV
    | {
        f"cache_layout {layout}": (dict(cache_layout=layout), "cache_layout")
        for layout in [
            "",
            "bsdh",
            "bshhd",
            "bsd",
            "bhd",
            "bsxd",
            "BSHD",
            "b(sh)d",
            "bs(h)d",
            "bs(h2d)",
            "bs(h2d",
            "bs2(h2)d",
            4,
        ]
    }
    | {
        "a batch with slots": (dict(PAGED, cache_layout="bshd"), "cache_layout", "slots"),
        "pages with cache_index": (dict(cache_layout="pshd"), "cache_layout", "cache_index"),
        "no batch in the cache": (caches(9, 2, 8, cache_layout="shd"), "cache_layout"),
        "no batch in the input": (dict(qkv=ones(5, 64), layout="shd", cache_layout="bshd"), "cache_layout"),
        "a layout that does not fit": (dict(cache_layout="bhsd"), "bhsd", r"\(2, 9, 2, 8\)"),
        "a layout of another rank": (dict(cache_layout="lbshd", layer=0), "lbshd", r"\(2, 9, 2, 8\)"),
        "three for k and v": (
            dict(k_cache=ones(2, 3, 9, 2, 8), v_cache=None, cache_layout="b2shd"),
            "b2shd",
            r"\(2, 3, 9, 2, 8\)",
        ),
        "K for 2K": (dict(v_cache=None, cache_layout="bs(h2)d"), r"bs\(h2\)d", r"\(2, 9, 2, 8\)"),
        "two arrays for one": (caches(2, 9, 4, 8, cache_layout="bs(h2)d"), "v_cache"),
        "one array for two": (dict(v_cache=None), "v_cache"),
        "one array for two widths": (
            dict(qkv=(Q, K, ones(2, 5, 2, 6)), k_cache=ones(2, 9, 4, 8), v_cache=None, cache_layout="bs(2h)d"),
            "6",
        ),
        "layers differ": (dict(STACKED, v_cache=ones(4, 2, 9, 2, 8), layer=0), "v_cache"),
        "no layer": (STACKED, "layer"),
        "a layer and no l": (dict(layer=0), "layer"),
        "the layer after the last": (dict(STACKED, layer=3), "layer", "3"),
        "a negative layer": (dict(STACKED, layer=-1), "layer", "-1"),
        "a NumPy layer out of range": (dict(STACKED, layer=np.int64(2**32)), "layer"),
        "a JAX layer out of range": (dict(STACKED, layer=jnp.int32(3)), "layer", "3"),
        "a float layer": (dict(STACKED, layer=1.0), "layer"),
        "a layer for each sequence": (dict(STACKED, layer=ints(2)), "layer"),
        "int8 without scales": (caches(2, 9, 2, 8, dtype="int8"), "k_scale"),
        "int8 without v's scale": (caches(2, 9, 2, 8, dtype="int8", k_scale=1.0), "v_scale"),
        "uint8": (caches(2, 9, 2, 8, dtype="uint8", k_scale=1.0, v_scale=1.0), "uint8"),
        "a fixed scale beside Quantized": (dict(k_cache=scaled(2, 9, 2), k_scale=1.0), "k_scale"),
        "v's fixed scale beside one Quantized": (
            dict(
                k_cache=Quantized(ones(2, 9, 4, 8, dtype="int8"), ones(2, 9, 4)),
                v_cache=None,
                cache_layout="bs(h2)d",
                v_scale=1.0,
            ),
            "v_scale",
        ),
        "scales by token": (dict(v_cache=scaled(2, 9)), "scales", r"\(2, 9, 2\)"),
        "scales by channel": (dict(k_cache=scaled(2, 9, 2, 8)), "scales"),
        "integer scales": (dict(k_cache=scaled(2, 9, 2, dtype="int32")), "scales", "int32"),
        "Quantized bfloat16": (dict(k_cache=scaled(2, 9, 2, values="bfloat16")), "bfloat16", "int8"),
        "a plain tuple for Quantized": (dict(k_cache=tuple(scaled(2, 9, 2))), "k_cache"),
    },
    "apply_rope_and_cache_latent": {
        "a rope that turns nothing": (dict(rope=Rope.identity()), "rope"),
        "no rope": (dict(rope=None), "rope"),
        "a norm after the rope": (dict(norm=RMSNorm(after_rope=True)), "after_rope"),
        "a weight over both parts": (dict(norm=RMSNorm(ones(20))), "norm", r"\(16,\)"),
        "a latent narrower than the rope": (dict(latent=ones(2, 5, 2), cache=ones(2, 9, 2)), "latent"),
        "a latent of other tokens": (dict(latent=ones(2, 4, 20)), "latent"),
        "a cache of the latent's first part": (dict(cache=ones(2, 9, 16)), "cache", "20"),
        "a pair the wrong way round": (dict(cache=(ones(2, 9, 4), ones(2, 9, 16))), "cache", "16"),
        "a pair of other rows": (dict(cache=(ones(2, 9, 16), ones(2, 8, 4))), "cache"),
        "three caches": (dict(cache=(ones(2, 9, 16), ones(2, 9, 4), ones(2, 9, 4))), "cache"),
        "heads in the layout": (dict(cache=ones(2, 9, 1, 20), cache_layout="bshd"), "cache_layout"),
        "a 2 in the layout": (dict(cache=ones(2, 2, 9, 20), cache_layout="b2sd"), "cache_layout"),
        "no place": (dict(cache_index=None), "cache_index", "slots"),
        "two places": (dict(slots=ints(2, 5)), "cache_index", "slots"),
        "no layer": (dict(cache=ones(3, 2, 9, 20), cache_layout="lbsd"), "layer"),
        "int8 without its scale": (dict(cache=ones(2, 9, 20, dtype="int8")), "cache_scale"),
        "a scale for floats": (dict(cache_scale=2.0), "cache_scale"),
        "a scale that is no scalar": (dict(cache=ones(2, 9, 20, dtype="int8"), cache_scale=ones(4)), "cache_scale"),
        "frequencies by head": (dict(inv_freq=ones(4, 2)), "inv_freq"),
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
    assert_refused(lambda: jax.eval_shape(lambda: call(name, **changes)), *words)


@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
@pytest.mark.parametrize("field", [dict(over="heads"), dict(after_rope="yes"), dict(eps=-1.0)], ids=str)
def test_bad_fields_of_a_norm(kind, field):
    assert_refused(lambda: kind(**field), *field)


@pytest.mark.parametrize(
    "field", [dict(per="head"), dict(pairing="neox"), dict(span="middle"), dict(blocks=0)], ids=str
)
def test_bad_fields_of_tables(field):
    assert_refused(lambda: call("apply_rope", rope=tables(5, 4, **field)), *field)


def test_tables_have_no_default_per():
    assert_refused(lambda: Tables(ones(5, 4), ones(5, 4)), "per")


def test_with_rope_takes_no_tables():
    assert_refused(lambda: jax_rope.with_rope(jax.nn.dot_product_attention, tables(5, 4)), "rope")


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("name", ["apply_rope_qkv", "apply_rope_joint"])
@pytest.mark.parametrize("multiplier", [ones(2, 5), ones()], ids=["by token", "scalar"])
def test_the_multiplier_has_no_derivative(implementation, derivative, name, multiplier):
    def loss(multiplier):
        return call(name, q_multiplier=multiplier, implementation=implementation)[0].sum()

    assert_refused(lambda: jax.eval_shape(derivative(loss), multiplier), "q_multiplier")


def test_the_latent_write_has_no_derivative(implementation):
    def loss(q):
        return call("apply_rope_and_cache_latent", q=q, implementation=implementation)[0].sum()

    assert_refused(lambda: jax.eval_shape(jax.grad(loss), Q), "apply_rope_and_cache(_latent)?")
