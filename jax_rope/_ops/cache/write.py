"""`RotateAndCache`: the rotation, with some of its slices written into caches."""

import dataclasses
from functools import partial

from jax import Array
from jax.core import ShapedArray

from jax_rope._jax import mesh
from jax_rope._jax.op import CompileTarget, Lowering
from jax_rope._jax.operands import OpFunction, Part, Results
from jax_rope._jax.primitive import bind, define, define_jvp
from jax_rope._ops.cache import reference as cache_reference
from jax_rope._ops.plan import RANK, CacheWrite, RotateOperands, RotatePart, Rotation, cache_buffers, compute_dtype
from jax_rope._ops.rotation.forward import Rotate


@define("jax_rope_rotate_and_cache")
class RotateAndCache(Rotate):
    def reference(self, operands: RotateOperands, *, partitioned: bool = False) -> Results:
        return _rotate_then_scatter(Rotate(self.implementation).reference, operands, partitioned=partitioned)

    def lowering(self, types: RotateOperands, target: CompileTarget) -> Lowering[RotateOperands]:
        if target.use_kernel:
            return super().lowering(types, target)
        return Lowering(partial(self.reference, partitioned=target.devices > 1))

    def decomposition(self, types: RotateOperands, target: CompileTarget) -> OpFunction[RotateOperands] | None:
        # A shard cannot tell which rows of a sharded cache it holds, but XLA's scatter can.
        rotate = partial(bind, Rotate(self.implementation))
        return partial(_rotate_then_scatter, rotate, partitioned=True) if target.partitioned else None

    def shards_are_independent(self, types: RotateOperands) -> bool:
        independent = super().shards_are_independent(types)
        return independent and all(holds_its_own_rows(types.shared, part, part.first) for part in types.parts)


def holds_its_own_rows(rotation: Rotation, part: RotatePart, heads: Array | ShapedArray) -> bool:
    """Whether each shard of the part's buffers takes the tokens and heads of that shard of `heads`, and no others."""
    spec, vmap_rank = mesh.split_spec_of(heads), heads.ndim - RANK
    by_dim = {"b": spec[rotation.batch_axis], "h": spec[rotation.head_axis], "h2": spec[rotation.head_axis]}

    def suits(write: CacheWrite, buffer: Array) -> bool:
        wanted = (*spec[:vmap_rank], *map(by_dim.get, write.layout))[: buffer.ndim]
        return mesh.split_spec_of(buffer) == wanted and mesh.axes_in(wanted) == mesh.axes_in(spec)

    return all(suits(*each) for each in cache_buffers(part))


def _rotate_then_scatter(rotate: OpFunction[RotateOperands], operands: RotateOperands, *, partitioned: bool) -> Results:
    rotated = rotate(operands._replace(parts=tuple(map(_without_caches, operands.parts))))
    return list(map(partial(_scatter, operands.shared, partitioned=partitioned), operands.parts, rotated))


def _without_caches(part: RotatePart) -> RotatePart:
    """Give each slice a result of its own. If a cache has another dtype, they stay in the compute dtype."""
    inputs, plan, buffers = part
    converts = any(
        slice_.cache and buffers[slice_.cache.values].dtype != inputs[slice_.input].dtype for slice_ in plan.slices
    )
    slices = tuple(dataclasses.replace(slice_, cache=None, output=i) for i, slice_ in enumerate(plan.slices))
    inputs = tuple(x.astype(compute_dtype(x.dtype)) if converts else x for x in inputs)
    return Part(inputs, dataclasses.replace(plan, slices=slices))


def _scatter(rotation: Rotation, part: RotatePart, rotated: list[Array], *, partitioned: bool) -> list[Array]:
    uncached: dict[int, Array] = {}
    members: list[list[Array]] = [[] for _ in part.buffers]
    for slice_, heads in zip(part.parameters.slices, rotated, strict=True):
        if slice_.cache is None:
            uncached[slice_.output] = heads.astype(part.arrays[slice_.input].dtype)
            continue
        numbers = (number for number in (slice_.cache.values, slice_.cache.scales) if number is not None)
        for number, stored in zip(numbers, cache_reference.quantize(heads, slice_.cache, part.buffers), strict=True):
            members[number].append(stored)
    updated = (
        cache_reference.store(buffer, arrays, write, rotation, partitioned=partitioned)
        for (write, buffer), arrays in zip(cache_buffers(part), members, strict=True)
    )
    return [*(uncached[output] for output in sorted(uncached)), *updated]


def refuse_derivative(*_: object) -> Results:
    raise TypeError(
        "apply_rope_and_cache and project_qkv_and_cache are for inference and cannot be differentiated. To train, use "
        "apply_rope_qkv or project_qkv; to hold the inputs constant, wrap them in jax.lax.stop_gradient."
    )


define_jvp(RotateAndCache, refuse_derivative)
