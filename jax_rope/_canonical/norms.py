"""Turns a public norm into a canonical `SliceNorm`."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jax_rope._base.checks import as_floats
from jax_rope._canonical.layout import Heads, Layout
from jax_rope._jax import mesh
from jax_rope._ops.plan import SliceNorm
from jax_rope._specs import AnyNorm, LayerNorm, RMSNorm


def checked_norm(norm: object, name: str) -> AnyNorm | None:
    if norm is None:
        return None
    if not isinstance(norm, RMSNorm | LayerNorm):
        raise TypeError(
            f"{name} must be a jax_rope.RMSNorm, a jax_rope.LayerNorm or None, got {type(norm).__module__}."
            f"{type(norm).__name__}. Wrap the weight itself: jax_rope.RMSNorm(weight), or for a Flax module "
            "jax_rope.RMSNorm(module.scale[...], eps=module.epsilon)."
        )
    return dataclasses.replace(norm, **_parameters(norm, name))  # type: ignore[arg-type]


def checked_input_norm(value: object, hidden: int) -> SliceNorm | None:
    if (norm := checked_norm(value, "input_norm")) is None:
        return None
    if isinstance(norm, LayerNorm):
        raise TypeError("input_norm must be an RMSNorm, got a LayerNorm. Apply that to x before this call.")
    if norm.over != "head" or norm.after_rope or norm.axis_name:
        raise ValueError(
            "input_norm takes one mean over all of a token's x, before anything else. Leave its over, after_rope and "
            "axis_name out."
        )
    weight = _parameters(norm, "input_norm").get("weight")
    if weight is not None and weight.shape != (hidden,):
        raise ValueError(f"The weight of input_norm has shape {weight.shape}, but must have x's width, ({hidden},).")
    return SliceNorm(weight=weight, eps=norm.eps, weight_offset=norm.weight_offset)


def _parameters(norm: AnyNorm, name: str) -> dict[str, Array]:
    given = {"weight": norm.weight, "bias": norm.bias if isinstance(norm, LayerNorm) else None}
    return {field: as_floats(value, f"The {field} of {name}") for field, value in given.items() if value is not None}


def plan_norm(norm: AnyNorm, heads: Heads, layout: Layout, name: str, inputs: Sequence[Array]) -> SliceNorm:
    """`inputs` are the arrays that hold the heads."""

    def canonical(field: str, array: Array) -> Array:
        width, count = heads.width, heads.count
        allowed = [((width,), ["d"]), ((count, width), ["hi", "d"])]
        allowed += [((count * width,), ["hid"])] if norm.over == "all_heads" else []
        for shape, dims in allowed:
            if array.shape == shape:
                return heads.to_canonical(layout, array, dims)
        if array.shape == (count * width,):
            raise ValueError(
                f"The {field} of {name} has shape {array.shape}, for all {count} heads of {width} at once, but the "
                "norm has over='head'. Most models that store it so take one mean over all heads: pass "
                f"over='all_heads'. If each head has its own mean, reshape it to [heads, D], {(count, width)}."
            )
        by_head = " or ".join(str(shape) for shape, _ in allowed[1:])
        raise ValueError(
            f"The {field} of {name} has shape {array.shape}, but for {count} heads of {width} it must have shape "
            f"{(width,)}, shared by the heads, or {by_head}, each head its own."
        )

    leaves = {field: canonical(field, array) for field, array in _parameters(norm, name).items()}
    return SliceNorm(
        weight=leaves.get("weight"),
        bias=leaves.get("bias"),
        eps=norm.eps,
        weight_offset=norm.weight_offset,
        centered=isinstance(norm, LayerNorm),
        all_heads=norm.over == "all_heads",
        after_rope=norm.after_rope,
        mapped_axes=_axes_that_shard_heads(norm, name, inputs, heads) if norm.over == "all_heads" else (),
    )


def _axes_that_shard_heads(norm: AnyNorm, name: str, inputs: Sequence[Array], heads: Heads) -> tuple[str, ...]:
    sizes = mesh.manual_axis_sizes()
    if norm.axis_name is None:
        weight = _parameters(norm, name).get("weight")
        # A weight for each head that is the same on every shard shows that no shard lacks a head.
        has_all_heads = weight is not None and weight.shape != (heads.width,) and not mesh.may_vary(weight)
        if mesh.may_vary(inputs) and not has_all_heads:
            raise ValueError(
                f"{name} has over='all_heads' inside shard_map or pmap, where its {heads.count} heads may be only one "
                f"shard's. Give the norm axis_name=, the mapped axis that splits the heads (here they are "
                f"{list(sizes)}), or axis_name=() if every shard has all the heads."
            )
        return ()
    axes = (norm.axis_name,) if isinstance(norm.axis_name, str) else norm.axis_name
    if not set(axes) <= set(sizes):
        raise ValueError(
            f"{name} has axis_name={norm.axis_name!r}, but the axes that shard_map or pmap maps here are "
            f"{list(sizes)}. Name only those. Under jit alone, the mean covers sharded heads with no axis_name."
        )
    return tuple(axis for axis in axes if sizes[axis] > 1)
