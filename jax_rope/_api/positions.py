"""Positions of packed sequences and of vision grids, computed on the device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base import checks
from jax_rope._base.checks import INT32, Implementation, as_integers, concrete, require_int32, static_count
from jax_rope._jax.op import Op
from jax_rope._jax.operands import Operands, Part
from jax_rope._jax.primitive import evaluate
from jax_rope._ops.positions import GridPositions, PackedPositions


def packed_positions(
    cu_seqlens: ArrayLike, total_tokens: int, *, offsets: ArrayLike | None = None, implementation: Implementation = None
) -> Array:
    """Return each token's position within its own sequence, for sequences packed end to end.

    Args:
        cu_seqlens: `[N + 1]` integers: 0, then where each sequence ends. Sequences may be empty. It may be traced, so
            that a new batch compiles nothing.
        total_tokens: T, the length of the packed array.
        offsets: `[N]` integers: the position of each sequence's first token.
        implementation: As for `apply_rope`.

    Returns:
        int32 `[T]`. Padding tokens, those from `cu_seqlens[-1]` on, get 0.

    Example:
        ```python
        packed_positions([0, 2, 5], 6)  # [0, 1, 0, 1, 2, 0]
        ```
    """
    bounds, tokens = as_integers(cu_seqlens, "cu_seqlens"), _token_count(total_tokens)
    if bounds.ndim != 1 or bounds.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens has shape {bounds.shape}, but must be [sequences + 1]. Map a batch with jax.vmap."
        )
    starts = None if offsets is None else as_integers(offsets, "offsets")
    if starts is not None and starts.shape != (bounds.shape[0] - 1,):
        raise ValueError(
            f"offsets has shape {starts.shape}, but must have shape ({bounds.shape[0] - 1},): one for each sequence."
        )
    if (known := concrete(bounds)) is not None:
        _check_bounds(known.astype(np.int64), tokens, None if starts is None else concrete(starts))
    return _packed(PackedPositions(checks.known_implementation(implementation), tokens), bounds, starts)


def _check_bounds(bounds: np.ndarray, tokens: int, starts: np.ndarray | None) -> None:
    lengths = np.diff(bounds)
    if bounds[0] != 0 or (lengths < 0).any():
        raise ValueError(
            f"cu_seqlens must start at 0 and never decrease, got {bounds}. From lengths, it is "
            "np.concatenate([[0], np.cumsum(lengths)])."
        )
    if isinstance(tokens, int) and bounds[-1] > tokens:
        raise ValueError(
            f"cu_seqlens ends at {bounds[-1]}, past the {tokens} tokens. total_tokens must cover every sequence."
        )
    if starts is not None:
        require_int32(0, int((starts + lengths - 1).max(initial=0)), "offsets plus a sequence's length")


def grid_positions(
    grid_thw: ArrayLike, merge_size: int = 1, *, total_tokens: int | None = None, implementation: Implementation = None
) -> Array:
    """Return the row and column of every patch of some images or videos.

    Patches come grid by grid, and each frame repeats the same positions. Within a frame, blocks of `merge_size` by
    `merge_size` patches are in row-major order, and so are the patches of a block.

    Args:
        grid_thw: `[G, 3]` integers: frames, height and width in patches. It may be traced, so that a new batch compiles
            nothing. A side that `merge_size` does not divide is an error, or is rounded down if traced.
        merge_size: The side of a block.
        total_tokens: N. Required if `grid_thw` is traced. Tokens after the last grid get 0.
        implementation: As for `apply_rope`.

    Returns:
        int32 `[2, N]`: rows, then columns.

    Example:
        ```python
        grid_positions([[1, 2, 2]])  # [[0, 0, 1, 1], [0, 1, 0, 1]]
        ```
    """
    return run_grid_op(grid_thw, merge_size, total_tokens, implementation, None)


def run_grid_op(
    grid_thw: ArrayLike, merge_size: int, total_tokens: int | None, implementation: object, inv_freq: Array | None
) -> Array:
    """Return what `grid_positions` does or, given `inv_freq` `[F]`, the rows' and columns' angles `[N, 2F]`."""
    grids, merge = as_integers(grid_thw, "grid_thw"), static_count(merge_size, "merge_size")
    require_int32(0, merge * merge, "merge_size squared")
    if grids.ndim != 2 or grids.shape[1] != 3:
        raise ValueError(f"grid_thw has shape {grids.shape}, but must be [grids, 3]: frames, height and width.")
    known = concrete(grids)
    if known is None and total_tokens is None:
        raise ValueError("grid_thw is traced, so it cannot give the result's shape. Pass total_tokens.")
    patches = 0 if known is None else _count_patches(known, merge)
    tokens = _token_count(patches if total_tokens is None else total_tokens)
    if isinstance(tokens, int) and patches > tokens:
        raise ValueError(f"grid_thw holds {patches} patches, more than total_tokens={tokens}. Raise total_tokens.")
    return _grid(GridPositions(checks.known_implementation(implementation), tokens, merge), grids, inv_freq)


def _count_patches(grids: np.ndarray, merge: int) -> int:
    bad = (grids < 0).any(1) | (grids[:, 1:] % merge != 0).any(1)
    if bad.any():
        raise ValueError(
            f"grid_thw[{bad.argmax()}] is {grids[bad.argmax()].tolist()}, but sizes must not be negative, and "
            f"height and width must be multiples of merge_size={merge}. Resize or pad that image."
        )
    return sum(frames * height * width for frames, height, width in grids.tolist())


def _token_count(total_tokens: object) -> int:
    tokens = static_count(total_tokens, "total_tokens", minimum=0)
    if isinstance(tokens, int):
        require_int32(0, tokens, "total_tokens")
    return tokens


def _saturated(array: Array) -> Array:
    """Narrow traced integers to int32 so that one too large does not wrap round to a plausible value."""
    if array.dtype == np.int32:
        return array
    lowest = np.array(max(INT32.min, np.iinfo(array.dtype).min), array.dtype)
    return jnp.clip(array, lowest, np.array(INT32.max, array.dtype)).astype(np.int32)


def _run(op: Op, *arrays: Array | None) -> Array:
    return evaluate(op, Operands(None, (Part(arrays, None),)))[0][0]


@partial(jax.jit, static_argnums=0)
def _packed(op: Op, bounds: Array, starts: Array | None) -> Array:
    return _run(op, _saturated(bounds)[None], None if starts is None else _saturated(starts)[None])[0]


@partial(jax.jit, static_argnums=0)
def _grid(op: Op, grids: Array, frequencies: Array | None) -> Array:
    return _run(op, _saturated(grids), None if frequencies is None else frequencies.astype(np.float32)[None])
