"""`Tables`: cosines and sines that the caller already has, in place of a `Rope`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax
from jax.typing import ArrayLike

from jax_rope._base import checks
from jax_rope._base.fields import STATIC, check_fields, optional
from jax_rope._specs.rope import check_pairing, check_span


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tables:
    """Cosine and sine tables, which any op but `with_rope` takes as its `rope`.

    This is a pytree whose leaves are `cos` and `sin`, so gradients reach them. Beside it, `scale=None` means 1, and
    `inv_freq`, `seq_len` and `inverse` are refused. `pairing`, `span` and `blocks` are as in `Rope`.

    Args:
        cos: `[rows, W]`, read at the op's `positions` plus `offset`. Or a row for each token, `[B or 1, S, W]`, or for
            each token and head, `[B or 1, S, H or 1, W]`, in that order whatever the layout. Those take neither
            `positions` nor `offset`. With `axes` there is a leading A, and no H. Any float dtype.
        sin: Shaped as `cos`.
        per: `"pair"`: W is R/2. `"channel"`: W is R, and `y[c] = x[c] cos[c] ± x[partner(c)] sin[c]`, with the minus
            on a pair's first channel. The two channels of a pair may have different entries.
        axes: For each of the W columns, the position axis whose table it comes from.

    Example:
        ```python
        tables = Tables(cos, sin, per="channel", pairing="interleaved")
        q, k, v = apply_rope_qkv(qkv, rope=tables, num_heads=24, q_norm=RMSNorm(w_q), k_norm=RMSNorm(w_k))
        ```
    """

    # Pickles name the class by this path, so private modules can move.
    __module__ = "jax_rope"

    cos: ArrayLike
    sin: ArrayLike
    _: dataclasses.KW_ONLY
    per: Literal["pair", "channel"] = dataclasses.field(metadata=STATIC)
    pairing: Literal["half", "interleaved"] = dataclasses.field(default="half", metadata=STATIC)
    span: Literal["front", "back"] | None = dataclasses.field(default=None, metadata=STATIC)
    blocks: int = dataclasses.field(default=1, metadata=STATIC)
    axes: Sequence[int] | None = dataclasses.field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        check_fields(self, "", per=partial(checks.one_of, choices=("pair", "channel")), pairing=check_pairing)
        check_fields(self, "", span=check_span, blocks=checks.static_count, axes=optional(_static_axes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AngleTable(Tables):
    """Apex's table of each channel's angle, given as both `cos` and `sin`. The kernels take its cosines and sines.

    Position -1 reads zeros, and the caller has checked the other rows.
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GridTables(Tables):
    """Apex's 2-D tables, for tokens that are a grid's cells in row-major order. The kernels read them unexpanded.

    The span's first half reads `cos` and `sin` at a cell's row, and its second half reads the others at its column.
    All four have one dtype and a column for each channel of a half, and the caller has checked their rows.
    """

    column_cos: ArrayLike
    column_sin: ArrayLike
    grid_width: int = dataclasses.field(metadata=STATIC)


def _static_axes(axes: Sequence[int], name: str) -> tuple[int, ...]:
    """Unlike a `Rope`'s, these are bounded only by the tables' shape, and are checked again on every call."""
    known = checks.concrete(checks.as_integers(axes, name))
    if known is None or known.ndim != 1 or (known < 0).any():
        raise ValueError(f"axes must be a concrete sequence of axis numbers from 0 up, got {checks.shown(axes)}.")
    return tuple(known.tolist())
