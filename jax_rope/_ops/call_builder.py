"""Turns a `Rotation` and its `PartPlan`s into the buffers and attributes that `lib/ffi/call_spec.h` describes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jax_rope._jax.ffi import CallerShape, FfiCall
from jax_rope._jax.operands import Shape
from jax_rope._ops import plan as canonical
from jax_rope._ops.plan import IN_GROUP, LAYOUT_START, RANK, CacheWrite, DimMap, HeadSlice, PartPlan, Rotation

Attribute = bool | int | float | str | np.ndarray | Mapping[str, "Attribute"] | list["Attributes"] | None
Attributes = dict[str, Attribute]
Described = Rotation | canonical.Matmul | canonical.SliceNorm | HeadSlice | CacheWrite

FLAT: DimMap = (tuple(range(RANK)),)


def head_range(buffer: int, slice_: HeadSlice) -> Attributes:
    """Where a slice lies in its input, or in the input's cotangent."""
    heads: Attributes = {"first_head": slice_.first_head, "head_step": slice_.head_step}
    return heads | {"buffer": buffer, "first_channel": slice_.channels and slice_.channels[0]}


class CallBuilder:
    """Attributes name buffers by number, so each method that adds a buffer returns its number."""

    def __init__(self) -> None:
        self._args: list[tuple[Array, CallerShape]] = []
        self._results: list[tuple[jax.ShapeDtypeStruct, CallerShape]] = []
        self._aliases: dict[int, int] = {}
        self._slices: list[Attributes] = []
        self._cache_args: list[int] = []
        self._totals: dict[int, int | None] = {}  # For each result of partial sums, the result that takes their total.

    def operand(self, array: Array, dim_map: DimMap | None = None) -> int:
        """The first operand must have the full size of every leading dimension."""
        self._args.append((array, _caller_shape(array.shape, dim_map)))
        return len(self._args) - 1

    def result(self, like: ShapedArray, dim_map: DimMap | None = None, *, alias: int | None = None) -> int:
        self._results.append((jax.ShapeDtypeStruct(like.shape, like.dtype), _caller_shape(like.shape, dim_map)))
        if alias is not None:
            self._aliases[alias] = len(self._results) - 1
        return len(self._results) - 1

    def gradient(self, like: ShapedArray, count: int, dtype: np.dtype, *, total: bool) -> int:
        """Add a result for `count` partial sums of a parameter's gradient and, if `total`, one for their sum."""
        sums = self.result(ShapedArray((*like.shape[:IN_GROUP], count, math.prod(like.shape[IN_GROUP:])), dtype))
        self._totals[sums] = self.result(like, FLAT) if total else None
        return sums

    def fields(self, described: Described, dim_maps: Mapping[str, DimMap | None] = {}) -> Attributes:
        """An array becomes an operand, and an option an attribute.

        A kernel refuses a name that it does not know, so no field can be dropped on the way.
        """
        attributes: Attributes = {}
        for field in dataclasses.fields(described):
            value = getattr(described, field.name)
            if value is not None and not field.metadata.get("unsent"):
                is_static = field.metadata.get("static")
                attributes[field.name] = value if is_static else self.operand(value, dim_maps.get(field.name))
        return attributes

    def outputs(
        self, part: canonical.RotatePart, types: Sequence[ShapedArray], *, alias: int | None = None
    ) -> list[Attributes]:
        """Add the outputs, which `types` starts with, and the caches. Return where each slice goes."""
        plan, vmap_rank = part.parameters, part.first.ndim - RANK
        numbers = [slices[0].output for slices in plan.outputs]
        results = {number: self.result(types[i], plan.output_map, alias=alias) for i, number in enumerate(numbers)}
        buffers = [self._cache(buffer, write, vmap_rank) for write, buffer in canonical.cache_buffers(part)]

        def destination(slice_: HeadSlice) -> Attributes:
            if (write := slice_.cache) is None:
                return {"target": {"buffer": results[slice_.output]}}
            scales = None if write.scales is None else buffers[write.scales]
            cache = self.fields(write) | {"layout": "".join(write.layout), "scales": scales}
            return {"target": {"buffer": buffers[write.values]}, "cache": cache}

        return list(map(destination, plan.slices))

    def _cache(self, array: Array, write: CacheWrite, vmap_rank: int) -> int:
        """Add a buffer that is updated in place. The kernel sees one dimension for each letter of its layout."""
        shape = list(array.shape[:vmap_rank])
        for dim, size in zip(write.layout, (*array.shape[vmap_rank:], 1), strict=False):
            shape += [2 if letter == "2" else size // len(dim) for letter in dim]
        self._cache_args.append(len(self._args))
        self._aliases[len(self._args)] = len(self._results)
        self._args.append((array.reshape(shape), CallerShape(array.shape)))
        self._results.append((jax.ShapeDtypeStruct(shape, array.dtype), CallerShape(array.shape)))
        return len(self._results) - 1

    def add_slices(
        self,
        plan: PartPlan,
        sources: Sequence[Mapping[str, Attribute]],
        targets: Sequence[Attributes],
        norm_extras: Sequence[Attributes] = (),
    ) -> None:
        """Each sequence has an entry for each slice. `norm_extras` are what the backward pass adds to its norm."""
        norms = list(map(self.fields, plan.norms))
        last_of_output: dict[int, int] = {}
        for i, slice_ in enumerate(plan.slices):
            attributes = {**sources[i], **targets[i]}
            if slice_.norm is not None:
                moments = None if slice_.moments is None else self.operand(slice_.moments)
                attributes["norm"] = norms[slice_.norm] | {"moments": moments} | (norm_extras[i] if norm_extras else {})
            if plan.lengths:
                attributes["follows"] = last_of_output.get(slice_.output)
                last_of_output[slice_.output] = len(self._slices)
            attributes["width"] = slice_.channels and slice_.channels[1] - slice_.channels[0]
            attributes |= {"rotates": slice_.span is not None, "span_at_back": slice_.span == "back"}
            self._slices.append(attributes | self.fields(slice_))

    def finish(self, target: str, rotation: Rotation) -> FfiCall:
        angles = self.fields(rotation, dict.fromkeys(("cos", "sin"), rotation.table_map))
        angles |= {"sequence_row": rotation.sequence_axis - LAYOUT_START, "head_row": rotation.head_axis - LAYOUT_START}
        if rotation.axes is not None:
            angles["axes"] = self.operand(jnp.array(rotation.axes, np.int32, ndmin=self._args[0][0].ndim))
        scratch = [sums for sums, total in self._totals.items() if total is not None]
        partial_sums = [sums for sums in self._totals if sums not in scratch]
        attributes: Attributes = {
            "rotation": angles,
            "slices": self._slices,
            "totals": [{"sums": sums, "total": self._totals[sums]} for sums in scratch] or None,
            "updated": np.array(self._cache_args, np.int64) if self._cache_args else None,
        }
        args, results = [arg for arg, _ in self._args], [result for result, _ in self._results]
        shapes = [shape for _, shape in (*self._args, *self._results)]
        return FfiCall(target, args, results, _encoded(attributes), self._aliases, partial_sums, scratch, shapes)


def _caller_shape(shape: Shape, dim_map: DimMap | None) -> CallerShape:
    if dim_map is None:  # Dimensions of size 1 are what makes XLA copy an operand that it only reads.
        return CallerShape(tuple(size for size in shape if size != 1))
    vmap_rank = len(shape) - RANK
    order = (*range(vmap_rank), *(vmap_rank + dim for dims in dim_map for dim in dims))
    sizes = (math.prod(shape[vmap_rank + dim] for dim in dims) for dims in dim_map)
    return CallerShape((*shape[:vmap_rank], *sizes), () if list(order) == sorted(order) else order)


def _encoded(attributes: Mapping[str, Attribute]) -> dict[str, object]:
    """Options that are None or False are left out, so a build that lacks them still runs the call."""

    def encode(value: Attribute) -> object:
        if isinstance(value, list):
            return _encoded({str(i): item for i, item in enumerate(value)})
        if isinstance(value, Mapping):
            return _encoded(value)
        if isinstance(value, bool | str | np.ndarray):
            return value
        return np.float64(value) if isinstance(value, float) else np.int64(value or 0)

    return {name: encode(value) for name, value in attributes.items() if value is not None and value is not False}
