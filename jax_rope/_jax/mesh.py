"""Keeps the mesh side of array types right: Explicit specs, and the axes that vary under `shard_map`."""

import math
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_rope._jax.operands import TRAILING, OperandsT, Part, T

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


def has_auto_shards(tree: object) -> bool:
    """Whether its mesh has an Auto axis with several devices."""
    mesh = mesh_of(tree)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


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


def align(
    operands: OperandsT, head: int | None = None, whole: int | None = None, heads_like: Sequence[Array] | None = None
) -> OperandsT:
    """Make the operands agree on how they are split and on what they vary over.

    `head` and `whole` are leading axes, counted from the end. Along the first, each part keeps a sharding of its own:
    that of its array in `heads_like`, by default its first. The second is gathered, for work that spans it.
    """
    if any(any(spec_of(leaf)) for leaf in jax.tree.leaves(operands)):
        operands = _align_specs(operands, head, whole, heads_like or [part.first for part in operands.parts])
    return operands._replace(parts=tuple(vary(part, varying_axes((part, operands.shared))) for part in operands.parts))


def varying_axes(tree: object) -> frozenset[str]:
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def manual_axis_sizes() -> dict[str, int]:
    """Those of the `shard_map` or `pmap` that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return {str(axis): mesh.shape[axis] for axis in mesh.manual_axes}


def may_vary(tree: object) -> bool:
    """Whether the shards of a `shard_map` or `pmap` may hold different values."""
    axes = tuple(manual_axis_sizes())
    # Under `pmap` or `check_vma=False`, no type shows what varies, even after a cast.
    untracked = bool(axes) and not varying_axes(lax.pcast(0, axes, to="varying"))
    return untracked or bool(varying_axes(tree))


def vary(tree: T, wanted: frozenset[str]) -> T:
    def cast(array: Array) -> Array:
        missing = tuple(sorted(wanted - varying_axes(array)))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def _align_specs(operands: OperandsT, head: int | None, whole: int | None, heads_like: Sequence[Array]) -> OperandsT:
    mesh, shared = mesh_of(operands), jax.tree.leaves(operands.shared)
    rank = operands.parts[0].first.ndim
    head, whole = (None if axis is None else rank + axis for axis in (head, whole))
    if head is not None and any(parameter.shape[head] != 1 for parameter in shared):
        head = None  # Angles for each head tie the heads of all parts together.
    everything = [part.arrays for part in operands.parts], [part.parameters for part in operands.parts], shared

    # A parameter may be longer than the arrays, as positions are along their axes. Every shard needs all of that.
    unsplit = {head, whole, *(dim for dim, size in enumerate(operands.parts[0].first.shape) if size == 1)}
    common: list[MeshAxes] = [None] * (rank - TRAILING)
    over_heads = [None if head is None else spec_of(array)[head] for array in heads_like]
    for spec in map(spec_of, jax.tree.leaves(everything)):
        for dim, axes in enumerate(spec[:-TRAILING]):
            if dim not in unsplit and common[dim] is None and not axes_in([axes]) & axes_in(common + over_heads):
                common[dim] = axes

    def fit(tree: T, leading: Sequence[MeshAxes]) -> T:
        def fit_array(array: Array) -> Array:
            spec = [None if size == 1 else axes for size, axes in zip(array.shape, leading, strict=False)]
            return reshard(array, spec + [None] * TRAILING, mesh)

        return jax.tree.map(fit_array, tree)

    def fit_part(part: Part, own: MeshAxes) -> Part:
        leading = [own if dim == head else axes for dim, axes in enumerate(common)]
        return Part(fit(part.arrays, leading), fit(part.parameters, leading), part.buffers)

    return operands._replace(
        shared=fit(operands.shared, common), parts=tuple(map(fit_part, operands.parts, over_heads))
    )
