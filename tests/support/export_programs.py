"""The programs stored in `exported/`, which between them call every FFI target.

The stored files stand for artifacts that users keep, and take the arguments given here. Add programs freely,
but leave these as they are.
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from checks import Norm
from helpers import allowing, integers, normal
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from projection_checks import exactly_normed

from jax_rope import (
    LayerNorm,
    Quantized,
    RMSNorm,
    Rope,
    Tables,
    apply_rope,
    apply_rope_and_cache,
    apply_rope_and_cache_latent,
    apply_rope_joint,
    apply_rope_qkv,
    apply_rope_tables,
    grid_positions,
    packed_positions,
    project_qkv,
    project_qkv_and_cache,
)
from jax_rope.compat import apex, llmc, wall_x
from jax_rope.scaling import LongRope

DIRECTORY = pathlib.Path(__file__).parents[1] / "exported"
VARIANTS = [("cpu", 1), ("cpu", 8), ("cuda", 1), ("cuda", 8)]  # platform, devices


def with_gradients(function, *floats):
    results, pullback = jax.vjp(function, *floats)
    return results, pullback(jax.tree.map(lambda y: y * y, results))


def rotation(implementation, q, k, positions):
    rope = Rope.multimodal(8, (2, 1, 1), pairing="interleaved", span="back")
    options = {"offset": 70_000, "scale": 1.25, "implementation": implementation}
    return with_gradients(lambda q, k: apply_rope((q, k), positions, rope, **options), q, k)


def tables(implementation, x, cos, sin, positions):
    options = {"per": "channel", "positions": positions, "blocks": 2, "layout": "bhsd"}
    return with_gradients(lambda x: apply_rope_tables(x, cos, sin, **options, implementation=implementation), x)


def projection(implementation, qkv, weight):
    def function(qkv, weight):
        norms = {"q_norm": RMSNorm(weight, weight_offset=1.0), "k_norm": RMSNorm(eps=1e-2)}
        heads = {"num_heads": 4, "num_kv_heads": 2, "packing": "grouped"}
        return apply_rope_qkv(qkv, **heads, **norms, implementation=implementation)

    return with_gradients(function, qkv, weight)


def decoding(implementation, qkv, k_cache, v_cache, index):
    options = {"num_heads": 4, "num_kv_heads": 2, "cache_index": index, "implementation": implementation}
    return apply_rope_and_cache(qkv, k_cache, v_cache, 5 + index[:, None], **options)


def positions(implementation, cu_seqlens, grids, inv_freq):
    def one(cu_seqlens, grids):
        return (
            packed_positions(cu_seqlens, 12, offsets=cu_seqlens[1:], implementation=implementation),
            grid_positions(grids, 2, total_tokens=12, implementation=implementation),
            wall_x.rot_pos_emb(inv_freq, grids, 2, total_tokens=12, implementation=implementation),
        )

    return jax.vmap(one)(cu_seqlens, grids)


def paged_float8(implementation, qkv, k_cache, v_cache, slots, scale):
    options = {"num_heads": 4, "num_kv_heads": 2, "slots": slots, "k_scale": scale, "v_scale": 0.25}
    return apply_rope_and_cache(qkv, k_cache, v_cache, np.arange(2), **options, implementation=implementation)


def separate_qkv(implementation, q, k, v, k_cache, v_cache, rows, weight):
    options = {"cache_index": rows, "k_norm": RMSNorm(weight), "implementation": implementation}
    return apply_rope_and_cache((q, k, v), k_cache, v_cache, rows, Rope(8, span="front"), **options)


def in_place(implementation, q, k):
    options = {"layout": "bhsd", "inplace": True, "implementation": implementation}
    return with_gradients(lambda q, k: apply_rope((q, k), None, Rope(8, span="back"), **options), q, k)


def frequency_gradient(implementation, x, inv_freq):
    return with_gradients(lambda x, f: apply_rope(x, inv_freq=f, implementation=implementation), x, inv_freq)


def table_gradient(implementation, x, cos, sin, positions):
    options = {"per": "pair", "positions": positions, "axes": (0, 1, 1, 0), "implementation": implementation}
    return with_gradients(lambda *floats: apply_rope_tables(*floats, **options), x, cos, sin)


def float64(implementation, x, weight, positions):
    def function(x, weight):
        return apply_rope(x, positions, norm=RMSNorm(weight), implementation=implementation)

    return with_gradients(function, x, weight)


# The programs above were stored with `jax_rope_rotate_v1`, and those below with `_v2`.


def gated_norms(implementation, qkv, multiplier, q_weight, k_weight, k_bias):
    def function(qkv, q_weight, k_weight, k_bias):
        norms = {
            "q_norm": RMSNorm(q_weight, weight_offset=1.0, over="all_heads"),
            "k_norm": LayerNorm(k_weight, k_bias, after_rope=True),
            "v_norm": RMSNorm(),
        }
        options = {"num_heads": 4, "num_kv_heads": 2, "gate": True, "q_multiplier": multiplier}
        return apply_rope_qkv(qkv, None, Rope(8, span="back"), **norms, **options, implementation=implementation)

    return with_gradients(function, qkv, q_weight, k_weight, k_bias)


def norm_over_shards(implementation, x, weight, positions):
    """The heads come first, so a mesh splits them, and the kernel is given the norm's moments."""

    def function(x, weight):
        options = {"layout": "hsd", "offset": 3, "implementation": implementation}
        return apply_rope(x, positions, Rope.axial((4, 8)), norm=LayerNorm(weight, over="all_heads"), **options)

    return with_gradients(function, x, weight)


def joint_tables(implementation, text, image, cos, sin, weight):
    def function(text, image, weight):
        options = {"q_norm": RMSNorm(weight), "q_multiplier": 0.5, "layout": "bhsd", "implementation": implementation}
        return apply_rope_joint([text, image], None, Tables(cos, sin, per="channel"), num_heads=2, **options)

    return with_gradients(function, text, image, weight)


def stacked_quantized(implementation, qkv, values, scales, index, layer):
    options = {"num_heads": 4, "num_kv_heads": 2, "cache_layout": "bl2hsd", "cache_index": index, "layer": layer[0]}
    cache = Quantized(values, scales)
    return apply_rope_and_cache(qkv, cache, None, np.arange(1), **options, implementation=implementation)


def paged_int8(implementation, q, k, v, cache, slots, cos, sin):
    options = {"cache_layout": "ps(h2)d", "slots": slots, "k_scale": 0.05, "v_scale": 0.02, "offset": 1}
    tables = Tables(cos, sin, per="pair", pairing="interleaved")
    return apply_rope_and_cache((q, k, v), cache, None, None, tables, **options, implementation=implementation)


def latent_caches(implementation, q, latent, whole, unturned, turned, index, weight):
    options = {"norm": RMSNorm(weight), "cache_index": index, "implementation": implementation}
    return [
        apply_rope_and_cache_latent(q, latent, cache, index[:, None], Rope(8, span="back"), **options)
        for cache in (whole, (unturned, turned))
    ]


def single_tables(implementation, x, angles, cos_then_sin):
    return (
        apex.fused_apply_rotary_pos_emb(x.swapaxes(0, 1), angles, implementation=implementation),
        llmc.rope_backward(x, cos_then_sin, implementation=implementation),
    )


def grid_tables(implementation, x, by_row, by_column):
    return apex.fused_apply_rotary_pos_emb_2d(
        x, 2, 3, by_row, -by_row, by_column, 1 - by_column, implementation=implementation
    )


def operand_forms(implementation, x, inv_freq, positions, cos, sin, values, scales, rows):
    """The forms that only `_v1`'s programs would hold otherwise."""
    options = {"implementation": implementation}
    tables = Tables(cos, sin, per="pair", axes=(0, 1, 1, 0))
    caches = Quantized(values, scales), values.astype("float16")
    return (
        apply_rope(x, positions, inv_freq=inv_freq, inplace=True, **options),
        apply_rope_and_cache((x, x, x), *caches, jnp.stack([rows + 1, 3 - rows]), tables, cache_index=rows, **options),
    )


def long_rope(dim):
    return Rope(dim, scaling=LongRope([1.0] * (dim // 2), [4.0] * (dim // 2), 16))


def sequence_frequencies(implementation, x, positions, seq_len):
    """Frequencies that vary along the batch."""
    options = {"seq_len": seq_len, "implementation": implementation}
    return with_gradients(lambda x: apply_rope(x, positions, long_rope(8), **options), x)


# The programs below call the fused projection, and are stored for one Hopper GPU alone.


def with_summed_gradient(function, weight):
    """The gradient of a norm's weight reads the products that the kernel saved."""
    results, pullback = jax.vjp(function, weight)
    return results, pullback(jax.tree.map(jnp.ones_like, results))


def fused_projection(fuse_matmul, x, weights, bias, weight, positions):
    rope = Rope.multimodal(32, (8, 4, 4), span="back")
    options = {"head_dim": 64, "gate": True, "offset": 70_000, "scale": 1.25, "q_multiplier": 0.5}

    def function(weight):
        norms = {"q_norm": RMSNorm(weight, weight_offset=1.0), "k_norm": RMSNorm(eps=0.1)}
        biases = None, bias, None
        return project_qkv(x, weights, positions, rope, bias=biases, fuse_matmul=fuse_matmul, **norms, **options)

    return with_summed_gradient(function, weight)


def fused_packed(fuse_matmul, x, weights, bias, by_head, weight):
    """Vectors in x's dtype, a norm weight for each head, and neither positions nor an offset."""
    options = {"num_heads": 2, "num_kv_heads": 1, "bias": bias, "fuse_matmul": fuse_matmul}

    def function(weight):
        norms = {"q_norm": RMSNorm(by_head), "k_norm": RMSNorm(weight, eps=0.5, weight_offset=-2.0)}
        return project_qkv(x, weights, None, Rope(128, pairing="interleaved"), **norms, **options)

    return with_summed_gradient(function, weight)


def fused_grouped(fuse_matmul, x, weights, bias, by_head, positions, offset):
    """Runs of heads, blocks of pairs, a norm on v, positions that the batch shares and an offset for each sequence."""
    options = {"num_heads": 4, "num_kv_heads": 2, "packing": "grouped", "bias": bias, "offset": offset}
    norms = {"k_norm": RMSNorm(by_head), "v_norm": RMSNorm(eps=0.25)}
    rope = Rope(32, span="front", blocks=2)
    return project_qkv(x, weights, positions, rope, fuse_matmul=fuse_matmul, **norms, **options)


def fused_joined(fuse_matmul, x, weights, biases, weight, inv_freq):
    """Three products saved side by side, and positions along the outer dimension."""
    options = {"head_dim": 256, "layout": "sbhd", "bias": biases, "inv_freq": inv_freq, "fuse_matmul": fuse_matmul}

    def function(weight):
        norms = {f"{letter}_norm": RMSNorm(weight[i]) for i, letter in enumerate("qkv")}
        return project_qkv(x, weights, None, Rope(20, pairing="interleaved", span="back"), **norms, **options)

    # Weights are joined only where they are known to be whole, and have fewer columns than there are tokens.
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("only",), (AxisType.Auto,))):
        results, gradient = with_summed_gradient(function, weight)
    return [each[::399] for each in results], gradient


def fused_unrotated(fuse_matmul, x, weights):
    """A packed gate, and no rotation or norm."""
    options = {"num_heads": 2, "num_kv_heads": 1, "gate": True, "q_multiplier": -1.5, "layout": "shd"}
    return project_qkv(x, weights, None, Rope.identity(), fuse_matmul=fuse_matmul, **options)


def fused_mapped(fuse_matmul, x, weights, positions, offset):
    """`vmap` over tokens with four position axes, and over weights with axes but no positions."""

    def function(x, weights, positions, offset):
        rope = Rope.multimodal(64, (8, 8, 8, 8), order="interleaved")
        return project_qkv(x, weights, positions, rope, layout="shd", offset=offset, fuse_matmul=fuse_matmul)

    return (
        jax.vmap(function, (0, None, 0, 0))(x, weights, positions, offset),
        jax.vmap(function, (None, 0, None, None))(x[0], [jnp.stack([each, -each]) for each in weights], None, 3),
    )


def fused_forms(fuse_matmul, x, weights, cos, sin, positions, weight):
    """Weights with E in the middle and last, results with the heads first, tables, and float positions."""
    norms = {"q_norm": LayerNorm(weight, -weight), "k_norm": RMSNorm(weight, after_rope=True)}
    options = {"layout": "bhsd", "fuse_matmul": fuse_matmul, **norms}
    by_channel = Tables(cos, sin, per="channel", span="back")
    transposed = [each.swapaxes(1, 2) for each in weights]
    results = (
        *project_qkv(x, weights, positions, by_channel, weight_layout="hed", **options),
        *project_qkv(x, transposed, positions.astype(np.float32) / 4, offset=0.5, weight_layout="hde", **options),
    )
    return [each[:, :, ::149] for each in results]


def fused_step(fuse_matmul, x, gain, weights, values, scales, v_cache, rows):
    """An input norm, and stacked caches, one of them `Quantized`."""
    options = {"cache_layout": "lbshd", "layer": 1, "cache_index": rows, "offset": rows, "k_norm": RMSNorm()}
    options |= {"input_norm": RMSNorm(gain, eps=3.0, weight_offset=1.0), "fuse_matmul": fuse_matmul}
    return project_qkv_and_cache(x, weights, Quantized(values, scales), v_cache, None, **options)


def fused_paged_step(fuse_matmul, x, weight, k_cache, v_cache, slots, positions):
    """Frequencies for each sequence, a packed weight with its heads apart, and pages, of int8 with a fixed scale."""
    options = {"num_heads": 2, "num_kv_heads": 1, "seq_len": positions[:, -1] + 1, "slots": slots, "v_scale": 0.5}
    return project_qkv_and_cache(
        x, weight, k_cache, v_cache, positions, long_rope(64), fuse_matmul=fuse_matmul, **options
    )


def fused_q_alone(fuse_matmul, x, weight, positions):
    """Frequencies for each sequence in the kernel for many tokens, and a layer that borrows k and v."""
    options = {"seq_len": positions[:, -1] + 1, "fuse_matmul": fuse_matmul}
    return project_qkv(x, (weight, None, None), positions, long_rope(64), **options)[0][:, ::149]


def exact(dtype, *shapes):
    """Arrays of -1, 0 and 1. Their products are exact in 16 bits, however they are multiplied."""
    return tuple(integers(shape, -1, 2, jnp.dtype(dtype), seed) for seed, shape in enumerate(shapes))


FUSED_PROGRAMS = {
    fused_projection: (
        *exact("bfloat16", (2, 3, 64)),
        exact("bfloat16", (64, 256), (64, 64), (64, 64)),
        integers((64,), -2, 3, "float32"),
        normal((64,)),
        integers((3, 2, 3)),
    ),
    fused_packed: (*exact("bfloat16", (2, 2, 64), (64, 512), (512,)), normal((2, 128), "bfloat16"), normal((128,))),
    fused_grouped: (
        *exact("float16", (2, 2, 72), (72, 512), (512,)),
        normal((2, 64), "float16"),
        np.int32([7, 100_000]),
        np.int32([5, -9]),
    ),
    fused_joined: (
        *exact("float16", (400, 2, 64)),
        exact("float16", *[(64, 256)] * 3),
        exact("float32", *[(256,)] * 3),
        normal((3, 256)),
        normal((10,)),
    ),
    fused_unrotated: exact("bfloat16", (3, 128), (128, 384)),
    fused_mapped: (
        *exact("bfloat16", (2, 2, 64)),
        exact("bfloat16", *[(64, 1, 64)] * 3),
        integers((2, 4, 2)),
        np.int32([0, 2**30]),
    ),
}
# Those above are stored for both versions of the target, and these for the second.
ALL_FUSED_PROGRAMS = FUSED_PROGRAMS | {
    fused_forms: (
        *exact("bfloat16", (2, 150, 72)),
        exact("bfloat16", (2, 72, 64), (1, 72, 64), (1, 72, 64)),
        *(normal((9, 32), seed=seed) for seed in (0, 1)),
        integers((2, 150), high=9),
        normal((64,)),
    ),
    fused_step: (
        exactly_normed((3, 2, 64), "bfloat16", Norm(eps=3))[0],
        *exact("float32", (64,)),
        exact("bfloat16", (64, 2, 64), (64, 1, 64), (64, 1, 64)),
        integers((2, 3, 3, 1, 64), -127, 128, "int8"),
        normal((2, 3, 3, 1)),
        normal((2, 3, 3, 1, 64), "bfloat16"),
        np.int32([1, -1, 0]),
    ),
    fused_paged_step: (
        *exact("bfloat16", (2, 2, 64), (64, 4, 64)),
        normal((3, 2, 1, 64), "bfloat16"),
        integers((3, 2, 1, 64), -127, 128, "int8"),
        np.int32([[4, -1], [1, 2]]),
        np.int32([[3, 4], [40, 41]]),
    ),
    fused_q_alone: (*exact("bfloat16", (2, 150, 64), (64, 2, 64)), np.int32([np.arange(150) % 9, np.arange(150)])),
}
STORED_FUSED = [(program, 1) for program in FUSED_PROGRAMS] + [(program, 2) for program in ALL_FUSED_PROGRAMS]

# Axes of length 8 that come first are the ones to shard.
PROGRAMS = {
    rotation: (normal((8, 3, 2, 12)), normal((8, 3, 1, 8)), integers((3, 8, 3))),
    tables: (normal((8, 2, 3, 8)), normal((5, 8)), normal((5, 8), seed=1), integers((8, 3), high=5)),
    projection: (normal((8, 3, 96)), normal((12,))),
    decoding: (normal((8, 1, 64)), normal((8, 4, 2, 8)), normal((8, 4, 2, 8), seed=1), integers((8,), -1, 5)),
    positions: (
        np.int32([[0, i, 10] for i in range(8)]),
        np.int32([[[1, 2, 4], [i % 2, 2, 2]] for i in range(8)]),
        normal((3,)),
    ),
    paged_float8: (
        normal((8, 2, 128), "bfloat16"),
        *(normal((5, 4, 2, 16), "float8_e4m3fn", seed) for seed in (0, 1)),
        np.int32([19, 3, -1, 7, 0, 20, 12, 5, 1, 16, 9, 2, 18, 11, 6, 14]).reshape(8, 2),
        np.float32([0.5, 2]),
    ),
    separate_qkv: (
        *(normal((8, 2, heads, width), "float16") for heads, width in ((3, 16), (1, 16), (1, 12))),
        *(normal((8, 4, 1, width), "float16") for width in (16, 12)),
        np.int32([[i % 5 - 1, i % 5] for i in range(8)]),
        normal((16,), "float16"),
    ),
    in_place: (normal((8, 2, 3, 24)), normal((8, 1, 3, 8))),
    frequency_gradient: (normal((8, 3, 2, 8)), normal((2, 4))),
    table_gradient: (normal((8, 3, 2, 8)), normal((2, 5, 4)), normal((2, 5, 4), seed=1), integers((2, 8, 3), high=5)),
    float64: (normal((8, 3, 2, 12), "float64"), normal((12,), "float64"), 1e6 * normal((8, 3), "float64")),
    gated_norms: (normal((8, 2, 144)), normal((8, 2)), normal((48,)), normal((2, 12)), normal((12,))),
    norm_over_shards: (normal((8, 3, 12)), normal((12,)), integers((2, 3))),
    joint_tables: (
        *(normal((8, 6, length, 16)) for length in (1, 2)),
        *(normal((1, 3, 2, 16), seed=seed) for seed in (0, 1)),
        normal((16,)),
    ),
    stacked_quantized: (
        normal((8, 1, 64)),
        integers((8, 2, 2, 2, 3, 8), -127, 128, "int8"),
        normal((8, 2, 2, 2, 3)),
        integers((8,), -1, 4),
        np.int32([1]),
    ),
    paged_int8: (
        *(normal((8, 1, heads, 8), seed=seed) for seed, heads in enumerate((4, 2, 2))),
        integers((3, 4, 4, 8), -127, 128, "int8"),
        np.int32([11, 3, -1, 7, 0, 12, 5, 1]).reshape(8, 1),
        *(normal((3, 4), seed=seed) for seed in (0, 1)),
    ),
    single_tables: (normal((8, 3, 2, 12)), normal((5, 1, 1, 8)), normal((3, 12))),
    grid_tables: (normal((8, 6, 2, 8)), normal((1, 3, 1, 4)), normal((1, 5, 1, 4), seed=1)),
    latent_caches: (
        normal((8, 1, 2, 16)),
        normal((8, 1, 24)),
        *(normal((8, 3, width)) for width in (24, 16, 8)),
        integers((8,), -1, 4),
        normal((16,)),
    ),
    operand_forms: (
        normal((8, 2, 2, 8)),
        normal((2, 4)),
        1e3 * normal((8, 2)),
        *(normal((2, 5, 4), seed=seed) for seed in (0, 1)),
        normal((8, 3, 2, 8), "float8_e4m3fn"),
        normal((8, 3, 2, 1), "bfloat16"),
        np.int32([[i % 4 - 1, i % 4] for i in range(8)]),
    ),
    sequence_frequencies: (normal((8, 3, 2, 8)), integers((8, 3), high=9), np.int32([9, 40] * 4)),
}


def shardings_for(args, devices):
    mesh = Mesh(np.array(devices), ("batch",), axis_types=(AxisType.Auto,))
    return tuple(NamedSharding(mesh, P("batch") if len(x) == 8 else P()) for x in args)


def path_of(program, platform, device_count):
    return DIRECTORY / f"{program.__name__}.{platform}x{device_count}.bin"


def fused_path_of(program, version):
    return path_of(program, "cuda", 1).with_suffix(".bin" if version == 1 else f".v{version}.bin")


def results_path(program):
    """What the release that stored the program computed with it, on one CPU."""
    return DIRECTORY / f"{program.__name__}.results.npz"


def allowing_dtypes_of(program):
    return allowing(*(x.dtype for x in PROGRAMS[program]))
