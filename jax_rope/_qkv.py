"""`apply_rope_qkv`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rope._angles import WHOLE_HEAD, RopeArguments, plan_rope, rope_arguments
from jax_rope._apply import Implementation
from jax_rope._checks import as_floats, known_implementation
from jax_rope._core.op import Operands
from jax_rope._core.plan import Angles, Stream, Turn
from jax_rope._core.primitive import evaluate
from jax_rope._core.rotation import Rotate, plain_part
from jax_rope._layout import Layout, Tokens, checked_layout
from jax_rope._norm import RMSNorm, checked_norm, plan_norm
from jax_rope._packing import Packing, PackingName, from_groups, to_groups
from jax_rope._rope import Rope


def apply_rope_qkv(
    qkv: ArrayLike,
    positions: ArrayLike | None = None,
    rope: Rope = WHOLE_HEAD,
    *,
    num_heads: int,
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
    """Split one projection into q, k and v, normalising and rotating q and k on the way, in one kernel.

    The backward pass writes one packed gradient. It saves `qkv` if there is a norm, and nothing otherwise.

    Args:
        qkv: `[B, S, (H + 2K) * D]` or `[B, S, H + 2K, D]`.
        positions: As for `apply_rope`.
        rope: As for `apply_rope`.
        num_heads: H. Inside `shard_map`, head counts are those of one shard.
        num_kv_heads: K, by default H.
        packing: `"concat"`: all q heads, then k, then v. `"grouped"`: K groups of H/K q heads, one k and one v,
            which shards over heads with no communication. `pack_qkv` puts weights in either order.
        layout: `"bshd"` by default, `"shd"` where there is no batch, or another layout with heads. Those that do
            not end in `hd` cost a transpose.
        q_norm: An `RMSNorm` for q.
        k_norm: An `RMSNorm` for k.
        offset: As for `apply_rope`.
        inv_freq: As for `apply_rope`.
        seq_len: As for `apply_rope`.
        scale: As for `apply_rope`.
        implementation: As for `apply_rope`.

    Returns:
        q `[B, S, H, D]`, and k and v `[B, S, K, D]`.

    Example:
        ```python
        q, k, v = apply_rope_qkv(x @ w_qkv, num_heads=32, num_kv_heads=8, q_norm=RMSNorm(w_q), k_norm=RMSNorm(w_k))
        ```
    """
    return _apply_qkv(
        as_floats(qkv, "qkv"),
        rope_arguments(positions, rope, offset, inv_freq, seq_len, scale),
        (checked_norm(q_norm, "q_norm"), checked_norm(k_norm, "k_norm")),
        Packing.checked(num_heads, num_kv_heads, packing),
        layout_with_heads(layout),
        known_implementation(implementation),
    )


@partial(jax.jit, static_argnums=(3, 4, 5))
def _apply_qkv(
    qkv: Array,
    arguments: RopeArguments,
    norms: Sequence[RMSNorm | None],
    packing: Packing,
    given: Layout,
    implementation: str | None,
) -> tuple[Array, Array, Array]:
    layout = Layout(given.letters.replace("h", "").replace("d", "hd"))
    plan = plan_packed(qkv, arguments, norms, packing, given, layout)
    operands = Operands(plan.angles, (plain_part(plan.array, plan.weights),))
    [results] = evaluate(Rotate(implementation, plan.turn, (plan.streams,)), operands)
    q, k, v = (reorder(merge_groups(result, layout), layout.letters, given.letters) for result in results)
    return q, k, v


def layout_with_heads(layout: Any) -> Layout:
    named = Layout.named(checked_layout(layout) or "bshd")
    if "h" not in named.letters:
        raise ValueError(f"layout={layout!r} has no heads, but q, k and v do. Pass layout='bshd' or 'shd'.")
    return named


class PackedPlan(NamedTuple):
    array: Array
    tokens: Tokens
    turn: Turn
    angles: Angles
    streams: tuple[Stream, ...]
    weights: list[Array | None]


def plan_packed(
    qkv: Array,
    arguments: RopeArguments,
    norms: Sequence[RMSNorm | None],
    packing: Packing,
    given: Layout,
    layout: Layout,
) -> PackedPlan:
    """Plan for a projection in the `given` layout, to be computed in `layout`, which ends in heads and width."""
    axis = len(layout.letters) - 2
    if qkv.ndim == axis + 1:
        width = packing.head_width(qkv.shape, "qkv")
        qkv = reorder(qkv, given.letters.replace("h", ""), layout.letters.replace("h", ""))
    elif qkv.ndim == axis + 2 and given.size(qkv.shape, "h") == packing.total:
        width, qkv = qkv.shape[-1], reorder(qkv, given.letters, layout.letters)
    else:
        raise ValueError(
            f"qkv has shape {qkv.shape}, but with {packing}, in layout {given.letters!r}, it must have {axis + 1} "
            f"dimensions ending in {packing.total} * D, or {axis + 2} with {packing.total} heads. Check the head "
            "counts; without a batch, pass layout='shd'."
        )
    tokens = Tokens(layout, qkv.shape)
    turn, angles = plan_rope(
        arguments, tokens, [width], [packing.heads, packing.kv_heads], groups=packing.groups
    )
    array = layout.place(
        to_groups(qkv, axis, packing.grouped(packing.total, width)), layout.letters[:-1] + "id"
    )
    return PackedPlan(
        array, tokens, turn, angles, *plan_streams(packing.in_group, norms, [width] * 2, layout)
    )


def plan_streams(
    heads: Sequence[int], norms: Sequence[RMSNorm | None], widths: Sequence[int], layout: Layout
) -> tuple[tuple[Stream, ...], list[Array | None]]:
    """Return the streams of q, k and v, and their weights."""
    (q_norm, q_weight), (k_norm, k_weight) = map(plan_norm, norms, widths, [layout] * 2, ("q_norm", "k_norm"))
    streams = Stream(heads[0], norm=q_norm), Stream(heads[1], norm=k_norm), Stream(heads[2], turns=False)
    return streams, [q_weight, k_weight, None]


def merge_groups(result: Array, layout: Layout) -> Array:
    return from_groups(lax.squeeze(result, [0] if "b" in layout.letters else [0, 1]))


def reorder(array: Array, letters: str, wanted: str) -> Array:
    return jnp.transpose(array, [letters.index(letter) for letter in wanted])
