"""The multimodal RoPE and vision position kernels of X-Square-Robot's wall-x.

wall-x rounds down a side that `spatial_merge_size` does not divide, which shifts every later image, and reads the
number of patches back from the device. Here such a side is an error unless it is traced, and a traced grid never syncs.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_rope import apply_rope_tables
from jax_rope._api.positions import run_grid_op
from jax_rope._base.checks import Implementation, as_array, as_floats, concrete, one_of
from jax_rope.compat._arguments import float_array, head_width

__all__ = ["multimodal_rope", "rot_pos_emb"]

_AXES = 3  # time, height, width
# How the axes of the D / 2 pairs become those of the D channels.
_CONVENTIONS: dict[str | None, Callable[..., np.ndarray]] = {"wall_x": np.repeat, "qwen2_vl": np.tile}


def multimodal_rope(
    q: ArrayLike,
    k: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    mrope_section: Sequence[int] | ArrayLike,
    *,
    convention: str = "wall_x",
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Turns q and k in one launch, reading each channel from the table of its position axis.

    Args:
        q: `[B, H, S, D]`.
        k: `[B, K, S, D]`.
        cos: `[3, B or 1, S, D]`: one table for each of time, height and width.
        sin: Like `cos`.
        mrope_section: Three static pair counts that sum to `D / 2`.
        convention: How the sections cover the `D` channels. `"wall_x"` doubles each, so `[16, 24, 24]`
            gives runs of 32, 48, 48. `"qwen2_vl"` repeats the list, 16, 24, 24, 16, 24, 24, as
            transformers does. The two agree on text tokens and differ on image and video tokens.
        implementation: `"native"`, `"xla"`, or `None` for native where it exists.

    Returns:
        q and k, with their shapes and dtypes.

    Example:
        ```python
        q, k = jnp.ones((1, 4, 10, 128)), jnp.ones((1, 2, 10, 128))
        cos, sin = jnp.ones((3, 1, 10, 128)), jnp.zeros((3, 1, 10, 128))
        q, k = wall_x.multimodal_rope(q, k, cos, sin, [16, 24, 24])
        ```
    """
    q = float_array("q", q, "B", "H", "S", "D")
    batch, _, length, width = q.shape
    k = float_array("k", k, batch, "K", length, width)
    return apply_rope_tables(
        (q, k),
        float_array("cos", cos, _AXES, "B or 1", length, width),
        float_array("sin", sin, _AXES, "B or 1", length, width),
        per="channel",
        axes=_channel_axes(mrope_section, head_width("q", q), convention),
        layout="bhsd",
        implementation=implementation,
    )


def rot_pos_emb(
    inv_freq: ArrayLike,
    grid_thw: ArrayLike,
    spatial_merge_size: int,
    *,
    total_tokens: int | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns the angles of every image or video patch, in the order of `jax_rope.grid_positions`.

    Args:
        inv_freq: `[F]`.
        grid_thw: Integers `[G, 3]`: the frames, height and width of each grid. May be traced.
        spatial_merge_size: The side of the blocks that are merged later. A concrete height or width that
            it does not divide is an error, and a traced one is rounded down.
        total_tokens: `N`, required when `grid_thw` is traced. Rows past the last patch are 0.
        implementation: `"native"`, `"xla"`, or `None` for native where it exists.

    Returns:
        float32 `[N, 2F]`: the row times `inv_freq`, then the column times `inv_freq`.

    Example:
        ```python
        angles = wall_x.rot_pos_emb(jnp.array([1.0, 0.1]), np.array([[1, 2, 4]]), 2)  # [8, 4]
        ```
    """
    frequencies = as_floats(inv_freq, "inv_freq")
    if frequencies.ndim != 1:
        raise ValueError(f"inv_freq has shape {frequencies.shape}, but must have one dimension.")
    return run_grid_op(grid_thw, spatial_merge_size, total_tokens, implementation, frequencies)


def _channel_axes(mrope_section: Sequence[int] | ArrayLike, width: int, convention: str) -> tuple[int, ...]:
    sections = concrete(as_array(mrope_section, "mrope_section"))
    if sections is None:
        raise TypeError("mrope_section must be static under jit; close over it, or use static_argnames")
    if sections.shape != (_AXES,) or sections.dtype.kind not in "iu" or (sections < 0).any():
        raise ValueError(f"mrope_section must be three non-negative integers, but is {mrope_section!r}")
    if sections.sum() != width // 2:
        raise ValueError(
            f"mrope_section counts pairs, so it must sum to {width // 2} for a head width of {width}, "
            f"but {sections.tolist()} sums to {sections.sum()}"
        )
    pair_axes = np.repeat(np.arange(_AXES), sections.tolist())
    to_channels = _CONVENTIONS[one_of(convention, "convention", _CONVENTIONS)]
    return tuple(to_channels(pair_axes, 2).tolist())
