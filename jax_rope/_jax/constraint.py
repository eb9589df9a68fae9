"""A sharding constraint for lowerings that do not know the mesh, as under the `in_shardings` of `jit`."""

from collections.abc import Sequence
from typing import cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

_unsplit_last = Primitive("jax_rope_unsplit_last")
_unsplit_last.def_abstract_eval(lambda aval: aval)


def unsplit_last(array: Array) -> Array:
    """Keep the last dimension whole, and leave the others to the compiler."""
    return _unsplit_last.bind(array) if jax.config.jax_use_shardy_partitioner else array


def _lower(ctx: mlir.LoweringRuleContext, value: ir.Value) -> Sequence[ir.Value]:
    # Shardy lets an empty mesh stand for any, which `with_sharding_constraint` does not.
    open_dims = "{?}, " * (cast(ShapedArray, ctx.avals_in[0]).ndim - 1)
    sharding = ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{open_dims}{{}}]>")
    return list(ir.Operation.create("sdy.sharding_constraint", [value.type], [value], {"sharding": sharding}).results)


mlir.register_lowering(_unsplit_last, _lower)
