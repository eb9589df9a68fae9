"""`Rotate`: splits each part's inputs into their slices, and normalises and rotates those."""

from collections.abc import Callable, Sequence

from jax import Array
from jax.core import ShapedArray

from jax_rope._jax import mesh
from jax_rope._jax.operands import Call, Operands, Part, Results, ResultTypes
from jax_rope._jax.primitive import bind, define
from jax_rope._jax.target import Target
from jax_rope._ops.plan import (
    INNER,
    HeadSlice,
    Inputs,
    Plan,
    RotateOperands,
    RotatePart,
    Rotation,
)
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.base import RotationOp, needs_a_call_for_each_input
from jax_rope._ops.rotation.joining import input_by_input
from jax_rope._ops.wire import RotateCall, Section, window


def output_types(rotation: Rotation, plan: Plan, inputs: Sequence[Array | ShapedArray]) -> list[ShapedArray]:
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

    def stand_in(self, types: RotateOperands, target: Target) -> Callable[[RotateOperands], Results] | None:
        return self.input_by_input if needs_a_call_for_each_input(types, target) else None

    def input_by_input(self, operands: RotateOperands) -> Results:
        def transform(rotation: Rotation, plan: Plan, x: Array) -> list[Array]:
            part: RotatePart = Part((x,), plan)
            return bind(self, Operands(rotation, (part,)))[0]

        return [input_by_input(transform, operands.shared, part) for part in operands.parts]

    def call(self, operands: RotateOperands) -> Call:
        call, operands = RotateCall(), self.with_moments(operands)
        for (inputs, plan, _), types in zip(operands.parts, self.result_types(operands), strict=True):
            sources = list(map(call.array, inputs, plan.input_forms))
            reusing = sources[0] if self.inplace else None
            targets = [call.result(aval, plan.output_form, reusing=reusing) for aval in types]
            places: list[Section] = [
                {"source": window(sources[piece.input], piece), "target": {"buffer": targets[piece.output]}}
                for piece in plan.slices
            ]
            call.add_slices(plan, list(map(call.fields, plan.norms)), places)
        return call.finish(operands.shared)
