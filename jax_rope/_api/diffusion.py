"""Positions of the patches and the text in a diffusion transformer."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from jax_rope._api.host_arrays import host_grids
from jax_rope._base import limits
from jax_rope._base.checks import INT32, static_integer, static_number
from jax_rope._config.keys import Config, ConfigSource
from jax_rope._config.layouts import FRAME, WORD, Grid, GridLayout
from jax_rope._config.positions import read_grid_layout


def diffusion_positions(
    config: ConfigSource,
    grids: ArrayLike | Sequence[Sequence[int]],
    *,
    text_tokens: int = 0,
    fps: float | None = None,
) -> np.ndarray:
    """The position of every token that a diffusion transformer's attention sees, for `Rope.from_config(config)`.

    The tokens are in the model's own order, with its text and any padding that it adds. Text that does not turn gets 0.
    This is data preparation: it runs on the host, with sizes that are not traced.

    Args:
        config: A diffusers transformer's, as for `Rope.from_config`.
        grids: `(frames, rows, columns)` in patches: the image or video that is being made, then any references, in the
            pipeline's order. An image has 1 frame.
        text_tokens: How many tokens of text share the attention with the patches, before any that the model adds.
        fps: The video's frame rate, for Cosmos, where the pipeline passes one to the model.

    Returns:
        `[A, 1, S]`: int32, or float32 where the model's positions have fractions.

    Raises:
        ValueError: The class has not been checked, it has no use for an argument, or a size is past its limits.

    Example:
        ```python
        positions = diffusion_positions({"_class_name": "FluxTransformer2DModel"}, [(1, 2, 2)], text_tokens=1)
        positions[:, 0]  # [[0, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0, 0, 1, 0, 1]]
        ```
    """
    name, layout, keys = read_grid_layout(config)
    sizes = _checked_grids(name, layout, grids)
    words = static_integer(text_tokens, "text_tokens")
    if words and not layout.text:
        raise ValueError(f"{name} reads text by cross-attention, which has no RoPE; leave out text_tokens")
    if fps is not None and layout.fps is None:
        raise ValueError(f"the positions of {name} do not depend on fps; leave it out")
    words = layout.padded_text(words)
    if (total := words + sum(map(layout.padded_grid, sizes))) > limits.MAX_TOKENS:
        raise ValueError(
            f"grids and text_tokens make {total} tokens, and the limit is {limits.MAX_TOKENS}; give the grids in "
            "patches, not in pixels"
        )

    text = np.zeros((WORD + 1, words), np.int64)
    text[list(layout.text_axes)] = layout.text_start(sizes) + np.arange(words)
    blocks = [_patches(keys, layout, sizes, number, words) for number in range(len(sizes))]
    positions = np.concatenate([text, *blocks] if layout.text == "first" else [*blocks, text], axis=1)
    _check_table(keys, layout, positions)
    if fps is not None and layout.fps:
        positions = positions.astype(np.float64)
        positions[FRAME] *= layout.fps / static_number(fps, "fps", minimum=1e-3)
    if positions.max() > INT32.max:
        raise ValueError(f"the config and grids lead to position {positions.max()}, which is beyond int32")
    return positions[list(layout.axes), None].astype(np.float32 if positions.dtype.kind == "f" else np.int32)


def _checked_grids(name: str | None, layout: GridLayout, grids: object) -> list[Grid]:
    array = host_grids(grids, "grids")
    if not 1 <= len(array) <= 1 + layout.references:
        most = f"and at most {layout.references} more for references" if layout.references else "and no references"
        raise ValueError(f"grids has {len(array)} entries, but {name} takes one for what is being made, {most}")
    if not layout.video and (frames := array[:, FRAME]).max() > 1:
        raise ValueError(
            f"grids[{frames.argmax()}] has {frames.max()} frames, but {name} takes images; give (1, rows, columns)"
        )
    return [Grid(*grid) for grid in array.tolist()]


def _patches(config: Config, layout: GridLayout, grids: list[Grid], number: int, words: int) -> np.ndarray:
    """One grid's tokens along all four axes, and then its padding."""
    starts, lines = layout.origin(number, grids, words), layout.lines(config, grids[number])
    mesh = np.meshgrid(*(start + line for start, line in zip(starts, lines, strict=True)), indexing="ij", copy=False)
    block = np.stack(mesh).reshape(3, -1)
    return np.pad(block, ((0, 1), (0, layout.padded_grid(grids[number]) - block.shape[1])))


def _check_table(config: Config, layout: GridLayout, positions: np.ndarray) -> None:
    """The model's own code stops at the end of its tables, so a position past them is most likely a slip."""
    key = layout.table_key
    if key not in config:
        return
    for axis, line, length in zip(("first", "row", "column"), positions, layout.table(config, key), strict=False):
        if line.max() >= length:
            raise ValueError(
                f"grids and text_tokens reach {line.max()} on the {axis} axis, but the config's {key} allows {length} "
                f"positions; give the grids in patches, or raise {key} to go past what the model was built for"
            )
