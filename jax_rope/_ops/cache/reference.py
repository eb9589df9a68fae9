"""Quantising and storing heads in a cache of any layout, in plain `jax.numpy`."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rope._base.trig import split_mantissa
from jax_rope._jax.hints import unsplit_last
from jax_rope._ops.plan import FIRST_ROW, INNER, RANK, CacheWrite, Rotation
from jax_rope._ops.rotation import reference


def stored_form(heads: Array, write: CacheWrite, buffers: Sequence[Array]) -> list[Array]:
    """Return what the cache is to hold and, if it keeps them, the heads' scales."""
    dtype = buffers[write.values].dtype
    if dtype.itemsize > 1:
        return [heads.astype(dtype)]
    limit = 127.0 if dtype == np.int8 else float(jnp.finfo(dtype).max)
    scales = [] if write.scales is None else [_head_scales(heads, limit, buffers[write.scales].dtype)]
    divisor = scales[0] if scales else write.fixed_scale
    values = jnp.clip(heads if divisor is None else _divide(heads, divisor.astype(heads.dtype)), -limit, limit)
    if dtype == np.int8:
        values = jnp.where(jnp.isnan(values), 0, jnp.round(values))
    return [values.astype(dtype), *scales]


def _divide(values: Array, divisor: Array) -> Array:
    """XLA's quotient may be off in the last places, which moves ties. One step with an exact remainder mends it."""
    estimate = values / divisor
    remainder = values
    for left, right in itertools.product(split_mantissa(estimate), split_mantissa(divisor)):
        remainder -= left * right
    return jnp.where(jnp.isfinite(remainder) & (remainder != 0), estimate + remainder / divisor, estimate)


def _head_scales(heads: Array, limit: float, dtype: DTypeLike) -> Array:
    ranges = jnp.finfo(dtype), jnp.finfo(heads.dtype)
    least, most = max(float(info.tiny) for info in ranges), min(float(info.max) for info in ranges)
    largest = jnp.abs(heads).max(-1, keepdims=True, initial=0)
    scales = jnp.clip(_divide(largest, jnp.full_like(largest, limit)), least, most)
    # Without the barrier, XLA may skip this rounding on the way to the division.
    return lax.optimization_barrier(jnp.where(jnp.isfinite(heads).all(-1, keepdims=True), scales, np.nan).astype(dtype))


def store(cache: Array, members: Sequence[Array], write: CacheWrite, rotation: Rotation, *, partitioned: bool) -> Array:
    """Scatter canonical heads into a cache or its scales. Where the layout has a `2`, there are two `members`."""
    if 0 in cache.shape:
        return cache
    like = members[0]
    mapped = like.ndim - RANK
    dims = write.layout[: cache.ndim - mapped]  # Scales may leave out `d`.
    sizes = dict(zip(dims, cache.shape[mapped:], strict=True))

    def by_token(array: Array) -> Array:
        """To `[..., batch, sequence, groups, inner heads, last]`."""
        rows = [axis for axis in range(FIRST_ROW, INNER) if axis not in (rotation.sequence_axis, rotation.head_axis)]
        order = (-RANK, *rows, rotation.sequence_axis, rotation.head_axis, INNER, -1)
        return array.transpose(*range(mapped), *(array.ndim + axis for axis in order)).squeeze(mapped)

    heads = [by_token(member) for member in members]
    if partitioned and heads[0].shape[-4] == 1:
        # XLA turns a scatter of one row into slices, and may then read another shard's row where it has nothing to
        # write. Writing the token twice keeps it a scatter.
        heads = [jnp.repeat(each, 2, -4) for each in heads]
    tokens = heads[0].shape[:-3]
    window = [dim for dim in dims if dim not in ("l", "b", "p", "s")]
    two_is_first = "".join(window).startswith("2")
    updates = jnp.stack(heads, -4 if two_is_first else -2).reshape(*tokens, *(sizes[dim] for dim in window))

    places = _places(write, sizes, reference.sequence_index(rotation, like))
    indices = jnp.concatenate(
        [jnp.broadcast_to(by_token(index)[..., 0, 0, :], (*tokens, 1)) for index in places.values()], -1
    )
    # XLA's partitioner aborts where updates are split more finely than the cache along a window dimension. So on
    # several devices the only one is the width, whose updates stay whole, and each head has an index of its own.
    indexed = [dim for dim in window if partitioned and dim != "d"]
    indices = lax.broadcast_in_dim(
        indices,
        (*tokens, *(sizes[dim] for dim in indexed), len(places)),
        (*range(len(tokens)), len(tokens) + len(indexed)),
    )
    updates = unsplit_last(updates) if partitioned and "d" in window else updates
    index_dims = ["b", "s", *indexed]
    batching = [dim for dim in dims if dim in ("b", *indexed)]
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(len(index_dims), 2 + len(window))),
        inserted_window_dims=tuple(sorted(map(dims.index, places))),
        scatter_dims_to_operand_dims=tuple(map(dims.index, places)),
        operand_batching_dims=tuple(map(dims.index, batching)),
        scatter_indices_batching_dims=tuple(map(index_dims.index, batching)),
    )

    def scatter(cache: Array, indices: Array, updates: Array) -> Array:
        return lax.scatter(cache, indices, updates, numbers, mode="drop")

    for _ in range(mapped):
        scatter = jax.vmap(scatter)
    return scatter(cache, indices, updates)


def _places(write: CacheWrite, sizes: dict[str, int], steps: Array) -> dict[str, Array]:
    """Return the index along `l`, `p` and `s`, in the cache's order. What is not to be written is out of range."""

    def within(index: Array, size: int) -> Array:
        return jnp.where((index < 0) | (index >= size), size, index.astype(np.int32))

    rows = sizes.get("p", 1) * sizes["s"]
    row = within(write.index, rows)
    places = {"s": within(row + steps, rows) if write.consecutive else row}
    if "p" in sizes:
        places["p"], places["s"] = jnp.divmod(places["s"], sizes["s"])
    if write.layer is not None:
        places["l"] = within(write.layer, sizes["l"])
    return {dim: places[dim] for dim in sizes if dim in places}
