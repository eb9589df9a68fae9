"""`apply_rope_tables`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rope._api.apply import Arrays, as_arrays, like, rotate_arrays
from jax_rope._base import checks
from jax_rope._base.checks import Implementation
from jax_rope._canonical.angles import check_span, plan_turn
from jax_rope._canonical.layout import Tokens, checked_layout, shared_tokens
from jax_rope._ops.plan import Angles


@dataclasses.dataclass(frozen=True)
class _Options:
    per: str
    pairing: str
    span: str | None
    blocks: int
    axes: tuple[int, ...] | None
    layout: str | None
    scale: float
    inplace: bool
    implementation: str | None


def apply_rope_tables(
    x: Arrays,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    per: Literal["pair", "channel"],
    positions: ArrayLike | None = None,
    pairing: Literal["half", "interleaved"] = "half",
    span: Literal["front", "back"] | None = None,
    blocks: int = 1,
    axes: Sequence[int] | None = None,
    layout: str | None = None,
    scale: float = 1.0,
    inplace: bool = False,
    implementation: Implementation = None,
) -> Arrays:
    """Rotate with cosine and sine tables that you already have. The tables are differentiable.

    Args:
        x: An array or a tuple such as `(q, k)`, as for `apply_rope`.
        cos: `[rows, W]`, read at `positions`, or `[B or 1, S, W]`, which takes no `positions`. With `axes` there is a
            leading A. Any float dtype.
        sin: Shaped as `cos`.
        per: `"pair"`: W is R/2. `"channel"`: W is R, and `y[c] = x[c] cos[c] ± x[partner(c)] sin[c]`, with the minus
            on a pair's first channel. The two channels of a pair may have different entries.
        positions: Integer rows, shaped as for `apply_rope`. `None` means 0 to S - 1. A concrete row outside the table
            is an error, and a traced one gives NaN in that token's span.
        pairing: As in `Rope`.
        span: As in `Rope`.
        blocks: As in `Rope`.
        axes: For each of the W columns, the position axis whose table it comes from.
        layout: As for `apply_rope`.
        scale: Multiplies the span.
        inplace: As for `apply_rope`.
        implementation: As for `apply_rope`.

    Returns:
        The same structure, shapes and dtypes as `x`.

    Example:
        ```python
        cos, sin = Rope(128).cos_sin(jnp.arange(4096))
        q, k = apply_rope_tables((q, k), cos, sin, per="pair", positions=positions)
        ```
    """
    options = _Options(
        checks.one_of(per, "per", ("pair", "channel")),
        checks.one_of(pairing, "pairing", ("half", "interleaved")),
        checks.one_of(span, "span", (None, "front", "back")),
        checks.static_count(blocks, "blocks"),
        None if axes is None else _static_axes(axes),
        checked_layout(layout),
        checks.static_number(scale, "scale"),
        bool(inplace),
        checks.known_implementation(implementation),
    )
    tables = checks.as_floats(cos, "cos"), checks.as_floats(sin, "sin")
    table_rank = 2 + (axes is not None)
    if tables[0].shape != tables[1].shape or tables[0].ndim not in (table_rank, table_rank + 1):
        axis = "" if axes is None else "A, "
        raise ValueError(
            f"cos and sin have shapes {tables[0].shape} and {tables[1].shape}, but must both be [{axis}rows, W] or "
            f"[{axis}B or 1, S, W]. Squeeze out any head dimension."
        )
    if positions is not None:
        if tables[0].ndim != table_rank:
            raise ValueError(
                f"cos and sin of shape {tables[0].shape} already have a row for each token. Leave positions out, or "
                "pass tables without the batch dimension."
            )
        positions = _rows_inside(positions, tables[0].shape[-2])
    return like(x, _apply_tables(as_arrays(x), *tables, positions, options))


def _static_axes(axes: Any) -> tuple[int, ...]:
    known = checks.concrete(checks.as_integers(axes, "axes"))
    if known is None or known.ndim != 1 or (known < 0).any():
        raise ValueError(f"axes must be a concrete sequence of axis numbers from 0 up, got {axes!r:.80}.")
    return tuple(known.tolist())


def _rows_inside(positions: Any, rows: Any) -> Any:
    positions = checks.as_integers(positions, "positions")
    known = None if jax.export.is_symbolic_dim(rows) else checks.concrete(positions)
    if known is not None and known.size and not 0 <= known.min() <= known.max() < rows:
        raise ValueError(
            f"positions run from {known.min()} to {known.max()}, but the tables have {rows} rows. Make the tables "
            "longer, or use apply_rope, which needs none."
        )
    return positions


@partial(jax.jit, static_argnums=4)
def _apply_tables(
    arrays: list[Array], cos: Array, sin: Array, positions: Array | None, options: _Options
) -> list[Array]:
    tokens = shared_tokens(arrays, options.layout)
    dim = _rotary_width(cos.shape, options)
    check_span(
        dim,
        options.span,
        [array.shape[-1] for array in arrays],
        f"A table of shape {cos.shape} per {options.per}",
    )
    letters, lookup = _table_letters(cos.shape, positions, tokens, options.axes is not None)
    if positions is not None:
        positions = tokens.per_token(positions, "positions", axes=None if options.axes is None else cos.shape[0])
    if dim == 0 or 0 in (tokens.batch, tokens.length):
        return arrays
    turn = plan_turn(
        tokens,
        dim,
        options.pairing,
        options.span,
        options.blocks,
        options.axes,
        options.scale,
        per_channel=options.per == "channel",
        lookup=lookup,
    )
    angles = Angles(positions, cos=tokens.layout.place(cos, letters), sin=tokens.layout.place(sin, letters))
    return rotate_arrays(
        arrays, [None] * len(arrays), tokens.layout, turn, angles, options.inplace, options.implementation
    )


def _rotary_width(shape: tuple[int, ...], options: _Options) -> int:
    dim = shape[-1] * (2 if options.per == "pair" else 1)
    if dim % (2 * options.blocks):
        raise ValueError(
            f"Tables of shape {shape} per {options.per} turn {dim} channels, which do not form pairs in "
            f"blocks={options.blocks}. The width of a block must be even."
        )
    if options.axes is not None and (len(options.axes) != shape[-1] or np.any(np.array(options.axes) >= shape[0])):
        raise ValueError(
            f"For tables of shape {shape}, axes must have {shape[-1]} entries, one for each column, all below "
            f"{shape[0]}. It has {len(options.axes)}, up to {max(options.axes, default=0)}."
        )
    return dim


def _table_letters(shape: tuple[Any, ...], positions: Array | None, tokens: Tokens, has_axes: bool) -> tuple[str, bool]:
    """Name the tables' dimensions for `Layout.place`, and say whether their rows must be looked up."""
    axis, sizes = ("a", shape[1:-1]) if has_axes else ("", shape[:-1])
    if len(sizes) == 2:
        if sizes not in ((tokens.batch, tokens.length), (1, tokens.length)):
            raise ValueError(
                f"cos and sin have shape {shape}, but for {tokens} their batch must be {tokens.batch} or 1 and their "
                f"sequence {tokens.length}. Longer tables go without the batch dimension."
            )
        return axis + "bsd", False
    if positions is None and sizes[0] == tokens.length:  # Such tables may be sharded along with the sequence.
        return axis + "sd", False
    needed = tokens.length if positions is None else jax.core.min_dim(positions.size, 1)
    if not jax.export.is_symbolic_dim(needed) and sizes[0] < needed:
        raise ValueError(
            f"cos and sin have {sizes[0]} rows, too few for {tokens}. Pass tables of at least {needed} rows."
        )
    return axis + "id", True
