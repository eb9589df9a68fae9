"""Emits the custom call of a `Call`, for one device or for XLA's batch partitioner."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_rope import _native as native
from jax_rope._jax.operands import TRAILING, Call, Passage, Shape

# `jax.ffi.ffi_call` cannot attach a sharding rule. This is bound only while another primitive is lowered.
_custom_call = Primitive("jax_rope_custom_call")
_custom_call.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class _Params:
    call: Call
    partitioned: bool


@_custom_call.def_abstract_eval
def _result_types(first: ShapedArray, *_: ShapedArray, params: _Params) -> list[ShapedArray]:
    return [first.update(shape=result.shape, dtype=result.dtype, weak_type=False) for result in params.call.results]


def _lower(
    ctx: mlir.LoweringRuleContext, *values: ir.Value, params: _Params
) -> Sequence[ir.Value | Sequence[ir.Value]]:
    call, extra = params.call, {}
    if params.partitioned:  # With only one of these two, XLA gathers the operands.
        args, results = cast("tuple[Sequence[ShapedArray], ...]", (ctx.avals_in, ctx.avals_out))
        leading = args[0].ndim - TRAILING
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(leading)})
        extra["sdy.sharding_rule"] = ir.Attribute.parse(_sharding_rule(args, results))
    name = native.target_name(call.target, partitioned=params.partitioned)
    rule = jax.ffi.ffi_lowering(name, operand_output_aliases=dict(call.aliases), extra_attributes=extra)
    return rule(ctx, *values, **call.attributes)


mlir.register_lowering(_custom_call, _lower)


def _emit(call: Call, *, partitioned: bool) -> list[Array]:
    return list(_custom_call.bind(*call.args, params=_Params(dataclasses.replace(call, args=()), partitioned)))


def launch(call: Call) -> list[Array]:
    """Launch on one device."""
    shapes = [buffer.shape for buffer in call.args] + [result.shape for result in call.results]
    if call.passages and not any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        values = _emit_as_passed(call, shapes)
    else:
        values = _emit(call, partitioned=False)
    return [value for i, value in enumerate(values) if i not in call.scratch]


def _emit_as_passed(call: Call, shapes: Sequence[Shape]) -> list[Array]:
    def passed(arg: Array, passage: Passage) -> Array:
        return (arg.transpose(passage.order) if passage.order else arg).reshape(passage.shape)

    def restored(value: Array, like: jax.ShapeDtypeStruct, passage: Passage) -> Array:
        order = passage.order or range(like.ndim)
        return value.reshape([like.shape[dim] for dim in order]).transpose(np.argsort(order).tolist())

    def counted(lists: Iterable[Sequence[int]]) -> np.ndarray:
        return np.array([number for numbers in lists for number in (len(numbers), *numbers)], np.int64)

    attributes = {**call.attributes, "shapes": counted(shapes)}
    if any(passage.order for passage in call.passages):
        attributes["orders"] = counted(passage.order for passage in call.passages)
    back = call.passages[len(call.args) :]
    results = [
        jax.ShapeDtypeStruct(passage.shape, like.dtype) for like, passage in zip(call.results, back, strict=True)
    ]
    call_as_passed = dataclasses.replace(
        call, args=list(map(passed, call.args, call.passages)), results=results, attributes=attributes
    )
    return list(map(restored, _emit(call_as_passed, partitioned=False), call.results, back))


def launch_partitioned(call: Call, *, devices: int) -> list[Array]:
    """Launch so that each device runs the kernel on its own shard.

    The partitioner cuts the leading dimensions of every buffer as it cuts those of the first, even where their
    size is 1, which would leave most shards with padding. So those are widened, and a mask tells the kernel.
    """
    leading = call.args[0].shape[:-TRAILING]
    if not leading:
        return launch(call)

    def narrow_dims(buffer: Array | jax.ShapeDtypeStruct) -> list[int]:
        return [dim for dim, size in enumerate(leading) if buffer.shape[dim] == 1 != size]

    def widened(buffer: Array | jax.ShapeDtypeStruct, sizes: dict[int, int]) -> tuple[int, ...]:
        return tuple(sizes.get(dim, size) for dim, size in enumerate(buffer.shape))

    args, results, masks = [], [], []
    for arg in call.args:
        dims = narrow_dims(arg)
        args.append(jnp.broadcast_to(arg, widened(arg, {dim: min(leading[dim], devices) for dim in dims})))
        masks.append(sum(1 << dim for dim in dims))
    for result in call.results:
        # A dimension that the devices do not divide may be padded. It keeps a sum for each index, which lets XLA
        # discard the padding's.
        pooled = [dim for dim in narrow_dims(result) if leading[dim] % devices == 0]
        sizes = {dim: devices if dim in pooled else leading[dim] for dim in narrow_dims(result)}
        if sizes:
            sizes[len(leading)] = max(1, result.shape[-2] * devices // int(np.prod(list(sizes.values()))))
        results.append(jax.ShapeDtypeStruct(widened(result, sizes), result.dtype))
        masks.append(sum(1 << dim for dim in pooled))

    attributes = {**call.attributes, "widened": np.array(masks, np.int64)} if any(masks) else call.attributes
    values = _emit(dataclasses.replace(call, args=args, results=results, attributes=attributes), partitioned=True)
    for i in call.sums:
        values[i] = values[i].sum((*narrow_dims(call.results[i]), -2), keepdims=True)
    return values


def _sharding_rule(args: Sequence[ShapedArray], results: Sequence[ShapedArray]) -> str:
    """Spell a Shardy rule that ties the leading dimensions together and replicates the rest."""
    leading = args[0].shape[:-TRAILING]
    sizes = list(leading)

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(aval: ShapedArray) -> str:
        names = []
        for dim, size in enumerate(aval.shape):
            tied = dim < len(leading) and (leading[dim] != 1 or size == 1)
            names.append(name(dim if tied else len(sizes)))
            sizes.extend([] if tied else [size])
        return f"[{', '.join(names)}]"

    mapping = "->".join(f"({', '.join(map(factors, avals))})" for avals in (args, results))
    listed = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    replicated = ", ".join(map(name, range(len(leading), len(sizes))))
    return f"#sdy.op_sharding_rule<{mapping} {{{listed}}} need_replication={{{replicated}}}, custom>"
