"""Runs a part with several inputs as one operation for each input, and concatenates a joined sequence after."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rope._ops.plan import PartPlan, RotatePart, Rotation, compute_dtype
from jax_rope._ops.rotation import reference

Transform = Callable[[Rotation, PartPlan, Array], list[Array]]
"""From one input to a result for each of its slices."""


def input_by_input(transform: Transform, rotation: Rotation, part: RotatePart) -> list[Array]:
    plan = part.parameters
    if plan.lengths:  # Inputs may share a norm, whose gradient must be summed before it is rounded.
        dtype = compute_dtype(part.first.dtype)
        plan = dataclasses.replace(plan, norms=jax.tree.map(lambda leaf: leaf.astype(dtype), plan.norms))
    by_output: dict[int, list[Array]] = {}
    for number, (x, first_token) in enumerate(zip(part.arrays, _first_tokens(plan), strict=True)):
        input_rotation, input_plan = rotation, _plan_of_input(plan, number)
        if plan.lengths:
            input_rotation, input_plan = _for_tokens(rotation, input_plan, x, first_token)
        for slice_, result in zip(plan.slices_from(number), transform(input_rotation, input_plan, x), strict=True):
            by_output.setdefault(slice_.output, []).append(result)
    return [jnp.concatenate(by_output[output], rotation.sequence_axis) for output in sorted(by_output)]


def _first_tokens(plan: PartPlan) -> Iterator[int]:
    ends: dict[int, int] = {}
    for number, length in enumerate(plan.lengths or [0] * len(plan.input_maps)):
        slices = plan.slices_from(number)
        yield (first := ends.get(slices[0].output, 0))
        ends.update((slice_.output, first + length) for slice_ in slices)


def _plan_of_input(plan: PartPlan, number: int) -> PartPlan:
    slices = plan.slices_from(number)
    norms = [slice_.norm for slice_ in slices if slice_.norm is not None]
    return PartPlan(
        slices=tuple(
            dataclasses.replace(
                slice_, input=0, output=i, norm=None if slice_.norm is None else norms.index(slice_.norm)
            )
            for i, slice_ in enumerate(slices)
        ),
        norms=tuple(plan.norms[i] for i in norms),
        input_maps=(plan.input_maps[number],),
        output_map=plan.output_map,
    )


def _for_tokens(rotation: Rotation, plan: PartPlan, x: Array, first: int) -> tuple[Rotation, PartPlan]:
    """Cut whatever covers the joined sequence down to the tokens of `x`, which start at `first`."""
    axis = x.ndim + rotation.sequence_axis

    def cut(array: Array) -> Array:
        return array if array.shape[axis] == 1 else lax.slice_in_dim(array, first, first + x.shape[axis], axis=axis)

    input_rotation, input_plan = jax.tree.map(cut, (rotation, plan))
    if rotation.uses_default_positions:
        input_rotation = dataclasses.replace(input_rotation, positions=reference.sequence_index(rotation, x) + first)
    return input_rotation, input_plan
