"""The form of every operation's operands, and of its kernel call.

Every operand has the same leading dimensions, then two trailing ones. Work is independent along the leading
dimensions, so `vmap` adds one in front and a mesh may split any of them. The trailing two are never split.

Operands are pytrees, so their static fields travel with them. A rule may find other things in their leaves than
arrays: types where it has no values, and None for a tangent that is zero.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray

TRAILING = 2

Shared = TypeVar("Shared")
Arrays = TypeVar("Arrays")
Parameters = TypeVar("Parameters")
T = TypeVar("T")
Shape = tuple[int, ...]


class Part(NamedTuple, Generic[Arrays, Parameters]):
    """The operands behind one group of results, such as q, or a packed projection."""

    arrays: Arrays
    """Have every leading dimension in full."""
    parameters: Parameters
    """Have size 1 along the leading dimensions that they do not vary over."""
    buffers: tuple[Array, ...] = ()
    """Are updated in place, and have dimensions of their own after those of `vmap`."""

    @property
    def first(self) -> Array:
        return jax.tree.leaves(self.arrays)[0]


class Operands(NamedTuple, Generic[Shared, Arrays, Parameters]):
    shared: Shared
    """Parameters of every part."""
    parts: tuple[Part[Arrays, Parameters], ...]


AnyOperands = Operands[Any, Any, Any]
"""Those of any operation, for code that only walks their leaves."""
OperandsT = TypeVar("OperandsT", bound=AnyOperands)

Results = list[list[Array]]
"""For each part, its results."""
ResultTypes = list[list[ShapedArray]]


class Passage(NamedTuple):
    """How to pass a buffer where no mesh splits it: transposed to `order`, and then reshaped.

    That undoes what made the caller's array canonical, so XLA moves nothing. The attributes `shapes` and `orders` tell
    the kernel how to read it.
    """

    shape: Shape
    order: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Call:
    """One FFI call. `args[0]` has every leading dimension in full."""

    target: str
    args: Sequence[Array]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: Mapping[str, object] = dataclasses.field(default_factory=dict)
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)
    sums: Sequence[int] = ()
    """Results that the kernel leaves as partial sums: along axis -2, and any leading axis of size 1."""
    scratch: Sequence[int] = ()
    """Results that only the kernel uses."""
    passages: Sequence[Passage] = ()
    """If given, one for each arg and then each result."""


def with_parts(operands: OperandsT, parts: Sequence[int]) -> OperandsT:
    return operands._replace(parts=tuple(operands.parts[i] for i in parts))


def flatten(results: Sequence[Sequence[T]]) -> list[T]:
    return [result for group in results for result in group]


def regroup(flat: Sequence[T], like: Sequence[Sequence[object]]) -> list[list[T]]:
    values = iter(flat)
    return [[next(values) for _ in group] for group in like]


Key = TypeVar("Key", bound=Hashable)


def by_groups(keys: Sequence[Key], operands: OperandsT, run: Callable[[Key, OperandsT], Sequence[T]]) -> list[T]:
    """Run the parts that have equal keys together, and return the results in the parts' order."""
    results: dict[int, T] = {}
    for key in dict.fromkeys(keys):
        parts = [i for i, other in enumerate(keys) if other == key]
        results.update(zip(parts, run(key, with_parts(operands, parts)), strict=True))
    return [results[i] for i in range(len(keys))]
