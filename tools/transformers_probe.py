"""Runs a tiny transformers model and records the rotation that each attention layer really applies.

The layer's own call to its `apply_rotary...` function is repeated on a fixed probe vector, so the record
does not depend on the weights. `tests/configs/test_families.py` turns the same probe with jax_rope.
"""

import copy
import dataclasses
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

# One row for each position axis. Long distances expose the slow pairs.
POSITIONS = [[1, 37, 610, 5003], [5, 2, 4001, 77], [3, 900, 11, 2500]]
TOKENS = len(POSITIONS[0])
GRID = (4, 6)  # Vision towers make their own positions.
GRID_TOKENS = [1, 8, 15, 22]

# Sizes that have no bearing on RoPE, made small.
SHRUNK = {
    r".*(intermediate_size(_mlp)?|ffn_hidden_size|ffn_dim|_expert_dim|n_inner)": 32,
    r"(.*_)?num_key_value_heads|num_kv_heads": 4,
    r"(.*_)?vocab_size(_per_layer_input)?": 64,
    r"kv_lora_rank|q_lora_rank": 32,
    r"num_experts_per_tok|top_k_experts|n_shared_experts|n_group|topk_group": 1,
    r"n_routed_experts|num_(local_)?experts": 4,
    r"(pad|bos|eos)_token_id": 1,
}


class _Seen(Exception):
    """Ends a run early: all the layers of a tower are alike."""


def probe(width: int) -> np.ndarray:
    return np.cos(np.arange(width) ** 2 + 0.5)


def digest(rows: np.ndarray) -> list[float]:
    """Two fixed projections of each token's channels, which any wrong channel disturbs."""
    channels = np.arange(rows.shape[-1])
    weights = np.sin(np.outer(channels**2 + 1, [0.7, 1.9])) / np.sqrt(len(channels))
    return (rows @ weights).round(6).ravel().tolist()


def tiny_config(config: dict[str, Any], extra: dict[str, Any]) -> transformers.PreTrainedConfig:
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    small = {
        field.name: size
        for field in dataclasses.fields(kind)
        for pattern, size in SHRUNK.items()
        if re.fullmatch(pattern, field.name) and isinstance(field.default, int | None)
    }
    return kind.from_dict(copy.deepcopy(small | extra | config))


def modeling_module(config: transformers.PreTrainedConfig) -> Any:
    return importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))


def _model_class(config: transformers.PreTrainedConfig, name: str | None) -> type:
    if name:
        return getattr(modeling_module(config), name)
    candidates = [
        kind
        for kind in vars(modeling_module(config)).values()
        if inspect.isclass(kind)
        and issubclass(kind, transformers.PreTrainedModel)
        and kind.config_class is type(config)
        and "forward" in vars(kind)
        and "For" not in kind.__name__
    ]
    return candidates[0]


def run_model(
    config: transformers.PreTrainedConfig, name: str | None = None, embedded: bool = False
) -> tuple[torch.nn.Module, Callable]:
    model = _model_class(config, name)(config)
    accepted = inspect.signature(model.forward).parameters
    if "input_ids" in accepted and not embedded:
        inputs = {"input_ids": torch.full((1, TOKENS), 2)}
    else:
        first = "inputs_embeds" if "inputs_embeds" in accepted else next(iter(accepted))
        inputs = {first: torch.ones(1, TOKENS, config.hidden_size)}
    return model, lambda: model(**inputs, **({"use_cache": False} if "use_cache" in accepted else {}))


def run_attention(
    config: transformers.PreTrainedConfig, attention: str, rotary: str
) -> tuple[torch.nn.Module, Callable]:
    """For models with inputs of their own, such as audio: one attention layer and its rotary module."""
    module = modeling_module(config)
    kind = getattr(module, attention)
    known = {"config": config, "layer_idx": 0, "is_causal": True, "hidden_size": config.hidden_size}
    known |= dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), config.num_attention_heads)
    wanted = [name for name in inspect.signature(kind).parameters if name in known]
    layer = kind(**{name: known[name] for name in wanted or ("config", "layer_idx")})
    table = getattr(module, rotary)(config)
    x = torch.ones(1, TOKENS, config.hidden_size)
    by_type = "layer_type" in inspect.signature(table.forward).parameters

    def call() -> None:
        embeddings = table(x, torch.arange(TOKENS)[None], *([config.layer_types[0]] if by_type else []))
        if hasattr(layer, "rotary_emb"):
            layer(x, position_ids=torch.arange(TOKENS)[None], attention_mask=None)
        elif "context_hidden_states" in inspect.signature(layer.forward).parameters:
            layer(x, x[:, :0], position_embeddings=embeddings, attention_mask=None)
        else:
            layer(x, position_embeddings=embeddings, attention_mask=None)

    return torch.nn.ModuleDict({"layers": torch.nn.ModuleList([layer]), "table": table}), call


def run_tower(config: transformers.PreTrainedConfig, name: str | None = None) -> tuple[torch.nn.Module, Callable]:
    model = _model_class(config, name)(config)
    (rows, columns), patch = GRID, config.patch_size
    accepted = inspect.signature(model.forward).parameters
    if config.model_type == "kimi_k25_vision":
        inputs = torch.ones(rows * columns, 3, patch, patch), torch.tensor([[1, *GRID]])
    elif "grid_thw" in accepted:
        frames = 1 if config.model_type == "ernie4_5_vl_moe_vision" else config.temporal_patch_size
        inputs = torch.ones(rows * columns, 3 * frames * patch**2), torch.tensor([[1, *GRID]])
    elif "pixel_position_ids" in accepted:
        column_and_row = torch.tensor([[(x, y) for y in range(rows) for x in range(columns)]])
        inputs = torch.ones(1, rows * columns, 3 * patch**2), column_and_row
    elif config.model_type == "llama4_vision_model":
        inputs = (torch.ones(1, 3, config.image_size, config.image_size),)
    else:
        inputs = (torch.ones(1, 3, rows * patch, columns * patch),)
    return model, lambda: model(*inputs)


def _place(module: torch.nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Replaces the positions that a rotary module is called with."""
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    if bound.arguments["position_ids"].shape[-1] != TOKENS:  # DeepSeek-V4's compressed keys.
        return args, kwargs
    axes = 3 if hasattr(module, "mrope_section") else 2 if "NeoMME" in type(module).__name__ else 0
    bound.arguments["position_ids"] = torch.tensor(POSITIONS[:axes])[:, None] if axes else torch.tensor(POSITIONS[:1])
    return bound.args, bound.kwargs


def _callers() -> Iterator[Any]:
    frame = sys._getframe(2)
    while frame:
        yield frame.f_locals.get("self")
        frame = frame.f_back


def _observe(name: str, turn: Callable, query: torch.Tensor, attention: torch.nn.Module, tokens: Any) -> dict[str, Any]:
    width = query.shape[-1]
    result = turn(torch.tensor(probe(width), dtype=query.dtype).expand(query.shape).contiguous())
    turned = (result[0] if isinstance(result, tuple) else result).double().numpy()
    # Layouts differ, but the probe is the same for every head, so only the token axis varies.
    first = [slice(None) if np.ptp(turned, axis=axis).max() > 0 else 0 for axis in range(turned.ndim - 1)]
    rows = turned[tuple(first)][tokens]
    assert rows.shape == (TOKENS, width), rows.shape
    if name.endswith("_interleave"):  # It also moves the even channels to the first half.
        rows = np.stack(np.split(rows, 2, axis=-1), axis=-1).reshape(rows.shape)
    sizes = (getattr(attention, key, None) for key in ("qk_head_dim", "head_dim", "head_size"))
    head = next(filter(None, sizes), width)
    seen = {"head": head, "start": 0, "width": width, "digest": digest(rows)}
    if hasattr(attention, "qk_rope_head_dim"):
        seen["softmax"] = round(attention.scaling * head**0.5, 6)
    return seen


def rotations(config: transformers.PreTrainedConfig, run: Callable, tower: bool = False) -> list[dict[str, Any] | None]:
    """What each layer did to its queries; None for a layer that did not rotate them."""
    model, call = run(config)
    model.eval()
    paths = {id(module): path for path, module in model.named_modules()}
    seen: dict[int, dict[str, Any]] = {}

    turned: list[tuple[torch.Tensor, dict[str, Any]]] = []
    class_tokens = config.model_type == "dinov3_vit"
    tokens = np.add(GRID_TOKENS, class_tokens) if tower else slice(None)

    def cat(parts: list[torch.Tensor], *args: Any, join: Callable = torch.cat, **kwargs: Any) -> torch.Tensor:
        """A layer that turns a slice of its heads shows where the slice sits when it joins them again."""
        if turned and parts[-1] is turned[-1][0] and turned[-1][1]["width"] < turned[-1][1]["head"]:
            turned[-1][1]["start"] = sum(part.shape[-1] for part in parts[:-1])
        return join(parts, *args, **kwargs)

    def spy(name: str, function: Callable) -> Callable:
        def spied(*args: Any, **kwargs: Any) -> Any:
            caller = next(owner for owner in _callers() if id(owner) in paths)
            if not re.search("Indexer|Compressor", type(caller).__name__):
                number = int(re.search(r"\.(\d+)(\.|$)", paths[id(caller)])[1])
                if number not in seen:
                    seen[number] = {}  # Some of these functions call each other.
                    seen[number] = _observe(name, lambda x: function(x, *args[1:], **kwargs), args[0], caller, tokens)
                    if tower:
                        raise _Seen
                    result = function(*args, **kwargs)
                    turned.append((result[0] if isinstance(result, tuple) else result, seen[number]))
                    return result
            return function(*args, **kwargs)

        return spied

    module = modeling_module(config)
    with ExitStack() as stack, torch.no_grad(), suppress(_Seen):
        for name, function in list(vars(module).items()):
            if re.match(r"(vision_)?apply_\w*(rotary|rope)", name):
                stack.enter_context(mock.patch.object(module, name, spy(name, function)))
        for part in model.modules():
            if not tower and type(part).__name__.endswith("RotaryEmbedding"):
                part.register_forward_pre_hook(_place, with_kwargs=True)
        stack.enter_context(mock.patch.object(torch, "cat", cat))
        call()
    whole_model = not (tower or isinstance(model, torch.nn.ModuleDict))
    count = len(getattr(config, "layer_types", None) or seen) if whole_model else 1
    return [seen.get(number) for number in range(max(count, max(seen, default=0) + 1))]
