"""Finds each layer type's rope parameters among the places where a config may hold them."""

import functools
from collections.abc import Mapping

from jax_rope._base import limits
from jax_rope._config.family import FULL, INDEXED, ORIGINAL_LENGTH, SLIDING, TOP_LEVEL, Family
from jax_rope._config.keys import Config

ATTENTION_TYPES = (FULL, SLIDING, "chunked_attention", INDEXED, "reference_sliding_attention", "hybrid")
_TYPE_KEYS = ("rope_type", "type")
# These belong to the trained model, not to a schedule, so they outlast a change of schedule.
_UNSCALED = (*TOP_LEVEL, "mrope_section", "llama_4_scaling_beta")


class RopeParameters:
    """A config's rope_parameters and rope_scaling: those for all layers, and those keyed by layer type."""

    def __init__(self, config: Config, family: Family) -> None:
        self.config, self.family = config, family
        self.shared = config.only(())
        self.by_type: dict[str, Config | None] = {}
        for block in map(config.block, ("rope_parameters", "rope_scaling")):
            entries = {
                kind: Config(value, config)
                for kind, value in block.values.items()
                if isinstance(value, Mapping) and (kind in family.layers or value.keys() & {*_TYPE_KEYS, "rope_theta"})
            }
            if len(entries) > limits.MAX_LAYER_TYPES:
                raise ValueError(f"the config's rope_parameters must have at most {limits.MAX_LAYER_TYPES} layer types")
            if entries:
                nulls = [kind for kind in (*family.layers, *ATTENTION_TYPES) if kind in block.values]
                pasted = {kind: _paste(own, self.by_type.get(kind) or self.shared) for kind, own in entries.items()}
                self.by_type |= dict.fromkeys(nulls) | pasted
            elif block:
                self.shared = _paste(block, self.shared)
        self.types = list(dict.fromkeys([*family.layers, *self.by_type]))
        self.families = {kind: self._family_of(kind) for kind in family.layers}
        # Whether the config itself, by a null or missing entry, says which layers have no RoPE.
        self.may_be_null = any(each.optional for each in self.families.values()) or (
            not family.layers and any(own is None for own in self.by_type.values())
        )
        self.of_type = functools.cache(self._of_type)

    def _family_of(self, kind: str) -> Family:
        fields = dict(self.family.layers[kind])
        if "per_layer_config" in self.config:  # It supersedes a layer type's own sizes.
            fields.pop("head_dim", None)
            fields["keys"] = {key: names for key, names in fields.get("keys", {}).items() if key in TOP_LEVEL}
        return self.family.but(**fields)

    def _of_type(self, kind: str) -> Config | None:
        """None if layers of this type have no RoPE."""
        config, family, own = self.config, self.families.get(kind, self.family), self.by_type.get(kind)
        if own is None and (family.optional or (self.may_be_null and kind in self.by_type)):
            return None
        stated = self._stated(kind, family, own)
        if not stated:
            beaten = [key for key in TOP_LEVEL if family.spellings(key) in config and not family.own_entry]
            stated = Config(family.parameters, config).without(beaten)
        # Phi-3 keeps the original length outside, and there it wins.
        return stated if self.by_type else config.only([ORIGINAL_LENGTH]).with_defaults(stated.values)

    def _stated(self, kind: str, family: Family, own: Config | None) -> Config | None:
        shared = self.shared if family.scaled else self.shared.only(TOP_LEVEL)
        if family.own_entry:
            if own is None and (self.by_type or ("factor", *TOP_LEVEL) in self.shared):
                raise ValueError(f"this family needs an entry for each layer type, and rope_parameters has no {kind!r}")
            return own
        if family.spellings("rope_theta") != self.family.spellings("rope_theta"):
            shared = shared.without(["rope_theta"])  # This layer type has a theta of its own.
        if own is None:
            return shared
        return _paste(shared, own) if _TYPE_KEYS in shared else shared.with_defaults(own.values)


def _paste(new: Config, old: Config) -> Config:
    """As where a model card's rope_scaling is pasted into a file that has rope_parameters."""
    return new.with_defaults(old.only(_UNSCALED).values) if new else old
