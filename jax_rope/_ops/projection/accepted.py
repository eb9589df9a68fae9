"""What the fused projection accepts, and why it cannot take anything else. `lib/plan/project/plan.cc` checks again."""

import dataclasses
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from jax_rope._jax.op import CompileTarget
from jax_rope._native import availability
from jax_rope._ops.call_builder import Described
from jax_rope._ops.plan import IN_GROUP, HeadSlice, Matmul, RotateOperands, Rotation, SliceNorm

_HEAD_DIMS = (64, 128, 256)
_MAX_AXES = 4

# Any other field must be at its default, so a new one sends its calls to XLA's matmul until it is listed here.
_FIELDS: Mapping[type, set[str]] = {
    Rotation: {"positions", "offset", "frequencies", "axes", "scale", "cos", "sin", "per_channel", "lookup"}
    | {"dim", "pair_distance", "sequence_axis", "head_axis"},
    Matmul: {"weight", "bias"},
    SliceNorm: {"weight", "bias", "eps", "weight_offset", "centered", "after_rope"},
    HeadSlice: {"input", "output", "heads", "first_head", "head_step", "span", "norm", "constant_multiplier", "cache"},
}
_REASONS = {
    "table_map": "it takes only Tables that the heads share",
    "multiplier": "it takes a q_multiplier only as a Python float",
}
SHARED_CACHE = (
    "each shard of a cache must hold the rows of that shard's tokens and heads. So split only the batch and the heads, "
    "in x and the caches alike; a paged cache has no batch, and needs shard_map to split one"
)


def require(obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"fuse_matmul=True cannot use the fused kernel: {obstacle}. Pass fuse_matmul=None or False.")


def obstacle_on(target: CompileTarget) -> str | None:
    """The platform comes last, so that a model can be checked on a machine with no GPU."""
    if target.partitioned:
        return "over Auto mesh axes it needs out_sharding=, or shard_map"
    return availability.why_no_projection(target.platforms, target.accelerators)


def obstacles_in(operands: RotateOperands, names: list[str]) -> Iterator[str]:
    """`names` are those of the slices, in order."""
    rotation, x = operands.shared, operands.parts[0].first
    slices = [(part.parameters, slice_) for part in operands.parts for slice_ in part.parameters.slices]
    matmuls = [matmul for part in operands.parts for matmul in part.parameters.matmuls]
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        yield f"it takes bfloat16 and float16, and x is {x.dtype}"
    widths = [matmul.weight.shape[-1] for matmul in matmuls]
    if len(set(widths)) > 1 or widths[0] not in _HEAD_DIMS:
        yield f"it takes heads of one width, 64, 128 or 256, and these are {widths}"
    if x.shape[-1] % 8:
        yield f"it takes hidden widths that are multiples of 8, and x has {x.shape[-1]}"
    for name, (plan, slice_) in zip(names, slices, strict=True):
        if (norm := plan.norm_of(slice_)) and any(_refused_fields(norm)):
            yield f"it takes only norms over each head, and {name}_norm is over all heads"
    others: list[Described] = [rotation, *matmuls, *(slice_ for _, slice_ in slices)]
    for described in others:
        yield from (_REASONS.get(name, f"it takes no {name}") for name in _refused_fields(described))
    yield from _obstacles_in_angles(rotation, x.dtype)


def _refused_fields(described: Described) -> Iterator[str]:
    for field in dataclasses.fields(described):
        value = getattr(described, field.name)
        is_set = value is not None and (field.default is None or value != field.default)
        if is_set and field.name not in _FIELDS[type(described)]:
            yield field.name


def _obstacles_in_angles(rotation: Rotation, dtype: np.dtype) -> Iterator[str]:
    for name, array in (("positions", rotation.positions), ("offset", rotation.offset)):
        if array is not None and array.dtype not in (np.int32, np.float32):
            yield f"it takes {name} as int32 or float32, not {array.dtype}"
    if (frequencies := rotation.frequencies) is not None:
        by_head = frequencies.shape[rotation.head_axis] != 1 or frequencies.shape[IN_GROUP] != 1
        if by_head or frequencies.dtype != np.float32:
            yield "it takes an inv_freq only in float32, and shared by the heads"
    if tables := [table.dtype for table in (rotation.cos, rotation.sin) if table is not None]:
        if set(tables) not in ({dtype}, {np.dtype(np.float32)}):
            yield f"it takes Tables whose cos and sin are both float32 or both {dtype}"
        if rotation.axes is not None:
            yield "it takes no Tables with axes"
    if max(rotation.axes or [0]) >= _MAX_AXES:
        yield f"it takes at most {_MAX_AXES} position axes"
    if rotation.pair_distance > 1 and rotation.pair_distance % 2:
        yield "with half pairing it takes spans, or blocks of them, whose width is a multiple of 4"
