"""Identity functions that steer XLA. They are primitives, to lower by device or to transpose in their own way."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_rope._jax import mesh, remat
from jax_rope._jax.op import CompileTarget
from jax_rope._jax.versions import MappedAxis

_replicate_last_dim = Primitive("jax_rope_replicate_last_dim")
_replicate_last_dim.def_abstract_eval(lambda aval: aval)


def replicate_last_dim(array: Array) -> Array:
    """Keep the last dimension unsharded, and leave the others to the compiler. It needs no mesh."""
    return _replicate_last_dim.bind(array) if jax.config.values["jax_use_shardy_partitioner"] else array


def _lower_replicate(ctx: mlir.LoweringRuleContext, value: ir.Value) -> Sequence[ir.Value]:
    # Shardy lets an empty mesh stand for any, which `with_sharding_constraint` does not.
    open_dims = "{?}, " * (cast(ShapedArray, ctx.avals_in[0]).ndim - 1)
    sharding = ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{open_dims}{{}}]>")
    return list(ir.Operation.create("sdy.sharding_constraint", [value.type], [value], {"sharding": sharding}).results)


mlir.register_lowering(_replicate_last_dim, _lower_replicate)

_copies = Primitive("jax_rope_separate_copies")
_copies.multiple_results = True
_copies.def_impl(lambda x, count: [x] * count)
_copies.def_abstract_eval(lambda aval, count: [aval] * count)


def separate_copies(x: Array, count: int) -> list[Array]:
    """One x for each matmul. On a GPU, XLA merges matmuls of one x, which concatenates their weights on each call."""
    return _copies.bind(x, count=count) if count > 1 else [x]


def _lower_copies(ctx: mlir.LoweringRuleContext, value: ir.Value, *, count: int) -> Sequence[ir.Value]:
    target = CompileTarget.of(ctx, mesh.mesh_of(ctx.avals_in))
    # Where the partitioner may have to gather x, it would gather each copy.
    if target.partitioned or not {"cuda", "rocm"} & set(target.platforms):
        return [value] * count
    return mlir.lower_fun(lambda x: lax.optimization_barrier([x] * count))(ctx, value)


mlir.register_lowering(_copies, _lower_copies)
batching.primitive_batchers[_copies] = lambda args, dims, count: (separate_copies(args[0], count), [*dims] * count)
partial_eval.partial_eval_jaxpr_custom_rules[_copies] = remat.never_saved
ad.deflinear2(_copies, lambda cotangents, _, count: [reduce(jnp.add, map(ad.instantiate_zeros, cotangents))])

_transposed_as = Primitive("jax_rope_transposed_as")
_transposed_as.def_impl(lambda tangent, _: tangent)
_transposed_as.def_abstract_eval(lambda aval, _: aval)


def transposed_as(tangent: Array, twin: Array) -> Array:
    """Return `tangent`, with the transpose of `twin`, which must be another spelling of the same linear function."""
    return _transposed_as.bind(tangent, twin)


def _batch_twins(axis: MappedAxis, args: Sequence[Array], dims: Sequence[int | None]) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return transposed_as(*args), None
    at_front = partial(batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis)
    return transposed_as(*map(at_front, args, dims)), 0


mlir.register_lowering(_transposed_as, lambda _, tangent, twin: [tangent])
batching.fancy_primitive_batchers[_transposed_as] = _batch_twins
ad.deflinear2(_transposed_as, lambda cotangent, *_: [None, cotangent])
