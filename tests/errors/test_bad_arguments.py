"""Bad input is refused while tracing, with a message that names the argument."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_refused

import jax_rope
from jax_rope import LayerNorm, Quantized, RMSNorm, Rope, Tables
from jax_rope.scaling import Dynamic


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


def ints(*shape):
    return np.zeros(shape, np.int32)


def tables(*shape, dtype="float32"):
    return dict(cos=ones(*shape, dtype=dtype), sin=ones(*shape, dtype=dtype))


def as_tables(*shape, **fields):
    return Tables(ones(*shape), ones(*shape), **{"per": "pair", **fields})


def caches(*shape, dtype="float32", **more):
    return dict(k_cache=ones(*shape, dtype=dtype), v_cache=ones(*shape, dtype=dtype), **more)


def scaled(*scales, values="int8", dtype="float32"):
    return Quantized(ones(2, 9, 2, 8, dtype=values), ones(*scales, dtype=dtype))


X, K, KV = ones(2, 5, 4, 8), ones(2, 5, 1, 8), ones(2, 5, 2, 8)
MROPE = Rope.multimodal(8, (2, 1, 1))
FLOAT8_CACHES = dict.fromkeys(["k_cache", "v_cache"], ones(2, 9, 2, 8, dtype="float8_e4m3fn"))
HEADS, NO_HEADS = dict(num_heads=4, num_kv_heads=2), dict(num_heads=None, num_kv_heads=None)
PAGED = dict(cache_index=None, slots=ints(2, 5))
STACKED = caches(3, 2, 9, 2, 8, cache_layout="lbshd")

# Calls that work, each named by its function and, after a comma, by what sets it apart.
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
    "apply_rope, q and k": dict(x=(X, KV)),
    "apply_rope_tables, by token": dict(x=(X, KV), cos=ones(2, 5, 1, 4), sin=ones(2, 5, 1, 4), per="pair"),
    "apply_rope_joint": dict(qkvs=[ones(2, 2, 64), ones(2, 3, 64)], **HEADS),
    "apply_rope_and_cache, no positions": dict(
        qkv=ones(2, 5, 64), **caches(2, 9, 2, 8), positions=None, cache_index=0, **HEADS
    ),
    "apply_rope_and_cache_latent": dict(
        q=X, latent=ones(2, 5, 20), cache=ones(2, 9, 20), positions=None, rope=Rope(4, span="back"), cache_index=0
    ),
    "pack_qkv": dict(wq=ones(3, 32), wk=ones(3, 16), wv=ones(3, 16), num_heads=4, num_kv_heads=2),
    "unpack_qkv": dict(w=ones(3, 64), num_heads=4, num_kv_heads=2),
    "packed_positions": dict(cu_seqlens=[0, 2, 5], total_tokens=5),
    "grid_positions": dict(grid_thw=[[1, 4, 6]], merge_size=2),
}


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
BAD_TABLES = {
    "inv_freq with tables": (dict(rope=as_tables(5, 4), inv_freq=ones(4)), "inv_freq"),
    "seq_len with tables": (dict(rope=as_tables(5, 4), seq_len=9), "seq_len"),
    "positions with tables by token": (dict(rope=as_tables(2, 5, 4), positions=ints(5)), "positions"),
    "offset with tables by token": (dict(rope=as_tables(2, 5, 4), offset=1), "offset"),
    "offset with tables by head": (dict(rope=as_tables(2, 5, 1, 4), offset=ints(2)), "offset"),
    "too few rows": (dict(rope=as_tables(4, 4)), "4", "5"),
    "tables of another length": (dict(rope=as_tables(2, 6, 1, 4)), "6"),
    "tables of one token": (dict(rope=as_tables(2, 1, 1, 4)), "5"),
    "tables of another batch": (dict(rope=as_tables(3, 5, 1, 4)), "3"),
    "tables for q's heads alone": (dict(rope=as_tables(2, 5, 4, 4)), "heads", "4", "2"),
    "tables narrower than the head": (dict(rope=as_tables(5, 2)), "span"),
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
    "an array for the gate": (dict(gate=X), "gate"),
    "another head_dim": (dict(head_dim=16), "head_dim", "16"),
    "a head_dim of 0": (dict(head_dim=0), "head_dim"),
    "packed, head_dim alone": (dict(NO_HEADS, head_dim=8), "num_heads"),
    "num_kv_heads is not inferred": (dict(num_kv_heads=None, head_dim=8), "num_kv_heads"),
}
BAD_FORMS = {
    "two arrays": (dict(qkv=(X, KV)), "qkv", "2"),
    "flat arrays and no sizes": (dict(NO_HEADS, qkv=(ones(2, 5, 32), ones(2, 5, 16), ones(2, 5, 16))), "head_dim"),
    "separate, other counts": (dict(qkv=(X, KV, KV), num_kv_heads=4), "num_kv_heads"),
    "separate, another head_dim": (dict(qkv=(X, KV, KV), head_dim=4), "head_dim"),
    "separate, v of other tokens": (dict(qkv=(X, KV, ones(2, 4, 2, 8))), "4", "5"),
    "separate, v of other heads": (dict(qkv=(X, KV, ones(2, 5, 3, 8))), "3"),
    "separate, q too narrow for a gate": (dict(qkv=(X, KV, KV), gate=True), "gate"),
    "stacked, other counts": (dict(qkv=ones(2, 5, 3, 4, 8)), "num_kv_heads"),
    "stacked, not three": (dict(NO_HEADS, qkv=ones(2, 5, 4, 4, 8)), "qkv"),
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
    "apply_rope_qkv": BAD_ANGLES | BAD_QKV | BAD_PROJECTION | BAD_FORMS,
    "apply_rope_and_cache": {
        **BAD_ANGLES,
        **BAD_QKV,
        "nowhere to write": (dict(cache_index=None), "cache_index", "slots"),
        "two places to write": (dict(slots=ints(2, 5)), "cache_index", "slots"),
        "packed with no head count": (NO_HEADS, "num_heads"),
        "two arrays for qkv": (dict(NO_HEADS, qkv=(X, K)), "qkv"),
        "v for other tokens": (dict(NO_HEADS, qkv=(X, X[:, :, :2], X[:, :4, :2])), "4"),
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
    "apply_rope, q and k": BAD_TABLES
    | {
        "inverse with tables": (dict(rope=as_tables(5, 4), inverse=True), "inverse"),
        "inverse with a layer norm": (dict(norm=(LayerNorm(), None), inverse=True), "inverse"),
        "a weight for other heads": (dict(norm=(None, RMSNorm(ones(32)))), "norm", r"\(2, 8\)"),
    },
    "apply_rope_tables, by token": {
        "tables for q's heads alone": (dict(cos=ones(2, 5, 4, 4), sin=ones(2, 5, 4, 4)), "heads"),
        "heads before tokens": (
            dict(x=ones(2, 4, 5, 8), layout="bhsd", cos=ones(2, 1, 5, 4), sin=ones(2, 1, 5, 4)),
            "5",
        ),
        "positions with tables by head": (dict(positions=ints(5)), "positions"),
    },
    "apply_rope_joint": BAD_PROJECTION
    | {
        "no inputs": (dict(qkvs=[]), "qkvs"),
        "an array for the list": (dict(qkvs=ones(2, 5, 64), layout="shd"), "qkvs"),
        "batches differ": (dict(qkvs=[ones(2, 2, 64), ones(3, 3, 64)]), "qkvs"),
        "widths differ": (dict(qkvs=[ones(2, 2, 64), ones(2, 3, 128)], rope=Rope(4, span="front")), "qkvs"),
        "heads differ": (dict(NO_HEADS, qkvs=[(X, KV, KV), (X, X, X)]), "qkvs"),
        "dtypes differ": (dict(qkvs=[ones(2, 2, 64), ones(2, 3, 64, dtype="bfloat16")]), "bfloat16"),
        "three norms for two inputs": (dict(q_norm=[RMSNorm()] * 3), "q_norm", "3", "2"),
        "positions for one input": (dict(positions=ints(3)), "positions", "5"),
    },
    "apply_rope_and_cache, no positions": BAD_PROJECTION
    | BAD_FORMS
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
            dict(qkv=(X, KV, ones(2, 5, 2, 6)), k_cache=ones(2, 9, 4, 8), v_cache=None, cache_layout="bs(2h)d"),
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
    return getattr(jax_rope, name.partition(",")[0])(**GOOD[name] | changes)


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


@pytest.mark.parametrize(
    "name", [name for name in GOOD if "," not in name and not name.endswith(("pack_qkv", "joint"))]
)
def test_a_platform_without_kernels_falls_back_unless_native_is_demanded(name):
    first, value = next(iter(GOOD[name].items()))
    known = {"total_tokens": 24} if name == "grid_positions" else {}

    def lower(implementation):
        function = jax.jit(lambda value: call(name, implementation=implementation, **known, **{first: value}))
        return function.trace(np.asarray(value)).lower(lowering_platforms=("tpu",)).as_text()

    assert not re.search(r"custom_call @jax_rope", lower(None))
    with pytest.raises((ValueError, RuntimeError), match="native"):
        lower("native")


@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
@pytest.mark.parametrize("field", [dict(over="heads"), dict(after_rope="yes"), dict(eps=-1.0)], ids=str)
def test_bad_fields_of_a_norm(kind, field):
    assert_refused(lambda: kind(**field), *field)


@pytest.mark.parametrize(
    "field", [dict(per="head"), dict(pairing="neox"), dict(span="middle"), dict(blocks=0)], ids=str
)
def test_bad_fields_of_tables(field):
    assert_refused(lambda: call("apply_rope", rope=as_tables(5, 4, **field)), *field)


def test_tables_have_no_default_per():
    assert_refused(lambda: Tables(ones(5, 4), ones(5, 4)), "per")


def test_with_rope_takes_no_tables():
    assert_refused(lambda: jax_rope.with_rope(jax.nn.dot_product_attention, as_tables(5, 4)), "rope")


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

    assert_refused(lambda: jax.eval_shape(jax.grad(loss), X), "apply_rope_and_cache(_latent)?")
