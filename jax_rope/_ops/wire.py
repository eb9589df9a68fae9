"""Spells a rotation as the buffers and attributes of the `rotate` handler. `lib/rotate_call.h` reads them."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_rope._jax.op import Call
from jax_rope._ops.plan import FIRST_ROW, RANK, Angles, Form, Norm, Stream, Turn

_ABSENT = -1


def _outer_shape(shape: tuple[Any, ...], form: Form | None) -> tuple[Any, ...]:
    if form is None:  # Dimensions of size 1 are what makes XLA copy an operand that it only reads.
        return tuple(size for size in shape if size != 1)
    sizes = iter(shape[-RANK:])
    return (*shape[:-RANK], *(math.prod(itertools.islice(sizes, count)) for count in form))


@dataclasses.dataclass
class RotateCall:
    """Collects a call. The first buffer added must have every leading dimension in full."""

    args: list[Array] = dataclasses.field(default_factory=list)
    results: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    arg_shapes: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    result_shapes: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    aliases: dict[int, int] = dataclasses.field(default_factory=dict)
    sums: list[int] = dataclasses.field(default_factory=list)
    scratch: list[int] = dataclasses.field(default_factory=list)
    streams: list[int] = dataclasses.field(default_factory=list)
    norms: list[float] = dataclasses.field(default_factory=list)

    def arg(self, array: Any, form: Form | None = None) -> int:
        if array is None:
            return _ABSENT
        self.args.append(array)
        self.arg_shapes.append(_outer_shape(array.shape, form))
        return len(self.args) - 1

    def result(self, like: Any, form: Form | None = None, *, reusing: int | None = None) -> int:
        self.results.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
        self.result_shapes.append(_outer_shape(like.shape, form))
        if reusing is not None:
            self.aliases[reusing] = len(self.results) - 1
        return len(self.results) - 1

    def weight_gradient(self, like: Any, slots: Any, dtype: Any, *, total: bool) -> dict[str, int]:
        """Add the results for a weight's gradient, and return the arguments of `stream` that name them."""
        partial = self.result(jax.ShapeDtypeStruct((*like.shape[:-2], slots, like.shape[-1]), dtype))
        (self.scratch if total else self.sums).append(partial)
        return {"weight_gradient": partial, "weight_total": self.result(like, (RANK,)) if total else _ABSENT}

    def stream(
        self,
        stream: Stream,
        *,
        source: int,
        target: int,
        source_head: int = 0,
        target_head: int = 0,
        weight: Array | None = None,
        norm_input: int = _ABSENT,
        weight_gradient: int = _ABSENT,
        weight_total: int = _ABSENT,
        cache_index: Array | None = None,
        cache_scale: Array | None = None,
    ) -> None:
        self.streams += [source, source_head, target, target_head, stream.heads, stream.turns]
        self.streams += [stream.norm is not None, self.arg(weight), norm_input, weight_gradient, weight_total]
        self.streams += [self.arg(cache_index), self.arg(cache_scale)]
        self.norms += stream.norm or Norm(0.0, 0.0)

    def finish(self, turn: Turn, angles: Angles, *, paged: bool = False, consecutive: bool = False) -> Call:
        rank = self.args[0].ndim
        axes = None if turn.axes is None else np.array(turn.axes, np.int32, ndmin=rank)
        attributes = {
            "angles": np.array([self.arg(array) for array in (*angles, axes)], np.int64),
            "streams": np.array(self.streams, np.int64),
            "norms": np.array(self.norms, np.float64),
            "dim": np.int64(turn.dim),
            "half": np.int64(turn.half),
            "seq_row": np.int64(turn.seq_axis - FIRST_ROW),
            "head_row": np.int64(turn.head_axis - FIRST_ROW),
            "scale": np.float64(turn.scale),
            "back": turn.back,
            "transposed": turn.transposed,
            "per_channel": turn.per_channel,
            "lookup": turn.lookup,
            "paged": paged,
            "consecutive": consecutive,
        }
        shapes = self.arg_shapes + self.result_shapes
        return Call("rotate", self.args, self.results, attributes, self.aliases, self.sums, self.scratch, shapes)
