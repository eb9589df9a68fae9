"""The RoPE kernels of ml-rust's boostr: `[B, H, S, D]` arrays, and tables with one column per pair.

Each function returns an array with the shape and dtype of `x`, and takes `implementation=` as `jax_rope`'s own do.
boostr reads past the end of a table with fewer than S rows, and drops gradients; these do neither.
"""

from numbers import Real

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_rope import apply_rope_tables
from jax_rope._base.checks import Implementation
from jax_rope.compat._arguments import first_rows, float_array, head_width, require_rows

__all__ = ["apply_rope", "apply_rope_interleaved", "apply_rope_yarn"]


def apply_rope(
    x: ArrayLike, cos_cache: ArrayLike, sin_cache: ArrayLike, *, implementation: Implementation = None
) -> jax.Array:
    """Turns channel `j` with channel `j + D / 2`.

    Args:
        x: `[B, H, S, D]`, in float32, float16 or bfloat16.
        cos_cache: `[S or more, D / 2]`, in any of those dtypes. The first `S` rows are read.
        sin_cache: Like `cos_cache`.

    Example:
        ```python
        cos, sin = Rope(64).cos_sin(jnp.arange(128))
        y = boostr.apply_rope(jnp.ones((2, 4, 16, 64)), cos, sin)
        ```
    """
    x, cos, sin = _operands(x, cos_cache, sin_cache)
    return apply_rope_tables(x, cos, sin, per="pair", layout="bhsd", implementation=implementation)


def apply_rope_interleaved(
    x: ArrayLike, cos_cache: ArrayLike, sin_cache: ArrayLike, *, implementation: Implementation = None
) -> jax.Array:
    """Turns channel `2j` with channel `2j + 1`. The arguments and the result are those of `apply_rope`."""
    x, cos, sin = _operands(x, cos_cache, sin_cache)
    return apply_rope_tables(
        x, cos, sin, per="pair", pairing="interleaved", layout="bhsd", implementation=implementation
    )


def apply_rope_yarn(
    x: ArrayLike,
    cos_cache: ArrayLike,
    sin_cache: ArrayLike,
    attn_scale: ArrayLike,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`apply_rope`, with the result multiplied by `attn_scale` before it is rounded.

    Args:
        x: `[B, H, S, D]`, in float32, float16 or bfloat16.
        cos_cache: `[S or more, D / 2]`, already built from YaRN's frequencies.
        sin_cache: Like `cos_cache`.
        attn_scale: A scalar. It may be traced, and then has a gradient.

    Example:
        ```python
        rope = Rope(64, scaling=YaRN(4.0, 4096))
        cos, sin = rope.cos_sin(jnp.arange(128))
        y = boostr.apply_rope_yarn(jnp.ones((2, 4, 16, 64)), cos, sin, rope.attention_factor)
        ```
    """
    x, cos, sin = _operands(x, cos_cache, sin_cache)
    if isinstance(attn_scale, Real):
        scale = float(attn_scale)
        return apply_rope_tables(x, cos, sin, per="pair", layout="bhsd", scale=scale, implementation=implementation)
    factor = jnp.asarray(attn_scale)
    if factor.ndim or jnp.iscomplexobj(factor):
        raise ValueError(f"attn_scale must be a real scalar, but is {factor.dtype} of shape {factor.shape}")
    # The kernel's scale is static, so an array goes into the tables: in float32, to round only once.
    cos, sin = (
        first_rows(name, table, x.shape[2]).astype(jnp.float32) * factor.astype(jnp.float32)
        for name, table in (("cos_cache", cos), ("sin_cache", sin))
    )
    return apply_rope(x, cos, sin, implementation=implementation)


def _operands(x: ArrayLike, cos_cache: ArrayLike, sin_cache: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = _boostr_array("x", x, "B", "H", "S", "D")
    pairs = head_width("x", x) // 2
    cos = _boostr_array("cos_cache", cos_cache, "rows", pairs)
    sin = _boostr_array("sin_cache", sin_cache, "rows", pairs)
    require_rows("cos_cache", cos, x.shape[2])
    require_rows("sin_cache", sin, x.shape[2])
    return x, cos, sin


def _boostr_array(name: str, value: ArrayLike, *dims: str | int) -> jax.Array:
    array = float_array(name, value, *dims)
    if array.dtype not in (jnp.float32, jnp.float16, jnp.bfloat16):
        raise TypeError(
            f"{name} must be float32, float16 or bfloat16, but is {array.dtype}; "
            "cast it, or call jax_rope.apply_rope_tables"
        )
    return array
