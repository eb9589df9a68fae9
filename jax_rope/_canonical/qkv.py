"""Plans the step from one or more projections to q, k, v and the gate."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from jax import Array

from jax_rope._canonical.angles import RopeArguments, plan_rotation
from jax_rope._canonical.layout import Heads, Layout
from jax_rope._canonical.multiplier import Multiplier, checked_multiplier
from jax_rope._canonical.norms import checked_norm, plan_norm
from jax_rope._canonical.packing import HeadOptions, Packing
from jax_rope._canonical.projection import QKV, Projection, Source
from jax_rope._jax.operands import Part
from jax_rope._ops.plan import DimMap, HeadSlice, PartPlan, RotatePart, pytree
from jax_rope._specs import AnyNorm

GATE = "g"


@pytree
class QkvArguments:
    """What is to be done to q, k and v, once the checks that need concrete values have run."""

    angles: RopeArguments
    norms: Mapping[str, Sequence[AnyNorm | None]]
    """For each of q, k and v: one for all the projections, or one for each."""
    multiplier: Multiplier

    @classmethod
    def checked(cls, angles: RopeArguments, norms: Sequence[object], q_multiplier: object) -> Self:
        """For one projection. `norms` are those of q, k and v."""
        checked = {letter: [checked_norm(norm, f"{letter}_norm")] for letter, norm in zip(QKV, norms, strict=True)}
        return cls(angles=angles, norms=checked, multiplier=checked_multiplier(q_multiplier))


class _Input(NamedTuple):
    array: Array
    form: DimMap
    length: int


class QkvPlanner:
    """Several projections are joined along the sequence."""

    def __init__(
        self,
        projections: Sequence[Projection],
        arguments: QkvArguments,
        options: HeadOptions,
        *,
        one_group: bool = False,
    ) -> None:
        """`one_group` makes one part of three separate arrays, as if they were packed in order."""
        first = projections[0]
        self.projections, self.arguments, self.options, self.layout = (
            projections,
            arguments,
            options,
            first.tokens.layout,
        )
        self.tokens = dataclasses.replace(first.tokens, length=sum(each.tokens.length for each in projections))
        kinds = {each.kind for each in projections}
        if options.grouped and "packed" not in kinds:
            raise ValueError(
                f"packing='grouped' is an order of the heads in one packed array, but q, k and v are {first.kind}. "
                "Leave packing out. If the data is in grouped order, pass it whole, with its heads in one dimension."
            )
        self.separate = kinds == {"separate"} and not one_group
        """If not, q, k and v have the same groups, and make one part."""
        groups = Packing.of(options).groups if "packed" in kinds else 1 if one_group else first.counts[0]
        self.heads = {
            letter: Heads.apart(count, width) if self.separate else Heads(groups, count // groups, width)
            for letter, count, width in zip(QKV, first.counts, first.widths, strict=True)
        }
        self.rotation = plan_rotation(arguments.angles, self.tokens, [self.heads["q"], self.heads["k"]])

    def outputs(self, letters: str) -> str:
        """Those of a part that holds these of q, k and v."""
        return letters + (GATE if self.options.gate and "q" in letters else "")

    def part(self, letters: str) -> RotatePart:
        inputs: list[_Input] = []
        slices: list[HeadSlice] = []
        norms: dict[tuple[str, int], AnyNorm] = {}
        for number, projection in enumerate(self.projections):
            # An empty projection adds nothing to a joined sequence.
            if projection.tokens.length == 0 and (number or self.tokens.length != 0):
                continue
            for source in (source for source in projection.sources if source.holds[0] in letters):
                for letter, slice_ in self._slices(source.holds):
                    given = self.arguments.norms.get(letter, [None])
                    key = letter, number if len(given) > 1 else 0
                    if norm := given[key[1]]:
                        norms[key] = dataclasses.replace(norm, after_rope=False) if letter == "v" else norm
                        slice_ = dataclasses.replace(slice_, norm=list(norms).index(key))
                    slices.append(
                        dataclasses.replace(slice_, input=len(inputs), output=self.outputs(letters).index(letter))
                    )
                inputs.append(self._place(source, projection))
        plan = PartPlan(
            slices=tuple(slices),
            norms=tuple(
                plan_norm(norm, self.heads[letter], self.layout, f"{letter}_norm", self._arrays_with(letter))
                for (letter, _), norm in norms.items()
            ),
            input_maps=tuple(each.form for each in inputs),
            output_map=self.layout.form(self.layout.dims(["hi"])),
            lengths=tuple(each.length for each in inputs) if len(slices) > len(self.outputs(letters)) else None,
        )
        return Part(tuple(each.array for each in inputs), plan)

    def restore(self, result: Array) -> Array:
        return self.layout.restore(result, self.layout.dims(["hi"]))

    def _arrays_with(self, letter: str) -> list[Array]:
        return [source.array for each in self.projections for source in each.sources if letter in source.holds]

    def _step(self, letter: str) -> int:
        return self.options.q_step if letter == "q" else 1

    def _slices(self, holds: str) -> Iterator[tuple[str, HeadSlice]]:
        starts = itertools.accumulate((self.heads[letter].in_group * self._step(letter) for letter in holds), initial=0)
        for letter, start in zip(holds, starts, strict=False):
            slice_ = HeadSlice(
                heads=self.heads[letter].in_group,
                first_head=start,
                head_step=self._step(letter),
                span=None if letter == "v" else self.arguments.angles.span,
            )
            if letter == "q":
                slice_ = self.arguments.multiplier.applied_to(slice_, self.tokens, self.arguments.angles)
            yield letter, slice_
        if self.options.gate and "q" in holds:
            yield GATE, HeadSlice(heads=self.heads["q"].in_group, first_head=1, head_step=2)

    def _place(self, source: Source, projection: Projection) -> _Input:
        array, dims, layout = source.array, source.dims, self.layout
        heads = self.heads[source.holds[0]]
        if heads.in_group != 1 and "h" in dims:
            array = _heads_in_one_dimension(source, layout, heads.width, stacked=projection.kind == "stacked")
            dims = layout.dims(["hi"])
        in_group = sum(self.heads[letter].in_group * self._step(letter) for letter in source.holds)
        placed = dataclasses.replace(heads, in_group=in_group).place(layout, array, dims)
        return _Input(placed, layout.form(dims), projection.tokens.length)


def _heads_in_one_dimension(source: Source, layout: Layout, width: int, *, stacked: bool) -> Array:
    """For an array that is joined to a packed one, whose heads must be cut into that one's groups."""
    placed = layout.place(source.array, source.dims, i=source.array.shape[-1] // width, d=width)
    return layout.restore(placed, layout.dims(["ih" if stacked else "hi"]))
