"""`RotationOp`: how the operations that take a `Rotation` and `Plan`s meet a mesh."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
from jax import Array

from jax_rope._jax import mesh
from jax_rope._jax.lowering import launch
from jax_rope._jax.op import Lowering, Op
from jax_rope._jax.operands import Arrays, Operands, Part, Results
from jax_rope._jax.target import Target
from jax_rope._ops.plan import POSITION_AXIS, HeadSlice, Plan, Rotation, compute_dtype
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.lookup import by_column

Step = Operands[Rotation, Arrays, Plan]
"""The operations differ in a part's `Arrays`."""


@dataclasses.dataclass(frozen=True)
class RotationOp(Op[Step[Arrays]]):
    inplace: bool = False

    def aligned(self, operands: Step[Arrays]) -> Step[Arrays]:
        rotation = operands.shared
        return mesh.align(operands, rotation.head_axis, rotation.sequence_axis if is_joined(operands) else None)

    def promote_shared(self, operands: Step[Arrays]) -> Step[Arrays]:
        widest = max((compute_dtype(part.first.dtype) for part in operands.parts), key=lambda dtype: dtype.itemsize)

        def promote(array: Array) -> Array:
            return array if array.dtype.itemsize >= widest.itemsize else array.astype(widest)

        rotation = operands.shared
        floats = jax.tree.map(promote, dataclasses.replace(rotation, positions=None, offset=None))
        return operands._replace(
            shared=dataclasses.replace(floats, positions=rotation.positions, offset=rotation.offset)
        )

    def lowering(self, types: Step[Arrays], target: Target) -> Lowering[Step[Arrays]]:
        if not target.use_kernel:
            return Lowering(self.reference)
        if target.explicit_mesh is not None and not self.fits_shards(types):
            target = dataclasses.replace(target, explicit_mesh=None)
        if stand_in := self.stand_in(types, target):
            return Lowering(stand_in)
        return Lowering(lambda operands: launch(*self.for_shards(operands, target), target), target.explicit_mesh)

    def fits_shards(self, types: Step[Arrays]) -> bool:
        """Whether each shard, as these Explicit types cut it, holds all that its kernel call needs."""
        return not any(
            norm.all_heads and mesh.spec_of(part.first)[types.shared.head_axis]
            for part in types.parts
            for norm in part.parameters.norms
        )

    def stand_in(self, types: Step[Arrays], target: Target) -> Callable[[Step[Arrays]], Results] | None:
        """Return a function of other operations, where one kernel call cannot do this one."""
        raise NotImplementedError

    def for_shards(self, operands: Step[Arrays], target: Target) -> tuple[Self, Step[Arrays]]:
        """Make positions and cross-head statistics explicit operands, so that each shard can run alone."""
        rotation, like = operands.shared, operands.parts[0].first
        # The partitioner repeats each parameter for every shard. For a whole table, reading its rows here costs less.
        if rotation.lookup and target.partitioned:
            rotation = reference.looked_up(rotation, like)
        elif rotation.counts_tokens and target.devices > 1 and not is_joined(operands):
            rotation = dataclasses.replace(rotation, positions=reference.sequence_index(rotation, like))
        if target.partitioned:
            rotation = _with_unsplit_axes(rotation)
        operands = operands._replace(shared=rotation)
        return self, self.with_moments(operands, partitioned=True) if target.partitioned else operands

    def with_moments(self, operands: Step[Arrays], *, partitioned: bool = False) -> Step[Arrays]:
        """Where a shard may hold only some of a token's heads, `jax.numpy` takes the means over all of them."""
        rotation = operands.shared

        def measured(part: Part[Arrays, Plan], piece: HeadSlice) -> HeadSlice:
            norm, siblings = part.parameters.norm_of(piece), part.parameters.slices_from(piece.input)
            may_be_split = partitioned and part.first.shape[rotation.head_axis] != 1
            if not (norm and norm.all_heads and (norm.mapped_axes or may_be_split)) or piece.moments is not None:
                return piece
            inputs, cotangents = self.inputs_and_cotangents(part)
            place = [each is piece for each in siblings].index(True)
            heads = reference.split_heads(inputs[piece.input], siblings)[place]
            cotangent = cotangents[piece.output] if cotangents else None
            return dataclasses.replace(piece, moments=reference.moments(rotation, piece, norm, heads, cotangent))

        def of_part(part: Part[Arrays, Plan]) -> Part[Arrays, Plan]:
            slices = tuple(measured(part, piece) for piece in part.parameters.slices)
            return part._replace(parameters=dataclasses.replace(part.parameters, slices=slices))

        return operands._replace(parts=tuple(map(of_part, operands.parts)))

    def inputs_and_cotangents(self, part: Part[Arrays, Plan]) -> tuple[Sequence[Array], Sequence[Array]]:
        return jax.tree.leaves(part.arrays), ()


def _with_unsplit_axes(rotation: Rotation) -> Rotation:
    """XLA's batch partitioner would follow a split of the position axes, and hand each shard only some of them."""
    if rotation.cos is not None:
        cos, sin = jax.tree.map(lambda table: by_column(table, rotation.axes), (rotation.cos, rotation.sin))
        return dataclasses.replace(rotation, cos=cos, sin=sin, axes=None)
    if rotation.positions is None:
        return rotation
    # The same values, along a new dimension that no sharding reaches. A constraint would need a mesh, which the
    # `in_shardings` of `jit` do not show.
    columns = by_column(rotation.positions, range(rotation.positions.shape[POSITION_AXIS]))
    return dataclasses.replace(rotation, positions=columns.swapaxes(POSITION_AXIS, -1))


def is_joined(operands: Step[Arrays]) -> bool:
    return any(part.parameters.lengths for part in operands.parts)


def needs_a_call_for_each_input(types: Step[Arrays], target: Target) -> bool:
    """XLA's batch partitioner needs a call's operands to be of one length, and so do moments from other shards."""
    has_moments = any(norm.mapped_axes for part in types.parts for norm in part.parameters.norms)
    return is_joined(types) and (target.partitioned or has_moments)
