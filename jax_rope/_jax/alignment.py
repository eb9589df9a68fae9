"""Makes an operation's operands agree on their Explicit sharding, and on the `shard_map` axes that they vary over."""

from collections.abc import Sequence

import jax
from jax import Array

from jax_rope._jax import mesh
from jax_rope._jax.mesh import MeshAxes, axes_in, spec_of
from jax_rope._jax.operands import TRAILING, OperandsT, Part, T


def align(
    operands: OperandsT, head: int | None = None, gathered: int | None = None, heads_like: Sequence[Array] | None = None
) -> OperandsT:
    """`head` and `gathered` are leading dimensions, counted from the end.

    Along `head`, each part keeps a sharding of its own: that of its array in `heads_like`, by default its first.
    Along `gathered`, nothing is sharded, for work that spans that dimension.
    """
    if mesh.is_sharded(operands):
        operands = _align_specs(operands, head, gathered, heads_like or [part.first for part in operands.parts])
    parts = (mesh.cast_to_varying(part, mesh.varying_axes((part, operands.shared))) for part in operands.parts)
    return operands._replace(parts=tuple(parts))


def _align_specs(operands: OperandsT, head: int | None, gathered: int | None, heads_like: Sequence[Array]) -> OperandsT:
    device_mesh, shared, first = mesh.mesh_of(operands), jax.tree.leaves(operands.shared), operands.parts[0].first
    head, gathered = (None if dim is None else first.ndim + dim for dim in (head, gathered))
    if head is not None and any(parameter.shape[head] != 1 for parameter in shared):
        head = None  # Angles for each head tie the heads of all parts together.
    by_priority = [part.arrays for part in operands.parts], [part.parameters for part in operands.parts], shared

    # Where the arrays have size 1, a parameter may still be longer, as positions are. Every shard needs all of it.
    skipped = {head, gathered, *(dim for dim, size in enumerate(first.shape) if size == 1)}
    common: list[MeshAxes] = [None] * (first.ndim - TRAILING)
    over_heads = [None if head is None else spec_of(array)[head] for array in heads_like]
    for spec in map(spec_of, jax.tree.leaves(by_priority)):
        for dim, axes in enumerate(spec[:-TRAILING]):
            if dim not in skipped and common[dim] is None and not axes_in([axes]) & axes_in(common + over_heads):
                common[dim] = axes

    def reshard(tree: T, leading: Sequence[MeshAxes]) -> T:
        def reshard_array(array: Array) -> Array:
            spec = [None if size == 1 else axes for size, axes in zip(array.shape, leading, strict=False)]
            return mesh.reshard(array, spec + [None] * TRAILING, device_mesh)

        return jax.tree.map(reshard_array, tree)

    def reshard_part(part: Part, head_axes: MeshAxes) -> Part:
        leading = [head_axes if dim == head else axes for dim, axes in enumerate(common)]
        return Part(reshard(part.arrays, leading), reshard(part.parameters, leading), part.buffers)

    operands = operands._replace(shared=reshard(operands.shared, common))
    return operands._replace(parts=tuple(map(reshard_part, operands.parts, over_heads)))
