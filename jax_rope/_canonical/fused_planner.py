"""Plans a call of `project_qkv` for the fused kernel, with the planner of `apply_rope_qkv`."""

import dataclasses
from collections.abc import Iterator

import jax
from jax import Array

from jax_rope._base.checks import is_symbolic
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.packing import HeadOptions, Packing
from jax_rope._canonical.qkv_input import QKV, Source, flat_dims
from jax_rope._canonical.qkv_planner import QkvPlanner
from jax_rope._canonical.weights import read_heads
from jax_rope._jax import mesh
from jax_rope._jax.operands import Operands, Part
from jax_rope._jax.primitive import bind
from jax_rope._ops.plan import Matmul, RotateOperands, RotatePart, compute_dtype
from jax_rope._ops.projection.accepted import obstacles_in
from jax_rope._ops.projection.fused import Project
from jax_rope._ops.projection.xla_matmul import Linear

Products = tuple[tuple[int, ...], ...]
"""For each product, the numbers of its weights: one, or all three concatenated."""
CONCATENATED: Products = ((0, 1, 2),)


class FusedPlanner:
    """Gives `QkvPlanner` the weights as if they were its inputs, with E where the position axes would be."""

    def __init__(
        self, linear: Linear, arguments: Arguments, options: HeadOptions, layout: Layout, saved: Products = ()
    ) -> None:
        self.linear, self.layout, self.saved = linear, layout, saved
        self.heads = read_heads(linear, options, layout)
        sources = [
            Source(weight, ("a", "hid") if weight.ndim == 2 else ("a", "h", "id"), source.holds)
            for weight, source in zip(linear.weights, self.heads.sources, strict=True)
        ]
        weights = dataclasses.replace(self.heads, sources=sources)
        self.planner = QkvPlanner([weights], arguments, options, one_group=saved == CONCATENATED)

    def obstacles(self) -> Iterator[str]:
        """Why the kernel cannot take this call. Stop at the first: each check needs those before it to have passed."""
        x, weights = self.linear.x, self.linear.weights
        if any(is_symbolic(size) or size == 0 for weight in weights for size in weight.shape):
            yield "the weights are empty, or have symbolic shapes"
        if not self.layout.letters.endswith("hd"):
            yield f"it writes layouts that end in 'hd', not {self.layout.letters!r}"
        if self.planner.options.gate and self.planner.options.grouped:
            yield "it takes no gate with packing='grouped'"
        if mesh.spec_of(x)[-1]:
            yield "the hidden width of x is sharded, so no device has the whole sums"
        units = self.heads.counts if self.heads.kind == "separate" else [Packing.of(self.planner.options).groups]
        shards = [mesh.shard_count(mesh.mesh_of(weight), mesh.spec_of(weight)[1:]) for weight in weights]
        if any(count % parts for count, parts in zip(units, shards, strict=True)):
            yield "the mesh cuts the weights inside a head or, if they are packed, inside a group of q, k and v"
        if not mesh.varying_axes(self.planner.rotation) <= mesh.varying_axes(x):
            yield "the angles vary over an axis of shard_map that x does not"
        operands = self._operands()
        outputs = zip(map(self.planner.outputs, self.planner.part_letters), operands.parts, strict=True)
        names = [letters[slice_.output] for letters, part in outputs for slice_ in part.parameters.slices]
        yield from obstacles_in(operands, names)

    def run(self, op: Project) -> tuple[tuple[Array, ...], list[Array]]:
        """Return the results of `project_qkv`, and the saved products."""
        found: dict[str, Array] = {}
        products = []
        for letters, results in zip(self.planner.part_letters, bind(op, self._operands()), strict=True):
            names = self.planner.outputs(letters)
            found.update(zip(names, results, strict=False))
            products += results[len(names) :]
        products = [self.layout.from_canonical(product, flat_dims(self.layout)) for product in products]
        letters = self.planner.outputs(self.planner.letters)
        return tuple(self.planner.from_canonical(found[letter]) for letter in letters), products

    def _operands(self) -> RotateOperands:
        return Operands(self.planner.rotation, tuple(map(self._part, self.planner.part_letters)))

    def _part(self, letters: str) -> RotatePart:
        x, (weights, plan, _) = self.linear.x, self.planner.part(letters)
        numbers = tuple(range(len(weights))) if letters == QKV else (QKV.index(letters),)

        def readable(array: Array) -> Array:
            """The kernel reads x's dtype and float32."""
            return array if array.dtype == x.dtype else array.astype(compute_dtype(x.dtype))

        def matmul(weight: Array, bias: Array | None) -> Matmul:
            if bias is not None:
                sizes = dict(zip("hid", weight.shape[-3:], strict=True))
                bias = self.layout.to_canonical(readable(bias), ("hid",) if bias.ndim == 1 else ("h", "id"), **sizes)
            return Matmul(weight=weight, bias=bias)

        plan = dataclasses.replace(
            plan,
            matmuls=tuple(map(matmul, weights, (self.linear.biases[number] for number in numbers))),
            norms=jax.tree.map(readable, plan.norms),
            saves_products=numbers in self.saved,
        )
        return Part((self.layout.to_canonical(x, self.layout.dims(heads=())),), plan)
