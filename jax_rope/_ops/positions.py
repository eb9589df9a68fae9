"""Positions of packed sequences and of vision grids, as operations. Each has one part, and no parameters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rope._base.checks import is_symbolic
from jax_rope._jax import mesh
from jax_rope._jax.ffi import FfiCall
from jax_rope._jax.op import Op
from jax_rope._jax.operands import TRAILING, Operands, Results, ResultTypes
from jax_rope._jax.primitive import define

PositionOperands = Operands[None, tuple[Array, Array | None], None]


@dataclasses.dataclass(frozen=True)
class _PositionOp(Op[PositionOperands]):
    tokens: int

    def result_types(self, operands: PositionOperands) -> ResultTypes:
        like, extra = operands.parts[0].arrays
        shape, dtype = self._result(extra)
        return [[mesh.with_shape(like, (*like.shape[:-TRAILING], *shape), dtype)]]

    def reference(self, operands: PositionOperands) -> Results:
        function = self._compute
        for _ in operands.parts[0].first.shape[:-TRAILING]:
            function = jax.vmap(function)
        return [[function(*operands.parts[0].arrays)]]

    def _ffi_call(self, target: str, operands: PositionOperands, **attributes: np.int64) -> FfiCall:
        [[aval]] = self.result_types(operands)
        return FfiCall(target, jax.tree.leaves(operands), [jax.ShapeDtypeStruct(aval.shape, aval.dtype)], attributes)

    def _result(self, extra: Array | None, /) -> tuple[tuple[int, int], np.dtype]:
        raise NotImplementedError

    def _compute(self, sizes: Array, extra: Array | None, /) -> Array:
        raise NotImplementedError

    def _locate(self, ends: Array) -> tuple[Array, Array]:
        """Return every token's index and the number of the sequence or grid that holds it."""
        token = jnp.arange(self.tokens, dtype=np.int32)
        if is_symbolic(ends.shape[0]):  # `searchsorted` needs a constant length.
            return token, (ends[None] <= token[:, None]).sum(-1, dtype=np.int32)
        return token, jnp.searchsorted(ends, token, side="right")


@define("jax_rope_packed_positions")
class PackedPositions(_PositionOp):
    """From `cu_seqlens` `[1, N + 1]` and optional offsets `[1, N]` to positions `[1, T]`."""

    def _result(self, offsets: Array | None) -> tuple[tuple[int, int], np.dtype]:
        return (1, self.tokens), np.dtype(np.int32)

    def _compute(self, cu_seqlens: Array, offsets: Array | None) -> Array:
        bounds = cu_seqlens[0]
        if bounds.shape[0] == 1:
            return jnp.zeros((1, self.tokens), np.int32)
        token, sequence = self._locate(bounds[1:])
        start = jnp.take(bounds, sequence, mode="clip")
        offset = 0 if offsets is None else jnp.take(offsets[0], sequence, mode="clip")
        return jnp.where((sequence < bounds.shape[0] - 1) & (token >= start), token - start + offset, 0)[None]

    def ffi_call(self, operands: PositionOperands) -> FfiCall:
        return self._ffi_call("packed_positions", operands)


@define("jax_rope_grid_positions")
@dataclasses.dataclass(frozen=True)
class GridPositions(_PositionOp):
    """From grids `[G, 3]` to rows and columns `[2, N]` or, given frequencies `[1, F]`, to angles `[N, 2F]`."""

    merge: int

    def _result(self, frequencies: Array | None) -> tuple[tuple[int, int], np.dtype]:
        if frequencies is None:
            return (2, self.tokens), np.dtype(np.int32)
        return (self.tokens, 2 * frequencies.shape[-1]), np.dtype(np.float32)

    def _compute(self, grids: Array, frequencies: Array | None) -> Array:
        ids = self._rows_and_columns(jnp.concatenate([grids, jnp.zeros((1, 3), np.int32)]))
        if frequencies is None:
            return ids
        return jnp.concatenate([axis[:, None].astype(np.float32) * frequencies for axis in ids], -1)

    def _rows_and_columns(self, grids: Array) -> Array:
        """The last grid is empty, and stands for the padding."""
        merge, limit = self.merge, jnp.asarray(self.tokens, np.int32)

        def times(a: Array, b: Array) -> Array:  # Counts stop at the token count, so that none overflows.
            return jnp.where(a > limit // jnp.maximum(b, 1), limit * jnp.minimum(b, 1), a * b)

        frames, height, width = jnp.maximum(grids, 0).T
        area = times(height // merge * merge, width // merge * merge)
        counts = times(frames, area)
        ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, limit - a), counts)
        token, grid = self._locate(ends[:-1])
        cell = (token - (jnp.roll(ends, 1).at[0].set(0))[grid]) % jnp.maximum(area[grid], 1)
        block, inside = jnp.divmod(cell, merge * merge)
        block_row, block_column = jnp.divmod(block, jnp.maximum(width[grid] // merge, 1))
        return jnp.stack([block_row * merge + inside // merge, block_column * merge + inside % merge])

    def ffi_call(self, operands: PositionOperands) -> FfiCall:
        return self._ffi_call("grid_positions", operands, merge=np.int64(self.merge))
