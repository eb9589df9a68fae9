"""Reads and changes the sharding in array types: Explicit specs, and the axes that vary under `shard_map`."""

import math
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_rope._jax.operands import T

MeshAxes = str | tuple[str, ...] | None
"""The Explicit axes that shard one dimension."""


def type_of(value: Array | ShapedArray) -> ShapedArray:
    return value if isinstance(value, ShapedArray) else jax.typeof(value)


def spec_of(value: Array | ShapedArray) -> tuple[MeshAxes, ...]:
    """Return, for each dimension, the Explicit mesh axes that shard it."""
    aval = type_of(value)
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def split_spec_of(value: Array | ShapedArray) -> tuple[MeshAxes, ...]:
    """`spec_of`, less the axes of size 1, which split nothing."""
    sizes = type_of(value).sharding.mesh.shape
    return tuple(tuple(axis for axis in jax.tree.leaves(axes) if sizes[axis] > 1) or None for axes in spec_of(value))


def axes_in(spec: Sequence[MeshAxes]) -> set[str]:
    return set(jax.tree.leaves(tuple(spec)))


def mesh_of(tree: object) -> AbstractMesh:
    meshes = (type_of(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def devices_for(mesh: AbstractMesh, present: Sequence[jax.Device]) -> Sequence[jax.Device | AbstractDevice]:
    """The devices that are present, unless the mesh is of another kind, as when compiling ahead of time."""
    named = mesh.abstract_device
    return present if named is None or any(each.device_kind == named.device_kind for each in present) else [named]


def is_sharded(tree: object) -> bool:
    """Whether an Explicit axis shards any of its leaves."""
    return any(any(spec_of(leaf)) for leaf in jax.tree.leaves(tree))


def shard_count(mesh: AbstractMesh, spec: Sequence[MeshAxes]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes_in(spec))


def has_auto_shards(tree: object) -> bool:
    """Whether its mesh has an Auto axis with several devices."""
    mesh = mesh_of(tree)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def with_shape(like: Array | ShapedArray, shape: Sequence[int], dtype: DTypeLike | None = None) -> ShapedArray:
    """Return the type of `like` with another shape of the same rank. Dimensions of size 1 are not sharded."""
    aval = type_of(like)
    spec = (None if size == 1 else axes for size, axes in zip(shape, spec_of(aval), strict=True))
    sharding = aval.sharding.update(spec=PartitionSpec(*spec))
    return aval.update(shape=tuple(shape), dtype=dtype or aval.dtype, weak_type=False, sharding=sharding)


def reshard(array: Array, spec: Sequence[MeshAxes], mesh: AbstractMesh) -> Array:
    if tuple(spec) == spec_of(array):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def shard_last_dim(array: Array, axes: MeshAxes) -> Array:
    """Shard the last dimension over `axes`, which any other dimension gives up."""
    others = (None if axes_in([own]) & axes_in([axes]) else own for own in spec_of(array)[:-1])
    return reshard(array, (*others, axes), mesh_of(array))


def divisible_spec(shape: Sequence[int], spec: Sequence[MeshAxes], mesh: AbstractMesh) -> list[MeshAxes]:
    """Return `spec`, less the axes that do not divide their dimension."""
    return [axes if size % shard_count(mesh, [axes]) == 0 else None for size, axes in zip(shape, spec, strict=True)]


def reshape(array: Array, shape: Sequence[int], spec: Sequence[MeshAxes]) -> Array:
    """Reshape, sharding the result as `spec` says wherever that divides it."""
    if not any(spec_of(array)):
        return lax.reshape(array, shape)
    mesh = mesh_of(array)
    return lax.reshape(
        array, shape, out_sharding=NamedSharding(mesh, PartitionSpec(*divisible_spec(shape, spec, mesh)))
    )


def varying_axes(tree: object) -> frozenset[str]:
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def manual_axis_sizes() -> dict[str, int]:
    """The mapped axes of the `shard_map` or `pmap` that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return {str(axis): mesh.shape[axis] for axis in mesh.manual_axes}


def may_vary(tree: object) -> bool:
    """Whether the shards of a `shard_map` or `pmap` may hold different values."""
    axes = tuple(manual_axis_sizes())
    # Under `pmap` or `check_vma=False`, no type shows what varies, even after a cast.
    untracked = bool(axes) and not varying_axes(lax.pcast(0, axes, to="varying"))
    return untracked or bool(varying_axes(tree))


def cast_to_varying(tree: T, wanted: frozenset[str]) -> T:
    def cast(array: Array) -> Array:
        missing = tuple(sorted(wanted - varying_axes(array)))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)
