"""`RotationOp`: how the operations that take a `Rotation` and `PartPlan`s are sharded."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
from jax import Array

from jax_rope._jax import mesh
from jax_rope._jax.alignment import align
from jax_rope._jax.lowering import run_kernel
from jax_rope._jax.op import CompileTarget, Lowering, Op
from jax_rope._jax.operands import Arrays, Operands, OpFunction, Part
from jax_rope._ops.plan import POSITION_AXIS, HeadSlice, PartPlan, Rotation, compute_dtype
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.lookup import by_column

Planned = Operands[Rotation, Arrays, PartPlan]
"""Only the `Arrays` of a part differ between operations."""


@dataclasses.dataclass(frozen=True)
class RotationOp(Op[Planned[Arrays]]):
    inplace: bool = False

    def align(self, operands: Planned[Arrays]) -> Planned[Arrays]:
        rotation = operands.shared
        return align(operands, rotation.head_axis, rotation.sequence_axis if is_joined(operands) else None)

    def promote_shared(self, operands: Planned[Arrays]) -> Planned[Arrays]:
        widest = max((compute_dtype(part.first.dtype) for part in operands.parts), key=lambda dtype: dtype.itemsize)

        def promote(array: Array) -> Array:
            return array if array.dtype.itemsize >= widest.itemsize else array.astype(widest)

        positions, offset = operands.shared.positions, operands.shared.offset
        floats = jax.tree.map(promote, dataclasses.replace(operands.shared, positions=None, offset=None))
        return operands._replace(shared=dataclasses.replace(floats, positions=positions, offset=offset))

    def lowering(self, types: Planned[Arrays], target: CompileTarget) -> Lowering[Planned[Arrays]]:
        if not target.use_kernel:
            return Lowering(self.reference)
        if target.explicit_mesh is not None and not self.shards_are_independent(types):
            target = dataclasses.replace(target, explicit_mesh=None)
        if decomposition := self.decomposition(types, target):
            return Lowering(decomposition)
        return Lowering(lambda operands: run_kernel(*self.for_shards(operands, target), target), target.explicit_mesh)

    def shards_are_independent(self, types: Planned[Arrays]) -> bool:
        """Whether each shard, under these Explicit types, holds all that its kernel call needs."""
        return not any(
            norm.all_heads and mesh.spec_of(part.first)[types.shared.head_axis]
            for part in types.parts
            for norm in part.parameters.norms
        )

    def decomposition(self, types: Planned[Arrays], target: CompileTarget) -> OpFunction[Planned[Arrays]] | None:
        """Where one kernel call cannot do this operation, return a function that does it with others."""
        return None

    def for_shards(self, operands: Planned[Arrays], target: CompileTarget) -> tuple[Self, Planned[Arrays]]:
        """Make positions and cross-head statistics explicit operands, so that each shard can run alone."""
        rotation, like = operands.shared, operands.parts[0].first
        # The partitioner repeats each parameter for every shard. For a table, reading its rows here costs less.
        if rotation.lookup and target.partitioned:
            rotation = reference.with_rows_read(rotation, like)
        elif rotation.uses_default_positions and target.devices > 1 and not is_joined(operands):
            rotation = dataclasses.replace(rotation, positions=reference.sequence_index(rotation, like))
        if target.partitioned:
            rotation = _with_replicated_axes(rotation)
        operands = operands._replace(shared=rotation)
        return self, self.with_moments(operands, partitioned=True) if target.partitioned else operands

    def with_moments(self, operands: Planned[Arrays], *, partitioned: bool = False) -> Planned[Arrays]:
        """Where a shard may hold only some of a token's heads, `jax.numpy` takes the means over all of them."""
        rotation = operands.shared

        def of_slice(part: Part[Arrays, PartPlan], slice_: HeadSlice) -> HeadSlice:
            norm, siblings = part.parameters.norm_of(slice_), part.parameters.slices_from(slice_.input)
            may_be_sharded = partitioned and part.first.shape[rotation.head_axis] != 1
            if not (norm and norm.all_heads and (norm.mapped_axes or may_be_sharded)) or slice_.moments is not None:
                return slice_
            inputs, cotangents = self.inputs_and_cotangents(part)
            index = [each is slice_ for each in siblings].index(True)
            heads = reference.split_heads(inputs[slice_.input], siblings)[index]
            cotangent = cotangents[slice_.output] if cotangents else None
            return dataclasses.replace(slice_, moments=reference.moments(rotation, slice_, norm, heads, cotangent))

        def of_part(part: Part[Arrays, PartPlan]) -> Part[Arrays, PartPlan]:
            slices = tuple(of_slice(part, slice_) for slice_ in part.parameters.slices)
            return part._replace(parameters=dataclasses.replace(part.parameters, slices=slices))

        return operands._replace(parts=tuple(map(of_part, operands.parts)))

    def inputs_and_cotangents(self, part: Part[Arrays, PartPlan]) -> tuple[Sequence[Array], Sequence[Array]]:
        return jax.tree.leaves(part.arrays), ()


def _with_replicated_axes(rotation: Rotation) -> Rotation:
    """XLA's batch partitioner would follow a sharding of the position axes, and hand each shard only some of them."""
    if rotation.cos is not None:
        cos, sin = jax.tree.map(lambda table: by_column(table, rotation.axes), (rotation.cos, rotation.sin))
        return dataclasses.replace(rotation, cos=cos, sin=sin, axes=None)
    if rotation.positions is None:
        return rotation
    # The same values, along a new dimension that no sharding reaches. A constraint would need a mesh, which the
    # `in_shardings` of `jit` do not show.
    columns = by_column(rotation.positions, range(rotation.positions.shape[POSITION_AXIS]))
    return dataclasses.replace(rotation, positions=columns.swapaxes(POSITION_AXIS, -1))


def is_joined(operands: Planned[Arrays]) -> bool:
    return any(part.parameters.lengths for part in operands.parts)


def needs_a_call_for_each_input(types: Planned[Arrays], target: CompileTarget) -> bool:
    """XLA's batch partitioner needs a call's operands to be of one length, and so do moments from other shards."""
    has_moments = any(norm.mapped_axes for part in types.parts for norm in part.parameters.norms)
    return is_joined(types) and (target.partitioned or has_moments)
