"""The traced part of `apply_rope_qkv` and `apply_rope_joint`."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array

from jax_rope._canonical.layout import Layout
from jax_rope._canonical.packing import HeadOptions
from jax_rope._canonical.projection import QKV, Projection, read_projection
from jax_rope._canonical.qkv import QkvArguments, QkvPlanner
from jax_rope._jax import mesh
from jax_rope._jax.operands import Operands, flatten
from jax_rope._jax.primitive import evaluate
from jax_rope._ops.rotation.forward import Rotate


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def rotate_projections(
    inputs: list[list[Array]],
    arguments: QkvArguments,
    names: tuple[str, ...],
    options: HeadOptions,
    layout: Layout,
    implementation: str | None,
) -> tuple[Array, ...]:
    projections = [read_projection(arrays, options, layout, name) for arrays, name in zip(inputs, names, strict=True)]
    _require_alike(projections, names)
    planner = QkvPlanner(projections, arguments, options)
    parts = {letters: planner.part(letters) for letters in (QKV if planner.separate else [QKV])}
    found = {}
    if "v" in parts and parts["v"].parameters.is_identity:
        found["v"] = parts.pop("v").first
    results = evaluate(Rotate(implementation), Operands(planner.rotation, tuple(parts.values())))
    found.update(zip("".join(map(planner.outputs, parts)), flatten(results), strict=True))
    return tuple(_split_like(planner.restore(found[letter]), projections) for letter in planner.outputs(QKV))


def _require_alike(projections: Sequence[Projection], names: Sequence[str]) -> None:
    def described(projection: Projection) -> str:
        dtypes = [str(source.array.dtype) for source in projection.sources for _ in source.holds]
        heads = zip(QKV, projection.counts, projection.widths, dtypes, strict=True)
        return f"a batch of {projection.tokens.batch}, " + ", ".join("{} {} x {} {}".format(*each) for each in heads)

    for projection, name in zip(projections, names, strict=True):
        if projection.counts[1] != projection.counts[2]:
            raise ValueError(f"k and v must have equally many heads, but {name} has {described(projection)}.")
        if described(projection) != described(projections[0]):
            raise ValueError(
                f"The inputs in qkvs may differ only in length, but {names[0]} has {described(projections[0])}, and "
                f"{name} has {described(projection)}."
            )


def _split_like(result: Array, projections: Sequence[Projection]) -> Array:
    """Joining gathers a sequence that Explicit axes split. This splits it again, if they divide it."""
    sources = [source for projection in projections for source in projection.sources]
    axes = next(filter(None, (mesh.spec_of(source.array)[source.dims.index("s")] for source in sources)), None)
    spec = list(mesh.spec_of(result))
    if len(projections) == 1 or not axes or mesh.axes_in([axes]) & mesh.axes_in(spec):
        return result
    spec[projections[0].tokens.layout.letters.index("s")] = axes
    return mesh.reshard(result, mesh.divisible_spec(result.shape, spec, mesh.mesh_of(result)), mesh.mesh_of(result))
