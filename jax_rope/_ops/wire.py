"""Writes a `Rotation` and its `Plan`s as the buffers and attributes of a kernel call, for `lib/ffi/spec_reader.cc`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jax_rope._jax.operands import Call, Passage, Shape
from jax_rope._ops.plan import FIRST_ROW, INNER, RANK, CacheWrite, Form, HeadSlice, Matmul, Norm, Plan, Rotation

Attribute = bool | int | float | str | np.ndarray | Mapping[str, "Attribute"] | list["Section"] | None
Section = dict[str, Attribute]


def passage(shape: Shape, form: Form | None) -> Passage:
    if form is None:  # Dimensions of size 1 are what makes XLA copy an operand that it only reads.
        return Passage(tuple(size for size in shape if size != 1))
    mapped = len(shape) - RANK
    order = (*range(mapped), *(mapped + dim for dims in form for dim in dims))
    sizes = (math.prod(shape[mapped + dim] for dim in dims) for dims in form)
    return Passage((*shape[:mapped], *sizes), () if list(order) == sorted(order) else order)


def window(buffer: int, piece: HeadSlice) -> Section:
    """Where a slice lies in its input, or in the input's cotangent."""
    first_channel = piece.channels and piece.channels[0]
    return {
        "buffer": buffer,
        "first_head": piece.first_head,
        "head_step": piece.head_step,
        "first_channel": first_channel,
    }


@dataclasses.dataclass
class RotateCall:
    """Collects a call. The first operand added must have every leading dimension in full."""

    target: str = "rotate"
    args: list[Array] = dataclasses.field(default_factory=list)
    results: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    arg_passages: list[Passage] = dataclasses.field(default_factory=list)
    result_passages: list[Passage] = dataclasses.field(default_factory=list)
    aliases: dict[int, int] = dataclasses.field(default_factory=dict)
    sums: list[int] = dataclasses.field(default_factory=list)
    slices: list[Section] = dataclasses.field(default_factory=list)
    totals: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    updated: list[int] = dataclasses.field(default_factory=list)

    def array(self, array: Array, form: Form | None) -> int:
        self.args.append(array)
        self.arg_passages.append(passage(array.shape, form))
        return len(self.args) - 1

    def parameter(self, array: Array | None, form: Form | None = None) -> int | None:
        return None if array is None else self.array(array, form)

    def result(self, like: ShapedArray | Array, form: Form | None, *, reusing: int | None = None) -> int:
        self.results.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
        self.result_passages.append(passage(like.shape, form))
        if reusing is not None:
            self.aliases[reusing] = len(self.results) - 1
        return len(self.results) - 1

    def buffer(self, array: Array, shape: Shape) -> int:
        """Add a result that is `array` updated in place. The kernel sees it in this shape."""
        reshaped = array.reshape(shape)
        self.updated.append(self.array(reshaped, None))
        number = self.result(reshaped, None, reusing=self.updated[-1])
        self.arg_passages[-1] = self.result_passages[-1] = Passage(array.shape)
        return number

    def gradient(self, like: ShapedArray, slots: int, dtype: np.dtype, *, total: bool) -> int:
        """Add the results for a parameter's gradient, and return that of its partial sums."""
        sums = self.result(ShapedArray((*like.shape[:INNER], slots, like.shape[INNER] * like.shape[-1]), dtype), None)
        if total:
            self.totals.append((sums, self.result(like, (tuple(range(RANK)),))))
        else:
            self.sums.append(sums)
        return sums

    def fields(
        self, described: Rotation | Matmul | Norm | HeadSlice | CacheWrite, forms: Mapping[str, Form | None] = {}
    ) -> Section:
        """An array becomes an operand, and an option an attribute.

        A kernel refuses a name that it does not know, so no field can be dropped on the way.
        """
        section: Section = {}
        for field in dataclasses.fields(described):
            value = getattr(described, field.name)
            if field.metadata.get("unsent"):
                continue
            if not field.metadata.get("static"):
                section[field.name] = self.parameter(value, forms.get(field.name))
            else:
                section[field.name] = value
        return section

    def add_slices(self, plan: Plan, norms: Sequence[Section], places: Sequence[Section]) -> None:
        """`places` gives each slice's source and target. It may also give a cache, and the norm's `input`."""
        last_of_output: dict[int, int] = {}
        for piece, section in zip(plan.slices, places, strict=True):
            norm_input = section.pop("input", None)
            if piece.norm is not None:
                section["norm"] = norms[piece.norm] | {"input": norm_input, "moments": self.parameter(piece.moments)}
            if plan.lengths:
                section["follows"] = last_of_output.get(piece.output)
                last_of_output[piece.output] = len(self.slices)
            section |= self.fields(piece) | {
                "width": piece.channels and piece.channels[1] - piece.channels[0],
                "rotates": piece.span is not None,
                "span_at_back": piece.span == "back",
            }
            self.slices.append(section)

    def finish(self, rotation: Rotation) -> Call:
        attributes: Section = {
            "rotation": self._rotation(rotation),
            "slices": self.slices,
            "totals": [{"sums": sums, "total": total} for sums, total in self.totals] or None,
            "updated": np.array(self.updated, np.int64) if self.updated else None,
        }
        scratch = [sums for sums, _ in self.totals]
        passages = self.arg_passages + self.result_passages
        return Call(
            self.target, self.args, self.results, encoded(attributes), self.aliases, self.sums, scratch, passages
        )

    def _rotation(self, rotation: Rotation) -> Section:
        axes = None if rotation.axes is None else jnp.array(rotation.axes, np.int32, ndmin=self.args[0].ndim)
        return self.fields(rotation, dict.fromkeys(("cos", "sin"), rotation.table_form)) | {
            "sequence_row": rotation.sequence_axis - FIRST_ROW,
            "head_row": rotation.head_axis - FIRST_ROW,
            "axes": self.parameter(axes),
        }


def encoded(section: Mapping[str, Attribute]) -> dict[str, object]:
    """Options that are None or False are left out, so a build that lacks them still runs the call."""

    def encode(value: Attribute) -> object:
        if isinstance(value, list):
            return encoded({str(i): item for i, item in enumerate(value)})
        if isinstance(value, Mapping):
            return encoded(value)
        if isinstance(value, bool | str | np.ndarray):
            return value
        return np.float64(value) if isinstance(value, float) else np.int64(value or 0)

    return {name: encode(value) for name, value in section.items() if value is not None and value is not False}
