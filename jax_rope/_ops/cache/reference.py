"""Quantising and storing heads in a cache of any layout, in plain `jax.numpy`."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rope._base.trig import split_mantissa
from jax_rope._jax.hints import replicate_last_dim
from jax_rope._ops.plan import IN_GROUP, POSITION_AXIS, RANK, CacheWrite, Rotation
from jax_rope._ops.rotation import reference


def quantize(heads: Array, write: CacheWrite, buffers: Sequence[Array]) -> list[Array]:
    """Return the heads in the cache's dtype and, if it keeps them, their scales."""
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
    """Scatter canonical heads into a cache or its scales. `members` has two arrays if it holds both k and v."""
    if 0 in cache.shape:
        return cache
    like = members[0]
    vmap_rank = like.ndim - RANK
    dims = write.layout[: cache.ndim - vmap_rank]  # Scales may leave out `d`.
    sizes = dict(zip(dims, cache.shape[vmap_rank:], strict=True))

    def by_token(array: Array) -> Array:
        """To `[..., batch, sequence, groups, heads in a group, last]`."""
        order = (POSITION_AXIS, rotation.batch_axis, rotation.sequence_axis, rotation.head_axis, IN_GROUP, -1)
        return array.transpose(*range(vmap_rank), *(array.ndim + axis for axis in order)).squeeze(vmap_rank)

    heads = [by_token(member) for member in members]
    # Where rows may repeat, a GPU stores with atomics, which take six times as long.
    unique = write.consecutive
    if partitioned and heads[0].shape[-4] == 1:
        # XLA turns a scatter of one row into slices, and may then read another shard's row where it has nothing to
        # write. Writing the token twice keeps it a scatter.
        heads, unique = [jnp.repeat(each, 2, -4) for each in heads], False
    tokens = heads[0].shape[:-3]
    window = [dim for dim in dims if dim not in ("l", "b", "p", "s")]
    two_is_first = "".join(window).startswith("2")
    updates = jnp.stack(heads, -4 if two_is_first else -2).reshape(*tokens, *(sizes[dim] for dim in window))

    by_dim = _scatter_indices(write, sizes, reference.sequence_index(rotation, like))
    indices = jnp.concatenate(
        [jnp.broadcast_to(by_token(index)[..., 0, 0, :], (*tokens, 1)) for index in by_dim.values()], -1
    )
    # XLA's partitioner aborts where updates are sharded more finely than the cache along a window dimension. So on
    # several devices the only one is `d`, along which updates are unsharded, and each head has an index of its own.
    indexed = [dim for dim in window if partitioned and dim != "d"]
    indices = lax.broadcast_in_dim(
        indices,
        (*tokens, *(sizes[dim] for dim in indexed), len(by_dim)),
        (*range(len(tokens)), len(tokens) + len(indexed)),
    )
    updates = replicate_last_dim(updates) if partitioned and "d" in window else updates
    index_dims = ["b", "s", *indexed]
    batching = [dim for dim in dims if dim in ("b", *indexed)]
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(len(index_dims), 2 + len(window))),
        inserted_window_dims=tuple(sorted(map(dims.index, by_dim))),
        scatter_dims_to_operand_dims=tuple(map(dims.index, by_dim)),
        operand_batching_dims=tuple(map(dims.index, batching)),
        scatter_indices_batching_dims=tuple(map(index_dims.index, batching)),
    )

    def scatter(cache: Array, indices: Array, updates: Array) -> Array:
        return lax.scatter(cache, indices, updates, numbers, unique_indices=unique, mode="drop")

    for _ in range(vmap_rank):
        scatter = jax.vmap(scatter)
    return scatter(cache, indices, updates)


def _scatter_indices(write: CacheWrite, sizes: dict[str, int], steps: Array) -> dict[str, Array]:
    """Return the index along `l`, `p` and `s`, in the cache's order. What is not to be written is out of range."""

    def within(index: Array, size: int) -> Array:
        return jnp.where((index < 0) | (index >= size), size, index.astype(np.int32))

    rows = sizes.get("p", 1) * sizes["s"]
    row = within(write.index, rows)
    by_dim = {"s": within(row + steps, rows) if write.consecutive else row}
    if "p" in sizes:
        by_dim["p"], by_dim["s"] = jnp.divmod(by_dim["s"], sizes["s"])
    if write.layer is not None:
        by_dim["l"] = within(write.layer, sizes["l"])
    return {dim: by_dim[dim] for dim in sizes if dim in by_dim}
