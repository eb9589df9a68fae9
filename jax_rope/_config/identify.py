"""Finds the part of a config that describes the language model, and the family that it belongs to."""

import difflib
from collections.abc import Mapping
from typing import NamedTuple

from jax_rope._base import limits
from jax_rope._base.checks import shown
from jax_rope._config.families import ALIASES, FAMILIES, REFUSED, own_code
from jax_rope._config.families.composite import COMPOSITES, Composite
from jax_rope._config.family import Family
from jax_rope._config.keys import Config, Json, text

_TOWER_KEYS = ("depth", "num_heads", "patch_size")


class Identified(NamedTuple):
    name: str | None
    family: Family
    listed: bool  # If not, `family` reads only the keys that most models share.
    config: Config  # the part that describes the rope
    parts: Mapping[str, Json]  # that part and those around it as they were written, by their paths


def identify(values: Json) -> Identified:
    config, parts = Config(values), {"": values}
    class_name, name = (config.read(key, text, None) for key in ("_class_name", "model_type"))
    if class_name in FAMILIES or class_name in REFUSED or name is None:
        name = class_name
    if name in (None, "transformer") and "dim" in config and "n_heads" in config:
        family = own_code.LATENT_PARAMS if "qk_rope_head_dim" in config else own_code.PARAMS
        return Identified("params.json", family, True, config, parts)

    name, config, nested = _descend(name, config, parts)
    if name in REFUSED:
        raise ValueError(f"{name!r} has no Rope: {REFUSED[name]}")
    if name not in FAMILIES:
        family = own_code.UNLISTED_LATENT if "qk_rope_head_dim" in config else own_code.UNLISTED
        return Identified(name, family, False, config, parts)
    family = FAMILIES[name]
    return Identified(name, family, True, config.with_defaults(family.nested_defaults) if nested else config, parts)


def _descend(name: str | None, config: Config, parts: dict[str, Json]) -> tuple[str | None, Config, bool]:
    """The innermost config's model type, that config, and whether it was nested. Adds those on the way to `parts`."""
    path = ""
    while True:
        name = ALIASES.get(name, name) if name else None
        if name in FAMILIES or name in REFUSED:
            return name, config, bool(path)
        parent = COMPOSITES.get(name or "", Composite())
        key = next((key for key in parent.nested_under if key in config), None)
        if key is None:
            break
        if len(parts) > limits.MAX_NESTING:
            raise ValueError(f"the config's {key} is nested more than {limits.MAX_NESTING} deep; pass the innermost")
        parts[path] = Config(parts[path]).without(parent.unrelated).values
        child, path = config.block(key), f"{path}{key}."
        parts[path], config = child.values, child.with_defaults(parent.defaults)
        name = parent.text if parent.fixed else config.read("model_type", text, None) or parent.text
    # Released files often give a vision_config its parent's model_type.
    if f"{name}_vision" in FAMILIES and "vision_config" not in config.values and _TOWER_KEYS in config:
        return f"{name}_vision", config, True
    return parent.text if parent.flat else name, config, bool(path)


def require_model(found: Identified) -> None:
    """Refuses a file of which a part is missing, or of which only a part should have been passed."""
    if found.name in COMPOSITES:
        raise ValueError(f"this {found.name} config has no 'text_config'; pass a config.json that has one")
    parts = [
        f"config[{shown(key)}]"
        for key, part in found.config.values.items()
        if isinstance(part, Mapping) and isinstance(kind := part.get("model_type"), str) and kind in FAMILIES
    ]
    if parts:
        raise ValueError(f"model_type {found.name!r} has several parts; pass the one you mean: {', '.join(parts[:8])}")


def why_unlisted(found: Identified) -> str:
    if found.name is None:
        return "the config has no 'model_type'"
    close = difflib.get_close_matches(found.name.lower(), [*FAMILIES, *COMPOSITES], n=1, cutoff=0.85)
    hint = f" (unless it is a typing slip for {close[0]!r})" if close and close[0] != found.name else ""
    return f"{'model_type' if 'model_type' in found.config else '_class_name'} {found.name!r} is not known{hint}"
