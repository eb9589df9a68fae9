"""Chooses, when a program is compiled, between a kernel and `jax.numpy`, and runs the kernel on a mesh."""

import dataclasses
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

from jax_rope._base.checks import is_symbolic
from jax_rope._jax import batch_partitioner, ffi, mesh
from jax_rope._jax.op import CompileTarget, Lowering, Op
from jax_rope._jax.operands import OperandsT, Results, flatten, regroup, run_grouped_by
from jax_rope._jax.versions import TreeDef
from jax_rope._native import PLATFORMS, availability


def register(primitive: Primitive) -> None:
    mlir.register_lowering(primitive, partial(_lower, platform=None))
    for platform in PLATFORMS:
        mlir.register_lowering(primitive, partial(_lower, platform=platform), platform=platform)


def _lower(
    ctx: mlir.LoweringRuleContext, *values: ir.Value, op: Op[OperandsT], tree: TreeDef, platform: str | None
) -> list[ir.Value]:
    avals_in, avals_out = cast("tuple[Sequence[ShapedArray], ...]", (ctx.avals_in, ctx.avals_out))
    types, target = tree.unflatten(avals_in), CompileTarget.of(ctx, mesh.mesh_of(avals_in))
    symbolic = any(is_symbolic(*aval.shape) for aval in (*avals_in, *avals_out))
    use_kernel = op.has_kernel and _use_kernel(op.implementation, platform, symbolic and target.devices > 1)
    target = dataclasses.replace(target, use_kernel=use_kernel)
    function, explicit_mesh = op.lowering(types, target) or (
        Lowering(partial(run_kernel, op, target=target), target.explicit_mesh) if use_kernel else Lowering(op.reference)
    )

    def flat_function(*leaves: Array) -> list[Array]:
        pairs = zip(flatten(function(tree.unflatten(leaves))), avals_out, strict=True)
        return [result.astype(aval.dtype) for result, aval in pairs]  # Sums over shards come back unrounded.

    if explicit_mesh is None:
        ctx = ctx.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in avals_in])
    with jax.sharding.use_abstract_mesh(_mesh_without_explicit_axes() if explicit_mesh is None else explicit_mesh):
        results = mlir.lower_fun(flat_function)(ctx, *values)
    return [lower_with_sharding_in_types(ctx, *pair) for pair in zip(results, avals_out, strict=True)]


def _mesh_without_explicit_axes() -> AbstractMesh:
    """The manual axes stay, since collectives need them."""
    current = jax.sharding.get_abstract_mesh()
    if not current.manual_axes:
        return AbstractMesh((), ())
    return current.update_axis_types(dict.fromkeys(current.explicit_axes, AxisType.Auto))


def _use_kernel(implementation: str | None, platform: str | None, shards_symbolic_shapes: bool) -> bool:
    if implementation != "native":
        return implementation is None and availability.usable_or_warn(platform) and not shards_symbolic_shapes
    availability.require(platform)
    if shards_symbolic_shapes:
        raise ValueError(
            "implementation='native' cannot split symbolic shapes over several devices. Leave "
            "implementation out, which uses jax.numpy here, or export with fixed shapes."
        )
    return True


def run_kernel(op: Op[OperandsT], operands: OperandsT, target: CompileTarget) -> Results:
    """Run the kernel on each device's shard. No shard may need anything from another."""
    if target.explicit_mesh is not None:
        return _under_shard_map(op, op.align(operands), target.explicit_mesh)
    if not target.partitioned:
        return _call(op, operands, ffi.call_on_one_device)
    # One call for each part, since XLA's batch partitioner shards all of a call's operands alike.
    emit = partial(batch_partitioner.call_on_each_shard, devices=target.devices)
    return run_grouped_by(range(len(operands.parts)), operands, lambda _, part: _call(op, part, emit))


def _call(op: Op[OperandsT], operands: OperandsT, emit: Callable[[ffi.FfiCall], list[Array]]) -> Results:
    """Call the kernel on the parts that have elements. Empty ones are left to `jax.numpy`."""

    def run(empty: bool, operands: OperandsT) -> Results:
        if empty:
            return op.reference(operands)
        types = op.result_types(jax.tree.map(jax.typeof, operands))
        results = zip(emit(op.ffi_call(operands)), flatten(types), strict=True)
        return regroup([result.reshape(aval.shape) for result, aval in results], types)

    types = op.result_types(jax.tree.map(jax.typeof, operands))
    empty = [any(0 in leaf.shape for leaf in jax.tree.leaves(both)) for both in zip(operands.parts, types, strict=True)]
    return run_grouped_by(empty, operands, run)


def _under_shard_map(op: Op[OperandsT], operands: OperandsT, device_mesh: AbstractMesh) -> Results:
    types = op.result_types(jax.tree.map(jax.typeof, operands))

    def on_shard(local: OperandsT) -> Results:
        results = _call(op, local, ffi.call_on_one_device)
        for part, group, group_types in zip(operands.parts, results, types, strict=True):
            for i, aval in enumerate(group_types):
                if summed_over := mesh.axes_in(mesh.split_spec_of(part.first)) - mesh.axes_in(mesh.spec_of(aval)):
                    group[i] = lax.psum(group[i], tuple(sorted(summed_over)))
        return results

    in_specs, out_specs = jax.tree.map(lambda leaf: PartitionSpec(*mesh.spec_of(leaf)), (operands, types))
    axes = {*device_mesh.explicit_axes, *device_mesh.auto_axes}
    sharded = jax.shard_map(on_shard, in_specs=(in_specs,), out_specs=out_specs, axis_names=axes, check_vma=False)
    return sharded(operands)
