"""A config's ropes and attention steps as code that can be pasted."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax_rope._config import ConfigSource, Layer, Norm, QueryScale, Stack, Step, read_steps, warn_of_contradictions
from jax_rope._specs.rope import Rope


def describe(source: ConfigSource) -> str:
    """Python code that defines `rope` and `options(...)`, or such a pair for each group of layers where they differ."""
    stack = Stack(source, {}, Rope)
    stack.require_pairing()
    groups: dict[tuple[str | None, Rope, Step | str], list[Layer]] = defaultdict(list)
    for layer in stack.layers():
        groups[layer.type, stack.rope(stack.settings(layer)), _step_or_refusal(stack, layer)].append(layer)
    if len({group[1:] for group in groups}) == 1:
        groups = {(None, *next(iter(groups))[1:]): []}

    sections: list[str] = []
    kinds = [kind for kind, _, _ in groups]
    one_rope = len({rope for _, rope, _ in groups}) == 1
    for (kind, rope, step), layers in groups.items():
        name = re.sub(r"\W|^(?=\d)", "_", kind or "rope", flags=re.ASCII)
        name += f"_{layers[0].number}" if kinds.count(kind) > 1 else ""
        numbers = [str(layer.number) for layer in layers if layer.number is not None]
        lines = _comment(f"Layers {', '.join(numbers)}{'' if stack.count else ', ...'}") if numbers else []
        variable = "rope" if one_rope else name
        lines += [] if one_rope and sections else [f"{variable} = {rope!r}"]
        function = re.sub("^rope_", "", f"{name}_options") if kind or not layers else f"options_{layers[0].number}"
        sections.append(
            "\n".join(lines + (_comment(step) if isinstance(step, str) else _code(function, variable, step)))
        )

    steps = [step for _, _, step in groups if isinstance(step, Step)]
    stack.warn_of_unread_keys()
    if steps:
        warn_of_contradictions(stack.model, steps[0])
    off = _comment(f"This model does not use RoPE: {stack.why_off}.") if stack.why_off else []
    return "\n\n".join(["\n".join([*_imports([rope for _, rope, _ in groups], steps), *off]), *sections])


def _step_or_refusal(stack: Stack[Rope], layer: Layer) -> Step | str:
    try:
        return next(iter(read_steps(stack, layer.type, layer.number).values()))[1]
    except ValueError as refusal:  # The rope is still worth printing.
        return f"No qkv_options: {refusal}."


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")


def _imports(ropes: Sequence[Rope], steps: Sequence[Step]) -> Iterator[str]:
    if any(step.q_scale for step in steps):
        yield "import jax.numpy as jnp"
    norms = {_class_name(norm) for step in steps for norm in (step.norm, step.v_norm) if norm}
    yield f"from jax_rope import {', '.join(sorted({'Rope', *norms}))}"
    if schedules := sorted({type(rope.scaling).__name__ for rope in ropes if rope.scaling}):
        yield f"from jax_rope.scaling import {', '.join(schedules)}"


def _code(function: str, rope: str, step: Step) -> list[str]:
    """A function that takes what `qkv_options` would need, and returns what it would."""
    parameters = []
    lines = [f"rope={rope}, num_heads={step.num_heads}, num_kv_heads={step.num_kv_heads}, head_dim={step.head_dim}"]
    for array, norm in (("q", step.norm), ("k", step.norm), ("v", step.v_norm)):
        if norm:
            arrays = [f"{array}_norm_{part}" for part in ("weight", "bias") if getattr(norm, part)]
            fields = [
                name for name in ("weight_offset", "over", "after_rope") if getattr(norm, name) != getattr(Norm, name)
            ]
            arguments = [*arrays, *(f"{name}={getattr(norm, name)!r}" for name in ("eps", *fields))]
            lines.append(f"{array}_norm={_class_name(norm)}({', '.join(arguments)})")
            parameters += arrays
    if step.gate:
        lines.append("gate=True")
    if step.q_scale:
        lines.append(f"q_multiplier={_multiplier(step.q_scale)}")
        parameters.append("positions")
    return [
        "",
        f"def {function}({', '.join(parameters)}):",
        "    return dict(",
        *(f"        {line}," for line in lines),
        "    )",
    ]


def _class_name(norm: Norm) -> str:
    return "LayerNorm" if norm.centred else "RMSNorm"


def _multiplier(scale: QueryScale) -> str:
    periods = f"{f'(positions + {scale.shift})' if scale.shift else 'positions'} / {scale.period!r}"
    return (
        f"(1 + {periods}) ** {scale.beta!r}"
        if scale.smooth
        else f"1 + {scale.beta!r} * jnp.log1p(jnp.floor({periods}))"
    )
