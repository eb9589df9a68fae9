"""The structure of every operation's operands.

A *part* is a set of operands that gives one group of results, such as q's, or q, k and v from one packed array. Parts
depend only on what they all share, so JAX may drop one, or batch or differentiate it apart from the others.

Every operand has the same leading dimensions, then two trailing ones. Work is independent along the leading
dimensions, so `vmap` adds one in front and a mesh may shard any of them. The trailing two are never sharded.

Operands are pytrees, so their static fields travel with them. In a JAX rule their leaves may also be abstract values
(called types here), or None for a tangent that is zero.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray

TRAILING = 2

Shared = TypeVar("Shared")
Arrays = TypeVar("Arrays")
Parameters = TypeVar("Parameters")
T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Shape = tuple[int, ...]


class Part(NamedTuple, Generic[Arrays, Parameters]):
    arrays: Arrays
    """These have the full size of every leading dimension."""
    parameters: Parameters
    """These may broadcast: they have size 1 along the leading dimensions that they do not vary over."""
    buffers: tuple[Array, ...] = ()
    """These are updated in place. After the dimensions of `vmap`, their shapes are their own."""

    @property
    def first(self) -> Array:
        return jax.tree.leaves(self.arrays)[0]


class Operands(NamedTuple, Generic[Shared, Arrays, Parameters]):
    shared: Shared
    """Parameters of every part."""
    parts: tuple[Part[Arrays, Parameters], ...]

    def select(self, numbers: Iterable[int]) -> Self:
        return self._replace(parts=tuple(self.parts[i] for i in numbers))


AnyOperands = Operands[Any, Any, Any]
"""Those of any operation, for code that only walks their leaves."""
OperandsT = TypeVar("OperandsT", bound=AnyOperands)

Results = list[list[Array]]
"""For each part, its results."""
ResultTypes = list[list[ShapedArray]]
OpFunction = Callable[[OperandsT], Results]


def flatten(results: Sequence[Sequence[T]]) -> list[T]:
    return [result for group in results for result in group]


def regroup(flat: Sequence[T], like: Sequence[Sequence[object]]) -> list[list[T]]:
    values = iter(flat)
    return [[next(values) for _ in group] for group in like]


def run_grouped_by(keys: Sequence[Key], operands: OperandsT, run: Callable[[Key, OperandsT], Sequence[T]]) -> list[T]:
    """Run the parts that have equal keys together, and return the results in the parts' order."""
    results: dict[int, T] = {}
    for key in dict.fromkeys(keys):
        parts = [i for i, other in enumerate(keys) if other == key]
        results.update(zip(parts, run(key, operands.select(parts)), strict=True))
    return [results[i] for i in range(len(keys))]
