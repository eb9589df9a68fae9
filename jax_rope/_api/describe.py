"""A config's ropes as code that can be pasted."""

import re
from collections import defaultdict

from jax_rope._config import ConfigSource, Stack
from jax_rope._config._family import Layer
from jax_rope._specs.rope import Rope


def describe(source: ConfigSource) -> str:
    """Python code that defines `rope`, or one variable for each group of layers where they differ."""
    stack = Stack(source, {}, Rope)
    groups: dict[tuple[str | None, Rope], list[Layer]] = defaultdict(list)
    for layer in stack.layers():
        groups[layer.type, stack.rope(layer)].append(layer)
    ropes = {rope for _, rope in groups}
    if len(ropes) == 1:
        lines = [f"rope = {next(iter(ropes))!r}"]
    else:
        kinds = [kind for kind, _ in groups]
        lines = []
        for (kind, rope), layers in groups.items():
            name = re.sub(r"\W|^(?=\d)", "_", kind or "rope", flags=re.ASCII)
            if kinds.count(kind) > 1:
                lines.append(f"# Layers {', '.join(str(layer.number) for layer in layers)}")
                name += f"_{layers[0].number}"
            lines.append(f"{name} = {rope!r}")
    imports = ["from jax_rope import Rope"]
    if schedules := sorted({type(rope.scaling).__name__ for rope in ropes if rope.scaling}):
        imports.append(f"from jax_rope.scaling import {', '.join(schedules)}")
    return "\n".join([*imports, "", *lines])
