"""`out_sharding`: within the call every mesh axis is Explicit, so that types say what each shard holds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.kv_caches import KvCaches
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.qkv_input import QkvInput
from jax_rope._jax import mesh
from jax_rope._jax.operands import T
from jax_rope._ops.projection.xla_matmul import Linear

Outputs = tuple[tuple[Array, ...], T]
"""Results in q's layout, and any caches."""


def checked_out_sharding(value: object, layout: Layout, linear: Linear) -> NamedSharding | None:
    """The result is on an abstract mesh, and has an entry for each of the layout's dimensions."""
    if value is None:
        return None
    if not isinstance(value, NamedSharding | PartitionSpec):
        raise TypeError(f"out_sharding must be a PartitionSpec or a NamedSharding, got {type(value).__name__}.")
    device_mesh, letters = mesh.mesh_of(linear), layout.letters
    if device_mesh.empty or (isinstance(value, NamedSharding) and value.mesh.shape != device_mesh.shape):
        raise ValueError(
            f"out_sharding is for a mesh that x and the weights are not on; theirs is {dict(device_mesh.shape)}. "
            "Make the call under jax.set_mesh(mesh)."
        )
    spec = tuple(value.spec if isinstance(value, NamedSharding) else value)
    free = list(_free_axes(device_mesh))
    if len(spec) > len(letters) or not mesh.axes_in(spec) <= set(free):
        raise ValueError(
            f"out_sharding is {PartitionSpec(*spec)}, but must have at most an entry for each of q's dimensions, "
            f"[{', '.join(letters.upper())}], and each is None or among the mesh axes {free}."
        )
    spec += (None,) * (len(letters) - len(spec))
    if spec[-1]:
        raise ValueError(
            f"out_sharding splits D, but a shard must hold whole heads. Pass {PartitionSpec(*spec[:-1], None)}."
        )
    return NamedSharding(device_mesh, PartitionSpec(*spec))


def on_each_shard(
    project: Callable[..., Outputs[T]],
    heads: QkvInput,
    sharding: NamedSharding,
    linear: Linear,
    arguments: Arguments,
    *caches: KvCaches,
) -> Outputs[T]:
    """Move x, the weights and any caches to where the results need them, and then project."""
    device_mesh, tokens, spec = sharding.mesh.abstract_mesh, heads.tokens, tuple(sharding.spec)
    letters, axes = tokens.layout.letters, _axes_by_letter(heads, sharding)
    sizes = {"b": tokens.batch, "s": tokens.length, "h": heads.counts[0], "d": heads.widths[0]}
    _require_even([sizes[letter] for letter in letters], spec, device_mesh)

    def of_weight(weight: Array, count: int) -> PartitionSpec:
        entries: list[mesh.MeshAxes] = [None] * weight.ndim
        [entries[linear.weight_layout.index("h")]] = mesh.divisible_spec([count], [axes["h"]], device_mesh)
        return PartitionSpec(*entries)

    def and_reshard(*args: object) -> Outputs[T]:
        explicit, (results, updated) = jax.sharding.get_abstract_mesh(), project(*args)
        moved = (mesh.reshard(each, mesh.divisible_spec(each.shape, spec, explicit), explicit) for each in results)
        return tuple(moved), updated

    counts = heads.counts if heads.kind == "separate" else [linear.of_columns(linear.weights[0].shape)[0]]
    linear_specs, specs = _own_specs(linear), _own_specs(arguments)
    linear_specs = dataclasses.replace(
        linear_specs,
        x=PartitionSpec(*(axes[letter] for letter in letters if letter in "bs")),
        weights=tuple(map(of_weight, linear.weights, counts)),
    )
    angles = dataclasses.replace(
        specs.angles,
        positions=_ending_in(arguments.angles.positions, [axes["b"], axes["s"]], device_mesh),
        offset=_ending_in(arguments.angles.offset, [axes["b"]], device_mesh),
    )
    of_caches = (cache_specs(each, heads, sharding) for each in caches)
    in_sharding = linear_specs, dataclasses.replace(specs, angles=angles), *of_caches
    with jax.sharding.use_abstract_mesh(device_mesh):
        sharded = jax.sharding.explicit_axes(and_reshard, axes=_free_axes(device_mesh), in_sharding=in_sharding)
        return sharded(linear, arguments, *caches)


def cache_specs(caches: KvCaches, heads: QkvInput, sharding: NamedSharding) -> KvCaches | None:
    """The specs with which each shard holds the rows of its own tokens and heads. None if they cannot be had so."""
    device_mesh, axes, address = sharding.mesh.abstract_mesh, _axes_by_letter(heads, sharding), caches.address
    [head_axes] = mesh.divisible_spec([heads.counts[1]], [axes["h"]], device_mesh)
    wanted = [{"b": axes["b"], "h": head_axes, "h2": head_axes}.get(dim) for dim in address.layout]
    left_over = mesh.axes_in([axes["b"], axes["s"], head_axes]) - mesh.axes_in(wanted)
    for buffer in jax.tree.leaves(caches.given):
        for own, suiting in zip(mesh.spec_of(buffer), wanted, strict=False):
            left_over |= mesh.axes_in([own]) - mesh.axes_in([suiting])
    if mesh.shard_count(device_mesh, list(left_over)) > 1:
        return None

    def of_buffer(buffer: Array) -> PartitionSpec:
        return PartitionSpec(*(suiting or own for suiting, own in zip(wanted, mesh.spec_of(buffer), strict=False)))

    specs = _own_specs(caches)
    index = _ending_in(address.index, [axes["b"]] + ([] if address.consecutive else [axes["s"]]), device_mesh)
    given = jax.tree.map(of_buffer, caches.given)
    return dataclasses.replace(specs, given=given, address=dataclasses.replace(specs.address, index=index))


def _axes_by_letter(heads: QkvInput, sharding: NamedSharding) -> dict[str, mesh.MeshAxes]:
    return {"b": None} | dict(zip(heads.tokens.layout.letters, sharding.spec, strict=True))


def _own_specs(tree: object) -> Any:
    """The same pytree, with specs for leaves, which its annotations do not allow."""
    return jax.tree.map(lambda leaf: PartitionSpec(*mesh.spec_of(leaf)), tree)


def _ending_in(tree: T, last: Sequence[mesh.MeshAxes], device_mesh: AbstractMesh) -> T:
    """For each array, a spec with these axes on its last dimensions, as far as it has them and they divide them."""

    def of_array(array: Array) -> PartitionSpec:
        return PartitionSpec(*mesh.divisible_spec(array.shape, [*[None] * array.ndim, *last][len(last) :], device_mesh))

    return jax.tree.map(of_array, tree)


def _free_axes(device_mesh: AbstractMesh) -> tuple[str, ...]:
    return tuple(axis for axis in device_mesh.axis_names if axis not in device_mesh.manual_axes)


def _require_even(shape: list[int], spec: tuple[mesh.MeshAxes, ...], device_mesh: AbstractMesh) -> None:
    fitting = mesh.divisible_spec(shape, spec, device_mesh)
    if tuple(fitting) != spec:
        raise ValueError(
            f"out_sharding is {PartitionSpec(*spec)}, which does not divide q of shape {tuple(shape)} evenly on the "
            f"mesh {dict(device_mesh.shape)}. {PartitionSpec(*fitting)} would."
        )
