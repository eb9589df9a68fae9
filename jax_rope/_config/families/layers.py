"""The type of each layer, for files that have no layer_types, and which layers or models have no RoPE."""

from collections.abc import Callable

from jax_rope._base.checks import shown, static_bit, static_integer, static_number
from jax_rope._config.family import FULL, INDEXED, LINEAR, SLIDING, Layer, Pattern
from jax_rope._config.keys import Config, Json, Keys, as_written, count, hashable, layer_numbers, list_of, text

# A list under one of these keys has an entry for each layer, so its length can stand in for num_hidden_layers.
PER_LAYER_LISTS = (
    "attention_windows",
    "attn_type_list",
    "compress_ratios",
    "hybrid_layer_pattern",
    "layer_rope_theta",
    "no_rope_layers",
    "rope_theta",
)

# For `Family.pattern`.


def every(
    period: int, kind: str = FULL, other: str = SLIDING, *, key: Keys = (), first: bool = False, last: bool = False
) -> Pattern:
    """One `kind` layer ends each period, or with `first` starts it. With `last`, so does the model."""

    def pattern(config: Config, number: int, layers: int | None) -> str:
        due = (number if first else number + 1) % config.read(key, count, period) == 0
        return kind if due or (last and number + 1 == layers) else other

    return pattern


def cycle(*kinds: str, first: str | None = None, last: str | None = None) -> Pattern:
    """These types in turn, save that the model's first and last layers may have their own."""

    def pattern(config: Config, number: int, layers: int | None) -> str:
        own = first if number == 0 else last if number + 1 == layers else None
        return own or kinds[number % len(kinds)]

    return pattern


def coded(key: str, nonzero: str, zero: str, default: Pattern) -> Pattern:
    """A list with a number for each layer."""

    def pattern(config: Config, number: int, layers: int | None) -> str:
        code = config.entry(key, number, lambda value, name: static_integer(value or 0, name))
        return default(config, number, layers) if code is None else nonzero if code else zero

    return pattern


def indexed(key: str, other: str, *, default: str) -> Pattern:
    """A list of the layers that have attention."""

    def pattern(config: Config, number: int, layers: int | None) -> str:
        attending = config.read(key, layer_numbers, None)
        return default if attending is None else FULL if number in attending else other

    return pattern


def every_fourth_from_the_last(config: Config, number: int, layers: int | None) -> str:
    return FULL if ((layers or 0) - 1 - number) % 4 == 0 else SLIDING


def cohere2_moe(config: Config, number: int, layers: int | None) -> str:
    prefix = config.read("first_k_dense_replace", static_integer, 0)
    if number < prefix:
        return every(1, key="prefix_dense_sliding_window_pattern")(config, number, layers)
    return every(4, key="sliding_window_pattern")(config, number - prefix, layers)


def deepseek_v4(config: Config, number: int, layers: int | None) -> str:
    ratio = config.entry("compress_ratios", number, static_integer)
    if ratio is None:
        ratio = 4 if number > 1 and number % 2 else 128
    return {0: SLIDING, 4: "compressed_sparse_attention"}.get(ratio, "heavily_compressed_attention")


def dots3(config: Config, number: int, layers: int | None) -> str:
    if config.read("use_sliding_window", static_bit, True) and number > 1 and number % 4 != 1:
        return SLIDING
    return INDEXED if config.read("use_dsa", static_bit, True) else FULL


def exaone4(config: Config, number: int, layers: int | None) -> str:
    key = "sliding_window_pattern"
    if config.is_null("sliding_window"):
        return FULL
    if not isinstance(config.peek(key), str):
        return every(4, key=key)(config, number, layers)
    letters = config.require(key, text)
    if not letters or letters.strip("LG"):
        raise ValueError(f"the config's {key} must be a period or letters such as 'LLLG', got {shown(letters)}")
    return SLIDING if letters[number % len(letters)] == "L" else FULL


def llama4(config: Config, number: int, layers: int | None) -> str:
    turns = listed_or_periodic(config, Layer(None, number)) is not None
    return "chunked_attention" if turns and not config.is_null("attention_chunk_size") else FULL


def olmo_hybrid(config: Config, number: int, layers: int | None) -> str:
    return every(min(layers or 4, 4), FULL, LINEAR)(config, number, layers)


def recurrent_gemma(config: Config, number: int, layers: int | None) -> str:
    blocks = config.read(("block_types", "_block_types"), list_of(text), ()) or ("recurrent", "recurrent", "attention")
    return LINEAR if blocks[number % len(blocks)] == "recurrent" else SLIDING


def zamba2(config: Config, number: int, layers: int | None) -> str:
    return "hybrid" if number in (*range(6, 43, 6), 47, 51) else LINEAR


# For `Family.layer_rule`. Each returns None for a layer without RoPE, and {} for one that follows the config.


def sliding_layers_only(config: Config, layer: Layer) -> Json | None:
    return {} if layer.type in (SLIDING, None) else None


def sliding_layers_if_windowed(config: Config, layer: Layer) -> Json | None:
    return {} if config.is_null("sliding_window") else sliding_layers_only(config, layer)


def sliding_and_dense_layers(config: Config, layer: Layer) -> Json | None:
    mlp = config.entry("mlp_layer_types", layer.number, text)
    prefix = config.read("first_k_dense_replace", static_integer, 0)
    dense = mlp == "dense" if mlp else layer.number is not None and layer.number < prefix
    if dense and config.read("prefix_dense_sliding_window_pattern", static_integer, 1) == 1:
        return {}
    return sliding_layers_only(config, layer)


def listed_or_periodic(config: Config, layer: Layer) -> Json | None:
    interval = config.read("no_rope_layer_interval", count, 4)
    # Despite its name, no_rope_layers holds 1 for the layers that have RoPE.
    turns = config.entry("no_rope_layers", layer.number, static_bit)
    if turns is None and layer.number is not None:
        turns = (layer.number + 1) % interval != 0
    return {} if turns in (True, None) else None


def listed_thetas(config: Config, layer: Layer) -> Json | None:
    theta = config.entry("layer_rope_theta", layer.number, static_number)
    if theta is None:
        return {}
    return {"rope_theta": theta} if theta else None


def nonzero_listed_thetas(config: Config, layer: Layer) -> Json | None:
    """The list only switches layers off. By default that is every fourth, counted from the last."""
    theta = config.entry("layer_rope_theta", layer.number, static_number)
    layers = config.read("num_hidden_layers", static_integer, None)
    if theta is not None:
        return {} if theta else None
    if layers is None or layer.number is None:
        return sliding_layers_only(config, layer)
    return {} if (layers - 1 - layer.number) % 4 else None


def listed_layers_scaled(config: Config, layer: Layer) -> Json | None:
    scaled = config.read("rope_scaling_layers", layer_numbers, None)
    return {} if scaled is None or layer.number in scaled else {"rope_type": "default"}


def self_attention_layers(config: Config, layer: Layer) -> Json | None:
    crossing = config.read("cross_attention_layers", layer_numbers, range(3, 40, 5))
    return None if layer.number in crossing else {}


# For `Family.switched_off`.


def needs(key: str, value: object, *, by_default: bool = False) -> Callable[[Config], str | None]:
    """The family has RoPE only where this key has this value."""

    def why_not(config: Config) -> str | None:
        found = config.read(key, as_written, None)
        if hashable(found) == value or (found is None and by_default):
            return None
        return f"it needs {key}={value!r}, and the config has {'none' if found is None else shown(found)}"

    return why_not


def null_theta(config: Config) -> str | None:
    parameters = config.block(("rope_scaling", "rope_parameters"))
    null = (parameters if "rope_theta" in parameters.values else config).is_null("rope_theta")
    return "its rope_theta is null" if null else None
