"""Chooses, when a program is compiled, between a kernel and `jax.numpy`, and how to run it on a mesh."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jax_rope import _native as native
from jax_rope._jax import ffi, mesh
from jax_rope._jax.op import Call, Op, OperandsT, Results, by_groups, flatten, regroup
from jax_rope._jax.versions import Structure


def register(primitive: Primitive) -> None:
    mlir.register_lowering(primitive, partial(_lower, platform=None))
    for platform in native.PLATFORMS:
        mlir.register_lowering(primitive, partial(_lower, platform=platform), platform=platform)


def _lower(
    ctx: mlir.LoweringRuleContext, *values: ir.Value, op: Op[OperandsT], tree: Structure, platform: str | None
) -> list[ir.Value]:
    avals_in, avals_out = cast("tuple[Sequence[ShapedArray], ...]", (ctx.avals_in, ctx.avals_out))
    types, devices = tree.unflatten(avals_in), count_devices(ctx)
    op, device_mesh = op.on_several_devices() if devices > 1 else op, mesh.mesh_of(types)
    symbolic = any(jax.export.is_symbolic_dim(size) for aval in (*avals_in, *avals_out) for size in aval.shape)
    function: Callable[[OperandsT], Results]
    keep_types = False
    if not op.has_kernel or not _use_kernel(op.implementation, platform):
        function = op.reference
    elif not op.fits_one_call(types):
        function = op.composed(types) or op.reference
    elif devices == 1:
        function = partial(_on_one_device, op)
    elif symbolic:
        if op.implementation == "native":
            raise ValueError(
                "implementation='native' cannot split symbolic shapes over several devices. Leave "
                "implementation out, which uses jax.numpy here, or export with fixed shapes."
            )
        function = op.reference
    elif device_mesh.explicit_axes and not device_mesh.auto_axes and op.fits_shards(types):
        function, keep_types = partial(_on_explicit_mesh, op, device_mesh), True
    else:
        function = op.composed(types) or partial(_on_auto_mesh, op, devices)

    def flat_function(*leaves: Array) -> list[Array]:  # Sums over shards are taken in the compute dtype.
        pairs = zip(flatten(function(tree.unflatten(leaves))), avals_out, strict=True)
        return [result.astype(aval.dtype) for result, aval in pairs]

    return lower_function(ctx, flat_function, values, device_mesh if keep_types else None)


def lower_function(
    ctx: mlir.LoweringRuleContext,
    function: Callable[..., list[Array]],
    values: Sequence[ir.Value],
    explicit_mesh: AbstractMesh | None,
) -> list[ir.Value]:
    """With no mesh, the compiler infers the sharding of what lies between operands and results."""
    if explicit_mesh is None:
        types = cast("Sequence[ShapedArray]", ctx.avals_in)
        ctx = ctx.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in types])
    with jax.sharding.use_abstract_mesh(_untyped_mesh() if explicit_mesh is None else explicit_mesh):
        results = mlir.lower_fun(function)(ctx, *values)
    return [lower_with_sharding_in_types(ctx, *pair) for pair in zip(results, ctx.avals_out, strict=True)]


def _untyped_mesh() -> AbstractMesh:
    """A mesh with no Explicit axes. Collectives still need the manual ones."""
    current = jax.sharding.get_abstract_mesh()
    if not current.manual_axes:
        return AbstractMesh((), ())
    return current.update_axis_types(dict.fromkeys(current.explicit_axes, AxisType.Auto))


def _use_kernel(implementation: str | None, platform: str | None) -> bool:
    if implementation == "xla":
        return False
    if implementation == "native":
        native.require(platform)
        return True
    return native.usable_or_warn(platform)


def count_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Count the devices that the compiler may still split this operation over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return context.num_devices


def _launch(op: Op[OperandsT], operands: OperandsT, launch: Callable[[Call], list[Array]]) -> Results:
    """Call the kernel on the parts that hold anything. Empty ones are left to `jax.numpy`."""

    def run(empty: bool, operands: OperandsT) -> Results:
        if empty:
            return op.reference(operands)
        types = op.result_types(jax.tree.map(jax.typeof, operands))
        results = zip(launch(op.call(operands)), flatten(types), strict=True)
        return regroup([result.reshape(aval.shape) for result, aval in results], types)

    types = op.result_types(jax.tree.map(jax.typeof, operands))
    empty = [any(0 in leaf.shape for leaf in jax.tree.leaves(both)) for both in zip(operands.parts, types, strict=True)]
    return by_groups(empty, operands, run)


def _on_one_device(op: Op[OperandsT], operands: OperandsT) -> Results:
    return _launch(op, op.with_collectives(operands), ffi.launch)


def _on_auto_mesh(op: Op[OperandsT], devices: int, operands: OperandsT) -> Results:
    """Make one call for each part, since XLA's batch partitioner splits all of a call's operands alike."""
    op, operands = op.for_shards(operands, tiled=True)
    launch = partial(ffi.launch_partitioned, devices=devices)
    return by_groups(range(len(operands.parts)), operands, lambda _, part: _launch(op, part, launch))


def _on_explicit_mesh(op: Op[OperandsT], device_mesh: AbstractMesh, operands: OperandsT) -> Results:
    op, operands = op.for_shards(operands, tiled=False)
    operands = mesh.align(op, operands)
    types = op.result_types(jax.tree.map(jax.typeof, operands))

    def on_shard(local: OperandsT) -> Results:
        results = _on_one_device(op, local)
        for part, group, group_types in zip(operands.parts, results, types, strict=True):
            for i, aval in enumerate(group_types):
                summed_over = mesh.axes_in(mesh.spec_of(part.first)) - mesh.axes_in(mesh.spec_of(aval))
                if summed_over:
                    group[i] = lax.psum(group[i], tuple(sorted(summed_over)))
        return results

    in_specs, out_specs = jax.tree.map(lambda leaf: PartitionSpec(*mesh.spec_of(leaf)), (operands, types))
    axes = set(device_mesh.explicit_axes)
    return jax.shard_map(on_shard, in_specs=(in_specs,), out_specs=out_specs, axis_names=axes, check_vma=False)(
        operands
    )
