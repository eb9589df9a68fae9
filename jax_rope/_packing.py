"""The order of q, k and v heads in one packed projection."""

import dataclasses
import itertools
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rope._checks import as_array, one_of, static_count
from jax_rope._core import mesh

PackingName = Literal["concat", "grouped"]


@dataclasses.dataclass(frozen=True)
class Packing:
    """Groups that each hold some q heads, then k heads, then v heads. `"concat"` is a single group."""

    heads: int
    kv_heads: int
    groups: int

    @classmethod
    def checked(cls, num_heads: Any, num_kv_heads: Any, packing: Any) -> Self:
        heads = static_count(num_heads, "num_heads")
        kv_heads = heads if num_kv_heads is None else static_count(num_kv_heads, "num_kv_heads")
        if one_of(packing, "packing", ("concat", "grouped")) == "concat":
            return cls(heads, kv_heads, 1)
        if heads % kv_heads:
            raise ValueError(
                f"packing='grouped' needs num_heads={heads} to be a multiple of num_kv_heads={kv_heads}. Check the "
                "counts, or use packing='concat'."
            )
        return cls(heads, kv_heads, kv_heads)

    @property
    def total(self) -> int:
        return self.heads + 2 * self.kv_heads

    @property
    def in_group(self) -> tuple[int, int, int]:
        return self.heads // self.groups, self.kv_heads // self.groups, self.kv_heads // self.groups

    def __str__(self) -> str:
        return f"num_heads={self.heads} and num_kv_heads={self.kv_heads}, {self.total} heads in all"

    def head_width(self, shape: tuple[int, ...], name: str) -> int:
        if not shape or shape[-1] % self.total:
            raise ValueError(
                f"{name} has shape {shape}, whose last dimension does not split into {self}. Check the head counts; "
                "inside shard_map they are those of one shard."
            )
        return shape[-1] // self.total

    def grouped(self, heads: int, width: int) -> tuple[int, int, int]:
        return self.groups, heads // self.groups, width


def to_groups(array: Array, axis: int, shape: tuple[int, int, int]) -> Array:
    """Reshape the dimensions from `axis` on to `shape`: groups, heads in a group, and width."""
    spec = mesh.spec_of(array)
    split = (None, spec[axis]) if shape[0] == 1 else (spec[axis], None)
    return mesh.reshape(array, (*array.shape[:axis], *shape), (*spec[:axis], *split, None))


def from_groups(array: Array, *, flat: bool = False) -> Array:
    """Undo `to_groups`, giving `[..., heads, width]` or, if `flat`, `[..., heads * width]`."""
    *leading, groups, heads, width = array.shape
    *leading_spec, group_axes, head_axes, _ = mesh.spec_of(array)
    shape = (groups * heads * width,) if flat else (groups * heads, width)
    return mesh.reshape(
        array, (*leading, *shape), (*leading_spec, group_axes or head_axes, None)[: len(leading) + len(shape)]
    )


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
