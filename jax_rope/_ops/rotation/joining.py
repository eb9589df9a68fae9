"""States a part with several inputs as one operation for each, and a concatenation."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rope._ops.plan import Plan, RotatePart, Rotation, compute_dtype
from jax_rope._ops.rotation import reference

Transform = Callable[[Rotation, Plan, Array], list[Array]]
"""From one input to a result for each of its slices."""


def input_by_input(transform: Transform, rotation: Rotation, part: RotatePart) -> list[Array]:
    plan = part.parameters
    if plan.lengths:  # Inputs may share a norm, whose gradient must be summed before it is rounded.
        dtype = compute_dtype(part.first.dtype)
        plan = dataclasses.replace(plan, norms=jax.tree.map(lambda leaf: leaf.astype(dtype), plan.norms))
    pieces: dict[int, list[Array]] = {}
    for number, (x, first_token) in enumerate(zip(part.arrays, _first_tokens(plan), strict=True)):
        own_rotation, own_plan = rotation, _plan_of_input(plan, number)
        if plan.lengths:
            own_rotation, own_plan = _for_tokens(rotation, own_plan, x, first_token)
        for piece, result in zip(plan.slices_from(number), transform(own_rotation, own_plan, x), strict=True):
            pieces.setdefault(piece.output, []).append(result)
    return [jnp.concatenate(pieces[output], rotation.sequence_axis) for output in sorted(pieces)]


def _first_tokens(plan: Plan) -> Iterator[int]:
    ends: dict[int, int] = {}
    for number, length in enumerate(plan.lengths or [0] * len(plan.input_forms)):
        slices = plan.slices_from(number)
        yield (first := ends.get(slices[0].output, 0))
        ends.update((piece.output, first + length) for piece in slices)


def _plan_of_input(plan: Plan, number: int) -> Plan:
    slices = plan.slices_from(number)
    norms = [piece.norm for piece in slices if piece.norm is not None]
    return Plan(
        slices=tuple(
            dataclasses.replace(piece, input=0, output=i, norm=None if piece.norm is None else norms.index(piece.norm))
            for i, piece in enumerate(slices)
        ),
        norms=tuple(plan.norms[i] for i in norms),
        input_forms=(plan.input_forms[number],),
        output_form=plan.output_form,
    )


def _for_tokens(rotation: Rotation, plan: Plan, x: Array, first: int) -> tuple[Rotation, Plan]:
    """Cut whatever covers the joined sequence down to the tokens of `x`."""
    axis = x.ndim + rotation.sequence_axis

    def cut(array: Array) -> Array:
        return array if array.shape[axis] == 1 else lax.slice_in_dim(array, first, first + x.shape[axis], axis=axis)

    own_rotation, own_plan = jax.tree.map(cut, (rotation, plan))
    if rotation.counts_tokens:
        own_rotation = dataclasses.replace(own_rotation, positions=reference.sequence_index(rotation, x) + first)
    return own_rotation, own_plan
