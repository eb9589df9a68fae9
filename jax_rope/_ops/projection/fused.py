"""`Project`: the rotation, with each input computed from x by a matmul in the same kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_rope._jax import hints, mesh
from jax_rope._jax.op import Lowering
from jax_rope._jax.operands import Call, Operands, Part, Results, ResultTypes, by_groups
from jax_rope._jax.primitive import bind, define
from jax_rope._jax.target import Target
from jax_rope._ops.plan import INNER, POSITION_AXIS, RANK, Inputs, Matmul, RotateOperands, RotatePart, Rotation
from jax_rope._ops.projection import accepted
from jax_rope._ops.projection.products import add_bias
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.base import RotationOp
from jax_rope._ops.rotation.forward import Rotate, output_types
from jax_rope._ops.wire import RotateCall, Section, window


@define("jax_rope_project")
@dataclasses.dataclass(frozen=True)
class Project(RotationOp[Inputs]):
    """Every part has the same x for its one array, and a `Matmul` for each input.

    A part's results are those of its slices and then, if it saves them, its products side by side.
    """

    required: bool = False
    """Whether to refuse a target that the kernel cannot run on, rather than leave the matmuls to XLA."""

    def result_types(self, operands: RotateOperands) -> ResultTypes:
        def of_part(part: RotatePart) -> list[ShapedArray]:
            plan, products = part.parameters, _product_types(operands.shared, part)
            heads = sum(product.shape[INNER] for product in products)
            saved = mesh.retyped(products[0], (*products[0].shape[:INNER], heads, products[0].shape[-1]))
            return output_types(operands.shared, plan, products) + ([saved] if plan.saves_products else [])

        return list(map(of_part, operands.parts))

    def aligned(self, operands: RotateOperands) -> RotateOperands:
        weights = [part.parameters.matmuls[0].weight for part in operands.parts]
        return mesh.align(operands, operands.shared.head_axis, heads_like=weights)

    def reference(self, operands: RotateOperands) -> Results:
        return _multiply_then(Rotate(self.implementation).reference, operands)

    def lowering(self, types: RotateOperands, target: Target) -> Lowering[RotateOperands]:
        obstacle = accepted.obstacle_on(target)
        if self.required:
            accepted.require(obstacle)
        # A batched matmul beats a launch for each set of weights.
        weights = [matmul.weight for part in types.parts for matmul in part.parameters.matmuls]
        mapped_weights = any(size != 1 for weight in weights for size in weight.shape[:-RANK])
        if not self.required and (obstacle or mapped_weights or not target.accelerators):
            return Lowering(partial(_multiply_then, partial(bind, Rotate(self.implementation))))
        return super().lowering(types, target)

    def stand_in(self, types: RotateOperands, target: Target) -> None:
        return None

    def call(self, operands: RotateOperands) -> Call:
        call, first = RotateCall("project"), operands.parts[0]
        *token_dims, heads, width = first.parameters.output_form
        flat_form = (*token_dims, heads + width)  # That of x and of the products, which have no dimension for heads.
        x = call.array(first.first, flat_form)
        for part, types in zip(operands.parts, self.result_types(operands), strict=True):
            plan = part.parameters
            forms = [plan.output_form] * len(plan.outputs) + [flat_form]
            results = list(map(call.result, types, forms))
            matmuls: list[Section] = []
            for matmul, form in zip(plan.matmuls, plan.input_forms, strict=True):
                before = sum(earlier.weight.shape[INNER] for earlier in plan.matmuls[: len(matmuls)])
                saved: Section = {"saved": results[-1], "saved_after": before} if plan.saves_products else {}
                matmuls.append(call.fields(matmul, {"weight": form, "bias": (tuple(range(RANK)),)}) | saved)
            places: list[Section] = [
                {
                    "source": window(x, piece),
                    "matmul": matmuls[piece.input],
                    "target": {"buffer": results[piece.output]},
                }
                for piece in plan.slices
            ]
            call.add_slices(plan, list(map(call.fields, plan.norms)), places)
        return call.finish(_with_flat_tokens(operands.shared, first.first))


def _product_types(rotation: Rotation, part: RotatePart) -> list[ShapedArray]:
    def type_of(weight: Array) -> ShapedArray:
        shape, spec = [*part.first.shape[:INNER], *weight.shape[INNER:]], list(mesh.spec_of(part.first))
        head = rotation.head_axis
        shape[head], spec[head] = weight.shape[head], mesh.spec_of(weight)[head]
        sharding = NamedSharding(mesh.mesh_of(part), PartitionSpec(*spec))
        return mesh.type_of(part.first).update(shape=tuple(shape), sharding=sharding)

    return [type_of(matmul.weight) for matmul in part.parameters.matmuls]


def _with_flat_tokens(rotation: Rotation, x: Array) -> Rotation:
    """A launch steps through two dimensions of tokens. Positions for each token let it take any number as one."""
    if rotation.dim == 0 or sum(size != 1 for size in x.shape[:INNER]) <= 2:
        return rotation

    def for_each_token(array: Array) -> Array:
        shape = list(x.shape[:-1])
        shape[POSITION_AXIS + 1] = array.shape[POSITION_AXIS]
        return jnp.broadcast_to(array, (*shape, 1))

    positions = reference.sequence_index(rotation, x) if rotation.positions is None else rotation.positions
    positions, offset = jax.tree.map(for_each_token, (positions, rotation.offset))
    return dataclasses.replace(rotation, positions=positions, offset=offset)


def _multiply_then(rotate: Callable[[RotateOperands], Results], operands: RotateOperands) -> Results:
    count = sum(len(part.parameters.matmuls) for part in operands.parts)
    copies = iter(hints.separate_copies(operands.parts[0].first, count))
    parts = tuple(
        Part(tuple(_product(next(copies), matmul) for matmul in plan.matmuls), dataclasses.replace(plan, matmuls=()))
        for _, plan, _ in operands.parts
    )

    def finish(unchanged: bool, operands: RotateOperands) -> Sequence[list[Array]]:
        return [[part.first] for part in operands.parts] if unchanged else rotate(operands)

    results = by_groups([part.parameters.only_copies for part in parts], Operands(operands.shared, parts), finish)
    return [
        own + ([jnp.concatenate(part.arrays, INNER)] if part.parameters.saves_products else [])
        for own, part in zip(results, parts, strict=True)
    ]


def _product(x: Array, matmul: Matmul) -> Array:
    """The heads are the last row, as the kernel accepts no other layout."""
    weight, heads = matmul.weight, matmul.weight.shape[INNER - 1 :]
    matrix = weight.reshape(*weight.shape[: POSITION_AXIS + 1], -1)
    flat = jnp.einsum("...ste,...en->...stn", x.squeeze((POSITION_AXIS, INNER - 1, INNER)), matrix)
    product = flat.reshape(*x.shape[: INNER - 1], *heads)
    return product if matmul.bias is None else add_bias(product, matmul.bias)
