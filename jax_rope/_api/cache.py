"""`apply_rope_and_cache`."""

from typing import TypeVar, cast

from jax import Array
from jax.typing import ArrayLike

from jax_rope._api.qkv import Qkv
from jax_rope._base.checks import Implementation
from jax_rope._canonical.angles import WHOLE_HEAD, checked_angles
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.cache_address import checked_address
from jax_rope._canonical.caches import require_valid_rows
from jax_rope._canonical.kv_caches import KvCaches, rotate_and_cache
from jax_rope._canonical.layout import Tokens
from jax_rope._canonical.packing import HeadOptions, PackingName
from jax_rope._canonical.qkv_input import QkvArrays
from jax_rope._specs import AnyNorm, Quantized, QueryScale, Rope, Tables

KCache = TypeVar("KCache", bound=ArrayLike | Quantized)
VCache = TypeVar("VCache", bound=ArrayLike | Quantized | None)


def apply_rope_and_cache(
    qkv: Qkv,
    k_cache: KCache,
    v_cache: VCache,
    positions: ArrayLike | None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
    cache_index: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    cache_layout: str | None = None,
    layer: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    head_dim: int | None = None,
    packing: PackingName = "concat",
    gate: bool = False,
    layout: str | None = None,
    q_norm: AnyNorm | None = None,
    k_norm: AnyNorm | None = None,
    v_norm: AnyNorm | None = None,
    q_multiplier: ArrayLike | QueryScale | None = None,
    offset: ArrayLike | None = None,
    inv_freq: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    scale: float | None = None,
    implementation: Implementation = None,
) -> tuple[Array, KCache, VCache, *tuple[Array, ...]]:
    """Do what `apply_rope_qkv` does, writing k and v straight into their caches. For inference only.

    Donate the caches, or carry them in a `scan` or `while_loop`, and they are updated in place. Where a token is stored
    is independent of its position, so exactly one of `cache_index` and `slots` is required. A token whose own index
    is negative or too large is padding, and is not written. Padding may also share a spare row, whose content is then
    unspecified. Arguments not listed are `apply_rope_qkv`'s.

    Args:
        k_cache: An array in any float dtype of 16 bits or more, float8_e4m3fn or int8, or a `Quantized`.
        v_cache: As `k_cache`, or `None` where `cache_layout` has a `2`, and `k_cache` holds both.
        positions: As for `apply_rope`. `None` needs an `offset`, or a concrete `cache_index` of 0, unless the rope is
            `Rope.identity()` or tables with a row for each token, and no `QueryScale` needs them.
        cache_index: The first row to write, a scalar or `[B]`, or every row, `[B, S]`. Without a batch, a scalar or
            `[S]`. A sequence whose first row is negative is not written at all. Tokens that run from a first row past
            the cache's end are an error if that row is concrete, and are not written if it is traced.
        slots: `[B, S]`, or `[S]` without a batch: each token's `page * page_size + row`.
        cache_layout: The caches' dimensions, in any order that ends in `d`: `l` layer, `b` batch (with `cache_index`),
            `p` page (with `slots`; without it, `s` is the flat slot), `s` row, `h` head, `d` channel, and `2`, which
            holds k at 0 and v at 1. `(h2)` is one dimension in which k and v alternate, and `(2h)` has all k heads
            first. By default `"bshd"` (`"shd"` without a batch) with `cache_index`, and `"pshd"` with `slots`.
        layer: The index along `l`. Out of range, it is an error if concrete, and writes nothing if traced.
        k_scale: A positive scalar or `[K]`. An 8-bit array stores `value / scale`, rounded to nearest and saturating.
            It is 1 by default for float8. int8 requires it, stays within ±127, and stores 0 for NaN.
        v_scale: As `k_scale`.

    Returns:
        q, the two caches in the form in which they came and, if there is one, the gate.

    Example:
        ```python
        q, k_cache, v_cache = apply_rope_and_cache(
            x @ w_qkv, k_cache, v_cache, lengths[:, None], cache_index=lengths, num_heads=32, num_kv_heads=8
        )
        ```
    """
    options = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate)
    arrays = QkvArrays.checked({"qkv": qkv}, options, layout)
    address = checked_address(cache_index, slots, cache_layout, layer, arrays.layout, heads=True)
    caches = KvCaches.checked(k_cache, v_cache, k_scale, v_scale, address)
    angles = checked_angles(positions, rope, offset, inv_freq, seq_len, scale, arrays.length)
    arguments = Arguments.checked(angles, q_multiplier, implementation, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
    written = rotate_and_cache(arrays, arguments, caches)
    require_valid_rows(address, caches.given[0], Tokens.of(arrays.layout, written.results[0].shape), arguments, offset)
    return cast("tuple[Array, KCache, VCache, *tuple[Array, ...]]", written.in_public_order())
