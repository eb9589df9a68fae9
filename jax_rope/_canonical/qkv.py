"""Describes q, k and v, packed or separate, as streams.

The caller's layout is `given`. They are computed in `layout`, which ends in heads and width, so that a packed
projection's groups and the heads inside them are neighbours.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_rope._canonical.angles import RopeArguments, plan_rope
from jax_rope._canonical.layout import Layout, Tokens, checked_layout, shared_tokens
from jax_rope._canonical.norms import plan_norm
from jax_rope._canonical.packing import Packing, from_groups, to_groups
from jax_rope._jax.op import Part
from jax_rope._ops.plan import Angles, Form, Stream, Turn
from jax_rope._ops.rotation import plain_part
from jax_rope._specs.norms import RMSNorm

Norms = Sequence[RMSNorm | None]


class QkvPlan(NamedTuple):
    tokens: Tokens
    turn: Turn
    angles: Angles
    streams: tuple[tuple[Stream, ...], ...]
    parts: tuple[Part, ...]
    form: Form


def layout_with_heads(layout: Any) -> Layout:
    named = Layout.named(checked_layout(layout) or "bshd")
    if "h" not in named.letters:
        raise ValueError(f"layout={layout!r} has no heads, but q, k and v do. Pass layout='bshd' or 'shd'.")
    return named


def plan_packed(
    qkv: Array, arguments: RopeArguments, norms: Norms, packing: Packing, given: Layout, layout: Layout
) -> QkvPlan:
    axis = len(layout.letters) - 2
    if qkv.ndim == axis + 1:
        width, held = packing.head_width(qkv.shape, "qkv"), layout.without_heads()
        qkv = _reorder(qkv, given.without_heads(), held)
    elif qkv.ndim == axis + 2 and given.size(qkv.shape, "h") == packing.total:
        width, held = qkv.shape[-1], layout
        qkv = _reorder(qkv, given, held)
    else:
        raise ValueError(
            f"qkv has shape {qkv.shape}, but with {packing}, in layout {given.letters!r}, it must have "
            f"{axis + 1} dimensions ending in {packing.total} * D, or {axis + 2} with {packing.total} heads. "
            "Check the head counts; without a batch, pass layout='shd'."
        )
    tokens, heads = Tokens(layout, qkv.shape), [packing.heads, packing.kv_heads]
    turn, angles = plan_rope(arguments, tokens, [width], heads, groups=packing.groups)
    array = layout.place(to_groups(qkv, axis, packing.grouped(packing.total, width)), layout.letters[:-1] + "id")
    streams, weights = _plan_streams(packing.in_group, norms, [width] * 2, layout)
    return QkvPlan(tokens, turn, angles, (streams,), (plain_part(array, weights),), held.form)


def plan_separate(
    arrays: Sequence[Array],
    arguments: RopeArguments,
    norms: Norms,
    stated_heads: Any,
    given: Layout,
    layout: Layout,
) -> QkvPlan:
    shared_tokens(arrays, given.letters, "qkv")
    arrays = [_reorder(array, given, layout) for array in arrays]
    heads, widths = ([array.shape[axis] for array in arrays[:2]] for axis in (-2, -1))
    if any(stated not in (None, count) for stated, count in zip(stated_heads, heads, strict=True)):
        raise ValueError(f"num_heads and num_kv_heads are {stated_heads}, but q and k have {heads}. Leave them out.")
    tokens = Tokens(layout, arrays[0].shape)
    turn, angles = plan_rope(arguments, tokens, widths, heads)
    streams, weights = _plan_streams([1, 1, 1], norms, widths, layout)
    parts = [plain_part(layout.place(x, layout.letters), [w]) for x, w in zip(arrays, weights, strict=True)]
    return QkvPlan(tokens, turn, angles, tuple((stream,) for stream in streams), tuple(parts), layout.form)


def restore_heads(result: Array, layout: Layout, given: Layout) -> Array:
    heads = from_groups(lax.squeeze(result, [0] if "b" in layout.letters else [0, 1]))
    return _reorder(heads, layout, given)


def _plan_streams(
    heads: Sequence[int], norms: Norms, widths: Sequence[int], layout: Layout
) -> tuple[tuple[Stream, ...], list[Array | None]]:
    q_norm, q_weight = plan_norm(norms[0], widths[0], layout, "q_norm")
    k_norm, k_weight = plan_norm(norms[1], widths[1], layout, "k_norm")
    streams = Stream(heads[0], norm=q_norm), Stream(heads[1], norm=k_norm), Stream(heads[2], turns=False)
    return streams, [q_weight, k_weight, None]


def _reorder(array: Array, old: Layout, new: Layout) -> Array:
    return jnp.transpose(array, [old.letters.index(letter) for letter in new.letters])
