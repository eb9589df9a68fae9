"""Derivatives of `Rotate`: a `custom_vjp` that runs the backward kernel, reached through a JVP rule.

An outermost `custom_vjp` would forbid forward mode. So `Rotate` has a JVP rule whose tangent is a linear primitive,
and the transpose of that primitive is the `custom_vjp`'s pullback.

- **What is linear.** With no norm, `Rotate` is linear in its inputs, and is its own tangent. With one, the tangent is
  `NormTangent`, which is linear in the changes of the inputs, weights and biases.
- **What is saved.** The rotation and the plans, and a part's inputs only if it has a norm.
- **What is summed.** `Backward` sums a weight's or bias's gradient over tokens, and over the heads that share it.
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

from jax_rope._jax import mesh
from jax_rope._jax.op import Op
from jax_rope._jax.operands import Operands, Part, Results, ResultTypes, T, by_groups
from jax_rope._jax.primitive import (
    Changes,
    bind,
    define,
    define_jvp,
    define_transpose,
    fill_zeros,
    is_linear,
    reference_jvp,
    reference_transpose,
    zeros_if_type,
)
from jax_rope._ops.plan import Inputs, Norm, Plan, RotateOperands, RotatePart, Rotation, compute_dtype
from jax_rope._ops.rotation.backward import Backward, Saved, gradient_shape
from jax_rope._ops.rotation.base import is_joined
from jax_rope._ops.rotation.forward import Rotate, output_types


class Variables(NamedTuple):
    """What the backward kernel gives a part's gradients for."""

    inputs: Inputs
    norms: tuple[Norm, ...]

    @classmethod
    def of(cls, part: RotatePart) -> "Variables":
        return cls(part.arrays, part.parameters.norms)

    def under(self, plan: Plan) -> RotatePart:
        """Undo `of`: return the part that has these variables, and the rest of this plan."""
        return Part(self.inputs, dataclasses.replace(plan, norms=self.norms))


def _zero(tree: T) -> T:
    """Return a tangent or cotangent of `tree` that is zero, which the rules spell None."""
    return jax.tree.map(lambda _: None, tree)


# Reverse mode.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rotate(op: Rotate, rotation: Rotation, plans: list[Plan], variables: list[Variables]) -> Results:
    return bind(op, Operands(rotation, tuple(map(Variables.under, variables, plans))))


def _forward(
    op: Rotate, rotation: Rotation, plans: list[Plan], variables: list[Variables]
) -> tuple[Results, RotateOperands]:
    parts = tuple(map(Variables.under, variables, plans))
    saved = tuple(part if part.parameters.norms else part._replace(arrays=()) for part in parts)
    return bind(op, Operands(rotation, parts)), Operands(rotation, saved)


def _backward(op: Rotate, saved: RotateOperands, cotangents: Results) -> tuple[None, None, list[Variables]]:
    parts = tuple(
        Part(Saved(tuple(group), part.arrays), part.parameters)
        for group, part in zip(cotangents, saved.parts, strict=True)
    )
    more_sums = any(
        parameter.shape != gradient_shape(norm, part.first)
        for part in parts
        for norm in part.parameters.norms
        for parameter in jax.tree.leaves(norm)
    )
    results = bind(Backward(op.implementation, op.inplace, more_sums), Operands(saved.shared, parts))

    def gathered(plan: Plan, gradients: list[Array]) -> Variables:
        count = len(plan.input_forms)
        norms = jax.tree.unflatten(jax.tree.structure(plan.norms), gradients[count:])
        return Variables(tuple(gradients[:count]), jax.tree.map(_sum_to, norms, plan.norms))

    return None, None, [gathered(part.parameters, group) for part, group in zip(parts, results, strict=True)]


_rotate.defvjp(_forward, _backward)


def _sum_to(gradient: Array, parameter: Array) -> Array:
    """Sum over the `vmap` dimensions that share the parameter, and round to its dtype."""
    shared_over = [dim for dim, size in enumerate(parameter.shape) if size == 1 != gradient.shape[dim]]
    return (gradient.sum(shared_over, keepdims=True) if shared_over else gradient).astype(parameter.dtype)


def _pull_back(op: Rotate, point: RotateOperands, cotangents: Changes) -> list[Variables]:
    """Return each part's cotangents. The forward pass in here is dead code."""
    pulled = [_zero(Variables.of(part)) for part in point.parts]
    live = [i for i, group in enumerate(cotangents) if any(value is not None for value in group)]
    if live:
        parts = [jax.tree.map(zeros_if_type, point.parts[i]) for i in live]
        function = partial(_rotate, op, point.shared, [part.parameters for part in parts])
        results, pull = jax.vjp(function, list(map(Variables.of, parts)))
        (found,) = pull(fill_zeros([cotangents[i] for i in live], jax.tree.map(jax.typeof, results)))
        for i, variables in zip(live, found, strict=True):
            pulled[i] = variables
    return pulled


def _rotate_transpose(op: Rotate, operands: RotateOperands, cotangents: Changes) -> RotateOperands:
    """With no norm, `Rotate` is linear in its inputs. It is also linear in its tables, which the reference handles."""
    if any(map(is_linear, jax.tree.leaves(operands.shared))):
        return reference_transpose(op, operands, cotangents)
    plans = (_zero(part.parameters) for part in operands.parts)
    return Operands(_zero(operands.shared), tuple(map(Variables.under, _pull_back(op, operands, cotangents), plans)))


# Forward mode.


class TangentArrays(NamedTuple):
    point: Inputs
    """Empty for a part with no norm, which needs none."""
    changes: Inputs


class TangentParameters(NamedTuple):
    plan: Plan
    changes: tuple[Norm, ...]
    """Those of the weights and biases of `plan.norms`."""


TangentPart = Part[TangentArrays, TangentParameters]
TangentOperands = Operands[Rotation, TangentArrays, TangentParameters]


@define("jax_rope_norm_tangent")
@dataclasses.dataclass(frozen=True)
class NormTangent(Op[TangentOperands]):
    """The tangent of `Rotate` at a point. Changes that are zero are None."""

    has_kernel = False
    rotate: Rotate

    def aligned(self, operands: TangentOperands) -> TangentOperands:
        rotation = operands.shared
        return mesh.align(operands, rotation.head_axis, rotation.sequence_axis if is_joined(_point(operands)) else None)

    def result_types(self, operands: TangentOperands) -> ResultTypes:
        return [output_types(operands.shared, part.parameters, part.arrays) for part in _point(operands).parts]

    def reference(self, operands: TangentOperands) -> Results:
        def changes(part: TangentPart) -> RotatePart:
            norms = _for_changes(_spread, part.parameters.changes, part.parameters.plan.norms)
            return Variables(part.arrays.changes, norms).under(_zero(part.parameters.plan))

        tangents = Operands(_zero(operands.shared), tuple(map(changes, operands.parts)))
        return reference_jvp(self.rotate, _spread_point(operands), tangents)


def _point(operands: TangentOperands) -> RotateOperands:
    """Return where the tangent is taken. A part with no norm is linear, so its changes serve as its point."""
    parts = (Part(part.arrays.point or part.arrays.changes, part.parameters.plan) for part in operands.parts)
    return Operands(operands.shared, tuple(parts))


def _spread(parameter: Array, other: Array) -> Array:
    """Under `vmap`, a weight may be mapped and its change not, or the reverse. They must meet in one shape."""
    if parameter.shape == other.shape:
        return parameter
    return jnp.broadcast_to(
        parameter.astype(compute_dtype(parameter.dtype)), jnp.broadcast_shapes(parameter.shape, other.shape)
    )


def _for_changes(function: Callable[[Array, Array], Array | None], changes: T, others: T) -> T:
    """Map over the changes that are not zero, each with the same leaf of `others`."""

    def apply(change: Array | None, other: Array) -> Array | None:
        return None if change is None else function(change, other)

    return jax.tree.map(apply, changes, others, is_leaf=lambda leaf: leaf is None)


def _spread_point(operands: TangentOperands) -> RotateOperands:
    """Return `_point`, with each weight and bias mapped wherever its change is."""

    def spread(parameter: Array, change: Array | None) -> Array:
        return parameter if change is None else _spread(parameter, change)

    point = _point(operands)
    parts = (
        Variables(inputs, jax.tree.map(spread, plan.norms, part.parameters.changes)).under(plan)
        for (inputs, plan, _), part in zip(point.parts, operands.parts, strict=True)
    )
    return point._replace(parts=tuple(parts))


def _norm_tangent_transpose(op: NormTangent, operands: TangentOperands, cotangents: Changes) -> TangentOperands:
    """The changes get the gradients of `Rotate` at the point. The point itself is a constant."""

    def fitted(change: Array, gradient: Array | None) -> Array | None:
        return None if gradient is None else _sum_to(gradient, change)

    def placed(part: TangentPart, found: Variables) -> TangentPart:
        inputs, norms = _for_changes(fitted, Variables(part.arrays.changes, part.parameters.changes), found)
        return Part(
            TangentArrays(_zero(part.arrays.point), inputs), TangentParameters(_zero(part.parameters.plan), norms)
        )

    pulled = _pull_back(op.rotate, _spread_point(operands), cotangents)
    return Operands(_zero(operands.shared), tuple(map(placed, operands.parts, pulled)))


def _rotate_jvp(op: Rotate, primals: RotateOperands, tangents: RotateOperands) -> Changes:
    """Add the change through the variables, whose transpose is the kernel, and the change through the angles."""

    def paired(part: RotatePart, change: RotatePart) -> TangentPart:
        parameters = TangentParameters(part.parameters, change.parameters.norms)
        if part.parameters.norms:
            return Part(TangentArrays(part.arrays, change.arrays), parameters)
        if not jax.tree.leaves(change.arrays):
            return Part(TangentArrays((), change.arrays), parameters)
        [changes] = fill_zeros([change.arrays], [list(map(mesh.type_of, part.arrays))])
        return Part(TangentArrays((), tuple(changes)), parameters)

    def through_variables(moving: bool, operands: TangentOperands) -> Changes:
        if not moving:
            return [[None] * len(part.parameters.plan.outputs) for part in operands.parts]
        if any(part.parameters.plan.norms for part in operands.parts):
            return bind(NormTangent(op.implementation, op), operands)
        return bind(op, _point(operands))

    moving = [bool(jax.tree.leaves(Variables.of(change))) for change in tangents.parts]
    pairs = Operands(primals.shared, tuple(map(paired, primals.parts, tangents.parts)))
    results = by_groups(moving, pairs, through_variables)
    if not jax.tree.leaves(tangents.shared):
        return results
    through_angles = reference_jvp(op, primals, Operands(tangents.shared, _zero(primals.parts)))
    return jax.tree.map(lambda a, b: a if b is None else jnp.add(a, b), through_angles, results)


define_jvp(Rotate, _rotate_jvp)
define_transpose(Rotate, _rotate_transpose)
define_transpose(NormTangent, _norm_tangent_transpose)
