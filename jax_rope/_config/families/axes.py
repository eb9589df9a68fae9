"""How families share their pairs out among position axes. Most functions here are an `Arrangement`.

Text models take (time, height, width) positions, and vision towers (row, column).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from jax_rope._base.checks import shown, static_integer
from jax_rope._base.pairs import DEFAULT_THETA, axial_frequencies, interleaved_axes
from jax_rope._config.family import LayerConfig
from jax_rope._config.keys import list_of
from jax_rope._specs.rope import Rope


def read_sections(layer: LayerConfig, dim: int | None) -> Sequence[int]:
    """Each axis's count of pairs. They must fill `dim`, if that is given."""
    sections = layer.read("mrope_section", list_of(static_integer), layer.family.sections)
    if len(sections) != 3:
        raise ValueError(f"the config's mrope_section must have 3 entries, got {shown(sections)}")
    if dim and 2 * sum(sections) != dim:
        raise ValueError(
            f"mrope_section {list(sections)} must add up to {dim // 2}, half the rotary width; check the "
            "config's mrope_section, head_dim and partial_rotary_factor"
        )
    return sections


def reversed_turn(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return Rope(dim, theta, frequencies=[-frequency for frequency in axial_frequencies([dim // 2], theta)])


def chunked(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return Rope.multimodal(dim, read_sections(layer, dim), theta=theta)


def interleaved(layer: LayerConfig, dim: int, theta: float) -> Rope:
    # The sections only bound the height's and the width's share, so they need not add up.
    return Rope(dim, theta, axes=interleaved_axes(read_sections(layer, None), dim // 2))


def height_and_width_then_time(layer: LayerConfig, dim: int, theta: float) -> Rope:
    height, width, time = read_sections(layer, dim)
    if height != width:
        raise ValueError(f"the config's mrope_section must start with two equal counts, got {height} and {width}")
    return Rope(dim, theta, axes=(1, 2) * height + (0,) * time)


def alternating(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return Rope(dim, theta, axes=(0, 1) * _pairs_per_axis(dim))


def rows_then_columns(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return Rope.axial([2 * _pairs_per_axis(dim)] * 2, theta=theta)


def columns_then_rows(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return replace(rows_then_columns(layer, dim, theta), axes=(1,) * (dim // 4) + (0,) * (dim // 4))


def column_block_then_row_block(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return replace(columns_then_rows(layer, dim, theta), blocks=2)


def row_and_column_in_turn(layer: LayerConfig, dim: int, theta: float) -> Rope:
    each_twice = [frequency for frequency in axial_frequencies([_pairs_per_axis(dim)], theta) for _ in range(2)]
    return Rope(dim, axes=(0, 1) * (dim // 4), frequencies=each_twice)


def column_and_row_in_turn(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return replace(row_and_column_in_turn(layer, dim, theta), axes=(1, 0) * (dim // 4))


def even_rows_then_odd_columns(layer: LayerConfig, dim: int, theta: float) -> Rope:
    frequencies = axial_frequencies([dim // 2], theta)
    return replace(rows_then_columns(layer, dim, DEFAULT_THETA), frequencies=frequencies[0::2] + frequencies[1::2])


def rows_then_columns_in_whole_turns(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return rescaled([2 * _pairs_per_axis(dim)] * 2, [theta] * 2, [math.tau] * 2)


def rescaled(widths: Sequence[int], thetas: Sequence[float], speeds: Sequence[float]) -> Rope:
    """An axial rope in which each axis has a theta of its own, and a factor on its frequencies."""
    axes = zip(widths, thetas, speeds, strict=True)
    frequencies = [speed * each for width, theta, speed in axes for each in axial_frequencies([width // 2], theta)]
    return replace(Rope.axial(widths), frequencies=frequencies)


def _pairs_per_axis(dim: int) -> int:
    if dim % 4:
        raise ValueError(f"two position axes need a rotary width that 4 divides, but the config gives {dim}")
    return dim // 4
