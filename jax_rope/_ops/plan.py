"""What every call is reduced to: a `Rotation` that all parts share, and a `PartPlan` for each part.

They are pytrees whose leaves are the operands, so a new operand or option is a new field here. `call_builder.py` passes
each to the kernels under its field's name, which stored programs hold: only an `unsent` field may be renamed.

The words used throughout the package:

- A *part* is a set of inputs and what is done to them, such as q alone, or one packed array. See `_jax/operands.py`.
- A *packed* array holds q, k and v together, as *groups* that each have some heads of all three.
- A *slice* is a run of one input's heads in each group, such as k's heads in a packed array.
- A *joined* sequence is several inputs, such as text and image, concatenated along the sequence.
- A *type* is JAX's abstract value of an array, and a *reference* is an operation written in plain `jax.numpy`.
- The *span* is the channels of a head that rotate.
- The *canonical shape* is that of every operand but a cache: `[*vmap, A, *layout, I, last]`. A counts the position
  axes, and is 1 in all but positions, tables and a matmul's weight, which has E there. The three layout dimensions are
  batch, sequence and groups in the caller's order, so that no layout needs a transpose. I counts the heads in a group:
  1 unless the array is packed, and the rows of a table that is read at positions.

To add an operand, follow `q_multiplier`:

1. Take it in `_api/`. `_canonical/arguments.py` checks and shapes it, and `qkv_planner.py` hands it to its slice.
2. Declare it here, as `HeadSlice.multiplier` is, and say what it does in `rotation/reference.py`. As a leaf it is
   batched, sharded and sent to the kernels.
3. Give it a `View` in `lib/plan/job.h`, and a row in `lib/plan/fields.h`, by which it is read, checked and strided.
4. Use it in `lib/cpu/forward.h`, `lib/cpu/backward.h` and `lib/cuda/general.cu`.
5. Decide its derivative. A leaf of `Rotation` gets the reference's, and one of `SliceNorm` needs partial sums from the
   backward kernels. The rules take any other leaf for a constant, so it must refuse a tangent.
6. Test and store it, in `checks.py`, `sampling.py` and `export_programs.py` of `tests/support/`.

It is then right on every platform and in every op. To make it fast on a GPU, handle it in the tiled kernels and add it
to `kAccepted` in `lib/plan/rotate/choose_kernel.cc`. For the fused projection, add a step to its epilogue, and list it
in `lib/plan/project/plan.cc` and `projection/accepted.py`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, dataclass_transform

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rope._base.fields import STATIC
from jax_rope._jax.operands import Operands, Part, T

# Of the canonical shape: its rank without `vmap`, and where A, the layout dimensions and I are.
RANK, POSITION_AXIS, LAYOUT_START, IN_GROUP = 6, -6, -5, -2

DimMap = tuple[tuple[int, ...], ...]
"""For each dimension of a caller's array, the canonical dimensions that it holds."""
SpanEnd = Literal["front", "back"]


def static(*, default: object = dataclasses.MISSING) -> Any:
    """Marks a field that is known at compile time, and so is no leaf."""
    return dataclasses.field(default=default, metadata=STATIC)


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
    """None means the default positions, 0 to S - 1."""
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
    """Which of the layout dimensions these two are, counted from the end."""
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
    table_map: DimMap | None = unsent(default=None)

    @property
    def batch_axis(self) -> int:
        return next(axis for axis in range(LAYOUT_START, IN_GROUP) if axis not in (self.sequence_axis, self.head_axis))

    @property
    def uses_default_positions(self) -> bool:
        return self.positions is None and (self.lookup or self.frequencies is not None)


@pytree
class SliceNorm:
    """An `RMSNorm` or, if `centered`, a `LayerNorm`."""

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
    """The axes of `shard_map` that shard the heads, over which its means are averaged."""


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
    """Which of them holds its scales, if it is `Quantized`."""
    member: int = static(default=0)
    """Where one cache holds both k and v, 0 for k and 1 for v."""


@pytree
class Matmul:
    """Computes an input as `x @ weight + bias`."""

    weight: Array
    bias: Array | None = None


@pytree
class HeadSlice:
    """Which heads a slice takes, and what is done to them."""

    multiplier: Array | None = None
    moments: Array | None = unsent(default=None, leaf=True)
    """The statistics of a norm over all heads, computed beforehand where a mesh may shard the heads."""
    cache: CacheWrite | None = unsent(default=None, leaf=True)

    input: int = unsent(default=0)
    output: int = unsent(default=0)
    """Slices that have the same output form a joined sequence. It is ignored where there is a cache."""
    heads: int = static(default=1)
    first_head: int = unsent(default=0)
    head_step: int = unsent(default=1)
    channels: tuple[int, int] | None = unsent(default=None)
    """Start and stop, if it takes only some channels of each head."""
    span: SpanEnd | None = unsent(default=None)
    """None if it does not rotate."""
    norm: int | None = unsent(default=None)
    """An index into `PartPlan.norms`. Slices that share a norm add to the same gradients."""
    constant_multiplier: float = static(default=1.0)


@pytree
class PartPlan:
    """How a part's inputs become its results."""

    slices: tuple[HeadSlice, ...]
    norms: tuple[SliceNorm, ...] = ()
    matmuls: tuple[Matmul, ...] = ()
    """If given, one for each input. `input_maps` are then those of the weights."""
    input_norm: SliceNorm | None = None
    """Of x, before the matmuls. Its weight has E last."""

    input_maps: tuple[DimMap, ...] = static()
    output_map: DimMap = static()
    lengths: tuple[int, ...] | None = static(default=None)
    """In a joined sequence, the length of each input."""
    saves_products: bool = static(default=False)
    """Whether the matmuls' products are a result too, for the backward pass."""

    @property
    def is_identity(self) -> bool:
        """Whether its one result is its one input."""
        first = self.slices[0]
        multiplies = first.multiplier is not None or first.constant_multiplier != 1
        return len(self.slices) == 1 and not (self.norms or first.span or first.cache or multiplies)

    def norm_of(self, slice_: HeadSlice) -> SliceNorm | None:
        return None if slice_.norm is None else self.norms[slice_.norm]

    def slices_from(self, number: int) -> list[HeadSlice]:
        return [slice_ for slice_ in self.slices if slice_.input == number]

    @property
    def outputs(self) -> list[list[HeadSlice]]:
        """For each result that is not a cache, the slices that fill it."""
        uncached = [slice_ for slice_ in self.slices if slice_.cache is None]
        numbers = sorted({slice_.output for slice_ in uncached})
        return [[slice_ for slice_ in uncached if slice_.output == number] for number in numbers]


Inputs = tuple[Array, ...]
RotatePart = Part[Inputs, PartPlan]
RotateOperands = Operands[Rotation, Inputs, PartPlan]


def cache_buffers(part: RotatePart) -> Iterator[tuple[CacheWrite, Array]]:
    """Each of the part's buffers, with the first write to it."""
    writes = [slice_.cache for slice_ in part.parameters.slices if slice_.cache]
    for number, buffer in enumerate(part.buffers):
        yield next(write for write in writes if number in (write.values, write.scales)), buffer


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
