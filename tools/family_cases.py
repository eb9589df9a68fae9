"""The configs that `record_families.py` runs through transformers, and what each family needs to run."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from transformers_probe import run_attention, run_model, run_tower

FULL, SLIDING = "full_attention", "sliding_attention"
MIXED = [SLIDING, FULL] * 3


class Setup(NamedTuple):
    config: dict[str, Any] = {}  # noqa: RUF012  Part of every recorded config.
    unrelated: dict[str, Any] = {}  # noqa: RUF012  Only needed to build the model.
    run: Any = run_model


def _layer(attention: str, rotary: str | None = None, **unrelated: Any) -> Setup:
    rotary = (rotary or attention) + "RotaryEmbedding"
    return Setup({}, unrelated, partial(run_attention, attention=attention + "Attention", rotary=rotary))


def _model(name: str | None = None, embedded: bool = False, **unrelated: Any) -> Setup:
    return Setup({}, unrelated, partial(run_model, name=name, embedded=embedded))


_HEAD_128 = {"hidden_size": 512}  # What the default mrope_section needs.
_HALF_OF_128 = {"hidden_size": 512, "partial_rotary_factor": 0.5}
_FLOW = {"flow_head_config": {"condition_dim": 384}}

SETUPS = {
    "bamba": Setup({"attn_layer_indices": [1, 4]}, {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}),
    "blt_local_decoder": _layer("BltSelf", "Blt"),
    "blt_local_encoder": _layer("BltSelf", "Blt"),
    "blt_patcher": _layer("BltSelf", "Blt"),
    "chameleon": _layer("Chameleon"),
    "codegen": Setup({"max_position_embeddings": 8192}),
    "cohere_asr_v2_encoder": _layer("CohereAsrV2Encoder"),
    "csm": _model("CsmBackboneModel", embedded=True),
    "dbrx": Setup(
        {},
        {
            "attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8},
            "ffn_config": {"ffn_hidden_size": 384},
        },
    ),
    "deepseek_ocr2_encoder": _layer("DeepseekOcr2Vision"),
    "deepseek_ocr2_text": _model(mlp_layer_types=["dense"] * 6),
    "dia_decoder": _layer("DiaSelf", "Dia"),
    "dinov3_vit": Setup(run=partial(run_tower, name="DINOv3ViTModel")),
    "dots3_note_audio_encoder": _layer("Dots3NoteAudio", adapter_input_size=384),
    "ernie4_5_vl_moe_text": Setup(_HEAD_128, {"moe_intermediate_size": [32, 32]}),
    "esm": Setup({"position_embedding_type": "rotary"}),
    "falcon_h1": _model(mamba_d_ssm=64, mamba_n_heads=4, mamba_d_state=4, mamba_chunk_size=4),
    "gemma3n_text": _model(num_kv_shared_layers=0),
    "glm4v_moe_text": Setup(_HEAD_128),
    "glm4v_text": Setup(_HALF_OF_128),
    "glm_image_text": Setup(_HALF_OF_128),
    "glm_ocr_text": Setup(_HALF_OF_128),
    "glmasr_encoder": _layer("GlmAsr"),
    "gptj": Setup({"max_position_embeddings": 8192}),
    "gradium_phonon_tts": _layer("GradiumPhononTTS", **_FLOW),
    "granitemoehybrid": Setup({"position_embedding_type": "rope", "layer_types": [FULL] * 6}),
    "helium": Setup(_HEAD_128),
    "hunyuan_v1_dense": Setup({"head_dim": 96}),
    "hunyuan_v1_moe": Setup({"head_dim": 96}),
    "idefics": _layer("Idefics"),
    "kolibri1_1": _model(index_num_heads=1),
    "kyutai_speech_to_text": _layer("KyutaiSpeechToText"),
    "laguna": Setup({"layer_types": MIXED}),
    "lasr_encoder": _layer("LasrEncoder"),
    "lfm2_moe": Setup({"layer_types": ["conv", FULL] * 3}),
    "liquid_codec_decoder": Setup({"layer_types": [SLIDING] * 6}, {}, _layer("LiquidCodec").run),
    "liquid_codec_encoder": Setup({"layer_types": [FULL] * 6}, {}, _layer("LiquidCodec").run),
    "llama4_vision_model": Setup({"image_size": 84, "patch_size": 14}, run=run_tower),
    "mellum": Setup({"layer_types": MIXED}),
    "mimi": _layer("Mimi"),
    "mimo_v2_flash": _model(num_key_value_heads=2),
    "ministral": Setup({"head_dim": 96}),
    "moonshine": _layer("Moonshine"),
    "moonshine_streaming": _layer("MoonshineStreaming", num_key_value_heads=4),
    "muse_glimmer_assistant": _layer("MuseGlimmerAssistant"),
    "neucodec": _layer("NeuCodec"),
    "pe_audio_encoder": _layer("PeAudioEncoder"),
    "pe_audio_video_encoder": _layer("PeAudioVideoEncoder"),
    "pe_video_encoder": _layer("PeVideoEncoder"),
    "pocket_tts": _layer("PocketTTS", **_FLOW),
    "pocket_tts_audio_tokenizer": _layer("PocketTTSAudioTokenizer"),
    "qwen2_5_omni_talker": _model(embedded=True, embedding_size=384),
    "qwen2_5_omni_text": Setup(_HEAD_128),
    "qwen2_5_vl_text": Setup(_HEAD_128),
    "qwen2_vl_text": Setup(_HEAD_128),
    "qwen2_vl_vision": Setup({"embed_dim": 320}, run=run_tower),
    "qwen3_omni_moe_talker_code_predictor": _model(embedded=True),
    "qwen3_omni_moe_talker_text": _model(embedded=True, shared_expert_intermediate_size=32),
    "qwen4_exp_text": _model(
        indexer_n_heads=2,
        indexer_kv_heads=1,
        indexer_head_dim=256,
        indexer_budget=4,
        indexer_compress_ratio=2,
    ),
    "step3p5": Setup({"layer_types": MIXED}, {"sliding_window": 8}),
    "t5_gemma_module": _layer("T5GemmaSelf", "T5Gemma", is_decoder=False),
    "t5gemma2_decoder": _layer("T5Gemma2Self", "T5Gemma2"),
    "t5gemma2_text": _model("T5Gemma2TextEncoder", dropout_rate=0.0),
    "timesfm2_5": _layer("TimesFm2_5"),
    "voxtral_realtime_text": _layer("VoxtralRealtimeText", "VoxtralRealtime"),
    "xcodec2": _layer("Xcodec2"),
    "zamba2": Setup({"use_mem_rope": True, "layers_block_type": ["linear_attention", "hybrid"] * 3}, {"chunk_size": 4}),
    "zaya": Setup({"layer_types": ["hybrid", "hybrid_sliding"] * 3}, {"sliding_window": 8}),
}

SIZES = {
    "hidden_size": 384,
    "num_attention_heads": 4,
    "num_hidden_layers": 6,
    "max_position_embeddings": 2048,
}
YARN = {"factor": 8.0, "original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 0.7}
_LONG = {"short_factor": [1 + j / 32 for j in range(48)], "long_factor": [1 + j / 4 for j in range(48)]}


def common_variants(default: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Changes to try on every family, given its default config object."""
    yield "null_head_dim", {"head_dim": None}
    yield "top_level", {"rope_theta": 12345.0, "partial_rotary_factor": 0.5, "head_dim": 128}
    yield "legacy_yarn", {"rope_scaling": {"rope_type": "yarn", **YARN}}
    plain = {"rope_type": "default"}
    stated = {"rope_type": "default", "rope_theta": 777.0, "partial_rotary_factor": 0.5}
    parameters = getattr(default, "rope_parameters", None) or {}
    kinds = [kind for kind, entry in parameters.items() if isinstance(entry, dict)]
    nulls = {kind: None for kind, entry in parameters.items() if entry is None}
    for name, entry in {
        "plain": plain,
        "stated": stated,
        "yarn": stated | {"rope_type": "yarn", "partial_rotary_factor": 1.0} | YARN,
    }.items():
        yield f"current_{name}", {"rope_parameters": {kind: dict(entry) for kind in kinds} | nulls or entry}
    if "qk_nope_head_dim" in default.to_dict():
        yield "tail_width", {"qk_rope_head_dim": 16, "head_dim": 16}
        yield "not_interleaved", {"rope_interleave": False}


def _scaling(kind: str, **parameters: Any) -> dict[str, Any]:
    return {"rope_scaling": {"type": kind, **parameters}}


_SECTIONS = {"sections": {"rope_parameters": {"rope_type": "default", "mrope_section": [28, 18, 18]}}}
_THETAS = {"thetas": {"layer_rope_theta": [1e4, 0, 5e5, 5e5, 0, 1e4]}}
_NO_ROPE = {"listed": {"no_rope_layers": [1, 0, 0, 1, 1, 0]}, "interval": {"no_rope_layer_interval": 3}}
_UNWINDOWED = {"no_window": {"sliding_window": None, "layer_types": [FULL] * 6}}
_NEOX = {"rotary_pct": {"rotary_pct": 0.5, "rotary_emb_base": 2e4}}
_GEMMA3 = {"thetas": {"rope_theta": 2e6, "rope_local_base_freq": 3e4}}
_GEMMA4 = {
    "widths": {"head_dim": 64, "global_head_dim": 128},
    "one_width": {"head_dim": 64, "global_head_dim": 64},
}
_BERT = {"thetas": {"global_rope_theta": 2e5, "local_rope_theta": 3e4}}
_PHI3 = {
    f"{kind}_{length}": {
        "original_max_position_embeddings": length,
        "max_position_embeddings": 32768,
        **_scaling(kind, **_LONG),
    }
    for kind, length in (("longrope", 8192), ("su", 4096), ("yarn", 4096))
}
_ALPHA = {"alpha": _scaling("dynamic", alpha=1000.0, factor=1.0), "dynamic": _scaling("dynamic", factor=2.0)}

OWN_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "codegen": {"rotary_dim": {"rotary_dim": 32}},
    "cohere2_moe": {"dense_prefix": {"first_k_dense_replace": 2}},
    "deepseek_v4": {
        "widths": {"head_dim": 128, "qk_rope_head_dim": 32, "rope_theta": 2e4, "compress_rope_theta": 4e4},
        "mixed": {
            "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"] * 2,
            **_scaling("yarn", factor=16),
        },
    },
    "diffusion_gemma_text": _GEMMA4,
    "dots3_note_text": {
        "sliding": {"swa_rope_theta": 3e4, "swa_qk_rope_head_dim": 32, "swa_head_dim": 224},
        "implied_tail": {"swa_head_dim": 128, "swa_qk_nope_head_dim": 112},
    },
    "embedding_gemma2_text": _GEMMA4,
    "ernie4_5_vl_moe_text": {"sections": {"rope_parameters": {"rope_type": "default", "mrope_section": [20, 20, 24]}}},
    "exaone4": _UNWINDOWED,
    "gemma3_text": _GEMMA3,
    "gemma3n_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {"odd_width": {"head_dim": 42}},
    "gpt_neox": _NEOX,
    "gpt_neox_japanese": _NEOX,
    "gptj": {"rotary_dim": {"rotary_dim": 32}},
    "granite_swa": _THETAS,
    "granitemoe_swa": _THETAS,
    "hunyuan_v1_dense": _ALPHA,
    "hunyuan_v1_moe": _ALPHA,
    "jetmoe": {"kv_channels": {"kv_channels": 32}},
    "llama": {
        "linear": _scaling("linear", factor=4.0),
        "dynamic": _scaling("dynamic", factor=2.0),
        "dynamic_short": {"max_position_embeddings": 8192, **_scaling("dynamic", factor=2.0)},
        "llama3": _scaling("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
        "longrope": _scaling("longrope", factor=4.0, original_max_position_embeddings=512, **_LONG),
        "proportional": _scaling("proportional", partial_rotary_factor=0.3, factor=2.0),
        "yarn_defaults": _scaling("yarn", factor=4.0),
        "yarn_null_factor": _scaling("yarn", factor=None, original_max_position_embeddings=512),
        "yarn_options": _scaling("yarn", factor=4.0, beta_fast=16, beta_slow=2, truncate=False, attention_factor=0.9),
        "yarn_outer_length": {"original_max_position_embeddings": 128, **_scaling("yarn", **YARN)},
        "both_names": _scaling("dynamic", rope_type="linear", factor=2.0),
        "both_dicts": {"rope_parameters": {"rope_theta": 777.0}, **_scaling("linear", factor=2.0, rope_theta=888.0)},
    },
    "llama4_text": _NO_ROPE | {"scout": _scaling("llama3", factor=16.0, low_freq_factor=1.0, high_freq_factor=1.0)},
    "minimax_m2": {"rotary_dim": {"rotary_dim": 64}},
    "minimax_m3_vl_text": {"rotary_dim": {"rotary_dim": 64}},
    "modernbert": _BERT,
    "modernbert-decoder": _BERT,
    "molmo2_text": {"some_scaled": {"rope_scaling_layers": [1, 4], **_scaling("linear", factor=4.0)}},
    "muse_glimmer_text": _THETAS,
    "muse_spark_text": _THETAS,
    "ministral3": {"yarn": _scaling("yarn", llama_4_scaling_beta=0.1, **YARN)},
    "mistral4": {"yarn": {"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1, **YARN}}},
    "mixtral": {"yarn": {"head_dim": 96, **_scaling("yarn", **YARN)}},
    "mllama_text_model": {"crossing": {"cross_attention_layers": [1, 4]}},
    "nanochat": {"dynamic": _scaling("dynamic", factor=2.0)},
    "phi3": _PHI3,
    "phi4_multimodal": _PHI3,
    "phimoe": {
        "longrope": _scaling(
            "longrope", original_max_position_embeddings=8192, short_mscale=1.2, long_mscale=1.2, **_LONG
        )
    },
    "qwen2_5_vl_text": _SECTIONS | {"mrope": _scaling("mrope", mrope_section=[8, 28, 28])},
    "qwen2_vl_text": _SECTIONS | {"mrope": _scaling("mrope", mrope_section=[8, 28, 28])},
    "qwen3_vl_text": _SECTIONS | {"flag_is_ignored": _scaling("default", mrope_interleaved=False)},
    "smollm3": _NO_ROPE,
    "step3p5": {"lists": {"rope_theta": [1e4, 5e6] * 3, "partial_rotary_factors": [1.0, 0.5] * 3}},
    "ultrabert": {"lists": {"layer_types": MIXED, "rope_theta": [2e4, 5e6] * 3}},
}

# Keys from which transformers works out layer_types.
_PERIOD = [{"sliding_window_pattern": 3}]
_INTERVAL = [{"full_attention_interval": 3}]
PATTERN_VARIANTS: dict[str, list[dict[str, Any]]] = {
    **dict.fromkeys(("cohere2", "exaone4", "exaone_moe", "embedding_gemma2_text"), _PERIOD),
    **dict.fromkeys(("gemma3_text", "t5gemma2_decoder", "t5gemma2_text"), _PERIOD),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text"), _INTERVAL),
    **{name: [{"global_attn_every_n_layers": 5}] for name in ("afmoe", "modernbert", "modernbert-decoder")},
    "bailing_hybrid": [{"layer_group_size": 4}],
    "bamba": [{"attn_layer_indices": [2, 9]}],
    "cohere2_moe": [{"first_k_dense_replace": 3, "prefix_dense_sliding_window_pattern": 2, **_PERIOD[0]}],
    "deepseek_v4": [{"compress_ratios": [0, 0, *[4, 128] * 6, 0]}],
    "dots3_note_text": [{"use_dsa": False}, {"use_sliding_window": False}],
    "ergo": [{"global_attention_every_n_layers": 3}],
    "lfm2": [{"full_attn_idxs": [2, 5, 8]}],
    "llama4_text": [{"no_rope_layer_interval": 3}, {"attention_chunk_size": None}],
    "olmo_hybrid": [{"num_hidden_layers": 3}],
    "recurrent_gemma": [{"block_types": ["attention", "recurrent"]}],
    "ultrabert": [{"attention_windows": [0, 128] * 7}],
}

# Here transformers ignores what the config says and jax_rope does not; docs/families.md lists these.
DIFFERENT = {
    "top_level": (
        "beam cosmos3_edge_text codegen gpt_neox gptj laguna mellum mimo_v2_flash mistral4 "
        "moonshine_streaming muse_spark_text nemotron3_5_transcribe_asr_audio neomme olmo3"
    ),
    "legacy_yarn": "codegen cohere2_moe dinov3_vit dots3_note_text esm gptj",
    "current_plain": "dots3_note_text",
    "current_stated": "codegen dinov3_vit esm gptj",
    "current_yarn": "codegen dinov3_vit esm gptj",
}
