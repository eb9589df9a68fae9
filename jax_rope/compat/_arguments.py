"""Argument checks that speak in the original kernels' names rather than those of `apply_rope_tables`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_rope._base.checks import as_floats, is_symbolic
from jax_rope._jax import mesh


def float_array(name: str, value: ArrayLike, *dims: str | int) -> jax.Array:
    """Returns `value` as a floating-point array. Among `dims`, a number is required and a name is free."""
    array = jnp.asarray(as_floats(value, name))
    fits = array.ndim == len(dims) and all(
        isinstance(dim, str) or dim == size for dim, size in zip(dims, array.shape, strict=True)
    )
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, dims))}], but has {array.shape}")
    return array


def head_width(name: str, x: jax.Array, multiple_of: int = 2) -> int:
    """Returns the size of the last axis of `x`, which must split into whole pairs."""
    if x.shape[-1] % multiple_of:
        raise ValueError(
            f"the head width of {name} must be a multiple of {multiple_of}, but {name} has shape {x.shape}"
        )
    return x.shape[-1]


def require_rows(name: str, table: ArrayLike, count: int) -> None:
    """Refuses a table that stops before position `count - 1`. With symbolic sizes, such rows read as NaN."""
    rows = jnp.shape(table)[0]
    if not is_symbolic(rows, count) and rows < count:
        raise ValueError(f"{name} has {rows} rows, but {count} positions are read; build a longer table")


def first_rows(name: str, table: jax.Array, count: int) -> jax.Array:
    """Returns the rows that `count` positions read, so that preparing a long table costs no more."""
    require_rows(name, table, count)
    if table.shape[0] == count:
        return table
    # A slice would spread a sharded sequence over all the table's rows, and then exchange them.
    table = mesh.reshard(table, (None, *mesh.spec_of(table)[1:]), mesh.mesh_of(table))
    return jnp.take(table, jnp.arange(count), axis=0, unique_indices=True, indices_are_sorted=True)
