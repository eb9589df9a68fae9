"""How families share their pairs out among position axes. Each returns fields of `Rope`.

Text models take (time, height, width) positions, and vision towers (row, column).
"""

import math
from collections.abc import Sequence

from jax_rope._base.pairs import DEFAULT_THETA, axial_frequencies, chunked_axes, interleaved_axes
from jax_rope._config._family import Fields


def reversed_turn(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    return {"frequencies": tuple(-frequency for frequency in _frequencies(dim, theta))}


def chunked(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    _check_sections(dim, sections)
    return {"axes": chunked_axes(sections)}


def interleaved(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    # The sections only bound the height's and the width's share, so they need not add up.
    return {"axes": interleaved_axes(sections, dim // 2)}


def height_and_width_then_time(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    _check_sections(dim, sections)
    height, width, time = sections
    if height != width:
        raise ValueError(f"the config's mrope_section must start with two equal counts, got {sections}")
    return {"axes": (1, 2) * height + (0,) * time}


def alternating(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    return {"axes": (0, 1) * _pairs_per_axis(dim)}


def rows_then_columns(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    pairs = _pairs_per_axis(dim)
    return {"axes": (0,) * pairs + (1,) * pairs, "frequencies": _frequencies(dim // 2, theta) * 2}


def columns_then_rows(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    pairs = _pairs_per_axis(dim)
    return rows_then_columns(dim, theta, sections) | {"axes": (1,) * pairs + (0,) * pairs}


def column_block_then_row_block(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    return columns_then_rows(dim, theta, sections) | {"blocks": 2}


def column_and_row_in_turn(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    frequencies = tuple(frequency for frequency in _frequencies(dim // 2, theta) for _ in range(2))
    return {"axes": (1, 0) * _pairs_per_axis(dim), "frequencies": frequencies, "theta": DEFAULT_THETA}


def row_and_column_in_turn(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    return column_and_row_in_turn(dim, theta, sections) | alternating(dim, theta, sections)


def even_rows_then_odd_columns(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    frequencies = _frequencies(dim, theta)
    fields = rows_then_columns(dim, theta, sections)
    return fields | {"frequencies": frequencies[0::2] + frequencies[1::2], "theta": DEFAULT_THETA}


def rows_then_columns_in_turns(dim: int, theta: float, sections: Sequence[int]) -> Fields:
    frequencies = tuple(math.tau * frequency for frequency in _frequencies(dim // 2, theta)) * 2
    return rows_then_columns(dim, theta, sections) | {"frequencies": frequencies, "theta": DEFAULT_THETA}


def _frequencies(dim: int, theta: float) -> tuple[float, ...]:
    return axial_frequencies([dim // 2], theta)


def _pairs_per_axis(dim: int) -> int:
    if dim % 4:
        raise ValueError(f"two position axes need a rotary width that 4 divides, but the config gives {dim}")
    return dim // 4


def _check_sections(dim: int, sections: Sequence[int]) -> None:
    if 2 * sum(sections) != dim:
        raise ValueError(
            f"mrope_section {list(sections)} must add up to {dim // 2}, half the rotary width; check the "
            "config's mrope_section, head_dim and partial_rotary_factor"
        )
