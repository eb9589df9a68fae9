"""A config's ropes and attention steps as code that can be pasted."""

import dataclasses
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable

from jax_rope._api.options import step_options
from jax_rope._config.family import Layer, Step
from jax_rope._config.keys import ConfigSource
from jax_rope._config.model import Model
from jax_rope._specs.query_scale import QueryScale
from jax_rope._specs.rope import Rope


class _Variable(str):
    """Stands for a value in the options, and prints as its name."""

    __repr__ = str.__str__


def describe(source: ConfigSource, ignore: Iterable[str] = ()) -> str:
    """Python code that defines `rope` and `options(...)`, or such a pair for each group of layers where they differ."""
    model = Model(source, {}, ignore)
    model.require_pairing()
    groups: dict[tuple[str | None, Rope, Step | str], list[Layer]] = defaultdict(list)
    for layer in model.layers():
        groups[layer.type, model.rope(layer), _step_or_refusal(model, layer)].append(layer)
    steps = [(layers[0], step) for (_, _, step), layers in groups.items() if isinstance(step, Step)]
    model.check_keys(*(steps[0] if steps else (model.layers()[0], None)))
    if len({group[1:] for group in groups}) == 1:
        groups = {(None, *next(iter(groups))[1:]): []}

    sections: list[str] = []
    variables: dict[Rope, str] = {}
    ropes, kinds = {rope for _, rope, _ in groups}, Counter(kind for kind, _, _ in groups)
    for (kind, rope, step), layers in groups.items():
        name = re.sub(r"\W|^(?=\d)", "_", kind or "rope", flags=re.ASCII)
        name += f"_{layers[0].number}" if kinds[kind] > 1 else ""
        numbers = [str(layer.number) for layer in layers if layer.number is not None]
        lines = _comment(f"Layers {', '.join(numbers)}{'' if model.num_layers else ', ...'}") if numbers else []
        variable = "rope" if len(ropes) == 1 else name
        if variables.get(rope) != variable:
            lines.append(f"{variable} = {variables.get(rope) or repr(rope)}")
            variables.setdefault(rope, variable)
        function = re.sub("^rope_", "", f"{name}_options") if kind or not layers else f"options_{layers[0].number}"
        lines += _comment(step) if isinstance(step, str) else _function(function, variable, step)
        sections.append("\n".join(lines))

    classes = {type(each).__name__ for _, step in steps for each in (step.norm, step.q_multiplier)} - {
        "NoneType",
        "float",
    }
    header = [f"from jax_rope import {', '.join(sorted({'Rope', *classes}))}"]
    if schedules := sorted({type(rope.scaling).__name__ for rope in ropes if rope.scaling}):
        header.append(f"from jax_rope.scaling import {', '.join(schedules)}")
    header += _comment(f"This model does not use RoPE: {model.why_off}.") if model.why_off else []
    return "\n\n".join(["\n".join(header), *sections])


def _step_or_refusal(model: Model, layer: Layer) -> Step | str:
    try:
        return model.step(layer)
    except ValueError as refusal:  # The rope is still worth printing.
        return f"No qkv_options: {refusal}."


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")


def _function(name: str, rope: str, step: Step) -> list[str]:
    """A function that takes what `qkv_options` would need, and returns what it would."""
    parameters: list[str] = []

    def parameter(name: str, shape: tuple[int, ...]) -> _Variable:
        parameters.append(name)
        return _Variable(name + (f".reshape{shape}" if len(shape) > 1 else ""))

    options = {**step_options(step, parameter, _Variable("positions")), "rope": _Variable(rope)}
    parameters += ["positions=None"] if isinstance(step.q_multiplier, QueryScale) else []
    lines = [f"        {key}={_code(value)}," for key, value in options.items() if value not in (None, False)]
    return ["", f"def {name}({', '.join(parameters)}):", "    return dict(", *lines, "    )"]


def _code(value: object) -> str:
    """A `repr` that leaves out a dataclass's defaults, save for eps, which is worth seeing."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    values = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
    stated = [
        f"{field.name}={each!r}" for field, each in values.items() if each != field.default or field.name == "eps"
    ]
    return f"{type(value).__name__}({', '.join(stated)})"
