"""What an operation declares in order to become a primitive that batches, shards and lowers.

Every operand has the same leading dimensions, then two trailing ones. Work is independent along the leading
dimensions, so `vmap` adds one in front and a mesh may split any of them. The trailing two are never split.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax import Array
from jax.extend.core import Primitive

TRAILING = 2


class Part(NamedTuple):
    """The operands behind one group of results, such as q, or a packed projection. Each field is a pytree."""

    arrays: Any
    """Have every leading dimension in full."""
    sides: Any = ()
    """Have size 1 along the leading dimensions that they do not vary over."""
    buffers: Any = ()
    """Are updated in place, and have leading dimensions of their own after those of `vmap`."""

    @property
    def first(self) -> Any:
        return jax.tree.leaves(self.arrays)[0]


class Operands(NamedTuple):
    shared: Any
    """Sides of every part."""
    parts: tuple[Part, ...]


Results = list[list[Any]]
"""For each part, its results."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One FFI call. `args[0]` has every leading dimension in full."""

    target: str
    args: Sequence[Array]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)
    sums: Sequence[int] = ()
    """Results that the kernel leaves as partial sums: along axis -2, and any leading axis of size 1."""
    scratch: Sequence[int] = ()
    """Results that only the kernel uses."""
    outer_shapes: Sequence[tuple[Any, ...]] = ()
    """If given, the shapes in which to pass the args and then the results, where no mesh splits them.

    XLA's CPU backend copies a buffer that is reshaped next to a custom call. These undo the callers' reshapes,
    and the attribute `shapes` tells the kernel the canonical ones.
    """


@dataclasses.dataclass(frozen=True)
class Op:
    """The static side of an operation. Subclasses are registered with `primitive.define`."""

    primitive: ClassVar[Primitive]
    has_kernel: ClassVar[bool] = True
    implementation: str | None

    def result_types(self, operands: Operands) -> Results:
        raise NotImplementedError

    def reference(self, operands: Operands) -> Results:
        """Compute the results with `jax.numpy`."""
        raise NotImplementedError

    def call(self, operands: Operands) -> Call:
        """Describe the kernel call that computes the results, in order."""
        raise NotImplementedError

    def select(self, parts: Sequence[int]) -> Self:
        """Return this operation on some of its parts."""
        return self

    @property
    def head_axis(self) -> int | None:
        """The one leading axis, counted from the end, on which parts may differ in size and sharding."""
        return None

    def for_shards(self, operands: Operands, *, tiled: bool) -> tuple[Self, Operands]:
        """Return an equal operation that needs no global index. If `tiled`, every side will be repeated."""
        return self, operands

    def fits_shards(self, types: Operands) -> bool:
        """Whether each shard, as these Explicit types cut it, holds all that its kernel call needs."""
        return True

    def composed(self) -> Callable[[Operands], Results] | None:
        """Return a function of other operations that stands in where the kernel cannot run on shards."""
        return None


def pick(op: Op, operands: Operands, parts: Sequence[int]) -> tuple[Any, Operands]:
    return op.select(parts), Operands(operands.shared, tuple(operands.parts[i] for i in parts))


def flatten(results: Results) -> list[Any]:
    return [result for group in results for result in group]


def regroup(flat: Sequence[Any], like: Results) -> Results:
    values = iter(flat)
    return [[next(values) for _ in group] for group in like]


def by_groups(keys: Sequence[Any], op: Op, operands: Operands, run: Callable[[Any, Any, Operands], Results]) -> Results:
    """Run the parts that have equal keys together, and return the results in the parts' order."""
    results: dict[int, list[Any]] = {}
    for key in dict.fromkeys(keys):
        parts = [i for i, other in enumerate(keys) if other == key]
        results.update(zip(parts, run(key, *pick(op, operands, parts)), strict=True))
    return [results[i] for i in range(len(keys))]
