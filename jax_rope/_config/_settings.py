"""`Settings`: one layer's view of a config, with the precedence among the places that can hold a key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from jax_rope._base.checks import shown
from jax_rope._config._family import FULL, INDEXED, SLIDING, Family, Layer
from jax_rope._config._keys import Bound, Config, as_object, count, text, width
from jax_rope._config._source import Json

T = TypeVar("T")
D = TypeVar("D")

ATTENTION_TYPES = (FULL, SLIDING, "chunked_attention", INDEXED, "reference_sliding_attention", "hybrid")
ORIGINAL_LENGTH = "original_max_position_embeddings"
_TYPE_KEYS = ("rope_type", "type")
_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
# These belong to the trained model, not to a schedule, so they outlast a change of schedule.
_UNSCALED = (*_TOP_LEVEL, "mrope_section", "llama_4_scaling_beta")


@dataclass(frozen=True)
class Settings:
    config: Config
    family: Family
    layer: Layer
    parameters: Config | None  # the layer's rope_parameters; None if it has no RoPE

    def read(self, key: str, convert: Callable[..., T], default: D, **bounds: Bound) -> T | D:
        """A rope parameter: from the layer's own, else from the top level for those that may stand there."""
        if self.parameters is not None and key in self.parameters:
            return self.parameters.require(key, convert, **bounds)
        keys = self.family.spellings(key) if key in _TOP_LEVEL else self.family.keys.get(key, ())
        if key not in _TOP_LEVEL or not isinstance(self.config.peek(keys), list | tuple):
            return self.config.read(keys, convert, default, **bounds)
        value = self.config.entry(keys, self.layer.number, convert)
        if value is None:
            raise ValueError(f"the config's {key} is a list, and no entry of it is for a {self.layer.type} layer")
        return value

    def require(self, key: str, convert: Callable[..., T], **bounds: Bound) -> T:
        value = self.read(key, convert, None, **bounds)
        if value is None:
            raise ValueError(
                f"rope_type {self.rope_type()!r} needs {key!r} in the config's rope_parameters (or rope_scaling); "
                "add it, or pass scaling="
            )
        return value

    def peek(self, *keys: str) -> object:
        return None if self.parameters is None else self.parameters.peek(keys)

    def states(self, *keys: str) -> bool:
        return self.peek(*keys) is not None

    def rope_type(self) -> str:
        return self.read("rope_type", text, None) or self.read("type", text, "default")

    def head_dim(self) -> int:
        config, family = self.config, self.family
        if family.spellings("head_dim") in config:
            return config.require(family.spellings("head_dim"), width)
        if family.head_dim is None or (family.null_head_dim_splits and config.is_null("head_dim")):
            hidden_size = config.require(family.spellings("hidden_size"), count)
            return width(hidden_size // self.num_heads(), "the config's head_dim (hidden_size over the heads)")
        default = family.head_dim(config) if callable(family.head_dim) else family.head_dim
        return width(default, "the config's head_dim")

    def num_heads(self) -> int:
        return self.config.require(self.family.spellings("num_attention_heads"), count)

    def max_length(self) -> int:
        return self.config.require(self.family.spellings("max_position_embeddings"), count)

    def original_length(self) -> int:
        return self.read(ORIGINAL_LENGTH, count, self.family.original_length) or self.max_length()


class Parameters:
    """A config's rope_parameters and rope_scaling: those for all layers, and those keyed by layer type."""

    def __init__(self, config: Config, family: Family) -> None:
        self.config, self.family = config, family
        self.shared = config.sibling({})
        self.by_type: dict[str, Config | None] = {}
        for block in map(config.block, ("rope_parameters", "rope_scaling")):
            entries = {
                kind: config.sibling(value)
                for kind, value in block.values.items()
                if isinstance(value, Mapping) and (kind in family.layers or value.keys() & {*_TYPE_KEYS, "rope_theta"})
            }
            if entries:
                nulls = [kind for kind in (*family.layers, *ATTENTION_TYPES) if kind in block.values]
                pasted = {
                    kind: _rescheduled(self.by_type.get(kind) or self.shared, own) for kind, own in entries.items()
                }
                self.by_type |= dict.fromkeys(nulls) | pasted
            elif block:
                self.shared = _rescheduled(self.shared, block)
        if family.own_scaling and self.shared.peek(_TYPE_KEYS) in (None, "default"):
            self.shared = _rescheduled(self.shared, config.sibling(family.own_scaling(config)))

    def may_be_null(self) -> bool:
        """Whether the config itself, by a null entry in rope_parameters, says which layers have no RoPE."""
        optional = any(fields.get("optional") for fields in self.family.layers.values())
        return optional or (not self.family.layers and any(own is None for own in self.by_type.values()))

    def settings(self, layer: Layer, kind: str, replaced: Json | None) -> Settings:
        """`kind` names the layer's entry. `replaced` overrules the config, or is None for a layer without RoPE."""
        config, family = self._specialise(layer, kind)
        given = None if replaced is None else self._given(kind, family)
        if given is None or replaced is None:
            return Settings(config, family, layer, None)
        if not given:
            beaten = [key for key in _TOP_LEVEL if family.spellings(key) in config and not family.own_entry]
            given = config.sibling(family.parameters).without(beaten)
        if not self.by_type:  # Phi-3 keeps it outside, and there it wins.
            given = config.only([ORIGINAL_LENGTH]).over(given.values)
        return Settings(config, family, layer, config.sibling(replaced).over(given.values))

    def _specialise(self, layer: Layer, kind: str) -> tuple[Config, Family]:
        """The config and the family as this layer sees them."""
        fields = dict(self.family.layers.get(kind, {}))
        keys = dict(fields.pop("keys", {}))
        config = self.config
        if "per_layer_config" in config:  # It supersedes a layer type's own head width.
            fields.pop("head_dim", None)
            keys.pop("head_dim", None)
            for number, values in config.block("per_layer_config").values.items():
                if str(number).lstrip("0") == str(layer.number).lstrip("0"):
                    own = as_object(values, f"the config's per_layer_config[{shown(number)}]")
                    config = config.sibling({**config.values, **own})
        return config, self.family.but(**fields, keys={**self.family.keys, **keys}) if fields or keys else self.family

    def _given(self, kind: str, family: Family) -> Config | None:
        own, shared = self.by_type.get(kind), self.shared
        if own is None and (family.optional or (self.may_be_null() and kind in self.by_type)):
            return None
        if family.own_entry:
            if own is None and (self.by_type or ("factor", *_TOP_LEVEL) in shared):
                raise ValueError(f"this family needs an entry for each layer type, and rope_parameters has no {kind!r}")
            return own or shared.only(())
        if not family.scaled:
            shared = shared.only(_TOP_LEVEL)
        if family.spellings("rope_theta") != self.family.spellings("rope_theta"):
            shared = shared.without(["rope_theta"])  # This layer type has a theta of its own.
        if own is None:
            return shared
        return _rescheduled(own, shared) if _TYPE_KEYS in shared else shared.over(own.values)


def _rescheduled(old: Config, new: Config) -> Config:
    """As where a model card's rope_scaling is pasted into a file that has rope_parameters."""
    return new.over(old.only(_UNSCALED).values) if new else old
