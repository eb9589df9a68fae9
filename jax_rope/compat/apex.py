"""NVIDIA Apex's fused RoPE: `apex.transformer.functional.fused_rope`.

Tables have one column per channel, and the two halves of a row may differ. A table narrower than the head
turns the first channels and copies the rest. Each function returns an array with the shape and dtype of `t`, and
takes `implementation=` as `jax_rope.apply_rope` does.

Unlike Apex, these take tables with more rows than there are tokens, and refuse 16-bit angles. Apex leaves thd tokens
past `cu_seqlens[-1]` unwritten, and does not check for a sequence that is longer than `freqs`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_rope import apply_rope, apply_rope_tables, packed_positions
from jax_rope._base.checks import Implementation, as_array, as_wide_floats, concrete, static_count
from jax_rope._ops.plan import compute_dtype
from jax_rope._specs.tables import AngleTable, GridTables
from jax_rope.compat._arguments import float_array, head_width, require_rows

__all__ = [
    "fused_apply_rotary_pos_emb",
    "fused_apply_rotary_pos_emb_2d",
    "fused_apply_rotary_pos_emb_cached",
    "fused_apply_rotary_pos_emb_thd",
]


def fused_apply_rotary_pos_emb(
    t: ArrayLike, freqs: ArrayLike, transpose_output_memory: bool = False, *, implementation: Implementation = None
) -> jax.Array:
    """Turns the first `d2` channels of `t` by a table of angles.

    Args:
        t: `[s, b, h, d]`.
        freqs: float32 angles `[s or more, 1, 1, d2]`, with `d2 <= d`.
        transpose_output_memory: Has no effect. It chose a storage order, which XLA chooses here.

    Example:
        ```python
        y = apex.fused_apply_rotary_pos_emb(jnp.ones((16, 2, 4, 64)), jnp.zeros((16, 1, 1, 32)))
        ```
    """
    t = float_array("t", t, "s", "b", "h", "d")
    table = _angle_table(freqs, t)
    require_rows("freqs", table.cos, t.shape[0])
    return apply_rope(t, None, table, layout="sbhd", implementation=implementation)


def fused_apply_rotary_pos_emb_cached(
    t: ArrayLike,
    cos_: ArrayLike,
    sin_: ArrayLike,
    transpose_output_memory: bool = False,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Turns the first `d2` channels of `t` by tables of cosines and sines.

    Args:
        t: `[s, b, h, d]`.
        cos_: `[s or more, 1, 1, d2]`, with `d2 <= d`, in any float dtype.
        sin_: Like `cos_`.
        transpose_output_memory: Has no effect. It chose a storage order, which XLA chooses here.

    Example:
        ```python
        freqs = jnp.zeros((16, 1, 1, 64))
        y = apex.fused_apply_rotary_pos_emb_cached(jnp.ones((16, 2, 4, 64)), jnp.cos(freqs), jnp.sin(freqs))
        ```
    """
    t = float_array("t", t, "s", "b", "h", "d")
    cos, sin = _sequence_table("cos_", cos_, t), _sequence_table("sin_", sin_, t)
    require_rows("cos_", cos, t.shape[0])
    require_rows("sin_", sin, t.shape[0])
    return apply_rope_tables(t, cos, sin, per="channel", span="front", layout="sbhd", implementation=implementation)


def fused_apply_rotary_pos_emb_thd(
    t: ArrayLike, cu_seqlens: ArrayLike, freqs: ArrayLike, *, implementation: Implementation = None
) -> jax.Array:
    """Turns packed sequences: token `i` of each sequence reads row `i` of `freqs`.

    Tokens past `cu_seqlens[-1]` are turned by an angle of zero, so they and their gradients pass through.

    Args:
        t: `[T, h, d]`.
        cu_seqlens: Integers `[sequences + 1]`: 0, then where each sequence ends. May be traced; a token
            beyond the last row of `freqs` then gives NaN rather than an error.
        freqs: float32 angles `[max_s, 1, 1, d2]`, with `d2 <= d`.

    Example:
        ```python
        t, freqs = jnp.ones((12, 4, 64)), jnp.zeros((8, 1, 1, 64))
        y = apex.fused_apply_rotary_pos_emb_thd(t, jnp.array([0, 5, 12]), freqs)
        ```
    """
    t = float_array("t", t, "T", "h", "d")
    table = _angle_table(freqs, t)
    bounds = as_array(cu_seqlens, "cu_seqlens")
    # Count from 1, so that only padding gets 0. `offset=-1` then sends padding to row -1, whose angles are zero.
    sequences = jax.core.max_dim(bounds.size - 1, 0)
    ones = (jnp if jax.export.is_symbolic_dim(sequences) else np).ones(sequences, np.int32)  # NumPy needs no launch.
    rows = packed_positions(bounds, t.shape[0], offsets=ones, implementation=implementation)
    if (known := concrete(bounds)) is not None:
        require_rows("freqs", table.cos, int(np.diff(known).max(initial=0)))
    return apply_rope(t, rows, table, offset=-1, layout="shd", implementation=implementation)


def fused_apply_rotary_pos_emb_2d(
    t: ArrayLike,
    img_h: int,
    img_w: int,
    cos_h: ArrayLike,
    sin_h: ArrayLike,
    cos_w: ArrayLike,
    sin_w: ArrayLike,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Turns the first half of each head by the token's row, and the second half by its column.

    Each half is paired on its own, so partners are `d / 4` apart.

    Args:
        t: `[b, img_h * img_w, h, d]`, with tokens in row-major order.
        img_h: The number of rows. Static.
        img_w: The number of columns. Static.
        cos_h: `[1, img_h or more, 1, d / 2]`.
        sin_h: Like `cos_h`.
        cos_w: `[1, img_w or more, 1, d / 2]`.
        sin_w: Like `cos_w`.

    Example:
        ```python
        cos, sin = jnp.ones((1, 4, 1, 32)), jnp.zeros((1, 4, 1, 32))
        y = apex.fused_apply_rotary_pos_emb_2d(jnp.ones((2, 12, 4, 64)), 3, 4, cos, sin, cos, sin)
        ```
    """
    img_h, img_w = static_count(img_h, "img_h", minimum=0), static_count(img_w, "img_w", minimum=0)
    t = float_array("t", t, "b", "img_h * img_w", "h", "d")
    if t.shape[1] != img_h * img_w:
        raise ValueError(f"t must hold img_h * img_w = {img_h} * {img_w} tokens, but has shape {t.shape}")
    half = head_width("t", t, multiple_of=4) // 2

    def tables_of(side: str, count: int, cos: ArrayLike, sin: ArrayLike) -> list[jax.Array]:
        tables = []
        for name, table in ((f"cos_{side}", cos), (f"sin_{side}", sin)):
            tables.append(float_array(name, table, 1, "rows", 1, half).squeeze((0, 2)))
            require_rows(name, tables[-1], count)
        return tables if tables[0].shape == tables[1].shape else [table[:count] for table in tables]

    tables = tables_of("h", img_h, cos_h, sin_h) + tables_of("w", img_w, cos_w, sin_w)
    if len(dtypes := {table.dtype for table in tables}) > 1:
        tables = [table.astype(max(map(compute_dtype, dtypes))) for table in tables]
    cos, sin, column_cos, column_sin = tables
    grid = GridTables(
        cos, sin, column_cos=column_cos, column_sin=column_sin, grid_width=max(img_w, 1), per="channel", blocks=2
    )
    return apply_rope(t, None, grid, implementation=implementation)


def _sequence_table(name: str, table: ArrayLike, t: jax.Array) -> jax.Array:
    table = float_array(name, table, "s", 1, 1, "d2")
    if table.shape[-1] % 2 or table.shape[-1] > t.shape[-1]:
        raise ValueError(
            f"the last axis of {name} must be even and at most the head width of t, "
            f"but {name} has shape {table.shape} and t has {t.shape}"
        )
    return table.squeeze((1, 2))


def _angle_table(freqs: ArrayLike, t: jax.Array) -> AngleTable:
    angles = _sequence_table("freqs", as_wide_floats(freqs, "freqs"), t)
    angles = angles.astype(t.dtype) if t.dtype == jnp.float64 else angles
    return AngleTable(angles, angles, per="channel", span="front")
