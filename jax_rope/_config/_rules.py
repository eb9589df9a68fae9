"""The parts of the family table that need code: mostly, which layers or models have no RoPE."""

from collections.abc import Callable, Sequence
from typing import Any

from jax_rope._base.checks import (
    shown,
    static_bit,
    static_integer,
    static_number,
    static_tuple,
)
from jax_rope._config._family import Layer
from jax_rope._config._source import Config, find, layer_count, mapping, read, text

FULL, SLIDING = "full_attention", "sliding_attention"


def entry(config: Config, key: str, layer: Layer, item: Callable[..., Any] = static_number) -> Any:
    """This layer's entry in a list with one for each layer, or None if there is no such list."""
    values = read(config, key, static_tuple, (), item=item)
    if not values or layer.number is None:
        return None
    if layer.number >= len(values):
        raise ValueError(f"the config's {key} has {len(values)} entries, and none for layer {layer.number}")
    return values[layer.number]


def sliding_layers_only(config: Config, layer: Layer) -> Config | None:
    return {} if layer.type in (SLIDING, None) else None


def sliding_layers_if_windowed(config: Config, layer: Layer) -> Config | None:
    windowed = config.get("sliding_window", True) is not None
    return sliding_layers_only(config, layer) if windowed else {}


def sliding_and_dense_layers(config: Config, layer: Layer) -> Config | None:
    mlp = entry(config, "mlp_layer_types", layer, text)
    prefix = read(config, "first_k_dense_replace", static_integer, 0)
    dense = mlp == "dense" if mlp else layer.number is not None and layer.number < prefix
    if dense and read(config, "prefix_dense_sliding_window_pattern", static_integer, 1) == 1:
        return {}
    return sliding_layers_only(config, layer)


def listed_or_periodic(config: Config, layer: Layer) -> Config | None:
    # Despite its name, no_rope_layers holds 1 for the layers that have RoPE.
    turns = entry(config, "no_rope_layers", layer, static_bit)
    if turns is None and layer.number is not None:
        turns = (layer.number + 1) % read(config, "no_rope_layer_interval", static_integer, 4, minimum=1) != 0
    return {} if turns in (True, None) else None


def chunked_where_rotated(config: Config) -> Sequence[str]:
    if config.get("attention_chunk_size", True) is None:
        return ()
    count = read(config, "num_hidden_layers", layer_count, len(config.get("no_rope_layers") or ()) or 48)
    rotated = (listed_or_periodic(config, Layer(None, number)) is not None for number in range(count))
    return ["chunked_attention" if turns else FULL for turns in rotated]


def listed_thetas(config: Config, layer: Layer) -> Config | None:
    theta = entry(config, "layer_rope_theta", layer)
    return None if theta == 0 else {"rope_theta": theta}


def nonzero_listed_thetas(config: Config, layer: Layer) -> Config | None:
    """The list only switches layers off. By default that is every fourth, counted from the last."""
    theta = entry(config, "layer_rope_theta", layer)
    count = read(config, "num_hidden_layers", layer_count, None)
    if theta is not None:
        return {} if theta else None
    if count is None or layer.number is None:
        return sliding_layers_only(config, layer)
    return {} if (count - 1 - layer.number) % 4 else None


def listed_layers_scaled(config: Config, layer: Layer) -> Config | None:
    scaled = read(config, "rope_scaling_layers", static_tuple, None, item=static_integer)
    return {} if scaled is None or layer.number in scaled else {"rope_type": "default"}


def self_attention_layers(config: Config, layer: Layer) -> Config | None:
    crossing = read(config, "cross_attention_layers", static_tuple, range(3, 40, 5), item=static_integer)
    return None if layer.number in crossing else {}


def doubled_head(config: Config) -> int:
    """Zamba2 attends over the hidden state joined with the embeddings."""
    return (
        2
        * read(config, "hidden_size", static_integer)
        // read(config, "num_attention_heads", static_integer, minimum=1)
    )


def sliding_tail(config: Config) -> int:
    return read(config, "swa_head_dim", static_integer, 256) - read(config, "swa_qk_nope_head_dim", static_integer, 192)


def needs(key: str, value: Any, *, by_default: bool = False) -> Callable[[Config], str | None]:
    """The family has RoPE only where this key has this value."""

    def why_not(config: Config) -> str | None:
        found = find(config, key)[1]
        if found == value or (found is None and by_default):
            return None
        return f"it needs {key}={value!r}, and the config has {'none' if found is None else shown(found)}"

    return why_not


def null_theta(config: Config) -> str | None:
    parameters = read(config, ("rope_scaling", "rope_parameters"), mapping, {})
    null = parameters.get("rope_theta", config.get("rope_theta", True)) is None
    return "its rope_theta is null" if null else None
