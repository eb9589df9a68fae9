"""The type of each layer, for the many files that give a period or a list of their own in place of layer_types."""

from jax_rope._base.checks import shown, static_bit, static_integer, static_tuple
from jax_rope._config._family import FULL, INDEXED, LINEAR, SLIDING, Layer, Pattern
from jax_rope._config._keys import Config, Keys, count, text
from jax_rope._config._rules import listed_or_periodic


def every(
    period: int, kind: str = FULL, other: str = SLIDING, *, key: Keys = (), first: bool = False, last: bool = False
) -> Pattern:
    """One `kind` layer ends each period, or with `first` starts it. With `last`, so does the model."""

    def pattern(config: Config, number: int, layers: int | None) -> str:
        due = (number if first else number + 1) % config.read(key, count, period) == 0
        return kind if due or (last and number + 1 == layers) else other

    return pattern


def cycle(*kinds: str) -> Pattern:
    return lambda config, number, layers: kinds[number % len(kinds)]


def coded(key: str, nonzero: str, zero: str, default: Pattern) -> Pattern:
    """A list with a number for each layer."""

    def pattern(config: Config, number: int, layers: int | None) -> str:
        code = config.entry(key, number, lambda value, name: static_integer(value or 0, name))
        return default(config, number, layers) if code is None else nonzero if code else zero

    return pattern


def indexed(key: str, other: str, *, default: str) -> Pattern:
    """A list of the layers that have attention."""

    def pattern(config: Config, number: int, layers: int | None) -> str:
        attending = config.read(key, static_tuple, None, item=static_integer)
        return default if attending is None else FULL if number in attending else other

    return pattern


def between_convolutions(kind: str) -> Pattern:
    return lambda config, number, layers: kind if number % 2 == 0 and number and number + 1 != layers else "conv"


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


def flint(config: Config, number: int, layers: int | None) -> str:
    return FULL if number == 0 or number % 4 == 1 or number + 1 == layers else SLIDING


def lfm3(config: Config, number: int, layers: int | None) -> str:
    return FULL if number % 4 == 2 else SLIDING if number and number % 4 == 0 else "conv"


def llama4(config: Config, number: int, layers: int | None) -> str:
    turns = listed_or_periodic(config, Layer(None, number)) is not None
    return "chunked_attention" if turns and not config.is_null("attention_chunk_size") else FULL


def mimo(config: Config, number: int, layers: int | None) -> str:
    return FULL if number == 0 or number % 6 == 5 else SLIDING


def olmo_hybrid(config: Config, number: int, layers: int | None) -> str:
    return every(min(layers or 4, 4), FULL, LINEAR)(config, number, layers)


def recurrent_gemma(config: Config, number: int, layers: int | None) -> str:
    blocks = config.read(("block_types", "_block_types"), static_tuple, (), item=text)
    blocks = blocks or ("recurrent", "recurrent", "attention")
    return LINEAR if blocks[number % len(blocks)] == "recurrent" else SLIDING


def zamba2(config: Config, number: int, layers: int | None) -> str:
    return "hybrid" if number in (*range(6, 43, 6), 47, 51) else LINEAR


# A list under one of these keys has an entry for each layer, so its length can stand in for num_hidden_layers.
LISTS = (
    "attention_windows",
    "attn_type_list",
    "compress_ratios",
    "hybrid_layer_pattern",
    "layer_rope_theta",
    "no_rope_layers",
    "rope_theta",
)
