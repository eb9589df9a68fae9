"""Reads a table's rows at positions in `jax.numpy`, with a gradient that has the same bits on every run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_rope._ops.plan import POSITION_AXIS, compute_dtype


def read_rows(table: Array, positions: Array, offset: Array | None, seq_axis: int) -> Array:
    """Return each token's row, or NaN for a token that is outside the table on any position axis."""
    inside: Array | bool = True
    if offset is not None:
        positions, inside = _moved(positions, offset)
    inside = (positions >= 0) & (positions < table.shape[-2]) & inside
    rows = jnp.where(inside, positions, 0).astype(np.int32)
    values = _gather(table.astype(compute_dtype(table.dtype)), rows, seq_axis)
    wanted = inside.all(POSITION_AXIS, keepdims=True)
    # True for every token, but not for the padding of an uneven shard, which XLA's scatter would add to row 0.
    for dim, size in enumerate(wanted.shape):
        if isinstance(size, int) and size > 1:
            wanted &= lax.broadcasted_iota(np.int32, wanted.shape, dim) < size
    return jnp.where(wanted, values, float("nan"))


def _moved(positions: Array, offset: Array) -> tuple[Array, Array | bool]:
    """Return the sum, and where it is right: one of 32 bits may have wrapped round."""
    if 8 in (positions.dtype.itemsize, offset.dtype.itemsize):
        return positions.astype(np.int64) + offset.astype(np.int64), True
    total = positions.astype(np.int32) + offset.astype(np.int32)
    return total, abs(positions.astype(np.float32) + offset.astype(np.float32) - total.astype(np.float32)) < 2.0**31


def _take(array: Array, indices: Array, axis: int = -2) -> Array:
    return jnp.take_along_axis(array, indices, axis, mode="promise_in_bounds")


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _gather(table: Array, rows: Array, seq_axis: int) -> Array:
    return _take(table, rows)


@_gather.defjvp
def _gather_jvp(seq_axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (table, rows), (tangent, _) = primals, tangents
    if rows.size == 0 or jax.export.is_symbolic_dim(rows.shape[seq_axis]):
        return _take(table, rows), _take(tangent, rows)
    ordered = partial(take_each_row_once, seq_axis=seq_axis)
    return _gather(table, rows, seq_axis), lax.platform_dependent(tangent, rows, cuda=ordered, default=_take)


def take_each_row_once(table: Array, rows: Array, seq_axis: int) -> Array:
    """Equal to a gather, but its transpose adds up repeated rows in a fixed order.

    A gather's own transpose adds with atomics on a GPU. This sorts each sequence's rows, reads the first of every
    run and copies it along the run, so that the atomics only ever add zeros.
    """
    axis = rows.ndim + seq_axis
    order = jnp.argsort(rows, axis)
    rows = _take(rows, order, axis)
    first = (rows != jnp.roll(rows, 1, axis)) | (lax.broadcasted_iota(np.int32, rows.shape, axis) == 0)
    sequences = [1 if dim == axis else size for dim, size in enumerate(rows.shape[:-2])]
    table = jnp.broadcast_to(table, jnp.broadcast_shapes(table.shape, (*sequences, 1, 1)))

    def extend_run(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1])

    _, values = lax.associative_scan(extend_run, (first, _take(table, rows)), axis=axis)
    return _take(values, jnp.argsort(order, axis), axis)
