"""The parts of the family table that need code: mostly, which layers or models have no RoPE."""

from collections.abc import Callable

from jax_rope._base.checks import shown, static_bit, static_integer, static_number, static_tuple
from jax_rope._config._family import SLIDING, Layer
from jax_rope._config._keys import Config, count, same, text
from jax_rope._config._source import Json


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
    return None if theta == 0 else {"rope_theta": theta}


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
    scaled = config.read("rope_scaling_layers", static_tuple, None, item=static_integer)
    return {} if scaled is None or layer.number in scaled else {"rope_type": "default"}


def self_attention_layers(config: Config, layer: Layer) -> Json | None:
    crossing = config.read("cross_attention_layers", static_tuple, range(3, 40, 5), item=static_integer)
    return None if layer.number in crossing else {}


def doubled_head(config: Config) -> int:
    """Zamba2 attends over the hidden state joined with the embeddings."""
    return 2 * config.require("hidden_size", count) // config.require("num_attention_heads", count)


def sliding_tail(config: Config) -> int:
    return config.read("swa_head_dim", count, 256) - config.read("swa_qk_nope_head_dim", static_integer, 192)


def needs(key: str, value: object, *, by_default: bool = False) -> Callable[[Config], str | None]:
    """The family has RoPE only where this key has this value."""

    def why_not(config: Config) -> str | None:
        found = config.read(key, lambda found, name: found, None)
        if same(found, value) or (found is None and by_default):
            return None
        return f"it needs {key}={value!r}, and the config has {'none' if found is None else shown(found)}"

    return why_not


def null_theta(config: Config) -> str | None:
    parameters = config.block(("rope_scaling", "rope_parameters"))
    null = (parameters if "rope_theta" in parameters.values else config).is_null("rope_theta")
    return "its rope_theta is null" if null else None
