"""`apply_rope`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import Implementation, as_floats, known_implementation
from jax_rope._canonical.angles import WHOLE_HEAD, RopeArguments, plan_rope, rope_arguments
from jax_rope._canonical.layout import Layout, checked_layout, shared_tokens
from jax_rope._canonical.norms import checked_norm, plan_norm
from jax_rope._jax.op import Operands
from jax_rope._jax.primitive import evaluate
from jax_rope._ops.plan import Angles, Forms, Stream, Turn
from jax_rope._ops.rotation import Rotate, plain_part
from jax_rope._specs.norms import RMSNorm
from jax_rope._specs.rope import Rope

Arrays = TypeVar("Arrays")


def apply_rope(
    x: Arrays,
    positions: ArrayLike | None = None,
    rope: Rope = WHOLE_HEAD,
    *,
    offset: ArrayLike = 0,
    layout: str | None = None,
    norm: RMSNorm | Sequence[RMSNorm | None] | None = None,
    inv_freq: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    scale: float | None = None,
    inverse: bool = False,
    inplace: bool = False,
    implementation: Implementation = None,
) -> Arrays:
    """Rotate an array, or several that share tokens, in one kernel.

    Arithmetic is float32 (float64 for float64 `x`) and the result is rounded once. Channels outside the rope's span
    pass through bit for bit, unless there is a norm.

    Args:
        x: An array or a tuple such as `(q, k)`, in float32, bfloat16, float16 or float64.
        positions: `[S]` or `[B or 1, S]` whatever the layout, as integers, float32 or float64. With `rope.axes`,
            `[A, B or 1, S]`, or `[A, S]` where `x` has no batch. `None` means 0 to S - 1.
        rope: The rotation. By default the whole head turns, as `Rope(D)`.
        offset: Added to the positions on every axis: a scalar or `[B]`.
        layout: `"bshd"` (the default for four dimensions), `"bhsd"` or `"sbhd"`, or one of them without `b` or `h`.
            `"thd"` is another name for `"shd"`.
        norm: An `RMSNorm` to apply first. For a tuple, one (or `None`) for each array.
        inv_freq: `[R/2]` or `[H, R/2]` in float32 or float64, in place of the rope's own. Differentiable.
            As everywhere in JAX, float64 stays float64 only with `jax_enable_x64`.
        seq_len: The length that `Dynamic` and `LongRope` scaling depend on. May be traced.
        scale: Multiplies the span. By default `rope.attention_factor`; pass 1.0 to turn cached keys further.
        inverse: Undo the same call: turn by the opposite angle and divide by the scale.
        inplace: Let the result reuse the buffer of `x`, so that without a norm only the span is read and
            written. If `x` is still needed, or is an argument that was not donated, XLA copies it first.
        implementation: `"native"` for the CUDA or CPU kernel, `"xla"` for plain `jax.numpy`, or `None` for the
            kernel where there is one.

    Returns:
        The same structure, shapes and dtypes as `x`.

    Example:
        ```python
        q, k = apply_rope((q, k), positions, Rope(128, 500_000.0))
        ```
    """
    arrays = as_arrays(x)
    norms = _norm_for_each(norm, x)
    if inverse and any(norms):
        raise ValueError("inverse=True cannot undo a norm. Leave norm out to undo the rotation alone.")
    arguments = rope_arguments(positions, rope, offset, inv_freq, seq_len, scale)
    options = checked_layout(layout), bool(inverse), bool(inplace), known_implementation(implementation)
    return like(x, _apply(arrays, arguments, norms, *options))


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _apply(
    arrays: list[Array],
    arguments: RopeArguments,
    norms: list[RMSNorm | None],
    layout: str | None,
    inverse: bool,
    inplace: bool,
    implementation: str | None,
) -> list[Array]:
    tokens = shared_tokens(arrays, layout)
    widths, heads = ([tokens.layout.size(array.shape, letter) for array in arrays] for letter in "dh")
    turn, angles = plan_rope(arguments, tokens, widths, heads, inverse=inverse)
    if turn.dim == 0 and not any(norms):
        return arrays
    return rotate_arrays(arrays, norms, tokens.layout, turn, angles, inplace, implementation)


def rotate_arrays(
    arrays: Sequence[Array],
    norms: Sequence[RMSNorm | None],
    layout: Layout,
    turn: Turn,
    angles: Angles,
    inplace: bool,
    implementation: str | None,
) -> list[Array]:
    streams, parts = [], []
    for array, norm in zip(arrays, norms, strict=True):
        static, weight = plan_norm(norm, array.shape[-1], layout, "norm")
        streams.append((Stream(norm=static),))
        parts.append(plain_part(layout.place(array, layout.letters), [weight]))
    op = Rotate(implementation, turn, tuple(streams), Forms(layout.form, layout.form), inplace)
    results = evaluate(op, Operands(angles, tuple(parts)))
    return [layout.restore(result, array) for [result], array in zip(results, arrays, strict=True)]


def as_arrays(x: Any) -> list[Array]:
    if not isinstance(x, tuple | list):
        return [as_floats(x, "x")]
    if not x or not all(hasattr(array, "shape") for array in x):
        raise TypeError(f"x must be an array or a tuple of arrays such as (q, k), got {x!r:.80}.")
    return [as_floats(array, f"x[{i}]") for i, array in enumerate(x)]


def like(x: Any, results: list[Array]) -> Any:
    if not isinstance(x, tuple | list):
        return results[0]
    return getattr(type(x), "_make", type(x))(results)


def _norm_for_each(norm: Any, x: Any) -> list[RMSNorm | None]:
    if not isinstance(x, tuple | list):
        return [checked_norm(norm, "norm")]
    if norm is None:
        return [None] * len(x)
    if not isinstance(norm, tuple | list) or len(norm) != len(x):
        raise ValueError(
            f"x holds {len(x)} arrays, so norm must be a tuple of {len(x)} with an RMSNorm or None for each, such as "
            "norm=(q_norm, k_norm)."
        )
    return [checked_norm(each, f"norm[{i}]") for i, each in enumerate(norm)]
