"""Emits a kernel call that XLA's batch partitioner shards, for meshes whose shardings do not show in types.

The partitioner cuts the leading dimensions of every buffer as it cuts those of the first, even where their size is 1,
which would leave most shards with padding. So those dimensions are broadcast first, and a bit mask tells the kernel.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rope._jax import ffi
from jax_rope._jax.operands import TRAILING, Shape


def call_on_each_shard(call: ffi.FfiCall, *, devices: int) -> list[Array]:
    leading = call.args[0].shape[:-TRAILING]
    if not leading:
        return ffi.call_on_one_device(call)

    def broadcast_dims(shape: Shape) -> list[int]:
        return [dim for dim, size in enumerate(leading) if shape[dim] == 1 != size]

    def resized(shape: Shape, sizes: dict[int, int]) -> Shape:
        return tuple(sizes.get(dim, size) for dim, size in enumerate(shape))

    args, results, masks = [], [], []
    for arg in call.args:
        dims = broadcast_dims(arg.shape)
        args.append(jnp.broadcast_to(arg, resized(arg.shape, {dim: min(leading[dim], devices) for dim in dims})))
        masks.append(sum(1 << dim for dim in dims))
    for result in call.results:
        # Partial sums get an entry for each device. A dimension that the devices do not divide may be padded, so it
        # gets one for each index instead, which lets XLA discard the padding's.
        dims = broadcast_dims(result.shape)
        per_device = [dim for dim in dims if leading[dim] % devices == 0]
        sizes = {dim: devices if dim in per_device else leading[dim] for dim in dims}
        if sizes:
            sizes[len(leading)] = max(1, result.shape[-2] * devices // math.prod(sizes.values()))
        results.append(jax.ShapeDtypeStruct(resized(result.shape, sizes), result.dtype))
        masks.append(sum(1 << dim for dim in per_device))

    attributes = {**call.attributes, "widened": np.array(masks, np.int64)} if any(masks) else call.attributes
    rule = _sharding_rule([arg.shape for arg in args], [result.shape for result in results])
    values = ffi.emit(dataclasses.replace(call, args=args, results=results, attributes=attributes, sharding_rule=rule))
    for i in call.partial_sums:
        values[i] = values[i].sum((*broadcast_dims(call.results[i].shape), -2), keepdims=True)
    return values


def _sharding_rule(args: Sequence[Shape], results: Sequence[Shape]) -> str:
    """Spell a Shardy rule that ties the leading dimensions together and replicates the rest."""
    leading = args[0][:-TRAILING]
    sizes = list(leading)

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(shape: Shape) -> str:
        names = []
        for dim, size in enumerate(shape):
            tied = dim < len(leading) and (leading[dim] != 1 or size == 1)
            names.append(name(dim if tied else len(sizes)))
            sizes.extend([] if tied else [size])
        return f"[{', '.join(names)}]"

    mapping = "->".join(f"({', '.join(map(factors, shapes))})" for shapes in (args, results))
    listed = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    replicated = ", ".join(map(name, range(len(leading), len(sizes))))
    return f"#sdy.op_sharding_rule<{mapping} {{{listed}}} need_replication={{{replicated}}}, custom>"
