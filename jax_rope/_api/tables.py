"""`apply_rope_tables`."""

from collections.abc import Sequence
from typing import Literal

from jax.typing import ArrayLike

from jax_rope._api.apply import Arrays, apply_rope
from jax_rope._base.checks import Implementation
from jax_rope._specs import Tables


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
    """Rotate with cosine and sine tables that you already have: `apply_rope` with `Tables` for its rope.

    Args:
        x: An array or a tuple such as `(q, k)`, as for `apply_rope`.
        cos: As in `Tables`.
        sin: As in `Tables`.
        per: As in `Tables`.
        positions: Integer rows, shaped as for `apply_rope`. `None` means 0 to S - 1. A concrete row outside the table
            is an error, and a traced one gives NaN in that token's span.
        pairing: As in `Tables`.
        span: As in `Tables`.
        blocks: As in `Tables`.
        axes: As in `Tables`.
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
    tables = Tables(cos, sin, per=per, pairing=pairing, span=span, blocks=blocks, axes=axes)
    return apply_rope(x, positions, tables, layout=layout, scale=scale, inplace=inplace, implementation=implementation)
