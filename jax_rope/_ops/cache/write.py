"""`RotateAndCache`: the rotation, with some of its slices written into caches."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

from jax import Array

from jax_rope._jax import mesh
from jax_rope._jax.op import Lowering
from jax_rope._jax.operands import Call, Part, Results, ResultTypes, Shape
from jax_rope._jax.primitive import bind, define, define_jvp
from jax_rope._jax.target import Target
from jax_rope._ops.cache import reference as cache_reference
from jax_rope._ops.plan import (
    FIRST_ROW,
    INNER,
    RANK,
    CacheWrite,
    Inputs,
    RotateOperands,
    RotatePart,
    Rotation,
    compute_dtype,
)
from jax_rope._ops.rotation.base import RotationOp
from jax_rope._ops.rotation.forward import Rotate, output_types
from jax_rope._ops.wire import RotateCall, Section, window


@define("jax_rope_rotate_and_cache")
class RotateAndCache(RotationOp[Inputs]):
    """A part's results are those of its slices that have no cache, and then its buffers."""

    def result_types(self, operands: RotateOperands) -> ResultTypes:
        return [
            output_types(operands.shared, plan, inputs)
            + [mesh.type_of(each).update(weak_type=False) for each in buffers]
            for inputs, plan, buffers in operands.parts
        ]

    def reference(self, operands: RotateOperands, *, partitioned: bool = False) -> Results:
        return _rotate_then_scatter(Rotate(self.implementation).reference, operands, partitioned=partitioned)

    def lowering(self, types: RotateOperands, target: Target) -> Lowering[RotateOperands]:
        if target.use_kernel:
            return super().lowering(types, target)
        return Lowering(partial(self.reference, partitioned=target.devices > 1))

    def stand_in(self, types: RotateOperands, target: Target) -> Callable[[RotateOperands], Results] | None:
        # A shard cannot tell which rows of a split cache it holds, but XLA's scatter can.
        rotate = partial(bind, Rotate(self.implementation))
        return partial(_rotate_then_scatter, rotate, partitioned=True) if target.partitioned else None

    def fits_shards(self, types: RotateOperands) -> bool:
        return super().fits_shards(types) and all(
            _is_split_like_tokens(types.shared, part.first, write, buffer)
            for part in types.parts
            for write, buffer in _buffers_of(part)
        )

    def call(self, operands: RotateOperands) -> Call:
        call = RotateCall()
        for part in self.with_moments(operands).parts:
            inputs, plan, _ = part
            sources = list(map(call.array, inputs, plan.input_forms))
            types = zip(plan.outputs, output_types(operands.shared, plan, inputs), strict=True)
            targets = {piece.output: call.result(aval, plan.output_form) for [piece], aval in types}
            mapped = part.first.ndim - RANK
            buffers = [
                call.buffer(buffer, _unbracketed(buffer.shape, mapped, write)) for write, buffer in _buffers_of(part)
            ]
            places: list[Section] = []
            for piece in plan.slices:
                target = buffers[piece.cache.values] if piece.cache else targets[piece.output]
                cache = _cache_section(call, piece.cache, buffers) if piece.cache else None
                places.append(
                    {"source": window(sources[piece.input], piece), "target": {"buffer": target}, "cache": cache}
                )
            call.add_slices(plan, list(map(call.fields, plan.norms)), places)
        return call.finish(operands.shared)


def _buffers_of(part: RotatePart) -> Iterator[tuple[CacheWrite, Array]]:
    """Each buffer, with the first write to it."""
    writes = [piece.cache for piece in part.parameters.slices if piece.cache]
    for number, buffer in enumerate(part.buffers):
        yield next(write for write in writes if number in (write.values, write.scales)), buffer


def _unbracketed(shape: Shape, mapped: int, write: CacheWrite) -> Shape:
    """With a dimension for each letter. Scales may leave out `d`."""
    sizes = list(shape[:mapped])
    for dim, size in zip(write.layout, (*shape[mapped:], 1), strict=False):
        sizes += [2 if letter == "2" else size // len(dim) for letter in dim]
    return tuple(sizes)


def _cache_section(call: RotateCall, write: CacheWrite, buffers: list[int]) -> Section:
    scales = None if write.scales is None else buffers[write.scales]
    return call.fields(write) | {"layout": "".join(write.layout), "scales": scales}


def _is_split_like_tokens(rotation: Rotation, x: Array, write: CacheWrite, buffer: Array) -> bool:
    """Whether each shard of the buffer takes the tokens and heads of that shard of `x`, and no others."""
    spec, mapped = mesh.spec_of(x), x.ndim - RANK
    [batch] = set(range(FIRST_ROW, INNER)) - {rotation.sequence_axis, rotation.head_axis}
    by_dim = {"b": spec[batch], "h": spec[rotation.head_axis], "h2": spec[rotation.head_axis]}
    wanted = (*spec[:mapped], *map(by_dim.get, write.layout))[: buffer.ndim]
    return mesh.spec_of(buffer) == wanted and mesh.axes_in(wanted) == mesh.axes_in(spec)


def _rotate_then_scatter(
    rotate: Callable[[RotateOperands], Results], operands: RotateOperands, *, partitioned: bool
) -> Results:
    rotated = rotate(operands._replace(parts=tuple(map(_without_caches, operands.parts))))
    return list(map(partial(_scatter, operands.shared, partitioned=partitioned), operands.parts, rotated))


def _without_caches(part: RotatePart) -> RotatePart:
    """Give each slice a result. A cache of another dtype gets values that are still to be rounded."""
    inputs, plan, buffers = part
    converts = any(
        piece.cache and buffers[piece.cache.values].dtype != inputs[piece.input].dtype for piece in plan.slices
    )
    slices = tuple(dataclasses.replace(piece, cache=None, output=i) for i, piece in enumerate(plan.slices))
    inputs = tuple(x.astype(compute_dtype(x.dtype)) if converts else x for x in inputs)
    return Part(inputs, dataclasses.replace(plan, slices=slices))


def _scatter(rotation: Rotation, part: RotatePart, rotated: list[Array], *, partitioned: bool) -> list[Array]:
    fresh: dict[int, Array] = {}
    members: list[list[Array]] = [[] for _ in part.buffers]
    for piece, heads in zip(part.parameters.slices, rotated, strict=True):
        if piece.cache is None:
            fresh[piece.output] = heads.astype(part.arrays[piece.input].dtype)
            continue
        numbers = (number for number in (piece.cache.values, piece.cache.scales) if number is not None)
        for number, stored in zip(numbers, cache_reference.stored_form(heads, piece.cache, part.buffers), strict=True):
            members[number].append(stored)
    updated = (
        cache_reference.store(buffer, arrays, write, rotation, partitioned=partitioned)
        for (write, buffer), arrays in zip(_buffers_of(part), members, strict=True)
    )
    return [*(fresh[output] for output in sorted(fresh)), *updated]


def _refuse_derivative(*_: object) -> Results:
    raise TypeError(
        "apply_rope_and_cache is for inference and cannot be differentiated. To train, use apply_rope_qkv; to hold "
        "its inputs constant, wrap them in jax.lax.stop_gradient."
    )


define_jvp(RotateAndCache, _refuse_derivative)
