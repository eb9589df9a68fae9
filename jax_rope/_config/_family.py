"""`Family`: everything in which one model type's RoPE can differ from Llama's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from jax_rope._config._keys import Config
from jax_rope._config._source import Json

FULL, SLIDING, INDEXED, LINEAR = "full_attention", "sliding_attention", "indexed_attention", "linear_attention"
Fields = dict[str, object]  # arguments of Rope
# From the config, a layer's index and the number of layers, if known, to the layer's type.
Pattern = Callable[[Config, int, int | None], str]


class Layer(NamedTuple):
    """A layer, as far as it is known."""

    type: str | None = None
    number: int | None = None


@dataclass(frozen=True, kw_only=True)
class Family:
    # What applies where the config is silent.
    theta: float | Callable[[Config], float] = 10_000.0
    head_dim: int | Callable[[Config], int] | None = None  # None: hidden_size / num_attention_heads
    rotary_dim: int | None = None
    original_length: int | None = None  # None: max_position_embeddings
    num_layers: int | None = None  # only where a layer's distance from the last matters
    # For a config with no rope_parameters or rope_scaling at all.
    parameters: Json = field(default_factory=dict)
    # A nested text_config is saved without the values that equal these.
    omitted_when_nested: Json = field(default_factory=dict)

    # How the config is read.
    # This family's spellings of a key.
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Names that mean another rope_type here.
    rope_types: Mapping[str, str] = field(default_factory=dict)
    # The default partial_rotary_factor. None: the family ignores that key unless the rope is scaled.
    partial: float | None = None
    null_head_dim_splits: bool = False  # `"head_dim": null` means hidden / heads, not the default
    interleave_key: str | None = None  # a flag that chooses the pairing
    # Restates the family's own scaling keys as a rope_scaling.
    own_scaling: Callable[[Config], Json] | None = None
    # Keys that look as if they bore on the rotation and do not: with this value, or with any where it is `...`.
    inert: Json = field(default_factory=dict)
    # Returns why this config has no RoPE at all, if so.
    switched_off: Callable[[Config], str | None] | None = None

    # What the attention layer does.
    pairing: Literal["half", "interleaved"] = "half"
    span: Literal["front", "back"] = "front"
    latent: bool = False  # MLA: head_dim is the rotary tail of a wider head
    scales_softmax: bool = False
    sections: tuple[int, ...] = ()  # the default mrope_section
    # From dim, theta and the sections to the Rope's axes, frequencies and blocks.
    arrange: Callable[[int, float, Sequence[int]], Fields] | None = None
    # In place of the head width and `arrange`: from the config and theta to the Rope's dim, axes and the like.
    axial: Callable[[Config, float], Fields] | None = None

    # How layers differ.
    # For each layer type, the fields that it replaces.
    layers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Layer types that use another's parameters.
    layer_aliases: Mapping[str, str] = field(default_factory=dict)
    scaled: bool = True  # whether a single rope_scaling reaches this layer type
    own_entry: bool = False  # whether only its own entry in rope_parameters configures this layer type
    optional: bool = False  # whether this layer type has RoPE only if rope_parameters give it an entry
    # Parameters that replace the config's for one layer, or None if the layer has no RoPE.
    layer_rule: Callable[[Config, Layer], Json | None] | None = None
    pattern: Pattern | None = None  # for a config with no layer_types

    def spellings(self, key: str) -> tuple[str, ...]:
        return self.keys.get(key, (key,))

    def but(self, **fields: Any) -> "Family":
        return replace(self, **fields)
