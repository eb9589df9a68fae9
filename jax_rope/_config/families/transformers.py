"""transformers' model types. `tools/record_families.py` and `record_steps.py` check every row by running them."""

import functools

from jax_rope._base.checks import static_integer, static_positive
from jax_rope._config import schedules
from jax_rope._config.families import axes, layers, positions, steps
from jax_rope._config.families.layers import cycle, every, needs
from jax_rope._config.family import FULL, INDEXED, LINEAR, SLIDING, Family, Refusal, Step, by_name
from jax_rope._config.keys import Config, Json, count
from jax_rope._specs.norms import LayerNorm, RMSNorm
from jax_rope.scaling import Dynamic, Schedule


def _sizes(hidden_size: int, heads: int, length: int) -> Json:
    return {"hidden_size": hidden_size, "num_attention_heads": heads, "max_position_embeddings": length}


def _scaled(rope_type: str, factor: float, length: int, **parameters: object) -> Json:
    return {"rope_type": rope_type, "factor": factor, "original_max_position_embeddings": length, **parameters}


def _own(theta: float, partial: float | None = None, rope_type: str = "default") -> dict[str, object]:
    """A layer type that is configured only through its own entry in rope_parameters."""
    parameters = {"rope_type": rope_type, "rope_theta": theta, "partial_rotary_factor": partial}
    return {"theta": theta, "parameters": parameters, "own_entry": True}


def _theta(key: str, theta: float, **fields: object) -> dict[str, object]:
    """A layer type whose theta has a top-level key of its own."""
    return {"theta": theta, "keys": {"rope_theta": (key,)}, **fields}


def _zamba2_head(config: Config) -> int:
    """Zamba2 attends over the hidden state joined with the embeddings."""
    return 2 * config.require("hidden_size", count) // config.require("num_attention_heads", count)


def _dots3_sliding_tail(config: Config) -> int:
    return config.read("swa_head_dim", count, 256) - config.read("swa_qk_nope_head_dim", static_integer, 192)


def _nomic_scaling(config: Config) -> Schedule | None:
    if "rotary_emb_scale_base" in config:
        raise ValueError(
            "the config's rotary_emb_scale_base (xPos) scales q and k apart by position, which a Rope cannot "
            "state; put those scales into the tables of apply_rope_tables"
        )
    factor = config.read("rotary_scaling_factor", static_positive, None)
    return Dynamic(factor, config.read("max_trained_positions", count, 2048)) if factor else None


NEOX_KEYS = {
    "rope_theta": ("rotary_emb_base", "rope_theta"),
    "partial_rotary_factor": ("rotary_pct", "partial_rotary_factor"),
}
_NO_HEAD_DIM: dict[str, tuple[str, ...]] = {"head_dim": ()}  # The width is hidden / heads, whatever is stated.
_ROTARY_DIM = {"rotary_dim": ("rotary_dim",)}
_BLOCK_TYPES = {"layer_types": ("layer_types", "layers_block_type")}
_PERIOD = ("sliding_window_pattern", "_sliding_window_pattern")
_SLIDING_HEADS = ("num_sliding_attention_heads", "attention_other_setting.num_attention_heads", "num_attention_heads")
_MIMO_KEYS = {"rope_theta": ("swa_rope_theta",), "head_dim": ("swa_head_dim", "head_dim")}
_WIDE = {"head_dim": 512, "keys": {"head_dim": ("global_head_dim",)}}
_SHARE_OF_WHOLE_HEAD = {"partial_rotary_factor": ...}  # In a latent family, it restates qk_rope_head_dim.
_LLAMA3 = functools.partial(_scaled, "llama3", length=8192, low_freq_factor=1, high_freq_factor=4)
_MISTRAL_YARN = functools.partial(_scaled, "yarn", mscale=1, mscale_all_dim=1, llama_4_scaling_beta=0.1)
_MUSE_STEP = Step(norm=RMSNorm(eps=1e-5), weight=None)

UNGROUPED = Family(keys={"num_key_value_heads": ()}, harmless={"num_key_value_heads": ...})  # K is always H.
INTERLEAVED = Family(pairing="interleaved")
MLA = INTERLEAVED.but(
    head_dim=64, keys={"head_dim": ("qk_rope_head_dim",)}, span="back", latent=True, scales_softmax=True, step=None
)
SLIDING_ONLY = Family(layers={SLIDING: {}, FULL: {}}, layer_rule=layers.sliding_layers_only)
SLIDING_IF_WINDOWED = SLIDING_ONLY.but(layer_rule=layers.sliding_layers_if_windowed)
MUSE = SLIDING_ONLY.but(layer_rule=layers.nonzero_listed_thetas, pattern=layers.every_fourth_from_the_last)
DEEPSEEK_OCR = Family(keys=_NO_HEAD_DIM, harmless={"qk_rope_head_dim": 0})
GPT_OSS = Family(theta=1.5e5, head_dim=64, parameters=_scaled("yarn", 32, 4096, truncate=False))
PHI3 = Family(partial=1.0, original_length=4096, rope_types={"su": schedules.longrope, "yarn": schedules.longrope})
GRANITE_SWA = Family(layer_rule=layers.listed_thetas, pattern=every(4, first=True))
GEMMA = Family(head_dim=256, kv_heads=4, nested_defaults={"num_attention_heads": 8})
GEMMA3 = GEMMA.but(
    layers={FULL: {"theta": 1e6}, SLIDING: _theta("rope_local_base_freq", 1e4, scaled=False)},
    pattern=every(6, key=_PERIOD),
    step=steps.GEMMA3,
)
GEMMA4 = GEMMA.but(
    num_layers=30,
    layers={SLIDING: _own(1e4), FULL: _own(1e6, 0.25, "proportional") | _WIDE},
    pattern=every(6, key=_PERIOD, last=True),
)
MELLUM = Family(partial=1.0, head_dim=128, pattern=cycle(FULL))
LIQUID_CODEC = Family(theta=1e6, head_dim=64, kv_heads=2, num_layers=8, step=steps.LFM2)
QWEN2_VL = Family(theta=1e6, sections=(16, 24, 24), arrange=axes.chunked)
QWEN3_VL = Family(theta=5e5, sections=(24, 20, 20), arrange=axes.interleaved, step=steps.QWEN3)
QWEN3_NEXT = Family(
    partial=0.25,
    head_dim=256,
    kv_heads=2,
    pattern=every(4, FULL, LINEAR, key="full_attention_interval"),
    step=steps.GEMMA3.but(gate=True),
)
QWEN3_5 = QWEN3_NEXT.but(sections=(11, 11, 10), arrange=axes.interleaved)
GLM_VL = Family(partial=1.0, sections=(8, 12, 12), arrange=axes.chunked)
TOWER = Family(
    keys={"num_attention_heads": ("num_heads", "num_attention_heads")},
    rope_types={"axial": schedules.unscaled},
    arrange=axes.rows_then_columns,
    step=None,
)

_ROWS = {
    # The whole head, half pairing, and no norm.
    "arcee diffllama eurobert gradium_phonon_tts granite4_vision_text granitemoe granitemoeshared hyperclovax jais2 "
    "kyutai_speech_to_text moshi pocket_tts": Family(),
    "aria_text granite llama": Family(nested_defaults=_sizes(4096, 32, 2048)),
    "mistral": Family(kv_heads=8, nested_defaults=_sizes(4096, 32, 131072)),
    "qwen2": Family(kv_heads=32, nested_defaults=_sizes(4096, 32, 32768)),
    "starcoder2": Family(kv_heads=2),
    "granite_docling_text": Family(kv_heads=4),
    "mimi ministral pocket_tts_audio_tokenizer voxtral_realtime_text": Family(kv_heads=8),
    "qwen2_moe": Family(kv_heads=16),
    "deepseek_ocr2_encoder": Family(kv_heads=32),
    "deepseek_ocr2_text": DEEPSEEK_OCR,
    "unlimited_ocr_text": DEEPSEEK_OCR.but(kv_heads=10),
    "csm_depth_decoder_model": Family(theta=5e5, kv_heads=2),
    "bitnet": Family(theta=5e5, kv_heads=5),
    "csm evolla": Family(theta=5e5, kv_heads=8),
    "emu3_text_model mixtral": Family(theta=1e6, kv_heads=8),
    "dia_decoder": Family(head_dim=128, kv_heads=4),
    "dia_encoder": Family(head_dim=128, kv_heads=16),
    "seed_oss": Family(head_dim=128, kv_heads=8, null_head_dim_splits=True),
    "minicpm5_moe": Family(theta=5e6, head_dim=128, kv_heads=2, null_head_dim_splits=True, step=Step(gate=True)),
    "gemma": GEMMA.but(kv_heads=16, nested_defaults={"num_attention_heads": 16}),
    "gemma2 t5_gemma_module vaultgemma": GEMMA,
    "lasr_encoder": UNGROUPED,
    "idefics": UNGROUPED.but(harmless={"qk_layer_norms": ...}),  # Only its cross-attention has those.
    "jina_embeddings_v3": UNGROUPED.but(theta=2e4),
    "gte": UNGROUPED.but(theta=1.6e5),
    "voxtral_realtime_encoder": UNGROUPED.but(head_dim=64),
    "hrm_text": UNGROUPED.but(head_dim=128),
    "nomic_bert": UNGROUPED.but(  # The second spellings, and the keys that start with rotary, are in Nomic's own files.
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
    ),
    # The same with a norm.
    "doge": Family(step=steps.QWEN3),
    "dots1": Family(kv_heads=32, step=steps.QWEN3),
    "qwen3": Family(head_dim=128, kv_heads=32, nested_defaults={"num_attention_heads": 32}, step=steps.QWEN3),
    "qwen3_moe": Family(kv_heads=4, step=steps.QWEN3),
    "qwen3_omni_moe_talker_code_predictor": Family(head_dim=128, kv_heads=8, step=steps.QWEN3),
    "molmo3_text": Family(theta=5e6, head_dim=128, kv_heads=8, step=steps.QWEN3.but(steps.norm_by_name)),
    "muse_glimmer_assistant": Family(theta=5e5, head_dim=128, kv_heads=8, step=steps.EXAONE4),
    "hy_v3": Family(theta=11_158_840.0, head_dim=128, kv_heads=8, step=steps.EXAONE4),
    "cohere_asr_v2_encoder": UNGROUPED.but(step=Step(norm=RMSNorm(eps=2.44140625e-10))),
    "olmo2": Family(step=steps.OLMO2),
    "olmoe": Family(step=steps.OLMO2.but(steps.refused_with("clip_qkv", steps.CLIPPED_AFTER_NORM))),
    "flex_olmo": Family(theta=5e5, step=steps.MINIMAX_M2),
    "chameleon": Family(kv_heads=32, step=steps.PHI.but(weight="each_head", eps_key=())),
    "esmc": UNGROUPED.but(step=Step(norm=LayerNorm(eps=1e-5, over="all_heads"), weight="each_head", eps_key=())),
    "nanochat": Family(arrange=axes.reversed_turn, step=Step(norm=RMSNorm(eps=1e-6, after_rope=True), weight=None)),
    # The same with a step that the ops cannot do, or not with every config.
    "olmo": Family(step=Step().but(steps.refused_with("clip_qkv", steps.CLIPPED))),
    "falcon_h1": Family(kv_heads=8, step=Step().but(steps.unmultiplied("key_multiplier", "k's weight and bias by it"))),
    "neucodec xcodec2": Family(
        head_dim=64,
        step=Refusal("turns by the head's index", 'Pass q and k, as [B, S, H, D], to apply_rope(layout="bhsd")'),
    ),
    "timesfm2_5": Family(head_dim=80, step=steps.LEARNED_ON_Q),
    "jetmoe": Family(
        head_dim=128, keys={"head_dim": ("kv_channels", "head_dim")}, step=Refusal("gets q from several experts")
    ),
    "dbrx": Family(
        kv_heads=1,
        keys={
            "hidden_size": ("d_model", "hidden_size"),
            "num_attention_heads": ("n_heads", "num_attention_heads"),
            "max_position_embeddings": ("max_seq_len", "max_position_embeddings"),
            "rope_theta": ("rope_theta", "attn_config.rope_theta"),
            "num_key_value_heads": ("attn_config.kv_n_heads",),
            "num_hidden_layers": ("n_layers", "num_hidden_layers"),
        },
        step=Step().but(steps.refused_with("attn_config.clip_qkv", steps.CLIPPED)),
    ),
    # RoPE is optional.
    "esm": UNGROUPED.but(
        switched_off=needs("position_embedding_type", "rotary"), step=Step().but(steps.softmax_scale_on_q)
    ),
    "falcon": UNGROUPED.but(
        switched_off=needs("alibi", False, by_default=True),
        keys={"hidden_size": ("n_embed", "hidden_size")},
        harmless={"rotary_base": 5000042},
        step=Step().but(steps.falcon_heads),
    ),
    "granitemoehybrid": Family(
        switched_off=needs("position_embedding_type", "rope"), keys=_BLOCK_TYPES, pattern=cycle(LINEAR)
    ),
    "olmo_hybrid": Family(switched_off=layers.null_theta, pattern=layers.olmo_hybrid, step=steps.MINIMAX_M2),
    "zamba2": Family(
        head_dim=_zamba2_head,
        keys={"head_dim": ("attention_head_dim", "head_dim"), **_BLOCK_TYPES},
        pattern=layers.zamba2,
        switched_off=needs("use_mem_rope", True),
        step=Step().but(
            steps.refused_with("use_shared_attention_adapter", Refusal("adds low-rank terms to q, k and v"))
        ),
    ),
    # Scaled by default, or in a way of their own.
    "apertus apertus1p5_text": Family(theta=1.2e7, parameters=_LLAMA3(8), step=steps.EXAONE4),
    "cwm": Family(theta=1e6, head_dim=128, kv_heads=8, parameters=_LLAMA3(16)),
    "higgs_audio_v2": Family(
        head_dim=128,
        kv_heads=8,
        null_head_dim_splits=True,
        parameters=_LLAMA3(32, length=1024, low_freq_factor=0.125, high_freq_factor=0.5, rope_theta=5e5),
    ),
    "gpt_oss": GPT_OSS.but(kv_heads=8),
    "openai_privacy_filter": GPT_OSS.but(
        pairing="interleaved", kv_heads=2, step=Step().but(steps.softmax_scale_on_both)
    ),
    "ministral3": Family(
        head_dim=128,
        kv_heads=8,
        parameters=_MISTRAL_YARN(16, 16384, rope_theta=1e6),
        harmless={"max_position_embeddings": ...},
        step=Step().but(steps.ministral3),
    ),
    "hunyuan_v1_dense hunyuan_v1_moe": Family(
        rope_types={"dynamic": schedules.dynamic_or_alpha},
        harmless={"factor": 1, "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1},
        step=Step(norm=RMSNorm(eps=1e-5, after_rope=True)),
    ),
    "phi3": PHI3,
    "phi4_multimodal": PHI3.but(kv_heads=8),
    "phimoe": Family(theta=1e6, kv_heads=8, rope_types={"longrope": schedules.longrope_with_mscale}),
    # Part of the head.
    "glmasr_encoder nemotron": Family(partial=0.5),
    "glm4_moe": Family(partial=0.5, kv_heads=8, step=steps.EXAONE4.but(steps.norm_if("use_qk_norm", False))),
    "persimmon": UNGROUPED.but(partial=0.5, step=steps.PHI.but(steps.norm_if("qk_layernorm", True))),
    "phi": Family(partial=0.5, step=steps.PHI.but(steps.norm_if("qk_layernorm", False))),
    "dots3_note_audio_encoder": UNGROUPED.but(partial=0.5, keys=_NO_HEAD_DIM),
    "stablelm": Family(partial=0.25, kv_heads=32, step=steps.COHERE.but(steps.norm_if("qk_layernorm", False))),
    "nemotron3_diarization_audio": Family(partial=1.0),
    "nemotron3_5_transcribe_asr_audio": Family(
        partial=1.0, parameters={"partial_rotary_factor": 0.5}, step=steps.PHI.but(eps_key=())
    ),
    "cohere_asr_v2_decoder": Family(partial=1.0, head_dim=128, kv_heads=4, step=Step(norm=RMSNorm(eps=2.44140625e-10))),
    "solar_open": Family(theta=1e6, partial=1.0, head_dim=128, kv_heads=8),
    "minimax_m2": Family(theta=5e6, partial=1.0, head_dim=128, kv_heads=8, keys=_ROTARY_DIM, step=steps.MINIMAX_M2),
    "minimax_m3_vl_text": Family(
        theta=5e6, partial=1.0, head_dim=128, kv_heads=4, harmless={"rotary_dim": 64}, step=steps.GEMMA3
    ),
    "gpt_neox": UNGROUPED.but(partial=0.25, keys=NEOX_KEYS),
    "gpt_neox_japanese": UNGROUPED.but(partial=1.0, keys=NEOX_KEYS),
    # Interleaved pairing.
    "blt_patcher": INTERLEAVED,
    "blt_global_transformer blt_local_decoder blt_local_encoder": INTERLEAVED.but(theta=5e5),
    "cohere": INTERLEAVED.but(theta=5e5, step=steps.COHERE.but(steps.norm_if("use_qk_norm", False))),
    "ernie4_5": INTERLEAVED.but(theta=5e5, head_dim=128, kv_heads=2, null_head_dim_splits=True),
    "ernie4_5_moe": INTERLEAVED.but(theta=5e5, kv_heads=4),
    "helium": INTERLEAVED.but(theta=1e5, head_dim=128, kv_heads=20),
    "pe_audio_encoder pe_audio_video_encoder pe_video_encoder": INTERLEAVED.but(
        theta=2e4, head_dim=128, step=steps.EXAONE4
    ),
    "glm glm4": INTERLEAVED.but(partial=0.5, head_dim=128, kv_heads=2),
    "moonshine": INTERLEAVED.but(
        partial=0.9, keys={"num_attention_heads": ("decoder_num_attention_heads", "num_attention_heads")}, step=None
    ),
    "moonshine_streaming": INTERLEAVED.but(partial=1.0, parameters={"partial_rotary_factor": 0.8}, step=None),
    "codegen gptj": UNGROUPED.but(
        pairing="interleaved",
        rotary_dim=64,
        keys={
            "hidden_size": ("n_embd", "hidden_size"),
            "num_attention_heads": ("n_head", "num_attention_heads"),
            "num_hidden_layers": ("n_layer", "num_hidden_layers"),
            **_ROTARY_DIM,
        },
    ),
    # Multi-head latent attention.
    "deepseek_v2 deepseek_v32 glm_moe_dsa hy_v4": MLA,
    "axk1 deepseek_v3 glm4_moe_lite youtu": MLA.but(interleave_key="rope_interleave"),
    "mistral4": MLA.but(
        interleave_key="rope_interleave",
        parameters=_MISTRAL_YARN(128, 8192, rope_theta=1e4),
        harmless={"max_position_embeddings": ..., **_SHARE_OF_WHOLE_HEAD},
    ),
    "axk2": MLA.but(head_dim=32),
    "minicpm3": MLA.but(head_dim=32, pairing="half"),
    "longcat_flash": MLA.but(theta=1e7),
    "bailing_hybrid": MLA.but(
        theta=6e6,
        harmless=_SHARE_OF_WHOLE_HEAD,
        pattern=every(6, FULL, LINEAR, key="layer_group_size"),
        keys={"max_position_embeddings": ("model_max_length", "max_position_embeddings")},
    ),
    "dots3_note_text": MLA.but(
        theta=8e7,
        scales_softmax=False,
        harmless=_SHARE_OF_WHOLE_HEAD,
        pattern=layers.dots3,
        layers={
            INDEXED: {},
            FULL: {},
            SLIDING: {
                "theta": 5e4,
                "head_dim": _dots3_sliding_tail,
                "keys": {"rope_theta": ("swa_rope_theta",), "head_dim": ("swa_qk_rope_head_dim",)},
            },
        },
    ),
    # Some layers have no RoPE, or no attention.
    "qwen3_next": QWEN3_NEXT,
    "bamba": Family(partial=0.5, kv_heads=8, pattern=layers.indexed("attn_layer_indices", LINEAR, default=LINEAR)),
    "recurrent_gemma": Family(partial=0.5, pattern=layers.recurrent_gemma),
    "lfm2 lfm2_moe": Family(
        theta=1e6, kv_heads=8, pattern=layers.indexed("full_attn_idxs", "conv", default=FULL), step=steps.LFM2
    ),
    "minimax": Family(
        theta=1e6,
        kv_heads=8,
        keys=_ROTARY_DIM,
        pattern=layers.coded("attn_type_list", FULL, LINEAR, cycle(FULL, LINEAR)),
    ),
    "mllama_text_model": Family(
        theta=5e5,
        kv_heads=8,
        nested_defaults=_sizes(4096, 32, 131072),
        layer_rule=layers.self_attention_layers,
        step=Step().but(steps.self_attention),
    ),
    "afmoe": SLIDING_ONLY.but(head_dim=128, pattern=every(4, key="global_attn_every_n_layers"), step=steps.EXAONE4),
    "flint": SLIDING_ONLY.but(
        head_dim=128,
        kv_heads=4,
        num_layers=49,
        pattern=cycle(SLIDING, FULL, SLIDING, SLIDING, first=FULL, last=FULL),
        step=steps.QWEN3,
    ),
    "lara_mini": SLIDING_ONLY.but(
        head_dim=128, kv_heads=4, pattern=cycle(LINEAR, SLIDING, LINEAR, FULL, SLIDING), step=steps.QWEN3
    ),
    "kolibri1": SLIDING_IF_WINDOWED.but(head_dim=128, kv_heads=4, pattern=every(5), step=steps.QWEN3),
    "kolibri1_1": SLIDING_ONLY.but(
        head_dim=128,
        kv_heads=4,
        layers={
            SLIDING: {},
            FULL: {},
            INDEXED: {"step": Refusal("quantises or borrows k and v in its indexed layers")},
        },
        pattern=every(5, INDEXED),
        step=steps.QWEN3,
    ),
    "cohere2": SLIDING_ONLY.but(
        pairing="interleaved", nested_defaults=_sizes(8192, 64, 8192), pattern=every(4, key=(*_PERIOD, "layer_switch"))
    ),
    "cohere2_moe": SLIDING_ONLY.but(
        pairing="interleaved", head_dim=128, layer_rule=layers.sliding_and_dense_layers, pattern=layers.cohere2_moe
    ),
    "exaone4 exaone_moe": SLIDING_IF_WINDOWED.but(kv_heads=32, pattern=layers.exaone4, step=steps.EXAONE4),
    "smollm3": Family(theta=2e6, kv_heads=4, layer_rule=layers.listed_or_periodic),
    "llama4_text": INTERLEAVED.but(
        theta=5e5,
        head_dim=128,
        kv_heads=8,
        layer_rule=layers.listed_or_periodic,
        pattern=layers.llama4,
        nested_defaults={"num_attention_heads": 40},
        harmless={"nope_layer_interval": 4},
        step=Step(norm=RMSNorm(eps=1e-5, after_rope=True), weight=None).but(
            steps.norm_if("use_qk_norm", True), steps.llama4
        ),
    ),
    "muse_glimmer_text": MUSE.but(
        head_dim=128, kv_heads=2, num_layers=52, step=_MUSE_STEP.but(steps.multiplied_q("qk_scale_factor", 3.87))
    ),
    "muse_spark_text": MUSE.but(
        head_dim=64,
        kv_heads=16,
        num_layers=62,
        parameters={"rope_theta": 5e5},
        step=_MUSE_STEP.but(steps.multiplied_q("qk_scale_factor", 5.4730064863875)),
    ),
    "beam": Family(
        head_dim=128,
        kv_heads=8,
        num_layers=52,
        layers={SLIDING: {}, FULL: {"optional": True}},
        pattern=every(6, last=True),
        step=steps.QWEN3.but(steps.beam),
    ),
    "ergo": INTERLEAVED.but(
        theta=1e6,
        kv_heads=8,
        layers={SLIDING: {}, FULL: {"optional": True}},
        pattern=every(4, key="global_attention_every_n_layers"),
        step=Step(norm=RMSNorm(eps=1e-12)).but(
            steps.unmultiplied("global_attention_scale", "both norms' weights by its root", kind=FULL)
        ),
    ),
    # Layers have different ropes.
    "granite_swa": GRANITE_SWA.but(kv_heads=4),
    "granitemoe_swa": GRANITE_SWA,
    "molmo2_text": Family(
        head_dim=128, kv_heads=8, layer_rule=layers.listed_layers_scaled, step=steps.QWEN3.but(steps.norm_by_name)
    ),
    "gemma3_text t5gemma2_decoder t5gemma2_text": GEMMA3,
    "gemma3n_text": GEMMA3.but(
        kv_heads=2, num_layers=35, pattern=every(5, key=_PERIOD), step=steps.GEMMA4.but(steps.last_layers_borrow(15))
    ),
    "gemma4_text gemma4_unified_text": GEMMA4.but(
        step=steps.GEMMA4.but(steps.last_layers_borrow(0), steps.global_heads(switch="attention_k_eq_v"))
    ),
    "diffusion_gemma_text": GEMMA4.but(partial=1.0, step=steps.GEMMA4.but(steps.global_heads())),
    "embedding_gemma2_text": GEMMA4.but(
        kv_heads=2,
        num_layers=24,
        layers={SLIDING: _own(1e4), FULL: _own(1e6) | _WIDE},
        nested_defaults={"num_attention_heads": 4},
        step=steps.GEMMA4.but(steps.global_heads(1)),
    ),
    "modernbert modernbert-decoder": UNGROUPED.but(
        layers={FULL: _theta("global_rope_theta", 1.6e5), SLIDING: _theta("local_rope_theta", 1e4)},
        pattern=every(3, key="global_attn_every_n_layers", first=True),
        harmless={"position_embedding_type": ...},
    ),
    "olmo3": Family(theta=5e5, layers={FULL: {}, SLIDING: {"scaled": False}}, pattern=every(4), step=steps.OLMO2),
    "step3p5": Family(
        partial=1.0,
        head_dim=128,
        kv_heads=8,
        keys={
            "partial_rotary_factor": ("partial_rotary_factors",),
            "num_key_value_heads": ("num_attention_groups", "num_key_value_heads"),
        },
        pattern=cycle(FULL),
        harmless={"yarn_only_types": [FULL]},
        layers={FULL: {}, SLIDING: {"scaled": False, "keys": {"num_attention_heads": _SLIDING_HEADS}}},
        step=Step(norm=RMSNorm(eps=1e-5, weight_offset=1.0)),
    ),
    "ultrabert": Family(
        layers={FULL: {"parameters": {"rope_theta": 2.56e6}}, SLIDING: {}},
        pattern=layers.coded("attention_windows", SLIDING, FULL, every(3)),
    ),
    "dory": Family(
        head_dim=256,
        layers={FULL: _own(1e7) | {"theta": 1e4}, SLIDING: _own(1e4)},
        pattern=every(4),
        step=steps.LEARNED_ON_Q,
    ),
    "laguna": MELLUM.but(
        kv_heads=8, layers={FULL: _own(5e5, 0.5), SLIDING: _own(1e4)}, step=steps.QWEN3.but(steps.listed_heads)
    ),
    "mellum": MELLUM.but(kv_heads=4, layers={FULL: _own(5e5), SLIDING: _own(1e4)}, step=steps.QWEN3),
    "mimo_v2_flash": Family(
        partial=0.334,
        head_dim=192,
        kv_heads=4,
        layers={
            FULL: {"theta": 5e6, "own_entry": True},
            SLIDING: {"theta": 1e4, "own_entry": True, "keys": _MIMO_KEYS},
        },
        pattern=layers.coded("hybrid_layer_pattern", SLIDING, FULL, cycle(*[SLIDING] * 5, FULL, first=FULL)),
        step=Step().but(
            steps.unmultiplied("attention_value_scale", "v's weight and bias by it", 0.707),
            steps.doubled_sliding_kv_heads,
        ),
    ),
    "lfm3": Family(
        theta=1e6,
        head_dim=128,
        kv_heads=4,
        layers={FULL: _own(1e6, 0.5, "proportional"), SLIDING: _own(1e4) | {"theta": 1e6}},
        pattern=cycle(SLIDING, "conv", FULL, "conv", first="conv"),
        step=steps.LFM2,
    ),
    "liquid_codec_decoder": LIQUID_CODEC.but(
        layers={SLIDING: _own(1e6)}, pattern=cycle(SLIDING, "conv", first="conv", last="conv")
    ),
    "liquid_codec_encoder": LIQUID_CODEC.but(
        layers={FULL: _own(1e6)}, pattern=cycle(FULL, "conv", first="conv", last="conv")
    ),
    "zaya": Family(
        partial=1.0,
        head_dim=128,
        layers={"hybrid": _own(5e6, 0.5), "hybrid_sliding": _own(1e4, 0.5)},
        pattern=cycle("hybrid"),
        step=Refusal("convolves q and k"),
    ),
    "deepseek_v4": INTERLEAVED.but(
        partial=0.125,
        head_dim=512,
        span="back",
        keys={"rotary_dim": ("qk_rope_head_dim",)},
        layers={
            "main": {"scaled": False},
            "compress": _theta("compress_rope_theta", 1.6e5, rope_types={"yarn": lambda at: schedules.yarn(at, 1.0)}),
        },
        pattern=layers.deepseek_v4,
        layer_aliases={
            SLIDING: "main",
            "compressed_sparse_attention": "compress",
            "heavily_compressed_attention": "compress",
        },
        step=Refusal("has low-rank queries, and one latent as both k and v", "Pass q and that to apply_rope"),
    ),
    # Several position axes.
    "qwen2_5_vl_text qwen2_vl_text": QWEN2_VL.but(kv_heads=8),
    "qwen2_5_omni_text": QWEN2_VL.but(kv_heads=4),
    "qwen2_5_omni_talker": QWEN2_VL.but(head_dim=128, kv_heads=4, positions=positions.QWEN2_5_TALKER),
    "paddleocr_vl_text": QWEN2_VL.but(theta=5e5, head_dim=128, kv_heads=2, null_head_dim_splits=True),
    "glm4v_text": GLM_VL.but(pairing="interleaved", kv_heads=2),
    "glm_ocr_text": GLM_VL.but(pairing="interleaved", kv_heads=8),
    "glm_image_text": GLM_VL.but(kv_heads=2),
    "glm4v_moe_text": GLM_VL.but(partial=0.5, kv_heads=8),
    "qwen3_vl_text": QWEN3_VL.but(head_dim=128, kv_heads=32),
    "qwen3_vl_moe_text": QWEN3_VL.but(kv_heads=16),
    "qwen3_omni_moe_text": QWEN3_VL.but(theta=1e6, kv_heads=4),
    "qwen3_omni_moe_talker_text": QWEN3_VL.but(theta=1e4, kv_heads=2, positions=positions.QWEN3_TALKER),
    "cosmos3_edge_text": QWEN3_VL.but(theta=1e8, head_dim=128, kv_heads=8, step=Step()),
    "qwen3_5_text": QWEN3_5.but(kv_heads=4),
    "qwen3_5_moe_text": QWEN3_5,
    "qwen4_exp_text qwen4_moe_text qwen4_text": QWEN3_5.but(
        partial=1.0, pattern=every(4, INDEXED, LINEAR, key="full_attention_interval")
    ),
    "hy_v4_vl_text": MLA.but(sections=(12, 10, 10), arrange=axes.interleaved),
    "ernie4_5_vl_moe_text": INTERLEAVED.but(
        theta=5e5, kv_heads=4, sections=(22, 22, 20), arrange=axes.height_and_width_then_time
    ),
    "neomme": Family(
        partial=1.0,
        head_dim=64,
        arrange=axes.alternating,
        num_layers=17,
        pattern=every(6, last=True),
        layers={FULL: {"theta": 1e6, "partial": 0.25}, SLIDING: {}},
        step=Refusal("adds embeddings to v"),
    ),
    # Vision towers.
    "ernie4_5_vl_moe_vision glm4v_moe_vision glm4v_vision glm_ocr_vision qwen2_5_omni_vision_encoder "
    "qwen2_5_vl_vision qwen3_5_moe_vision qwen3_5_vision qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision "
    "qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision": TOWER,
    "qwen2_vl_vision": TOWER.but(
        keys={"hidden_size": ("embed_dim",)}, nested_defaults={"embed_dim": 1280, "num_heads": 16}
    ),
    "pixtral": TOWER.but(arrange=axes.even_rows_then_odd_columns),
    "kimi_k25_vision": TOWER.but(arrange=axes.column_and_row_in_turn, harmless={"pos_emb_type": ...}),
    "gemma4_vision": TOWER.but(theta=100.0, head_dim=64, arrange=axes.column_block_then_row_block),
    "llama4_vision_model": TOWER.but(pairing="interleaved", keys=_NO_HEAD_DIM, arrange=axes.columns_then_rows),
    "dinov3_vit": TOWER.but(theta=100.0, keys=_NO_HEAD_DIM, arrange=axes.rows_then_columns_in_whole_turns),
}
FAMILIES = by_name(_ROWS)
