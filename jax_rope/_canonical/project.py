"""The traced part of `project_qkv`: its choice between the fused kernel and XLA's matmuls, and its derivatives."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_rope._canonical.fusion import JOINED, Fusion, Groups
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.packing import HeadOptions
from jax_rope._canonical.projection import QKV
from jax_rope._canonical.qkv import QkvArguments
from jax_rope._canonical.rotate_qkv import rotate_projections
from jax_rope._canonical.weights import aligned, flattened, heads_in_place, read_heads
from jax_rope._jax import mesh
from jax_rope._jax.primitive import sparse_jvp
from jax_rope._native import availability
from jax_rope._ops.projection import accepted, costs
from jax_rope._ops.projection.fused import Project
from jax_rope._ops.projection.xla_matmul import (
    Linear,
    can_concatenate,
    concatenated_product,
    plain_products,
    separate_products,
)


class Inputs(NamedTuple):
    linear: Linear
    arguments: QkvArguments


_Outputs = tuple[tuple[Array, ...], list[Array]]
"""The results, and the products that are saved for the derivatives."""


@dataclasses.dataclass(frozen=True)
class Step:
    """What is static in a call."""

    options: HeadOptions
    layout: Layout
    implementation: str | None
    fuse: bool | None
    saved: Groups = ()

    def joins(self, linear: Linear, *, training: bool) -> bool:
        if self.saved:
            return self.saved == JOINED
        one_width = len(set(read_heads(linear, self.options, self.layout).widths)) == 1
        return one_width and can_concatenate(linear) and costs.concatenating_pays(linear, training=training)

    def rotate(self, products: Sequence[Array], arguments: QkvArguments) -> tuple[Array, ...]:
        rank = len(self.layout.letters) - 2
        placed = [each.transpose(heads_in_place(self.layout, range(rank), range(rank, each.ndim))) for each in products]
        return rotate_projections([placed], arguments, ("x @ weights",), self.options, self.layout, self.implementation)

    def unfused(self, inputs: Inputs) -> _Outputs:
        products = (concatenated_product if self.joins(inputs.linear, training=False) else separate_products)(
            inputs.linear
        )
        return self.rotate(products, inputs.arguments), [products[first] for first, *_ in self.saved]

    def fused(self, inputs: Inputs) -> _Outputs:
        op = Project(self.implementation, required=bool(self.fuse))
        outputs = Fusion(*inputs, self.options, self.layout, self.saved).run(op)
        if not (device_mesh := mesh.mesh_of(inputs)).explicit_axes:
            return outputs
        # The tangents are those of `unfused`, and the results must be split as they are.
        types = jax.eval_shape(self.unfused, inputs)
        return jax.tree.map(lambda array, like: mesh.reshard(array, mesh.spec_of(like), device_mesh), outputs, types)

    def may_fuse(self, inputs: Inputs) -> bool:
        """As far as tracing can tell. `Project` decides again once the devices are known."""
        if self.fuse is None:
            on_hopper = not availability.why_no_projection(["cuda"], jax.local_devices())
            if not on_hopper or mesh.has_auto_shards(inputs) or not costs.fusing_pays(inputs.linear):
                return False
        obstacle = next(Fusion(*inputs, self.options, self.layout).obstacles(), None)
        accepted.require(obstacle if self.fuse else None)
        return not obstacle and 0 not in inputs.linear.x.shape


@partial(jax.jit, static_argnums=0)
def project(step: Step, inputs: Inputs) -> tuple[Array, ...]:
    linear, options = flattened(inputs.linear, step.options, read_heads(inputs.linear, step.options, step.layout))
    step, inputs = dataclasses.replace(step, options=options), inputs._replace(linear=aligned(linear))
    if step.implementation == "xla":
        accepted.require("implementation='xla' asks for plain jax.numpy" if step.fuse else None)
        return step.rotate(plain_products(inputs.linear), inputs.arguments)
    if step.fuse is not False and not step.may_fuse(inputs):
        step = dataclasses.replace(step, fuse=False)
    return _run(step, inputs)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(step: Step, inputs: Inputs) -> _Outputs:
    return step.unfused(inputs) if step.fuse is False else step.fused(inputs)


@partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(step: Step, primals: tuple[Inputs], tangents: tuple[Inputs]) -> tuple[_Outputs, _Outputs]:
    """The tangent is that of XLA's matmuls and `apply_rope_qkv`, at the products that the forward pass saves.

    So the transpose is the backward kernel and then XLA's matmuls. The forward work repeated here is dead code.
    """
    [(linear, arguments)] = primals
    [changes] = jax.tree.map(lambda leaf: None if isinstance(leaf, SymbolicZero) else leaf, tangents)
    joined = step.joins(linear, training=True)
    groups = JOINED if joined else tuple((i,) for i in range(len(linear.weights)))
    angles_move = bool(jax.tree.leaves(changes.arguments.angles))

    def is_needed(group: tuple[int, ...]) -> bool:
        letters = QKV if len(groups) == 1 else QKV[group[0]]
        return group in step.saved or any(arguments.norms[each][0] or (angles_move and each != "v") for each in letters)

    needed = tuple(filter(is_needed, groups))
    results, saved = _run(dataclasses.replace(step, saved=needed), *primals)
    # The checkpoint saves x and the weights, in place of a joined copy of the weights.
    multiply = jax.checkpoint(concatenated_product if joined else plain_products, prevent_cse=False)
    products, product_changes = sparse_jvp(multiply, linear, changes.linear)
    point = dict(zip(groups, products, strict=True)) | dict(zip(needed, saved, strict=True))
    _, result_changes = sparse_jvp(
        lambda both: step.rotate(*both), (list(point.values()), arguments), (product_changes, changes.arguments)
    )
    saved_changes = [product_changes[groups.index(group)] for group in step.saved]
    return (results, [point[group] for group in step.saved]), (result_changes, saved_changes)
