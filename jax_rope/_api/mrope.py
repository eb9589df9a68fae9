"""Positions for prompts that mix text, images, video and audio."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jax_rope._api.host_arrays import host_grids, host_integers, on_host
from jax_rope._base.checks import INT32, static_bit, static_integer, static_number, static_tuple
from jax_rope._config.keys import ConfigSource
from jax_rope._config.layouts import PromptLayout
from jax_rope._config.positions import read_prompt_layout

TEXT, IMAGE, VIDEO, AUDIO = range(4)
_GRID_ARGUMENTS = {IMAGE: "image_grids", VIDEO: "video_grids"}
_MARKERS = 2  # at each end of a video with sound: one for the video, and one for the audio
Integers = ArrayLike | Sequence[Sequence[int]]


def mrope_positions(
    token_types: Integers,
    *,
    config: ConfigSource | None = None,
    image_grids: Integers | None = None,
    video_grids: Integers | None = None,
    seconds_per_grid: ArrayLike | Sequence[float] | None = None,
    mask: Integers | None = None,
    segment_ids: Integers | None = None,
    merge_size: int | None = None,
    time_steps: ArrayLike | Sequence[float] | None = None,
    split_frames: bool | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The (time, height, width) position of every token, for a multimodal `Rope`.

    Text counts up on all three axes. An image or video starts at the next free position and spreads along each axis,
    and the text after it resumes past its last token. This is data preparation: it runs on the host, outside `jit`.

    Args:
        token_types: `[B, S]`: 0 for text and markers, 1 for an image token, 2 for a video token and, with an Omni
            model's `config`, 3 for an audio token, alone or among a video's.
        config: The model's whole config, as for `Rope.from_config`. It settles the last three arguments, which are
            refused beside it.
        image_grids: `[images, 3]`: frames, height and width in patches, as the processor returns them, in order of
            appearance through the batch.
        video_grids: `[videos, 3]`, likewise.
        seconds_per_grid: With `config`: for each video, the seconds from one frame of its grid to the next, as the
            processor returns them. Required by Qwen2.5-VL and the Omni models, and refused by the others.
        mask: `[B, S]`, zero at padding. Padding gets position 0 and uses none up.
        segment_ids: `[B, S]`, for packed samples. Positions restart where it changes.
        merge_size: The side of the square of patches that becomes one token. The default is 2.
        time_steps: For each video, the positions from one frame to the next; times are rounded down. The default is 1.
        split_frames: Treat each frame of a video as an image of its own.

    Returns:
        Positions `[3, B, S]` and deltas `[B]`: int32, or float32 for Qwen3-Omni. A generated token's position, on all
        three axes, is the delta plus the number of tokens before it in the row's last sample, without padding.

    Raises:
        ValueError: The model has not been checked, or the grids do not match the tokens.

    Example:
        ```python
        config = {"model_type": "qwen3_vl"}
        positions, deltas = mrope_positions([[0, 1, 1, 1, 1, 0]], config=config, image_grids=[[1, 4, 4]])
        positions[:, 0]  # [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]]
        ```
    """
    images, videos = host_grids(image_grids, "image_grids"), host_grids(video_grids, "video_grids")
    if config is None:
        layout, steps = _from_arguments(merge_size, time_steps, split_frames, seconds_per_grid, len(videos))
    else:
        for name, value in {"merge_size": merge_size, "time_steps": time_steps, "split_frames": split_frames}.items():
            if value is not None:
                raise ValueError(f"config settles {name}; leave one of them out")
        layout, steps = _from_config(config, seconds_per_grid, len(videos))
    types, kept, segments = _checked_tokens(token_types, mask, segment_ids, layout)
    pending = {
        IMAGE: _queue(images, IMAGE, [1.0] * len(images), layout, types.size),
        VIDEO: _queue(videos, VIDEO, steps, layout, types.size),
    }

    positions, deltas = np.zeros((3, *types.shape)), np.zeros(len(types))
    for row, row_kept in enumerate(kept):
        tokens = np.flatnonzero(row_kept)
        for sample in np.split(tokens, np.flatnonzero(np.diff(segments[row, tokens])) + 1):
            positions[:, row, sample] = found = _sample_positions(types[row, sample], pending, layout, row)
            deltas[row] = found.max(initial=-1) + 1 - len(sample)
    for kind, left in pending.items():
        if left:
            raise ValueError(
                f"{_GRID_ARGUMENTS[kind]} has {len({each.number for each in left})} more entries than token_types has "
                "tokens for; was the prompt truncated?"
            )
    dtype, largest = (np.float32, 2**24) if layout.fractions else (np.int32, INT32.max)
    if positions.max(initial=0) > largest:
        raise ValueError(
            f"the videos' times lead to position {positions.max():.0f}, which is beyond what {dtype.__name__} counts; "
            f"check {'time_steps' if config is None else 'seconds_per_grid'}"
        )
    return positions.astype(dtype), deltas.astype(dtype)


def _from_arguments(
    merge_size: int | None, time_steps: object, split_frames: bool | None, seconds: object, videos: int
) -> tuple[PromptLayout, Sequence[float]]:
    if seconds is not None:
        raise ValueError("seconds_per_grid needs config, which holds the time scale; without one, pass time_steps")
    layout = PromptLayout(
        merge_size=2 if merge_size is None else static_integer(merge_size, "merge_size", minimum=1),
        split_frames=split_frames is not None and static_bit(split_frames, "split_frames"),
    )
    if time_steps is None:
        return layout, [1.0] * videos
    if layout.split_frames:
        raise ValueError(
            "time_steps has no meaning with split_frames=True, where each frame stands alone; pass one of them"
        )
    return layout, _for_each_video(time_steps, "time_steps", videos)


def _from_config(config: ConfigSource, seconds: object, videos: int) -> tuple[PromptLayout, Sequence[float]]:
    name, layout = read_prompt_layout(config)
    given = () if seconds is None else seconds
    if layout.rate is not None:
        return layout, _for_each_video(given, "seconds_per_grid", videos)
    if on_host(given, "seconds_per_grid").size:
        raise ValueError(f"the positions of {name} do not depend on a video's speed; leave out seconds_per_grid")
    return layout, [1.0] * videos


def _for_each_video(values: object, name: str, videos: int) -> tuple[float, ...]:
    found = static_tuple(on_host(values, name), name, item=static_number, minimum=0)
    if len(found) != videos:
        raise ValueError(f"{name} needs one entry for each of the {videos} videos, got {len(found)}")
    return found


def _checked_tokens(
    token_types: object, mask: object, segment_ids: object, layout: PromptLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    types = host_integers(token_types, "token_types")
    if types.ndim != 2:
        raise ValueError(f"token_types must be [batch, sequence], got shape {types.shape}")

    def beside(value: object, name: str) -> np.ndarray:
        array = np.ones_like(types) if value is None else host_integers(value, name)
        if array.shape != types.shape:
            raise ValueError(f"{name} must have the shape of token_types, {types.shape}, got {array.shape}")
        return array

    kept, segments = beside(mask, "mask"), beside(segment_ids, "segment_ids")
    if not np.isin(kept, (0, 1)).all():
        raise ValueError(f"mask must hold 0 or 1, got {np.unique(kept)[:5]}; pass the ids of samples as segment_ids")
    known = ["text", "image", "video", "audio"][: 2 + layout.video + bool(layout.audio_markers)]
    if not np.isin(found := types[kept == 1], range(len(known))).all():
        raise ValueError(
            f"token_types may be {', '.join(f'{kind} ({name})' for kind, name in enumerate(known))}, got "
            f"{np.unique(found)[:8]}" + "; audio needs the config of a model that has it" * (AUDIO in found)
        )
    return types, kept, segments


class _Clip(NamedTuple):
    """An image, a video, or one frame where they stand alone."""

    number: int  # of its grid
    shape: tuple[int, int, int]  # frames, rows and columns of tokens
    step: float  # from one frame to the next: seconds if the layout has a rate, and otherwise positions


def _queue(grids: np.ndarray, kind: int, steps: Sequence[float], layout: PromptLayout, tokens: int) -> deque[_Clip]:
    name, merged = _GRID_ARGUMENTS[kind], (layout.merged_frames if kind == VIDEO else 1, *[layout.merge_size] * 2)
    shapes, rest = np.divmod(grids, merged)
    if rest.any():
        bad = rest.any(1).argmax()
        raise ValueError(
            f"{name}[{bad}] is {grids[bad].tolist()}, but must have sides that merge_size={layout.merge_size} "
            "divides" + f", and a multiple of {merged[0]} frames" * (merged[0] > 1)
        )
    if (total := shapes[:, 0].sum()) > tokens:
        raise ValueError(f"{name} has {total} frames, but token_types has only {tokens} tokens")
    clips: deque[_Clip] = deque()
    for number, ((frames, rows, columns), step) in enumerate(zip(shapes.tolist(), steps, strict=True)):
        pieces = frames if (layout.split_frames if kind == VIDEO else layout.split_images) else 1
        clips += [_Clip(number, (frames // pieces, rows, columns + layout.newline), step)] * pieces
    return clips


def _sample_positions(
    types: np.ndarray, pending: dict[int, deque[_Clip]], layout: PromptLayout, row: int
) -> np.ndarray:
    """`[3, S]` for one sample without padding. It takes the grids that it uses from `pending`."""
    positions = np.zeros((3, len(types)), np.float32 if layout.fractions else np.float64)
    token, start = 0, positions.dtype.type(0)
    for block in _blocks(types, pending, layout, row):
        end = token + block.shape[1]
        positions[:, token:end] = start + block.astype(positions.dtype)
        # The last token is the furthest on every axis, except in a video with sound, where the models still go by it.
        token, start = end, positions[:, end - 1].max() + 1
    return positions


def _blocks(
    types: np.ndarray, pending: dict[int, deque[_Clip]], layout: PromptLayout, row: int
) -> Iterator[np.ndarray]:
    """The sample in pieces, each with positions from 0: `[3, tokens]`, or `[1, tokens]` where all axes agree."""
    kinds = np.where(types == AUDIO, VIDEO, types)  # A video's tokens and those of its sound come mixed.
    runs = np.split(types, np.flatnonzero(np.diff(kinds)) + 1) if len(types) else []
    with_sound = [VIDEO in run and AUDIO in run for run in runs]
    # For each run and one beyond each end: how many of its neighbours' tokens are markers that share a position.
    markers = [_MARKERS * (sound and layout.audio_markers == "shared") for sound in (False, *with_sound, False)]
    for run, sound, closing, opening in zip(runs, with_sound, markers, markers[2:], strict=False):
        if sound:
            yield _video_with_sound(run, pending[VIDEO], layout, row)
        elif run[0] in (TEXT, AUDIO):
            steps = np.ones(len(run), np.int64)
            steps[0], steps[1:closing], steps[len(run) - opening + 1 :] = 0, 0, 0
            yield np.cumsum(steps)[None]
        else:
            left = len(run)
            while left:  # Images may follow each other with no text between them.
                block = _next_clip(run[0], left, pending[run[0]], layout, row)
                left -= block.shape[1]
                yield block


def _video_with_sound(run: np.ndarray, clips: deque[_Clip], layout: PromptLayout, row: int) -> np.ndarray:
    """Both start together, and each keeps its own time, whatever the order of their tokens."""
    seen = run == VIDEO
    block = np.tile(np.cumsum(~seen) - 1.0, (3, 1))
    block[:, seen] = _next_clip(VIDEO, int(seen.sum()), clips, layout, row, whole=True)
    return block


def _next_clip(
    kind: int, tokens: int, clips: deque[_Clip], layout: PromptLayout, row: int, whole: bool = False
) -> np.ndarray:
    """`[3, size]` for the first of `tokens` tokens, or if `whole`, for all of them."""
    name = _GRID_ARGUMENTS[kind]
    if not clips:
        raise ValueError(
            f"sequence {row} has {tokens} tokens of type {kind} for which {name} has no entry left; check {name} and "
            "the merge size"
        )
    number, shape, step = clips.popleft()
    if math.prod(shape) > tokens or (whole and math.prod(shape) < tokens):
        raise ValueError(
            f"{name}[{number}] makes {' x '.join(map(str, shape))} tokens, but sequence {row} has a run of {tokens}; "
            f"check {name}, the merge size and whether frames stand alone"
        )
    block = np.indices(shape, np.float64).reshape(3, -1)
    block[0] = _times(block[0].astype(np.float32), np.float32(min(step, 2.0**40)), layout, kind)  # It must stay finite.
    return block


def _times(frames: np.ndarray, step: np.float32, layout: PromptLayout, kind: int) -> np.ndarray:
    """In float32 and in each model's order, since the rounding decides which side of an integer a time falls."""
    if layout.audio_markers:
        times = frames * step * np.float32(layout.rate)
    else:
        times = frames * (step * np.float32(layout.rate if layout.rate and kind == VIDEO else 1))
    return times if layout.fractions else np.floor(times)
