"""A function whose implementation is chosen when the program is compiled, since only then are its devices known.

Transformations see the portable implementation, so the others need no derivatives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, xla

from jax_rope._jax import mesh
from jax_rope._jax.lowering import count_devices, lower_function
from jax_rope._jax.primitive import zeros_if_type
from jax_rope._jax.versions import flatten_tree

In = TypeVar("In")
Out = TypeVar("Out")
FlatFunction = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True)
class Target(Generic[In]):
    """What a call is being compiled for."""

    platforms: Sequence[str]
    accelerators: Sequence[jax.Device]
    """Those that may run it. Empty where they are unknown, as in an export."""
    partitioned: bool
    """Whether the compiler may split the call over devices, in a way that its types do not show."""
    mapped: In
    """For each operand, in the operands' structure, whether a `vmap` maps it."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice:
    portable: FlatFunction
    choose: Callable[[Target[Sequence[bool]]], FlatFunction | None]
    mapped: Sequence[bool]


def staged(
    portable: Callable[[In], Out], choose: Callable[[Target[In]], Callable[[In], Out] | None], operands: In
) -> Out:
    """Return `portable(operands)`, computed by the function that `choose` returns, if it returns one."""
    leaves, tree = flatten_tree(operands)

    def flat(function: Callable[[In], Out]) -> FlatFunction:
        return lambda *values: jax.tree.leaves(function(tree.unflatten(values)))

    def choose_flat(target: Target[Sequence[bool]]) -> FlatFunction | None:
        function = choose(
            Target(target.platforms, target.accelerators, target.partitioned, tree.unflatten(target.mapped))
        )
        return function and flat(function)

    results = _bind(_Choice(flat(portable), choose_flat, [False] * len(leaves)), leaves)
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(portable, operands)), results)


def tangents_of(function: Callable[[In], Out], primals: In, changes: Sequence[Array | None]) -> tuple[Out, Out]:
    """`jax.jvp`, given a change for each leaf of `primals`. Those that are None are held constant."""
    moving = [i for i, change in enumerate(changes) if change is not None]
    of_some, point = _of_some(function, primals, moving)
    return jax.jvp(of_some, point, [changes[i] for i in moving])


def _of_some(
    function: Callable[[In], Out], operands: In, chosen: Sequence[int]
) -> tuple[Callable[..., Out], list[Array]]:
    """Return `function` as one of the chosen leaves alone, and those leaves."""
    leaves, tree = flatten_tree(operands)

    def of_some(*values: Array) -> Out:
        given = dict(zip(chosen, values, strict=True))
        return function(tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    return of_some, [leaves[i] for i in chosen]


_staged = Primitive("jax_rope_staged")
_staged.multiple_results = True
_staged.def_impl(partial(xla.apply_primitive, _staged))
_staged.def_abstract_eval(lambda *_, choice, types: types)


def _bind(choice: _Choice, args: Sequence[Array]) -> list[Array]:
    return _staged.bind(*args, choice=choice, types=tuple(jax.make_jaxpr(choice.portable)(*args).out_avals))


def _batch(
    _: object, args: Sequence[Array], dims: Sequence[int | None], *, choice: _Choice, types: Sequence[ShapedArray]
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return _staged.bind(*args, choice=choice, types=types), [None] * len(types)

    def choose(target: Target[Sequence[bool]]) -> FlatFunction | None:
        function = choice.choose(target)
        return function and jax.vmap(function, tuple(dims))

    mapped = [earlier or dim is not None for earlier, dim in zip(choice.mapped, dims, strict=True)]
    return _bind(_Choice(jax.vmap(choice.portable, tuple(dims)), choose, mapped), args), [0] * len(types)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, choice: _Choice, types: Sequence[ShapedArray]
) -> tuple[list[Array], list[Array]]:
    changes = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    _, results = tangents_of(lambda leaves: choice.portable(*leaves), list(primals), changes)
    return _staged.bind(*primals, choice=choice, types=types), results


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *args: Array | ad.UndefinedPrimal, choice: _Choice, **_: object
) -> list[Array | None]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    point = [zeros_if_type(arg.aval) if isinstance(arg, ad.UndefinedPrimal) else arg for arg in args]
    function, values = _of_some(lambda leaves: choice.portable(*leaves), point, linear)
    pulled = jax.vjp(function, *values)[1](list(map(ad.instantiate_zeros, cotangents)))
    return list(map(dict(zip(linear, pulled, strict=True)).get, range(len(args))))


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, choice: _Choice, **_: object) -> list[ir.Value]:
    module, device_mesh = ctx.module_context, mesh.mesh_of(ctx.avals_in)
    several = count_devices(ctx) > 1
    explicit = several and bool(device_mesh.explicit_axes) and not device_mesh.auto_axes
    backend = None if module.lowering_parameters.for_export else module.backend
    accelerators = [] if backend is None else [device for device in backend.devices() if device.platform != "cpu"]
    chosen = choice.choose(Target(module.platforms, accelerators, several and not explicit, choice.mapped))
    return lower_function(ctx, chosen or choice.portable, values, device_mesh if chosen and explicit else None)


batching.fancy_primitive_batchers[_staged] = _batch
ad.primitive_jvps[_staged] = _jvp
ad.primitive_transposes[_staged] = _transpose
mlir.register_lowering(_staged, _lower)
