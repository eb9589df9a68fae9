"""The rotation, the norm and the cache write in plain `jax.numpy`, on canonical operands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_rope._base.trig import exact_cos_sin
from jax_rope._ops.lookup import read_rows
from jax_rope._ops.plan import FIRST_ROW, POSITION_AXIS, Angles, Stream, StreamSides, Turn, compute_dtype


def sequence_index(turn: Turn, like: Any) -> Array:
    shape = [1] * like.ndim
    shape[turn.seq_axis] = like.shape[turn.seq_axis]
    return lax.broadcasted_iota(np.int32, shape, like.ndim + turn.seq_axis)


def rows_for_tokens(turn: Turn, angles: Angles, like: Any) -> Angles:
    """Return tables with one row for each token."""
    if not turn.lookup:
        return angles

    def rows(table: Array) -> Array:
        # Slicing the first rows would spread a sharded sequence over the whole table, and exchange rows.
        positions = sequence_index(turn, like) if angles.positions is None else angles.positions
        return read_rows(table, positions, turn.seq_axis)

    return Angles(cos=rows(angles.cos), sin=rows(angles.sin))


def split_and_rotate(
    turn: Turn, streams: Sequence[Stream], angles: Angles, x: Array, sides: Sequence[StreamSides]
) -> list[Array]:
    tables = _cos_sin(turn, angles, x) if turn.dim else None
    pieces = lax.split(x, [stream.heads for stream in streams], x.ndim - 2)
    results = []
    for stream, side, piece in zip(streams, sides, pieces, strict=True):
        heads = _normalise(stream, piece, side.weight)
        results.append(_rotate(turn, heads, *tables, x.dtype) if tables and stream.turns else heads.astype(x.dtype))
    return results


def _by_column(turn: Turn, array: Array) -> Array:
    """Give each column the entry of its own position axis."""
    if turn.axes is None or array.shape[POSITION_AXIS] == 1:
        return array
    axes = np.reshape(turn.axes, (1,) * (array.ndim - 1) + (-1,))
    chosen, *others = jnp.split(array, array.shape[POSITION_AXIS], POSITION_AXIS)
    for axis, other in enumerate(others, 1):
        chosen = jnp.where(axes == axis, other, chosen)
    return chosen


def _cos_sin(turn: Turn, angles: Angles, x: Array) -> tuple[Array, Array]:
    dtype = compute_dtype(x.dtype)
    if angles.frequencies is None:
        angles = rows_for_tokens(turn, angles, x)
        cos, sin = _by_column(turn, angles.cos), _by_column(turn, angles.sin)
    else:
        positions = sequence_index(turn, x) if angles.positions is None else _by_column(turn, angles.positions)
        frequencies = angles.frequencies.astype(dtype) if dtype == np.float64 else angles.frequencies
        shape = (*x.shape[:-2], *frequencies.shape[-2:])
        cos, sin = exact_cos_sin(positions, frequencies, angles.offset, shape)
    return cos.astype(dtype) * turn.scale, sin.astype(dtype) * turn.scale


def _normalise(stream: Stream, heads: Array, weight: Array | None) -> Array:
    if stream.norm is None:
        return heads
    heads = heads.astype(compute_dtype(heads.dtype))
    heads = heads * lax.rsqrt(jnp.mean(heads * heads, -1, keepdims=True) + stream.norm.eps)
    return heads if weight is None else heads * (weight.astype(heads.dtype) + stream.norm.weight_offset)


def _rotate(turn: Turn, heads: Array, cos: Array, sin: Array, dtype: Any) -> Array:
    def partners(array: Array, count: int) -> list[Array]:
        blocks = array.reshape(*array.shape[:-1], turn.dim // (2 * turn.half), count, turn.half)
        members = jnp.unstack(blocks, axis=-2)
        return [members[0], members[-1]]

    start = turn.start(heads.shape[-1])
    # Unlike those of slices, a split's gradients are joined rather than added, so they too keep their bits.
    before, span, after = lax.split(heads, [start, turn.dim, heads.shape[-1] - start - turn.dim], heads.ndim - 1)
    a, b = partners(span.astype(cos.dtype), 2)
    (cos_a, cos_b), (sin_a, sin_b) = (partners(table, 2 if turn.per_channel else 1) for table in (cos, sin))
    if turn.transposed:
        sin_a, sin_b = -sin_b, -sin_a
    span = jnp.stack([a * cos_a - b * sin_a, b * cos_b + a * sin_b], -2).reshape(*heads.shape[:-1], turn.dim)
    pieces = before, span, after
    return jnp.concatenate([piece.astype(dtype) for piece in pieces if piece.shape[-1] != 0], -1)


def write_cache(cache: Array, values: Array, rows: Array, scale: Array | None, *, paged: bool) -> Array:
    """Store `values` at `rows`, one for each token. The rows of both are batch, sequence and heads."""
    if cache.dtype == jnp.float8_e4m3fn:
        limit = float(jnp.finfo(cache.dtype).max)
        values = jnp.clip(values if scale is None else values / scale.astype(values.dtype), -limit, limit)

    def write(cache: Array, values: Array, rows: Array) -> Array:
        flat = cache.reshape(cache.shape[0] * cache.shape[1], *cache.shape[2:]) if paged else cache
        rows = jnp.where((rows < 0) | (rows >= flat.shape[0]), flat.shape[0], rows.astype(np.int32))
        return flat.at[rows].set(values, mode="drop").reshape(cache.shape)

    for _ in range(cache.ndim + FIRST_ROW + (0 if paged else 1)):
        write = jax.vmap(write)
    if 0 in cache.shape:
        return cache
    return write(cache, values.astype(cache.dtype), jnp.broadcast_to(rows[..., 0, 0, 0], values.shape[:-3]))
