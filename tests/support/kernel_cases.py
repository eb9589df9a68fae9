"""Options for the functions of checks.py that between them reach every path of the native kernels.

Widths choose the kernel: half a block of the span and the rest of the head are multiples of 16 bytes, of
8, of 4, or of none. Few tokens and many take different launch shapes, and the sizes divide no tile.
"""

import numpy as np
from checks import Norm, Table
from helpers import normal

BF16 = dict(dtype="bfloat16")
MANY = dict(b=3, s=1031, heads=(7, 1), dtype="bfloat16")
FULL = dict(MANY, heads=(47, 7))  # Many waves of blocks on an H200.
INTERLEAVED = dict(pairing="interleaved")
FLOAT8 = dict(cache_dtype="float8_e4m3fn")
SECTIONS = (0,) * 16 + (1,) * 24 + (2,) * 24

ROPE = {
    "16 bytes, few": dict(BF16, d=128, heads=(7, 1), offset=np.int32([3, -5])),
    "16 bytes, few, float32, blocks": dict(d=64, blocks=2, layout="sbhd", heads=(3,), positions=None),
    "16 bytes, many": dict(MANY, d=128, axes=SECTIONS),
    "16 bytes, many, partial": dict(MANY, **INTERLEAVED, d=128, dim=64, span="front", layout="bhsd"),
    "16 bytes, many, in place": dict(MANY, d=(192, 64), dim=64, span="back", inplace=True, layout="sbhd"),
    "16 bytes, many, float32": dict(MANY, **INTERLEAVED, dtype="float32", d=64, positions=normal((1031,))),
    "16 bytes, many, batch among the heads": dict(MANY, d=128, layout="sbhd", positions=None),
    "16 bytes, many, few heads": dict(MANY, d=128, heads=(1, 1)),
    "16 bytes, many, few heads, partial": dict(
        MANY, **INTERLEAVED, dtype="float32", d=48, dim=32, span="back", heads=(3, 1)
    ),
    "16 bytes, many, few heads, batch among them": dict(MANY, b=19, d=64, heads=(2, 1), positions=None),
    "16 bytes, inv_freq by head": dict(dtype="float16", d=80, heads=(5, 5), inv_freq=normal((5, 40))),
    "8 bytes, few, in place": dict(BF16, d=96, dim=24, span="front", inplace=True, layout="bhsd"),
    "8 bytes, few, float32": dict(INTERLEAVED, d=22, dim=20, span="back", inverse=True, scale=2.0),
    "8 bytes, many": dict(MANY, dtype="float16", d=72, heads=(11, 2)),
    "4 bytes, few": dict(BF16, d=20),
    "4 bytes, many": dict(MANY, **INTERLEAVED, dtype="float16", d=102, dim=100, span="back"),
    "scalar, few, in place": dict(BF16, d=21, dim=6, span="back", inplace=True),
    "scalar, many": dict(MANY, **INTERLEAVED, dtype="float32", d=51, dim=50, span="front"),
    "float64": dict(dtype="float64", d=64, blocks=2, axes=(0,) * 16 + (1,) * 16),
    "very wide": dict(BF16, d=4096, heads=(2, 1)),
    "two dtypes": dict(dtype=("bfloat16", "float32"), d=64),
    "six arrays": dict(BF16, d=64, heads=(1, 2, 3, 4, 5, 6)),
}

NORM = {
    "16 bytes, few": dict(BF16, d=128, heads=(7, 1), norm=Norm("bfloat16", weight_offset=1.0)),
    "16 bytes, many": dict(MANY, d=128, layout="bhsd"),
    "16 bytes, several tiles a block": dict(BF16, b=1, s=2203, d=128, heads=(39, 8)),
    "16 bytes, many, batch among the heads": dict(MANY, d=64, layout="sbhd", positions=None),
    "16 bytes, many, few heads": dict(MANY, d=96, dim=32, span="front", heads=(1, 1)),
    "16 bytes, many, few heads, batch among them": dict(MANY, d=64, heads=(1, 1), layout="bhsd", positions=None),
    "16 bytes, many, 80 wide": dict(MANY, **INTERLEAVED, d=80, heads=(11, 2), norm=(Norm("float16"), None)),
    "16 bytes, 96 wide, partial": dict(dtype="float16", d=96, dim=32, span="front", norm=(None, Norm())),
    "16 bytes, 192 wide, in place": dict(BF16, d=(192, 64), dim=64, span="back", inplace=True),
    "16 bytes, float32, no weight": dict(d=256, blocks=2, layout="sbhd", norm=Norm(None)),
    "16 bytes, identity": dict(BF16, d=128, identity=True),
    "16 bytes, inv_freq by head": dict(d=64, heads=(3, 3), inv_freq=normal((3, 32))),
    "8 bytes, few": dict(BF16, **INTERLEAVED, d=72, layout="shd"),
    "8 bytes, layer norm": dict(BF16, d=72, norm=Norm(centered=True, bias="float32")),
    "16 bytes, float positions": dict(BF16, d=128, positions=normal((5,))),
    "8 bytes, many, partial": dict(MANY, d=96, dim=24, span="front"),
    "4 bytes": dict(BF16, d=22, dim=20, span="front"),
    "scalar, many": dict(MANY, dtype="float32", d=45, dim=6, span="back"),
    "scalar, identity, five arrays": dict(dtype="float16", d=7, identity=True, heads=(1, 2, 3, 4, 5)),
    "float64, in place": dict(dtype="float64", d=80, norm=Norm("float64"), inplace=True),
    "1040 wide": dict(BF16, d=1040),
    "4096 wide": dict(d=4096, dim=128, span="front"),
}

TABLES = {
    "16 bytes, many, by channel": dict(MANY, d=128, per="channel", rows=(3, 1031), axes=SECTIONS * 2),
    "16 bytes, few, by pair": dict(INTERLEAVED, d=64, per="pair", table_dtype="float16", rows=5, positions=None),
    "16 bytes, blocks": dict(BF16, d=64, per="channel", blocks=2, table_dtype="bfloat16", layout="bhsd"),
    "8 bytes, in place": dict(BF16, **INTERLEAVED, d=96, dim=24, span="back", per="channel", inplace=True),
    "scalar, float64": dict(dtype="float64", d=7, dim=6, span="front", per="channel", table_dtype="float64"),
}

QKV = {
    "16 bytes, many": dict(MANY, d=128, flat=True),
    "16 bytes, many, normed": dict(MANY, d=64, heads=(9, 3), packing="grouped", norm=Norm("bfloat16")),
    "16 bytes, few, normed": dict(INTERLEAVED, d=128, dim=64, span="front", layout="sbhd", norm=(None, Norm())),
    "16 bytes, identity": dict(BF16, d=64, identity=True, packing="grouped"),
    "8 bytes, normed": dict(dtype="float16", d=72, norm=Norm(), layout="bhsd"),
    "scalar, normed": dict(BF16, d=6, packing="grouped", norm=(Norm(), None)),
}

OUTSIDE = np.int32([[-1, 16, 0, 2**31 - 1, 15], [-(2**31), -16, 17, 6, -1]])
CACHE = {
    "16 bytes, few, slots outside": dict(BF16, d=128, norm=Norm(), slots=OUTSIDE),
    "16 bytes, many, past the end": dict(MANY, d=128, cache_index=np.int32([0, 9, -1])),
    "8 bytes, separate": dict(BF16, d=(96, 96, 72), dim=24, span="back", packing=None, cache_index=OUTSIDE - 10),
    "float8, few": dict(BF16, **FLOAT8, d=128, norm=Norm(), k_scale=np.float32([1e-3, 2]), v_scale=0.1),
    "float8, many": dict(MANY, **FLOAT8, **INTERLEAVED, d=80, packing="grouped", k_scale=0.5, v_scale=4e-3),
    "scalar, float8": dict(FLOAT8, d=10, k_scale=np.float32([1e-3, 2]), slots=OUTSIDE),
    "scalar, another dtype": dict(d=10, cache_dtype="float16", cache_index=6),
}

WIDE = Norm("bfloat16", over="all_heads", shape="(hd)")
LAYER = Norm(centered=True, bias="float32")

STEPS = {
    "OLMo-2 32B": dict(heads=(40, 8), d=128, norm=WIDE),
    "Wan 14B": dict(INTERLEAVED, heads=(40, 40), d=128, norm=WIDE, axes=(0,) * 22 + (1,) * 21 + (2,) * 21),
    "Wan 1.3B, tables": dict(
        INTERLEAVED, heads=(12, 12), d=128, norm=WIDE, table=Table("channel", "bs1"), packing=None
    ),
    "LTX-Video": dict(INTERLEAVED, heads=(32, 32), d=64, norm=WIDE, table=Table("channel", "bsh"), packing=None),
    "Cohere": dict(INTERLEAVED, heads=(32, 8), d=128, norm=Norm(centered=True, shape="hd")),
    "Persimmon": dict(heads=(64, 64), d=64, dim=32, span="front", norm=LAYER, packing="grouped"),
    "HunYuan": dict(heads=(32, 8), d=128, norm=Norm("bfloat16", after_rope=True)),
    "Gemma-4": dict(heads=(16, 8), d=256, norm=Norm(), v_norm=Norm(None)),
    "Gemma-4, global": dict(heads=(16, 2), d=512, norm=Norm("bfloat16"), v_norm=Norm(None), packing=None),
    "Gemma-4, vision": dict(heads=(16, 16), d=72, blocks=2, axes=(0,) * 18 + (1,) * 18, norm=Norm(), v_norm=Norm(None)),
    "Qwen3.5": dict(heads=(16, 2), d=256, dim=64, span="front", gate=True, norm=Norm(weight_offset=1.0)),
    "Llama 4": dict(INTERLEAVED, heads=(40, 8), d=128, norm=Norm(None, after_rope=True)),
    "Llama 4, no rope": dict(heads=(40, 8), d=128, identity=True, q_multiplier="batched"),
    "128 heads under one mean": dict(
        heads=(128, 8), d=128, norm=Norm(centered=True, bias="float32", over="all_heads", shape="hd"), packing="grouped"
    ),
    "80 wide, everything": dict(
        heads=(7, 1),
        d=80,
        dim=32,
        span="back",
        gate=True,
        q_multiplier=0.1,
        v_norm=LAYER,
        layout="bhsd",
        norm=Norm(centered=True, bias="bfloat16", after_rope=True, shape="hd"),
    ),
    "36 heads, then two tokens of 16": dict(heads=(36, 16), d=128, norm=WIDE),
    "96 wide, float32": dict(heads=(9, 3), d=96, dtype="float32", norm=(WIDE, LAYER), layout="sbhd"),
}


def sized(case, tokens):
    """Many tokens are as many as the oracle checks in a few seconds, and divide no tile."""
    per_token = (case["heads"][0] + 2 * case["heads"][1]) * case["d"]
    b, s = tokens or (2, 4 * 10**6 // per_token | 1)
    return {"dtype": "bfloat16", "flat": True, "repeats": 2, "b": b, "s": s, **case}
