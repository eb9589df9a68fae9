"""The attention steps that several families share, and the `StepRule`s for switches and for layers that differ."""

from dataclasses import replace

from jax_rope._base.checks import one_of, static_bit, static_integer, static_number, static_positive
from jax_rope._config.family import FULL, SLIDING, LayerConfig, Refusal, Step, StepRule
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

UNCHECKED = Refusal(
    "has not been checked",
    "Look up its norms in its code, and pass them to project_qkv or apply_rope_qkv",
)
LATENT = Refusal(
    "is latent attention, whose q and k come from low-rank projections",
    "To decode, call apply_rope_and_cache_latent; otherwise pass q and the shared key to apply_rope",
)
LEARNED_ON_Q = Refusal("has a learned multiplier on q", "Multiply q yourself, after project_qkv or apply_rope_qkv")
CLIPPED = Refusal("clips q, k and v", "Project and clip them yourself, and pass them to apply_rope_qkv")
CLIPPED_AFTER_NORM = Refusal("clips q, k and v after the norm", "Do both yourself, and pass q and k to apply_rope")


def norm_if(key: str, default: bool) -> StepRule:
    return lambda layer, step: step if layer.config.read(key, static_bit, default) else step.but(norm=None)


def norm_unless_null(layer: LayerConfig, step: Step) -> Step:
    return step.but(norm=None) if layer.config.is_null("qk_norm") else step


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
    return step.but(norm=None, q_multiplier=QueryScale(beta, period, shift=1) if tuned else None)


def ministral3(layer: LayerConfig, step: Step) -> Step:
    beta = layer.read("llama_4_scaling_beta", static_number, 0.0)
    return step.but(q_multiplier=QueryScale(beta, layer.original_length())) if beta else step


def beam(layer: LayerConfig, step: Step) -> Step:
    return step if layer.has_rope else step.but(q_multiplier=QueryScale(0.1, 2048, shift=1, smooth=True))


def softmax_scale_on_q(layer: LayerConfig, step: Step) -> Step:
    return step.but(q_multiplier=step.head_dim**-0.5)


def softmax_scale_on_both(layer: LayerConfig, step: Step) -> Step:
    return step.but(scale=step.rope.attention_factor * step.head_dim**-0.25)


def multiplied_q(key: str, default: float) -> StepRule:
    return lambda layer, step: step.but(q_multiplier=layer.config.read(key, static_number, default))


def refused_with(key: str, refusal: Refusal) -> StepRule:
    def rule(layer: LayerConfig, step: Step) -> Step:
        if layer.config.read(key, as_written, None):
            raise refusal.error(f"the config's {key}")
        return step

    return rule


def unmultiplied(key: str, mend: str, default: float = 1.0, kind: str | None = None) -> StepRule:
    """For a constant on k or v, which only the weights can take. `kind` is the only type of layer that it reaches."""

    def rule(layer: LayerConfig, step: Step) -> Step:
        factor = 1 if layer.config.is_null(key) else layer.config.read(key, static_number, default)
        if factor != 1 and kind in (None, layer.layer.type):
            raise ValueError(
                f"this layer has a constant multiplier, {key}={factor}. At loading, multiply {mend}. Then set {key} "
                "to 1 in the config, and these options serve project_qkv"
            )
        return step

    return rule


def last_layers_borrow(default_shared: int) -> StepRule:
    def rule(layer: LayerConfig, step: Step) -> Step:
        shared, number = layer.config.read("num_kv_shared_layers", static_integer, default_shared), layer.layer.number
        return step.but(borrows_kv=number is not None and number >= (layer.num_layers or 0) - shared and shared > 0)

    return rule


def self_attention(layer: LayerConfig, step: Step) -> Step:
    if not layer.has_rope:
        instead = "Pass another layer=; for these, project and norm q and k in a call each of project_qkv"
        raise Refusal("take k and v from the image", instead).error("the cross_attention_layers")
    return step
