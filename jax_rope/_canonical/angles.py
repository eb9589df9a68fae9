"""Turns a `Rope` and the arguments that go with it into the canonical `Turn` and `Angles`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_rope._base.checks import as_positions, as_wide_floats, static_number
from jax_rope._canonical.layout import Tokens
from jax_rope._canonical.packing import to_groups
from jax_rope._ops.plan import Angles, Turn
from jax_rope._specs.rope import Rope


class _WholeHead:
    def __repr__(self) -> str:
        return "Rope(D)"


WHOLE_HEAD: Any = _WholeHead()
"""The default rope. It is not None, which models use to mean that a layer has no rope."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RopeArguments:
    """A call's rope and its companions, once the checks that need concrete values have run."""

    positions: Any
    offset: Any
    inv_freq: Any
    rope: Rope | None = dataclasses.field(metadata={"static": True})
    scale: float = dataclasses.field(metadata={"static": True})


def rope_arguments(positions: Any, rope: Any, offset: Any, inv_freq: Any, seq_len: Any, scale: Any) -> RopeArguments:
    if isinstance(positions, Rope):
        raise TypeError("positions is a Rope, which is the argument after it. Pass it as rope=.")
    if rope is None:
        raise TypeError("rope is None. For a layer without RoPE pass Rope.identity(); for Rope(D), leave it out.")
    if rope is not WHOLE_HEAD and not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope, got {type(rope).__name__}. For tables, use apply_rope_tables.")
    rope = None if rope is WHOLE_HEAD else rope
    positions = None if positions is None else as_positions(positions, "positions")
    offset = None if type(offset) is int and offset == 0 else as_positions(offset, "offset")
    if inv_freq is not None:
        inv_freq = as_wide_floats(inv_freq, "inv_freq")
    elif rope is not None and rope.scaling is not None and rope.scaling._needs_seq_len:
        inv_freq = rope.inv_freq(seq_len)
    if scale is None:
        scale = 1.0 if rope is None else rope.attention_factor
    return RopeArguments(positions, offset, inv_freq, rope, static_number(scale, "scale"))


def check_span(dim: int, span: str | None, widths: Sequence[int], what: str) -> None:
    for width in widths:
        if dim > width:
            raise ValueError(
                f"{what} turns {dim} channels, but a head has only {width}. Use a width of at most {width}."
            )
        if span is None and dim != width:
            raise ValueError(
                f"{what} turns {dim} channels, but a head has {width}. To turn a part of each head, say which with "
                "span='front' or span='back'."
            )


def plan_turn(
    tokens: Tokens,
    dim: int,
    pairing: str,
    span: str | None,
    blocks: int,
    axes: Any,
    scale: float,
    **flags: bool,
) -> Turn:
    half = 1 if pairing == "interleaved" or dim == 0 else dim // (2 * blocks)
    return Turn(dim, half, span == "back", axes, scale, tokens.layout.axis("s"), tokens.layout.axis("h"), **flags)


def plan_rope(
    arguments: RopeArguments,
    tokens: Tokens,
    widths: Sequence[int],
    heads: Sequence[int],
    *,
    groups: int | None = None,
    inverse: bool = False,
) -> tuple[Turn, Angles]:
    """Plan for arrays of these head widths and counts. `groups` is that of a packed projection."""
    rope = arguments.rope or _whole_head(widths[0])
    check_span(rope.dim, rope.span, widths, "rope")
    scale = arguments.scale
    if inverse and scale == 0:
        raise ValueError("inverse=True divides by scale, which is 0. Pass the scale of the call to undo.")
    turn = plan_turn(
        tokens,
        rope.dim,
        rope.pairing,
        rope.span,
        rope.blocks,
        rope.axes,
        1 / scale if inverse else scale,
        transposed=inverse,
    )
    positions, offset = arguments.positions, arguments.offset
    if rope.dim == 0:  # Its layer may be handed the positions of any other, so they are not checked.
        return turn, Angles()
    if positions is not None:
        positions = tokens.per_token(positions, "positions", axes=None if rope.axes is None else max(rope.axes) + 1)
    if offset is not None:
        offset = tokens.per_sequence(offset, "offset")
    inv_freq = rope.inv_freq() if arguments.inv_freq is None else arguments.inv_freq
    return turn, Angles(positions, offset, _place_frequencies(inv_freq, rope.dim // 2, tokens, heads, groups))


def _whole_head(width: int) -> Rope:
    if width % 2:
        raise ValueError(
            f"Channels turn in pairs, so the head width must be even, got {width}. To leave the last one alone, "
            f"pass rope=Rope({width - 1}, span='front')."
        )
    return Rope(width) if width else Rope.identity()


def _place_frequencies(inv_freq: Any, pairs: int, tokens: Tokens, heads: Sequence[int], groups: int | None) -> Array:
    if inv_freq.shape == (pairs,):
        return tokens.layout.place(inv_freq, "d")
    if any(inv_freq.shape != (count, pairs) for count in heads):
        raise ValueError(
            f"inv_freq has shape {inv_freq.shape}, but must have shape ({pairs},), one entry for each pair, or "
            f"(heads, {pairs}) if all arrays have that many heads. Their head counts are {list(heads)}."
        )
    if groups is None:
        return tokens.layout.place(inv_freq, "hd")
    return tokens.layout.place(to_groups(inv_freq, 0, (groups, heads[0] // groups, pairs)), "hid")
