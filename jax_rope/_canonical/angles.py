"""Turns a `Rope` or `Tables`, and the arguments that go with it, into the canonical `Rotation`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import as_integers, as_positions, as_wide_floats, concrete_positions, static_number
from jax_rope._canonical.layout import Heads, Tokens
from jax_rope._canonical.tables import checked_tables, rotary_width, with_tables
from jax_rope._ops.plan import Rotation, SpanEnd, pytree, static
from jax_rope._specs import Rope, Tables


class _WholeHead:
    def __repr__(self) -> str:
        return "Rope(D)"


WHOLE_HEAD = cast(Rope, _WholeHead())
"""The default rope. It is not None, which models use to mean that a layer has no rope."""


@pytree
class RopeArguments:
    """A call's rope and the arguments that go with it, once the checks that need concrete values have run."""

    rope: Rope | Tables | None
    """None is the whole head."""
    positions: Array | None
    offset: Array | None
    inv_freq: Array | None = None
    by_sequence: bool = static(default=False)
    """Whether the rows of `inv_freq` are for sequences, from a `seq_len` for each, and not for heads."""
    scale: float = static()

    @property
    def span(self) -> SpanEnd:
        return "back" if self.rope and self.rope.span == "back" else "front"

    def dim(self, width: int) -> int:
        """How many channels turn in a head of this width."""
        if isinstance(self.rope, Tables):
            return rotary_width(self.rope)
        return self.rope.dim if self.rope else width

    def uses_default_positions(self, length: int) -> bool:
        """Whether the angles depend on the default positions, 0 to `length - 1`."""
        if self.positions is not None:
            return False
        if isinstance(self.rope, Tables):
            rows = np.shape(self.rope.cos)[self.rope.axes is not None : -1]
            return len(rows) == 1 and rows[0] != length  # Any other tables have a row for each token.
        return self.rope is None or self.rope.dim > 0


def checked_angles(
    positions: ArrayLike | None,
    rope: Rope | Tables,
    offset: ArrayLike | None,
    inv_freq: ArrayLike | None,
    seq_len: ArrayLike | None,
    scale: float | None,
    length: Callable[[], int],
) -> RopeArguments:
    """`length` gives the sequence length. It is a function because only some checks need it before `jit`."""
    if isinstance(positions, Rope | Tables):
        raise TypeError(f"positions is a {type(positions).__name__}, which is the argument after it. Pass it as rope=.")
    if rope is None:
        raise TypeError("rope is None. For a layer without RoPE pass Rope.identity(); for Rope(D), leave it out.")
    if rope is not WHOLE_HEAD and not isinstance(rope, Rope | Tables):
        raise TypeError(f"rope must be a Rope or Tables(cos, sin, per=...), got {type(rope).__name__}.")
    convert = as_integers if isinstance(rope, Tables) else as_positions
    at = None if positions is None else convert(positions, "positions")
    shift = None if offset is None or (type(offset) is int and offset == 0) else convert(offset, "offset")
    if scale is None:
        scale = rope.attention_factor if isinstance(rope, Rope) else 1.0
    scale = static_number(scale, "scale")
    if isinstance(rope, Tables):
        for name, value in (("inv_freq", inv_freq), ("seq_len", seq_len)):
            if value is not None:
                raise ValueError(f"{name} sets the angles of a Rope, but Tables hold theirs. Leave it out.")
        return RopeArguments(rope=checked_tables(rope, at, shift, length), positions=at, offset=shift, scale=scale)
    given = None if rope is WHOLE_HEAD else rope
    if at is None and given and given._is_for_grids:
        raise ValueError(
            f"rope is a grid's, with frequencies that restart on each of its {given._axis_count} axes, so it has no "
            f"default positions. Pass positions [{given._axis_count}, B or 1, S], such as "
            "grid_positions(grid_thw)[:, None] or jnp.indices((frames, rows, columns)).reshape(3, 1, -1)."
        )
    by_sequence = False
    if inv_freq is None and given and given._needs_seq_len:
        inv_freq = given._inv_freq_by_sequence(seq_len)
        by_sequence = inv_freq.ndim == 2
        given._require_within(seq_len, lambda: concrete_positions(at, shift, length))
    frequencies = None if inv_freq is None else as_wide_floats(inv_freq, "inv_freq")
    return RopeArguments(
        rope=given, positions=at, offset=shift, inv_freq=frequencies, by_sequence=by_sequence, scale=scale
    )


def plan_rotation(angles: RopeArguments, tokens: Tokens, heads: Sequence[Heads], *, inverse: bool = False) -> Rotation:
    """`heads` are those of each array that turns."""
    rope = angles.rope or _whole_head(heads[0].width)
    dim, scale = angles.dim(heads[0].width), angles.scale
    _check_span(rope, dim, [each.width for each in heads])
    if inverse and isinstance(rope, Tables):
        raise ValueError("inverse=True needs a Rope, as tables need not be a rotation. Pass the tables that undo it.")
    if inverse and scale == 0:
        raise ValueError("inverse=True divides by scale, which is 0. Pass the scale of the call to undo.")
    layout = tokens.layout
    rotation = Rotation(dim=0, pair_distance=1, sequence_axis=layout.axis("s"), head_axis=layout.axis("h"))
    if dim == 0:  # A layer without RoPE may be handed any other layer's positions, so they are not checked.
        return rotation

    positions, offset, axes = angles.positions, angles.offset, rope.axes
    axis_count = None if axes is None else np.shape(rope.cos)[0] if isinstance(rope, Tables) else max(axes) + 1
    rotation = dataclasses.replace(
        rotation,
        positions=None if positions is None else tokens.per_token(positions, "positions", axes=axis_count),
        offset=None if offset is None else tokens.per_sequence(offset, "offset"),
        dim=dim,
        pair_distance=1 if rope.pairing == "interleaved" else dim // (2 * rope.blocks),
        axes=None if axes is None else tuple(axes),
        scale=1 / scale if inverse else scale,
        transposed=inverse,
    )
    if isinstance(rope, Tables):
        return with_tables(rotation, rope, tokens, heads)
    inv_freq = jnp.asarray(rope.inv_freq()) if angles.inv_freq is None else angles.inv_freq
    if angles.by_sequence:
        return dataclasses.replace(rotation, frequencies=_frequencies_by_sequence(inv_freq, tokens))
    return dataclasses.replace(rotation, frequencies=_canonical_frequencies(inv_freq, dim // 2, tokens, heads))


def _check_span(rope: Rope | Tables, dim: int, widths: Sequence[int]) -> None:
    what = f"A table of shape {np.shape(rope.cos)} per {rope.per}" if isinstance(rope, Tables) else "rope"
    for width in widths:
        if dim > width:
            raise ValueError(
                f"{what} turns {dim} channels, but a head has only {width}. Check the head counts, or use a width of "
                f"at most {width}."
            )
        if rope.span is None and dim != width:
            raise ValueError(
                f"{what} turns {dim} channels, but a head has {width}. If that holds several heads, reshape it to "
                f"[..., heads, {dim}] or check the head counts. If each q head is followed by its gate, pass gate=True "
                "to apply_rope_qkv. Only if the model turns a part of each head, say which with span='front' or "
                "span='back'."
            )


def _whole_head(width: int) -> Rope:
    if width % 2:
        raise ValueError(
            f"Channels turn in pairs, so the head width must be even, got {width}. To leave the last one alone, "
            f"pass rope=Rope({width - 1}, span='front')."
        )
    return Rope(width) if width else Rope.identity()


def _frequencies_by_sequence(inv_freq: Array, tokens: Tokens) -> Array:
    if inv_freq.shape[0] not in (1, tokens.batch):
        raise ValueError(
            f"seq_len has shape {inv_freq.shape[:1]}, but in layout {tokens.layout.letters!r} the input has {tokens}, "
            f"so it must be a scalar or have shape ({tokens.batch},)."
        )
    return tokens.layout.to_canonical(inv_freq, "bd")


def _canonical_frequencies(inv_freq: Array, pairs: int, tokens: Tokens, heads: Sequence[Heads]) -> Array:
    if inv_freq.shape == (pairs,):
        return tokens.layout.to_canonical(inv_freq, "d")
    if any(inv_freq.shape != (each.count, pairs) for each in heads):
        raise ValueError(
            f"inv_freq has shape {inv_freq.shape}, but must have shape ({pairs},), one entry for each pair, or "
            f"(heads, {pairs}) if all arrays have that many heads. Their head counts are "
            f"{[each.count for each in heads]}."
        )
    return heads[0].to_canonical(tokens.layout, inv_freq, ["hi", "d"])
