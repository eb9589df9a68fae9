"""Lets the policy of `jax.checkpoint` choose between a kernel that multiplies and XLA's matmuls.

A policy that saves matmuls looks for `dot_general`, so it would have such a kernel run again in the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array, lax
from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_rope._jax.versions import MappedAxis, register_dce_rule

T = TypeVar("T")
Policy = Callable[..., object]
Split = tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], list[Var]]
"""An equation in the forward and backward passes, which results are unknown and which available, and the residuals."""

# It returns its first `count` operands. Their alternatives follow, until a policy or DCE has made the choice.
_choose = Primitive("jax_rope_remat_choice")
_choose.multiple_results = True
_choose.def_impl(lambda *values, count: values[:count])
_choose.def_abstract_eval(lambda *avals, count: avals[:count])
mlir.register_lowering(_choose, lambda _, *values, count: values[:count])
ad.primitive_jvps[_choose] = lambda primals, tangents, count: (primals[:count], tangents[:count])


def unless_matmuls_are_saved(fused: T, unfused: T) -> T:
    """Return `fused`, or `unfused` under a policy that saves matmuls. The other becomes dead code."""
    leaves, tree = jax.tree.flatten(fused)
    return jax.tree.unflatten(tree, _choose.bind(*leaves, *jax.tree.leaves(unfused), count=len(leaves)))


def _batch(
    axis: MappedAxis, args: Sequence[Array], dims: Sequence[int | None], *, count: int
) -> tuple[list[Array], list[int | None]]:
    mapped = [any(dim is not None for dim in dims[i % count :: count]) for i in range(len(args))]
    fronts = (
        batching.bdim_at_front(arg, dim, axis.size, mesh_axis=axis.explicit_mesh_axis) if is_mapped else arg
        for arg, dim, is_mapped in zip(args, dims, mapped, strict=True)
    )
    return _choose.bind(*fronts, count=count), [0 if is_mapped else None for is_mapped in mapped[:count]]


def _drop_alternatives(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    live = [i for i, is_used in enumerate(used) if is_used]
    invars, outvars = [eqn.invars[i] for i in live], [eqn.outvars[i] for i in live]
    kept = eqn.replace(invars=invars, outvars=outvars, params={"count": len(live)})
    return [i in live for i in range(len(eqn.invars))], kept if live else None


def never_saved(_: Policy, unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn) -> Split:
    """The rule of an operation that costs nothing to repeat."""
    count, is_unknown = len(eqn.outvars), any(unknown)
    inputs = zip(eqn.invars, available, strict=True)
    residuals = [var for var, is_available in inputs if isinstance(var, Var) and not is_available]
    return None if is_unknown else eqn, eqn, [is_unknown] * count, [True] * count, residuals


def _ask_policy(policy: Policy, unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn) -> Split:
    count = eqn.params["count"]
    chosen = slice(len(eqn.invars) - count, None) if _saves_only_matmuls(policy) else slice(count)
    return never_saved(policy, unknown[chosen], available[chosen], eqn.replace(invars=eqn.invars[chosen]))


def _saves_only_matmuls(policy: Policy) -> bool:
    """A policy that saves everything saves the kernel's results too."""

    def saves(equation: JaxprEqn) -> bool:
        verdict = policy(equation.primitive, *(var.aval for var in equation.invars), **equation.params)
        return verdict is not Recompute and bool(verdict)

    matrix = jax.ShapeDtypeStruct((1, 1), "float32")
    matmul, other = jax.make_jaxpr(lambda a: lax.neg(lax.dot(a, a)))(matrix).eqns
    return saves(matmul) and not saves(other)


batching.fancy_primitive_batchers[_choose] = _batch
register_dce_rule(_choose, _drop_alternatives)
partial_eval.partial_eval_jaxpr_custom_rules[_choose] = _ask_policy
