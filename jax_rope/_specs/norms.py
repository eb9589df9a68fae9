"""`RMSNorm` and `LayerNorm`: the norms that the kernels apply along with the rotation."""

import dataclasses
from functools import partial
from typing import Literal

import jax
from jax.typing import ArrayLike

from jax_rope._base.checks import one_of, shown, static_flag, static_number
from jax_rope._base.fields import STATIC, check_fields

Over = Literal["head", "all_heads"]
AxisName = str | tuple[str, ...] | None
_checked_over = partial(one_of, choices=("head", "all_heads"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RMSNorm:
    """A root-mean-square norm: `x / sqrt(mean(x**2) + eps) * (weight_offset + weight)`.

    It covers whole heads, channels outside the rope's span too. This is a pytree whose only leaf is the weight, so
    gradients reach it.

    Args:
        weight: `[D]`, shared by the heads, or `[heads, D]`, each head its own. With `over="all_heads"`, also
            `[heads * D]`. Any float dtype. `None` leaves the factor out.
        eps: Added to the mean square.
        weight_offset: 1.0 for models that store `weight - 1`, such as Gemma.
        over: What one mean covers: a `"head"`, or `"all_heads"` of the array for one token (OLMo-2, Wan).
        after_rope: Normalise the rotated, scaled head (HunYuan), rather than rotate the normalised one.
        axis_name: With `over="all_heads"` under `shard_map` or `pmap`: the mapped axis, or tuple of axes, that splits
            the heads. The mean then covers every shard's. `()` says that the heads are whole. It is required there,
            unless the input varies over no mapped axis, or there is a weight for each head that does not vary.

    Example:
        ```python
        q, k = apply_rope((q, k), norm=(RMSNorm(q_weight), RMSNorm(k_weight)))
        ```
    """

    # Pickles name the class by this path, so private modules can move.
    __module__ = "jax_rope"

    weight: ArrayLike | None = None
    eps: float = dataclasses.field(default=1e-6, metadata=STATIC)
    weight_offset: float = dataclasses.field(default=0.0, metadata=STATIC)
    _: dataclasses.KW_ONLY
    over: Over = dataclasses.field(default="head", metadata=STATIC)
    after_rope: bool = dataclasses.field(default=False, metadata=STATIC)
    axis_name: AxisName = dataclasses.field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        _check_settings(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerNorm:
    """An `RMSNorm` of the values less their mean, plus a bias. It goes wherever an `RMSNorm` does.

    The mean is taken off before anything is squared, so the result stays accurate where the mean is far larger
    than the spread. This is a pytree whose leaves are the weight and the bias. Arguments not listed are `RMSNorm`'s.

    Args:
        bias: Added last, in any of the shapes that a weight may have. `None` leaves it out.
        eps: Added to the variance.

    Example:
        ```python
        q, k = apply_rope((q, k), norm=(LayerNorm(q_weight), LayerNorm(k_weight)))
        ```
    """

    __module__ = "jax_rope"

    weight: ArrayLike | None = None
    bias: ArrayLike | None = None
    eps: float = dataclasses.field(default=1e-5, metadata=STATIC)
    weight_offset: float = dataclasses.field(default=0.0, metadata=STATIC)
    _: dataclasses.KW_ONLY
    over: Over = dataclasses.field(default="head", metadata=STATIC)
    after_rope: bool = dataclasses.field(default=False, metadata=STATIC)
    axis_name: AxisName = dataclasses.field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        _check_settings(self)


AnyNorm = RMSNorm | LayerNorm


def _check_settings(norm: AnyNorm) -> None:
    kind = type(norm).__name__
    check_fields(norm, f"{kind}'s ", eps=static_number, weight_offset=static_number, over=_checked_over)
    check_fields(norm, f"{kind}'s ", after_rope=static_flag, axis_name=_checked_axis_name)
    if norm.eps < 0:
        raise ValueError(f"{kind}'s eps must not be negative, got {norm.eps}.")


def _checked_axis_name(value: object, name: str) -> AxisName:
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, tuple | list) or not all(isinstance(axis, str) for axis in value):
        raise TypeError(f"{name} must be the name of a mapped axis, a tuple of names or None, got {shown(value)}.")
    if len(set(value)) != len(value):
        raise ValueError(f"{name} must name each axis once, got {shown(value)}.")
    return tuple(value)
