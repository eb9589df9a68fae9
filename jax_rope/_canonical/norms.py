"""`RMSNorm`: the per-head norm that the kernels apply before the rotation."""

from typing import Any

from jax import Array

from jax_rope._base.checks import as_floats
from jax_rope._canonical.layout import Layout
from jax_rope._ops.plan import Norm
from jax_rope._specs.norms import RMSNorm


def checked_norm(norm: Any, name: str) -> RMSNorm | None:
    if norm is None:
        return None
    if not isinstance(norm, RMSNorm):
        raise TypeError(f"{name} must be an RMSNorm or None, got {type(norm).__name__}. Wrap a weight: RMSNorm(w).")
    if norm.weight is None:
        return norm
    return RMSNorm(as_floats(norm.weight, f"The weight of {name}"), norm.eps, norm.weight_offset)


def plan_norm(norm: RMSNorm | None, width: int, layout: Layout, name: str) -> tuple[Norm | None, Array | None]:
    """Return a norm's static side and its canonical weight."""
    if norm is None:
        return None, None
    weight: Any = norm.weight
    if weight is not None and weight.shape != (width,):
        raise ValueError(
            f"The weight of {name} has shape {weight.shape}, but must have shape ({width},), the width of one head. "
            "Apply a norm over several heads, or with weights for each head, before this call."
        )
    return Norm(norm.eps, norm.weight_offset), None if weight is None else layout.place(weight, "d")
