"""Positions for prompts that mix text, images and video."""

import itertools
import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from jax_rope._base.checks import (
    as_array,
    as_integers,
    concrete,
    static_flag,
    static_integer,
    static_number,
    static_tuple,
)

TEXT, IMAGE, VIDEO = range(3)
_GRID_ARGUMENTS = {IMAGE: "image_grids", VIDEO: "video_grids"}


def mrope_positions(
    token_types: ArrayLike | Sequence[Sequence[int]],
    *,
    image_grids: ArrayLike | Sequence[Sequence[int]] | None = None,
    video_grids: ArrayLike | Sequence[Sequence[int]] | None = None,
    merge_size: int = 2,
    mask: ArrayLike | Sequence[Sequence[int]] | None = None,
    time_steps: ArrayLike | Sequence[float] | None = None,
    split_frames: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The (time, height, width) position of every token, for a multimodal `Rope`.

    Text counts up on all three axes. An image or video starts at the next free position and spreads along
    each axis, and the text after it resumes past the largest position used. This is data preparation: it
    runs on the host, outside `jit`.

    Args:
        token_types: `[B, S]`: 0 for text, 1 for an image token, 2 for a video token.
        image_grids: `[images, 3]`: frames, height and width in patches, in order of appearance through the
            batch.
        video_grids: `[videos, 3]`, likewise.
        merge_size: The side of the square of patches that becomes one token.
        mask: `[B, S]`, zero at padding. Padding gets position 0 and uses none up.
        time_steps: For each video, the position units from one frame to the next; times are rounded down.
            Qwen2.5-VL uses `tokens_per_second * second_per_grid_ts`. The default is 1.
        split_frames: Treat each frame of a video as an image of its own, as Qwen3-VL does.

    Returns:
        int32 positions `[3, B, S]` and deltas `[B]`. The next text token's position, on all three axes, is
        `mask.sum(-1) + deltas`.

    Example:
        ```python
        positions, deltas = mrope_positions([[0, 1, 1, 1, 1, 0]], image_grids=[[1, 4, 4]])
        positions[:, 0]  # [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]]
        ```
    """
    types = _on_host(token_types, "token_types")
    if types.ndim != 2:
        raise ValueError(f"token_types must be [batch, sequence], got shape {types.shape}")
    kept = np.ones(types.shape, int) if mask is None else _on_host(mask, "mask")
    if kept.shape != types.shape or not np.isin(kept, (0, 1)).all():
        raise ValueError(
            f"mask must hold 0 or 1 in the shape of token_types, {types.shape}; got shape {kept.shape} with "
            f"values {np.unique(kept)[:5]}"
        )
    kept = kept.astype(bool)
    if not np.isin(types[kept], (TEXT, IMAGE, VIDEO)).all():
        raise ValueError(f"token_types must be 0 (text), 1 (image) or 2 (video), got {np.unique(types[kept])[:8]}")

    merge_size = static_integer(merge_size, "merge_size", minimum=1)
    images = _token_grids(image_grids, "image_grids", merge_size)
    videos = _token_grids(video_grids, "video_grids", merge_size)
    split_frames = static_flag(split_frames, "split_frames")
    steps = _time_steps(time_steps, len(videos), split_frames)
    if split_frames:
        if (count := sum(frames for frames, _, _ in videos)) > types.size:
            raise ValueError(f"video_grids has {count} frames, but token_types has only {types.size} tokens")
        videos = [(1, height, width) for frames, height, width in videos for _ in range(frames)]
    pending = {
        IMAGE: deque(zip(images, itertools.repeat(1.0))),
        VIDEO: deque(zip(videos, steps or itertools.repeat(1.0), strict=False)),
    }

    positions = np.zeros((3, *types.shape), np.int64)
    deltas = np.zeros(len(types), np.int64)
    for row, row_kept in enumerate(kept):
        found = _sequence_positions(types[row, row_kept], pending, row)
        positions[:, row, row_kept] = found
        deltas[row] = found.max(initial=-1) + 1 - row_kept.sum()
    for kind, left in pending.items():
        if left:
            raise ValueError(
                f"{_GRID_ARGUMENTS[kind]} has {len(left)} more entries than token_types has tokens for; was "
                "the prompt truncated?"
            )
    if positions.max(initial=0) > np.iinfo(np.int32).max:
        raise ValueError(f"time_steps lead to position {positions.max()}, which is beyond int32")
    return positions.astype(np.int32), deltas.astype(np.int32)


def _sequence_positions(types: np.ndarray, pending: dict[int, deque], row: int) -> np.ndarray:
    """`[3, S]` for one unpadded sequence. It takes the grids that it uses from `pending`."""
    positions = np.zeros((3, len(types)), np.int64)
    token = start = 0
    for kind, run in itertools.groupby(types.tolist()):
        end = token + len(list(run))
        while token < end:  # Images may follow each other with no text between them.
            if kind == TEXT:
                block = np.arange(end - token)[None]
            else:
                name = _GRID_ARGUMENTS[kind]
                if not pending[kind]:
                    raise ValueError(
                        f"sequence {row} has {end - token} tokens of type {kind} for which {name} has no "
                        f"entry left; check {name} and merge_size"
                    )
                grid, step = pending[kind].popleft()
                if math.prod(grid) > end - token:
                    raise ValueError(
                        f"the next entry of {name} makes {' x '.join(map(str, grid))} tokens, but sequence "
                        f"{row} has a run of {end - token}; check {name}, merge_size and split_frames"
                    )
                block = np.indices(grid).reshape(3, -1)
                # In float32, as transformers does it: the rounding decides which side of an integer it is.
                block[0] = np.minimum(block[0].astype(np.float32) * np.float32(step), 2.0**32)
            positions[:, token : token + block.shape[1]] = start + block
            token += block.shape[1]
            start += int(block.max()) + 1
    return positions


def _on_host(value: object, name: str) -> np.ndarray:
    """Integers, which data pipelines also hand over as booleans or whole floats."""
    array = concrete(as_array(value, name))
    if array is None:
        raise TypeError(f"{name} is traced, but mrope_positions runs on the host; call it outside jit")
    if array.dtype == bool or (array.dtype.kind == "f" and np.array_equal(array, np.floor(array))):
        array = np.clip(array.astype(np.float64), -(2**53), 2**53).astype(np.int64)
    return np.asarray(as_integers(array, name), np.int64)


def _token_grids(grids: object, name: str, merge_size: int) -> list[tuple[int, int, int]]:
    """Frames, rows and columns of tokens, after merging."""
    array = _on_host(() if grids is None else grids, name)
    if array.size == 0:
        return []
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"{name} must be [count, 3] (frames, height, width), got shape {array.shape}")
    for grid in array:
        if np.any(grid < 1) or np.any(grid[1:] % merge_size):
            raise ValueError(
                f"{name} must be positive, with sides that merge_size={merge_size} divides, got {grid.tolist()}"
            )
    return [(frames, height // merge_size, width // merge_size) for frames, height, width in array.tolist()]


def _time_steps(time_steps: object, videos: int, split_frames: bool) -> tuple[float, ...]:
    if time_steps is None:
        return ()
    if split_frames:
        raise ValueError(
            "time_steps has no meaning with split_frames=True, where each frame stands alone; pass one of them"
        )
    steps = static_tuple(np.asarray(time_steps), "time_steps", item=static_number, minimum=0)
    if len(steps) != videos:
        raise ValueError(f"time_steps needs one entry for each of the {videos} videos, got {len(steps)}")
    return steps
