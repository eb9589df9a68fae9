"""From a config to its layers, and from the layers that were asked for to one `Rope`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from jax_rope._base.checks import (
    shown,
    static_integer,
    static_tuple,
)
from jax_rope._config._build import build
from jax_rope._config._family import Family, Layer
from jax_rope._config._model import identify
from jax_rope._config._rules import FULL, SLIDING, entry
from jax_rope._config._source import Config, ConfigSource, find, layer_count, load, mapping, read, text, without_nulls

_ATTENTION_TYPES = (
    FULL,
    SLIDING,
    "chunked_attention",
    "indexed_attention",
    "reference_sliding_attention",
    "hybrid",
)
_TYPES_WITHOUT_ROPE = ("conv", "linear_attention", "mamba")
_PARAMETER_KEYS = frozenset(("rope_type", "type", "rope_theta"))
# Where a config does not count its layers, this many show any pattern among them.
_ENOUGH_LAYERS = 64
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_TOP_LEVEL_PARAMETERS = ("rope_theta", "partial_rotary_factor")


class RopeLike(Protocol):
    """What is needed of `Rope`, which lies above this package."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @classmethod
    def identity(cls) -> Self: ...


Rope = TypeVar("Rope", bound=RopeLike)


class Stack(Generic[Rope]):
    """A model's layers, and the rope of each."""

    def __init__(self, source: ConfigSource, overrides: Config, rope_class: type[Rope]) -> None:
        names = [field.name for field in dataclasses.fields(rope_class)]
        if unknown := [name for name in overrides if name not in names]:
            raise TypeError(f"{shown(unknown[0])} is not one of Rope's fields: {', '.join(names)}")
        self.rope_class, self.identity = rope_class, rope_class.identity()
        self.config, self.family = identify(load(source), pairing_given="pairing" in overrides)
        self.overrides = overrides
        self.shared, self.by_type = _split_parameters(self.config, self.family)
        listed = read(self.config, "layer_types", static_tuple, (), item=text)
        layer_count(len(listed), "the length of the config's layer_types")
        # Dory lists each layer's MLP as well.
        self.listed: Sequence[str] = [kind for kind in listed if kind != "mlp"]
        if not self.listed and self.family.implied_layer_types:
            self.listed = self.family.implied_layer_types(self.config)
        self.named = [*self.family.layers, *self.by_type]

    def layers(self) -> list[Layer]:
        """Every layer. Where the config does not list their types, every combination that could occur."""
        if self.listed:
            return [Layer(kind, number) for number, kind in enumerate(self.listed)]
        numbers: Sequence[int | None] = range(self._count()) or [None]
        kinds: Sequence[str | None] = _unique(self.named) or [None]
        return [Layer(kind, number) for kind in kinds for number in numbers]

    def select(self, kind: str | None, number: int | None) -> Rope:
        layers = self.layers() if kind is None else self._of_type(kind)
        if number is not None:
            layers = self._numbered(layers, static_integer(number, "layer"))
        ropes = {layer: self.rope(layer) for layer in layers}
        if kind is None and number is None and not self._may_be_null():
            # Such a model has one rope, which some of its layers skip.
            ropes = {layer: rope for layer, rope in ropes.items() if rope != self.identity}
            if not ropes:
                return self.rope(Layer())
        if len(set(ropes.values())) == 1:
            return next(iter(ropes.values()))
        kinds = _unique(layer.type for layer in ropes)
        if len({(layer.type, rope) for layer, rope in ropes.items()}) > len(kinds):
            which = "layers" if kind is None else f"{kind} layers"
            raise ValueError(f"this model's {which} do not all use the same rope; pass layer=, the layer's index")
        raise ValueError(
            "this model's rope depends on the type of layer; pass layer_type=, one of "
            + ", ".join(map(repr, _unique([*self.named, *kinds])))
        )

    def rope(self, layer: Layer) -> Rope:
        replaced = self.family.layer_rule(self.config, layer) if self.family.layer_rule else {}
        if replaced is None or layer.type in _TYPES_WITHOUT_ROPE:
            return self.identity
        kind = self.family.layer_aliases.get(layer.type or "", layer.type or "")
        if self.named and layer.type is not None and kind not in self.named:
            raise ValueError(f"the config's layer_types has {kind!r}, but it has ropes only for {_unique(self.named)}")
        config, family = self._specialise(kind, layer)
        given = self._given_parameters(kind, family)
        if given is None:
            return self.identity
        defaults = {} if given else without_nulls(family.parameters)
        top = {name: _top_level(config, family, name, layer) for name in _TOP_LEVEL_PARAMETERS}
        parameters = without_nulls(top) | defaults if family.own_entry else defaults | without_nulls(top)
        if not self.by_type and config.get(_ORIGINAL_LENGTH) is not None:
            given[_ORIGINAL_LENGTH] = config[_ORIGINAL_LENGTH]  # Phi-3 keeps it outside, and there it wins.
        return self.rope_class(**build(config, family, parameters | given | without_nulls(replaced), self.overrides))

    def _specialise(self, kind: str, layer: Layer) -> tuple[Config, Family]:
        """The config and the family as this layer sees them."""
        fields = dict(self.family.layers.get(kind, {}))
        keys = dict(fields.pop("keys", {}))
        config = self.config
        per_layer = read(config, "per_layer_config", mapping, None)
        if per_layer is not None:  # It supersedes a layer type's own head width.
            fields.pop("head_dim", None)
            keys.pop("head_dim", None)
            if per_layer and not self.listed and self.named:
                raise ValueError("the config has a per_layer_config but no 'layer_types' to match it with; add them")
            for number, values in per_layer.items():
                if str(number).lstrip("0") == str(layer.number).lstrip("0"):
                    config = {**config, **mapping(values, f"the config's per_layer_config[{shown(number)}]")}
        return config, self.family.but(**fields, keys={**self.family.keys, **keys})

    def _given_parameters(self, kind: str, family: Family) -> dict[str, Any] | None:
        """What rope_parameters and rope_scaling say about one layer type; None if it has no RoPE."""
        own = self.by_type.get(kind)
        if own is None and (family.optional or (self._may_be_null() and kind in self.by_type)):
            return None
        if family.own_entry:
            if own is None and (self.by_type or self.shared.keys() & {"rope_theta", "factor", "partial_rotary_factor"}):
                raise ValueError(f"this family needs an entry for each layer type, and rope_parameters has no {kind!r}")
            return dict(own or {})
        shared = dict(self.shared)
        if not family.scaled:
            shared = {key: value for key, value in shared.items() if key in _TOP_LEVEL_PARAMETERS}
        if family.spellings("rope_theta") != self.family.spellings("rope_theta"):
            shared.pop("rope_theta", None)  # This layer type has a theta of its own.
        return {**(own or {}), **shared}

    def _may_be_null(self) -> bool:
        """Whether the config itself, by a null entry in rope_parameters, says which layers have no RoPE."""
        optional = any(fields.get("optional") for fields in self.family.layers.values())
        return optional or (not self.family.layers and None in self.by_type.values())

    def _count(self) -> int:
        """The number of layers, if the rope can depend on a layer's index; else 0."""
        lists = [self.config.get(key) for key in ("layer_rope_theta", "no_rope_layers", "rope_theta")]
        longest = max((len(values) for values in lists if isinstance(values, list | tuple)), default=0)
        if not (longest or self.family.layer_rule or self.config.get("per_layer_config")):
            return 0
        return layer_count(
            self.config.get("num_hidden_layers") or longest or _ENOUGH_LAYERS, "the config's num_hidden_layers"
        )

    def _of_type(self, kind: str) -> list[Layer]:
        valid = _unique([*self.listed, *self.family.layer_aliases, *(self.named or _ATTENTION_TYPES)])
        if kind not in (*valid, *_TYPES_WITHOUT_ROPE):
            raise ValueError(f"layer_type must be one of {', '.join(map(repr, valid))}, got {shown(kind)}")
        layers = [Layer(kind, layer.number) for layer in self.layers() if layer.type in (kind, None)]
        return layers or [Layer(kind)]

    def _numbered(self, layers: Sequence[Layer], number: int) -> list[Layer]:
        count = len(self.listed) or read(self.config, "num_hidden_layers", layer_count, None)
        if count is not None and number >= count:
            raise ValueError(f"layer must be less than the model's {count} layers, got {number}")
        if self.listed and Layer(self.listed[number], number) not in layers:
            raise ValueError(f"layer {number} has type {self.listed[number]!r}; leave layer_type out")
        kinds = [self.listed[number]] if self.listed else _unique(layer.type for layer in layers)
        return [Layer(kind, number) for kind in kinds]


def _split_parameters(config: Config, family: Family) -> tuple[Config, Mapping[str, Config | None]]:
    """The parameters for all layers, and those keyed by layer type. rope_scaling replaces its own kind."""
    shared: Config = {}
    by_type: dict[str, Config | None] = {}
    for key in ("rope_parameters", "rope_scaling"):
        parameters = read(config, key, mapping, {})
        entries = {
            kind: _tidy(value)
            for kind, value in parameters.items()
            if isinstance(value, Mapping) and (kind in family.layers or value.keys() & _PARAMETER_KEYS)
        }
        if entries:
            kinds = (*family.layers, *_ATTENTION_TYPES)
            by_type = {kind: None for kind in kinds if kind in parameters} | entries
        elif without_nulls(parameters):
            shared = _tidy(parameters)
    return shared, by_type


def _tidy(parameters: Config) -> Config:
    # A null factor asks YaRN to derive it, whereas a missing one is a mistake.
    tidied = {key: value for key, value in parameters.items() if value is not None or key == "factor"}
    if "type" in tidied:
        tidied.setdefault("rope_type", tidied.pop("type"))
    return tidied


def _top_level(config: Config, family: Family, name: str, layer: Layer) -> Any:
    key, value = find(config, *family.spellings(name))
    if not isinstance(value, list | tuple):
        return value
    if layer.number is None:
        raise ValueError(f"the config's {key} is a list, and its layer_types has no {layer.type!r} to pick from it")
    return entry(config, key, layer)


def _unique(items: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(items))
