"""Checks `Tables` against a call's positions and tokens, and makes them canonical."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jax_rope._base import checks
from jax_rope._canonical.layout import Dims, Heads, Tokens
from jax_rope._ops.plan import Rotation
from jax_rope._specs.tables import AngleTable, GridTables, Tables


def checked_tables(tables: Tables, positions: Array | None, offset: Array | None, length: Callable[[], int]) -> Tables:
    """Run the checks that need concrete values. `length` gives the sequence length."""
    cos, sin = checks.as_floats(tables.cos, "cos"), checks.as_floats(tables.sin, "sin")
    rank = cos.ndim - (tables.axes is not None)
    if cos.shape != sin.shape or rank not in ((2, 3, 4) if tables.axes is None else (2, 3)):
        wanted = "[rows, W], [B or 1, S, W] or [B or 1, S, H or 1, W]"
        wanted = wanted if tables.axes is None else "[A, rows, W] or [A, B or 1, S, W], as they have axes"
        raise ValueError(f"cos and sin have shapes {cos.shape} and {sin.shape}, but must both be {wanted}.")
    if positions is not None or offset is not None:
        if rank > 2:
            raise ValueError(
                f"cos and sin of shape {cos.shape} already have a row for each token. Leave positions and offset out, "
                "or pass tables without the batch dimension."
            )
        if not isinstance(tables, AngleTable):
            _require_rows_inside(positions, offset, cos.shape[-2], length)
    return dataclasses.replace(tables, cos=cos, sin=sin)


def _require_rows_inside(positions: Array | None, offset: Array | None, rows: int, length: Callable[[], int]) -> None:
    read = None if checks.is_symbolic(rows) else checks.concrete_positions(positions, offset, length)
    if read is not None and read.size and not 0 <= read.min() <= read.max() < rows:
        raise ValueError(
            f"positions{'' if offset is None else ' plus offset'} run from {read.min()} to {read.max()}, but the "
            f"tables have {rows} rows. Make the tables longer, or use a Rope, which needs none."
        )


def rotary_width(tables: Tables) -> int:
    shape, axes = np.shape(tables.cos), tables.axes
    dim = shape[-1] * (2 if tables.per == "pair" or isinstance(tables, GridTables) else 1)
    if dim % (2 * tables.blocks):
        raise ValueError(
            f"Tables of shape {shape} per {tables.per} turn {dim} channels, which do not form pairs in "
            f"blocks={tables.blocks}. The width of a block must be even."
        )
    if axes is not None and (len(axes) != shape[-1] or any(axis >= shape[0] for axis in axes)):
        raise ValueError(
            f"For tables of shape {shape}, axes must have {shape[-1]} entries, one for each column, all below "
            f"{shape[0]}. It has {len(axes)}, up to {max(axes, default=0)}."
        )
    return dim


def with_tables(rotation: Rotation, tables: Tables, tokens: Tokens, heads: Sequence[Heads]) -> Rotation:
    """Add the tables to a rotation that has its positions and offset. `heads` are those of the arrays that turn."""
    shape = np.shape(tables.cos)
    axis, sizes = ([], shape[:-1]) if tables.axes is None else (["a"], shape[1:-1])
    by_head = Heads(1, shape[-1])
    if len(sizes) == 1:
        dims = ["i"] if isinstance(tables, GridTables) else _dims_of_rows(sizes[0], rotation, tokens)
    elif sizes[:2] not in ((tokens.batch, tokens.length), (1, tokens.length)):
        raise ValueError(
            f"cos and sin have shape {shape}, but for {tokens} their batch must be {tokens.batch} or 1 and their "
            f"sequence {tokens.length}, in that order whatever the layout. Longer tables go without the batch "
            "dimension."
        )
    else:
        dims = ["b", "s", "hi"][: len(sizes)]
    if len(sizes) == 3 and sizes[2] != 1:
        if any(each.count != sizes[2] for each in heads):
            raise ValueError(
                f"cos and sin have shape {shape}, with a table for each of {sizes[2]} heads, but the arrays that turn "
                f"have {[each.count for each in heads]} heads. All must have that many."
            )
        by_head = dataclasses.replace(heads[0], width=shape[-1])
    dims, lookup = [*axis, *dims, "d"], dims == ["i"]
    cos, sin, *columns = (by_head.to_canonical(tokens.layout, table, dims) for table in jax.tree.leaves(tables))
    # Only tables for each head are large enough for a transpose to matter.
    dim_map = tokens.layout.dim_map(dims) if by_head.count != 1 else None
    rotation = dataclasses.replace(
        rotation, cos=cos, sin=sin, per_channel=tables.per == "channel", lookup=lookup, table_map=dim_map
    )
    if isinstance(tables, GridTables):
        return dataclasses.replace(rotation, column_cos=columns[0], column_sin=columns[1], grid_width=tables.grid_width)
    return dataclasses.replace(rotation, sin=None, holds_angles=True) if isinstance(tables, AngleTable) else rotation


def _dims_of_rows(rows: int, rotation: Rotation, tokens: Tokens) -> Dims:
    positions = rotation.positions
    if positions is None and rotation.offset is None and rows == tokens.length:
        return ["s"]  # Such tables may be sharded along with the sequence.
    needed = tokens.length if positions is None else jax.core.min_dim(positions.size, 1)
    if not checks.is_symbolic(needed) and rows < needed:
        raise ValueError(f"cos and sin have {rows} rows, too few for {tokens}. Pass tables of at least {needed} rows.")
    return ["i"]
