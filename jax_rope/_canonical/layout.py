"""Moves arrays between a caller's layout and the canonical six dimensions. No step moves any data."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_rope._base.checks import one_of
from jax_rope._jax import mesh
from jax_rope._ops.plan import FIRST_ROW, Form

LAYOUTS = ("bshd", "bhsd", "sbhd", "shd", "thd", "hsd", "bsd", "sbd", "sd")


@dataclasses.dataclass(frozen=True)
class Layout:
    letters: str

    @classmethod
    def named(cls, layout: Any) -> Self:
        return cls(one_of(layout, "layout", LAYOUTS).replace("t", "s"))

    @classmethod
    def of(cls, layout: str | None, shape: Sequence[int]) -> Self:
        """Return the layout of an array of this shape, checking the caller's word for it."""
        fitting = [name for name in LAYOUTS if len(name) == len(shape)]
        if not fitting:
            raise ValueError(
                f"x has shape {tuple(shape)}, but must have 2 to 4 dimensions, such as [batch, sequence, heads, "
                "width]. Reshape it, or map over further dimensions with jax.vmap."
            )
        if layout is None and len(shape) == 4:
            return cls("bshd")
        if layout is None or len(cls.named(layout).letters) != len(shape):
            raise ValueError(
                f"x has shape {tuple(shape)}, which layout={layout!r} does not describe. Say what its "
                f"{len(shape)} dimensions are: pass layout= one of {', '.join(map(repr, fitting))}."
            )
        return cls.named(layout)

    @property
    def rows(self) -> str:
        """Batch, sequence and heads in canonical order: the caller's, with any that are missing added."""
        rows = self.letters[:-1]
        return ("" if "b" in rows else "b") + rows + ("" if "h" in rows else "h")

    def without_heads(self) -> "Layout":
        return Layout(self.letters.replace("h", ""))

    def axis(self, letter: str) -> int:
        return FIRST_ROW + self.rows.index(letter)

    def size(self, shape: Sequence[Any], letter: str) -> Any:
        return shape[self.letters.index(letter)] if letter in self.letters else 1

    def place(self, array: Any, letters: str) -> Array:
        """Make `array` canonical. Besides b, s and h, its letters are a (position axis), i (inner) and d (last)."""
        canonical = f"a{self.rows}id"
        order = [letters.index(letter) for letter in canonical if letter in letters]
        missing = [dim for dim, letter in enumerate(canonical) if letter not in letters]
        return lax.expand_dims(jnp.transpose(array, order), missing)

    @property
    def form(self) -> Form:
        # A dimension ends at each letter that is present, but inner heads belong with the row before them.
        canonical = f"a{self.rows}id"
        ends = [canonical.index(letter) + 1 + (letter == self.rows[-1]) for letter in self.letters]
        return tuple(end - start for start, end in itertools.pairwise([0, *ends]))

    def restore(self, array: Array, like: Array) -> Array:
        """Undo `place` on a result, which takes `like`'s Explicit sharding of the head width."""
        missing = [dim for dim, letter in enumerate(f"a{self.rows}id") if letter not in self.letters]
        array = lax.squeeze(array, missing)
        return mesh.reshard(array, (*mesh.spec_of(array)[:-1], mesh.spec_of(like)[-1]), mesh.mesh_of(like))


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The tokens of a call, against which positions, offsets and indices are checked."""

    layout: Layout
    shape: tuple[Any, ...]

    @property
    def batched(self) -> bool:
        return "b" in self.layout.letters

    @property
    def batch(self) -> Any:
        return self.layout.size(self.shape, "b")

    @property
    def length(self) -> Any:
        return self.layout.size(self.shape, "s")

    def __str__(self) -> str:
        return f"an input of shape {self.shape} in layout {self.layout.letters!r}"

    def per_token(self, array: Any, name: str, *, axes: int | None = None) -> Array:
        """Place `[S]` or `[B or 1, S]`; with `axes`, `[A, B or 1, S]`, or `[A, S]` where there is no batch."""
        if axes is None:
            forms = {"s": [(self.length,)], "bs": [(self.batch, self.length), (1, self.length)]}
        else:
            forms = {"abs": [(axes, self.batch, self.length), (axes, 1, self.length)]}
            forms |= {} if self.batched else {"as": [(axes, self.length)]}
        return self._place_one_of(array, name, forms, "" if axes is None else f" with {axes} position axes")

    def per_sequence(self, array: Any, name: str) -> Array:
        """Place a scalar or `[B]`."""
        return self._place_one_of(array, name, {"": [()], "b": [(self.batch,), (1,)]})

    def _place_one_of(self, array: Any, name: str, forms: dict[str, Any], remark: str = "") -> Array:
        for letters, shapes in forms.items():
            if array.shape in shapes:
                return self.layout.place(array, letters)
        wanted = " or ".join(dict.fromkeys(str(shape) for shapes in forms.values() for shape in shapes))
        raise ValueError(f"{name} has shape {array.shape}, but for {self}{remark} it must have shape {wanted}.")


def shared_tokens(arrays: Sequence[Array], layout: str | None, name: str = "x") -> Tokens:
    tokens = Tokens(Layout.of(layout, arrays[0].shape), arrays[0].shape)
    for array in arrays[1:]:
        other = Tokens(tokens.layout, array.shape)
        if array.ndim != arrays[0].ndim or (other.batch, other.length) != (tokens.batch, tokens.length):
            raise ValueError(
                f"The arrays in {name} have shapes {[array.shape for array in arrays]}, but in layout "
                f"{tokens.layout.letters!r} they must agree in rank, batch and sequence. Check layout=, or rotate "
                "them in separate calls."
            )
    return tokens


def checked_layout(layout: Any) -> str | None:
    return None if layout is None else one_of(layout, "layout", LAYOUTS)
