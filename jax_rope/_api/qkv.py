"""`apply_rope_qkv` and `apply_rope_joint`."""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import Implementation, shown
from jax_rope._canonical.angles import WHOLE_HEAD, checked_angles
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.packing import HeadOptions, PackingName
from jax_rope._canonical.qkv_input import QkvArrays
from jax_rope._canonical.qkv_planner import rotate_qkv
from jax_rope._specs import AnyNorm, QueryScale, Rope, Tables

Qkv = ArrayLike | Sequence[ArrayLike]


def apply_rope_qkv(
    qkv: Qkv,
    positions: ArrayLike | None = None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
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
    """Go from a projection to q, k and v in one kernel: split, normalise and rotate.

    The backward pass writes the gradient in the form of `qkv`. It saves `qkv` only if there is a norm. Arguments not
    listed are `apply_rope`'s.

    Args:
        qkv: Packed, `[B, S, (H + 2K) * D]` or `[B, S, H + 2K, D]`. Or a tuple `(q, k, v)`, each `[B, S, heads, D]` or
            `[B, S, heads * D]`, where v may have a D of its own. Or, where H = K, `[B, S, 3, H, D]`.
        num_heads: H, which a packed array requires. Flat separate arrays need the counts or `head_dim`, and the other
            forms check them if given. Inside `shard_map`, head counts are those of one shard.
        num_kv_heads: K, by default H.
        head_dim: D of q and k, which is checked. Without it, a partial rope cannot tell a wrong head count from a
            right one.
        packing: The order of a packed array. `"concat"`: all q heads, then k, then v. `"grouped"`: K groups of H/K q
            heads, one k and one v, which shards over heads with no communication. `pack_qkv` makes either order.
        gate: Each q head is followed by its gate of D channels (Qwen3.5), so q takes twice the room. The gate is not
            normalised, rotated or scaled.
        layout: `"bshd"` by default, `"shd"` where there is no batch, or another layout with heads. A flat array has
            its other dimensions in that order, and a 3 comes just before the heads.
        q_norm: An `RMSNorm` or `LayerNorm` for q.
        k_norm: One for k.
        v_norm: One for v, on which `after_rope` has no effect.
        q_multiplier: Multiplies q last: a float; one for each token, `[B or 1, S]` or `[S]`; or a `QueryScale`, which
            follows the positions and the offset. It has no derivative.

    Returns:
        q `[B, S, H, D]`, k and v `[B, S, K, D]` and, if there is one, the gate `[B, S, H, D]`.

    Example:
        ```python
        q, k, v = apply_rope_qkv(x @ w_qkv, num_heads=32, num_kv_heads=8, q_norm=RMSNorm(w_q), k_norm=RMSNorm(w_k))
        ```
    """
    options = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate)
    arrays = QkvArrays.checked({"qkv": qkv}, options, layout)
    angles = checked_angles(positions, rope, offset, inv_freq, seq_len, scale, arrays.length)
    arguments = Arguments.checked(angles, q_multiplier, implementation, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
    return rotate_qkv(arrays, arguments)


def apply_rope_joint(
    qkvs: Sequence[Qkv],
    positions: ArrayLike | None = None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    head_dim: int | None = None,
    packing: PackingName = "concat",
    gate: bool = False,
    layout: str | None = None,
    q_norm: AnyNorm | Sequence[AnyNorm | None] | None = None,
    k_norm: AnyNorm | Sequence[AnyNorm | None] | None = None,
    v_norm: AnyNorm | Sequence[AnyNorm | None] | None = None,
    q_multiplier: ArrayLike | QueryScale | None = None,
    offset: ArrayLike = 0,
    inv_freq: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    scale: float | None = None,
    implementation: Implementation = None,
) -> tuple[Array, ...]:
    """Do what `apply_rope_qkv` does to several projections, and join the results along the sequence.

    It is for models that project text and image apart and attend over both (Flux, Qwen-Image). Each input is written
    straight to its place, by one kernel. Arguments not listed are `apply_rope_qkv`'s.

    Args:
        qkvs: A list of what `apply_rope_qkv` takes, in the order of the joined sequence. They may differ in S.
        positions: Those of the joined sequence, which tables and `q_multiplier` cover too.
        q_norm: One norm for all the inputs, or a list with one (or `None`) for each.
        k_norm: As `q_norm`.
        v_norm: As `q_norm`.

    Example:
        ```python
        q, k, v = apply_rope_joint([text, image], positions, rope, num_heads=24, q_norm=[text_q_norm, image_q_norm])
        ```
    """
    if not isinstance(qkvs, tuple | list) or not qkvs:
        raise TypeError(f"qkvs must be a list of one or more projections, such as [text, image], got {shown(qkvs)}.")
    options = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate)
    arrays = QkvArrays.checked({f"qkvs[{i}]": qkv for i, qkv in enumerate(qkvs)}, options, layout)
    angles = checked_angles(positions, rope, offset, inv_freq, seq_len, scale, arrays.length)
    norms = {"q_norm": q_norm, "k_norm": k_norm, "v_norm": v_norm}
    return rotate_qkv(arrays, Arguments.checked(angles, q_multiplier, implementation, len(qkvs), **norms))
