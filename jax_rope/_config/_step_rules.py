"""The parts of the table of steps that need code: switches in the config, and layers that differ."""

from jax_rope._base.checks import one_of, static_bit, static_integer, static_number, static_positive
from jax_rope._config._family import FULL, INDEXED, SLIDING
from jax_rope._config._keys import count, layer_list, text
from jax_rope._config._settings import Settings
from jax_rope._config._step import QueryScale, Rule, Step, unstated


def norm_if(key: str, default: bool) -> Rule:
    return lambda settings, step: step if settings.config.read(key, static_bit, default) else step.but(norm=None)


def norm_by_name(settings: Settings, step: Step) -> Step:
    named = settings.config.read("qk_norm_type", lambda value, name: one_of(value, name, ("qwen3", "olmo")), "qwen3")
    return step.but(norm=step.norm.but(weight="each_head", over="all_heads")) if step.norm and named == "olmo" else step


def ungrouped(settings: Settings, step: Step) -> Step:
    return step.but(num_kv_heads=step.num_heads)


def falcon_heads(settings: Settings, step: Step) -> Step:
    config = settings.config
    if config.read("new_decoder_architecture", static_bit, False):
        return step.but(num_kv_heads=config.read("num_kv_heads", count, step.num_heads))
    return step.but(num_kv_heads=1 if config.read("multi_query", static_bit, True) else step.num_heads)


def global_heads(default: int | None = None, switch: str | None = None) -> Rule:
    """Gemma 4's full layers have a K of their own, which newer files hold in per_layer_config."""

    def rule(settings: Settings, step: Step) -> Step:
        config = settings.config
        if settings.layer.type != FULL or "per_layer_config" in config:
            return step
        if switch and not config.read(switch, static_bit, False):
            return step
        return step.but(num_kv_heads=config.read("num_global_key_value_heads", count, default or step.num_kv_heads))

    return rule


def listed_heads(settings: Settings, step: Step) -> Step:
    heads = settings.config.entry("num_attention_heads_per_layer", settings.layer.number, count)
    return step.but(num_heads=heads or step.num_heads)


def sliding_heads(settings: Settings, step: Step) -> Step:
    if settings.layer.type != SLIDING or "per_layer_config" in settings.config:
        return step
    keys = ("num_sliding_attention_heads", "attention_other_setting.num_attention_heads")
    return step.but(num_heads=settings.config.read(keys, count, step.num_heads))


def doubled_sliding_kv_heads(settings: Settings, step: Step) -> Step:
    if settings.layer.type != SLIDING:
        return step
    return step.but(num_kv_heads=settings.config.read("swa_num_key_value_heads", count, 2 * step.num_kv_heads))


def llama4(settings: Settings, step: Step) -> Step:
    """Layers without RoPE have no norm either, and scale q by position."""
    config = settings.config
    if settings.parameters is not None:
        return step
    # The released files hold 4 here.
    if not config.read("attn_temperature_tuning", lambda value, name: value is True or bool(value), True):
        return step.but(norm=None)
    beta, period = config.read("attn_scale", static_number, 0.1), config.read("floor_scale", static_positive, 8192.0)
    return step.but(norm=None, q_scale=QueryScale(beta, period, shift=1))


def ministral3(settings: Settings, step: Step) -> Step:
    beta = settings.read("llama_4_scaling_beta", static_number, 0.0)
    return step.but(q_scale=QueryScale(beta, settings.original_length())) if beta else step


def beam(settings: Settings, step: Step) -> Step:
    return step.but(q_scale=QueryScale(0.1, 2048, shift=1, smooth=True)) if settings.parameters is None else step


def unclipped(key: str) -> Rule:
    def rule(settings: Settings, step: Step) -> Step:
        if key in settings.config:
            raise unstated(f"the config's {key} clips q, k and v")
        return step

    return rule


def unmultiplied(key: str, default: float = 1.0, kind: str | None = None) -> Rule:
    """`kind` is the only type of layer that the key reaches."""

    def rule(settings: Settings, step: Step) -> Step:
        factor = 1 if settings.config.is_null(key) else settings.config.read(key, static_number, default)
        if factor != 1 and kind in (None, settings.layer.type):
            raise unstated(f"this layer has a constant multiplier, {key}={factor}", "Fold it into the weights")
        return step

    return rule


def own_kv(default_shared: int, default_layers: int) -> Rule:
    def rule(settings: Settings, step: Step) -> Step:
        config, number = settings.config, settings.layer.number
        shared = config.read("num_kv_shared_layers", static_integer, default_shared)
        listed = config.read("layer_types", layer_list, (), item=text)
        layers = len(listed) or config.read("num_hidden_layers", count, default_layers)
        if shared and (number is None or number >= layers - shared):
            raise unstated(
                f"layers from {max(layers - shared, 0)} on borrow k and v from another layer (num_kv_shared_layers)",
                "Pass an earlier layer=; for these, project q alone",
            )
        return step

    return rule


def not_indexed(settings: Settings, step: Step) -> Step:
    if settings.layer.type == INDEXED:
        raise unstated("indexed layers quantise k and v, or borrow them from another layer")
    return step


def self_attention(settings: Settings, step: Step) -> Step:
    if settings.parameters is None:
        raise unstated(
            "the cross_attention_layers take k and v from the image",
            "Pass another layer=; for these, norm them yourself",
        )
    return step


def no_adapters(settings: Settings, step: Step) -> Step:
    if settings.config.read("use_shared_attention_adapter", static_bit, False):
        raise unstated("use_shared_attention_adapter adds a low-rank term to each projection")
    return step
