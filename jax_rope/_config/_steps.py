"""The table of steps. `tools/record_steps.py` checks every row by running transformers."""

from jax_rope._config import _step_rules as rules
from jax_rope._config._step import Norm, Step

RMS = Norm()
RMS5 = Norm(eps=1e-5)
WEIGHTLESS = Norm(weight=None)
ALL_HEADS = Norm(weight="each_head", over="all_heads")
LAYER = Norm(centred=True, bias=True, eps=1e-5, eps_key="layer_norm_eps")

PLAIN = Step()
QWEN3 = Step(norm=RMS)
GEMMA3 = Step(norm=RMS.but(weight_offset=1.0))
GEMMA4 = Step(norm=RMS, v_norm=WEIGHTLESS)

# Each key lists the model types that share a row.
_ROWS = {
    # No norm.
    "arcee aria_text bamba bitnet blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher cohere2 "
    "cohere2_moe cosmos3_edge_text csm csm_depth_decoder_model cwm deepseek_ocr2_encoder deepseek_ocr2_text "
    "dia_decoder dia_encoder diffllama emu3_text_model ernie4_5 ernie4_5_moe "
    "ernie4_5_vl_moe_text eurobert evolla gemma gemma2 glm glm4 glm4v_moe_text glm4v_text glm_image_text glm_ocr_text "
    "glmasr_encoder gpt_oss gradium_phonon_tts granite granite4_vision_text granite_docling_text granite_swa "
    "granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium higgs_audio_v2 hyperclovax jais2 "
    "kyutai_speech_to_text llama mimi minimax ministral mistral mixtral moshi nemotron nemotron3_diarization_audio "
    "paddleocr_vl_text phi3 phi4_multimodal phimoe pocket_tts pocket_tts_audio_tokenizer qwen2 qwen2_5_omni_talker "
    "qwen2_5_omni_text qwen2_5_vl_text qwen2_moe qwen2_vl_text recurrent_gemma seed_oss smollm3 solar_open starcoder2 "
    "t5_gemma_module ultrabert unlimited_ocr_text vaultgemma voxtral_realtime_text": PLAIN,
    "codegen gpt_neox gpt_neox_japanese gptj gte hrm_text idefics jina_embeddings_v3 lasr_encoder modernbert "
    "dots3_note_audio_encoder modernbert-decoder nomic_bert voxtral_realtime_encoder": PLAIN.then(rules.ungrouped),
    "falcon": PLAIN.then(rules.falcon_heads),
    "falcon_h1": PLAIN.then(rules.unmultiplied("key_multiplier")),
    "mimo_v2_flash": PLAIN.then(rules.unmultiplied("attention_value_scale", 0.707), rules.doubled_sliding_kv_heads),
    "olmo": PLAIN.then(rules.unclipped("clip_qkv")),
    "dbrx": PLAIN.then(rules.unclipped("attn_config.clip_qkv")),
    "mllama_text_model": PLAIN.then(rules.self_attention),
    "zamba2": PLAIN.then(rules.no_adapters),
    "ministral3": PLAIN.then(rules.ministral3),
    "minicpm5_moe": Step(gate=True),
    # An RMSNorm of each head.
    "doge dots1 flint kolibri1 lara_mini mellum qwen3 qwen3_moe qwen3_omni_moe_talker_code_predictor "
    "qwen3_omni_moe_talker_text qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text": QWEN3,
    "afmoe apertus apertus1p5_text exaone4 exaone_moe hy_v3 muse_glimmer_assistant pe_audio_encoder "
    "pe_audio_video_encoder pe_video_encoder": Step(norm=RMS5),
    "lfm2 lfm2_moe lfm3 liquid_codec_decoder liquid_codec_encoder": Step(norm=RMS5.but(eps_key="norm_eps")),
    "cohere_asr_v2_decoder": Step(norm=Norm(eps=2.44140625e-10)),
    "cohere_asr_v2_encoder": Step(norm=Norm(eps=2.44140625e-10)).then(rules.ungrouped),
    "glm4_moe": Step(norm=RMS5).then(rules.norm_if("use_qk_norm", False)),
    "ergo": Step(norm=Norm(eps=1e-12)).then(rules.unmultiplied("global_attention_scale", kind="full_attention")),
    "beam": QWEN3.then(rules.beam),
    "kolibri1_1": QWEN3.then(rules.not_indexed),
    "laguna": QWEN3.then(rules.listed_heads),
    "molmo2_text molmo3_text": QWEN3.then(rules.norm_by_name),
    # The same, times 1 + w.
    "gemma3_text minimax_m3_vl_text t5gemma2_decoder t5gemma2_text": GEMMA3,
    "qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text": GEMMA3.but(gate=True),
    "step3p5": Step(norm=RMS5.but(weight_offset=1.0)).then(rules.sliding_heads),
    # v is normed too.
    "gemma3n_text": GEMMA4.then(rules.own_kv(15, 35)),
    "gemma4_text gemma4_unified_text": GEMMA4.then(rules.own_kv(0, 30), rules.global_heads(switch="attention_k_eq_v")),
    "diffusion_gemma_text": GEMMA4.then(rules.global_heads()),
    "embedding_gemma2_text": GEMMA4.then(rules.global_heads(1)),
    # After the rotation.
    "hunyuan_v1_dense hunyuan_v1_moe": Step(norm=RMS5.but(after_rope=True)),
    "nanochat": Step(norm=WEIGHTLESS.but(after_rope=True)),
    "llama4_text": Step(norm=RMS5.but(weight=None, after_rope=True)).then(
        rules.norm_if("use_qk_norm", True), rules.llama4
    ),
    # Over all heads.
    "flex_olmo minimax_m2 olmo_hybrid": Step(norm=ALL_HEADS),
    "olmo2 olmo3": Step(norm=ALL_HEADS.but(eps=1e-5)),
    "olmoe": Step(norm=ALL_HEADS.but(eps=1e-5)).then(rules.unclipped("clip_qkv")),
    # A LayerNorm.
    "chameleon": Step(norm=LAYER.but(weight="each_head", eps_key=None)),
    "cohere": Step(norm=LAYER.but(weight="each_head", bias=False)).then(rules.norm_if("use_qk_norm", False)),
    "esmc": Step(norm=LAYER.but(weight="each_head", bias=False, over="all_heads", eps_key=None)).then(rules.ungrouped),
    "nemotron3_5_transcribe_asr_audio": Step(norm=LAYER.but(eps_key=None)),
    "persimmon": Step(norm=LAYER).then(rules.norm_if("qk_layernorm", True), rules.ungrouped),
    "phi": Step(norm=LAYER).then(rules.norm_if("qk_layernorm", False)),
    "stablelm": Step(norm=LAYER.but(weight="each_head", bias=False)).then(rules.norm_if("qk_layernorm", False)),
}

STEPS = {name: step for names, step in _ROWS.items() for name in names.split()}

# For a config with no num_key_value_heads. In the other families, and where it is null, K is H.
_KV_HEADS = {
    1: "dbrx",
    2: "csm_depth_decoder_model embedding_gemma2_text ernie4_5 gemma3n_text glm glm4 glm4v_text glm_image_text "
    "liquid_codec_decoder liquid_codec_encoder minicpm5_moe paddleocr_vl_text qwen3_5_moe_text qwen3_next "
    "qwen3_omni_moe_talker_text qwen4_exp_text qwen4_moe_text qwen4_text starcoder2",
    4: "cohere_asr_v2_decoder dia_decoder diffusion_gemma_text ernie4_5_moe ernie4_5_vl_moe_text flint gemma2 "
    "gemma3_text gemma4_text gemma4_unified_text granite_docling_text granite_swa kolibri1 kolibri1_1 lara_mini lfm3 "
    "mellum mimo_v2_flash minimax_m3_vl_text qwen2_5_omni_talker qwen2_5_omni_text qwen3_5_text qwen3_moe "
    "qwen3_omni_moe_text smollm3 t5_gemma_module t5gemma2_decoder t5gemma2_text vaultgemma",
    5: "bitnet",
    8: "bamba beam cosmos3_edge_text csm cwm emu3_text_model ergo evolla falcon_h1 glm4_moe glm4v_moe_text "
    "glm_ocr_text gpt_oss higgs_audio_v2 hy_v3 laguna lfm2 lfm2_moe llama4_text mimi minimax minimax_m2 "
    "ministral ministral3 mistral mixtral mllama_text_model molmo2_text molmo3_text muse_glimmer_assistant "
    "phi4_multimodal phimoe pocket_tts_audio_tokenizer qwen2_5_vl_text qwen2_vl_text "
    "qwen3_omni_moe_talker_code_predictor seed_oss solar_open step3p5 voxtral_realtime_text",
    10: "unlimited_ocr_text",
    16: "dia_encoder gemma qwen2_moe qwen3_vl_moe_text",
    20: "helium",
    32: "chameleon deepseek_ocr2_encoder dots1 exaone4 exaone_moe qwen2 qwen3 qwen3_vl_text stablelm",
}
DEFAULT_KV_HEADS = {name: heads for heads, names in _KV_HEADS.items() for name in names.split()}

UNSTATED = {
    name: what
    for names, what in {
        "esm muse_glimmer_text muse_spark_text openai_privacy_filter": "has a constant multiplier on q",
        "dory timesfm2_5": "has a learned multiplier on q",
        "deepseek_v4": "has low-rank queries, and one latent as both k and v",
        "jetmoe": "gets q from a mixture of experts",
        "neomme": "adds embeddings to v",
        "neucodec xcodec2": "turns by the head's index",
        "zaya": "convolves q and k",
    }.items()
    for name in names.split()
}
