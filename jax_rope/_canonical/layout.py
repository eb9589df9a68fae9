"""Moves arrays between a caller's layout and the canonical shape, by reshapes and transposes that copy nothing."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Self

from jax import Array, lax

from jax_rope._base.checks import one_of
from jax_rope._jax import mesh
from jax_rope._jax.operands import Part, Shape
from jax_rope._ops.plan import LAYOUT_START, RANK, DimMap, HeadSlice, PartPlan, RotatePart, SliceNorm

LAYOUTS = ("bshd", "bhsd", "sbhd", "shd", "thd", "hsd", "bsd", "sbd", "sd")

Dims = Sequence[str]
"""For each dimension of an array, the canonical ones that it holds: a (position axis), b, s, h (groups of heads),
i (heads inside a group) and d (last). A packed `[B, S, heads * D]` is `("b", "s", "hid")`."""


@dataclasses.dataclass(frozen=True)
class Layout:
    letters: str
    """One for each dimension, such as `"bshd"`."""

    @classmethod
    def of(cls, layout: str | None, shape: Sequence[int]) -> Self:
        """Return the layout of an array of this shape, checking that `layout`, from `checked_layout`, fits it."""
        fitting = [name for name in LAYOUTS if len(name) == len(shape)]
        if not fitting:
            raise ValueError(
                f"x has shape {tuple(shape)}, but must have 2 to 4 dimensions, such as [batch, sequence, heads, "
                "width]. Reshape it, or map over further dimensions with jax.vmap."
            )
        if layout is None and len(shape) == 4:
            return cls("bshd")
        if layout is None or len(layout) != len(shape):
            raise ValueError(
                f"x has shape {tuple(shape)}, which layout={layout!r} does not describe. Say what its "
                f"{len(shape)} dimensions are: pass layout= one of {', '.join(map(repr, fitting))}."
            )
        return cls(layout.replace("t", "s"))

    @property
    def outer_dims(self) -> str:
        """Batch, sequence and heads in canonical order: the caller's, with any that are missing added."""
        return ("" if "b" in self.letters else "b") + self.letters[:-1] + ("" if "h" in self.letters else "h")

    def axis(self, letter: str) -> int:
        return LAYOUT_START + self.outer_dims.index(letter)

    def size(self, shape: Sequence[int], letter: str) -> int:
        return shape[self.letters.index(letter)] if letter in self.letters else 1

    def dims(self, heads: Dims = ("h",), width: str = "d") -> Dims:
        """The `Dims` of an array in this layout, with `heads` in place of `h` and `width` in place of `d`."""
        replaced = {"h": heads, "d": (width,)}
        return tuple(dim for letter in self.letters for dim in replaced.get(letter, letter))

    def dim_map(self, dims: Dims) -> DimMap:
        order = self._memory_order(dims)
        ends = [order.index(dim[-1]) + 1 for dim in dims[:-1]]
        return tuple(
            tuple(map(self._canonical.index, order[start:end])) for start, end in itertools.pairwise([0, *ends, RANK])
        )

    def to_canonical(self, array: Array, dims: Dims, **sizes: int) -> Array:
        """`sizes` gives the sizes of letters that share one of the array's dimensions."""
        letters, order = "".join(dims), self._memory_order(dims)
        if len(letters) > len(dims):
            shape: list[int] = []
            spec: list[mesh.MeshAxes] = []
            for dim, size, axes in zip(dims, array.shape, mesh.spec_of(array), strict=True):
                factors = [sizes[letter] for letter in dim] if len(dim) > 1 else [size]
                outermost = next((i for i, factor in enumerate(factors) if factor != 1), 0)
                shape += factors
                spec += [axes if i == outermost else None for i in range(len(factors))]
            array = mesh.reshape(array, shape, spec)
        array = lax.expand_dims(array, [i for i, letter in enumerate(order) if letter not in letters])
        return lax.transpose(array, list(map(order.index, self._canonical)))

    def from_canonical(self, array: Array, dims: Dims) -> Array:
        letters, order = "".join(dims), self._memory_order(dims)
        array = lax.transpose(array, list(map(self._canonical.index, order)))
        array = lax.squeeze(array, [i for i, letter in enumerate(order) if letter not in letters])
        sizes = dict(zip(letters, array.shape, strict=True))
        axes = dict(zip(letters, mesh.spec_of(array), strict=True))
        shape = [math.prod(sizes[letter] for letter in dim) for dim in dims]
        return mesh.reshape(array, shape, [next(filter(None, map(axes.get, dim)), None) for dim in dims])

    def part(self, x: Array, dims: Dims, slices: Sequence[HeadSlice], norms: Sequence[SliceNorm] = ()) -> RotatePart:
        """Return a part with one input, whose results have the same `dims`."""
        dim_map = self.dim_map(dims)
        plan = PartPlan(slices=tuple(slices), norms=tuple(norms), input_maps=(dim_map,), output_map=dim_map)
        return Part((self.to_canonical(x, dims),), plan)

    @property
    def _canonical(self) -> str:
        return f"a{self.outer_dims}id"

    def _memory_order(self, dims: Dims) -> str:
        """The canonical letters, with those that are present in the caller's order."""
        letters = "".join(dims)
        present = iter(letters)
        return "".join(next(present) if letter in letters else letter for letter in self._canonical)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The tokens of a call, against which positions, offsets and indices are checked."""

    layout: Layout
    batch: int
    length: int

    @classmethod
    def of(cls, layout: Layout, shape: Sequence[int], dims: Dims = ()) -> Self:
        sizes = dict(zip(dims or layout.letters, shape, strict=True))
        return cls(layout, sizes.get("b", 1), sizes["s"])

    @property
    def batched(self) -> bool:
        return "b" in self.layout.letters

    def __str__(self) -> str:
        return f"{self.length} tokens " + (f"in a batch of {self.batch}" if self.batched else "and no batch")

    def per_token(self, array: Array, name: str, *, axes: int | None = None) -> Array:
        """To canonical from `[S]` or `[B or 1, S]`; with `axes`, `[A, B or 1, S]`, or `[A, S]` with no batch."""
        allowed: dict[str, list[Shape]]
        if axes is None:
            allowed = {"s": [(self.length,)], "bs": [(self.batch, self.length), (1, self.length)]}
        else:
            allowed = {"abs": [(axes, self.batch, self.length), (axes, 1, self.length)]}
            allowed |= {} if self.batched else {"as": [(axes, self.length)]}
        return self._from_one_of(array, name, allowed, "" if axes is None else f" with {axes} position axes")

    def per_sequence(self, array: Array, name: str) -> Array:
        """To canonical from a scalar or `[B]`."""
        return self._from_one_of(array, name, {"": [()], "b": [(self.batch,), (1,)]})

    def _from_one_of(self, array: Array, name: str, allowed: Mapping[str, list[Shape]], remark: str = "") -> Array:
        for letters, shapes in allowed.items():
            if array.shape in shapes:
                return self.layout.to_canonical(array, letters)
        wanted = " or ".join(dict.fromkeys(str(shape) for shapes in allowed.values() for shape in shapes))
        raise ValueError(
            f"{name} has shape {array.shape}, but in layout {self.layout.letters!r} the input has {self}, so{remark} "
            f"it must have shape {wanted}."
        )


def shared_tokens(layout: Layout, arrays: Sequence[Array], dims: Sequence[Dims], name: str) -> Tokens:
    found = {
        Tokens.of(layout, array.shape, own) if array.ndim == len(own) else None
        for array, own in zip(arrays, dims, strict=True)
    }
    tokens = found.pop()
    if found or tokens is None:
        raise ValueError(
            f"The arrays in {name} have shapes {[array.shape for array in arrays]}, but in layout "
            f"{layout.letters!r} they must agree in rank, batch and sequence. Check layout=, or rotate them in "
            "separate calls."
        )
    return tokens


def checked_layout(layout: object) -> str | None:
    return None if layout is None else one_of(layout, "layout", LAYOUTS)


def layout_with_heads(layout: object) -> Layout:
    named = Layout((checked_layout(layout) or "bshd").replace("t", "s"))
    if "h" not in named.letters:
        raise ValueError(f"layout={layout!r} has no heads, but q does. Pass layout='bshd' or 'shd'.")
    return named


@dataclasses.dataclass(frozen=True)
class Heads:
    """The heads of q, k or v, as groups that each hold equally many. Unless they are packed, a group has one."""

    groups: int
    width: int
    in_group: int = 1

    @property
    def count(self) -> int:
        return self.groups * self.in_group

    def to_canonical(self, layout: Layout, array: Array, dims: Dims) -> Array:
        """For an array with entries for each of these heads."""
        return layout.to_canonical(array, dims, h=self.groups, i=self.in_group, d=self.width)
