"""`apply_rope_qkv` and `apply_rope_joint`."""

from collections.abc import Sequence
from functools import partial

from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import Implementation, known_implementation, shown
from jax_rope._canonical.angles import WHOLE_HEAD, rope_arguments
from jax_rope._canonical.layout import Layout, layout_with_heads
from jax_rope._canonical.multiplier import checked_multiplier
from jax_rope._canonical.norms import checked_norm
from jax_rope._canonical.packing import HeadOptions, PackingName
from jax_rope._canonical.projection import QKV, as_projected, read_projection, require_one_reading
from jax_rope._canonical.qkv import QkvArguments
from jax_rope._canonical.rotate_qkv import rotate_projections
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

    The backward pass writes the gradient in the form of `qkv`. It saves `qkv` only if there is a norm.

    Args:
        qkv: Packed, `[B, S, (H + 2K) * D]` or `[B, S, H + 2K, D]`. Or a tuple `(q, k, v)`, each `[B, S, heads, D]` or
            `[B, S, heads * D]`, where v may have a D of its own. Or, where H = K, `[B, S, 3, H, D]`.
        positions: As for `apply_rope`.
        rope: As for `apply_rope`.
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
        offset: As for `apply_rope`.
        inv_freq: As for `apply_rope`.
        seq_len: As for `apply_rope`.
        scale: As for `apply_rope`.
        implementation: As for `apply_rope`.

    Returns:
        q `[B, S, H, D]`, k and v `[B, S, K, D]` and, if there is one, the gate `[B, S, H, D]`.

    Example:
        ```python
        q, k, v = apply_rope_qkv(x @ w_qkv, num_heads=32, num_kv_heads=8, q_norm=RMSNorm(w_q), k_norm=RMSNorm(w_k))
        ```
    """
    inputs = {"qkv": as_projected(qkv, "qkv")}
    options, named = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate), layout_with_heads(layout)
    require_one_reading(inputs["qkv"], options, layout, "qkv")
    angles = rope_arguments(positions, rope, offset, inv_freq, seq_len, scale, partial(_length, inputs, options, named))
    arguments = QkvArguments.checked(angles, (q_norm, k_norm, v_norm), q_multiplier)
    return rotate_projections(
        list(inputs.values()), arguments, tuple(inputs), options, named, known_implementation(implementation)
    )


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
    inputs = {f"qkvs[{i}]": as_projected(qkv, f"qkvs[{i}]") for i, qkv in enumerate(qkvs)}
    options, named = HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate), layout_with_heads(layout)
    for name, arrays in inputs.items():
        require_one_reading(arrays, options, layout, name)
    arguments = QkvArguments(
        angles=rope_arguments(
            positions, rope, offset, inv_freq, seq_len, scale, partial(_length, inputs, options, named)
        ),
        norms={
            letter: _norms(norm, f"{letter}_norm", len(qkvs))
            for letter, norm in zip(QKV, (q_norm, k_norm, v_norm), strict=True)
        },
        multiplier=checked_multiplier(q_multiplier),
    )
    return rotate_projections(
        list(inputs.values()), arguments, tuple(inputs), options, named, known_implementation(implementation)
    )


def _norms(norm: object, name: str, count: int) -> list[AnyNorm | None]:
    if not isinstance(norm, tuple | list):
        return [checked_norm(norm, name)]
    if len(norm) != count:
        raise ValueError(f"{name} holds {len(norm)} norms, but qkvs {count} inputs. Pass one norm, or one for each.")
    return [checked_norm(each, f"{name}[{i}]") for i, each in enumerate(norm)]


def _length(inputs: dict[str, list[Array]], options: HeadOptions, layout: Layout) -> int:
    return sum(read_projection(arrays, options, layout, name).tokens.length for name, arrays in inputs.items())
