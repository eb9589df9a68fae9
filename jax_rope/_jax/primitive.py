"""Turns an `Op` class into a JAX primitive with abstract eval, batching, DCE, derivatives and lowering."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, xla
from jax.sharding import NamedSharding, PartitionSpec

from jax_rope._jax import lowering, mesh
from jax_rope._jax.op import Op
from jax_rope._jax.operands import AnyOperands, OperandsT, Part, Results, ResultTypes, flatten, regroup, run_grouped_by
from jax_rope._jax.versions import MappedAxis, TreeDef, flatten_tree, register_dce_rule

OpClass = TypeVar("OpClass", bound=type[Op])
OpT = TypeVar("OpT", bound=Op)
In = TypeVar("In")
Out = TypeVar("Out")
Tangents = Sequence[Sequence[Array | None]]
"""For each part, the tangents or cotangents of its results. None is zero."""


def define(name: str) -> Callable[[OpClass], OpClass]:
    """Decorate an `Op` class. Its derivatives are those of its reference until rules replace them."""

    def register(cls: OpClass) -> OpClass:
        cls.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(lambda *avals, op, tree: flatten(op.result_types(tree.unflatten(avals))))
        batching.fancy_primitive_batchers[primitive] = _batch
        register_dce_rule(primitive, _drop_unused_parts)
        lowering.register(primitive)
        define_jvp(cls, reference_jvp)
        define_transpose(cls, reference_transpose)
        return cls

    return register


def bind(op: Op[OperandsT], operands: OperandsT) -> Results:
    leaves, tree = flatten_tree(op.align(operands))
    like = op.result_types(tree.unflatten(map(jax.typeof, leaves)))
    return regroup(op.primitive.bind(*leaves, op=op, tree=tree), like)


def evaluate(op: Op[OperandsT], operands: OperandsT) -> Results:
    """Bind `op`, unless the caller asked for plain `jax.numpy`."""
    if op.implementation == "xla":
        return _aligned_reference(op, op.align(operands))
    return bind(op, operands)


def _aligned_reference(op: Op[OperandsT], operands: OperandsT) -> Results:
    """Run `op.reference` on aligned operands, under `auto_axes` so that it need not know about Explicit axes."""
    operands = op.promote_shared(operands)
    # The transpose of this cast is a `psum`. Here it sums a shared operand's gradient while that is still small.
    common_axes = frozenset.intersection(*map(mesh.varying_axes, operands.parts))
    operands = operands._replace(shared=mesh.cast_to_varying(operands.shared, common_axes))
    if not mesh.is_sharded(operands):
        return op.reference(operands)
    device_mesh, types = mesh.mesh_of(operands), op.result_types(jax.tree.map(jax.typeof, operands))
    shardings = jax.tree.map(lambda aval: NamedSharding(device_mesh, PartitionSpec(*mesh.spec_of(aval))), types)
    with jax.sharding.use_abstract_mesh(device_mesh):
        # Without the checkpoint, residuals would leave `auto_axes` with its mesh in their types.
        function = jax.sharding.auto_axes(op.reference, axes=device_mesh.explicit_axes, out_sharding=shardings)
        return jax.checkpoint(function, prevent_cse=False)(operands)


@dataclasses.dataclass
class _Mapped:
    """An array and its `vmap` axis, as one pytree leaf."""

    array: Array
    dim: int | None


def _batch(
    axis: MappedAxis, args: Sequence[Array], dims: Sequence[int | None], *, op: Op, tree: TreeDef
) -> tuple[list[Array], list[int | None]]:
    """Add a leading dimension. Unmapped parameters get size 1 there, and parts with nothing mapped stay unmapped."""
    tagged = tree.unflatten(map(_Mapped, args, dims))
    mapped = [any(leaf.dim is not None for leaf in jax.tree.leaves((tagged.shared, part))) for part in tagged.parts]
    if len(set(mapped)) > 1:  # There will be two calls, and both add to the gradient of what they share.
        tagged = tree.unflatten(map(_Mapped, jax.tree.leaves(op.promote_shared(tree.unflatten(args))), dims))

    def parameter(leaf: _Mapped) -> Array:
        return leaf.array[None] if leaf.dim is None else jnp.moveaxis(leaf.array, leaf.dim, 0)

    def full(leaf: _Mapped) -> Array:
        return batching.bdim_at_front(leaf.array, leaf.dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

    def run(mapped: bool, operands: AnyOperands) -> list[list[_Mapped]]:
        batched = op
        if mapped:
            batched = op.under_vmap(jax.tree.map(lambda leaf: leaf.dim is not None, operands))
            parts = tuple(Part(*map(jax.tree.map, (full, parameter, full), part)) for part in operands.parts)
            operands = operands._replace(shared=jax.tree.map(parameter, operands.shared), parts=parts)
        else:
            operands = jax.tree.map(lambda leaf: leaf.array, operands)
        return [[_Mapped(result, 0 if mapped else None) for result in group] for group in bind(batched, operands)]

    results = flatten(run_grouped_by(mapped, tagged, run))
    return [result.array for result in results], [result.dim for result in results]


def _drop_unused_parts(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    op, tree = eqn.params["op"], eqn.params["tree"]
    like = op.result_types(tree.unflatten(var.aval for var in eqn.invars))
    live = [i for i, group in enumerate(regroup(used, like)) if any(group)]
    if not live:
        return [False] * len(eqn.invars), None
    kept, tree = flatten_tree(tree.unflatten(range(len(eqn.invars))).select(live))
    outvars = regroup(eqn.outvars, like)
    return [i in kept for i in range(len(eqn.invars))], eqn.replace(
        invars=[eqn.invars[i] for i in kept],
        outvars=flatten([outvars[i] for i in live]),
        params={"op": op, "tree": tree},
    )


def define_jvp(cls: type[OpT], rule: Callable[[OpT, OperandsT, OperandsT], Tangents]) -> None:
    """The rule takes the operands and their tangents, and returns those of the results."""

    def flat_rule(
        primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, op: OpT, tree: TreeDef
    ) -> tuple[list[Array], list[Array | ad.Zero]]:
        results = cls.primitive.bind(*primals, op=op, tree=tree)
        outs = flatten(rule(op, tree.unflatten(primals), tree.unflatten(map(_none_if_zero, tangents))))
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, [zero if out is None else out for out, zero in zip(outs, zeros, strict=True)]

    ad.primitive_jvps[cls.primitive] = flat_rule


def define_transpose(cls: type[OpT], rule: Callable[[OpT, OperandsT, Tangents], OperandsT]) -> None:
    """The rule takes the operands, with types for the linear ones, and the results' cotangents, and returns theirs."""

    def flat_rule(
        cotangents: Sequence[Array | ad.Zero], *args: Array | ad.UndefinedPrimal, op: OpT, tree: TreeDef
    ) -> list[Array | None]:
        # An undefined operand is a pytree with no leaves, so the rule sees its type in its place.
        leaves = [arg.aval if isinstance(arg, ad.UndefinedPrimal) else arg for arg in args]
        types = op.result_types(tree.unflatten(map(mesh.type_of, leaves)))
        grouped = regroup([_none_if_zero(value) for value in cotangents], types)
        gradients = tree.flatten_up_to(rule(op, tree.unflatten(leaves), grouped))
        return [value if ad.is_undefined_primal(arg) else None for value, arg in zip(gradients, args, strict=True)]

    ad.primitive_transposes[cls.primitive] = flat_rule


def _none_if_zero(tangent: Array | ad.Zero) -> Array | None:
    return None if isinstance(tangent, ad.Zero) else tangent


def zeros_if_type(value: Array | ShapedArray) -> Array:
    return ad.instantiate_zeros(ad.Zero(value)) if isinstance(value, ShapedArray) else value


def fill_zeros(tangents: Tangents, types: ResultTypes) -> Results:
    return [
        [zeros_if_type(aval if value is None else value) for value, aval in zip(*groups, strict=True)]
        for groups in zip(tangents, types, strict=True)
    ]


def _of_leaves(function: Callable[[In], Out], operands: In, chosen: Sequence[int]) -> Callable[..., Out]:
    """Return `function` as a function of the chosen leaves, with the others held at their values."""
    leaves, tree = flatten_tree(operands)

    def of_chosen(*values: Array) -> Out:
        given = dict(zip(chosen, values, strict=True))
        return function(tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    return of_chosen


def sparse_jvp(function: Callable[[In], Out], primals: In, tangents: In) -> tuple[Out, Out]:
    """`jax.jvp`, where a tangent of None holds its leaf constant."""
    leaves, tree = flatten_tree(primals)
    nonzero = {i: tangent for i, tangent in enumerate(tree.flatten_up_to(tangents)) if tangent is not None}
    return jax.jvp(_of_leaves(function, primals, list(nonzero)), [leaves[i] for i in nonzero], list(nonzero.values()))


def reference_jvp(op: Op[OperandsT], primals: OperandsT, tangents: OperandsT) -> Results:
    return sparse_jvp(partial(_aligned_reference, op), primals, tangents)[1]


def reference_transpose(op: Op[OperandsT], operands: OperandsT, cotangents: Tangents) -> OperandsT:
    leaves, tree = flatten_tree(operands)
    linear = [i for i, leaf in enumerate(leaves) if isinstance(leaf, ShapedArray)]
    function = _of_leaves(partial(_aligned_reference, op), operands, linear)
    results, pullback = jax.vjp(function, *(zeros_if_type(leaves[i]) for i in linear))
    gradients = dict(zip(linear, pullback(fill_zeros(cotangents, jax.tree.map(jax.typeof, results))), strict=True))
    return tree.unflatten(gradients.get(i) for i in range(len(leaves)))
