"""The attention steps that several families share, and the `StepRule`s for switches and for layers that differ."""

from dataclasses import replace

from jax_rope._base.checks import one_of, static_bit, static_integer, static_number, static_positive
from jax_rope._config.family import FULL, SLIDING, LayerConfig, Step, StepRule, unsupported
from jax_rope._config.keys import as_written, count
from jax_rope._specs.norms import LayerNorm, RMSNorm
from jax_rope._specs.query_scale import QueryScale

QWEN3 = Step(norm=RMSNorm(eps=1e-6))
EXAONE4 = Step(norm=RMSNorm(eps=1e-5))
LFM2 = EXAONE4.but(eps_key="norm_eps")
GEMMA3 = Step(norm=RMSNorm(eps=1e-6, weight_offset=1.0))
GEMMA4 = QWEN3.but(norms_v=True)
OLMO2 = Step(norm=RMSNorm(eps=1e-5, over="all_heads"), weight="each_head")
MINIMAX_M2 = Step(norm=RMSNorm(eps=1e-6, over="all_heads"), weight="each_head")
PHI = Step(norm=LayerNorm(eps=1e-5), bias=True, eps_key="layer_norm_eps")
COHERE = PHI.but(weight="each_head", bias=False)


def norm_if(key: str, default: bool) -> StepRule:
    return lambda layer, step: step if layer.config.read(key, static_bit, default) else step.but(norm=None)


def norm_by_name(layer: LayerConfig, step: Step) -> Step:
    named = layer.config.read("qk_norm_type", lambda value, name: one_of(value, name, ("qwen3", "olmo")), "qwen3")
    if step.norm and named == "olmo":
        return step.but(norm=replace(step.norm, over="all_heads"), weight="each_head")
    return step


def falcon_heads(layer: LayerConfig, step: Step) -> Step:
    # Released files have both keys, of which the architecture picks one.
    grouped = layer.config.read("num_kv_heads", count, step.num_heads)
    single = 1 if layer.config.read("multi_query", static_bit, True) else step.num_heads
    return step.but(
        num_kv_heads=grouped if layer.config.read("new_decoder_architecture", static_bit, False) else single
    )


def global_heads(default: int | None = None, switch: str | tuple[()] = ()) -> StepRule:
    """Gemma 4's full layers have a K of their own, which newer files hold in per_layer_config."""

    def rule(layer: LayerConfig, step: Step) -> Step:
        config = layer.config
        if layer.layer.type != FULL or "per_layer_config" in config or not config.read(switch, static_bit, not switch):
            return step
        return step.but(num_kv_heads=config.read("num_global_key_value_heads", count, default or step.num_kv_heads))

    return rule


def listed_heads(layer: LayerConfig, step: Step) -> Step:
    heads = layer.config.entry("num_attention_heads_per_layer", layer.layer.number, count)
    return step.but(num_heads=heads or step.num_heads)


def doubled_sliding_kv_heads(layer: LayerConfig, step: Step) -> Step:
    heads = layer.config.read("swa_num_key_value_heads", count, 2 * step.num_kv_heads)
    return step.but(num_kv_heads=heads) if layer.layer.type == SLIDING else step


def llama4(layer: LayerConfig, step: Step) -> Step:
    """Layers without RoPE have no norm either, and scale q by position."""
    config = layer.config
    tuned = config.read("attn_temperature_tuning", as_written, True)  # The released files hold 4 here.
    if layer.has_rope:
        return step
    beta, period = config.read("attn_scale", static_number, 0.1), config.read("floor_scale", static_positive, 8192.0)
    return step.but(norm=None, q_scale=QueryScale(beta, period, shift=1) if tuned else None)


def ministral3(layer: LayerConfig, step: Step) -> Step:
    beta = layer.read("llama_4_scaling_beta", static_number, 0.0)
    return step.but(q_scale=QueryScale(beta, layer.original_length())) if beta else step


def beam(layer: LayerConfig, step: Step) -> Step:
    return step if layer.has_rope else step.but(q_scale=QueryScale(0.1, 2048, shift=1, smooth=True))


def refused_with(key: str, effect: str = "clips q, k and v") -> StepRule:
    def rule(layer: LayerConfig, step: Step) -> Step:
        if layer.config.read(key, as_written, None):
            raise unsupported(f"the config's {key} {effect}")
        return step

    return rule


def unmultiplied(key: str, default: float = 1.0, kind: str | None = None) -> StepRule:
    """`kind` is the only type of layer that the key reaches."""

    def rule(layer: LayerConfig, step: Step) -> Step:
        factor = 1 if layer.config.is_null(key) else layer.config.read(key, static_number, default)
        if factor != 1 and kind in (None, layer.layer.type):
            raise unsupported(f"this layer has a constant multiplier, {key}={factor}", "Fold it into the weights")
        return step

    return rule


def own_kv(default_shared: int) -> StepRule:
    def rule(layer: LayerConfig, step: Step) -> Step:
        shared, number = layer.config.read("num_kv_shared_layers", static_integer, default_shared), layer.layer.number
        first = max((layer.num_layers or 0) - shared, 0)
        if shared and (number is None or number >= first):
            raise unsupported(
                f"layers from {first} on borrow k and v from another layer (num_kv_shared_layers)",
                "Pass an earlier layer=; for these, project q alone",
            )
        return step

    return rule


def self_attention(layer: LayerConfig, step: Step) -> Step:
    if not layer.has_rope:
        instead = "Pass another layer=; for these, norm them yourself"
        raise unsupported("the cross_attention_layers take k and v from the image", instead)
    return step
