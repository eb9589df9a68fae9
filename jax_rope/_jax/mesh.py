"""Keeps the mesh side of array types right: Explicit specs, and the axes that vary under `shard_map`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_rope._jax.op import TRAILING, Op, Operands, Part, Results


def type_of(value: Any) -> Any:
    return value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)


def spec_of(value: Any) -> tuple[Any, ...]:
    """Return, for each dimension, the Explicit mesh axes that split it."""
    aval = type_of(value)
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def axes_in(spec: Sequence[Any]) -> set[Any]:
    return set(jax.tree.leaves(tuple(spec)))


def mesh_of(tree: Any) -> AbstractMesh:
    meshes = (type_of(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def retyped(like: Any, shape: Sequence[Any], dtype: Any = None) -> Any:
    """Return the type of `like` with another shape of the same rank. Dimensions of size 1 are not split."""
    aval = type_of(like)
    spec = (None if size == 1 else axes for size, axes in zip(shape, spec_of(aval), strict=True))
    sharding = aval.sharding.update(spec=PartitionSpec(*spec))
    return aval.update(shape=tuple(shape), dtype=dtype or aval.dtype, weak_type=False, sharding=sharding)


def reshard(array: Array, spec: Sequence[Any], mesh: AbstractMesh) -> Array:
    if tuple(spec) == spec_of(array):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def reshape(array: Array, shape: Sequence[Any], spec: Sequence[Any]) -> Array:
    """Reshape, splitting the result as `spec` says wherever that divides it."""
    if not any(spec_of(array)):
        return lax.reshape(array, shape)
    mesh = mesh_of(array)
    shards = [math.prod(mesh.shape[axis] for axis in axes_in([axes])) for axes in spec]
    spec = [axes if size % count == 0 else None for size, axes, count in zip(shape, spec, shards, strict=True)]
    return lax.reshape(array, shape, out_sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def align(op: Op, operands: Operands) -> Operands:
    """Make the operands agree on how they are split and on what they vary over."""
    if any(any(spec_of(leaf)) for leaf in jax.tree.leaves(operands)):
        operands = _align_specs(op, operands)
    return Operands(operands.shared, tuple(_vary_alike(part, operands.shared) for part in operands.parts))


def _varying(tree: Any) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def _vary_alike(part: Part, shared: Any) -> Part:
    return _vary(part, _varying((part, shared)))


def _vary(tree: Any, wanted: frozenset[Any]) -> Any:
    def vary(array: Array) -> Array:
        missing = tuple(sorted(wanted - _varying(array)))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, tree)


def _align_specs(op: Op, operands: Operands) -> Operands:
    mesh, shared = mesh_of(operands), jax.tree.leaves(operands.shared)
    rank = operands.parts[0].first.ndim
    head = None if op.head_axis is None else rank + op.head_axis
    if head is not None and any(side.shape[head] != 1 for side in shared):
        head = None  # Frequencies for each head tie the heads of all parts together.
    everything = [part.arrays for part in operands.parts], [part.sides for part in operands.parts], shared

    common: list[Any] = [None] * (rank - TRAILING)
    for spec in map(spec_of, jax.tree.leaves(everything)):
        taken = {axis for part in operands.parts if head is not None for axis in axes_in([spec_of(part.first)[head]])}
        for dim, axes in enumerate(spec[:-TRAILING]):
            if dim != head and common[dim] is None and not axes_in([axes]) & (axes_in(common) | taken):
                common[dim] = axes

    def fit(tree: Any, leading: Sequence[Any]) -> Any:
        def fit_array(array: Array) -> Array:
            spec = [None if size == 1 else axes for size, axes in zip(array.shape, leading, strict=False)]
            return reshard(array, spec + [None] * TRAILING, mesh)

        return jax.tree.map(fit_array, tree)

    def fit_part(part: Part) -> Part:
        leading = [spec_of(part.first)[dim] if dim == head else axes for dim, axes in enumerate(common)]
        return Part(fit(part.arrays, leading), fit(part.sides, leading), part.buffers)

    return Operands(fit(operands.shared, common), tuple(map(fit_part, operands.parts)))


def typed_reference(op: Op, operands: Operands) -> Results:
    """Run `op.reference` on aligned operands, so that it need not know about Explicit axes."""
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
