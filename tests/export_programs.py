"""The programs stored in `exported/`, which between them call every FFI target.

The stored files stand for artifacts that users keep, and take the arguments given here. Add programs freely,
but leave these as they are.
"""

import pathlib

import jax
import numpy as np
from helpers import integers, normal
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_rope import (
    RMSNorm,
    Rope,
    apply_rope,
    apply_rope_and_cache,
    apply_rope_qkv,
    apply_rope_tables,
    grid_positions,
    packed_positions,
)
from jax_rope.compat import wall_x

DIRECTORY = pathlib.Path(__file__).with_name("exported")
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
}


def shardings_for(args, devices):
    mesh = Mesh(np.array(devices), ("batch",), axis_types=(AxisType.Auto,))
    return tuple(NamedSharding(mesh, P("batch") if len(x) == 8 else P()) for x in args)


def path_of(program, platform, device_count):
    return DIRECTORY / f"{program.__name__}.{platform}x{device_count}.bin"
