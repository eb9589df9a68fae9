"""The Llama 3 RoPE of llm.c: adjacent channels pair up, and one table holds cosines and sines in turn.

Results are returned, and sizes come from the arrays. The table's angles are exact products, where llm.c's are float32
ones, so its late rows differ.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_rope import Rope, apply_rope_tables
from jax_rope._base.checks import Implementation, as_array, static_bit, static_count
from jax_rope.compat._arguments import first_rows, float_array, head_width
from jax_rope.scaling import Llama3

__all__ = ["precompute_freqs_cis", "rope_backward", "rope_forward"]


def precompute_freqs_cis(dim: int, end: int, theta: float = 10_000.0, use_scaled: bool = False) -> jax.Array:
    """Builds the table for positions `0 .. end - 1`.

    Args:
        dim: The head width.
        end: The number of positions.
        theta: The base of the frequencies.
        use_scaled: Applies Llama 3.1's schedule, `Llama3(8, 1, 4, 8192)`.

    Returns:
        float32 `[end, dim]`, with the cosine of pair `i` in column `2i` and its sine in column `2i + 1`.

    Example:
        ```python
        freqs_cis = llmc.precompute_freqs_cis(128, 1024, 500_000.0, use_scaled=True)
        ```
    """
    end = static_count(end, "end", minimum=0)
    rope = Rope(dim, theta, scaling=Llama3(8.0, 1.0, 4.0, 8192) if static_bit(use_scaled, "use_scaled") else None)
    return jnp.stack(rope.cos_sin(jnp.arange(end, dtype=jnp.int32)), axis=-1).reshape(end, dim)


def rope_forward(x: ArrayLike, freqs_cis: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
    """Turns token `t` of `x` by row `t` of the table.

    Args:
        x: `[B, T, H, D]`.
        freqs_cis: `[T or more, D]` from `precompute_freqs_cis`, or the same as `[T or more, D / 2, 2]`.
        implementation: `"native"`, `"xla"`, or `None` for native where it exists.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        ```python
        y = llmc.rope_forward(jnp.ones((2, 16, 4, 64)), llmc.precompute_freqs_cis(64, 16))
        ```
    """
    return _rotate("x", x, freqs_cis, implementation, conjugate=False)


def rope_backward(dout: ArrayLike, freqs_cis: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
    """Turns `dout` by the conjugate table. `jax.grad` of `rope_forward` gives the same values.

    Args:
        dout: `[B, T, H, D]`, the gradient with respect to the result of `rope_forward`.
        freqs_cis: As for `rope_forward`.
        implementation: `"native"`, `"xla"`, or `None` for native where it exists.

    Returns:
        The gradient with respect to `x`, with the shape and dtype of `dout`.

    Example:
        ```python
        dx = llmc.rope_backward(jnp.ones((2, 16, 4, 64)), llmc.precompute_freqs_cis(64, 16))
        ```
    """
    return _rotate("dout", dout, freqs_cis, implementation, conjugate=True)


def _rotate(
    name: str, x: ArrayLike, freqs_cis: ArrayLike, implementation: Implementation, *, conjugate: bool
) -> jax.Array:
    x = float_array(name, x, "B", "T", "H", "D")
    width = head_width(name, x)
    table = as_array(freqs_cis, "freqs_cis")
    columns = (width // 2, 2) if table.ndim == 3 else (width,)
    table = float_array("freqs_cis", table, "end", *columns).reshape(table.shape[0], width // 2, 2)
    cos, sin = jnp.unstack(first_rows("freqs_cis", table, x.shape[1]), axis=-1)
    sin = -sin if conjugate else sin
    return apply_rope_tables(x, cos, sin, per="pair", pairing="interleaved", implementation=implementation)
