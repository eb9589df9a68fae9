"""`Project`: the rotation, with each input computed from x by a matmul in the same kernel."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_rope._jax import hints, mesh
from jax_rope._jax.alignment import align
from jax_rope._jax.ffi import FfiCall
from jax_rope._jax.op import CompileTarget, Lowering
from jax_rope._jax.operands import Operands, OpFunction, Part, Results, ResultTypes, run_grouped_by
from jax_rope._jax.primitive import bind, define
from jax_rope._ops.call_builder import FLAT, Attributes, CallBuilder, head_range
from jax_rope._ops.plan import IN_GROUP, POSITION_AXIS, RANK, Inputs, Matmul, RotateOperands, RotatePart, Rotation
from jax_rope._ops.projection import accepted
from jax_rope._ops.projection.xla_matmul import add_bias
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.base import RotationOp
from jax_rope._ops.rotation.forward import Rotate, output_types


@define("jax_rope_project")
@dataclasses.dataclass(frozen=True)
class Project(RotationOp[Inputs]):
    """Every part has the same x as its only array, and a `Matmul` for each input.

    A part's results are those of its slices and then, if it saves them, its products, concatenated along the heads.
    """

    required: bool = False
    """Whether to refuse a target that the kernel cannot run on, rather than leave the matmuls to XLA."""

    def result_types(self, operands: RotateOperands) -> ResultTypes:
        def of_part(part: RotatePart) -> list[ShapedArray]:
            plan, products = part.parameters, _product_types(operands.shared, part)
            heads = sum(product.shape[IN_GROUP] for product in products)
            saved = mesh.with_shape(products[0], (*products[0].shape[:IN_GROUP], heads, products[0].shape[-1]))
            return output_types(operands.shared, plan, products) + ([saved] if plan.saves_products else [])

        return list(map(of_part, operands.parts))

    def align(self, operands: RotateOperands) -> RotateOperands:
        weights = [part.parameters.matmuls[0].weight for part in operands.parts]
        return align(operands, operands.shared.head_axis, heads_like=weights)

    def reference(self, operands: RotateOperands) -> Results:
        return _multiply_then(Rotate(self.implementation).reference, operands)

    def lowering(self, types: RotateOperands, target: CompileTarget) -> Lowering[RotateOperands]:
        obstacle = accepted.obstacle_on(target)
        if self.required:
            accepted.require(obstacle)
        # A batched matmul beats a launch for each set of weights.
        weights = [matmul.weight for part in types.parts for matmul in part.parameters.matmuls]
        mapped_weights = any(size != 1 for weight in weights for size in weight.shape[:-RANK])
        if not self.required and (obstacle or mapped_weights or not target.accelerators):
            return Lowering(partial(_multiply_then, partial(bind, Rotate(self.implementation))))
        return super().lowering(types, target)

    def ffi_call(self, operands: RotateOperands) -> FfiCall:
        call, first = CallBuilder(), operands.parts[0]
        *token_dims, heads, width = first.parameters.output_map
        flat_map = (*token_dims, heads + width)  # That of x and of the products, which have no dimension for heads.
        x = call.operand(first.first, flat_map)
        for part, types in zip(operands.parts, self.result_types(operands), strict=True):
            plan, targets = part.parameters, call.outputs(part, types)
            saved = call.result(types[-1], flat_map) if plan.saves_products else None
            matmuls: list[Attributes] = []
            for matmul, dim_map in zip(plan.matmuls, plan.input_maps, strict=True):
                heads_before = sum(earlier.weight.shape[IN_GROUP] for earlier in plan.matmuls[: len(matmuls)])
                saving: Attributes = {} if saved is None else {"saved": saved, "saved_after": heads_before}
                matmuls.append(call.fields(matmul, {"weight": dim_map, "bias": FLAT}) | saving)
            sources = [dict(source=head_range(x, slice_), matmul=matmuls[slice_.input]) for slice_ in plan.slices]
            call.add_slices(plan, sources, targets)
        return call.finish("project", _with_flat_tokens(operands.shared, first.first))


def _product_types(rotation: Rotation, part: RotatePart) -> list[ShapedArray]:
    def type_of(weight: Array) -> ShapedArray:
        shape, spec = [*part.first.shape[:IN_GROUP], *weight.shape[IN_GROUP:]], list(mesh.spec_of(part.first))
        head = rotation.head_axis
        shape[head], spec[head] = weight.shape[head], mesh.spec_of(weight)[head]
        sharding = NamedSharding(mesh.mesh_of(part), PartitionSpec(*spec))
        return mesh.type_of(part.first).update(shape=tuple(shape), sharding=sharding)

    return [type_of(matmul.weight) for matmul in part.parameters.matmuls]


def _with_flat_tokens(rotation: Rotation, x: Array) -> Rotation:
    """The kernel takes two dimensions of tokens. With a position for every token, it can merge more into one."""
    if rotation.dim == 0 or sum(size != 1 for size in x.shape[:IN_GROUP]) <= 2:
        return rotation

    def for_each_token(array: Array) -> Array:
        shape = list(x.shape[:-1])
        shape[POSITION_AXIS + 1] = array.shape[POSITION_AXIS]
        return jnp.broadcast_to(array, (*shape, 1))

    positions = reference.sequence_index(rotation, x) if rotation.positions is None else rotation.positions
    positions, offset = jax.tree.map(for_each_token, (positions, rotation.offset))
    return dataclasses.replace(rotation, positions=positions, offset=offset)


def _multiply_then(rotate: OpFunction[RotateOperands], operands: RotateOperands) -> Results:
    count = sum(len(part.parameters.matmuls) for part in operands.parts)
    copies = iter(hints.separate_copies(operands.parts[0].first, count))
    parts = tuple(
        Part(tuple(_product(next(copies), matmul) for matmul in plan.matmuls), dataclasses.replace(plan, matmuls=()))
        for _, plan, _ in operands.parts
    )

    def finish(unchanged: bool, operands: RotateOperands) -> Sequence[list[Array]]:
        return [[part.first] for part in operands.parts] if unchanged else rotate(operands)

    results = run_grouped_by([part.parameters.is_identity for part in parts], Operands(operands.shared, parts), finish)
    return [
        outputs + ([jnp.concatenate(part.arrays, IN_GROUP)] if part.parameters.saves_products else [])
        for outputs, part in zip(results, parts, strict=True)
    ]


def _product(x: Array, matmul: Matmul) -> Array:
    """The heads are the last layout dimension, as the kernel accepts no other layout."""
    weight, heads = matmul.weight, matmul.weight.shape[IN_GROUP - 1 :]
    matrix = weight.reshape(*weight.shape[: POSITION_AXIS + 1], -1)
    flat = jnp.einsum("...ste,...en->...stn", x.squeeze((POSITION_AXIS, IN_GROUP - 1, IN_GROUP)), matrix)
    product = flat.reshape(*x.shape[: IN_GROUP - 1], *heads)
    return product if matmul.bias is None else add_bias(product, matmul.bias)
