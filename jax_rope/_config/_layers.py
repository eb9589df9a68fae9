"""From a config to its layers, and from the layers that were asked for to one `Rope`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from jax_rope._base.checks import shown, static_integer
from jax_rope._config._build import build
from jax_rope._config._family import LINEAR, Fields, Layer
from jax_rope._config._keys import layer_count, layer_list, text
from jax_rope._config._model import identify, why_unknown
from jax_rope._config._patterns import LISTS
from jax_rope._config._settings import ATTENTION_TYPES, Parameters, Settings
from jax_rope._config._source import ConfigSource, Json, load
from jax_rope._config._unread import listing, unread_keys

TYPES_WITHOUT_ATTENTION = ("conv", LINEAR, "mamba")
# Where a config does not count its layers, this many show any pattern among them.
_ENOUGH_LAYERS = 64


class RopeLike(Protocol):
    """What is needed of `Rope`, which lies above this package."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @classmethod
    def identity(cls) -> Self: ...


Rope = TypeVar("Rope", bound=RopeLike)
T = TypeVar("T")


class Stack(Generic[Rope]):
    """A model's layers, and the rope of each."""

    def __init__(self, source: ConfigSource, overrides: Json, rope_class: type[Rope]) -> None:
        names = [field.name for field in dataclasses.fields(rope_class)]
        if unknown := [name for name in overrides if name not in names]:
            raise TypeError(f"{shown(unknown[0])} is not one of Rope's fields: {', '.join(names)}")
        self.overrides, self.rope_class, self.identity = overrides, rope_class, rope_class.identity()
        self._ropes: dict[Hashable, Rope] = {}
        self.model = identify(load(source))
        self.config, self.family = self.model.config, self.model.family
        self.why_off = self.family.switched_off(self.config) if self.family.switched_off else None
        self.parameters = Parameters(self.config, self.family)
        listed = self.config.read(self.family.spellings("layer_types"), layer_list, (), item=text)
        self.listed = [kind for kind in listed if kind != "mlp"]  # Dory lists each layer's MLP as well.
        self.named = unique([*self.family.layers, *self.parameters.by_type])
        stated = self.config.read(self.family.spellings("num_hidden_layers"), layer_count, None)
        self.count = len(self.listed) or stated or self._longest_list() or self.family.num_layers
        if self.config.block("per_layer_config") and self.named and not (self.listed or self.family.pattern):
            raise ValueError("the config has a per_layer_config but no 'layer_types' to match it with; add them")

    def layers(self, kind: str | None = None, number: int | None = None) -> list[Layer]:
        """The layers of this type and index. Where their types are not known, every combination that could occur."""
        if kind is not None:
            known = unique([*self.family.layer_aliases, *(self.named or ATTENTION_TYPES), *self._types()])
            if kind not in (*known, *TYPES_WITHOUT_ATTENTION):
                raise ValueError(f"layer_type must be one of {', '.join(map(repr, known[:16]))}, got {shown(kind)}")
        if number is not None:
            return self._numbered(kind, static_integer(number, "layer"))
        if types := self._types():
            layers = [Layer(each, number) for number, each in enumerate(types)]
        else:
            by_index = self.family.layer_rule or self._longest_list() or self.config.block("per_layer_config")
            numbers: Sequence[int | None] = range(self.count or _ENOUGH_LAYERS) if by_index else [None]
            layers = [Layer(each, number) for each in self._possible_types() for number in numbers]
        if kind is None:
            return layers
        return [Layer(kind, layer.number) for layer in layers if layer.type in (kind, None)] or [Layer(kind)]

    def settings(self, layer: Layer) -> Settings:
        replaced = self.family.layer_rule(self.config, layer) if self.family.layer_rule else {}
        kind = self.family.layer_aliases.get(layer.type or "", layer.type or "")
        if self.why_off or layer.type in TYPES_WITHOUT_ATTENTION:
            replaced = None
        elif replaced is not None and self.named and layer.type is not None and kind not in self.named:
            raise ValueError(f"the config's layer_types has {kind!r}, but it has ropes only for {shown(self.named)}")
        return self.parameters.settings(layer, kind, replaced)

    def rope(self, settings: Settings) -> Rope:
        if settings.parameters is None:
            return self.identity
        fields = build(settings, self.overrides)
        key = tuple(item for item in fields.items() if item[0] not in self.overrides)
        if key not in self._ropes:  # Most layers repeat an earlier one.
            self._ropes[key] = self.rope_class(**fields)
        return self._ropes[key]

    def select(self, kind: str | None, number: int | None) -> Rope:
        self.require_pairing()
        if self.why_off:
            raise ValueError(
                f"this {self.model.name} model does not use RoPE: {self.why_off}. To run the ops without a rotation, "
                "use Rope.identity()"
            )
        ropes = {layer: self.rope(self.settings(layer)) for layer in self.layers(kind, number)}
        if kind is None and number is None and not self.parameters.may_be_null():
            # Such a model has one rope, which some of its layers skip.
            ropes = {layer: rope for layer, rope in ropes.items() if rope != self.identity}
            if not ropes:
                return self.rope(self.settings(Layer()))
        return self.only(ropes, "rope")

    def only(self, found: Mapping[Layer, T], what: str) -> T:
        """What all these layers have in common, or an error that says how to tell them apart."""
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        kinds = unique(layer.type for layer in found)
        if len({(layer.type, value) for layer, value in found.items()}) > len(kinds):
            which = f"{kinds[0]} layers" if len(kinds) == 1 and kinds[0] else "layers"
            raise ValueError(f"this model's {which} do not all use the same {what}; pass layer=, the layer's index")
        by_index = "layer=, the layer's index, or " if self._types() else ""
        raise ValueError(
            f"this model's {what} depends on the type of layer; pass {by_index}layer_type=, one of "
            + ", ".join(map(repr, unique([*self.named, *kinds])[:16]))
        )

    def require_pairing(self) -> None:
        if not (self.model.listed or "pairing" in self.overrides):
            raise ValueError(why_unknown(self.model, self._unread()))

    def warn_of_unread_keys(self) -> None:
        """To be called last, by the public function itself: the warning points at its caller."""
        if not self.why_off and (unread := self._unread()):
            warnings.warn(
                f"the rope ignores these keys of the config, which may bear on it: {unread}. Look up what they mean "
                "in the model's code, then pass the override, or remove the keys",
                stacklevel=3,
            )

    def _unread(self) -> str:
        return listing(unread_keys(self.model, self.overrides, self._every_rope()))

    def _every_rope(self) -> Iterator[tuple[Settings, Fields]]:
        """A key counts as read if any layer reads it. A fault in a layer that was not asked for is no error."""
        layers = [Layer(kind) for kind in self._possible_types()]
        with contextlib.suppress(ValueError):
            layers = [*self.layers(), *layers]
        for layer in layers:
            with contextlib.suppress(ValueError):
                settings = self.settings(layer)
                if settings.parameters is not None:
                    yield settings, build(settings, self.overrides)

    def _types(self) -> Sequence[str]:
        if self.listed or not self.family.pattern:
            return self.listed
        return [self.family.pattern(self.config, number, self.count) for number in range(self.count or _ENOUGH_LAYERS)]

    def _possible_types(self) -> Sequence[str | None]:
        return self.named or [None]

    def _longest_list(self) -> int:
        lengths = {key: len(values) for key in LISTS if isinstance(values := self.config.peek(key), list | tuple)}
        return max((layer_count(n, f"the length of the config's {key}") for key, n in lengths.items()), default=0)

    def _numbered(self, kind: str | None, number: int) -> list[Layer]:
        if self.count is not None and number >= self.count:
            raise ValueError(f"layer must be less than the model's {self.count} layers, got {number}")
        if self.listed:
            if kind not in (None, self.listed[number]):
                raise ValueError(f"layer {number} has type {self.listed[number]!r}; leave layer_type out")
            return [Layer(self.listed[number], number)]
        if kind is None and self.family.pattern:
            kind = self.family.pattern(self.config, number, self.count)
        return [Layer(each, number) for each in ([kind] if kind else self._possible_types())]


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))
