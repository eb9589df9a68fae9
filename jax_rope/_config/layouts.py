"""Where a model puts its tokens: `GridLayout` for a diffusion transformer, and `PromptLayout` for M-RoPE."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_rope._config.keys import Config, count

FRAME, ROW, COLUMN, WORD = range(4)  # Only Flux 2 has the last axis.


class Grid(NamedTuple):
    frames: int
    rows: int
    columns: int


Grids = Sequence[Grid]
Lines = list[np.ndarray]  # the positions of a grid's frames, of its rows and of its columns


def counted(config: Config, grid: Grid) -> Lines:
    return [np.arange(size) for size in grid]


@dataclass(frozen=True, kw_only=True)
class GridLayout:
    axes: tuple[int, ...] = (FRAME, ROW, COLUMN)
    video: bool = False  # whether a grid may have several frames
    references: int = 0  # how many grids may follow the first
    lines: Callable[[Config, Grid], Lines] = counted
    # From a grid's number, all the grids and the length of the text to what is added to its frames, rows and columns.
    origin: Callable[[int, Grids, int], tuple[int, int, int]] = lambda number, grids, text: (number, 0, 0)
    fps: float | None = None  # the rate at which frames are 1 apart, if the class takes a rate

    text: Literal["first", "last"] | None = None  # None: it is read by cross-attention, without RoPE
    text_axes: tuple[int, ...] = ()  # those along which it counts; it is at 0 on the others
    text_start: Callable[[Grids], int] = lambda grids: 0

    # How many tokens the text and a grid have with those that the model adds. The text's count on; a grid's are at 0.
    padded_text: Callable[[int], int] = lambda tokens: tokens
    padded_grid: Callable[[Grid], int] = lambda grid: grid.frames * grid.rows * grid.columns

    # The key that sizes the model's own tables, and where the config has it, their length along each axis.
    table_key: str = ""
    table: Callable[[Config, str], Sequence[int]] = lambda config, key: [config.require(key, count)] * 3
    adapt: Callable[[Config, "GridLayout"], "GridLayout"] = lambda config, layout: layout  # to switches in the config

    def but(self, **fields: Any) -> "GridLayout":
        return replace(self, **fields)


@dataclass(frozen=True, kw_only=True)
class PromptLayout:
    merge_size: int = 2  # the side of the square of patches that becomes one token
    merged_frames: int = 1  # how many frames of a video's grid become one
    rate: float | None = None  # positions for each second of video. None: frames are 1 apart
    keys: Mapping[str, str] = field(default_factory=dict)  # where the config may state those three

    video: bool = True
    split_frames: bool = False  # each frame of a video stands alone, as an image does
    split_images: bool = False  # so does each frame of an image's grid
    newline: bool = False  # each row of tokens ends in one more
    fractions: bool = False  # times are not rounded down
    # Whether the two markers at each end of a video with sound count on or share a position. None: it has no audio.
    audio_markers: Literal["counted", "shared"] | None = None

    def but(self, **fields: Any) -> "PromptLayout":
        return replace(self, **fields)
