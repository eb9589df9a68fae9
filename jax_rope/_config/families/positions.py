"""The layouts of tokens that the rows name. `tools/record_pipelines.py` and `record_prompts.py` check them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jax_rope._base.checks import shown, static_integer
from jax_rope._base.limits import MAX_REFERENCES, MAX_TOKENS
from jax_rope._config.keys import Config, count, hashable, list_of
from jax_rope._config.layouts import COLUMN, FRAME, ROW, WORD, Grid, GridLayout, Grids, Lines, PromptLayout, counted


def _sizes(config: Config, key: str, default: tuple[int, ...] = (1, 1, 1)) -> tuple[int, ...]:
    found = config.read(key, list_of(_size), default)
    if len(found) != len(default):
        raise ValueError(f"the config's {key} must have {len(default)} entries, got {shown(found)}")
    return found


def _size(value: object, name: str) -> int:
    return static_integer(value, name, minimum=1, maximum=MAX_TOKENS)


def _centred(config: Config, grid: Grid) -> Lines:
    return [np.arange(grid.frames), *(np.arange(size) - (size + 1) // 2 for size in grid[1:])]


def _past_centred(grids: Grids) -> int:
    return max(max(grid.rows, grid.columns) // 2 for grid in grids)


def _skipping(config: Config, grid: Grid) -> Lines:
    """ChronoEdit treats a pair of frames as the ends of a longer video."""
    frames, *sides = counted(config, grid)
    return [frames * (config.read("rope_temporal_skip_len", _size, 8) - 1) if grid.frames == 2 else frames, *sides]


def _stretched(config: Config, grid: Grid) -> Lines:
    """CogView4 spreads each side over its table."""
    lengths = _sizes(config, "rope_axes_dim", (256, 256))
    return [np.arange(1), *(np.arange(size) * length // size for size, length in zip(grid[1:], lengths, strict=True))]


def _fitted(training_size: Callable[[Config], tuple[int, int]]) -> Callable[[Config, Grid], Lines]:
    """The grid keeps its aspect ratio, and is centred in the latent that the model was trained on."""

    def lines(config: Config, grid: Grid) -> Lines:
        (frames, rows, columns), patch = grid, config.read("patch_size", count, 2)
        height, width = (max(side // patch, 1) for side in training_size(config))
        tall = rows / columns > height / width
        lengths = (height, round(height / rows * columns)) if tall else (round(width / columns * rows), width)
        found: Lines = [np.arange(frames)]
        for size, room, length in zip(grid[1:], (height, width), lengths, strict=True):
            start = round((room - length) / 2)
            # As in diffusers, it is the end that shrinks by a patch's share, not its distance from the start.
            found.append(np.linspace(start, (start + length) * (size - 1) / size, size))
        return found

    return lines


def _sample_size(config: Config) -> tuple[int, int]:
    return config.read("sample_height", _size, 60), config.read("sample_width", _size, 90)


def _longcat_origin(number: int, grids: Grids, text: int) -> tuple[int, int, int]:
    start = text if len(grids) > 1 else 512  # Only its pipeline for editing asks how long the text is.
    return number + 1, start, start


def _padded_to_32(tokens: int) -> int:
    return tokens + -tokens % 32


def _cosmos_table(config: Config, key: str) -> Sequence[int]:
    patches = zip(_sizes(config, key), _sizes(config, "patch_size", (1, 2, 2)), strict=True)
    return [max(size // patch for size, patch in patches)] * 3


def _given(key: str, value: object = ..., /, **fields: object) -> Callable[[Config, GridLayout], GridLayout]:
    """Replaces these fields where the config has the key: with this value, or with any."""
    return lambda config, layout: (
        layout.but(**fields) if key in config and value in (..., hashable(config.peek(key))) else layout
    )


def _hidream(config: Config, layout: GridLayout) -> GridLayout:
    longest = math.prod(_sizes(config, "max_resolution", (128, 128))) // config.read("patch_size", count, 2) ** 2

    def padded(grid: Grid) -> int:
        if grid.rows == grid.columns:
            return grid.rows * grid.columns
        if grid.rows * grid.columns > longest:
            raise ValueError(f"grids[0] is not square, so by the config's max_resolution it may have {longest} patches")
        return longest

    return layout.but(padded_grid=padded)


def _not_omni(config: Config, layout: GridLayout) -> GridLayout:
    if "siglip_feat_dim" in config:
        raise ValueError("the config's siglip_feat_dim marks Z-Image Omni, whose positions have not been checked")
    return layout


def _flat_unless_refiner(config: Config, layout: GridLayout) -> GridLayout:
    has_frames = len(config.read("rope_axes_dim", list_of(count), ())) == 3
    return layout if has_frames else layout.but(axes=(ROW, COLUMN), video=False)


# Images.
FLUX = GridLayout(text="first")
KONTEXT = FLUX.but(references=1)
FIBO = FLUX.but(references=MAX_REFERENCES)
# A ControlNet for several kinds of control puts a token for the kind before the text.
FLUX_CONTROL = FLUX.but(adapt=_given("num_mode", padded_text=lambda tokens: tokens + 1))
FLUX2 = FIBO.but(axes=(FRAME, ROW, COLUMN, WORD), text_axes=(WORD,), origin=lambda number, *_: (10 * number, 0, 0))
OVIS = FLUX.but(text_axes=(ROW, COLUMN))
LONGCAT = OVIS.but(references=1, origin=_longcat_origin)
HIDREAM = GridLayout(text="last", adapt=_hidream)
QWEN = FIBO.but(video=True, lines=_centred, text_axes=(FRAME, ROW, COLUMN), text_start=_past_centred)
QWEN_OR_LAYERED = QWEN.but(
    adapt=_given(  # Layered's last grid is the image to take apart.
        "use_layer3d_rope",
        True,
        video=False,
        origin=lambda number, grids, text: (number if number < len(grids) - 1 else -1, 0, 0),
        text_start=lambda grids: max(_past_centred(grids), len(grids) - 1),
    )
)
NUCLEUS = QWEN.but(text="last", references=0)
LUMINA = FLUX.but(
    text_axes=(FRAME,), origin=lambda number, grids, text: (text, 0, 0), table_key="axes_lens", table=_sizes
)
Z_IMAGE = LUMINA.but(
    video=True,
    text="last",
    text_start=lambda grids: 1,
    origin=lambda number, grids, text: (text + 1, 0, 0),
    padded_text=_padded_to_32,
    padded_grid=lambda grid: _padded_to_32(math.prod(grid)),
    adapt=_not_omni,
)
FLAT = FLUX.but(axes=(ROW, COLUMN))
COGVIEW = FLAT.but(lines=_stretched)
HUNYUAN_DIT = GridLayout(axes=(ROW, COLUMN), lines=_fitted(lambda config: (64, 64)))

# Videos, and images that are laid out as their frames.
VIDEO = GridLayout(video=True)
WAN = VIDEO.but(table_key="rope_max_seq_len")
CHRONO = WAN.but(lines=_skipping)
COSMOS = VIDEO.but(fps=24, table_key="max_size", table=_cosmos_table)
HUNYUAN = VIDEO.but(text="last")
HUNYUAN_IMAGE = HUNYUAN.but(adapt=_flat_unless_refiner)
JOY_PLUS = HUNYUAN.but(
    references=MAX_REFERENCES, origin=lambda number, grids, text: (sum(grid.frames for grid in grids[:number]), 0, 0)
)
JOY = JOY_PLUS.but(
    adapt=_given(
        "rope_type",
        "mrope",
        text_axes=(FRAME, ROW, COLUMN),
        text_start=lambda grids: max(sum(grid.frames for grid in grids), *grids[0][1:]),
    )
)
CONSIS = VIDEO.but(text="first", lines=_fitted(_sample_size))
COGVIDEO = CONSIS.but(adapt=_given("patch_size_t", lines=counted))  # That key marks version 1.5.
EASY_ANIMATE = CONSIS.but(lines=_fitted(lambda config: (60, 90)))

# Prompts.
_MERGE = {"merge_size": "vision_config.spatial_merge_size"}
_OMNI_RATE = {"rate": "position_id_per_seconds"}
QWEN2_VL = PromptLayout(keys=_MERGE)
QWEN2_5_VL = PromptLayout(rate=4, keys=_MERGE | {"rate": "vision_config.tokens_per_second"})
QWEN3_VL = QWEN2_VL.but(split_frames=True)
ERNIE_VL = PromptLayout(merged_frames=2, keys=_MERGE | {"merged_frames": "vision_config.temporal_merge_size"})
HY_VL = QWEN3_VL.but(split_images=True, newline=True)
GLM_IMAGE = PromptLayout(merge_size=1, video=False)
QWEN2_5_OMNI = PromptLayout(rate=25, keys=_MERGE | _OMNI_RATE, audio_markers="shared")
QWEN3_OMNI = QWEN2_5_OMNI.but(fractions=True, audio_markers="counted")
QWEN2_5_TALKER = QWEN2_5_OMNI.but(keys={"merge_size": "spatial_merge_size"} | _OMNI_RATE)
QWEN3_TALKER = QWEN3_OMNI.but(keys=QWEN2_5_TALKER.keys)
