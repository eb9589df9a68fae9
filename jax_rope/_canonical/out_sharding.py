"""`out_sharding`: within the call every mesh axis is Explicit, so that types say what each shard holds."""

import dataclasses
from collections.abc import Callable

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.qkv_input import QkvInput
from jax_rope._jax import mesh
from jax_rope._ops.projection.xla_matmul import Linear

Projection = Callable[[Linear, Arguments], tuple[Array, ...]]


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
    project: Projection, linear: Linear, arguments: Arguments, heads: QkvInput, sharding: NamedSharding
) -> tuple[Array, ...]:
    """Move x and the weights to where the results need them, and then project."""
    device_mesh, tokens, spec = sharding.mesh.abstract_mesh, heads.tokens, tuple(sharding.spec)
    letters = tokens.layout.letters
    axes = dict(zip(letters, spec, strict=True))
    sizes = {"b": tokens.batch, "s": tokens.length, "h": heads.counts[0], "d": heads.widths[0]}
    _require_even([sizes[letter] for letter in letters], spec, device_mesh)

    def of_weight(count: int) -> PartitionSpec:
        return PartitionSpec(None, *mesh.divisible_spec([count], [axes["h"]], device_mesh))

    def of_positions(positions: Array) -> PartitionSpec:
        wanted = [*[None] * positions.ndim, axes.get("b"), axes["s"]]
        return PartitionSpec(*mesh.divisible_spec(positions.shape, wanted[2:], device_mesh))

    def and_reshard(linear: Linear, arguments: Arguments) -> tuple[Array, ...]:
        explicit = jax.sharding.get_abstract_mesh()
        return tuple(
            mesh.reshard(result, mesh.divisible_spec(result.shape, spec, explicit), explicit)
            for result in project(linear, arguments)
        )

    counts = heads.counts if heads.kind == "separate" else [linear.weights[0].shape[1]]
    linear_specs, specs = jax.tree.map(lambda leaf: PartitionSpec(*mesh.spec_of(leaf)), (linear, arguments))
    linear_specs = dataclasses.replace(
        linear_specs,
        x=PartitionSpec(*(axes[letter] for letter in letters if letter in "bs")),
        weights=tuple(map(of_weight, counts)),
    )
    angles = dataclasses.replace(specs.angles, positions=jax.tree.map(of_positions, arguments.angles.positions))
    in_sharding = linear_specs, dataclasses.replace(specs, angles=angles)
    with jax.sharding.use_abstract_mesh(device_mesh):
        sharded = jax.sharding.explicit_axes(and_reshard, axes=_free_axes(device_mesh), in_sharding=in_sharding)
        return sharded(linear, arguments)


def _free_axes(device_mesh: AbstractMesh) -> tuple[str, ...]:
    return tuple(axis for axis in device_mesh.axis_names if axis not in device_mesh.manual_axes)


def _require_even(shape: list[int], spec: tuple[mesh.MeshAxes, ...], device_mesh: AbstractMesh) -> None:
    fitting = mesh.divisible_spec(shape, spec, device_mesh)
    if tuple(fitting) != spec:
        raise ValueError(
            f"out_sharding is {PartitionSpec(*spec)}, which does not divide q of shape {tuple(shape)} evenly on the "
            f"mesh {dict(device_mesh.shape)}. {PartitionSpec(*fitting)} would."
        )
