"""`Project`: the rotation, with each input computed from x by a matmul in the same kernel."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Self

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
from jax_rope._jax.primitive import bind, define, define_jvp, reference_jvp
from jax_rope._ops.cache.write import RotateAndCache, holds_its_own_rows, refuse_derivative
from jax_rope._ops.call_builder import FLAT, Attributes, CallBuilder, head_range
from jax_rope._ops.plan import (
    IN_GROUP,
    POSITION_AXIS,
    RANK,
    DimMap,
    Inputs,
    Matmul,
    PartPlan,
    RotateOperands,
    RotatePart,
    Rotation,
)
from jax_rope._ops.projection import accepted, costs
from jax_rope._ops.projection.xla_matmul import add_bias, apply_input_norm
from jax_rope._ops.rotation import reference
from jax_rope._ops.rotation.base import RotationOp
from jax_rope._ops.rotation.forward import Rotate, output_types


@define("jax_rope_project")
@dataclasses.dataclass(frozen=True)
class Project(RotationOp[Inputs]):
    """Every part has the same x as its only array, the same input norm, and a `Matmul` for each input.

    A part's results are its outputs, and then its buffers or, if it saves them, its products, concatenated along the
    heads.
    """

    required: bool = False
    """Whether to refuse a target that the kernel cannot run on, rather than leave the matmuls to XLA."""
    repeats_x: tuple[bool, ...] = ()
    """For each dimension of `vmap`, whether x is the same all along it."""

    def result_types(self, operands: RotateOperands) -> ResultTypes:
        def of_part(part: RotatePart) -> list[ShapedArray]:
            plan, products = part.parameters, _product_types(operands.shared, part)
            heads = sum(product.shape[IN_GROUP] for product in products)
            saved = mesh.with_shape(products[0], (*products[0].shape[:IN_GROUP], heads, products[0].shape[-1]))
            buffers = [mesh.type_of(buffer).update(weak_type=False) for buffer in part.buffers]
            return output_types(operands.shared, plan, products) + ([saved] if plan.saves_products else buffers)

        return list(map(of_part, operands.parts))

    def align(self, operands: RotateOperands) -> RotateOperands:
        weights = [part.parameters.matmuls[0].weight for part in operands.parts]
        return align(operands, operands.shared.head_axis, heads_like=weights)

    def under_vmap(self, is_mapped: RotateOperands) -> Self:
        return dataclasses.replace(self, repeats_x=(not is_mapped.parts[0].first, *self.repeats_x))

    def reference(self, operands: RotateOperands) -> Results:
        return self._multiply_then(self._after_matmuls(operands).reference, operands)

    def lowering(self, types: RotateOperands, target: CompileTarget) -> Lowering[RotateOperands]:
        rotation = types.shared
        own_rows = all(holds_its_own_rows(rotation, part, _product_types(rotation, part)[0]) for part in types.parts)
        obstacle = accepted.obstacle_on(target) if own_rows else accepted.SHARED_CACHE
        if self.required:
            accepted.require(obstacle)
        elif obstacle or not target.accelerators or self._is_slower_under_vmap(types):
            return Lowering(partial(self._multiply_then, partial(bind, self._after_matmuls(types))))
        return super().lowering(types, target)

    def _is_slower_under_vmap(self, types: RotateOperands) -> bool:
        """The kernel would repeat a matmul, take a launch for each mapped entry, or get more tokens than it suits."""
        if not self.repeats_x:  # With no `vmap`, tracing saw these sizes, and `costs` has chosen by them.
            return False
        x, plans = types.parts[0].first, [part.parameters for part in types.parts]
        weights = [matmul.weight for plan in plans for matmul in plan.matmuls]
        shared = jax.tree.leaves((weights, plans[0].input_norm))
        if any(self.repeats_x) or any(size != 1 for array in shared for size in array.shape[:-RANK]):
            return True
        writes_cache = any(part.buffers for part in types.parts)
        if writes_cache and _token_dims(x) > 2:
            return True
        tokens = costs.count_on_device(x, lambda dims: dims[:-1])
        columns = sum(costs.count_on_device(weight, lambda dims: dims[POSITION_AXIS + 1 :]) for weight in weights)
        return (writes_cache or bool(plans[0].input_norm)) and not costs.suits_split_k(tokens, columns)

    def ffi_call(self, operands: RotateOperands) -> FfiCall:
        call, first = CallBuilder(), operands.parts[0]
        flat_map = _flat_map(operands.shared, first.parameters)
        x = call.operand(first.first, flat_map)
        common: Attributes = {"input_norm": call.fields(norm)} if (norm := first.parameters.input_norm) else {}
        products = []
        for part, types in zip(operands.parts, self.result_types(operands), strict=True):
            plan, targets = part.parameters, call.outputs(part, types)
            saved = call.result(types[-1], flat_map) if plan.saves_products else None
            products.append(saved)
            matmuls: list[Attributes] = []
            for matmul, dim_map in zip(plan.matmuls, plan.input_maps, strict=True):
                heads_before = sum(earlier.weight.shape[IN_GROUP] for earlier in plan.matmuls[: len(matmuls)])
                saving: Attributes = {} if saved is None else {"saved": saved, "saved_after": heads_before}
                matmuls.append(call.fields(matmul, {"weight": dim_map, "bias": FLAT}) | saving | common)
            sources = [dict(source=head_range(x, slice_), matmul=matmuls[slice_.input]) for slice_ in plan.slices]
            call.add_slices(plan, sources, targets)
        finished = call.finish("project", _with_flat_tokens(operands.shared, first.first))
        # Only the backward pass reads a product, so under `scan` the kernel may write it straight into its stack.
        outputs = [i for i in range(len(finished.results)) if i not in (*products, *finished.aliases.values())]
        return dataclasses.replace(finished, behind_barrier=outputs)

    def _after_matmuls(self, operands: RotateOperands) -> Rotate:
        return (RotateAndCache if any(part.buffers for part in operands.parts) else Rotate)(self.implementation)

    def _multiply_then(self, rotate: OpFunction[RotateOperands], operands: RotateOperands) -> Results:
        rotation, ((x,), first_plan, _) = operands.shared, operands.parts[0]
        x = x[tuple(slice(1 if repeats else None) for repeats in self.repeats_x)]
        x = apply_input_norm(x, first_plan.input_norm) if first_plan.input_norm else x
        copies = iter(hints.separate_copies(x, sum(len(part.parameters.matmuls) for part in operands.parts)))

        def multiplied(part: RotatePart) -> RotatePart:
            plan = part.parameters
            pairs = zip(plan.matmuls, _product_types(rotation, part), strict=True)
            products = tuple(_product(rotation, next(copies), matmul, like) for matmul, like in pairs)
            input_maps = (_flat_map(rotation, plan),) * len(products)
            plan = dataclasses.replace(plan, matmuls=(), input_norm=None, input_maps=input_maps)
            return Part(products, plan, part.buffers)

        def finish(unchanged: bool, operands: RotateOperands) -> Sequence[list[Array]]:
            return [[part.first] for part in operands.parts] if unchanged else rotate(operands)

        parts = tuple(map(multiplied, operands.parts))
        results = run_grouped_by([part.parameters.is_identity for part in parts], Operands(rotation, parts), finish)
        return [
            outputs + ([jnp.concatenate(part.arrays, IN_GROUP)] if part.parameters.saves_products else [])
            for outputs, part in zip(results, parts, strict=True)
        ]


def _jvp(op: Project, primals: RotateOperands, tangents: RotateOperands) -> Results:
    return refuse_derivative() if any(part.buffers for part in primals.parts) else reference_jvp(op, primals, tangents)


define_jvp(Project, _jvp)


def _product_types(rotation: Rotation, part: RotatePart) -> list[ShapedArray]:
    def type_of(weight: Array) -> ShapedArray:
        shape, spec = [*part.first.shape[:IN_GROUP], *weight.shape[IN_GROUP:]], list(mesh.spec_of(part.first))
        head = rotation.head_axis
        shape[head], spec[head] = weight.shape[head], mesh.spec_of(weight)[head]
        sharding = NamedSharding(mesh.mesh_of(part), PartitionSpec(*spec))
        return mesh.type_of(part.first).update(shape=tuple(shape), sharding=sharding)

    return [type_of(matmul.weight) for matmul in part.parameters.matmuls]


def _flat_map(rotation: Rotation, plan: PartPlan) -> DimMap:
    """That of x and of the products, whose last dimension holds any heads."""
    *outer, width = plan.output_map
    [heads] = (dims for dims in outer if RANK + rotation.head_axis in dims)
    return (*(dims for dims in outer if dims != heads), heads + width)


def _token_dims(x: Array) -> int:
    return sum(size != 1 for size in x.shape[:IN_GROUP])


def _with_flat_tokens(rotation: Rotation, x: Array) -> Rotation:
    """The kernel takes two dimensions of tokens. With a position for every token, it can merge more into one."""
    has_positions = rotation.lookup or rotation.frequencies is not None
    if not has_positions or _token_dims(x) <= 2:
        return rotation

    def for_each_token(array: Array) -> Array:
        shape = list(x.shape[:-1])
        shape[POSITION_AXIS + 1] = array.shape[POSITION_AXIS]
        return jnp.broadcast_to(array, (*shape, 1))

    positions = reference.sequence_index(rotation, x) if rotation.positions is None else rotation.positions
    positions, offset = jax.tree.map(for_each_token, (positions, rotation.offset))
    return dataclasses.replace(rotation, positions=positions, offset=offset)


def _product(rotation: Rotation, x: Array, matmul: Matmul, like: ShapedArray) -> Array:
    weight, head = matmul.weight, rotation.head_axis
    matrix = weight.reshape(*weight.shape[: POSITION_AXIS + 1], -1)
    flat = jnp.einsum("...ste,...en->...stn", x.squeeze((POSITION_AXIS, head, IN_GROUP)), matrix)
    heads_last = flat.reshape(*flat.shape[:-3], 1, *flat.shape[-3:-1], weight.shape[head], *weight.shape[IN_GROUP:])
    product = jnp.broadcast_to(jnp.moveaxis(heads_last, IN_GROUP - 1, head), like.shape)
    return product if matmul.bias is None else add_bias(product, matmul.bias)
