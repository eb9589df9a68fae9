"""Records what transformers' and diffusers' own layers hand to attention, for tests/configs/test_recorded_layers.py.

    python tools/record_layers.py FILE.npz

It needs torch, transformers and diffusers, and no network. Each layer is tiny and random. For each, the file holds
the outputs of its projections, its norms' weights, any tables, and q, k and v as [B, S, heads, D].
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import torch
import transformers
from diffusers.models.transformers import transformer_flux, transformer_ltx, transformer_wan

Record = dict[str, torch.Tensor]

BATCH, HIDDEN, HEADS, WIDTH = 2, 64, 4, 16
GRID = (2, 2, 3)  # frames, rows, columns
POSITIONS = torch.tensor([[0, 1, 2, 3, 4], [7, 9, 20, 21, 50]])
SIZES = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": WIDTH,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA_4 = {"num_local_experts": 1, "intermediate_size_mlp": 16, "floor_scale": 2}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_GEMMA_4 = {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4, "global_head_dim": 2 * WIDTH}
_GEMMA_4 |= {"num_hidden_layers": 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
# The model type, and how its config differs from `SIZES`. The first layer is recorded.
LANGUAGE_MODELS = {
    "olmo-2": ("olmo2", {}),
    "cohere": ("cohere", {"use_qk_norm": True}),
    "hunyuan": ("hunyuan_v1_dense", {}),
    "gemma-4-sliding": ("gemma4_text", _GEMMA_4 | {"layer_types": ["sliding_attention", "full_attention"]}),
    "gemma-4-global": ("gemma4_text", _GEMMA_4 | {"layer_types": ["full_attention"] * 2}),
    "qwen3.5": ("qwen3_5_text", {"layer_types": ["full_attention"], "rope_parameters": _QWEN_ROPE}),
    "llama-4": ("llama4_text", _LLAMA_4 | {"no_rope_layers": [1]}),
    "llama-4-no-rope": ("llama4_text", _LLAMA_4 | {"no_rope_layers": [0]}),
}


def watch(layer: torch.nn.Module) -> Record:
    """Randomise a layer's weights. The result holds its norms' weights, and gains each projection's output."""
    record: Record = {}
    for name, parameter in layer.named_parameters():
        torch.nn.init.normal_(parameter, std=0.5)
        if "norm" in name:
            record[name] = parameter
    for name, child in layer.named_children():
        if isinstance(child, torch.nn.Linear) and set(name.split("_")) & set("qkv"):
            child.register_forward_hook(lambda _, inputs, output, name=name: record.update({name: output}))
    return record


def language_model(model_type: str, changes: dict[str, object]) -> Record:
    """Attention is replaced by ones, so that what reaches the output projection is a gate's factor alone."""
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | changes)).eval()
    layer = model.layers[0].self_attn
    record = watch(layer)

    def attention(module: torch.nn.Module, *arrays: torch.Tensor, **_: object) -> tuple[torch.Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in arrays[:3])
        if module is layer:
            record.update(q=q, k=k, v=v)
        return torch.ones_like(q), None

    if model_type == "qwen3_5_text":
        layer.o_proj.register_forward_pre_hook(lambda _, inputs: record.update(sigmoid_of_gate=inputs[0]))
    transformers.AttentionInterface.register("recorded", attention)
    model.config._attn_implementation = "recorded"
    model(torch.randint(3, 32, POSITIONS.shape), position_ids=POSITIONS, use_cache=False)
    return record | {"positions": POSITIONS.int()}


def diffusion_layer(layer: torch.nn.Module, tables: tuple[torch.Tensor, ...], call: Callable[[], object]) -> Record:
    record = watch(layer)

    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: object) -> torch.Tensor:
        record.update(q=q, k=k, v=v)
        return v

    with mock.patch.object(sys.modules[type(layer).__module__], "dispatch_attention_fn", attention):
        call()
    return record | {"cos": tables[0].float(), "sin": tables[1].float()}


def diffusion_layers() -> Iterator[tuple[str, Record]]:
    video, text = torch.randn(BATCH, int(np.prod(GRID)), HIDDEN), torch.randn(BATCH, 3, HIDDEN)

    wan = transformer_wan.WanAttention(HIDDEN, HEADS, WIDTH, eps=1e-6, processor=transformer_wan.WanAttnProcessor())
    tables = transformer_wan.WanRotaryPosEmbed(WIDTH, (1, 1, 1), 8)(torch.empty(BATCH, 1, *GRID))
    yield "wan", diffusion_layer(wan, tables, lambda: wan(video, rotary_emb=tables))

    flux = transformer_flux.FluxAttention(HIDDEN, HEADS, WIDTH, bias=True, added_kv_proj_dim=HIDDEN, eps=1e-6)
    ids = torch.cat([torch.zeros(3, 3), torch.cartesian_prod(*(torch.arange(float(n)) for n in GRID))])
    tables = transformer_flux.FluxPosEmbed(10_000, [4, 6, 6])(ids)
    yield "flux", diffusion_layer(flux, tables, lambda: flux(video, text, image_rotary_emb=tables)) | {"ids": ids}

    ltx = transformer_ltx.LTXAttention(HIDDEN, HEADS, HEADS, WIDTH)
    tables = transformer_ltx.LTXVideoRotaryPosEmbed(HIDDEN)(video, *GRID, rope_interpolation_scale=(1.0, 32, 32))
    yield "ltx-video", diffusion_layer(ltx, tables, lambda: ltx(video, image_rotary_emb=tables))


@torch.no_grad()
def main(path: Path) -> None:
    torch.manual_seed(0)
    records = {name: language_model(*setup) for name, setup in LANGUAGE_MODELS.items()} | dict(diffusion_layers())
    arrays = {f"{name}/{key}": x.numpy() for name, record in records.items() for key, x in record.items()}
    versions = {package.__name__: str(package.__version__) for package in (torch, transformers, diffusers)}
    np.savez_compressed(path, versions=json.dumps(versions), **arrays)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
