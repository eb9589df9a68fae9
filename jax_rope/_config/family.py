"""How a model type can differ from Llama (`Family`, `Step`), and what its rules are told of a layer (`LayerConfig`)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from jax_rope._config.keys import Config, Convert, Json, count, hashable, text, width
from jax_rope._config.layouts import GridLayout, PromptLayout
from jax_rope._specs.norms import AnyNorm
from jax_rope._specs.query_scale import QueryScale
from jax_rope._specs.rope import Rope
from jax_rope.scaling import Schedule

T = TypeVar("T")
D = TypeVar("D")

FULL, SLIDING, INDEXED, LINEAR = "full_attention", "sliding_attention", "indexed_attention", "linear_attention"
ORIGINAL_LENGTH = "original_max_position_embeddings"
# Older files keep these beside rope_scaling, and some as a list with an entry for each layer.
TOP_LEVEL = ("rope_theta", "partial_rotary_factor")


class Layer(NamedTuple):
    """A layer, as far as it is known."""

    type: str | None = None
    number: int | None = None


# From the config, a layer's index and the number of layers, if known, to the layer's type.
Pattern = Callable[[Config, int, int | None], str]
# From the rotary width and theta to a rope with the family's axes, frequencies and blocks.
Arrangement = Callable[["LayerConfig", int, float], Rope]
# Adjusts a step to the config and the layer. It raises a `Refusal`'s error where no option of the ops will do.
StepRule = Callable[["LayerConfig", "Step"], "Step"]


@dataclass(frozen=True, kw_only=True)
class Step:
    """What an attention layer does between its projections and the attention itself."""

    norm: AnyNorm | None = None  # of q and of k, without its weight and bias
    weight: Literal["shared", "each_head"] | None = "shared"
    bias: bool = False
    eps_key: str | tuple[()] = "rms_norm_eps"  # (): the model's code fixes eps
    norms_v: bool = False  # by the same norm, with no weight
    gate: bool = False
    borrows_kv: bool = False  # from another layer, so that only q is projected
    q_multiplier: QueryScale | float | None = None
    scale: float | None = None  # of q's and k's span, where it is not the rope's own
    rules: tuple[StepRule, ...] = field(default=(), compare=False)
    # A family's row leaves these out. They are read from the config before the rules run.
    rope: Rope = field(default_factory=Rope.identity)
    num_heads: int = 0
    num_kv_heads: int = 0
    head_dim: int = 0

    def but(self, *rules: StepRule, **fields: Any) -> "Step":
        return replace(self, rules=self.rules + rules, **fields)


class Refusal(NamedTuple):
    """In place of a step that no option of the ops states."""

    does: str
    instead: str = "Make q, k and v yourself, and pass them to apply_rope_qkv"  # It ends in the op that fits.

    def error(self, subject: str) -> ValueError:
        return ValueError(f"{subject} {self.does}. {self.instead}, with Rope.from_config(config, layer=...)")


@dataclass(frozen=True, kw_only=True)
class Family:
    # What applies where the config is silent.
    theta: float | Callable[[Config], float] = 10_000.0
    head_dim: int | Callable[[Config], int] | None = None  # None: hidden_size / num_attention_heads
    kv_heads: int | None = None  # None: as many as q has
    rotary_dim: int | None = None
    partial: float | None = None  # partial_rotary_factor. None: the family ignores that key unless the rope is scaled.
    sections: tuple[int, ...] = ()  # mrope_section
    original_length: int | None = None  # None: max_position_embeddings
    num_layers: int | None = None  # only where a layer's distance from the last matters
    parameters: Json = field(default_factory=dict)  # for a config with no rope_parameters or rope_scaling at all
    nested_defaults: Json = field(default_factory=dict)  # A text_config is saved without the values that equal these.

    # How the config is read.
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # this family's spellings; (): it has no such key
    rope_types: Mapping[str, Callable[["LayerConfig"], Schedule | None]] = field(default_factory=dict)  # its own kinds
    own_scaling: Callable[[Config], Schedule | None] | None = None  # from keys of its own, where there is no rope_type
    null_head_dim_splits: bool = False  # `"head_dim": null` means hidden / heads, not the default
    interleave_key: str | None = None  # a flag that chooses the pairing
    # Keys that look as if they bore on the result and do not: with this value, or with any where it is `...`.
    harmless: Json = field(default_factory=dict)
    switched_off: Callable[[Config], str | None] | None = None  # returns why this config has no RoPE at all, if so

    # What the attention layer does.
    pairing: Literal["half", "interleaved"] = "half"
    span: Literal["front", "back"] = "front"
    latent: bool = False  # MLA: head_dim is the rotary tail of a wider head
    scales_softmax: bool = False  # by YaRN's mscale_all_dim
    arrange: Arrangement | None = None
    step: Step | Refusal | None = field(default_factory=Step)  # None: it has not been checked
    positions: GridLayout | PromptLayout | None = None  # likewise. A model with several parts has its own.

    # How layers differ.
    layers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # for each type, the fields that it replaces
    layer_aliases: Mapping[str, str] = field(default_factory=dict)  # types that use another's parameters
    scaled: bool = True  # whether a single rope_scaling reaches this layer type
    own_entry: bool = False  # whether only its own entry in rope_parameters configures this layer type
    optional: bool = False  # whether this layer type has RoPE only if rope_parameters give it an entry
    # Parameters that replace the config's for one layer, or None if the layer has no RoPE.
    layer_rule: Callable[[Config, Layer], Json | None] | None = None
    pattern: Pattern | None = None  # for a config with no layer_types

    def spellings(self, key: str) -> tuple[str, ...]:
        return self.keys.get(key, (key,))

    def but(self, **fields: Any) -> "Family":
        """A copy with other fields. `keys` and `harmless` are added to."""
        merged = {name: getattr(self, name) | fields.get(name, {}) for name in ("keys", "harmless")}
        return replace(self, **fields | merged)


@dataclass(frozen=True)
class LayerConfig:
    """The config and the family as one layer sees them."""

    config: Config
    family: Family
    layer: Layer
    num_layers: int | None
    parameters: Config  # the layer's rope_parameters
    has_rope: bool

    def read(self, key: str, convert: Convert[T], default: D) -> T | D:
        """A rope parameter: from the layer's own, else from the top level for those that may stand there."""
        if key in self.parameters:
            return self.parameters.require(key, convert)
        keys = self.family.spellings(key) if key in TOP_LEVEL else self.family.keys.get(key, ())
        if key not in TOP_LEVEL or not isinstance(self.config.peek(keys), list | tuple):
            return self.config.read(keys, convert, default)
        value = self.config.entry(keys, self.layer.number, convert)
        if value is None:
            raise ValueError(f"the config's {key} is a list, and no entry of it is for a {self.layer.type} layer")
        return value

    def require(self, key: str, convert: Convert[T]) -> T:
        value = self.read(key, convert, None)
        if value is None:
            raise ValueError(
                f"rope_type {self.rope_type()!r} needs {key!r} in the config's rope_parameters (or rope_scaling); "
                "add it, or pass scaling="
            )
        return value

    def rope_type(self) -> str | None:
        # An empty name is left unread, and so refused, since it may stand for a schedule that was lost.
        keys = tuple(key for key in ("rope_type", "type") if hashable(self.parameters.peek(key)) != "")
        return self.parameters.read(keys, text, None)

    def size(self, key: str) -> int:
        return self.config.require(self.family.spellings(key), count)

    def head_dim(self) -> int:
        config, family = self.config, self.family
        if family.spellings("head_dim") in config:
            return config.require(family.spellings("head_dim"), width)
        if family.head_dim is None or (family.null_head_dim_splits and config.is_null("head_dim")):
            split = self.size("hidden_size") // self.size("num_attention_heads")
            return width(split, "the config's head_dim (hidden_size over the heads)")
        return width(family.head_dim(config) if callable(family.head_dim) else family.head_dim, "the config's head_dim")

    def original_length(self) -> int:
        return self.read(ORIGINAL_LENGTH, count, self.family.original_length) or self.size("max_position_embeddings")


def by_name(rows: Mapping[str, T]) -> dict[str, T]:
    """Each key of `rows` lists the model types that share a row."""
    return {name: row for names, row in rows.items() for name in names.split()}
