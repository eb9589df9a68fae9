"""The rotation and its backward pass as operations.

The shared operands are `Angles`. A part has one `StreamSides` for each of its streams.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_rope._jax import mesh
from jax_rope._jax.op import Call, Op, Operands, Part, Results
from jax_rope._jax.primitive import define
from jax_rope._jax.versions import flatten_tree
from jax_rope._ops import reference
from jax_rope._ops.plan import RANK, Angles, Forms, Stream, StreamSides, Turn, compute_dtype
from jax_rope._ops.wire import RotateCall

# Enough partial sums of a weight's gradient to fill a GPU, and few enough that adding them up costs little.
_GRADIENT_SLOTS = 512


@dataclasses.dataclass(frozen=True)
class RotationOp(Op):
    turn: Turn
    streams: tuple[tuple[Stream, ...], ...]
    """For each part, its streams."""
    forms: Forms
    inplace: bool = False

    def as_op(self, cls: type["RotationOp"]) -> Any:
        return cls(self.implementation, self.turn, self.streams, self.forms, self.inplace)

    def each_part(self, operands: Operands) -> Iterator[tuple[tuple[Stream, ...], Part]]:
        return zip(self.streams, operands.parts, strict=True)

    def select(self, parts: Sequence[int]) -> Self:
        return dataclasses.replace(self, streams=tuple(self.streams[i] for i in parts))

    @property
    def head_axis(self) -> int:
        return self.turn.head_axis

    def for_shards(self, operands: Operands, *, tiled: bool) -> tuple[Self, Operands]:
        angles, turn, like = operands.shared, self.turn, operands.parts[0].first
        if turn.lookup and tiled:  # Repeating a whole table for every shard would cost more than reading it here.
            angles, turn = (
                reference.rows_for_tokens(turn, angles, like),
                dataclasses.replace(turn, lookup=False),
            )
        elif angles.positions is None and (turn.lookup or angles.frequencies is not None):
            angles = angles._replace(positions=reference.sequence_index(turn, like))
        return dataclasses.replace(self, turn=turn), Operands(angles, operands.parts)


def stream_types(streams: Sequence[Stream], x: Any) -> list[Any]:
    return [mesh.retyped(x, (*x.shape[:-2], stream.heads, x.shape[-1])) for stream in streams]


@define("jax_rope_rotate")
class Rotate(RotationOp):
    """Splits each part's one array into its streams, and normalises and rotates them."""

    def result_types(self, operands: Operands) -> Results:
        return [stream_types(streams, part.arrays) for streams, part in self.each_part(operands)]

    def reference(self, operands: Operands) -> Results:
        return [
            reference.split_and_rotate(self.turn, streams, operands.shared, part.arrays, part.sides)
            for streams, part in self.each_part(operands)
        ]

    def call(self, operands: Operands) -> Call:
        call = RotateCall()
        for streams, part in self.each_part(operands):
            source, head = call.arg(part.arrays, self.forms.array), 0
            for stream, side, aval in zip(streams, part.sides, stream_types(streams, part.arrays), strict=True):
                target = call.result(aval, self.forms.stream, reusing=source if self.inplace else None)
                call.stream(stream, source=source, source_head=head, target=target, weight=side.weight)
                head += stream.heads
        return call.finish(self.turn, operands.shared)


@define("jax_rope_rotate_backward")
@dataclasses.dataclass(frozen=True)
class Backward(RotationOp):
    """The backward pass of `Rotate`.

    A part's arrays are the cotangents of its streams and, if it has a norm, its input. Its results are the
    input's cotangent, then one for each weight, not yet summed over `vmap` dimensions. A weight's is in the
    compute dtype while any sum is still to come, and otherwise in the weight's own.
    """

    sharded: bool = False
    tiled: bool = False

    def for_shards(self, operands: Operands, *, tiled: bool) -> tuple[Self, Operands]:
        op, operands = super().for_shards(operands, tiled=tiled)
        return dataclasses.replace(op, sharded=True, tiled=tiled), operands

    def result_types(self, operands: Operands) -> Results:
        return [self._part_types(streams, part) for streams, part in self.each_part(operands)]

    def _part_types(self, streams: Sequence[Stream], part: Part) -> list[Any]:
        like = part.first
        types = [mesh.retyped(like, (*like.shape[:-2], sum(stream.heads for stream in streams), like.shape[-1]))]
        shape = (*like.shape[:-RANK], *[1] * (RANK - 1), like.shape[-1])
        for weight in jax.tree.leaves(part.sides):
            final = weight.shape == shape and not self.sharded
            types.append(mesh.retyped(like, shape, weight.dtype if final else compute_dtype(like.dtype)))
        return types

    def reference(self, operands: Operands) -> Results:
        return [self._pull_back(streams, operands.shared, part) for streams, part in self.each_part(operands)]

    def _pull_back(self, streams: Sequence[Stream], angles: Angles, part: Part) -> list[Any]:
        cotangents, x = part.arrays
        weights, tree = flatten_tree(part.sides)
        types = self._part_types(streams, part)[1:]
        sides = tree.unflatten(
            jnp.broadcast_to(w.astype(t.dtype), t.shape) for w, t in zip(weights, types, strict=True)
        )
        if x is None:  # The rotation is linear, so any point will do.
            x = jnp.concatenate(cotangents, -2)
        _, pull = jax.vjp(lambda *args: reference.split_and_rotate(self.turn, streams, angles, *args), x, sides)
        return jax.tree.leaves(pull(list(cotangents)))

    def call(self, operands: Operands) -> Call:
        call = RotateCall()
        for streams, part in self.each_part(operands):
            cotangents, x = part.arrays
            joined, *weight_types = self._part_types(streams, part)
            sources = [call.arg(array, self.forms.stream) for array in cotangents]
            norm_input, head = call.arg(x, self.forms.array), 0
            target = call.result(joined, self.forms.array, reusing=sources[0] if self.inplace else None)
            for stream, side, source in zip(streams, part.sides, sources, strict=True):
                fields: dict[str, Any] = {"norm_input": norm_input} if stream.norm else {}
                if side.weight is not None:
                    slots, dtype = self._slots(joined), compute_dtype(joined.dtype)
                    fields |= call.weight_gradient(weight_types.pop(0), slots, dtype, total=not self.tiled)
                call.stream(stream, source=source, target=target, target_head=head, weight=side.weight, **fields)
                head += stream.heads
        transposed = dataclasses.replace(self.turn, transposed=not self.turn.transposed)
        return call.finish(transposed, operands.shared)

    def _slots(self, like: Any) -> Any:
        mapped = math.prod(like.shape[:-RANK])
        tokens = math.prod(like.shape[-RANK:-2]) // like.shape[self.head_axis]
        if jax.export.is_symbolic_dim(mapped) or jax.export.is_symbolic_dim(tokens):
            return _GRADIENT_SLOTS
        return max(1, min(tokens, _GRADIENT_SLOTS // mapped))


def plain_part(x: Any, weights: Sequence[Any]) -> Part:
    return Part(x, tuple(StreamSides(weight) for weight in weights))
