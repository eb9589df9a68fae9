"""What is known of each model type, as one row that says how it differs from Llama.

The rows are in `transformers.py`, `diffusers.py` and `own_code.py`, and `composite.py` leads to them from models with
several parts. `axes.py`, `layers.py`, `steps.py` and `positions.py` hold the parts of rows that need code.

To add a family, with torch and transformers installed:

1. Add a row to `transformers.py`.
2. Run `python tools/record_families.py MODEL_TYPE`. It builds tiny models from the configs in `tools/family_cases.py`,
   and records the rotation that each attention layer really applies.
3. Run `python tools/record_steps.py MODEL_TYPE`, which records what each layer hands to attention, with random norm
   weights and a changed `eps`. That checks the row's `step`; `step=None` leaves it out.
4. Run `python tools/list_families.py`, then `pytest tests/configs`, which needs neither torch nor a network.

A diffusers class goes likewise into `diffusers.py` and `tools/diffusers_cases.py`, and is recorded by
`tools/record_diffusers.py`. For its positions and step, give its row a layout from `positions.py`, say in
`tools/pipeline_cases.py` how its pipeline calls it, and run `tools/record_pipelines.py`. A model with M-RoPE gets its
layout in `composite.py`, and is recorded by `tools/record_prompts.py`. List either in docs/diffusion.md.
"""

from jax_rope._config.families import diffusers, own_code, transformers

FAMILIES = transformers.FAMILIES | own_code.FAMILIES | diffusers.FAMILIES

# Other names under which files of these families are released.
ALIASES = {
    "EvollaModel": "evolla",
    "deepseek_ref": "deepseek_v4",
    "ernie4_5_moe_vl": "ernie4_5_vl_moe",
    "exaone4_5_text": "exaone4",
    "kimi_k2": "deepseek_v3",
}

_PER_CHANNEL = (
    'it gives the two channels of a pair different angles. Pass its cos and sin to apply_rope_tables(per="channel")'
)
_PER_HEAD = "each head has angles of its own. Pass its cos and sin as Tables, shaped [B, S, H, W]"
REFUSED = {
    **dict.fromkeys(["hunyuan_vl", "hunyuan_vl_text", "vjepa2", "ErnieImageTransformer2DModel"], _PER_CHANNEL),
    **dict.fromkeys(["LTXVideoTransformer3DModel", "LTX2VideoTransformer3DModel"], _PER_HEAD),
    **dict.fromkeys(["MochiTransformer3DModel", "SanaWMLTX2RefinerTransformer3DModel"], _PER_HEAD),
    "mistral_large4_text": "its frequencies are learned. Pass the checkpoint's to the op as inv_freq=",
    "qwen2_5_omni_dit": 'only its first head turns. Apply Rope(head_dim, pairing="interleaved") to it',
}
