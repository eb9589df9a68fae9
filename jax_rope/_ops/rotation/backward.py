"""`Backward`: the backward pass of `Rotate`, for its inputs and for its norms' weights and biases."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_rope._jax import mesh
from jax_rope._jax.operands import Call, Operands, Part, Results, ResultTypes, Shape
from jax_rope._jax.primitive import define
from jax_rope._jax.target import Target
from jax_rope._ops.plan import INNER, RANK, Inputs, Norm, Plan, RotateOperands, Rotation, compute_dtype
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.base import RotationOp, needs_a_call_for_each_input
from jax_rope._ops.rotation.forward import Rotate
from jax_rope._ops.wire import RotateCall, Section, window

# Enough partial sums of a gradient to fill a GPU, and few enough that adding them up costs little.
_SLOTS = 512
# Where each head has its own sums, a slot is as large as a token. So there are fewer, each for several tokens.
_SLOTS_BY_HEAD, _TOKENS_PER_SLOT_BY_HEAD = 288, 8


class Saved(NamedTuple):
    cotangents: tuple[Array, ...]
    inputs: Inputs
    """Empty for a part with no norm, whose backward pass needs none."""


BackwardPart = Part[Saved, Plan]
BackwardOperands = Operands[Rotation, Saved, Plan]


def gradient_shape(norm: Norm, like: Array) -> Shape:
    """That of the weight's and of the bias's, which are not yet summed over `vmap` dimensions."""
    own = jnp.broadcast_shapes((1,) * RANK, *(parameter.shape[-RANK:] for parameter in jax.tree.leaves(norm)))
    return (*like.shape[:-RANK], *own)


@define("jax_rope_rotate_backward")
@dataclasses.dataclass(frozen=True)
class Backward(RotationOp[Saved]):
    """A part's results are the cotangents of its inputs, and then those of its norms' leaves."""

    more_sums: bool = False
    """Whether gradients are to be summed further. They then stay in the compute dtype, so as to be rounded once."""
    partitioned: bool = False
    """Whether XLA's batch partitioner splits the call. The kernel then leaves partial sums for XLA to add."""

    def for_shards(self, operands: BackwardOperands, target: Target) -> tuple[Self, BackwardOperands]:
        op = dataclasses.replace(self, more_sums=self.more_sums or target.devices > 1, partitioned=target.partitioned)
        return op, super().for_shards(operands, target)[1]

    def inputs_and_cotangents(self, part: BackwardPart) -> tuple[Sequence[Array], Sequence[Array]]:
        return part.arrays.inputs, part.arrays.cotangents

    def result_types(self, operands: BackwardOperands) -> ResultTypes:
        rotation = operands.shared
        return [_input_types(rotation, part) + jax.tree.leaves(self._norm_types(part)) for part in operands.parts]

    def _norm_types(self, part: BackwardPart) -> tuple[Norm, ...]:
        def gradient_type(shape: Shape, parameter: Array) -> ShapedArray:
            return mesh.retyped(
                part.first, shape, compute_dtype(part.first.dtype) if self.more_sums else parameter.dtype
            )

        return tuple(
            jax.tree.map(partial(gradient_type, gradient_shape(norm, part.first)), norm)
            for norm in part.parameters.norms
        )

    def reference(self, operands: BackwardOperands) -> Results:
        return self._differentiate(Rotate(self.implementation).reference, operands)

    def stand_in(self, types: BackwardOperands, target: Target) -> Callable[[BackwardOperands], Results] | None:
        forward = Rotate(self.implementation).input_by_input
        return partial(self._differentiate, forward) if needs_a_call_for_each_input(types, target) else None

    def _differentiate(self, forward: Callable[[RotateOperands], Results], operands: BackwardOperands) -> Results:
        rotation = operands.shared

        def pull_back(part: BackwardPart) -> list[Array]:
            def function(inputs: Inputs, norms: tuple[Norm, ...]) -> list[Array]:
                plan = dataclasses.replace(part.parameters, norms=norms)
                return forward(Operands(rotation, (Part(inputs, plan),)))[0]

            def spread(parameter: Array, aval: ShapedArray) -> Array:
                return jnp.broadcast_to(parameter.astype(compute_dtype(part.first.dtype)), aval.shape)

            # With no norm the rotation is linear, so any point will do.
            inputs = part.arrays.inputs or tuple(jnp.zeros(x.shape, x.dtype) for x in _input_types(rotation, part))
            norm_types = self._norm_types(part)
            _, pull = jax.vjp(function, inputs, jax.tree.map(spread, part.parameters.norms, norm_types))
            by_input, by_norm = pull(list(part.arrays.cotangents))
            return jax.tree.leaves((by_input, jax.tree.map(lambda x, aval: x.astype(aval.dtype), by_norm, norm_types)))

        return list(map(pull_back, operands.parts))

    def call(self, operands: BackwardOperands) -> Call:
        call, rotation = RotateCall(), operands.shared
        for part in self.with_moments(operands).parts:
            plan = part.parameters
            sources = [call.array(cotangent, plan.output_form) for cotangent in part.arrays.cotangents]
            inputs = {
                number: call.array(x, plan.input_forms[number])
                for number, x in enumerate(part.arrays.inputs)
                if any(piece.norm is not None for piece in plan.slices_from(number))
            }
            targets = [
                call.result(aval, form, reusing=sources[0] if self.inplace else None)
                for aval, form in zip(_input_types(rotation, part), plan.input_forms, strict=True)
            ]
            norms = [
                call.fields(norm) | self._add_gradients(call, rotation, part, number)
                for number, norm in enumerate(plan.norms)
            ]
            places: list[Section] = [
                {
                    "source": {"buffer": sources[piece.output]},
                    "target": window(targets[piece.input], piece),
                    "input": inputs.get(piece.input),
                }
                for piece in plan.slices
            ]
            call.add_slices(plan, norms, places)
        return call.finish(reference.transposed(rotation))

    def _add_gradients(self, call: RotateCall, rotation: Rotation, part: BackwardPart, number: int) -> Section:
        sharers = sum(piece.norm == number for piece in part.parameters.slices)

        def add(aval: ShapedArray) -> int:
            slots = sharers * _count_slots(rotation, part.first, aval)
            return call.gradient(aval, slots, compute_dtype(part.first.dtype), total=not self.partitioned)

        results = jax.tree.map(add, self._norm_types(part)[number])
        return {"weight_sums": results.weight, "bias_sums": results.bias}


def _input_types(rotation: Rotation, part: BackwardPart) -> list[ShapedArray]:
    plan, types = part.parameters, []
    for number in range(len(plan.input_forms)):
        slices = plan.slices_from(number)
        like = part.arrays.cotangents[slices[0].output]
        shape = [*like.shape[:INNER], sum(piece.heads for piece in slices), like.shape[-1]]
        if plan.lengths:
            shape[rotation.sequence_axis] = plan.lengths[number]
        types.append(mesh.retyped(like, shape))
    return types


def _count_slots(rotation: Rotation, like: Array, gradient: ShapedArray) -> int:
    by_head = gradient.shape[rotation.head_axis] != 1 or gradient.shape[INNER] != 1
    most = _SLOTS_BY_HEAD if by_head else _SLOTS
    mapped = math.prod(like.shape[:-RANK])
    tokens = math.prod(like.shape[-RANK:INNER]) // like.shape[rotation.head_axis]
    if jax.export.is_symbolic_dim(mapped) or jax.export.is_symbolic_dim(tokens):
        return most
    return max(1, min(tokens // _TOKENS_PER_SLOT_BY_HEAD if by_head else tokens, most // mapped))
