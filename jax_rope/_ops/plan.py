"""The one description that every rotation is reduced to.

After any `vmap` dimensions, every operand has six: `[A, *rows, I, last]`.

- A is the position axis. It has size 1 in all but positions and tables.
- The three rows are batch, sequence and heads in the caller's order, so no layout needs a transpose.
- I counts the heads inside one group of a packed projection, where the heads row counts groups. Otherwise it is 1.
  A table that is read at positions keeps its rows there.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

RANK = 6
POSITION_AXIS = -6
FIRST_ROW = -5


class Angles(NamedTuple):
    """Either positions and frequencies, or tables and perhaps the positions to read them at."""

    positions: Any = None
    """None means the index along the sequence."""
    offset: Any = None
    frequencies: Any = None
    cos: Any = None
    sin: Any = None


@dataclasses.dataclass(frozen=True)
class Turn:
    """Which channels pair up, and how `Angles` are read."""

    dim: int
    half: int
    """The distance from a channel to its partner: dim / 2, less with blocks, and 1 when interleaved."""
    back: bool
    axes: tuple[int, ...] | None
    scale: float
    seq_axis: int
    head_axis: int
    transposed: bool = False
    per_channel: bool = False
    lookup: bool = False

    def start(self, width: int) -> int:
        return width - self.dim if self.back else 0


class Norm(NamedTuple):
    eps: float
    weight_offset: float


@dataclasses.dataclass(frozen=True)
class Stream:
    """A run of heads that becomes one result. An array is one stream, and a packed projection is three."""

    heads: int = 1
    turns: bool = True
    norm: Norm | None = None


Form = tuple[int, ...]
"""How a caller's array is shaped: for each of its dimensions, how many canonical ones it spans."""


class Forms(NamedTuple):
    array: Form
    stream: Form
    cache: Form = ()


class StreamSides(NamedTuple):
    weight: Any = None
    cache_index: Any = None
    cache_scale: Any = None


def compute_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def has_norm(streams: tuple[Stream, ...]) -> bool:
    return any(stream.norm for stream in streams)
