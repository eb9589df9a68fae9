"""What every rotation is reduced to: a `Rotation` that all arrays share, and a `Plan` for each part.

They are pytrees whose leaves are the operands, so a new operand or option is a new field here. `wire.py` passes
each to the kernels under its own name.

After any `vmap` dimensions, every operand but a cache has six: `[A, *rows, I, last]`.

- A is the position axis. It has size 1 in all but positions, tables, and a matmul's weight, which keeps E there.
- The three rows are batch, sequence and heads in the caller's order, so no layout needs a transpose.
- I counts the heads inside one group of a packed projection, where the heads row counts groups. Otherwise it is 1.
  A table that is read at positions keeps its rows there.
"""

import dataclasses
from typing import Any, Literal, TypeVar, dataclass_transform

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rope._jax.operands import Operands, Part

T = TypeVar("T")

RANK = 6
POSITION_AXIS = -6
FIRST_ROW = -5
INNER = -2

Form = tuple[tuple[int, ...], ...]
"""How a caller's array is shaped: for each of its dimensions, the canonical ones that it spans."""
SpanEnd = Literal["front", "back"]


def static(*, default: object = dataclasses.MISSING) -> Any:
    """Marks a field that is known at compile time, and so is no leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


def unsent(*, default: object = dataclasses.MISSING, leaf: bool = False) -> Any:
    """Marks a field that no kernel gets under its own name. It is static, unless it is a `leaf`."""
    return dataclasses.field(default=default, metadata={"static": not leaf, "unsent": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static, unsent))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))


@pytree
class Rotation:
    """Which channels pair up, and their angles: from positions and frequencies, or from tables."""

    positions: Array | None = None
    """None means the index along the sequence."""
    offset: Array | None = None
    frequencies: Array | None = None
    cos: Array | None = None
    sin: Array | None = None
    column_cos: Array | None = None
    column_sin: Array | None = None

    dim: int = static()
    pair_distance: int = static()
    """From a channel to its partner: dim / 2, less with blocks, and 1 when interleaved."""
    sequence_axis: int = unsent()
    head_axis: int = unsent()
    axes: tuple[int, ...] | None = unsent(default=None)
    scale: float = static(default=1.0)
    transposed: bool = static(default=False)
    per_channel: bool = static(default=False)
    lookup: bool = static(default=False)
    """Whether the tables have rows, to be read at the positions."""
    holds_angles: bool = static(default=False)
    """Whether `cos` is an `AngleTable`. There is then no `sin`."""
    grid_width: int | None = static(default=None)
    """With `column_cos` and `column_sin`, as in `GridTables`."""
    table_form: Form | None = unsent(default=None)

    @property
    def counts_tokens(self) -> bool:
        """Whether the index along the sequence stands in for positions."""
        return self.positions is None and (self.lookup or self.frequencies is not None)


@pytree
class Norm:
    weight: Array | None = None
    bias: Array | None = None

    eps: float = static()
    weight_offset: float = static()
    centered: bool = static(default=False)
    all_heads: bool = static(default=False)
    after_rope: bool = static(default=False)
    width: int | None = static(default=None)
    """If it covers only the channels before the span, how many they are."""
    mapped_axes: tuple[str, ...] = unsent(default=())
    """The axes of `shard_map` that split the heads, over which its means are averaged."""


@pytree
class CacheWrite:
    index: Array
    layer: Array | None
    fixed_scale: Array | None

    layout: tuple[str, ...] = unsent()
    """The cache's dimensions after those of `vmap`, such as `("p", "s", "h2", "d")`."""
    consecutive: bool = static()
    """Whether the index is that of a sequence's first token."""
    values: int = unsent()
    """Which of the part's buffers the cache is."""
    scales: int | None = unsent()
    """Which of them takes a scale for each head, if one does."""
    member: int = static(default=0)
    """The index along `2`."""


@pytree
class Matmul:
    """Computes an input as `x @ weight + bias`."""

    weight: Array
    bias: Array | None = None


@pytree
class HeadSlice:
    """A run of one input's inner heads, and what is done to them. A packed projection has one each for q, k and v."""

    multiplier: Array | None = None
    moments: Array | None = unsent(default=None, leaf=True)
    """Those of a norm over all heads, worked out beforehand where a mesh may split them."""
    cache: CacheWrite | None = unsent(default=None, leaf=True)

    input: int = unsent(default=0)
    output: int = unsent(default=0)
    """Slices that have the same one are joined along the sequence. It means nothing beside a cache."""
    heads: int = static(default=1)
    first_head: int = unsent(default=0)
    head_step: int = unsent(default=1)
    channels: tuple[int, int] | None = unsent(default=None)
    """The first and the end, if it takes only some of each head's."""
    span: SpanEnd | None = unsent(default=None)
    """Where the channels that turn are, if any do."""
    norm: int | None = unsent(default=None)
    """Which of the plan's. Slices that share one add to the same gradients."""
    constant_multiplier: float = static(default=1.0)


@pytree
class Plan:
    """How a part's inputs become its results."""

    slices: tuple[HeadSlice, ...]
    norms: tuple[Norm, ...] = ()
    matmuls: tuple[Matmul, ...] = ()
    """If given, one for each input. `input_forms` are then those of the weights."""

    input_forms: tuple[Form, ...] = static()
    output_form: Form = static()
    lengths: tuple[int, ...] | None = static(default=None)
    """Where inputs are joined along the sequence, the length of each."""
    saves_products: bool = static(default=False)
    """Whether the matmuls' products are a result too, for the backward pass."""

    @property
    def only_copies(self) -> bool:
        """Whether its one result is its one input."""
        first = self.slices[0]
        return (
            len(self.slices) == 1
            and not self.norms
            and first.span is None
            and first.multiplier is None
            and first.constant_multiplier == 1
        )

    def norm_of(self, piece: HeadSlice) -> Norm | None:
        return None if piece.norm is None else self.norms[piece.norm]

    def slices_from(self, number: int) -> list[HeadSlice]:
        return [piece for piece in self.slices if piece.input == number]

    @property
    def outputs(self) -> list[list[HeadSlice]]:
        """For each result that is no cache, the slices that fill it."""
        fresh = [piece for piece in self.slices if piece.cache is None]
        numbers = sorted({piece.output for piece in fresh})
        return [[piece for piece in fresh if piece.output == number] for number in numbers]


Inputs = tuple[Array, ...]
RotatePart = Part[Inputs, Plan]
RotateOperands = Operands[Rotation, Inputs, Plan]


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
