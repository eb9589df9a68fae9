"""`apply_rope` and `apply_rope_tables`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeVar, cast

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import Implementation, as_floats, known_implementation, shown, static_flag
from jax_rope._canonical.angles import WHOLE_HEAD, RopeArguments, checked_angles, plan_rotation
from jax_rope._canonical.layout import Heads, Layout, checked_layout, shared_tokens
from jax_rope._canonical.norms import checked_norm, plan_norm
from jax_rope._jax import mesh
from jax_rope._jax.operands import Operands
from jax_rope._jax.primitive import evaluate
from jax_rope._ops.plan import HeadSlice, RotatePart
from jax_rope._ops.rotation.forward import Rotate
from jax_rope._specs import AnyNorm, Rope, Tables

Arrays = TypeVar("Arrays")
_Norms = list[AnyNorm | None]


def apply_rope(
    x: Arrays,
    positions: ArrayLike | None = None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
    offset: ArrayLike = 0,
    layout: str | None = None,
    norm: AnyNorm | Sequence[AnyNorm | None] | None = None,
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
            `[A, B or 1, S]`, or `[A, S]` where `x` has no batch. `None` means 0 to S - 1 on every axis, which is
            right for text under M-RoPE, and is refused for a grid's rope such as `Rope.axial`.
        rope: A `Rope` or `Tables`. By default the whole head turns, as `Rope(D)`.
        offset: Added to the positions on every axis: a scalar or `[B]`.
        layout: `"bshd"` (the default for four dimensions), `"bhsd"` or `"sbhd"`, or one of them without `b` or `h`.
            `"thd"` is another name for `"shd"`.
        norm: An `RMSNorm` or `LayerNorm`. For a tuple, one (or `None`) for each array.
        inv_freq: `[R/2]` or `[H, R/2]` in float32 or float64, in place of the rope's own. Differentiable.
            As everywhere in JAX, float64 stays float64 only with `jax_enable_x64`.
        seq_len: The length that `Dynamic` and `LongRope` scaling depend on, above every position: a scalar, or `[B]`
            to give each sequence its own frequencies. May be traced.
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
    arrays = _as_arrays(x)
    norms = _norm_for_each(norm, x)
    inverse, inplace = static_flag(inverse, "inverse"), static_flag(inplace, "inplace")
    if inverse and any(norms):
        raise ValueError("inverse=True cannot undo a norm. Leave norm out to undo the rotation alone.")
    letters, shape = checked_layout(layout), arrays[0].shape
    angles = checked_angles(
        positions, rope, offset, inv_freq, seq_len, scale, lambda: Layout.of(letters, shape).size(shape, "s")
    )
    results = _apply(arrays, angles, norms, letters, inverse, Rotate(known_implementation(implementation), inplace))
    return cast(Arrays, same_container(x, results) if isinstance(x, tuple | list) else results[0])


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

    `cos`, `sin`, `per`, `pairing`, `span`, `blocks` and `axes` are as in `Tables`, and the rest as for `apply_rope`.

    Args:
        positions: Integer rows, shaped as for `apply_rope`. `None` means 0 to S - 1. A concrete row outside the table
            is an error, and a traced one gives NaN in that token's span.
        scale: Multiplies the span.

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


@partial(jax.jit, static_argnums=(3, 4, 5))
def _apply(
    arrays: list[Array], angles: RopeArguments, norms: _Norms, letters: str | None, inverse: bool, op: Rotate
) -> list[Array]:
    layout = Layout.of(letters, arrays[0].shape)
    tokens = shared_tokens(layout, arrays, [layout.letters] * len(arrays), "x")
    heads = [Heads(layout.size(x.shape, "h"), x.shape[-1]) for x in arrays]
    rotation = plan_rotation(angles, tokens, heads, inverse=inverse)
    if rotation.dim == 0 and not any(norms):
        return arrays

    def part(x: Array, x_heads: Heads, norm: AnyNorm | None) -> RotatePart:
        planned = [plan_norm(norm, x_heads, layout, "norm", [x])] if norm else []
        return layout.part(x, layout.letters, [HeadSlice(span=angles.span, norm=0 if norm else None)], planned)

    def restore(result: Array, x: Array) -> Array:
        """The operation gathers the last dimension. Give it back its Explicit sharding."""
        return mesh.shard_last_dim(layout.from_canonical(result, layout.letters), mesh.spec_of(x)[-1])

    results = evaluate(op, Operands(rotation, tuple(map(part, arrays, heads, norms))))
    return [restore(result, x) for [result], x in zip(results, arrays, strict=True)]


def _as_arrays(x: object) -> list[Array]:
    if not isinstance(x, tuple | list):
        return [as_floats(x, "x")]
    if not x or not all(hasattr(array, "shape") for array in x):
        raise TypeError(f"x must be an array or a tuple of arrays such as (q, k), got {shown(x)}.")
    return [as_floats(array, f"x[{i}]") for i, array in enumerate(x)]


def same_container(like: object, items: Sequence[object]) -> object:
    """Return the items as a list, a tuple or a named tuple, whichever `like` is."""
    container: Callable[..., object] = type(like)
    return getattr(container, "_make", container)(items)


def _norm_for_each(norm: object, x: object) -> _Norms:
    if not isinstance(x, tuple | list):
        return [checked_norm(norm, "norm")]
    if norm is None:
        return [None] * len(x)
    if not isinstance(norm, tuple | list) or len(norm) != len(x):
        raise ValueError(
            f"x holds {len(x)} arrays, so norm must be a tuple of {len(x)} with a norm or None for each, such as "
            "norm=(q_norm, k_norm)."
        )
    return [checked_norm(each, f"norm[{i}]") for i, each in enumerate(norm)]
