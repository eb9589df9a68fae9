"""Records what transformers' layers hand to attention, for every family that `qkv_options` accepts.

    python tools/record_steps.py [MODEL_TYPE ...]

It needs what record_families.py does, and rewrites tests/fixtures/steps.jsonl. Each projection's output is replaced
by fixed values and each norm's parameters are drawn from a seeded generator, so test_steps.py can repeat the
step from the config alone.
"""

import dataclasses
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from family_cases import SETUPS, SIZES, YARN, Setup
from record_families import write_cases
from transformers_probe import TOKENS, digest, modeling_module, tiny_config

from jax_rope._config.families.transformers import FAMILIES
from jax_rope._config.family import Step

# eps shows only where the values are small, and the defaults span ten powers of ten.
TOKEN_SIZES = np.array([1.0, 3e-3, 2e-5, 1e-6])
EPS_KEYS = ("rms_norm_eps", "layer_norm_eps", "norm_eps")
NORM = r"(q|k|v|query|key)_(layer_?)?norm"

_YARN = {"rope_scaling": {"rope_type": "yarn", **YARN}}  # Its scale tells a weightless norm's two places apart.
_GEMMA4 = {
    "global_heads": {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 128},
    "unused_global_heads": {"num_global_key_value_heads": 1},
    "shared": {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2},
}
_OLMO_NORM = {"olmo": {"qk_norm_type": "olmo"}}
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    **{name: {"normed": {"use_qk_norm": True}} for name in ("cohere", "glm4_moe")},
    **{name: {"normed": {"qk_layernorm": True}} for name in ("phi", "stablelm")},
    "diffusion_gemma_text": {"global_heads": {"num_global_key_value_heads": 1}},
    "embedding_gemma2_text": {"global_heads": {"num_global_key_value_heads": 2}},
    "falcon": {
        "grouped": {"new_decoder_architecture": True, "num_kv_heads": 2},
        "ungrouped": {"multi_query": False},
        "alibi": {"alibi": True},
    },
    "gemma3n_text": {"shared": _GEMMA4["shared"]},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": {"nope": {"position_embedding_type": "nope"}},
    "hunyuan_v1_dense": {"yarn": _YARN},
    "idefics": {"cross_norms": {"qk_layer_norms": True}},
    "laguna": {"heads": {"num_attention_heads_per_layer": [8, 4] * 3}},
    "llama4_text": {
        "tuned": {"floor_scale": 2, "attn_scale": 0.3, **_YARN},
        "plain": {"floor_scale": 2, "attn_temperature_tuning": False, "use_qk_norm": False},
    },
    "ministral3": {
        "scaled": {
            "rope_parameters": {
                **YARN,
                "rope_type": "yarn",
                "original_max_position_embeddings": 2,
                "llama_4_scaling_beta": 0.3,
            }
        }
    },
    "molmo2_text": _OLMO_NORM,
    "molmo3_text": _OLMO_NORM,
    **{name: {"scaled": {"qk_scale_factor": 0.7}} for name in ("muse_glimmer_text", "muse_spark_text")},
    "nanochat": {"yarn": _YARN},
    "olmo_hybrid": {"nope": {"rope_parameters": {"rope_theta": None}}},
    "persimmon": {"plain": {"qk_layernorm": False}},
    "step3p5": {"heads": {"attention_other_setting": {"num_attention_heads": 8}}},
}
# Part of every config of these families.
NEEDED: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "mimo_v2_flash": {"attention_value_scale": None},
    **{
        name: {"num_key_value_heads": 4}
        for name in ("esmc", "nemotron3_5_transcribe_asr_audio", "nemotron3_diarization_audio", "unlimited_ocr_text")
    },
}
# transformers cannot run DBRX without clipping, so it runs with a bound that nothing reaches.
UNRECORDED = {"dbrx": {"attn_config": NEEDED["dbrx"]["attn_config"] | {"clip_qkv": 1e9}}}


def projected(name: str, size: int) -> np.ndarray:
    """`[TOKENS, size]`, with a mean that tells a LayerNorm from an RMSNorm."""
    return np.random.default_rng(ord(name)).normal(0.5, 1, (TOKENS, size)) * TOKEN_SIZES[:, None]


def parameter(name: str, size: int) -> np.ndarray:
    return np.random.default_rng(list(name.encode())).normal(0.5, 0.5, size)


def draw_norms(attention: torch.nn.Module) -> dict[str, list[int]]:
    """Fills the norms' parameters, and returns their shapes by the names of `qkv_options`."""
    groups: dict[str, list[torch.Tensor]] = {}
    for path, tensor in attention.named_parameters():
        if re.match(NORM, path):
            groups.setdefault(f"{path[0]}_norm_{path.rpartition('.')[2]}", []).append(tensor)
    for name, tensors in groups.items():  # StableLM has a norm for each head.
        values = parameter(name, sum(tensor.numel() for tensor in tensors)).reshape(len(tensors), -1)
        for tensor, row in zip(tensors, values, strict=True):
            tensor.copy_(torch.tensor(row).reshape(tensor.shape))
    return {name: [len(tensors)] * (len(tensors) > 1) + list(tensors[0].shape) for name, tensors in groups.items()}


def fused(config: transformers.PreTrainedConfig, path: str, size: int) -> np.ndarray:
    """The output of one projection for q, k and v, in the order that its layer splits it."""
    heads = config.num_attention_heads
    kv_size = (size - config.hidden_size) // 2
    q, k, v = projected("q", config.hidden_size), projected("k", kv_size), projected("v", kv_size)
    if config.model_type == "codegen":
        parts, groups = (q, v, k), 4
    else:
        parts, groups = (q, k, v), heads * kv_size // config.hidden_size if path == "query_key_value" else 1
    return np.concatenate([part.reshape(TOKENS, groups, -1) for part in parts], -1).reshape(TOKENS, size)


def watch(config: transformers.PreTrainedConfig, attention: torch.nn.Module, seen: dict[str, Any]) -> None:
    """Replaces the outputs of a layer's projections, and notes their widths."""

    def replace(path: str) -> Callable:
        def hook(module: torch.nn.Module, args: tuple, output: torch.Tensor) -> torch.Tensor:
            size = output.shape[-1]
            if re.fullmatch(r"[qkv](_gate)?_proj|query|key|value", path):
                values, seen["widths"][path[0]] = projected(path[0], size), size
            else:
                values, kv_size = fused(config, path, size), (size - config.hidden_size) // 2
                seen["widths"] = {"q": config.hidden_size, "k": kv_size, "v": kv_size}
            return torch.tensor(values, dtype=output.dtype).reshape(output.shape)

        return hook

    for path, module in attention.named_children():
        if re.fullmatch(r"([qkv]|q_gate|qkv)_proj|Wqkv|query_key_value|query|key|value", path):
            module.register_forward_hook(replace(path))


def steps(config: transformers.PreTrainedConfig, run: Callable) -> dict[int, dict[str, Any]]:
    """What each layer with self-attention did, by its index."""
    config._attn_implementation = "eager"
    model, call = run(config)
    layers: list[tuple[int, dict[str, Any]]] = []
    current: list[dict[str, Any]] = []

    def note(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        """Each is [B, heads, S, D]."""
        seen = current[-1]
        if "heads" not in seen:
            seen["heads"] = [q.shape[1], k.shape[1], q.shape[-1]]
            for name, x in zip("qkv", (q, k, v), strict=True):
                rows = x[0].transpose(0, 1).reshape(TOKENS, -1).double().numpy()
                sizes = np.abs(rows).max(axis=1)
                seen[name] = {
                    "sizes": [float(f"{size:.6g}") for size in sizes],
                    "digest": digest(rows / sizes[:, None]),
                }

    module = modeling_module(config)
    with ExitStack() as stack, torch.no_grad():
        for path, part in model.eval().named_modules():
            if re.search(r"Attention$", type(part).__name__) and any(
                re.match("[qW]", n) for n, _ in part.named_children()
            ):
                seen = {"widths": {}, "norms": draw_norms(part)}
                layers.append((int(re.search(r"\.(\d+)(\.|$)", path)[1]), seen))
                watch(config, part, seen)
                part.register_forward_pre_hook(lambda *_, seen=seen: current.append(seen))
                if hasattr(part, "_attn"):
                    attend = part._attn
                    part._attn = lambda q, k, v, *args, attend=attend, **kw: (
                        note(q, k, v) or attend(q, k, v, *args, **kw)
                    )
        if eager := getattr(module, "eager_attention_forward", None):

            def spy(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
                note(*(args[:3] or (kwargs[name] for name in ("query", "key", "value"))))
                return eager(layer, *args, **kwargs)

            stack.enter_context(mock.patch.object(module, "eager_attention_forward", spy))
        call()
    return {number: seen for number, seen in layers if "heads" in seen}


def record_steps(name: str) -> Iterator[dict[str, Any]]:
    kind, setup = transformers.CONFIG_MAPPING[name], SETUPS.get(name, Setup())
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    grouped = {"num_key_value_heads": 2} if "num_key_value_heads" in defaults else {}
    base = SIZES | grouped | setup.config | NEEDED.get(name, {})
    if grouped:
        yield {"variant": "default_heads", "config": {}, "kv_heads": defaults["num_key_value_heads"]}
    base = {kind.attribute_map.get(key, key): value for key, value in base.items()}
    new_eps = {key: 3e-4 * (1 + number) for number, key in enumerate(EPS_KEYS) if key in defaults}
    for variant, changes in {"default": {}, **VARIANTS.get(name, {})}.items():
        previous = None
        for suffix, config in (("", base | changes), ("_eps", base | changes | new_eps)):
            layers = steps(
                tiny_config({"model_type": name} | config | UNRECORDED.get(name, {}), setup.unrelated), setup.run
            )
            assert layers, f"no attention was seen in {name}"
            distinct = [seen for at, seen in enumerate(layers.values()) if seen not in list(layers.values())[:at]]
            if layers != previous or any(seen["norms"] for seen in distinct):
                numbers = {number: distinct.index(seen) for number, seen in layers.items()}
                yield {"variant": variant + suffix, "config": config, "steps": distinct, "layers": numbers}
            previous = layers


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    with_steps = sorted(name for name, family in FAMILIES.items() if isinstance(family.step, Step))
    write_cases("steps.jsonl", record_steps, sys.argv[1:] or with_steps)
