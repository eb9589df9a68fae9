"""Composite model types, whose language model is described by a config nested in theirs."""

from jax_rope._config._families import FAMILIES

# The parent decides the family. Released files often give the nested config the parent's model_type.
FIXED_TEXT = {
    **{
        name: f"{name}_text"
        for names in (
            "apertus1p5 aria cosmos3_edge deepseek_ocr2 diffusion_gemma dots3_note embedding_gemma2",
            "ernie4_5_vl_moe gemma3 gemma3n gemma4 gemma4_unified glm4v glm4v_moe glm_image glm_ocr",
            "granite4_vision granite_docling hy_v4_vl llama4 minimax_m3_vl mistral_large4 molmo2 molmo3",
            "muse_glimmer muse_spark paddleocr_vl qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl",
            "qwen3_vl_moe qwen4 qwen4_exp qwen4_moe unlimited_ocr",
        )
        for name in names.split()
    },
    "emu3": "emu3_text_model",
    "mllama": "mllama_text_model",
    "qwen2_5_omni_thinker": "qwen2_5_omni_text",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe_text",
    "step3p7": "step3p5",
    "t5gemma2_encoder": "t5gemma2_text",
}

# These take any language model, and this one if the nested config names none.
DEFAULT_TEXT = {
    name: family
    for names, family in {
        "aya_vision cohere2_vision": "cohere2",
        "kimi_k25": "deepseek_v3",
        "paligemma": "gemma",
        "shieldgemma2": "gemma3_text",
        "glm46v glmga": "glm4v_text",
        "granite_speech granite_speech_plus": "granite",
        "hyperclovax_vision_v2": "hyperclovax",
        "lfm2_vl": "lfm2",
        "lfm3_vl": "lfm3",
        "deepseek_vl deepseek_vl_hybrid glmasr idefics3 janus llava llava_next llava_next_video": "llama",
        "omniasr perception_lm smolvlm video_llava vipllava voxtral": "llama",
        "idefics2 mistral3": "mistral",
        "modernvbert pe_audio pe_audio_video pe_video": "modernbert",
        "fuyu": "persimmon",
        "audioflamingo3 fast_vlm got_ocr2 internvl llava_onevision musicflamingo ovis2": "qwen2",
        "pp_chart2table qwen2_audio vibevoice vibevoice_asr video_llama_3": "qwen2",
        "fun_asr_nano lighton_ocr llava_onevision1_5 moss_transcribe_diarize ovis2_5": "qwen3",
        "qianfan_ocr qwen3_asr": "qwen3",
        "jev minicpm_ocr minicpmv4_6 minicpmv4_7": "qwen3_5_text",
        "cosmos3_omni": "qwen3_vl_text",
        "ultravbert": "ultrabert",
        "voxtral_realtime": "voxtral_realtime_text",
    }.items()
    for name in names.split()
}

# These put their own values under those of the nested config.
TEXT_DEFAULTS = {
    "voxtral": {"rope_theta": 1e8, "head_dim": 128},
    "voxtral_realtime": {"rope_theta": 1e6, "head_dim": 128},
}

# Their older files hold the language model's keys at the top level.
FLAT = ("ernie4_5_vl_moe", "fuyu", "glm4v", "glm4v_moe", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl")

# Released files often give a vision_config its parent's model_type.
TOWERS = {name: f"{name}_vision" for name in FIXED_TEXT if f"{name}_vision" in FAMILIES}

# Other names that transformers accepts.
ALIASES = {"EvollaModel": "evolla", "exaone4_5_text": "exaone4", "kimi_k2": "deepseek_v3"}

# Keys beside the text_config that describe another part of the model.
PARENT_INERT = {"molmo3": ("rope_parameters",), "musicflamingo": ("rope_parameters",)}
