"""`project_qkv` and `project_qkv_and_cache`."""

from collections.abc import Sequence
from typing import cast

from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_rope._api.cache import KCache, VCache
from jax_rope._base.checks import Implementation
from jax_rope._canonical.angles import WHOLE_HEAD, checked_angles
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.cache_address import checked_address
from jax_rope._canonical.caches import require_positions, require_valid_rows
from jax_rope._canonical.kv_caches import KvCaches
from jax_rope._canonical.layout import Tokens, layout_with_heads
from jax_rope._canonical.out_sharding import checked_out_sharding
from jax_rope._canonical.packing import HeadOptions, PackingName
from jax_rope._canonical.project_and_cache import project_and_cache
from jax_rope._canonical.project_qkv import Projector, project
from jax_rope._canonical.weights import WeightLayout, borrows_kv, checked_linear
from jax_rope._specs import AnyNorm, QueryScale, RMSNorm, Rope, Tables


def project_qkv(
    x: ArrayLike,
    weights: ArrayLike | Sequence[ArrayLike | None],
    positions: ArrayLike | None = None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
    bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
    input_norm: RMSNorm | None = None,
    weight_layout: WeightLayout | None = None,
    out_sharding: PartitionSpec | NamedSharding | None = None,
    fuse_matmul: bool | None = None,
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
    offset: ArrayLike = 0,
    inv_freq: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    scale: float | None = None,
    implementation: Implementation = None,
) -> tuple[Array, ...]:
    """Go from the hidden state to q, k and v: `apply_rope_qkv` of `x @ weights + bias`.

    On a Hopper GPU, one kernel multiplies, normalises and rotates. Arguments not listed are `apply_rope_qkv`'s.

    Args:
        x: `[B, S, E]`, or in general `layout` less its heads.
        weights: A tuple `(wq, wk, wv)`, or one packed with `H + 2K` heads. Each is `[E, heads * D]` or `[E, heads, D]`.
            They have x's dtype. Flat ones need `head_dim` or the head counts. `(wq, None, None)` is a layer that
            borrows k and v from another, and gives `None` for them.
        bias: Has the structure and shapes of `weights` less E. In a tuple, any may be `None`.
        input_norm: An `RMSNorm` over E, with a weight `[E]` or none, that is applied to x first. A kernel may apply its
            scale after the product, which changes the last places.
        weight_layout: The order of each weight's dimensions: `"ehd"`, the default, `"hed"` or `"hde"`. PyTorch's flat
            `[heads * D, E]` is `"hde"`.
        out_sharding: That of q, in `layout`'s order. The other results take the same, with heads that it does not
            divide replicated. x and the weights are moved to suit, so each shard runs alone, on Auto axes too.
        fuse_matmul: `True` requires the kernel that multiplies too, and says why where it cannot run. `False` leaves
            the matmul to XLA. `None` picks the faster, but never ties an export to Hopper. The kernel does not round
            the product before the norm, so the two differ in the last places.

    Returns:
        q `[B, S, H, D]`, k and v `[B, S, K, D]` and, if there is one, the gate `[B, S, H, D]`, in x's dtype.

    Example:
        ```python
        q, k, v = project_qkv(x, (wq, wk, wv), positions, head_dim=128, q_norm=RMSNorm(w_q), k_norm=RMSNorm(w_k))
        ```
    """
    named = layout_with_heads(layout)
    linear = checked_linear(x, weights, bias, input_norm, named, weight_layout)
    sharding = checked_out_sharding(out_sharding, named, linear)
    length = Tokens.of(named, linear.x.shape, named.dims(heads=())).length
    angles = checked_angles(positions, rope, offset, inv_freq, seq_len, scale, lambda: length)
    arguments = Arguments.checked(angles, q_multiplier, implementation, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
    options = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate)
    projector = Projector.checked(options, named, fuse_matmul, arguments, borrows_kv=borrows_kv(weights))
    q, *others = project(projector, sharding, linear, arguments)
    return cast("tuple[Array, ...]", (q, None, None, *others) if borrows_kv(weights) else (q, *others))


def project_qkv_and_cache(
    x: ArrayLike,
    weights: ArrayLike | Sequence[ArrayLike | None],
    k_cache: KCache,
    v_cache: VCache,
    positions: ArrayLike | None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
    bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
    input_norm: RMSNorm | None = None,
    weight_layout: WeightLayout | None = None,
    out_sharding: PartitionSpec | NamedSharding | None = None,
    fuse_matmul: bool | None = None,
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
    """Go from the hidden state to q and the caches: `apply_rope_and_cache` of the projection. For inference only.

    On a Hopper GPU, one kernel does it all for a step of few tokens. Arguments not listed are those of `project_qkv`
    and `apply_rope_and_cache`.

    Args:
        weights: As for `project_qkv`. With `(wq, None, None)` there is nothing to store, and the caches come back as
            they are.
        out_sharding: That of q. A cache takes its axes for the batch and the heads, and no others. If the cache has no
            dimension for one, as a paged cache has none for the batch, it stays as it is and XLA's scatter writes it.
        fuse_matmul: `True` requires one kernel for the whole call, and says why where there is none. `False` leaves
            the matmul to XLA. `None` picks the fastest way for the number of tokens, so one call serves prefill too.

    Returns:
        q, the two caches in the form in which they came and, if there is one, the gate.

    Example:
        ```python
        q, k_cache, v_cache = project_qkv_and_cache(
            x, weights, k_cache, v_cache, lengths[:, None], cache_index=lengths, head_dim=128, input_norm=RMSNorm(w_in)
        )
        ```
    """
    named = layout_with_heads(layout)
    linear = checked_linear(x, weights, bias, input_norm, named, weight_layout)
    sharding = checked_out_sharding(out_sharding, named, linear)
    tokens = Tokens.of(named, linear.x.shape, named.dims(heads=()))
    address = checked_address(cache_index, slots, cache_layout, layer, named, heads=True)
    caches = KvCaches.checked(k_cache, v_cache, k_scale, v_scale, address)
    angles = checked_angles(positions, rope, offset, inv_freq, seq_len, scale, lambda: tokens.length)
    arguments = Arguments.checked(angles, q_multiplier, implementation, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
    options = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate)
    projector = Projector.checked(options, named, fuse_matmul, arguments, borrows_kv=borrows_kv(weights))
    if borrows_kv(weights):
        q, *gates = project(projector, sharding, linear, arguments)
        require_positions(address, tokens.length, arguments, offset)
        return (q, k_cache, v_cache, *gates)  # type: ignore[return-value]
    written = project_and_cache(projector, sharding, linear, arguments, caches)
    require_valid_rows(address, caches.given[0], tokens, arguments, offset)
    return cast("tuple[Array, KCache, VCache, *tuple[Array, ...]]", written.in_public_order())
