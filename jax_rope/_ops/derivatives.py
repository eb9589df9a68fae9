"""Derivatives of `Rotate`: a `custom_vjp` that runs the backward kernel, reached through a JVP rule.

An outermost `custom_vjp` would forbid forward mode. So `Rotate` has a JVP rule whose tangent is a linear primitive,
and the transpose of that primitive is the `custom_vjp`'s pullback. Without a norm the linear primitive is `Rotate`
itself, and with one it is `NormTangent`. Angles and tables are differentiated through the reference.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._jax.op import Operands, Part, Results, by_groups
from jax_rope._jax.primitive import (
    bind,
    define,
    define_jvp,
    define_transpose,
    fill_zeros,
    reference_jvp,
    reference_transpose,
    zeros_if_type,
)
from jax_rope._jax.versions import flatten_tree
from jax_rope._ops.plan import Angles, has_norm
from jax_rope._ops.rotation import Backward, Rotate, RotationOp, stream_types


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rotate(op: Rotate, angles: Angles, parts: tuple[Part, ...]) -> Results:
    return bind(op, Operands(angles, parts))


def _rotate_forward(op: Rotate, angles: Angles, parts: tuple[Part, ...]) -> tuple[Results, Operands]:
    operands = Operands(angles, parts)
    saved = [part if has_norm(streams) else part._replace(arrays=None) for streams, part in op.each_part(operands)]
    return bind(op, operands), Operands(angles, tuple(saved))


def _rotate_backward(op: Rotate, saved: Operands, cotangents: Results) -> tuple[None, tuple[Part, ...]]:
    parts = [Part((tuple(group), part.arrays), part.sides) for group, part in zip(cotangents, saved.parts, strict=True)]
    results = bind(op.as_op(Backward), Operands(saved.shared, tuple(parts)))
    pulled = []
    for part, (x_cotangent, *weight_cotangents) in zip(parts, results, strict=True):
        weights, tree = flatten_tree(part.sides)
        pulled.append(Part(x_cotangent, tree.unflatten(map(_sum_like, weight_cotangents, weights))))
    return None, tuple(pulled)


_rotate.defvjp(_rotate_forward, _rotate_backward)


def _sum_like(cotangent: Any, weight: Any) -> Any:
    shared_over = [dim for dim, size in enumerate(weight.shape) if size == 1 != cotangent.shape[dim]]
    return (cotangent.sum(shared_over, keepdims=True) if shared_over else cotangent).astype(weight.dtype)


def _pull_back(op: Rotate, point: Operands, cotangents: Results) -> list[Part | None]:
    """Return each part's cotangents, or None where its results have none. The forward pass in here is dead code."""
    live = [i for i, group in enumerate(cotangents) if any(value is not None for value in group)]
    if not live:
        return [None] * len(cotangents)
    parts = jax.tree.map(zeros_if_type, tuple(point.parts[i] for i in live))
    results, pull = jax.vjp(partial(_rotate, op.select(live), point.shared), parts)
    (pulled,) = pull(fill_zeros([cotangents[i] for i in live], jax.tree.map(jax.typeof, results)))
    return [pulled[live.index(i)] if i in live else None for i in range(len(cotangents))]


def _nothing(tree: Any) -> Any:
    return jax.tree.map(lambda _: None, tree)


@define("jax_rope_norm_tangent")
class NormTangent(RotationOp):
    """The tangent of `Rotate` at a point. A part's arrays and sides are each a pair: the point, and the change.

    Changes that are zero are None, and so is the point of a part without a norm, which need not be saved.
    """

    has_kernel = False

    def result_types(self, operands: Operands) -> Results:
        return [stream_types(streams, part.first) for streams, part in self.each_part(operands)]

    def reference(self, operands: Operands) -> Results:
        changes = tuple(Part(part.arrays[1], part.sides[1]) for part in operands.parts)
        return reference_jvp(self.as_op(Rotate), _point(operands), Operands(_nothing(operands.shared), changes))


def _point(operands: Operands) -> Operands:
    return Operands(operands.shared, tuple(Part(part.first, part.sides[0]) for part in operands.parts))


def _rotate_jvp(op: Rotate, primals: Operands, tangents: Operands) -> Results:
    def part_tangents(moving: bool, op: Rotate, both: Operands) -> Results:
        if not moving:
            return [[None] * len(streams) for streams in op.streams]
        if not any(map(has_norm, op.streams)):
            return bind(op, Operands(both.shared, tuple(Part(part.arrays[1], part.sides[0]) for part in both.parts)))
        return bind(op.as_op(NormTangent), both)

    pairs = [
        Part((part.arrays if has_norm(streams) else None, change.arrays), (part.sides, change.sides))
        for (streams, part), change in zip(op.each_part(primals), tangents.parts, strict=True)
    ]
    moving = [bool(jax.tree.leaves(change)) for change in tangents.parts]
    results = by_groups(moving, op, Operands(primals.shared, tuple(pairs)), part_tangents)
    if not jax.tree.leaves(tangents.shared):
        return results
    through_angles = reference_jvp(op, primals, Operands(tangents.shared, _nothing(primals.parts)))
    return jax.tree.map(lambda a, b: a if b is None else jnp.add(a, b), through_angles, results)


def _rotate_transpose(op: Rotate, operands: Operands, cotangents: Results) -> Operands:
    if any(isinstance(leaf, jax.core.ShapedArray) for leaf in jax.tree.leaves(operands.shared)):
        return reference_transpose(op, operands, cotangents)
    pulled = _pull_back(op, operands, cotangents)
    parts = [found or _nothing(part) for found, part in zip(pulled, operands.parts, strict=True)]
    return Operands(_nothing(operands.shared), tuple(parts))


def _norm_tangent_transpose(op: NormTangent, operands: Operands, cotangents: Results) -> Operands:
    def place(found: Part | None, part: Part) -> Part:
        if found is None:
            return _nothing(part)
        changes = Part(part.arrays[1], part.sides[1])
        kept = jax.tree.map(lambda given, new: None if given is None else new, changes, found, is_leaf=_is_none)
        return Part((None, kept.arrays), (_nothing(part.sides[0]), kept.sides))

    pulled = _pull_back(op.as_op(Rotate), _point(operands), cotangents)
    return Operands(_nothing(operands.shared), tuple(map(place, pulled, operands.parts)))


def _is_none(value: Any) -> bool:
    return value is None


define_jvp(Rotate, _rotate_jvp)
define_transpose(Rotate, _rotate_transpose)
define_transpose(NormTangent, _norm_tangent_transpose)
