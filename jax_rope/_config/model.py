"""`Model`: from a config to its layers, and from the layers that were asked for to one rope or one attention step."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from jax_rope._base import limits
from jax_rope._base.checks import shown, static_integer, static_number
from jax_rope._config.families.layers import PER_LAYER_LISTS
from jax_rope._config.families.steps import LATENT, UNCHECKED
from jax_rope._config.family import LINEAR, TOP_LEVEL, Layer, LayerConfig, Step
from jax_rope._config.identify import identify, require_model
from jax_rope._config.keys import ConfigSource, Json, as_object, count, hashable, layer_count, list_of, load, text
from jax_rope._config.parameters import ATTENTION_TYPES, RopeParameters
from jax_rope._config.ropes import build_rope
from jax_rope._config.unread import require_read
from jax_rope._specs.rope import Rope

T = TypeVar("T")

_TYPES_WITHOUT_ATTENTION = ("conv", LINEAR, "mamba")
_ENOUGH_LAYERS = 64  # Where a config does not count its layers, this many show any pattern among them.
_NO_ROPE = Rope.identity()


class Model:
    """A config's layers. The work for one layer never grows with the file, so reading them all takes linear time."""

    def __init__(self, source: ConfigSource, overrides: Json, ignore: Iterable[str] = ()) -> None:
        names = [field.name for field in dataclasses.fields(Rope)]
        if unknown := [name for name in overrides if name not in names]:
            raise TypeError(f"{shown(unknown[0])} is not one of Rope's fields: {', '.join(names)}")
        ignore = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
        if not all(isinstance(name, str) for name in ignore):
            raise TypeError(f"ignore must hold the names of keys, got {shown(ignore)}")
        self.found = identify(load(source))
        self.config, self.family = config, family = self.found.config, self.found.family
        self.overrides, self.ignore = overrides, set(ignore)
        self.why_off = family.switched_off(config) if family.switched_off else None
        self.parameters = RopeParameters(config, family)
        self._ropes: dict[Hashable, Rope] = {}
        self._per_layer = {
            str(number).lstrip("0"): as_object(values, f"the config's per_layer_config[{shown(number)}]")
            for number, values in config.block("per_layer_config").values.items()
        }
        listed = config.read(family.spellings("layer_types"), list_of(text), ())
        layer_count(len(listed), "the length of the config's layer_types")
        self._listed_types = [kind for kind in listed if kind != "mlp"]  # Dory lists each layer's MLP as well.
        stated = config.read(family.spellings("num_hidden_layers"), layer_count, None)
        self.num_layers = len(self._listed_types) or stated or self._longest_list() or family.num_layers
        if self._per_layer and self.parameters.types and not (self._listed_types or family.pattern):
            raise ValueError("the config has a per_layer_config but no 'layer_types' to match it with; add them")

    def select_rope(self, kind: str | None, number: int | None) -> Rope:
        self.require_pairing()
        if self.why_off:
            raise ValueError(
                f"this {self.found.name} model does not use RoPE: {self.why_off}. To run the ops without a rotation, "
                "use Rope.identity()"
            )
        layers = self.layers(kind, number)
        if kind is None and number is None and not self.parameters.may_be_null:
            # Such a model has one rope, which some of its layers skip.
            layers = [layer for layer in layers if self._view(layer).has_rope] or [Layer()]
        rope = self._common({layer: self.rope(layer) for layer in layers}, "rope")
        self.check_keys(layers[0])
        return rope

    def select_step(self, kind: str | None, number: int | None) -> Step:
        layers = self.layers(kind, number)
        layers = [layer for layer in layers if layer.type not in _TYPES_WITHOUT_ATTENTION] or layers
        step = self._common({layer: self.step(layer) for layer in layers}, "attention step")
        self.check_keys(layers[0], step)
        return step

    def require_pairing(self) -> None:
        if not (self.found.listed or "pairing" in self.overrides):
            require_model(self.found)
            ropes = []
            with contextlib.suppress(ValueError):  # They serve only to tell which keys would stay unread.
                ropes = list(self._distinct_ropes())
            require_read(self.found, self.overrides, self.ignore, self._view(self.layers()[0]), ropes, None)

    def check_keys(self, layer: Layer, step: Step | None = None) -> None:
        """Refuses keys that bear on the rope, or on this layer's step, and that nothing has read."""
        ropes = None if self.why_off else self._distinct_ropes(layer)
        require_read(self.found, self.overrides, self.ignore, self._view(layer), ropes, step)

    def layers(self, kind: str | None = None, number: int | None = None) -> list[Layer]:
        """The layers of this type and index. Where their types are not known, every combination that could occur."""
        possible: Sequence[str | None] = self.parameters.types or [None]
        if kind is not None:
            known = _unique([*self.family.layer_aliases, *(self.parameters.types or ATTENTION_TYPES), *self._types])
            if kind not in (*known, *_TYPES_WITHOUT_ATTENTION):
                raise ValueError(f"layer_type must be one of {', '.join(map(repr, known[:16]))}, got {shown(kind)}")
        if number is not None:
            number = static_integer(number, "layer")
            kind = self._type_of(number, kind)
            return [Layer(each, number) for each in ([kind] if kind else possible)]
        if self._types:
            layers = [Layer(each, number) for number, each in enumerate(self._types)]
        else:
            by_index = self.family.layer_rule or self._longest_list() or self._per_layer
            numbers: Sequence[int | None] = range(self.num_layers or _ENOUGH_LAYERS) if by_index else [None]
            layers = [Layer(each, number) for each in possible for number in numbers]
        if kind is None:
            return layers
        return [Layer(kind, layer.number) for layer in layers if layer.type in (kind, None)] or [Layer(kind)]

    def rope(self, layer: Layer) -> Rope:
        view = self._view(layer)
        if not view.has_rope:
            return _NO_ROPE
        if (inputs := self._rope_inputs(view)) not in self._ropes:  # Most layers repeat an earlier one.
            channels = sum(rope.dim for rope in self._ropes.values())
            if len(self._ropes) >= limits.MAX_ROPES or channels >= limits.MAX_CHANNELS:
                raise ValueError(
                    f"the config's layers must have at most {limits.MAX_ROPES} different settings of their ropes, "
                    f"which turn at most {limits.MAX_CHANNELS} channels in all; pass layer=, the layer's index"
                )
            self._ropes[inputs] = build_rope(view, self.overrides)
        return self._ropes[inputs]

    def step(self, layer: Layer) -> Step:
        view = self._view(layer)
        name, config, family, row = self.found.name, view.config, view.family, view.family.step
        if row is None:
            raise (LATENT if family.latent else UNCHECKED).error(f"the attention step of {shown(name)}")
        if not isinstance(row, Step):
            raise row.error(str(name))
        if layer.type in _TYPES_WITHOUT_ATTENTION:
            raise ValueError(f"a {layer.type} layer has no attention step; pass the layer= of one that has attention")
        heads = view.size("num_attention_heads")
        kv_keys = family.spellings("num_key_value_heads")
        default = None if any(map(config.is_null, kv_keys)) else family.kv_heads
        step = row.but(
            norm=row.norm and dataclasses.replace(row.norm, eps=config.read(row.eps_key, static_number, row.norm.eps)),
            rope=self.rope(layer),
            num_heads=heads,
            num_kv_heads=config.read(kv_keys, count, default or heads),
            head_dim=view.head_dim(),
        )
        for rule in row.rules:
            step = rule(view, step)
        if step.num_heads % step.num_kv_heads:
            raise ValueError(
                f"the config's {step.num_heads} heads do not split into groups for {step.num_kv_heads} key/value "
                "heads; check or add num_key_value_heads"
            )
        return step

    def _view(self, layer: Layer) -> LayerConfig:
        kind, rule = self._entry_name(layer), self.family.layer_rule
        replaced = rule(self.config, layer) if rule else {}
        if self.why_off or layer.type in _TYPES_WITHOUT_ATTENTION:
            replaced = None
        elif replaced is not None and self.parameters.types and layer.type is not None and not kind:
            named = shown(self.parameters.types)
            raise ValueError(f"the config's layer_types has {layer.type!r}, but it has ropes only for {named}")
        stated = None if replaced is None else self.parameters.of_type(kind)
        return LayerConfig(
            config=self.config.with_values(self._own_values(layer)),
            family=self.parameters.families.get(kind, self.family),
            layer=layer,
            num_layers=self.num_layers,
            parameters=self.config.only(()) if stated is None else stated.with_values(replaced or {}),
            has_rope=stated is not None,
        )

    def _entry_name(self, layer: Layer) -> str:
        """The layer type under which the layer's parameters are kept, or "" if it has none of its own."""
        kind = self.family.layer_aliases.get(layer.type or "", layer.type or "")
        return kind if kind in self.parameters.types else ""

    def _own_values(self, layer: Layer) -> Json:
        return self._per_layer.get(str(layer.number).lstrip("0"), {})

    def _rope_inputs(self, view: LayerConfig) -> Hashable:
        """All that can make one layer's rope differ from another's, and is quick to compare."""
        number, own = view.layer.number, self._own_values(view.layer)
        lists = (view.config.peek(view.family.spellings(key)) for key in TOP_LEVEL)
        entries = [each[number : number + 1] for each in lists if isinstance(each, list | tuple) and number is not None]
        from_rule = [hashable(view.parameters.peek(key), depth=0) for key in ("rope_theta", "rope_type")]
        return self._entry_name(view.layer), *from_rule, *own, *map(hashable, [*own.values(), *entries])

    def _distinct_ropes(self, *first: Layer) -> Iterator[tuple[LayerConfig, Rope]]:
        """Builds each of the model's ropes in turn, since a key counts as read if any layer reads it."""
        seen = {id(_NO_ROPE)}

        def unseen(layers: Iterable[Layer]) -> Iterator[tuple[LayerConfig, Rope]]:
            for layer in layers:
                if id(rope := self.rope(layer)) not in seen:
                    seen.add(id(rope))
                    yield self._view(layer), rope

        yield from unseen(first)
        yield from unseen(self.layers())
        with contextlib.suppress(ValueError):  # A small model may lack a type of layer, and its parameters too.
            yield from unseen([*map(Layer, self.parameters.types)] or [Layer()])

    def _common(self, found: Mapping[Layer, T], what: str) -> T:
        """What all these layers have in common, or an error that says how to tell them apart."""
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        kinds = _unique(layer.type for layer in found)
        if len({(layer.type, value) for layer, value in found.items()}) > len(kinds):
            which = f"{kinds[0]} layers" if len(kinds) == 1 and kinds[0] else "layers"
            raise ValueError(f"this model's {which} do not all use the same {what}; pass layer=, the layer's index")
        by_index = "layer=, the layer's index, or " if self._types else ""
        raise ValueError(
            f"this model's {what} depends on the type of layer; pass {by_index}layer_type=, one of "
            + ", ".join(map(repr, _unique([*self.parameters.types, *kinds])[:16]))
        )

    @functools.cached_property
    def _types(self) -> Sequence[str]:
        """Each layer's type, or nothing if neither the config nor the family says."""
        pattern, numbers = self.family.pattern, range(self.num_layers or _ENOUGH_LAYERS)
        return self._listed_types or [pattern(self.config, number, self.num_layers) for number in numbers if pattern]

    def _type_of(self, number: int, stated: str | None) -> str | None:
        """The caller's layer_type beats the family's pattern, but not the config's list."""
        if self.num_layers is not None and number >= self.num_layers:
            raise ValueError(f"layer must be less than the model's {self.num_layers} layers, got {number}")
        if not self._listed_types:
            return stated or (
                self.family.pattern(self.config, number, self.num_layers) if self.family.pattern else None
            )
        if stated not in (None, self._listed_types[number]):
            raise ValueError(f"layer {number} has type {self._listed_types[number]!r}; leave layer_type out")
        return self._listed_types[number]

    def _longest_list(self) -> int:
        lists = {key: values for key in PER_LAYER_LISTS if isinstance(values := self.config.peek(key), list | tuple)}
        lengths = (layer_count(len(values), f"the length of the config's {key}") for key, values in lists.items())
        return max(lengths, default=0)


def _unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))
