"""`RMSNorm`: the per-head norm that the kernels apply before the rotation."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rope._checks import as_floats, static_number
from jax_rope._core.plan import Norm
from jax_rope._layout import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RMSNorm:
    """A root-mean-square norm over each whole head, applied before the rotation.

    A head `x` becomes `x / sqrt(mean(x**2) + eps) * (weight_offset + weight)`. This is a pytree whose only leaf is
    the weight, so gradients reach it.

    Args:
        weight: `[D]`, in any float dtype. `None` leaves the factor out.
        eps: Added to the mean square.
        weight_offset: 1.0 for models that store `weight - 1`, such as Gemma.

    Example:
        ```python
        q, k = apply_rope((q, k), norm=(RMSNorm(q_weight), RMSNorm(k_weight)))
        ```
    """

    __module__ = "jax_rope"

    weight: ArrayLike | None = None
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})
    weight_offset: float = dataclasses.field(default=0.0, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", static_number(self.eps, "RMSNorm's eps"))
        object.__setattr__(self, "weight_offset", static_number(self.weight_offset, "RMSNorm's weight_offset"))
        if self.eps < 0:
            raise ValueError(f"RMSNorm's eps must not be negative, got {self.eps}.")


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
