"""`RotateBackward`: the backward pass of `Rotate`, for its inputs and for its norms' weights and biases."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_rope._base.checks import is_symbolic
from jax_rope._jax import mesh
from jax_rope._jax.ffi import FfiCall
from jax_rope._jax.op import CompileTarget
from jax_rope._jax.operands import Operands, OpFunction, Part, Results, ResultTypes, Shape
from jax_rope._jax.primitive import define
from jax_rope._ops.call_builder import Attributes, CallBuilder, head_range
from jax_rope._ops.plan import IN_GROUP, RANK, Inputs, PartPlan, RotateOperands, Rotation, SliceNorm, compute_dtype
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.base import RotationOp, needs_a_call_for_each_input
from jax_rope._ops.rotation.forward import Rotate

# Enough partial sums of a gradient to fill a GPU, and few enough that adding them up costs little.
_MAX_SUMS = 512
# With a weight for each head, one partial sum is as large as a token. So there are fewer, each for several tokens.
_MAX_SUMS_BY_HEAD, _TOKENS_PER_SUM_BY_HEAD = 288, 8


class BackwardArrays(NamedTuple):
    cotangents: tuple[Array, ...]
    inputs: Inputs
    """Empty for a part with no norm, whose backward pass needs none."""


BackwardPart = Part[BackwardArrays, PartPlan]
BackwardOperands = Operands[Rotation, BackwardArrays, PartPlan]


def gradient_shape(norm: SliceNorm, like: Array) -> Shape:
    """The shape of the weight's and of the bias's gradient, before they are summed over `vmap` dimensions."""
    own = jnp.broadcast_shapes((1,) * RANK, *(parameter.shape[-RANK:] for parameter in jax.tree.leaves(norm)))
    return (*like.shape[:-RANK], *own)


@define("jax_rope_rotate_backward")
@dataclasses.dataclass(frozen=True)
class RotateBackward(RotationOp[BackwardArrays]):
    """A part's results are the cotangents of its inputs, and then those of its norms' leaves."""

    summed_later: bool = False
    """Whether gradients are to be summed further. They then stay in the compute dtype, so as to be rounded once."""
    partitioned: bool = False
    """Whether XLA's batch partitioner shards the call. The kernel then leaves partial sums for XLA to add."""

    def for_shards(self, operands: BackwardOperands, target: CompileTarget) -> tuple[Self, BackwardOperands]:
        summed_later = self.summed_later or target.devices > 1
        op = dataclasses.replace(self, summed_later=summed_later, partitioned=target.partitioned)
        return op, super().for_shards(operands, target)[1]

    def inputs_and_cotangents(self, part: BackwardPart) -> tuple[Sequence[Array], Sequence[Array]]:
        return part.arrays.inputs, part.arrays.cotangents

    def result_types(self, operands: BackwardOperands) -> ResultTypes:
        rotation = operands.shared
        return [_input_types(rotation, part) + jax.tree.leaves(self._norm_types(part)) for part in operands.parts]

    def _norm_types(self, part: BackwardPart) -> tuple[SliceNorm, ...]:
        def gradient_type(norm: SliceNorm, parameter: Array) -> ShapedArray:
            dtype = compute_dtype(part.first.dtype) if self.summed_later else parameter.dtype
            return mesh.with_shape(part.first, gradient_shape(norm, part.first), dtype)

        return tuple(jax.tree.map(partial(gradient_type, norm), norm) for norm in part.parameters.norms)

    def reference(self, operands: BackwardOperands) -> Results:
        return self._differentiate(Rotate(self.implementation).reference, operands)

    def decomposition(self, types: BackwardOperands, target: CompileTarget) -> OpFunction[BackwardOperands] | None:
        forward = Rotate(self.implementation).input_by_input
        return partial(self._differentiate, forward) if needs_a_call_for_each_input(types, target) else None

    def _differentiate(self, forward: OpFunction[RotateOperands], operands: BackwardOperands) -> Results:
        rotation = operands.shared

        def pull_back(part: BackwardPart) -> list[Array]:
            def function(inputs: Inputs, norms: tuple[SliceNorm, ...]) -> list[Array]:
                plan = dataclasses.replace(part.parameters, norms=norms)
                return forward(Operands(rotation, (Part(inputs, plan),)))[0]

            def broadcast(parameter: Array, aval: ShapedArray) -> Array:
                return jnp.broadcast_to(parameter.astype(compute_dtype(part.first.dtype)), aval.shape)

            # With no norm the rotation is linear, so any point will do.
            inputs = part.arrays.inputs or tuple(jnp.zeros(x.shape, x.dtype) for x in _input_types(rotation, part))
            norm_types = self._norm_types(part)
            _, pullback = jax.vjp(function, inputs, jax.tree.map(broadcast, part.parameters.norms, norm_types))
            by_input, by_norm = pullback(list(part.arrays.cotangents))
            return jax.tree.leaves((by_input, jax.tree.map(lambda x, aval: x.astype(aval.dtype), by_norm, norm_types)))

        return list(map(pull_back, operands.parts))

    def ffi_call(self, operands: BackwardOperands) -> FfiCall:
        call, rotation = CallBuilder(), operands.shared
        for part in self.with_moments(operands).parts:
            plan = part.parameters
            cotangents = [call.operand(cotangent, plan.output_map) for cotangent in part.arrays.cotangents]
            normed = sorted({slice_.input for slice_ in plan.slices if slice_.norm is not None})
            inputs = {i: call.operand(part.arrays.inputs[i], plan.input_maps[i]) for i in normed}
            add_result = partial(call.result, alias=cotangents[0] if self.inplace else None)
            results = list(map(add_result, _input_types(rotation, part), plan.input_maps))
            sums = [self._add_gradients(call, rotation, part, number) for number in range(len(plan.norms))]
            call.add_slices(
                plan,
                [{"source": {"buffer": cotangents[slice_.output]}} for slice_ in plan.slices],
                [{"target": head_range(results[slice_.input], slice_)} for slice_ in plan.slices],
                [{} if each.norm is None else sums[each.norm] | {"input": inputs[each.input]} for each in plan.slices],
            )
        return call.finish("rotate", reference.transposed(rotation))

    def _add_gradients(self, call: CallBuilder, rotation: Rotation, part: BackwardPart, number: int) -> Attributes:
        slices = sum(slice_.norm == number for slice_ in part.parameters.slices)  # Each writes sums of its own.

        def add(aval: ShapedArray) -> int:
            count = slices * _count_partial_sums(rotation, part.first, aval)
            return call.gradient(aval, count, compute_dtype(part.first.dtype), total=not self.partitioned)

        results = jax.tree.map(add, self._norm_types(part)[number])
        return {"weight_sums": results.weight, "bias_sums": results.bias}


def _input_types(rotation: Rotation, part: BackwardPart) -> list[ShapedArray]:
    plan, types = part.parameters, []
    for number in range(len(plan.input_maps)):
        slices = plan.slices_from(number)
        like = part.arrays.cotangents[slices[0].output]
        shape = [*like.shape[:IN_GROUP], sum(slice_.heads for slice_ in slices), like.shape[-1]]
        if plan.lengths:
            shape[rotation.sequence_axis] = plan.lengths[number]
        types.append(mesh.with_shape(like, shape))
    return types


def _count_partial_sums(rotation: Rotation, like: Array, gradient: ShapedArray) -> int:
    by_head = gradient.shape[rotation.head_axis] != 1 or gradient.shape[IN_GROUP] != 1
    most = _MAX_SUMS_BY_HEAD if by_head else _MAX_SUMS
    vmap_size = math.prod(like.shape[:-RANK])
    tokens = math.prod(like.shape[-RANK:IN_GROUP]) // like.shape[rotation.head_axis]
    if is_symbolic(vmap_size, tokens):
        return most
    return max(1, min(tokens // _TOKENS_PER_SUM_BY_HEAD if by_head else tokens, most // vmap_size))
