"""`apply_rope_qkv`."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import Implementation, as_floats, known_implementation
from jax_rope._canonical.angles import WHOLE_HEAD, RopeArguments, rope_arguments
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.norms import checked_norm
from jax_rope._canonical.packing import Packing, PackingName
from jax_rope._canonical.qkv import layout_with_heads, plan_packed, restore_heads
from jax_rope._jax.op import Operands
from jax_rope._jax.primitive import evaluate
from jax_rope._ops.plan import Forms
from jax_rope._ops.rotation import Rotate
from jax_rope._specs.norms import RMSNorm
from jax_rope._specs.rope import Rope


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
    layout = Layout(given.without_heads().letters.replace("d", "hd"))
    plan = plan_packed(qkv, arguments, norms, packing, given, layout)
    op = Rotate(implementation, plan.turn, plan.streams, Forms(plan.form, layout.form))
    [results] = evaluate(op, Operands(plan.angles, plan.parts))
    q, k, v = (restore_heads(result, layout, given) for result in results)
    return q, k, v
