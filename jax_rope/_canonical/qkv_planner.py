"""Plans and runs the step from one or more inputs to q, k, v and the gate."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
from jax import Array

from jax_rope._canonical.angles import plan_rotation
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.layout import Heads, Layout
from jax_rope._canonical.norms import plan_norm
from jax_rope._canonical.packing import HeadOptions, Packing
from jax_rope._canonical.qkv_input import QKV, QkvArrays, QkvInput, Source
from jax_rope._jax import mesh
from jax_rope._jax.operands import Operands, Part, flatten
from jax_rope._jax.primitive import evaluate
from jax_rope._ops.plan import DimMap, HeadSlice, PartPlan, RotatePart
from jax_rope._ops.rotation.forward import Rotate
from jax_rope._specs import AnyNorm

GATE = "g"


class QkvPlanner:
    """Several inputs form a joined sequence. A string such as `"kv"` names which of q, k and v a part holds."""

    def __init__(
        self, inputs: Sequence[QkvInput], arguments: Arguments, options: HeadOptions, *, one_group: bool = False
    ) -> None:
        """`one_group` makes one part of three separate arrays, as if they were packed in order."""
        first = inputs[0]
        self.inputs, self.arguments, self.options, self.layout = inputs, arguments, options, first.tokens.layout
        self.tokens = dataclasses.replace(first.tokens, length=sum(each.tokens.length for each in inputs))
        kinds = {each.kind for each in inputs}
        if options.grouped and "packed" not in kinds:
            raise ValueError(
                f"packing='grouped' is an order of the heads in one packed array, but q, k and v are {first.kind}. "
                "Leave packing out. If the data is in grouped order, pass it whole, with its heads in one dimension."
            )
        self.separate = kinds == {"separate"} and not one_group
        self.letters = QKV[: len(first.counts)]
        self.part_letters = list(self.letters) if self.separate else [QKV]
        groups = Packing.of(options).groups if "packed" in kinds else 1 if one_group else first.counts[0]
        self.heads = {
            letter: Heads(count, width) if self.separate else Heads(groups, width, count // groups)
            for letter, count, width in zip(self.letters, first.counts, first.widths, strict=True)
        }
        self.rotation = plan_rotation(arguments.angles, self.tokens, [self.heads[each] for each in self.letters[:2]])

    def outputs(self, letters: str) -> str:
        """The letters of the results of the part that holds these."""
        return letters + (GATE if self.options.gate and "q" in letters else "")

    def part(self, letters: str) -> RotatePart:
        sources: list[tuple[Array, DimMap, int]] = []
        slices: list[HeadSlice] = []
        norms: dict[tuple[str, int], AnyNorm] = {}
        outputs = self.outputs(letters)
        for number, qkv in enumerate(self.inputs):
            # An empty input adds nothing to a joined sequence.
            if qkv.tokens.length == 0 and (number or self.tokens.length != 0):
                continue
            for source in (source for source in qkv.sources if source.holds[0] in letters):
                for letter, slice_ in self._slices(source.holds):
                    given = self.arguments.norms.get(f"{letter}_norm", [None])
                    key = letter, number if len(given) > 1 else 0
                    if norm := given[key[1]]:
                        norms[key] = dataclasses.replace(norm, after_rope=False) if letter == "v" else norm
                        slice_ = dataclasses.replace(slice_, norm=list(norms).index(key))
                    slices.append(dataclasses.replace(slice_, input=len(sources), output=outputs.index(letter)))
                sources.append(self._canonical(source, qkv))
        arrays, dim_maps, lengths = zip(*sources, strict=True)
        plan = PartPlan(
            slices=tuple(slices),
            norms=tuple(
                plan_norm(norm, self.heads[letter], self.layout, f"{letter}_norm", self._arrays_with(letter))
                for (letter, _), norm in norms.items()
            ),
            input_maps=dim_maps,
            output_map=self.layout.dim_map(self.layout.dims(["hi"])),
            lengths=lengths if len(slices) > len(outputs) else None,
        )
        return Part(arrays, plan)

    def from_canonical(self, result: Array) -> Array:
        return self.layout.from_canonical(result, self.layout.dims(["hi"]))

    def _arrays_with(self, letter: str) -> list[Array]:
        return [source.array for each in self.inputs for source in each.sources if letter in source.holds]

    def _room_in_group(self, letter: str) -> int:
        """How many heads of a group it takes, counting q's gates."""
        return self.heads[letter].in_group * (self.options.q_step if letter == "q" else 1)

    def _slices(self, holds: str) -> Iterator[tuple[str, HeadSlice]]:
        starts = itertools.accumulate(map(self._room_in_group, holds), initial=0)
        for letter, start in zip(holds, starts, strict=False):
            span = None if letter == "v" else self.arguments.angles.span
            slice_ = HeadSlice(heads=self.heads[letter].in_group, first_head=start, span=span)
            if letter == "q":
                slice_ = dataclasses.replace(slice_, head_step=self.options.q_step)
                slice_ = self.arguments.with_multiplier(slice_, self.tokens)
            yield letter, slice_
        if self.options.gate and "q" in holds:
            yield GATE, HeadSlice(heads=self.heads["q"].in_group, first_head=1, head_step=2)

    def _canonical(self, source: Source, qkv: QkvInput) -> tuple[Array, DimMap, int]:
        """Return the array in the canonical shape, its `DimMap` and its length."""
        array, dims, layout = source.array, source.dims, self.layout
        heads = self.heads[source.holds[0]]
        if heads.in_group != 1 and "h" in dims:
            array = _heads_in_one_dimension(source, layout, heads.width, stacked=qkv.kind == "stacked")
            dims = layout.dims(["hi"])
        in_group = sum(map(self._room_in_group, source.holds))
        canonical = dataclasses.replace(heads, in_group=in_group).to_canonical(layout, array, dims)
        return canonical, layout.dim_map(dims), qkv.tokens.length


def _heads_in_one_dimension(source: Source, layout: Layout, width: int, *, stacked: bool) -> Array:
    """In a joined sequence beside a packed array, the heads must be regrouped to match that one's."""
    canonical = layout.to_canonical(source.array, source.dims, i=source.array.shape[-1] // width, d=width)
    return layout.from_canonical(canonical, layout.dims(["ih" if stacked else "hi"]))


@jax.jit
def rotate_qkv(arrays: QkvArrays, arguments: Arguments) -> tuple[Array, ...]:
    """The traced part of `apply_rope_qkv` and `apply_rope_joint`."""
    inputs = arrays.read()
    _require_alike(inputs, arrays.names)
    planner = QkvPlanner(inputs, arguments, arrays.options)
    parts = {letters: planner.part(letters) for letters in planner.part_letters}
    found = {"v": parts.pop("v").first} if "v" in parts and parts["v"].parameters.is_identity else {}
    results = evaluate(Rotate(arguments.implementation), Operands(planner.rotation, tuple(parts.values())))
    found.update(zip("".join(map(planner.outputs, parts)), flatten(results), strict=True))
    letters = planner.outputs(planner.letters)
    return tuple(_reshard_sequence(planner.from_canonical(found[letter]), inputs) for letter in letters)


def _require_alike(inputs: Sequence[QkvInput], names: Sequence[str]) -> None:
    def described(qkv: QkvInput) -> str:
        dtypes = [str(source.array.dtype) for source in qkv.sources for _ in source.holds]
        heads = zip(QKV, qkv.counts, qkv.widths, dtypes, strict=False)
        return f"a batch of {qkv.tokens.batch}, " + ", ".join("{} {} x {} {}".format(*each) for each in heads)

    for qkv, name in zip(inputs, names, strict=True):
        if len(set(qkv.counts[1:])) > 1:
            raise ValueError(f"k and v must have equally many heads, but {name} has {described(qkv)}.")
        if described(qkv) != described(inputs[0]):
            raise ValueError(
                f"The inputs in qkvs may differ only in length, but {names[0]} has {described(inputs[0])}, and "
                f"{name} has {described(qkv)}."
            )


def _reshard_sequence(result: Array, inputs: Sequence[QkvInput]) -> Array:
    """A joined sequence is gathered along the Explicit axes that shard it. Shard it again, if they divide it."""
    sources = [source for qkv in inputs for source in qkv.sources]
    axes = next(filter(None, (mesh.spec_of(source.array)[source.dims.index("s")] for source in sources)), None)
    spec = list(mesh.spec_of(result))
    if len(inputs) == 1 or not axes or mesh.axes_in([axes]) & mesh.axes_in(spec):
        return result
    spec[inputs[0].tokens.layout.letters.index("s")] = axes
    return mesh.reshard(result, mesh.divisible_spec(result.shape, spec, mesh.mesh_of(result)), mesh.mesh_of(result))
