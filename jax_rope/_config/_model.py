"""Finding which part of a config describes the rope, and which family it belongs to."""

import difflib
from collections.abc import Mapping
from typing import NamedTuple

from jax_rope._base import limits
from jax_rope._base.checks import shown
from jax_rope._config._diffusers import DIFFUSERS, REFUSED_CLASSES
from jax_rope._config._families import FAMILIES, REFUSED, UNLISTED, UNLISTED_LATENT
from jax_rope._config._family import Family
from jax_rope._config._keys import Config, ReadLog, text
from jax_rope._config._parents import ALIASES, DEFAULT_TEXT, FIXED_TEXT, FLAT, PARENT_INERT, TEXT_DEFAULTS, TOWERS
from jax_rope._config._remote import LATENT_PARAMS, PARAMS, REMOTE
from jax_rope._config._source import Json

_NESTING_KEYS = ("text_config", "thinker_config", "vlm_config")
_TOWER_KEYS = ("depth", "num_heads", "patch_size")
_KNOWN = FAMILIES | REMOTE | DIFFUSERS
_REFUSED = REFUSED | REFUSED_CLASSES


class Model(NamedTuple):
    name: str | None
    family: Family
    listed: bool  # If not, `family` is a guess at everything but the pairing.
    config: Config  # the part that describes the rope
    parts: Mapping[str, Json]  # that part and those around it as they were written, by their paths


def identify(values: Json) -> Model:
    config, parts = Config(values, ReadLog()), {"": values}
    class_name, name = (config.read(key, text, None) for key in ("_class_name", "model_type"))
    if class_name in _KNOWN or class_name in _REFUSED or name is None:
        name = class_name
    latent = "qk_rope_head_dim" in config
    if name in (None, "transformer") and "dim" in config and "n_heads" in config:
        return Model("params.json", LATENT_PARAMS if latent else PARAMS, True, config, parts)

    name, config, nested = _descend(name, config, parts)
    if name in _REFUSED:
        raise ValueError(f"{name!r} has no Rope: {_REFUSED[name]}")
    if name not in _KNOWN:
        return Model(name, UNLISTED_LATENT if "qk_rope_head_dim" in config else UNLISTED, False, config, parts)
    family = _KNOWN[name]
    return Model(name, family, True, config.over(family.omitted_when_nested) if nested else config, parts)


def _descend(name: str | None, config: Config, parts: dict[str, Json]) -> tuple[str | None, Config, bool]:
    """The innermost config, its model type and whether it was nested. Adds those on the way to `parts`."""
    path = ""
    while True:
        name = ALIASES.get(name, name) if name else None
        if name in _KNOWN or name in _REFUSED:
            return name, config, bool(path)
        parent, key = name or "", next((key for key in _NESTING_KEYS if key in config), None)
        if key is None:
            break
        if len(parts) > limits.MAX_NESTING:
            raise ValueError(f"the config's {key} is nested more than {limits.MAX_NESTING} deep; pass the innermost")
        parts[path] = config.sibling(parts[path]).without(PARENT_INERT.get(parent, ())).values
        child, path = config.block(key), f"{path}{key}."
        parts[path], config = child.values, child.over(TEXT_DEFAULTS.get(parent, {}))
        own_name = config.read("model_type", text, None)
        name = FIXED_TEXT.get(parent) or own_name or DEFAULT_TEXT.get(parent)
    if parent in TOWERS and "vision_config" not in config.values and _TOWER_KEYS in config:
        return TOWERS[parent], config, True
    if parent in FLAT:
        name = FIXED_TEXT.get(parent) or DEFAULT_TEXT[parent]
    return name, config, bool(path)


def why_unknown(model: Model, unread: str) -> str:
    """`unread` lists the keys that a stated pairing would leave unread."""
    name, config = model.name, model.config
    if name in FIXED_TEXT or name in DEFAULT_TEXT:
        return f"this {name} config has no 'text_config'; pass the model's whole config.json"
    parts = [
        f"config[{shown(key)}]"
        for key, part in config.values.items()
        if isinstance(part, Mapping) and isinstance(kind := part.get("model_type"), str) and kind in _KNOWN
    ]
    if parts:
        return f"model_type {name!r} has several parts; pass the one you mean: {', '.join(parts[:8])}"
    way_out = 'look up how its attention pairs channels, and pass pairing="half" or pairing="interleaved"'
    if unread:
        way_out += f". That alone would leave unread {unread}: look up what they mean too, and state it"
    if name is None:
        return f"the config has no 'model_type', which decides the pairing. Add it, or {way_out}"
    close = difflib.get_close_matches(name.lower(), [*FAMILIES, *REMOTE, *FIXED_TEXT], n=1, cutoff=0.85)
    hint = f" (the nearest known one is {close[0]!r})" if close else ""
    key = "model_type" if "model_type" in config else "_class_name"
    return f"{key} {name!r} is not known{hint}. If the model uses RoPE, {way_out}"
