"""`QueryScale`: a multiplier on q that grows with the position."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_rope._base.checks import as_positions, static_flag, static_number, static_positive
from jax_rope._base.fields import STATIC, check_fields


def _array_method(name: str) -> Callable[..., jax.Array]:
    return lambda self, other: getattr(self.__jax_array__(), name)(other)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryScale:
    """A `q_multiplier` that follows the position: `1 + beta * log(1 + floor((position + shift) / period))`.

    An op works it out at its own positions plus its offset. Negative positions, as of padding, count as 0.
    `qkv_options` gives one for the layers of Llama 4, Ministral 3 and Beam that need it.

    Args:
        beta: How fast it grows.
        period: How many positions share a value.
        shift: Added to each position.
        smooth: Use `(1 + (position + shift) / period) ** beta` instead.
        positions: `[B or 1, S]` or `[S]`, for a call that has neither positions nor an offset. With them, this also
            serves as the array of its values there. They are the pytree's only leaf.

    Example:
        ```python
        q, k, v = apply_rope_qkv((q, k, v), offset=90_000, q_multiplier=QueryScale(0.1, 8192, shift=1))
        ```
    """

    # Pickles name the class by this path, so private modules can move.
    __module__ = "jax_rope"

    beta: float = dataclasses.field(metadata=STATIC)
    period: float = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    shift: float = dataclasses.field(default=0.0, metadata=STATIC)
    smooth: bool = dataclasses.field(default=False, metadata=STATIC)
    positions: ArrayLike | None = None

    def __post_init__(self) -> None:
        check_fields(self, "QueryScale's ", beta=static_number, period=static_positive)
        check_fields(self, "QueryScale's ", shift=static_number, smooth=static_flag)

    def at(self, positions: ArrayLike) -> jax.Array:
        """The multiplier at each of these positions, in float32."""
        shifted = jnp.maximum(jnp.asarray(as_positions(positions, "positions")).astype(jnp.float32), 0) + self.shift
        if self.smooth:
            return (1 + shifted / self.period) ** self.beta
        return 1 + self.beta * jnp.log1p(shifted // self.period)

    def __jax_array__(self) -> jax.Array:
        if self.positions is None:
            raise ValueError("this QueryScale has no positions, so it is no array. Use its at(positions).")
        return self.at(self.positions)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        with jax.ensure_compile_time_eval():  # Known positions give known values, under `jit` too.
            return np.asarray(self.__jax_array__(), dtype)

    def __getattr__(self, name: str) -> Any:
        """An array's own attributes, such as `shape` and `reshape`."""
        if name.startswith("_") or self.positions is None:
            raise AttributeError(name)
        return getattr(self.__jax_array__(), name)

    __getitem__, __mul__, __rmul__ = map(_array_method, ("__getitem__", "__mul__", "__rmul__"))
    __add__, __sub__, __truediv__, __pow__ = map(_array_method, ("__add__", "__sub__", "__truediv__", "__pow__"))
    __radd__, __rsub__, __rtruediv__ = map(_array_method, ("__radd__", "__rsub__", "__rtruediv__"))
