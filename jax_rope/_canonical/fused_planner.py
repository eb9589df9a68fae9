"""Plans a call of `project_qkv` for the fused kernel, with the planner of `apply_rope_qkv`."""

import dataclasses
from collections.abc import Iterator

import jax
from jax import Array

from jax_rope._base.checks import is_symbolic
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.kv_caches import KvCaches
from jax_rope._canonical.layout import Dims, Layout
from jax_rope._canonical.packing import HeadOptions, Packing
from jax_rope._canonical.qkv_input import QKV, Source, flat_dims
from jax_rope._canonical.qkv_planner import GATE, QkvPlanner
from jax_rope._canonical.weights import read_heads
from jax_rope._jax import mesh
from jax_rope._jax.operands import Operands, Part
from jax_rope._jax.primitive import bind
from jax_rope._ops.plan import Matmul, RotateOperands, RotatePart, compute_dtype
from jax_rope._ops.projection.accepted import obstacles_in
from jax_rope._ops.projection.fused import Project
from jax_rope._ops.projection.xla_matmul import Linear, as_matrices

Products = tuple[tuple[int, ...], ...]
"""For each product, the numbers of its weights: one, or all three concatenated."""
CONCATENATED: Products = ((0, 1, 2),)


class FusedPlanner:
    """Gives `QkvPlanner` the weights as if they were its inputs, with E where the position axes would be."""

    def __init__(
        self,
        linear: Linear,
        arguments: Arguments,
        options: HeadOptions,
        layout: Layout,
        saved: Products = (),
        caches: KvCaches | None = None,
    ) -> None:
        one_group = saved == CONCATENATED
        # In one group a gate counts as a head, which no `Dims` can say of `[H, 2 * D]`.
        self.linear = linear = as_matrices(linear) if one_group and options.gate else linear
        self.layout, self.saved, self.caches = layout, saved, caches
        self.heads = read_heads(linear, options, layout)
        self.head_dims = ("h", "id") if self.heads.kind == "separate" and not one_group else ("hi", "d")
        sources = []
        for weight, source in zip(linear.weights, self.heads.sources, strict=True):
            dims = list(self._column_dims(weight.ndim - 1))
            dims.insert(linear.hidden_dim(weight), "a")
            sources.append(Source(weight, dims, source.holds))
        weights = dataclasses.replace(self.heads, sources=sources)
        self.planner = QkvPlanner([weights], arguments, options, one_group=one_group)

    def obstacles(self) -> Iterator[str]:
        """Why the kernel cannot take this call. Stop at the first: each check needs those before it to have passed."""
        x, weights = self.linear.x, self.linear.weights
        if any(is_symbolic(size) or size == 0 for weight in weights for size in weight.shape):
            yield "the weights are empty, or have symbolic shapes"
        if self.planner.options.gate and self.planner.options.grouped:
            yield "it takes no gate with packing='grouped'"
        if mesh.split_spec_of(x)[-1]:
            yield "the hidden width of x is sharded, so no device has the whole sums"
        units = self.heads.counts if self.heads.kind == "separate" else [Packing.of(self.planner.options).groups]
        shards = [mesh.shard_count(mesh.mesh_of(each), self.linear.of_columns(mesh.spec_of(each))) for each in weights]
        if any(count % parts for count, parts in zip(units, shards, strict=True)):
            yield "the mesh cuts the weights inside a head or, if they are packed, inside a group of q, k and v"
        if not mesh.varying_axes(self.planner.rotation) <= mesh.varying_axes(x):
            yield "the angles vary over an axis of shard_map that x does not"
        parts = self._parts()
        outputs = zip(map(self.planner.outputs, parts), parts.values(), strict=True)
        names = [letters[slice_.output] for letters, part in outputs for slice_ in part.parameters.slices]
        yield from obstacles_in(self._operands(parts), names)

    def run(self, op: Project) -> tuple[tuple[Array, ...], list[Array]]:
        """Return the results that go to no cache, and the caches' buffers or the saved products."""
        found: dict[str, Array] = {}
        others: list[Array] = []
        parts, uncached = self._parts(), "q" + GATE if self.caches else QKV + GATE
        for letters, results in zip(parts, bind(op, self._operands(parts)), strict=True):
            names = [letter for letter in self.planner.outputs(letters) if letter in uncached]
            found.update(zip(names, map(self.planner.from_canonical, results), strict=False))
            others += results[len(names) :]
        if self.saved:
            others = [self.layout.from_canonical(product, flat_dims(self.layout)) for product in others]
        return tuple(found[letter] for letter in uncached if letter in found), others

    def _column_dims(self, rank: int) -> Dims:
        return ("hid",) if rank == 1 else self.head_dims

    def _operands(self, parts: dict[str, RotatePart]) -> RotateOperands:
        return Operands(self.planner.rotation, tuple(parts.values()))

    def _parts(self) -> dict[str, RotatePart]:
        planner = self.planner
        parts = (
            self.caches.parts(planner) if self.caches else {each: planner.part(each) for each in planner.part_letters}
        )
        return {letters: self._with_matmuls(letters, part) for letters, part in parts.items()}

    def _with_matmuls(self, letters: str, part: RotatePart) -> RotatePart:
        x, (weights, plan, buffers) = self.linear.x, part
        numbers = tuple(map(QKV.index, letters))[: len(weights)]

        def readable(array: Array) -> Array:
            """The kernel reads x's dtype and float32."""
            return array if array.dtype == x.dtype else array.astype(compute_dtype(x.dtype))

        def matmul(weight: Array, bias: Array | None) -> Matmul:
            if bias is not None:
                sizes = {"h": weight.shape[self.layout.axis("h")], "i": weight.shape[-2], "d": weight.shape[-1]}
                bias = self.layout.to_canonical(readable(bias), self._column_dims(bias.ndim), **sizes)
            return Matmul(weight=weight, bias=bias)

        plan = dataclasses.replace(
            plan,
            matmuls=tuple(map(matmul, weights, (self.linear.biases[number] for number in numbers))),
            norms=jax.tree.map(readable, plan.norms),
            input_norm=jax.tree.map(lambda each: self.layout.to_canonical(readable(each), "d"), self.linear.input_norm),
            saves_products=numbers in self.saved,
        )
        return Part((self.layout.to_canonical(x, self.layout.dims(heads=())),), plan, buffers)
