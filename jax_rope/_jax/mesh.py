"""Keeps the mesh side of array types right: Explicit specs, and the axes that vary under `shard_map`."""

import math
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_rope._jax.op import TRAILING, Op, OperandsT, Part, Results, T

MeshAxes = str | tuple[str, ...] | None
"""The Explicit axes that split one dimension."""


def type_of(value: Array | ShapedArray) -> ShapedArray:
    return value if isinstance(value, ShapedArray) else jax.typeof(value)


def spec_of(value: Array | ShapedArray) -> tuple[MeshAxes, ...]:
    """Return, for each dimension, the Explicit mesh axes that split it."""
    aval = type_of(value)
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def axes_in(spec: Sequence[MeshAxes]) -> set[str]:
    return set(jax.tree.leaves(tuple(spec)))


def mesh_of(tree: object) -> AbstractMesh:
    meshes = (type_of(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def retyped(like: Array | ShapedArray, shape: Sequence[int], dtype: DTypeLike | None = None) -> ShapedArray:
    """Return the type of `like` with another shape of the same rank. Dimensions of size 1 are not split."""
    aval = type_of(like)
    spec = (None if size == 1 else axes for size, axes in zip(shape, spec_of(aval), strict=True))
    sharding = aval.sharding.update(spec=PartitionSpec(*spec))
    return aval.update(shape=tuple(shape), dtype=dtype or aval.dtype, weak_type=False, sharding=sharding)


def reshard(array: Array, spec: Sequence[MeshAxes], mesh: AbstractMesh) -> Array:
    if tuple(spec) == spec_of(array):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def split_last(array: Array, axes: MeshAxes) -> Array:
    """Split the last dimension over `axes`, which any other dimension gives up."""
    others = (None if axes_in([own]) & axes_in([axes]) else own for own in spec_of(array)[:-1])
    return reshard(array, (*others, axes), mesh_of(array))


def dividing(shape: Sequence[int], spec: Sequence[MeshAxes], mesh: AbstractMesh) -> list[MeshAxes]:
    """Return `spec`, less the axes that do not divide their dimension."""
    shards = [math.prod(mesh.shape[axis] for axis in axes_in([axes])) for axes in spec]
    return [axes if size % count == 0 else None for size, axes, count in zip(shape, spec, shards, strict=True)]


def reshape(array: Array, shape: Sequence[int], spec: Sequence[MeshAxes]) -> Array:
    """Reshape, splitting the result as `spec` says wherever that divides it."""
    if not any(spec_of(array)):
        return lax.reshape(array, shape)
    mesh = mesh_of(array)
    return lax.reshape(array, shape, out_sharding=NamedSharding(mesh, PartitionSpec(*dividing(shape, spec, mesh))))


def align(op: Op[OperandsT], operands: OperandsT) -> OperandsT:
    """Make the operands agree on how they are split and on what they vary over."""
    if any(any(spec_of(leaf)) for leaf in jax.tree.leaves(operands)):
        operands = _align_specs(op, operands)
    return operands._replace(parts=tuple(_vary_alike(part, operands.shared) for part in operands.parts))


def _varying(tree: object) -> frozenset[str]:
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def manual_axis_sizes() -> dict[str, int]:
    """Those of the `shard_map` or `pmap` that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return {str(axis): mesh.shape[axis] for axis in mesh.manual_axes}


def may_vary(tree: object) -> bool:
    """Whether the shards of a `shard_map` or `pmap` may hold different values."""
    axes = tuple(manual_axis_sizes())
    # Under `pmap` or `check_vma=False`, no type shows what varies, even after a cast.
    untracked = bool(axes) and not _varying(lax.pcast(0, axes, to="varying"))
    return untracked or bool(_varying(tree))


def _vary_alike(part: Part, shared: object) -> Part:
    return _vary(part, _varying((part, shared)))


def _vary(tree: T, wanted: frozenset[str]) -> T:
    def vary(array: Array) -> Array:
        missing = tuple(sorted(wanted - _varying(array)))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, tree)


def _align_specs(op: Op[OperandsT], operands: OperandsT) -> OperandsT:
    mesh, shared = mesh_of(operands), jax.tree.leaves(operands.shared)
    rank = operands.parts[0].first.ndim
    head, whole = (None if axis is None else rank + axis for axis in (op.head_axis(operands), op.whole_axis(operands)))
    if head is not None and any(parameter.shape[head] != 1 for parameter in shared):
        head = None  # Angles for each head tie the heads of all parts together.
    everything = [part.arrays for part in operands.parts], [part.parameters for part in operands.parts], shared

    # A parameter may be longer than the arrays, as positions are along their axes. Every shard needs all of that.
    unsplit = {head, whole, *(dim for dim, size in enumerate(operands.parts[0].first.shape) if size == 1)}
    common: list[MeshAxes] = [None] * (rank - TRAILING)
    for spec in map(spec_of, jax.tree.leaves(everything)):
        taken = {axis for part in operands.parts if head is not None for axis in axes_in([spec_of(part.first)[head]])}
        for dim, axes in enumerate(spec[:-TRAILING]):
            if dim not in unsplit and common[dim] is None and not axes_in([axes]) & (axes_in(common) | taken):
                common[dim] = axes

    def fit(tree: T, leading: Sequence[MeshAxes]) -> T:
        def fit_array(array: Array) -> Array:
            spec = [None if size == 1 else axes for size, axes in zip(array.shape, leading, strict=False)]
            return reshard(array, spec + [None] * TRAILING, mesh)

        return jax.tree.map(fit_array, tree)

    def fit_part(part: Part) -> Part:
        leading = [spec_of(part.first)[dim] if dim == head else axes for dim, axes in enumerate(common)]
        return Part(fit(part.arrays, leading), fit(part.parameters, leading), part.buffers)

    return operands._replace(shared=fit(operands.shared, common), parts=tuple(map(fit_part, operands.parts)))


def typed_reference(op: Op[OperandsT], operands: OperandsT) -> Results:
    """Run `op.reference` on aligned operands, so that it need not know about Explicit axes."""
    operands = op.widened(operands)
    # Cast here, so that a gradient is summed over shards while it is small.
    alike = _varying(operands.parts[0]).intersection(*map(_varying, operands.parts))
    operands = operands._replace(shared=_vary(operands.shared, alike))
    if not any(any(spec_of(leaf)) for leaf in jax.tree.leaves(operands)):
        return op.reference(operands)
    mesh = mesh_of(operands)
    types = op.result_types(jax.tree.map(jax.typeof, operands))
    shardings = [[NamedSharding(mesh, PartitionSpec(*spec_of(aval))) for aval in group] for group in types]
    with jax.sharding.use_abstract_mesh(mesh):
        # Without the checkpoint, residuals would leave `auto_axes` with its mesh in their types.
        function = jax.sharding.auto_axes(op.reference, axes=mesh.explicit_axes, out_sharding=shardings)
        return jax.checkpoint(function, prevent_cse=False)(operands)
