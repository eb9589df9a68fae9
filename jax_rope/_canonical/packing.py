"""The order of q, k and v heads in one packed projection."""

import dataclasses
from typing import Any, Literal, Self

from jax import Array

from jax_rope._base.checks import one_of, static_count
from jax_rope._jax import mesh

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
