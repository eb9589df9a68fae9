"""Finding which part of a config describes the rope, and which family it belongs to."""

import difflib
from collections.abc import Mapping

from jax_rope._base import limits
from jax_rope._config._families import FAMILIES, REFUSED, UNLISTED, UNLISTED_LATENT
from jax_rope._config._family import Family
from jax_rope._config._parents import ALIASES, DEFAULT_TEXT, FIXED_TEXT, FLAT, TEXT_DEFAULTS, TOWERS
from jax_rope._config._source import Config, find, mapping, read, text, without_nulls

_NESTING_KEYS = ("text_config", "thinker_config", "vlm_config")
_TOWER_KEYS = ("depth", "num_heads", "patch_size")


def identify(config: Config, pairing_given: bool) -> tuple[Config, Family]:
    """The (possibly nested) config that describes the rope, and its family."""
    name, config, nested = _descend(read(config, "model_type", text, None), config, depth=0)
    if name in FAMILIES:
        family = FAMILIES[name]
    elif pairing_given and name not in REFUSED:
        family = UNLISTED if config.get("qk_rope_head_dim") is None else UNLISTED_LATENT
    else:
        raise ValueError(_why_unknown(name, config))
    if family.switched_off and (reason := family.switched_off(config)):
        raise ValueError(
            f"this {name} model does not use RoPE: {reason}. To run the ops without a rotation, use Rope.identity()"
        )
    if nested:
        config = _with_defaults(config, family.omitted_when_nested)
    return config, family


def _with_defaults(config: Config, defaults: Config) -> Config:
    # Other nulls stay, since a few have a meaning.
    return {**config, **defaults, **without_nulls(config)}


def _descend(name: str | None, config: Config, depth: int) -> tuple[str | None, Config, bool]:
    name = ALIASES.get(name, name) if name else None
    if name is None or name not in (*FAMILIES, *REFUSED):
        parent = name or ""
        child = read(config, _NESTING_KEYS, mapping, None)
        if child is not None:
            if depth == limits.MAX_NESTING:
                raise ValueError(f"the config's text_config is nested more than {depth} deep; pass the innermost")
            child = _with_defaults(child, TEXT_DEFAULTS.get(parent, {}))
            own_name = read(child, "model_type", text, None)
            return _descend(FIXED_TEXT.get(parent) or own_name or DEFAULT_TEXT.get(parent), child, depth + 1)
        if parent in TOWERS and "vision_config" not in config and find(config, *_TOWER_KEYS)[1] is not None:
            return TOWERS[parent], config, True
        if parent in FLAT:
            return FIXED_TEXT.get(parent) or DEFAULT_TEXT[parent], config, depth > 0
    return name, config, depth > 0


def _why_unknown(name: str | None, config: Config) -> str:
    if name in REFUSED:
        return f"model_type {name!r} has no Rope: {REFUSED[name]}"
    if name in FIXED_TEXT or name in DEFAULT_TEXT:
        return f"this {name} config has no 'text_config'; pass the model's whole config.json"
    parts = [
        key for key, part in config.items() if isinstance(part, Mapping) and str(part.get("model_type")) in FAMILIES
    ]
    if parts:
        return f"model_type {name!r} has several parts; pass the one you mean: " + ", ".join(
            f"config[{key!r}]" for key in parts
        )
    way_out = 'look up how its attention pairs channels, and pass pairing="half" or pairing="interleaved"'
    if name is None:
        return f"the config has no 'model_type', which decides the pairing. Add it, or {way_out}"
    close = difflib.get_close_matches(name.lower(), [*FAMILIES, *FIXED_TEXT], n=1, cutoff=0.85)
    hint = f" (the nearest known one is {close[0]!r})" if close else ""
    return f"model_type {name!r} is not known{hint}. If the model uses RoPE, {way_out}"
