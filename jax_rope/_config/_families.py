"""The table of transformers' model types. `tools/record_families.py` checks every row by running transformers."""

from jax_rope._config import _arrangements as arrangements
from jax_rope._config import _patterns as patterns
from jax_rope._config import _remote as remote
from jax_rope._config import _rules as rules
from jax_rope._config._family import FULL, INDEXED, LINEAR, SLIDING, Family
from jax_rope._config._patterns import cycle, every

NO_HEAD_DIM: dict[str, tuple[str, ...]] = {"head_dim": ()}  # The width is hidden / heads, whatever is stated.
INTERLEAVED = Family(pairing="interleaved")
MLA = INTERLEAVED.but(
    head_dim=64,
    keys={"head_dim": ("qk_rope_head_dim",)},
    span="back",
    latent=True,
    scales_softmax=True,
)
_SHARE_OF_WHOLE_HEAD = {"partial_rotary_factor": ...}  # In a latent family, it restates qk_rope_head_dim.
SLIDING_ONLY = Family(layers={SLIDING: {}, FULL: {}}, layer_rule=rules.sliding_layers_only)
SLIDING_IF_WINDOWED = SLIDING_ONLY.but(layer_rule=rules.sliding_layers_if_windowed)
MUSE = SLIDING_ONLY.but(layer_rule=rules.nonzero_listed_thetas, pattern=patterns.every_fourth_from_the_last)
_PERIOD = ("sliding_window_pattern", "_sliding_window_pattern")
_BLOCK_TYPES: dict[str, tuple[str, ...]] = {"layer_types": ("layer_types", "layers_block_type")}
_INTERVAL = "full_attention_interval"
# These scale q by position, which qkv_options reads.
_MISTRAL_EXTRAS = {"llama_4_scaling_beta": ..., "max_position_embeddings": ...}
QWEN2_VL = Family(theta=1e6, sections=(16, 24, 24), arrange=arrangements.chunked)
QWEN3_VL = Family(theta=5e5, sections=(24, 20, 20), arrange=arrangements.interleaved)
GLM_VL = Family(partial=1.0, sections=(8, 12, 12), arrange=arrangements.chunked)
NEOX = Family(
    keys={
        "rope_theta": ("rotary_emb_base", "rope_theta"),
        "partial_rotary_factor": ("rotary_pct", "partial_rotary_factor"),
    }
)
GPT_OSS = Family(
    theta=1.5e5,
    head_dim=64,
    parameters={
        "rope_type": "yarn",
        "factor": 32,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
)
TOWER = Family(
    keys={"num_attention_heads": ("num_heads", "num_attention_heads")},
    rope_types={"axial": "default"},
    arrange=arrangements.rows_then_columns,
)


def _sizes(hidden_size: int, heads: int, length: int) -> dict[str, int]:
    return {"hidden_size": hidden_size, "num_attention_heads": heads, "max_position_embeddings": length}


def _llama3(factor: float, low: float = 1, high: float = 4, length: int = 8192) -> dict[str, object]:
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }


def _mistral_yarn(theta: float, factor: float, length: int) -> dict[str, object]:
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": length,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }


def _own(theta: float, partial: float | None = None, rope_type: str = "default") -> dict[str, object]:
    """A layer type that is configured only through its own entry in rope_parameters."""
    parameters = {"rope_type": rope_type, "rope_theta": theta, "partial_rotary_factor": partial}
    return {"theta": theta, "parameters": parameters, "own_entry": True}


def _theta(key: str, theta: float, **fields: object) -> dict[str, object]:
    """A layer type whose theta has a top-level key of its own."""
    return {"theta": theta, "keys": {"rope_theta": (key,)}, **fields}


_WIDE = {"head_dim": 512, "keys": {"head_dim": ("global_head_dim",)}}
GEMMA3 = Family(
    head_dim=256,
    layers={FULL: {"theta": 1e6}, SLIDING: _theta("rope_local_base_freq", 1e4, scaled=False)},
    pattern=every(6, key=_PERIOD),
    omitted_when_nested={"num_attention_heads": 8},
)
GEMMA4 = Family(
    head_dim=256,
    num_layers=30,
    layers={SLIDING: _own(1e4), FULL: _own(1e6, 0.25, "proportional") | _WIDE},
    pattern=every(6, key=_PERIOD, last=True),
    omitted_when_nested={"num_attention_heads": 8},
)
QWEN3_5 = QWEN3_VL.but(theta=1e4, head_dim=256, partial=0.25, sections=(11, 11, 10))

# Each key lists the model types that share a row.
_ROWS: dict[str, Family] = {
    # The whole head, half pairing.
    "arcee chameleon cohere_asr_v2_encoder deepseek_ocr2_encoder diffllama": Family(),
    "doge dots1 esmc eurobert falcon_h1 gradium_phonon_tts granite4_vision_text": Family(),
    "granite_docling_text granitemoe granitemoeshared hyperclovax jais2": Family(),
    "idefics": Family(inert={"qk_layer_norms": ...}),  # Only its cross-attention has those.
    "kyutai_speech_to_text lasr_encoder mimi ministral moshi olmo olmo2 olmoe pocket_tts": Family(),
    "pocket_tts_audio_tokenizer qwen2_moe qwen3_moe starcoder2 voxtral_realtime_text": Family(),
    "deepseek_ocr2_text unlimited_ocr_text": Family(keys=NO_HEAD_DIM, inert={"qk_rope_head_dim": 0}),
    "aria_text granite llama": Family(omitted_when_nested=_sizes(4096, 32, 2048)),
    "mistral": Family(omitted_when_nested=_sizes(4096, 32, 131072)),
    "qwen2": Family(omitted_when_nested=_sizes(4096, 32, 32768)),
    "mllama_text_model": Family(
        theta=5e5, omitted_when_nested=_sizes(4096, 32, 131072), layer_rule=rules.self_attention_layers
    ),
    "nomic_bert": remote.NOMIC_BERT,
    "jina_embeddings_v3": Family(theta=2e4),
    "gte": Family(theta=1.6e5),
    "bitnet csm csm_depth_decoder_model evolla flex_olmo": Family(theta=5e5),
    "emu3_text_model mixtral": Family(theta=1e6),
    "lfm2 lfm2_moe": Family(theta=1e6, pattern=patterns.indexed("full_attn_idxs", "conv", default=FULL)),
    "minimax": Family(
        theta=1e6,
        keys={"rotary_dim": ("rotary_dim",)},
        pattern=patterns.coded("attn_type_list", FULL, LINEAR, cycle(FULL, LINEAR)),
    ),
    "neucodec voxtral_realtime_encoder xcodec2": Family(head_dim=64),
    "timesfm2_5": Family(head_dim=80),
    "dia_decoder dia_encoder hrm_text qwen3_omni_moe_talker_code_predictor": Family(head_dim=128),
    "qwen3": Family(head_dim=128, omitted_when_nested={"num_attention_heads": 32}),
    "seed_oss": Family(head_dim=128, null_head_dim_splits=True),
    "gemma": Family(head_dim=256, omitted_when_nested={"num_attention_heads": 16}),
    "gemma2 t5_gemma_module vaultgemma": Family(head_dim=256, omitted_when_nested={"num_attention_heads": 8}),
    "muse_glimmer_assistant": Family(theta=5e5, head_dim=128),
    "molmo3_text": Family(theta=5e6, head_dim=128),
    "minicpm5_moe": Family(theta=5e6, head_dim=128, null_head_dim_splits=True),
    "hy_v3": Family(theta=11_158_840.0, head_dim=128),
    "jetmoe": Family(head_dim=128, keys={"head_dim": ("kv_channels", "head_dim")}),
    "dbrx": Family(
        keys={
            "hidden_size": ("d_model", "hidden_size"),
            "num_attention_heads": ("n_heads", "num_attention_heads"),
            "max_position_embeddings": ("max_seq_len", "max_position_embeddings"),
            "rope_theta": ("rope_theta", "attn_config.rope_theta"),
            "num_key_value_heads": ("attn_config.kv_n_heads",),
            "num_hidden_layers": ("n_layers", "num_hidden_layers"),
        }
    ),
    "nanochat": Family(arrange=arrangements.reversed_turn),
    # RoPE is optional.
    "esm": Family(switched_off=rules.needs("position_embedding_type", "rotary")),
    "falcon": Family(
        switched_off=rules.needs("alibi", False, by_default=True),
        keys={"hidden_size": ("n_embed", "hidden_size")},
    ),
    "granitemoehybrid": Family(
        switched_off=rules.needs("position_embedding_type", "rope"), keys=_BLOCK_TYPES, pattern=cycle(LINEAR)
    ),
    "olmo_hybrid": Family(switched_off=rules.null_theta, pattern=patterns.olmo_hybrid),
    "zamba2": Family(
        head_dim=rules.doubled_head,
        keys={"head_dim": ("attention_head_dim", "head_dim"), **_BLOCK_TYPES},
        pattern=patterns.zamba2,
        switched_off=rules.needs("use_mem_rope", True),
    ),
    # Scaled by default, or in a way of their own.
    "apertus apertus1p5_text": Family(theta=1.2e7, parameters=_llama3(8)),
    "cwm": Family(theta=1e6, head_dim=128, parameters=_llama3(16)),
    "higgs_audio_v2": Family(
        head_dim=128,
        null_head_dim_splits=True,
        parameters=_llama3(32, 0.125, 0.5, 1024) | {"rope_theta": 5e5},
    ),
    "gpt_oss": GPT_OSS,
    "openai_privacy_filter": GPT_OSS.but(pairing="interleaved"),
    "ministral3": Family(head_dim=128, parameters=_mistral_yarn(1e6, 16, 16384), inert=_MISTRAL_EXTRAS),
    "hunyuan_v1_dense hunyuan_v1_moe": Family(
        rope_types={"dynamic": "dynamic_or_alpha"},
        inert={"factor": 1, "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1},
    ),
    "phi3 phi4_multimodal": Family(
        partial=1.0, original_length=4096, rope_types={"su": "longrope", "yarn": "longrope"}
    ),
    "phimoe": Family(theta=1e6, rope_types={"longrope": "longrope_with_mscale"}),
    # Part of the head.
    "glm4_moe glmasr_encoder nemotron persimmon phi": Family(partial=0.5),
    "bamba": Family(partial=0.5, pattern=patterns.indexed("attn_layer_indices", LINEAR, default=LINEAR)),
    "recurrent_gemma": Family(partial=0.5, pattern=patterns.recurrent_gemma),
    "dots3_note_audio_encoder": Family(partial=0.5, keys=NO_HEAD_DIM),
    "stablelm": Family(partial=0.25),
    "nemotron3_diarization_audio": Family(partial=1.0),
    "nemotron3_5_transcribe_asr_audio": Family(partial=1.0, parameters={"partial_rotary_factor": 0.5}),
    "cohere_asr_v2_decoder": Family(partial=1.0, head_dim=128),
    "qwen3_next": Family(partial=0.25, head_dim=256, pattern=every(4, FULL, LINEAR, key=_INTERVAL)),
    "solar_open": Family(theta=1e6, partial=1.0, head_dim=128),
    "minimax_m2": Family(theta=5e6, partial=1.0, head_dim=128, keys={"rotary_dim": ("rotary_dim",)}),
    "minimax_m3_vl_text": Family(theta=5e6, partial=1.0, head_dim=128, inert={"rotary_dim": 64}),
    "gpt_neox": NEOX.but(partial=0.25),
    "gpt_neox_japanese": NEOX.but(partial=1.0),
    # Interleaved pairing.
    "blt_patcher": INTERLEAVED,
    "blt_global_transformer blt_local_decoder blt_local_encoder cohere ernie4_5_moe": INTERLEAVED.but(theta=5e5),
    "ernie4_5": INTERLEAVED.but(theta=5e5, head_dim=128, null_head_dim_splits=True),
    "helium": INTERLEAVED.but(theta=1e5, head_dim=128),
    "pe_audio_encoder pe_audio_video_encoder pe_video_encoder": INTERLEAVED.but(theta=2e4, head_dim=128),
    "glm glm4": INTERLEAVED.but(partial=0.5, head_dim=128),
    "moonshine": INTERLEAVED.but(
        partial=0.9, keys={"num_attention_heads": ("decoder_num_attention_heads", "num_attention_heads")}
    ),
    "moonshine_streaming": INTERLEAVED.but(partial=1.0, parameters={"partial_rotary_factor": 0.8}),
    "codegen gptj": INTERLEAVED.but(
        rotary_dim=64,
        keys={
            "hidden_size": ("n_embd", "hidden_size"),
            "num_attention_heads": ("n_head", "num_attention_heads"),
            "rotary_dim": ("rotary_dim",),
            "num_hidden_layers": ("n_layer", "num_hidden_layers"),
        },
    ),
    # Multi-head latent attention.
    "deepseek_v2 deepseek_v32 glm_moe_dsa hy_v4": MLA,
    "axk1 deepseek_v3 glm4_moe_lite youtu": MLA.but(interleave_key="rope_interleave"),
    "mistral4": MLA.but(
        interleave_key="rope_interleave",
        parameters=_mistral_yarn(1e4, 128, 8192),
        inert=_SHARE_OF_WHOLE_HEAD | _MISTRAL_EXTRAS,
    ),
    "axk2": MLA.but(head_dim=32),
    "minicpm3": MLA.but(head_dim=32, pairing="half"),
    "longcat_flash": MLA.but(theta=1e7),
    "bailing_hybrid": MLA.but(
        theta=6e6,
        inert=_SHARE_OF_WHOLE_HEAD,
        pattern=every(6, FULL, LINEAR, key="layer_group_size"),
        keys={**MLA.keys, "max_position_embeddings": ("model_max_length", "max_position_embeddings")},
    ),
    "dots3_note_text": MLA.but(
        theta=8e7,
        scales_softmax=False,
        inert=_SHARE_OF_WHOLE_HEAD,
        pattern=patterns.dots3,
        layers={
            INDEXED: {},
            FULL: {},
            SLIDING: {
                "theta": 5e4,
                "head_dim": rules.sliding_tail,
                "keys": {"rope_theta": ("swa_rope_theta",), "head_dim": ("swa_qk_rope_head_dim",)},
            },
        },
    ),
    # Some layers have no RoPE.
    "afmoe": SLIDING_ONLY.but(head_dim=128, pattern=every(4, key="global_attn_every_n_layers")),
    "flint": SLIDING_ONLY.but(head_dim=128, num_layers=49, pattern=patterns.flint),
    "lara_mini": SLIDING_ONLY.but(head_dim=128, pattern=cycle(LINEAR, SLIDING, LINEAR, FULL, SLIDING)),
    "kolibri1_1": SLIDING_ONLY.but(
        head_dim=128, layers={SLIDING: {}, FULL: {}, INDEXED: {}}, pattern=every(5, INDEXED)
    ),
    "cohere2": SLIDING_ONLY.but(
        pairing="interleaved",
        omitted_when_nested=_sizes(8192, 64, 8192),
        pattern=every(4, key=(*_PERIOD, "layer_switch")),
    ),
    "cohere2_moe": SLIDING_ONLY.but(
        pairing="interleaved", head_dim=128, layer_rule=rules.sliding_and_dense_layers, pattern=patterns.cohere2_moe
    ),
    "exaone4 exaone_moe": SLIDING_IF_WINDOWED.but(pattern=patterns.exaone4),
    "kolibri1": SLIDING_IF_WINDOWED.but(head_dim=128, pattern=every(5)),
    "smollm3": Family(theta=2e6, layer_rule=rules.listed_or_periodic),
    "llama4_text": INTERLEAVED.but(
        theta=5e5,
        head_dim=128,
        layer_rule=rules.listed_or_periodic,
        pattern=patterns.llama4,
        omitted_when_nested={"num_attention_heads": 40},
    ),
    "muse_glimmer_text": MUSE.but(head_dim=128, num_layers=52),
    "muse_spark_text": MUSE.but(head_dim=64, num_layers=62, parameters={"rope_theta": 5e5}),
    "beam": Family(
        head_dim=128, num_layers=52, layers={SLIDING: {}, FULL: {"optional": True}}, pattern=every(6, last=True)
    ),
    "ergo": INTERLEAVED.but(
        theta=1e6,
        layers={SLIDING: {}, FULL: {"optional": True}},
        pattern=every(4, key="global_attention_every_n_layers"),
    ),
    # Layers have different ropes.
    "granite_swa granitemoe_swa": Family(layer_rule=rules.listed_thetas, pattern=every(4, first=True)),
    "molmo2_text": Family(head_dim=128, layer_rule=rules.listed_layers_scaled),
    "gemma3_text t5gemma2_decoder t5gemma2_text": GEMMA3,
    "gemma3n_text": GEMMA3.but(num_layers=35, pattern=every(5, key=_PERIOD)),
    "gemma4_text gemma4_unified_text": GEMMA4,
    "diffusion_gemma_text": GEMMA4.but(partial=1.0),
    "embedding_gemma2_text": GEMMA4.but(
        num_layers=24,
        layers={SLIDING: _own(1e4), FULL: _own(1e6) | _WIDE},
        omitted_when_nested={"num_attention_heads": 4},
    ),
    "modernbert modernbert-decoder": Family(
        layers={FULL: _theta("global_rope_theta", 1.6e5), SLIDING: _theta("local_rope_theta", 1e4)},
        pattern=every(3, key="global_attn_every_n_layers", first=True),
        inert={"position_embedding_type": ...},
    ),
    "olmo3": Family(theta=5e5, layers={FULL: {}, SLIDING: {"scaled": False}}, pattern=every(4)),
    "step3p5": Family(
        partial=1.0,
        head_dim=128,
        keys={
            "partial_rotary_factor": ("partial_rotary_factors",),
            "num_key_value_heads": ("num_attention_groups", "num_key_value_heads"),
        },
        pattern=cycle(FULL),
        inert={"yarn_only_types": [FULL]},
        layers={FULL: {}, SLIDING: {"scaled": False}},
    ),
    "ultrabert": Family(
        layers={FULL: {"parameters": {"rope_theta": 2.56e6}}, SLIDING: {}},
        pattern=patterns.coded("attention_windows", SLIDING, FULL, every(3)),
    ),
    "dory": Family(head_dim=256, layers={FULL: _own(1e7) | {"theta": 1e4}, SLIDING: _own(1e4)}, pattern=every(4)),
    "laguna": Family(partial=1.0, head_dim=128, layers={FULL: _own(5e5, 0.5), SLIDING: _own(1e4)}, pattern=cycle(FULL)),
    "mellum": Family(partial=1.0, head_dim=128, layers={FULL: _own(5e5), SLIDING: _own(1e4)}, pattern=cycle(FULL)),
    "mimo_v2_flash": Family(
        partial=0.334,
        head_dim=192,
        layers={FULL: {"theta": 5e6, "own_entry": True}, SLIDING: _theta("swa_rope_theta", 1e4, own_entry=True)},
        pattern=patterns.coded("hybrid_layer_pattern", SLIDING, FULL, patterns.mimo),
    ),
    "lfm3": Family(
        theta=1e6,
        head_dim=128,
        layers={FULL: _own(1e6, 0.5, "proportional"), SLIDING: _own(1e4) | {"theta": 1e6}},
        pattern=patterns.lfm3,
    ),
    "liquid_codec_decoder": Family(
        theta=1e6,
        head_dim=64,
        num_layers=8,
        layers={SLIDING: _own(1e6)},
        pattern=patterns.between_convolutions(SLIDING),
    ),
    "liquid_codec_encoder": Family(
        theta=1e6, head_dim=64, num_layers=8, layers={FULL: _own(1e6)}, pattern=patterns.between_convolutions(FULL)
    ),
    "zaya": Family(
        partial=1.0,
        head_dim=128,
        layers={"hybrid": _own(5e6, 0.5), "hybrid_sliding": _own(1e4, 0.5)},
        pattern=cycle("hybrid"),
    ),
    "deepseek_v4": INTERLEAVED.but(
        partial=0.125,
        head_dim=512,
        span="back",
        keys={"rotary_dim": ("qk_rope_head_dim",)},
        layers={
            "main": {"scaled": False},
            "compress": _theta("compress_rope_theta", 1.6e5, rope_types={"yarn": "unit_yarn"}),
        },
        pattern=patterns.deepseek_v4,
        layer_aliases={
            SLIDING: "main",
            "compressed_sparse_attention": "compress",
            "heavily_compressed_attention": "compress",
        },
    ),
    # Several position axes.
    "qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text": QWEN2_VL,
    "qwen2_5_omni_talker": QWEN2_VL.but(head_dim=128),
    "paddleocr_vl_text": QWEN2_VL.but(theta=5e5, head_dim=128, null_head_dim_splits=True),
    "glm4v_text glm_ocr_text": GLM_VL.but(pairing="interleaved"),
    "glm_image_text": GLM_VL,
    "glm4v_moe_text": GLM_VL.but(partial=0.5),
    "qwen3_vl_text": QWEN3_VL.but(head_dim=128),
    "qwen3_vl_moe_text": QWEN3_VL,
    "qwen3_omni_moe_text": QWEN3_VL.but(theta=1e6),
    "qwen3_omni_moe_talker_text": QWEN3_VL.but(theta=1e4),
    "cosmos3_edge_text": QWEN3_VL.but(theta=1e8, head_dim=128),
    "qwen3_5_moe_text qwen3_5_text": QWEN3_5.but(pattern=every(4, FULL, LINEAR, key=_INTERVAL)),
    "qwen4_exp_text qwen4_moe_text qwen4_text": QWEN3_5.but(
        partial=1.0, pattern=every(4, INDEXED, LINEAR, key=_INTERVAL)
    ),
    "hy_v4_vl_text": MLA.but(sections=(12, 10, 10), arrange=arrangements.interleaved),
    "ernie4_5_vl_moe_text": INTERLEAVED.but(
        theta=5e5, sections=(22, 22, 20), arrange=arrangements.height_and_width_then_time
    ),
    "neomme": Family(
        partial=1.0,
        head_dim=64,
        arrange=arrangements.alternating,
        num_layers=17,
        pattern=every(6, last=True),
        layers={FULL: {"theta": 1e6, "partial": 0.25}, SLIDING: {}},
    ),
    # Vision towers.
    "ernie4_5_vl_moe_vision glm4v_moe_vision glm4v_vision glm_ocr_vision qwen2_5_omni_vision_encoder": TOWER,
    "qwen2_5_vl_vision qwen3_5_moe_vision qwen3_5_vision qwen3_omni_moe_vision_encoder": TOWER,
    "qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision": TOWER,
    "qwen2_vl_vision": TOWER.but(
        keys={**TOWER.keys, "hidden_size": ("embed_dim",)},
        omitted_when_nested={"embed_dim": 1280, "num_heads": 16},
    ),
    "pixtral": TOWER.but(arrange=arrangements.even_rows_then_odd_columns),
    "kimi_k25_vision": TOWER.but(arrange=arrangements.column_and_row_in_turn),
    "gemma4_vision": TOWER.but(theta=100.0, head_dim=64, arrange=arrangements.column_block_then_row_block),
    "llama4_vision_model": TOWER.but(pairing="interleaved", keys=NO_HEAD_DIM, arrange=arrangements.columns_then_rows),
    "dinov3_vit": TOWER.but(theta=100.0, keys=NO_HEAD_DIM, arrange=arrangements.rows_then_columns_in_turns),
}

FAMILIES = {name: family for names, family in _ROWS.items() for name in names.split()}

# For a model type that is not in the table, once the caller has stated its pairing.
UNLISTED = Family(
    partial=1.0,
    rope_types={"dynamic": "dynamic_or_alpha"},
    keys={
        **NEOX.keys,
        "head_dim": ("head_dim", "kv_channels"),
        "hidden_size": ("hidden_size", "n_embd", "d_model", "embed_dim"),
        "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
        "rotary_dim": ("rotary_dim",),
    },
)
UNLISTED_LATENT = MLA.but(keys={**UNLISTED.keys, **MLA.keys})

NOT_A_ROTATION = (
    'it gives the two channels of a pair different angles. Pass its cos and sin to apply_rope_tables(per="channel")'
)

REFUSED = {
    "hunyuan_vl": NOT_A_ROTATION,
    "hunyuan_vl_text": NOT_A_ROTATION,
    "vjepa2": NOT_A_ROTATION,
    "mistral_large4_text": "its frequencies are learned. Pass the checkpoint's to the op as inv_freq=",
    "qwen2_5_omni_dit": 'only its first head turns. Apply Rope(head_dim, pairing="interleaved") to it',
}
