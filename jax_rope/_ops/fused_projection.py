"""Calls the kernel that multiplies, normalises and rotates. `lib/ffi/project_call.cc` reads what this writes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec

from jax_rope._jax import ffi, mesh
from jax_rope._jax.op import Call
from jax_rope._ops.plan import Norm, pytree, static
from jax_rope._ops.wire import Section, encoded


@pytree
class PerToken:
    """The operands that differ between tokens. The last two have size 1 wherever they do not."""

    x: Array
    """`[outer, inner, E]`."""
    positions: Array | None
    """`[outer, inner, A]`. None means the inner index."""
    offset: Array | None
    """`[outer, inner, 1]`."""


@pytree
class Angles:
    frequencies: Array
    start: int = static()
    pair_distance: int = static()
    axes: tuple[int, ...] | None = static()
    scale: float = static()


@pytree
class Output:
    """q, k, v or the gate. Its heads are runs of `run` among its weight's, `stride` apart, from `first` to `end`."""

    norm: Norm | None = None
    """Its weight is `[1 or heads, D]`."""
    weight: int = static(default=0)
    first: int = static(default=0)
    run: int = static(default=1)
    stride: int = static(default=1)
    end: int | None = static(default=None)
    """None is the weight's, however a mesh cuts it."""
    rotates: bool = static(default=False)
    multiplier: float = static(default=1.0)


@pytree
class Layer:
    """The operands that all tokens share."""

    weights: tuple[Array, ...]
    biases: tuple[Array | None, ...]
    angles: Angles | None
    outputs: Mapping[str, Output]
    head_dim: int = static()
    saved: tuple[tuple[int, ...], ...] = static()
    """For each further result, the weights whose products it holds side by side."""


FusedResults = tuple[dict[str, Array], list[Array]]
"""Each output and each saved product, `[outer, inner, columns]`."""


def project(tokens: PerToken, layer: Layer) -> FusedResults:
    """Run the kernel, on each shard where axes are Explicit."""
    device_mesh = mesh.mesh_of((tokens, layer))
    if not device_mesh.explicit_axes:
        return _launch(tokens, layer)
    token_axes, head_axes = mesh.spec_of(tokens.x)[:-1], [mesh.spec_of(weight)[1] for weight in layer.weights]

    def split(array: Array, *spec: mesh.MeshAxes) -> Array:
        fitting = [None if size == 1 else axes for size, axes in zip(array.shape, spec, strict=False)]
        return mesh.reshard(array, fitting + [None] * (array.ndim - len(spec)), device_mesh)

    if token_axes[1] and tokens.positions is None:
        tokens = dataclasses.replace(tokens, positions=lax.broadcasted_iota(np.int32, (1, tokens.x.shape[1], 1), 1))
    tokens = jax.tree.map(lambda array: split(array, *token_axes), tokens)
    layer = dataclasses.replace(
        layer,
        weights=tuple(split(weight, None, axes) for weight, axes in zip(layer.weights, head_axes, strict=True)),
        angles=jax.tree.map(split, layer.angles),
        outputs={
            name: jax.tree.map(lambda weight, axes=head_axes[output.weight]: split(weight, axes), output)
            for name, output in layer.outputs.items()
        },
    )
    in_specs = jax.tree.map(lambda array: PartitionSpec(*mesh.spec_of(array)), (tokens, layer))
    specs = [PartitionSpec(*token_axes, axes) for axes in head_axes]
    out_specs = {name: specs[each.weight] for name, each in layer.outputs.items()}, [specs[i] for i, *_ in layer.saved]
    return jax.shard_map(_launch, in_specs=in_specs, out_specs=out_specs, check_vma=False)(tokens, layer)


@custom_vmap
def _launch(tokens: PerToken, layer: Layer) -> FusedResults:
    args, widths = [tokens.x], []

    def operand(array: Array | None) -> int | None:
        if array is not None:
            args.append(array)
        return None if array is None else len(args) - 1

    def vector(array: Array | None) -> int | None:
        if array is not None and array.dtype != tokens.x.dtype:
            array = array.astype(np.float32)
        return None if array is None else operand(array.reshape(-1))

    def by_axis(array: Array | None) -> int | None:
        return None if array is None else operand(jnp.moveaxis(array, -1, 0))

    def norm_section(norm: Norm) -> Section:
        return {"eps": norm.eps, "weight_offset": norm.weight_offset, "weight": vector(norm.weight)}

    def result(width: int) -> int:
        widths.append(width)
        return len(widths) - 1

    width = layer.head_dim
    attributes: Section = {"head_dim": width}
    weights, biases = list(map(operand, layer.weights)), list(map(vector, layer.biases))
    saved: dict[int, Section] = {}
    for group in layer.saved:
        *shifts, total = itertools.accumulate((layer.weights[i].shape[1] for i in group), initial=0)
        number = result(total)
        saved |= {i: {"result": number, "shift": shift} for i, shift in zip(group, shifts, strict=True)}
    for name, output in layer.outputs.items():
        end = output.end or layer.weights[output.weight].shape[1] // width
        runs, norm = len(range(output.first, end, output.stride)), output.norm
        attributes[name] = {
            "weight": weights[output.weight],
            "bias": biases[output.weight],
            "first": output.first * width,
            "run": output.run * width,
            "stride": output.stride * width,
            "norm": None if norm is None else norm_section(norm),
            "rotates": output.rotates,
            "multiplier": output.multiplier,
            "result": result(runs * output.run * width),
            "saved": saved.get(output.weight),
        }
    if angles := layer.angles:
        attributes["rotation"] = {
            "start": angles.start,
            "dim": 2 * len(angles.frequencies),
            "pair_distance": angles.pair_distance,
            "scale": angles.scale,
            "frequencies": operand(angles.frequencies),
            "axes": operand(None if angles.axes is None else jnp.array(angles.axes, np.int32)),
            "positions": by_axis(tokens.positions),
            "offset": by_axis(tokens.offset),
        }
    types = [jax.ShapeDtypeStruct((*tokens.x.shape[:-1], each), tokens.x.dtype) for each in widths]
    results = ffi.launch(Call("project", args, types, encoded(attributes)))
    return dict(zip(layer.outputs, results[len(layer.saved) :], strict=True)), results[: len(layer.saved)]


@_launch.def_vmap
def _launch_mapped(
    size: int, mapped: Sequence[PerToken | Layer], tokens: PerToken, layer: Layer
) -> tuple[FusedResults, FusedResults]:
    """Mapped tokens are only more tokens. Mapped weights take a launch each."""
    if any(jax.tree.leaves(mapped[1])):

        def launch_one(i: Array) -> FusedResults:
            return _launch(
                *jax.tree.map(lambda array, flag: array[i] if flag else array, [tokens, layer], list(mapped))
            )

        results = lax.map(launch_one, jnp.arange(size))
    else:
        outer = tokens.x.shape[-3]

        def folded(array: Array, flag: bool) -> Array:
            if not flag and array.shape[0] == 1 and array is not tokens.x:
                return array
            return jnp.broadcast_to(array if flag else array[None], (size, outer, *array.shape[-2:])).reshape(
                size * outer, *array.shape[-2:]
            )

        results = _launch(jax.tree.map(folded, tokens, mapped[0]), layer)
        results = jax.tree.map(lambda array: array.reshape(size, outer, *array.shape[1:]), results)
    return results, jax.tree.map(lambda _: True, results)
