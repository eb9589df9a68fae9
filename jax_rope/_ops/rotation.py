"""`Rotate`: splits each part's inputs into their slices, and normalises and rotates those."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
from jax import Array
from jax.core import ShapedArray

from jax_rope._jax import mesh
from jax_rope._jax.op import Arrays, Call, Op, Operands, Part, Results, ResultTypes
from jax_rope._jax.primitive import bind, define
from jax_rope._ops import reference
from jax_rope._ops.joining import input_by_input
from jax_rope._ops.lookup import by_column
from jax_rope._ops.plan import (
    INNER,
    POSITION_AXIS,
    HeadSlice,
    Inputs,
    Plan,
    RotateOperands,
    RotatePart,
    Rotation,
    compute_dtype,
)
from jax_rope._ops.wire import RotateCall, Section, window


@dataclasses.dataclass(frozen=True)
class RotationOp(Op[Operands[Rotation, Arrays, Plan]]):
    """What the forward and backward operations share: how they meet a mesh. They differ in a part's `Arrays`."""

    inplace: bool = False

    def head_axis(self, operands: Operands[Rotation, Arrays, Plan]) -> int:
        return operands.shared.head_axis

    def whole_axis(self, operands: Operands[Rotation, Arrays, Plan]) -> int | None:
        return operands.shared.sequence_axis if is_joined(operands) else None

    def widened(self, operands: Operands[Rotation, Arrays, Plan]) -> Operands[Rotation, Arrays, Plan]:
        widest = max((compute_dtype(part.first.dtype) for part in operands.parts), key=lambda dtype: dtype.itemsize)

        def widen(array: Array) -> Array:
            return array if array.dtype.itemsize >= widest.itemsize else array.astype(widest)

        rotation = operands.shared
        floats = {name: getattr(rotation, name) for name in ("frequencies", "cos", "sin", "grid")}
        return operands._replace(shared=dataclasses.replace(rotation, **jax.tree.map(widen, floats)))

    def fits_shards(self, types: Operands[Rotation, Arrays, Plan]) -> bool:
        return not any(
            norm.all_heads and mesh.spec_of(part.first)[types.shared.head_axis]
            for part in types.parts
            for norm in part.parameters.norms
        )

    def for_shards(
        self, operands: Operands[Rotation, Arrays, Plan], *, tiled: bool
    ) -> tuple[Self, Operands[Rotation, Arrays, Plan]]:
        rotation, like = operands.shared, operands.parts[0].first
        if rotation.lookup and tiled:  # Repeating a whole table for every shard would cost more than reading it here.
            rotation = reference.looked_up(rotation, like)
        elif rotation.counts_tokens and not is_joined(operands):
            rotation = dataclasses.replace(rotation, positions=reference.sequence_index(rotation, like))
        parts = operands.parts
        if tiled:
            rotation = _with_unsplit_axes(rotation)
            parts = tuple(self._with_moments(rotation, part, tiled=True) for part in parts)
        return self, operands._replace(shared=rotation, parts=parts)

    def with_collectives(self, operands: Operands[Rotation, Arrays, Plan]) -> Operands[Rotation, Arrays, Plan]:
        parts = (self._with_moments(operands.shared, part, tiled=False) for part in operands.parts)
        return operands._replace(parts=tuple(parts))

    def fits_one_call(self, types: Operands[Rotation, Arrays, Plan]) -> bool:
        # Moments are worked out for one input at a time.
        return not (is_joined(types) and any(norm.mapped_axes for _, plan, _ in types.parts for norm in plan.norms))

    def _with_moments(self, rotation: Rotation, part: Part[Arrays, Plan], *, tiled: bool) -> Part[Arrays, Plan]:
        """Where a shard may hold only some of a token's heads, `jax.numpy` takes the means over all of them."""
        plan, may_be_tiled = part.parameters, tiled and part.first.shape[rotation.head_axis] != 1
        inputs, cotangents = self.inputs_and_cotangents(part)

        def measured(piece: HeadSlice) -> HeadSlice:
            norm, siblings = plan.norm_of(piece), plan.slices_from(piece.input)
            if not (norm and norm.all_heads and (norm.mapped_axes or may_be_tiled)):
                return piece
            place = [each is piece for each in siblings].index(True)
            heads = reference.split_heads(inputs[piece.input], siblings)[place]
            cotangent = cotangents[piece.output] if cotangents else None
            return dataclasses.replace(piece, moments=reference.moments(rotation, piece, norm, heads, cotangent))

        return part._replace(parameters=dataclasses.replace(plan, slices=tuple(map(measured, plan.slices))))

    def inputs_and_cotangents(self, part: Part[Arrays, Plan]) -> tuple[Sequence[Array], Sequence[Array]]:
        return jax.tree.leaves(part.arrays), ()


def _with_unsplit_axes(rotation: Rotation) -> Rotation:
    """XLA's batch partitioner would follow a split of the position axes, and hand each shard only some of them."""
    if rotation.cos is not None:
        cos, sin = jax.tree.map(lambda table: by_column(table, rotation.axes), (rotation.cos, rotation.sin))
        return dataclasses.replace(rotation, cos=cos, sin=sin, axes=None)
    if rotation.positions is None:
        return rotation
    # The same values, along a new dimension that no sharding reaches. A constraint would need a mesh, which the
    # `in_shardings` of `jit` do not show.
    columns = by_column(rotation.positions, range(rotation.positions.shape[POSITION_AXIS]))
    return dataclasses.replace(rotation, positions=columns.swapaxes(POSITION_AXIS, -1))


def is_joined(operands: Operands[Rotation, Arrays, Plan]) -> bool:
    return any(part.parameters.lengths for part in operands.parts)


def output_types(rotation: Rotation, plan: Plan, inputs: Sequence[Array]) -> list[ShapedArray]:
    def type_of(slices: Sequence[HeadSlice]) -> ShapedArray:
        like, channels = inputs[slices[0].input], slices[0].channels
        shape = [*like.shape[:INNER], slices[0].heads, channels[1] - channels[0] if channels else like.shape[-1]]
        shape[rotation.sequence_axis] = sum(inputs[piece.input].shape[rotation.sequence_axis] for piece in slices)
        return mesh.retyped(like, shape)

    return list(map(type_of, plan.outputs))


@define("jax_rope_rotate")
class Rotate(RotationOp[Inputs]):
    def result_types(self, operands: RotateOperands) -> ResultTypes:
        return [output_types(operands.shared, part.parameters, part.arrays) for part in operands.parts]

    def reference(self, operands: RotateOperands) -> Results:
        return [input_by_input(reference.transform, operands.shared, part) for part in operands.parts]

    def composed(self, types: RotateOperands) -> Callable[[RotateOperands], Results] | None:
        # XLA's batch partitioner needs the operands of a call to be of one length.
        return self.input_by_input if is_joined(types) else None

    def input_by_input(self, operands: RotateOperands) -> Results:
        def transform(rotation: Rotation, plan: Plan, x: Array) -> list[Array]:
            part: RotatePart = Part((x,), plan)
            return bind(self, Operands(rotation, (part,)))[0]

        return [input_by_input(transform, operands.shared, part) for part in operands.parts]

    def call(self, operands: RotateOperands) -> Call:
        call = RotateCall()
        for (inputs, plan, _), types in zip(operands.parts, self.result_types(operands), strict=True):
            sources = list(map(call.array, inputs, plan.input_forms))
            reusing = sources[0] if self.inplace else None
            targets = [call.result(aval, plan.output_form, reusing=reusing) for aval in types]
            places: list[Section] = [
                {"source": window(sources[piece.input], piece), "target": {"buffer": targets[piece.output]}}
                for piece in plan.slices
            ]
            call.add_slices(plan, list(map(call.norm, plan.norms)), places)
        return call.finish(operands.shared)
