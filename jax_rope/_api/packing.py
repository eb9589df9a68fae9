"""`pack_qkv` and `unpack_qkv`."""

import itertools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import as_array
from jax_rope._canonical.packing import Packing, PackingName, from_groups, to_groups
from jax_rope._jax import mesh


def _whole_groups(array: Array) -> Array:
    """Gather what is split inside a group, which slicing and joining cannot keep."""
    return mesh.reshard(array, (*mesh.spec_of(array)[:-2], None, None), mesh.mesh_of(array))


def pack_qkv(
    wq: ArrayLike,
    wk: ArrayLike,
    wv: ArrayLike,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    packing: PackingName = "concat",
) -> Array:
    """Join a checkpoint's three projections (or biases) into the one that `apply_rope_qkv` reads.

    Args:
        wq: `[..., H * D]`. Transpose PyTorch weights first: their outputs are on the first axis.
        wk: `[..., K * D]`.
        wv: `[..., K * D]`.
        num_heads: H.
        num_kv_heads: K, by default H.
        packing: `"concat"` or `"grouped"`, as for `apply_rope_qkv`.

    Returns:
        `[..., (H + 2K) * D]`.
    """
    order = Packing.checked(num_heads, num_kv_heads, packing)
    arrays = [jnp.asarray(as_array(value, name)) for name, value in (("wq", wq), ("wk", wk), ("wv", wv))]
    counts = order.heads, order.kv_heads, order.kv_heads
    width = arrays[0].shape[-1] // order.heads if arrays[0].ndim else 0
    if [array.shape for array in arrays] != [(*arrays[0].shape[:-1], count * width) for count in counts]:
        raise ValueError(
            f"wq, wk and wv have shapes {[array.shape for array in arrays]}, but with {order} they must be "
            f"[..., {order.heads} * D] and twice [..., {order.kv_heads} * D]. Heads go on the last axis."
        )
    if len({array.dtype for array in arrays}) > 1:
        raise TypeError(f"wq, wk and wv have dtypes {[str(array.dtype) for array in arrays]}. Cast them to one.")
    groups = [
        _whole_groups(to_groups(array, -1, order.grouped(count, width)))
        for array, count in zip(arrays, counts, strict=True)
    ]
    return from_groups(jnp.concatenate(groups, -2), flat=True)


def unpack_qkv(
    w: ArrayLike, *, num_heads: int, num_kv_heads: int | None = None, packing: PackingName = "concat"
) -> tuple[Array, Array, Array]:
    """Undo `pack_qkv` with the same arguments, returning `(wq, wk, wv)`."""
    order = Packing.checked(num_heads, num_kv_heads, packing)
    array = jnp.asarray(as_array(w, "w"))
    groups = _whole_groups(to_groups(array, -1, order.grouped(order.total, order.head_width(array.shape, "w"))))
    bounds = itertools.pairwise(itertools.accumulate(order.in_group, initial=0))
    wq, wk, wv = (from_groups(groups[..., first:end, :], flat=True) for first, end in bounds)
    return wq, wk, wv
