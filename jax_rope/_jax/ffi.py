"""`FfiCall`, and how to emit one as a custom call."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_rope import _native as native
from jax_rope._base.checks import is_symbolic
from jax_rope._jax.operands import TRAILING, Shape


class CallerShape(NamedTuple):
    """How to give a buffer back the shape that the user's array had: transpose it to `order`, then reshape it.

    XLA then cancels both steps against their inverses, and copies nothing. The attributes `shapes` and `orders` tell
    the kernel how to read the buffer.
    """

    shape: Shape
    order: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class FfiCall:
    """One call of a kernel. `args[0]` has the full size of every leading dimension."""

    target: str
    args: Sequence[Array]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: Mapping[str, object]
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)
    partial_sums: Sequence[int] = ()
    """Results that are still to be summed: along axis -2, and any leading axis of size 1."""
    scratch: Sequence[int] = ()
    """Results that only the kernel uses."""
    caller_shapes: Sequence[CallerShape] = ()
    """If given, one for each arg and then each result."""
    sharding_rule: str | None = None
    """Given exactly when XLA's batch partitioner is to shard the call."""
    behind_barrier: Sequence[int] = ()
    """Results for which XLA must not repeat the call. On a GPU, it does so for one that `scan` both stacks and uses."""


# `jax.ffi.ffi_call` cannot attach a sharding rule. This is bound only while another primitive is lowered.
_custom_call = Primitive("jax_rope_custom_call")
_custom_call.multiple_results = True


@_custom_call.def_abstract_eval
def _result_types(first: ShapedArray, *_: ShapedArray, call: FfiCall) -> list[ShapedArray]:
    return [first.update(shape=result.shape, dtype=result.dtype, weak_type=False) for result in call.results]


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, call: FfiCall) -> Sequence[ir.Value | Sequence[ir.Value]]:
    extra = {}
    if call.sharding_rule:  # With only one of these two, XLA gathers the operands.
        leading = call.results[0].ndim - TRAILING
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(leading)})
        extra["sdy.sharding_rule"] = ir.Attribute.parse(call.sharding_rule)
    name = native.target_name(call.target, partitioned=bool(call.sharding_rule))
    rule = jax.ffi.ffi_lowering(name, operand_output_aliases=dict(call.aliases), extra_attributes=extra)
    return rule(ctx, *values, **call.attributes)


mlir.register_lowering(_custom_call, _lower)


def emit(call: FfiCall) -> list[Array]:
    results = _custom_call.bind(*call.args, call=dataclasses.replace(call, args=()))
    return [lax.optimization_barrier(each) if i in call.behind_barrier else each for i, each in enumerate(results)]


def call_on_one_device(call: FfiCall) -> list[Array]:
    shapes = [buffer.shape for buffer in call.args] + [result.shape for result in call.results]
    reshapes = call.caller_shapes and not any(is_symbolic(*shape) for shape in shapes)
    values = _emit_in_caller_shapes(call, shapes) if reshapes else emit(call)
    return [value for i, value in enumerate(values) if i not in call.scratch]


def _emit_in_caller_shapes(call: FfiCall, shapes: Sequence[Shape]) -> list[Array]:
    def to_caller(arg: Array, caller: CallerShape) -> Array:
        return (arg.transpose(caller.order) if caller.order else arg).reshape(caller.shape)

    def from_caller(value: Array, like: jax.ShapeDtypeStruct, caller: CallerShape) -> Array:
        order = caller.order or range(like.ndim)
        return value.reshape([like.shape[dim] for dim in order]).transpose(np.argsort(order).tolist())

    def length_prefixed(lists: Iterable[Sequence[int]]) -> np.ndarray:
        return np.array([number for numbers in lists for number in (len(numbers), *numbers)], np.int64)

    attributes = {**call.attributes, "shapes": length_prefixed(shapes)}
    if any(caller.order for caller in call.caller_shapes):
        attributes["orders"] = length_prefixed(caller.order for caller in call.caller_shapes)
    args, outs = list(map(to_caller, call.args, call.caller_shapes)), call.caller_shapes[len(call.args) :]
    results = [jax.ShapeDtypeStruct(out.shape, like.dtype) for like, out in zip(call.results, outs, strict=True)]
    values = emit(dataclasses.replace(call, args=args, results=results, attributes=attributes))
    return list(map(from_caller, values, call.results, outs))
