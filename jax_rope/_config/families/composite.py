"""Model types with several parts, whose language model is described by a config nested in theirs."""

from collections.abc import Mapping
from typing import NamedTuple

from jax_rope._config.families import positions
from jax_rope._config.family import by_name
from jax_rope._config.layouts import PromptLayout


class Composite(NamedTuple):
    text: str | None = None  # the language model's family, where the nested config names none
    fixed: bool = False  # It is that family in any case: released files often give it the parent's model_type.
    flat: bool = False  # Some released files hold the language model's keys at the top level.
    nested_under: tuple[str, ...] = ("text_config", "thinker_config", "vlm_config")
    defaults: Mapping[str, object] = {}  # for the nested config
    unrelated: tuple[str, ...] = ()  # keys beside the nested config that describe another part of the model
    positions: PromptLayout | None = None  # None: it has no M-RoPE, or how it places images has not been checked


def _own_text(names: str, positions: PromptLayout | None = None, flat: bool = False) -> dict[str, Composite]:
    return {name: Composite(f"{name}_text", fixed=True, flat=flat, positions=positions) for name in names.split()}


_ROWS = {
    **_own_text(
        "apertus1p5 aria deepseek_ocr2 diffusion_gemma embedding_gemma2 gemma3 gemma3n gemma4 gemma4_unified "
        "granite4_vision granite_docling llama4 minimax_m3_vl mistral_large4 molmo2 muse_glimmer muse_spark"
    ),
    **_own_text("dots3_note", flat=True),
    **_own_text("paddleocr_vl qwen2_vl", positions.QWEN2_VL, flat=True),
    **_own_text("qwen2_5_vl", positions.QWEN2_5_VL, flat=True),
    **_own_text("qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe", positions.QWEN3_VL),
    **_own_text("cosmos3_edge glm_ocr", positions.QWEN3_VL),
    **_own_text("glm4v glm4v_moe", positions.QWEN3_VL, flat=True),
    **_own_text("glm_image", positions.GLM_IMAGE),
    **_own_text("ernie4_5_vl_moe", positions.ERNIE_VL, flat=True),
    **_own_text("hy_v4_vl", positions.HY_VL),
    "emu3": Composite("emu3_text_model", fixed=True),
    "mllama": Composite("mllama_text_model", fixed=True),
    "molmo3": Composite("molmo3_text", fixed=True, unrelated=("rope_parameters",)),
    "qwen2_5_omni": Composite("qwen2_5_omni_thinker", positions=positions.QWEN2_5_OMNI),
    "qwen2_5_omni_thinker": Composite("qwen2_5_omni_text", fixed=True, positions=positions.QWEN2_5_OMNI),
    "qwen3_omni_moe": Composite("qwen3_omni_moe_thinker", positions=positions.QWEN3_OMNI),
    "qwen3_omni_moe_thinker": Composite("qwen3_omni_moe_text", fixed=True, positions=positions.QWEN3_OMNI),
    "step3p7": Composite("step3p5", fixed=True),
    "t5gemma2_encoder": Composite("t5gemma2_text", fixed=True),
    "unlimited_ocr": Composite("unlimited_ocr_text", fixed=True, nested_under=("text_config", "language_config")),
    # These take any language model.
    "aya_vision cohere2_vision": Composite("cohere2"),
    "kimi_k25": Composite("deepseek_v3"),
    "paligemma": Composite("gemma"),
    "shieldgemma2": Composite("gemma3_text"),
    "glm46v glmga": Composite("glm4v_text", positions=positions.QWEN3_VL),
    "granite_speech granite_speech_plus": Composite("granite"),
    "hyperclovax_vision_v2": Composite("hyperclovax"),
    "lfm2_vl": Composite("lfm2"),
    "lfm3_vl": Composite("lfm3"),
    "deepseek_vl deepseek_vl_hybrid glmasr idefics3 janus llava llava_next llava_next_video omniasr perception_lm "
    "smolvlm video_llava vipllava": Composite("llama"),
    "idefics2 mistral3": Composite("mistral"),
    "modernvbert pe_audio pe_audio_video pe_video": Composite("modernbert"),
    "fuyu": Composite("persimmon", flat=True),
    "audioflamingo3 fast_vlm got_ocr2 internvl llava_onevision ovis2 pp_chart2table qwen2_audio vibevoice "
    "vibevoice_asr video_llama_3": Composite("qwen2"),
    "musicflamingo": Composite("qwen2", unrelated=("rope_parameters",)),
    "fun_asr_nano lighton_ocr llava_onevision1_5 moss_transcribe_diarize ovis2_5 qianfan_ocr qwen3_asr": Composite(
        "qwen3"
    ),
    "jev minicpm_ocr minicpmv4_6 minicpmv4_7": Composite("qwen3_5_text"),
    "cosmos3_omni": Composite("qwen3_vl_text", positions=positions.QWEN3_VL),
    "ultravbert": Composite("ultrabert"),
    "voxtral": Composite("llama", defaults={"rope_theta": 1e8, "head_dim": 128}),
    "voxtral_realtime": Composite("voxtral_realtime_text", defaults={"rope_theta": 1e6, "head_dim": 128}),
}
COMPOSITES = by_name(_ROWS)
