"""`Rotate`: splits each part's inputs into their slices, and normalises and rotates those."""

from collections.abc import Sequence

from jax import Array
from jax.core import ShapedArray

from jax_rope._jax import mesh
from jax_rope._jax.ffi import FfiCall
from jax_rope._jax.op import CompileTarget
from jax_rope._jax.operands import Operands, OpFunction, Part, Results, ResultTypes
from jax_rope._jax.primitive import bind, define
from jax_rope._ops.call_builder import CallBuilder, head_range
from jax_rope._ops.plan import IN_GROUP, HeadSlice, Inputs, PartPlan, RotateOperands, Rotation
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.base import RotationOp, needs_a_call_for_each_input
from jax_rope._ops.rotation.per_input import input_by_input


def output_types(rotation: Rotation, plan: PartPlan, inputs: Sequence[Array | ShapedArray]) -> list[ShapedArray]:
    def type_of(slices: Sequence[HeadSlice]) -> ShapedArray:
        like, channels = inputs[slices[0].input], slices[0].channels
        shape = [*like.shape[:IN_GROUP], slices[0].heads, channels[1] - channels[0] if channels else like.shape[-1]]
        shape[rotation.sequence_axis] = sum(inputs[slice_.input].shape[rotation.sequence_axis] for slice_ in slices)
        return mesh.with_shape(like, shape)

    return list(map(type_of, plan.outputs))


@define("jax_rope_rotate")
class Rotate(RotationOp[Inputs]):
    """A part's results are its outputs, and then its buffers, which only `RotateAndCache` has."""

    def result_types(self, operands: RotateOperands) -> ResultTypes:
        return [
            output_types(operands.shared, plan, inputs) + [mesh.type_of(x).update(weak_type=False) for x in buffers]
            for inputs, plan, buffers in operands.parts
        ]

    def reference(self, operands: RotateOperands) -> Results:
        return [input_by_input(reference.transform, operands.shared, part) for part in operands.parts]

    def decomposition(self, types: RotateOperands, target: CompileTarget) -> OpFunction[RotateOperands] | None:
        return self.input_by_input if needs_a_call_for_each_input(types, target) else None

    def input_by_input(self, operands: RotateOperands) -> Results:
        def transform(rotation: Rotation, plan: PartPlan, x: Array) -> list[Array]:
            one_input: RotateOperands = Operands(rotation, (Part((x,), plan),))
            return bind(self, one_input)[0]

        return [input_by_input(transform, operands.shared, part) for part in operands.parts]

    def ffi_call(self, operands: RotateOperands) -> FfiCall:
        call, operands = CallBuilder(), self.with_moments(operands)
        for part, types in zip(operands.parts, self.result_types(operands), strict=True):
            plan = part.parameters
            inputs = list(map(call.operand, part.arrays, plan.input_maps))
            sources = [{"source": head_range(inputs[slice_.input], slice_)} for slice_ in plan.slices]
            call.add_slices(plan, sources, call.outputs(part, types, alias=inputs[0] if self.inplace else None))
        return call.finish("rotate", operands.shared)
