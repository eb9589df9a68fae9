"""The rotation whose k and v streams land in caches. Its rows are always batch, sequence and heads."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._jax import mesh
from jax_rope._jax.op import Call, Operands, Results
from jax_rope._jax.primitive import bind, define, define_jvp
from jax_rope._ops import reference
from jax_rope._ops.plan import FIRST_ROW, compute_dtype
from jax_rope._ops.rotation import Rotate, RotationOp, plain_part, stream_types
from jax_rope._ops.wire import RotateCall


@define("jax_rope_rotate_and_cache")
@dataclasses.dataclass(frozen=True)
class RotateAndCache(RotationOp):
    """As `Rotate`. A part has a buffer for each stream: the cache that takes the place of its result, or None."""

    paged: bool = False
    """Whether an index counts across the caches' first two rows, rather than within a sequence's own."""
    consecutive: bool = False
    """Whether an index is that of a sequence's first token."""

    def result_types(self, operands: Operands) -> Results:
        return [
            [
                aval if cache is None else mesh.type_of(cache).update(weak_type=False)
                for aval, cache in zip(stream_types(streams, part.arrays), part.buffers, strict=True)
            ]
            for streams, part in self.each_part(operands)
        ]

    def reference(self, operands: Operands) -> Results:
        return self._rotate_then_scatter(Rotate.reference, operands)

    def composed(self) -> Callable[[Operands], Results]:
        # A shard cannot tell which rows of a split cache it holds, but XLA's scatter can.
        return partial(self._rotate_then_scatter, bind)

    def _rotate_then_scatter(self, rotate: Callable[[Any, Operands], Results], operands: Operands) -> Results:
        def widened(part: Any) -> Any:  # A cache of another dtype gets values that were rounded only once.
            x, converts = (
                part.arrays,
                any(c.dtype != part.arrays.dtype for c in jax.tree.leaves(part.buffers)),
            )
            return plain_part(x.astype(compute_dtype(x.dtype)) if converts else x, [side.weight for side in part.sides])

        def store(values: Any, side: Any, cache: Any, dtype: Any) -> Any:
            if cache is None:
                return values.astype(dtype)
            rows = side.cache_index
            if self.consecutive:
                steps = reference.sequence_index(self.turn, values).astype(rows.dtype)
                rows = jnp.where((rows < 0) | (rows >= cache.shape[self.turn.seq_axis]), rows, rows + steps)
            return reference.write_cache(cache, values, rows, side.cache_scale, paged=self.paged)

        rotated = rotate(self.as_op(Rotate), Operands(operands.shared, tuple(map(widened, operands.parts))))
        return [
            list(map(partial(store, dtype=part.arrays.dtype), group, part.sides, part.buffers))
            for group, part in zip(rotated, operands.parts, strict=True)
        ]

    def fits_shards(self, types: Operands) -> bool:
        rows = [FIRST_ROW, self.turn.seq_axis] if self.paged else [self.turn.seq_axis]
        return all(
            mesh.spec_of(cache) == mesh.spec_of(part.arrays) and not any(mesh.spec_of(cache)[row] for row in rows)
            for part in types.parts
            for cache in jax.tree.leaves(part.buffers)
        )

    def call(self, operands: Operands) -> Call:
        call = RotateCall()
        for (streams, part), types in zip(self.each_part(operands), self.result_types(operands), strict=True):
            source, head = call.arg(part.arrays, self.forms.array), 0
            for stream, side, cache, aval in zip(streams, part.sides, part.buffers, types, strict=True):
                if cache is None:
                    target = call.result(aval, self.forms.stream)
                else:
                    target = call.result(aval, self.forms.cache, reusing=call.arg(cache, self.forms.cache))
                call.stream(stream, source=source, source_head=head, target=target, **side._asdict())
                head += stream.heads
        return call.finish(self.turn, operands.shared, paged=self.paged, consecutive=self.consecutive)


def _refuse_derivative(*_: Any) -> Results:
    raise TypeError(
        "apply_rope_and_cache is for inference and cannot be differentiated. To train, use apply_rope_qkv; to hold "
        "its inputs constant, wrap them in jax.lax.stop_gradient."
    )


define_jvp(RotateAndCache, _refuse_derivative)
