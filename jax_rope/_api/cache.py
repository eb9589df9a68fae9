"""`apply_rope_and_cache`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base import checks
from jax_rope._base.checks import Implementation
from jax_rope._canonical.angles import WHOLE_HEAD, RopeArguments, rope_arguments
from jax_rope._canonical.layout import Layout, Tokens
from jax_rope._canonical.norms import checked_norm
from jax_rope._canonical.packing import Packing, PackingName, to_groups
from jax_rope._canonical.qkv import layout_with_heads, plan_packed, plan_separate, restore_heads
from jax_rope._jax import mesh
from jax_rope._jax.op import Operands, Part, flatten
from jax_rope._jax.primitive import bind
from jax_rope._ops.cache_write import RotateAndCache
from jax_rope._ops.plan import Forms, StreamSides
from jax_rope._specs.norms import RMSNorm
from jax_rope._specs.rope import Rope


class _Cache(NamedTuple):
    array: Any
    scale: Any


def apply_rope_and_cache(
    qkv: ArrayLike | tuple[ArrayLike, ArrayLike, ArrayLike],
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    positions: ArrayLike | None,
    rope: Rope = WHOLE_HEAD,
    *,
    cache_index: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    packing: PackingName = "concat",
    layout: str | None = None,
    q_norm: RMSNorm | None = None,
    k_norm: RMSNorm | None = None,
    offset: ArrayLike = 0,
    inv_freq: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    scale: float | None = None,
    implementation: Implementation = None,
) -> tuple[Array, Array, Array]:
    """Do what `apply_rope_qkv` does, writing k and v straight into their caches. For inference only.

    Donate the caches, or carry them in a `scan` or `while_loop`, and they are updated in place. Where a token is stored
    is independent of its position, so exactly one of `cache_index` and `slots` is required. A negative or too large
    index writes nothing, and what a repeated one holds is unspecified. Arguments not listed are `apply_rope_qkv`'s.

    Args:
        qkv: A packed projection, or a tuple `(q, k, v)`, which needs no head counts.
        k_cache: `[B, S_max, K, D]` with `cache_index`, or `[pages, page_size, K, D]` with `slots`, whatever the layout.
            With `cache_index` and no batch, `[S_max, K, D]`. Any float dtype of 16 bits or more, or float8_e4m3fn.
        v_cache: As `k_cache`.
        positions: As for `apply_rope`.
        cache_index: The first row to write, a scalar or `[B]`, or every row, `[B, S]`. A sequence whose first row is
            negative is not written at all. Without a batch, a scalar or `[S]`.
        slots: `[B, S]`, or `[S]` without a batch: each token's `page * page_size + row`.
        k_scale: For a float8 cache, which stores `value / scale`, saturating. A scalar or `[K]`, by default 1.
        v_scale: As `k_scale`.

    Returns:
        q and the two updated caches.

    Example:
        ```python
        q, k_cache, v_cache = apply_rope_and_cache(
            x @ w_qkv, k_cache, v_cache, lengths[:, None], cache_index=lengths, num_heads=32, num_kv_heads=8
        )
        ```
    """
    if (cache_index is None) == (slots is None):
        raise ValueError(
            "Pass exactly one of cache_index, for caches [B, S_max, K, D], and slots, for caches "
            "[pages, page_size, K, D]. Positions do not say where a token is stored."
        )
    index = checks.as_integers(*((cache_index, "cache_index") if slots is None else (slots, "slots")))
    inputs, order = _checked_inputs(qkv, num_heads, num_kv_heads, packing)
    return _apply_and_cache(
        inputs,
        (_checked_cache(k_cache, k_scale, "k"), _checked_cache(v_cache, v_scale, "v")),
        index,
        rope_arguments(positions, rope, offset, inv_freq, seq_len, scale),
        (checked_norm(q_norm, "q_norm"), checked_norm(k_norm, "k_norm")),
        order,
        (num_heads, num_kv_heads) if order is None else None,
        layout_with_heads(layout),
        slots is not None,
        checks.known_implementation(implementation),
    )


def _checked_inputs(qkv: Any, num_heads: Any, num_kv_heads: Any, packing: Any) -> tuple[list[Any], Packing | None]:
    if isinstance(qkv, tuple | list):
        if len(qkv) != 3:
            raise ValueError(f"qkv must be one packed array or the three arrays (q, k, v), got {len(qkv)} arrays.")
        return [checks.as_floats(array, name) for array, name in zip(qkv, "qkv", strict=True)], None
    if num_heads is None:
        raise TypeError("A packed qkv needs num_heads, and num_kv_heads if that differs. Or pass a tuple (q, k, v).")
    return [checks.as_floats(qkv, "qkv")], Packing.checked(num_heads, num_kv_heads, packing)


def _checked_cache(cache: Any, scale: Any, letter: str) -> _Cache:
    array = checks.as_array(cache, f"{letter}_cache")
    if array.dtype != jnp.float8_e4m3fn:
        if array.dtype not in checks.FLOAT_DTYPES:
            raise TypeError(
                f"{letter}_cache must be float32, bfloat16, float16, float64 or float8_e4m3fn, got {array.dtype}."
            )
        if scale is not None:
            raise ValueError(
                f"{letter}_scale is for a float8_e4m3fn cache, but {letter}_cache is {array.dtype}. Leave it out."
            )
    if scale is not None:
        scale = checks.as_array(scale, f"{letter}_scale").astype(np.float32)
        if isinstance(scale, np.ndarray) and not np.all(np.isfinite(scale) & (scale != 0)):
            raise ValueError(f"Values are divided by {letter}_scale, so it must be finite and not 0, got {scale}.")
    return _Cache(array, scale)


@partial(jax.jit, static_argnums=(5, 6, 7, 8, 9))
def _apply_and_cache(
    inputs: list[Array],
    caches: Sequence[_Cache],
    index: Array,
    arguments: RopeArguments,
    norms: Sequence[RMSNorm | None],
    packing: Packing | None,
    stated_heads: Any,
    given: Layout,
    paged: bool,
    implementation: str | None,
) -> tuple[Array, Array, Array]:
    layout = Layout("bshd" if "b" in given.letters else "shd")
    if packing is None:
        plan = plan_separate(inputs, arguments, norms, stated_heads, given, layout)
    else:
        plan = plan_packed(inputs[0], arguments, norms, packing, given, layout)
    rows, consecutive = _place_index(index, plan.tokens, paged)

    parts, cache_of_stream = [], zip("qkv", (None, *caches), strict=True)
    for streams, part in zip(plan.streams, plan.parts, strict=True):
        sides = list(part.sides)
        buffers: list[Array | None] = [None] * len(streams)
        for i, stream in enumerate(streams):
            letter, cache = next(cache_of_stream)
            if cache is None:
                continue
            head_shape = (part.arrays.shape[-3], stream.heads, part.arrays.shape[-1])
            buffers[i] = _place_cache(cache.array, letter, head_shape, plan.tokens, paged)
            sides[i] = StreamSides(sides[i].weight, rows, _place_scale(cache.scale, letter, head_shape, layout))
        parts.append(Part(part.arrays, tuple(sides), tuple(buffers)))
    shapes = [cache.array.shape for cache in caches]
    if shapes[0][:-2] != shapes[1][:-2]:
        raise ValueError(f"k_cache and v_cache must have the same rows, got shapes {shapes}.")

    forms = Forms(plan.form, layout.form, Layout("bshd"[-len(shapes[0]) :]).form)
    op = RotateAndCache(implementation, plan.turn, plan.streams, forms, paged=paged, consecutive=consecutive)
    q, *updated = flatten(bind(op, Operands(plan.angles, tuple(parts))))
    k_cache, v_cache = (
        mesh.reshape(new, old.array.shape, mesh.spec_of(old.array)) for new, old in zip(updated, caches, strict=True)
    )
    return restore_heads(q, layout, given), k_cache, v_cache


def _place_index(index: Array, tokens: Tokens, paged: bool) -> tuple[Array, bool]:
    """Return the canonical index, and whether it gives only each sequence's first row."""
    if not paged and index.ndim < 1 + tokens.batched:
        return tokens.per_sequence(index, "cache_index"), True
    if paged and index.shape not in (
        (tokens.batch, tokens.length),
        (tokens.length,) if tokens.batch == 1 else None,
    ):
        wanted = (tokens.batch, tokens.length) if tokens.batched else (tokens.length,)
        raise ValueError(
            f"slots has shape {index.shape}, but for {tokens} it must have shape {wanted}: one for each token."
        )
    return tokens.per_token(index, "slots" if paged else "cache_index"), False


def _place_cache(cache: Array, letter: str, head_shape: tuple[int, int, int], tokens: Tokens, paged: bool) -> Array:
    groups, in_group, width = head_shape
    rows = ("pages", "page_size") if paged else (tokens.batch, "S_max") if tokens.batched else ("S_max",)
    wanted = (*rows, groups * in_group, width)
    if cache.ndim != len(wanted) or any(
        not isinstance(a, str) and a != b for a, b in zip(wanted, cache.shape, strict=True)
    ):
        raise ValueError(
            f"{letter}_cache has shape {cache.shape}, but for {tokens}, with {'slots' if paged else 'cache_index'}, it "
            f"must have shape [{', '.join(map(str, wanted))}]."
        )
    grouped = to_groups(cache, -2, head_shape)
    return tokens.layout.place(grouped, "bshid"[-grouped.ndim :])


def _place_scale(scale: Array | None, letter: str, head_shape: tuple[int, int, int], layout: Layout) -> Array | None:
    groups, in_group, _ = head_shape
    if scale is None or scale.ndim == 0:
        return None if scale is None else layout.place(scale, "")
    if scale.shape != (groups * in_group,):
        raise ValueError(
            f"{letter}_scale has shape {scale.shape}, but must be a scalar or have shape ({groups * in_group},)."
        )
    return layout.place(to_groups(scale, 0, (groups, in_group, 1)), "hid")
