"""Files that no library defines: families that ship their own code, Meta's and Mistral's params.json, and the rest."""

import re

from jax_rope._base.checks import static_bit, static_positive
from jax_rope._base.pairs import DEFAULT_THETA
from jax_rope._config import schedules
from jax_rope._config.families.transformers import MLA, NEOX_KEYS
from jax_rope._config.family import Family, Layer, by_name
from jax_rope._config.keys import Config, Json, count, hashable
from jax_rope.scaling import Linear, Llama3, Schedule, YaRN


def _ratio_divides_positions(config: Config) -> bool | None:
    """ChatGLM 2 divides the positions by rope_ratio, and later versions multiply theta by it. None: cannot tell."""
    version = re.search(r"chatglm([23])|glm-?(4)", str(config.peek("_name_or_path")).lower())
    if version:
        return version[1] == "2"
    return None if hashable(config.peek("rope_ratio")) == 16 else False  # ChatGLM 2 was released with no other ratio.


def _chatglm_theta(config: Config) -> float:
    if config.read("position_encoding_2d", static_bit, False):
        raise ValueError(
            "position_encoding_2d marks the first ChatGLM, whose rope differs from its successors': use "
            "Rope.axial((head_dim // 2, head_dim // 2), blocks=2), with its positions and block positions"
        )
    multiplies = _ratio_divides_positions(config) is False
    return DEFAULT_THETA * (config.read("rope_ratio", static_positive, 1.0) if multiplies else 1)


def _chatglm_scaling(config: Config) -> Schedule | None:
    ratio = config.read("rope_ratio", static_positive, 1.0) if _ratio_divides_positions(config) else 1
    return None if ratio == 1 else Linear(ratio)


_UNCHECKED_STEP = Family(step=None)
_ROWS = {
    "chatglm": _UNCHECKED_STEP.but(
        pairing="interleaved",
        theta=_chatglm_theta,
        own_scaling=_chatglm_scaling,
        head_dim=128,
        partial=0.5,
        keys={"head_dim": ("kv_channels",), "num_hidden_layers": ("num_layers",), "rope_theta": ()},
        harmless={"original_rope": ...},
    ),
    "exaone": _UNCHECKED_STEP.but(keys={"num_hidden_layers": ("num_layers", "num_hidden_layers")}),
    "internlm2 internlm3 minicpm": _UNCHECKED_STEP,
    "phi3_v": _UNCHECKED_STEP.but(
        original_length=4096, rope_types={"su": schedules.longrope, "yarn": schedules.longrope_with_yarn_scale}
    ),
}
FAMILIES = by_name(_ROWS)


def _params_theta(config: Config) -> float:
    """Only Mistral's files have a hidden_dim. Its code takes 1e6, save for the first, windowed model."""
    return 1e6 if "hidden_dim" in config and "sliding_window" not in config else DEFAULT_THETA


def _params_scaling(config: Config) -> Schedule | None:
    if yarn := config.block("yarn"):
        scaled = yarn.read("apply_scale", static_bit, True)
        # Latent attention has the scale in its softmax, since it covers the channels that do not turn.
        mscale = 1 if scaled and "qk_rope_head_dim" in config else None
        return YaRN(
            yarn.require("factor", static_positive),
            yarn.require("original_max_position_embeddings", count),
            beta_fast=yarn.read("beta", static_positive, YaRN.beta_fast),
            beta_slow=yarn.read("alpha", static_positive, YaRN.beta_slow),
            attention_factor=None if scaled else 1,
            mscale=mscale,
            mscale_all_dim=mscale,
        )
    if not config.read("use_scaled_rope", static_bit, False):
        return None
    factor, high = (16, 1) if ("moe_args", "nope_layer_interval") in config else (8, 4)  # Llama 4, or 3.
    return Llama3(
        config.read("rope_scaling_factor", static_positive, factor),
        high_freq_factor=config.read("rope_high_freq_factor", static_positive, high),
    )


def _outside_nope_interval(config: Config, layer: Layer) -> Json | None:
    interval = config.read("nope_layer_interval", count, None)
    return None if interval and layer.number is not None and (layer.number + 1) % interval == 0 else {}


PARAMS = _UNCHECKED_STEP.but(
    pairing="interleaved",
    theta=_params_theta,
    own_scaling=_params_scaling,
    layer_rule=_outside_nope_interval,
    keys={"hidden_size": ("dim",), "num_attention_heads": ("n_heads",), "num_hidden_layers": ("n_layers",)},
)
LATENT_PARAMS = PARAMS.but(keys=MLA.keys, span="back", latent=True, scales_softmax=True)

# For a model type that is not listed, once the caller has stated its pairing.
UNLISTED = _UNCHECKED_STEP.but(
    partial=1.0,
    rope_types={"dynamic": schedules.dynamic_or_alpha},
    keys={
        **NEOX_KEYS,
        "head_dim": ("head_dim", "kv_channels"),
        "hidden_size": ("hidden_size", "n_embd", "d_model", "embed_dim"),
        "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
        "rotary_dim": ("rotary_dim",),
    },
)
UNLISTED_LATENT = MLA.but(keys={**UNLISTED.keys, **MLA.keys})
