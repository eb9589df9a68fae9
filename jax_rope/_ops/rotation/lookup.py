"""Reads a table's rows at positions in `jax.numpy`, with a gradient that has the same bits on every run."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rope._base.checks import is_symbolic
from jax_rope._jax import mesh
from jax_rope._jax.op import Op
from jax_rope._jax.operands import Operands, Part, Results, ResultTypes
from jax_rope._jax.primitive import Tangents, bind, define, define_jvp, define_transpose, zeros_if_type
from jax_rope._ops.plan import IN_GROUP, POSITION_AXIS, compute_dtype

GatherOperands = Operands[None, Array, Array]
"""One part. Its array holds the row indices, for all columns or for each, and its parameter is the table."""

# Up to this many position axes, a chain of selects picks each column's. It fuses into its reader, unlike a gather.
_FEW_AXES = 4


def by_column(array: Array, axes: Sequence[int] | None) -> Array:
    """For each column (a pair or a channel) of positions or a table, select the position axis that `axes` names."""
    count = array.shape[POSITION_AXIS]
    if axes is None or count == 1:
        return array
    of_column = np.array(axes, np.int32, ndmin=array.ndim)
    if count <= _FEW_AXES:
        chosen, *others = jnp.split(array, count, POSITION_AXIS)
        for axis, other in enumerate(others, 1):
            chosen = jnp.where(of_column == axis, other, chosen)
        return chosen
    if array.shape[-1] == len(axes):  # No entry is read twice, so the gradient adds nothing up.
        return _take(array, jnp.asarray(of_column), POSITION_AXIS)
    # The axes become a table's rows, which the columns read as if they were a sequence.
    values = _gather(jnp.swapaxes(array, POSITION_AXIS, IN_GROUP), of_column.swapaxes(POSITION_AXIS, -1), POSITION_AXIS)
    return jnp.swapaxes(values, POSITION_AXIS, -1)


def read_rows(
    table: Array, positions: Array, offset: Array | None, sequence_axis: int, axes: Sequence[int] | None
) -> Array:
    """Return each token's row, or NaN for a token that is outside the table on any position axis."""
    inside: Array | bool = True
    if offset is not None:
        positions, inside = _add_offset(positions, offset)
    inside = (positions >= 0) & (positions < table.shape[-2]) & inside
    rows = jnp.where(inside, positions, 0).astype(np.int32)
    if table.shape[POSITION_AXIS] > _FEW_AXES:  # A whole row of each axis's table would be mostly thrown away.
        table, rows = by_column(table, axes), by_column(rows, axes)
    # A gather for each axis: in JAX 0.10 and 0.11, XLA may misread a table whose axes and rows are both sharded.
    tables = jnp.split(table.astype(compute_dtype(table.dtype)), table.shape[POSITION_AXIS], POSITION_AXIS)
    by_axis = zip(tables, itertools.cycle(jnp.split(rows, rows.shape[POSITION_AXIS], POSITION_AXIS)))
    values = by_column(jnp.concatenate([_gather(*each, sequence_axis) for each in by_axis], POSITION_AXIS), axes)
    wanted = inside.all(POSITION_AXIS, keepdims=True)
    # True for every token, but not for the padding of an uneven shard, which XLA's scatter would add to row 0.
    for dim, size in enumerate(wanted.shape):
        if isinstance(size, int) and size > 1:
            wanted &= lax.broadcasted_iota(np.int32, wanted.shape, dim) < size
    return jnp.where(wanted, values, float("nan"))


def _add_offset(positions: Array, offset: Array) -> tuple[Array, Array | bool]:
    """Return the sum, and a mask of where it did not overflow."""
    if 8 in (positions.dtype.itemsize, offset.dtype.itemsize):
        return positions.astype(np.int64) + offset.astype(np.int64), True
    total = positions.astype(np.int32) + offset.astype(np.int32)
    return total, abs(positions.astype(np.float32) + offset.astype(np.float32) - total.astype(np.float32)) < 2.0**31


def _take(array: Array, indices: Array, axis: int) -> Array:
    return jnp.take_along_axis(array, indices, axis, mode="promise_in_bounds")


def _gather(table: Array, rows: ArrayLike, sequence_axis: int) -> Array:
    full = jnp.broadcast_to(rows, jnp.broadcast_shapes(np.shape(rows), (*table.shape[:IN_GROUP], 1, 1)))
    return bind(_Gather(None, sequence_axis), _operands(full, table))[0][0]


def _operands(rows: Array, table: Array) -> GatherOperands:
    return Operands(None, (Part(rows, table),))


@define("jax_rope_gather_rows")
@dataclasses.dataclass(frozen=True)
class _Gather(Op[GatherOperands]):
    """A gather with a transpose of its own. XLA's is a scatter, which adds with atomics on a GPU."""

    has_kernel = False
    sequence_axis: int

    def result_types(self, operands: GatherOperands) -> ResultTypes:
        [(rows, table, _)] = operands.parts
        return [[mesh.with_shape(rows, (*rows.shape[:-1], table.shape[-1]), table.dtype)]]

    def reference(self, operands: GatherOperands) -> Results:
        [(rows, table, _)] = operands.parts
        return [[_take(table, rows, IN_GROUP)]]


def _gather_jvp(op: _Gather, primals: GatherOperands, tangents: GatherOperands) -> Tangents:
    tangent = tangents.parts[0].parameters
    return [[None]] if tangent is None else bind(op, _operands(primals.parts[0].arrays, tangent))


def _gather_transpose(op: _Gather, operands: GatherOperands, cotangents: Tangents) -> GatherOperands:
    [(rows, table, _)], [[cotangent]] = operands.parts, cotangents

    def scattered(rows: Array, cotangent: Array) -> Array:
        return jax.linear_transpose(lambda table: _take(table, rows, IN_GROUP), table)(cotangent)[0]

    def ordered(rows: Array, cotangent: Array) -> Array:
        sums = sum_by_row(cotangent, rows, table.shape[IN_GROUP], op.sequence_axis)
        return sums.sum([dim for dim, size in enumerate(table.shape) if size == 1], keepdims=True)

    if cotangent is None or rows.size == 0:
        return _operands(rows, zeros_if_type(table))
    if is_symbolic(rows.shape[op.sequence_axis]):
        return _operands(rows, scattered(rows, cotangent))
    return _operands(rows, lax.platform_dependent(rows, cotangent, cuda=ordered, default=scattered))


def sum_by_row(values: Array, rows: Array, count: int, sequence_axis: int) -> Array:
    """For each sequence, add up the values of the tokens that have each of `count` rows, in a fixed order.

    It sorts the tokens by row, takes running sums that restart with each row, and reads the last of each run.
    """
    axis = rows.ndim + sequence_axis
    rows, order = lax.sort((rows, lax.broadcasted_iota(np.int32, rows.shape, axis)), axis, num_keys=1)

    def extend_run(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], jnp.where(left[0] == right[0], left[1], 0) + right[1]

    _, sums = lax.associative_scan(extend_run, (rows, _take(values, order, axis)), axis=axis)
    rows, sums = (jnp.swapaxes(array, axis, IN_GROUP) for array in (rows, sums))
    wanted = lax.broadcasted_iota(np.int32, (*rows.shape[:IN_GROUP], count, 1), rows.ndim + IN_GROUP)
    # A binary search for the last token whose row is no later.
    last, length = jnp.zeros_like(wanted), rows.shape[IN_GROUP]
    for bit in reversed(range((length - 1).bit_length())):
        further = jnp.minimum(last + (1 << bit), length - 1)
        last = jnp.where(_take(rows, further, IN_GROUP) <= wanted, further, last)
    return jnp.where(_take(rows, last, IN_GROUP) == wanted, _take(sums, last, IN_GROUP), 0)


define_jvp(_Gather, _gather_jvp)
define_transpose(_Gather, _gather_transpose)
