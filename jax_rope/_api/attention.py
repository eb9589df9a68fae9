"""`with_rope`: RoPE for attention modules that take an attention function."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_rope._api.apply import apply_rope
from jax_rope._base.checks import Implementation, as_array, as_positions, concrete, is_symbolic
from jax_rope._specs import Rope


def with_rope(
    attention_fn: Callable[..., Any],
    rope: Rope,
    *,
    positions: ArrayLike | None = None,
    key_positions: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Callable[..., Any]:
    """An attention function that rotates q and k first, for `attention_fn=` in Flax's attention modules.

    The result is called as `attention_fn` is, with query `[..., S, H, D]` and key `[..., T, K, D]`. It also
    takes `input_positions=`, which `flax.nnx` passes on from the module's call, in place of `positions`.
    The query is multiplied by `rope.softmax_scale_factor`.

    One query with more keys and a `mask=` is a step of Flax's cached decoding, unless `key_positions` says
    otherwise: the query is the last key that the mask shows, and the keys have consecutive positions. Flax
    caches keys before the rotation, so each step rotates all of them; `apply_rope_and_cache` does not.

    Args:
        attention_fn: Such as `flax.nnx.dot_product_attention` or `jax.nn.dot_product_attention`.
        rope: The rotation.
        positions: The queries' positions, `[S]` or `[..., S]`, with a leading `A` for a rope with axes.
            The default is 0..S-1, except for a grid's rope, which has none.
        key_positions: The keys' positions, where they are not the queries' (cross-attention).
        seq_len: For `Dynamic` and `LongRope`: a scalar, or `[...]` with one for each sequence.
        implementation: As for `apply_rope`.

    Example:
        ```python
        attention_fn = with_rope(nnx.dot_product_attention, Rope(16))
        layer = nnx.MultiHeadAttention(4, 64, attention_fn=attention_fn, decode=False, rngs=nnx.Rngs(0))
        ```
    """
    if not callable(attention_fn) or not isinstance(rope, Rope):
        raise TypeError(
            f"with_rope takes an attention function and a Rope, got {type(attention_fn).__name__} and "
            f"{type(rope).__name__}; for a layer without RoPE use Rope.identity()"
        )

    def rotate(arrays: tuple[jax.Array, ...], at: ArrayLike | None) -> list[jax.Array]:
        batch = arrays[0].shape[:-3]
        flat = tuple(x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in arrays)
        at = None if at is None else _flatten_batch(as_positions(at, "positions"), batch, rope)
        lengths = _flatten_lengths(seq_len, batch) if rope._needs_seq_len else None
        turned = apply_rope(flat, at, rope, seq_len=lengths, implementation=implementation)
        return [y.reshape(x.shape) for x, y in zip(arrays, turned, strict=True)]

    # flax.linen passes only the keywords that the signature names, so it must be attention_fn's.
    @functools.wraps(attention_fn, updated=())
    def attention(
        query: jax.Array, key: jax.Array, *args: Any, input_positions: ArrayLike | None = None, **kwargs: Any
    ) -> Any:
        if query.ndim < 3 or key.ndim != query.ndim:
            raise ValueError(
                f"with_rope needs query and key as [..., length, heads, width], got {query.shape} and {key.shape}"
            )
        stated = positions if input_positions is None else input_positions
        query_at, key_at = stated, key_positions
        if key_at is None and query.shape[-3] == key.shape[-3]:
            query, key = rotate((query, key), query_at)
        else:
            if key_at is None:
                query_at, key_at = _decode_positions(query, key, kwargs.get("mask"), query_at, rope)
            (query,), (key,) = rotate((query,), query_at), rotate((key,), key_at)
        for at in (stated, key_positions):  # Under `jit`, a broadcast hides their values from `apply_rope`.
            if at is not None:
                rope._require_within(seq_len, functools.partial(concrete, as_positions(at, "positions")))
        if rope.softmax_scale_factor != 1:
            query = query * rope.softmax_scale_factor
        return attention_fn(query, key, *args, **kwargs)

    return attention


def _flatten_batch(positions: jax.Array, batch: tuple[int, ...], rope: Rope) -> jax.Array:
    """Positions for any number of batch axes, as `apply_rope` takes them for one."""
    axes = positions.shape[:1] if rope.axes else ()
    given = positions.shape[len(axes) : -1]
    if len(batch) == 1 or len(given) != len(batch):
        return positions
    spread = jnp.broadcast_to(positions, (*axes, *batch, positions.shape[-1]))
    return spread.reshape(*axes, math.prod(batch), positions.shape[-1])


def _flatten_lengths(seq_len: ArrayLike | None, batch: tuple[int, ...]) -> ArrayLike | None:
    if len(batch) < 2 or seq_len is None or is_symbolic(seq_len):
        return seq_len
    lengths = as_array(seq_len, "seq_len")
    if lengths.shape not in ((), batch):
        raise ValueError(f"seq_len has shape {lengths.shape}, but must be a scalar or have the batch's shape {batch}")
    return lengths.reshape(-1) if lengths.ndim else seq_len


def _decode_positions(
    query: jax.Array, key: jax.Array, mask: jax.Array | None, stated: ArrayLike | None, rope: Rope
) -> tuple[jax.Array, jax.Array]:
    """The positions of one query and of the cache that it attends to."""
    batch, rows = query.shape[:-3], key.shape[-3]
    if query.shape[-3] != 1 or mask is None or rope.axes:
        raise ValueError(
            f"with_rope cannot tell where {query.shape[-3]} queries sit among {rows} keys; pass positions= "
            "and key_positions="
        )
    row = jnp.broadcast_to(jnp.arange(rows, dtype=jnp.int32), (*batch, rows))
    visible = jnp.broadcast_to(mask, (*batch, query.shape[-2], 1, rows)).astype(bool).any(axis=(-3, -2))
    current = jnp.where(visible, row, 0).max(axis=-1, keepdims=True)
    if rope._needs_seq_len:
        row = jnp.minimum(row, current)  # Later rows are masked, and may lie beyond `seq_len`.
    if stated is None:
        return current, row
    position = jnp.broadcast_to(as_positions(stated, "positions"), current.shape)
    return position, position + (row - current).astype(position.dtype)
