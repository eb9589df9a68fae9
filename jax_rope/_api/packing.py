"""`pack_qkv` and `unpack_qkv`."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import as_array
from jax_rope._canonical.packing import HeadOptions, Packing, PackingName
from jax_rope._jax import mesh


def pack_qkv(
    wq: ArrayLike,
    wk: ArrayLike,
    wv: ArrayLike,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    head_dim: int | None = None,
    packing: PackingName = "concat",
    gate: bool = False,
) -> Array:
    """Join a checkpoint's three projections (or biases) into the one that `apply_rope_qkv` reads.

    Args:
        wq: `[..., H * D]` or, given `head_dim`, `[..., H, D]`, as Flax holds it. Transpose PyTorch weights first:
            their outputs are on the first axis.
        wk: As `wq`, with K heads.
        wv: As `wk`.
        num_heads: H.
        num_kv_heads: K, by default H.
        head_dim: D. Without it the weights are taken to be flat, and are refused if they could also be Flax's.
        packing: `"concat"` or `"grouped"`, as for `apply_rope_qkv`.
        gate: Each q head is followed by its gate, so `wq` has 2D in place of D.

    Returns:
        `[..., (H + 2K) * D]`, or with a gate `[..., (2H + 2K) * D]`.
    """
    order = Packing.of(HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate))
    arrays = [jnp.asarray(as_array(value, name)) for name, value in (("wq", wq), ("wk", wk), ("wv", wv))]
    leading, width = _read_shapes([array.shape for array in arrays], order)
    if len({array.dtype for array in arrays}) > 1:
        raise TypeError(f"wq, wk and wv have dtypes {[str(array.dtype) for array in arrays]}. Cast them to one.")
    groups = [
        _to_groups(array, leading, order, count, width) for array, count in zip(arrays, order.counts, strict=True)
    ]
    return _flatten_groups(jnp.concatenate(groups, -2))


def unpack_qkv(
    w: ArrayLike,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    head_dim: int | None = None,
    packing: PackingName = "concat",
    gate: bool = False,
) -> tuple[Array, Array, Array]:
    """Undo `pack_qkv` with the same arguments, returning `(wq, wk, wv)`, each flat."""
    order = Packing.of(HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate))
    array = jnp.asarray(as_array(w, "w"))
    groups = _to_groups(array, array.ndim - 1, order, order.total, order.head_width(array.shape, "w"))
    bounds = itertools.pairwise(itertools.accumulate((count // order.groups for count in order.counts), initial=0))
    wq, wk, wv = (_flatten_groups(groups[..., first:end, :]) for first, end in bounds)
    return wq, wk, wv


def _read_shapes(shapes: Sequence[tuple[int, ...]], order: Packing) -> tuple[int, int]:
    """Return how many dimensions come before the heads, and the head width."""
    stated, last = order.options.head_dim, shapes[1][-1] if shapes[1] else 0
    heads = order.heads, order.kv_heads, order.kv_heads

    def flat(width: int) -> list[tuple[int, ...]]:
        return [(count * width,) for count in order.counts]

    def with_heads(width: int) -> list[tuple[int, ...]]:
        return [(count, total // count * width) for count, total in zip(heads, order.counts, strict=True)]

    def fit(leading: tuple[int, ...], *readings: list[tuple[int, ...]]) -> bool:
        return all(shape in [(*leading, *end) for end in ends] for shape, *ends in zip(shapes, *readings, strict=True))

    if stated is not None:
        for leading in (shapes[0][:-2], shapes[0][:-1]):
            if fit(leading, with_heads(stated), flat(stated)):
                return len(leading), stated
    elif fit(shapes[0][:-1], flat(last // order.kv_heads)):
        if fit(shapes[0][:-2], with_heads(last)):
            raise ValueError(
                f"wq, wk and wv have shapes {shapes}, which can be read in two ways. Pass head_dim={last} if they are "
                f"[..., heads, D], as Flax holds them, or head_dim={last // order.kv_heads} if they are flat, "
                "[..., heads * D]."
            )
        return len(shapes[0]) - 1, last // order.kv_heads
    wanted = ", ".join(f"[..., {count} * D]" for count in order.counts)
    raise ValueError(
        f"wq, wk and wv have shapes {shapes}, but with {order}, and head_dim={stated}, they must be {wanted}. Heads go "
        "on the last axis. Weights [..., heads, D] need head_dim."
    )


def _to_groups(array: Array, axis: int, order: Packing, heads: int, width: int) -> Array:
    """Reshape the dimensions from `axis` on to groups, heads and width. A mesh can then shard only the groups."""
    spec = mesh.spec_of(array)
    split = (None, spec[axis]) if order.groups == 1 else (spec[axis], None)
    shape = (*array.shape[:axis], order.groups, heads // order.groups, width)
    groups = mesh.reshape(array, shape, (*spec[:axis], *split, None))
    return mesh.reshard(groups, (*mesh.spec_of(groups)[:-2], None, None), mesh.mesh_of(groups))


def _flatten_groups(array: Array) -> Array:
    *leading, groups, heads, width = array.shape
    return mesh.reshape(array, (*leading, groups * heads * width), mesh.spec_of(array)[:-2])
