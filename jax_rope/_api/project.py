"""`project_qkv`."""

import dataclasses
from collections.abc import Sequence
from typing import cast

from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_rope._base.checks import Implementation, static_flag
from jax_rope._canonical.angles import WHOLE_HEAD, checked_angles
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.layout import Tokens, layout_with_heads
from jax_rope._canonical.out_sharding import checked_out_sharding
from jax_rope._canonical.packing import HeadOptions, PackingName
from jax_rope._canonical.project_qkv import Projector, project
from jax_rope._canonical.weights import WeightLayout, borrows_kv, checked_linear
from jax_rope._specs import AnyNorm, QueryScale, Rope, Tables


def project_qkv(
    x: ArrayLike,
    weights: ArrayLike | Sequence[ArrayLike | None],
    positions: ArrayLike | None = None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
    bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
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
    linear = checked_linear(x, weights, bias, named, weight_layout)
    sharding = checked_out_sharding(out_sharding, named, linear)
    length = Tokens.of(named, linear.x.shape, named.dims(heads=())).length
    angles = checked_angles(positions, rope, offset, inv_freq, seq_len, scale, lambda: length)
    arguments = Arguments.checked(angles, q_multiplier, implementation, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
    options = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate)
    fuse = None if fuse_matmul is None else static_flag(fuse_matmul, "fuse_matmul")
    if not borrows_kv(weights):
        return project(Projector(options, named, fuse), sharding, linear, arguments)
    if k_norm or v_norm:
        raise ValueError(
            "weights is (wq, None, None), so there is no k or v to normalise. Leave k_norm and v_norm out."
        )
    options = dataclasses.replace(options, borrows_kv=True)
    q, *gates = project(Projector(options, named, fuse), sharding, linear, arguments)
    return cast("tuple[Array, ...]", (q, None, None, *gates))
