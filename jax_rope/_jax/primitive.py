"""Turns an `Op` class into a JAX primitive with abstract eval, batching, DCE, derivatives and lowering."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, xla

from jax_rope._jax import lowering, mesh
from jax_rope._jax.op import Op, Operands, Part, Results, by_groups, flatten, pick, regroup
from jax_rope._jax.versions import flatten_tree, register_dce_rule

OpType = TypeVar("OpType", bound=type[Op])
JvpRule = Callable[[Any, Operands, Operands], Results]
"""From primals and their tangents (None where zero) to the results' tangents (likewise)."""
TransposeRule = Callable[[Any, Operands, Results], Operands]
"""From operands, some undefined, and the results' cotangents (None where zero) to the operands' cotangents."""


def define(name: str) -> Callable[[OpType], OpType]:
    """Decorate an `Op` class. Its derivatives are those of its reference until rules replace them."""

    def register(cls: OpType) -> OpType:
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


def bind(op: Op, operands: Operands) -> Results:
    leaves, tree = flatten_tree(mesh.align(op, operands))
    like = op.result_types(tree.unflatten(map(jax.typeof, leaves)))
    return regroup(op.primitive.bind(*leaves, op=op, tree=tree), like)


def evaluate(op: Op, operands: Operands) -> Results:
    """Bind `op`, unless the caller asked for plain `jax.numpy`."""
    if op.implementation == "xla":
        return mesh.typed_reference(op, mesh.align(op, operands))
    return bind(op, operands)


def _batch(axis: Any, args: Sequence[Array], dims: Sequence[int | None], *, op: Op, tree: Any) -> Any:
    """Add a leading dimension. Unmapped sides get size 1 there, and parts with nothing mapped stay unmapped."""
    moved = tree.unflatten(_Mapped(arg, dim) for arg, dim in zip(args, dims, strict=True))

    def side(leaf: _Mapped) -> Array:
        return leaf.array[None] if leaf.dim is None else jnp.moveaxis(leaf.array, leaf.dim, 0)

    def full(leaf: _Mapped) -> Array:
        return batching.bdim_at_front(leaf.array, leaf.dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

    def run(mapped: bool, op: Op, operands: Operands) -> Results:
        if mapped:
            parts = tuple(Part(*map(jax.tree.map, (full, side, full), part)) for part in operands.parts)
            operands = Operands(jax.tree.map(side, operands.shared), parts)
        else:
            operands = jax.tree.map(lambda leaf: leaf.array, operands)
        return [[_Mapped(result, 0 if mapped else None) for result in group] for group in bind(op, operands)]

    mapped = [any(leaf.dim is not None for leaf in jax.tree.leaves((moved.shared, part))) for part in moved.parts]
    results = flatten(by_groups(mapped, op, moved, run))
    return [result.array for result in results], [result.dim for result in results]


class _Mapped:
    """An array and its `vmap` axis, as one pytree leaf."""

    def __init__(self, array: Array, dim: int | None) -> None:
        self.array, self.dim = array, dim


def _drop_unused_parts(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    op, tree = eqn.params["op"], eqn.params["tree"]
    like = op.result_types(tree.unflatten(var.aval for var in eqn.invars))
    live = [i for i, group in enumerate(regroup(used, like)) if any(group)]
    if not live:
        return [False] * len(eqn.invars), None
    op, numbers = pick(op, tree.unflatten(range(len(eqn.invars))), live)
    kept, tree = flatten_tree(numbers)
    outvars = regroup(eqn.outvars, like)
    return [i in kept for i in range(len(eqn.invars))], eqn.replace(
        invars=[eqn.invars[i] for i in kept],
        outvars=flatten([outvars[i] for i in live]),
        params={"op": op, "tree": tree},
    )


def define_jvp(cls: type[Op], rule: JvpRule) -> None:
    def flat_rule(primals: Sequence[Array], tangents: Sequence[Any], *, op: Op, tree: Any) -> Any:
        results = cls.primitive.bind(*primals, op=op, tree=tree)
        changes = flatten(rule(op, tree.unflatten(primals), tree.unflatten(map(_none_if_zero, tangents))))
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, [zero if change is None else change for change, zero in zip(changes, zeros, strict=True)]

    ad.primitive_jvps[cls.primitive] = flat_rule


def define_transpose(cls: type[Op], rule: TransposeRule) -> None:
    def flat_rule(cotangents: Sequence[Any], *args: Any, op: Op, tree: Any) -> list[Any]:
        types = [arg.aval if ad.is_undefined_primal(arg) else jax.typeof(arg) for arg in args]
        grouped = regroup([_none_if_zero(value) for value in cotangents], op.result_types(tree.unflatten(types)))
        pulled = tree.flatten_up_to(rule(op, tree.unflatten(map(_as_leaf, args)), grouped))
        return [value if ad.is_undefined_primal(arg) else None for value, arg in zip(pulled, args, strict=True)]

    ad.primitive_transposes[cls.primitive] = flat_rule


def _none_if_zero(tangent: Any) -> Any:
    return None if isinstance(tangent, ad.Zero) else tangent


def _as_leaf(arg: Any) -> Any:
    """An undefined operand is a pytree with no leaves, so rules see its type in its place."""
    return arg.aval if ad.is_undefined_primal(arg) else arg


def zeros_if_type(value: Any) -> Array:
    return ad.instantiate_zeros(ad.Zero(value)) if isinstance(value, jax.core.ShapedArray) else value


def fill_zeros(cotangents: Results, types: Results) -> Results:
    return [
        [zeros_if_type(aval if value is None else value) for value, aval in zip(*groups, strict=True)]
        for groups in zip(cotangents, types, strict=True)
    ]


def _reference_of_some(op: Op, operands: Operands, chosen: Sequence[int]) -> Callable[..., Results]:
    """Return the reference as a function of the chosen leaves alone."""
    leaves, tree = flatten_tree(operands)

    def function(*values: Array) -> Results:
        given = dict(zip(chosen, values, strict=True))
        return mesh.typed_reference(op, tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    return function


def reference_jvp(op: Op, primals: Operands, tangents: Operands) -> Results:
    leaves, tree = flatten_tree(primals)
    moving = {i: tangent for i, tangent in enumerate(tree.flatten_up_to(tangents)) if tangent is not None}
    function = _reference_of_some(op, primals, list(moving))
    return jax.jvp(function, [leaves[i] for i in moving], list(moving.values()))[1]


def reference_transpose(op: Op, operands: Operands, cotangents: Results) -> Operands:
    leaves, tree = flatten_tree(operands)
    linear = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.ShapedArray)]
    results, pullback = jax.vjp(_reference_of_some(op, operands, linear), *(zeros_if_type(leaves[i]) for i in linear))
    pulled = dict(zip(linear, pullback(fill_zeros(cotangents, jax.tree.map(jax.typeof, results))), strict=True))
    return tree.unflatten(pulled.get(i) for i in range(len(leaves)))
