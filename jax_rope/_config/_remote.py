"""Files that transformers does not define: families that ship their own code, and Meta's and Mistral's params.json."""

import re

from jax_rope._base.checks import static_bit, static_positive
from jax_rope._base.pairs import DEFAULT_THETA
from jax_rope._config._family import Family, Layer
from jax_rope._config._keys import Config, count
from jax_rope._config._source import Json


def _ratio_divides_positions(config: Config) -> bool | None:
    """ChatGLM 2 divides the positions by rope_ratio, and later versions multiply theta by it. None: cannot tell."""
    version = re.search(r"chatglm([23])|glm-?(4)", str(config.peek("_name_or_path")).lower())
    if version:
        return version[1] == "2"
    return None if config.peek("rope_ratio") == 16 else False  # ChatGLM 2 was released with no other ratio.


def _chatglm_theta(config: Config) -> float:
    if config.read("position_encoding_2d", static_bit, False):
        raise ValueError(
            "position_encoding_2d marks the first ChatGLM, whose rope differs from its successors': use "
            "Rope.axial((head_dim // 2, head_dim // 2), blocks=2), with its positions and block positions"
        )
    multiplies = _ratio_divides_positions(config) is False
    return DEFAULT_THETA * (config.read("rope_ratio", static_positive, 1.0) if multiplies else 1)


def _chatglm_scaling(config: Config) -> Json:
    ratio = config.read("rope_ratio", static_positive, 1.0) if _ratio_divides_positions(config) else 1
    return {} if ratio == 1 else {"rope_type": "linear", "factor": ratio}


def _nomic_scaling(config: Config) -> Json:
    if "rotary_emb_scale_base" in config:
        raise ValueError(
            "the config's rotary_emb_scale_base (xPos) scales q and k apart by position, which a Rope cannot "
            "state; put those scales into the tables of apply_rope_tables"
        )
    factor = config.read("rotary_scaling_factor", static_positive, None)
    if factor is None:
        return {}
    length = config.read("max_trained_positions", count, 2048)
    return {"rope_type": "dynamic_from_original", "factor": factor, "original_max_position_embeddings": length}


# transformers has this family too, under other keys.
NOMIC_BERT = Family(
    theta=1e3,
    interleave_key="rotary_emb_interleaved",
    own_scaling=_nomic_scaling,
    keys={
        "hidden_size": ("hidden_size", "n_embd"),
        "num_attention_heads": ("num_attention_heads", "n_head"),
        "num_hidden_layers": ("num_hidden_layers", "n_layer"),
        "rope_theta": ("rope_theta", "rotary_emb_base"),
        "rotary_fraction": ("rotary_emb_fraction",),
    },
)

REMOTE = {
    "chatglm": Family(
        pairing="interleaved",
        theta=_chatglm_theta,
        own_scaling=_chatglm_scaling,
        head_dim=128,
        partial=0.5,
        keys={"head_dim": ("kv_channels",), "num_hidden_layers": ("num_layers",), "rope_theta": ()},
        inert={"original_rope": ...},
    ),
    "exaone": Family(keys={"num_hidden_layers": ("num_layers", "num_hidden_layers")}),
    "internlm2": Family(),
    "internlm3": Family(),
    "minicpm": Family(),
    "phi3_v": Family(original_length=4096, rope_types={"su": "longrope", "yarn": "longrope_with_yarn_scale"}),
}


def _params_theta(config: Config) -> float:
    """Only Mistral's files have a hidden_dim. Its code takes 1e6, save for the first, windowed model."""
    return 1e6 if "hidden_dim" in config and "sliding_window" not in config else DEFAULT_THETA


def _params_scaling(config: Config) -> Json:
    if yarn := config.block("yarn"):
        scaled = yarn.read("apply_scale", static_bit, True)
        return {
            "rope_type": "yarn",
            "factor": yarn.require("factor", static_positive),
            "original_max_position_embeddings": yarn.require("original_max_position_embeddings", count),
            "beta_fast": yarn.read("beta", static_positive, None),
            "beta_slow": yarn.read("alpha", static_positive, None),
            "apply_yarn_scaling": scaled,
            # Latent attention has the scale in its softmax, since it covers the channels that do not turn.
            **({"mscale": 1, "mscale_all_dim": 1} if scaled and "qk_rope_head_dim" in config else {}),
        }
    if not config.read("use_scaled_rope", static_bit, False):
        return {}
    factor, high = (16, 1) if ("moe_args", "nope_layer_interval") in config else (8, 4)  # Llama 4, or 3.
    return {
        "rope_type": "llama3",
        "factor": config.read("rope_scaling_factor", static_positive, factor),
        "low_freq_factor": 1,
        "high_freq_factor": config.read("rope_high_freq_factor", static_positive, high),
        "original_max_position_embeddings": 8192,
    }


def _outside_nope_interval(config: Config, layer: Layer) -> Json | None:
    interval = config.read("nope_layer_interval", count, None)
    return None if interval and layer.number is not None and (layer.number + 1) % interval == 0 else {}


PARAMS = Family(
    pairing="interleaved",
    theta=_params_theta,
    own_scaling=_params_scaling,
    layer_rule=_outside_nope_interval,
    keys={"hidden_size": ("dim",), "num_attention_heads": ("n_heads",), "num_hidden_layers": ("n_layers",)},
)
LATENT_PARAMS = PARAMS.but(
    keys={**PARAMS.keys, "head_dim": ("qk_rope_head_dim",)}, span="back", latent=True, scales_softmax=True
)
