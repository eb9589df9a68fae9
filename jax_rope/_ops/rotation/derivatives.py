"""Derivatives of `Rotate`: a `custom_vjp` that runs the backward kernel, reached through a JVP rule.

An outermost `custom_vjp` would forbid forward mode. So `Rotate` has a JVP rule whose tangent is a linear primitive,
and the transpose of that primitive is the `custom_vjp`'s pullback.

- **What is linear.** With no norm, `Rotate` is linear in its inputs, and is its own tangent. With one, the tangent is
  `NormTangent`, which is linear in the tangents of the inputs, weights and biases.
- **What is saved.** The rotation and the plans, and a part's inputs only if it has a norm.
- **What is summed.** `RotateBackward` sums a weight's or bias's gradient over tokens, and over the heads that share it.
  `_sum_to` then sums over whatever else shares it. Only then is it rounded.
- **Angles and tables** are differentiated through the reference.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_rope._jax import mesh, primitive
from jax_rope._jax.alignment import align
from jax_rope._jax.op import Op
from jax_rope._jax.operands import Operands, Part, Results, ResultTypes, T, run_grouped_by
from jax_rope._jax.primitive import Tangents, bind, define, fill_zeros, reference_jvp
from jax_rope._ops.plan import Inputs, PartPlan, RotateOperands, RotatePart, Rotation, SliceNorm, compute_dtype
from jax_rope._ops.rotation.backward import BackwardArrays, RotateBackward, gradient_shape
from jax_rope._ops.rotation.base import is_joined
from jax_rope._ops.rotation.forward import Rotate, output_types


class Variables(NamedTuple):
    """The operands of a part that the backward kernel differentiates."""

    inputs: Inputs
    norms: tuple[SliceNorm, ...]

    @classmethod
    def of(cls, part: RotatePart) -> "Variables":
        return cls(part.arrays, part.parameters.norms)

    def to_part(self, plan: PartPlan) -> RotatePart:
        """Undo `of`: return the part that has these variables, and the rest of this plan."""
        return Part(self.inputs, dataclasses.replace(plan, norms=self.norms))


def _zero(tree: T) -> T:
    """Return a tangent or cotangent of `tree` that is zero, which the rules spell None."""
    return jax.tree.map(lambda _: None, tree)


# Reverse mode.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rotate(op: Rotate, rotation: Rotation, plans: list[PartPlan], variables: list[Variables]) -> Results:
    return bind(op, Operands(rotation, tuple(map(Variables.to_part, variables, plans))))


def _forward(
    op: Rotate, rotation: Rotation, plans: list[PartPlan], variables: list[Variables]
) -> tuple[Results, RotateOperands]:
    parts = tuple(map(Variables.to_part, variables, plans))
    saved = tuple(part if part.parameters.norms else part._replace(arrays=()) for part in parts)
    return bind(op, Operands(rotation, parts)), Operands(rotation, saved)


def _backward(op: Rotate, saved: RotateOperands, cotangents: Results) -> tuple[None, None, list[Variables]]:
    arrays = (BackwardArrays(tuple(group), part.arrays) for group, part in zip(cotangents, saved.parts, strict=True))
    parts = tuple(Part(each, part.parameters) for each, part in zip(arrays, saved.parts, strict=True))
    norms = [(norm, gradient_shape(norm, part.first)) for part in parts for norm in part.parameters.norms]
    summed_later = any(parameter.shape != shape for norm, shape in norms for parameter in jax.tree.leaves(norm))
    results = bind(RotateBackward(op.implementation, op.inplace, summed_later), Operands(saved.shared, parts))

    def as_variables(plan: PartPlan, gradients: list[Array]) -> Variables:
        count = len(plan.input_maps)
        norms = jax.tree.unflatten(jax.tree.structure(plan.norms), gradients[count:])
        return Variables(tuple(gradients[:count]), jax.tree.map(_sum_to, norms, plan.norms))

    return None, None, [as_variables(part.parameters, group) for part, group in zip(parts, results, strict=True)]


_rotate.defvjp(_forward, _backward)


def _sum_to(gradient: Array, parameter: Array) -> Array:
    """Sum over the `vmap` dimensions that share the parameter, and round to its dtype."""
    dims = [dim for dim, size in enumerate(parameter.shape) if size == 1 != gradient.shape[dim]]
    return (gradient.sum(dims, keepdims=True) if dims else gradient).astype(parameter.dtype)


def _pull_back(op: Rotate, point: RotateOperands, cotangents: Tangents) -> list[Variables]:
    """Return each part's cotangents. The forward pass in here is dead code."""
    gradients = [_zero(Variables.of(part)) for part in point.parts]
    live = [i for i, group in enumerate(cotangents) if any(value is not None for value in group)]
    if live:
        parts = [jax.tree.map(primitive.zeros_if_type, point.parts[i]) for i in live]
        function = partial(_rotate, op, point.shared, [part.parameters for part in parts])
        results, pullback = jax.vjp(function, list(map(Variables.of, parts)))
        (found,) = pullback(fill_zeros([cotangents[i] for i in live], jax.tree.map(jax.typeof, results)))
        for i, variables in zip(live, found, strict=True):
            gradients[i] = variables
    return gradients


def _rotate_transpose(op: Rotate, operands: RotateOperands, cotangents: Tangents) -> RotateOperands:
    """With no norm, `Rotate` is linear in its inputs. It is also linear in its tables, which the reference handles."""
    if any(isinstance(leaf, jax.core.ShapedArray) for leaf in jax.tree.leaves(operands.shared)):  # A type is linear.
        return primitive.reference_transpose(op, operands, cotangents)
    plans = (_zero(part.parameters) for part in operands.parts)
    return Operands(_zero(operands.shared), tuple(map(Variables.to_part, _pull_back(op, operands, cotangents), plans)))


# Forward mode.


class TangentArrays(NamedTuple):
    point: Inputs
    """Empty for a part with no norm, which needs none."""
    tangents: Inputs


class TangentParameters(NamedTuple):
    plan: PartPlan
    tangents: tuple[SliceNorm, ...]
    """Those of the weights and biases of `plan.norms`."""


TangentPart = Part[TangentArrays, TangentParameters]
TangentOperands = Operands[Rotation, TangentArrays, TangentParameters]


@define("jax_rope_norm_tangent")
@dataclasses.dataclass(frozen=True)
class NormTangent(Op[TangentOperands]):
    """The tangent of `Rotate` at a point. Tangents that are zero are None."""

    has_kernel = False
    rotate: Rotate

    def align(self, operands: TangentOperands) -> TangentOperands:
        rotation = operands.shared
        return align(operands, rotation.head_axis, rotation.sequence_axis if is_joined(_point(operands)) else None)

    def result_types(self, operands: TangentOperands) -> ResultTypes:
        return [output_types(operands.shared, part.parameters, part.arrays) for part in _point(operands).parts]

    def reference(self, operands: TangentOperands) -> Results:
        def tangents_of(part: TangentPart) -> RotatePart:
            norms = _map_nonzero(_broadcast, part.parameters.tangents, part.parameters.plan.norms)
            return Variables(part.arrays.tangents, norms).to_part(_zero(part.parameters.plan))

        tangents = Operands(_zero(operands.shared), tuple(map(tangents_of, operands.parts)))
        return reference_jvp(self.rotate, _broadcast_point(operands), tangents)


def _point(operands: TangentOperands) -> RotateOperands:
    """Return the primals. A part with no norm is linear, so any point will do, and its tangents serve."""
    parts = (Part(part.arrays.point or part.arrays.tangents, part.parameters.plan) for part in operands.parts)
    return Operands(operands.shared, tuple(parts))


def _broadcast(parameter: Array, other: Array | None) -> Array:
    """Under `vmap`, a weight may be mapped and its tangent not, or the reverse. They must meet in one shape."""
    if other is None or parameter.shape == other.shape:
        return parameter
    shape = jnp.broadcast_shapes(parameter.shape, other.shape)
    return jnp.broadcast_to(parameter.astype(compute_dtype(parameter.dtype)), shape)


def _map_nonzero(function: Callable[[Array, Array], Array | None], tangents: T, others: T) -> T:
    """Map over the tangents that are not zero, each with the same leaf of `others`."""

    def apply(tangent: Array | None, other: Array) -> Array | None:
        return None if tangent is None else function(tangent, other)

    return jax.tree.map(apply, tangents, others, is_leaf=lambda leaf: leaf is None)


def _broadcast_point(operands: TangentOperands) -> RotateOperands:
    """Return `_point`, with each weight and bias mapped wherever its tangent is."""
    point = _point(operands)
    parts = (
        Variables(inputs, jax.tree.map(_broadcast, plan.norms, part.parameters.tangents)).to_part(plan)
        for (inputs, plan, _), part in zip(point.parts, operands.parts, strict=True)
    )
    return point._replace(parts=tuple(parts))


def _norm_tangent_transpose(op: NormTangent, operands: TangentOperands, cotangents: Tangents) -> TangentOperands:
    """The linear operands get the gradients of `Rotate` at the point, which is a constant."""

    def summed(tangent: Array, gradient: Array | None) -> Array | None:
        return None if gradient is None else _sum_to(gradient, tangent)

    def of_part(part: TangentPart, found: Variables) -> TangentPart:
        inputs, norms = _map_nonzero(summed, Variables(part.arrays.tangents, part.parameters.tangents), found)
        point, plan = _zero((part.arrays.point, part.parameters.plan))
        return Part(TangentArrays(point, inputs), TangentParameters(plan, norms))

    gradients = _pull_back(op.rotate, _broadcast_point(operands), cotangents)
    return Operands(_zero(operands.shared), tuple(map(of_part, operands.parts, gradients)))


def _rotate_jvp(op: Rotate, primals: RotateOperands, tangents: RotateOperands) -> Tangents:
    """Add the tangent through the variables, whose transpose is the kernel, and the tangent through the angles."""

    def paired(part: RotatePart, tangent: RotatePart) -> TangentPart:
        parameters = TangentParameters(part.parameters, tangent.parameters.norms)
        if part.parameters.norms:
            return Part(TangentArrays(part.arrays, tangent.arrays), parameters)
        filled = tangent.arrays
        if jax.tree.leaves(filled):  # They will be the inputs of `Rotate`, so none may be None.
            filled = tuple(fill_zeros([filled], [list(map(mesh.type_of, part.arrays))])[0])
        return Part(TangentArrays((), filled), parameters)

    def through_variables(nonzero: bool, operands: TangentOperands) -> Tangents:
        if not nonzero:
            return [[None] * len(part.parameters.plan.outputs) for part in operands.parts]
        if any(part.parameters.plan.norms for part in operands.parts):
            return bind(NormTangent(op.implementation, op), operands)
        return bind(op, _point(operands))

    nonzero = [bool(jax.tree.leaves(Variables.of(tangent))) for tangent in tangents.parts]
    pairs = Operands(primals.shared, tuple(map(paired, primals.parts, tangents.parts)))
    results = run_grouped_by(nonzero, pairs, through_variables)
    if not jax.tree.leaves(tangents.shared):
        return results
    through_angles = reference_jvp(op, primals, Operands(tangents.shared, _zero(primals.parts)))
    return jax.tree.map(lambda a, b: a if b is None else jnp.add(a, b), through_angles, results)


primitive.define_jvp(Rotate, _rotate_jvp)
primitive.define_transpose(Rotate, _rotate_transpose)
primitive.define_transpose(NormTangent, _norm_tangent_transpose)
