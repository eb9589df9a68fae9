"""The compat functions refuse bad input by the names that their own signatures use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rope.compat import apex, boostr, llmc, wall_x


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


X = ones(2, 3, 4, 8)
GOOD = {
    wall_x.multimodal_rope: {
        "q": X,
        "k": X,
        "cos": ones(3, 2, 4, 8),
        "sin": ones(3, 2, 4, 8),
        "mrope_section": [2, 1, 1],
    },
    wall_x.rot_pos_emb: {"inv_freq": ones(4), "grid_thw": [[1, 2, 4]], "spatial_merge_size": 2},
    apex.fused_apply_rotary_pos_emb: {"t": X, "freqs": ones(2, 1, 1, 8)},
    apex.fused_apply_rotary_pos_emb_cached: {"t": X, "cos_": ones(2, 1, 1, 8), "sin_": ones(2, 1, 1, 8)},
    apex.fused_apply_rotary_pos_emb_thd: {
        "t": ones(6, 2, 8),
        "cu_seqlens": [0, 2, 6],
        "freqs": ones(4, 1, 1, 8),
    },
    apex.fused_apply_rotary_pos_emb_2d: {
        "t": ones(1, 6, 2, 8),
        "img_h": 2,
        "img_w": 3,
        **dict.fromkeys(["cos_h", "sin_h", "cos_w", "sin_w"], ones(1, 3, 1, 4)),
    },
    llmc.precompute_freqs_cis: {"dim": 8, "end": 4},
    llmc.rope_forward: {"x": X, "freqs_cis": ones(3, 8)},
    llmc.rope_backward: {"dout": X, "freqs_cis": ones(3, 4, 2)},
    boostr.apply_rope: {"x": X, "cos_cache": ones(4, 4), "sin_cache": ones(4, 4)},
    boostr.apply_rope_interleaved: {"x": X, "cos_cache": ones(4, 4), "sin_cache": ones(4, 4)},
    boostr.apply_rope_yarn: {"x": X, "cos_cache": ones(4, 4), "sin_cache": ones(4, 4), "attn_scale": 2},
}
BAD = {
    wall_x.multimodal_rope: [
        ("q", X[0], r"q must have shape \[B, H, S, D\]"),
        ("k", ones(2, 3, 5, 8), r"k must have shape \[2, K, 4, 8\]"),
        ("cos", ones(3, 4, 8), "cos must have shape"),
        ("sin", ones(3, 2, 4, 4), "sin must have shape"),
        ("sin", ones(3, 5, 4, 8), "sin"),
        ("mrope_section", [4, 2, 2], "must sum to 4"),
        ("mrope_section", [2, 2], "three non-negative integers"),
        ("mrope_section", [5, -1, 0], "three non-negative integers"),
        ("mrope_section", [1.5, 1.5, 1], "three non-negative integers"),
        ("convention", "qwen", "'wall_x', 'qwen2_vl'"),
    ],
    wall_x.rot_pos_emb: [
        ("inv_freq", ones(2, 2), "inv_freq"),
        ("grid_thw", [[1, 3, 4]], "merge"),
        ("grid_thw", [[1, -2, 4]], "grid_thw"),
        ("grid_thw", [[2, 4]], "grid_thw"),
        ("spatial_merge_size", 0, "merge"),
        ("total_tokens", 7, "total_tokens"),
    ],
    apex.fused_apply_rotary_pos_emb: [
        ("t", X.astype(np.int32), "t must be float32"),
        ("freqs", ones(2, 8), r"freqs must have shape \[s, 1, 1, d2\]"),
        ("freqs", ones(2, 3, 1, 8), r"freqs must have shape \[s, 1, 1, d2\]"),
        ("freqs", ones(1, 1, 1, 8), "freqs has 1 rows, but 2"),
        ("freqs", ones(2, 1, 1, 10), "at most the head width"),
        ("freqs", ones(2, 1, 1, 3), "must be even"),
        ("freqs", ones(2, 1, 1, 8, dtype="bfloat16"), "compute freqs in float32"),
    ],
    apex.fused_apply_rotary_pos_emb_cached: [
        ("cos_", ones(1, 1, 1, 8), "cos_ has 1 rows, but 2"),
        ("sin_", ones(2, 1, 1, 4), "sin"),
    ],
    apex.fused_apply_rotary_pos_emb_thd: [
        ("t", X, r"t must have shape \[T, h, d\]"),
        ("cu_seqlens", [0, 1, 6], "freqs has 4 rows, but 5"),
        ("cu_seqlens", [0, 4, 2], "cu_seqlens"),
        ("cu_seqlens", [2, 4, 6], "cu_seqlens"),
        ("cu_seqlens", [0, 4, 7], "cu_seqlens"),
        ("cu_seqlens", [0.0, 2.0, 6.0], "cu_seqlens"),
    ],
    apex.fused_apply_rotary_pos_emb_2d: [
        ("img_h", 3, r"3 \* 3 tokens"),
        ("img_h", -2, "img_h must be at least 0"),
        ("img_w", 3.0, "img_w must be an int"),
        ("t", ones(1, 6, 2, 6), "multiple of 4"),
        ("sin_w", ones(1, 2, 1, 4), "sin_w has 2 rows, but 3"),
        ("cos_h", ones(1, 3, 1, 8), r"cos_h must have shape \[1, rows, 1, 4\]"),
    ],
    llmc.precompute_freqs_cis: [("dim", 7, "dim"), ("end", -1, "end"), ("end", 2.5, "end")],
    llmc.rope_forward: [
        ("x", ones(2, 3, 4, 7), "multiple of 2"),
        ("freqs_cis", ones(2, 8), "freqs_cis has 2 rows, but 3"),
        ("freqs_cis", ones(3, 4), r"freqs_cis must have shape \[end, 8\]"),
        ("freqs_cis", ones(3, 8, dtype="complex64"), "must be float32"),
    ],
    llmc.rope_backward: [("freqs_cis", ones(3, 2, 4), r"\[end, 4, 2\]"), ("dout", X[0], "dout must")],
    boostr.apply_rope: [
        ("x", X[0], r"x must have shape \[B, H, S, D\]"),
        ("x", ones(2, 3, 4, 7), "multiple of 2"),
        ("x", X.astype(np.int32), "must be float32"),
        ("x", X.astype(np.float64), "float32, float16 or bfloat16"),
        ("cos_cache", ones(4, 8), r"cos_cache must have shape \[rows, 4\]"),
    ],
    boostr.apply_rope_interleaved: [("sin_cache", ones(3, 4), "sin_cache has 3 rows, but 4")],
    boostr.apply_rope_yarn: [("attn_scale", ones(4), "attn_scale must be a real scalar")],
}


@pytest.mark.parametrize(
    ("function", "name", "value", "message"),
    [
        pytest.param(function, *row, id=f"{function.__name__}-{row[0]}")
        for function, rows in BAD.items()
        for row in rows
    ],
)
def test_one_bad_argument_is_refused_at_trace_time(function, name, value, message, x64):
    jax.eval_shape(lambda: function(**GOOD[function]))
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: function(**GOOD[function] | {name: value}))


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (wall_x.multimodal_rope, "mrope_section", "mrope_section must be static"),
        (wall_x.rot_pos_emb, "grid_thw", "total_tokens"),
        (apex.fused_apply_rotary_pos_emb_2d, "img_h", "img_h .* cannot be traced"),
    ],
)
def test_a_traced_argument_that_fixes_a_shape_is_refused(function, name, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda value: function(**GOOD[function] | {name: value}), GOOD[function][name])
