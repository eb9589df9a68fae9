"""Records how every diffusers transformer that `Rope.from_config` accepts turns its queries.

    python tools/record_diffusers.py [CLASS ...]

It needs diffusers beside what record_families.py does, and rewrites tests/fixtures/diffusers.jsonl. A one-layer model
makes its own tables, and its attention layer turns a fixed probe with them.
"""

import inspect
import json
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers_cases import CASES, Case
from record_families import write_cases
from transformers_probe import digest, probe

from jax_rope._config.families.diffusers import FAMILIES

HEADS = 2
TOKENS = [1, 17, 34, -1]
SHRUNK = {
    r"(num_|n_).*(layers|blocks)\w*|(dit_)?depth|\w+_depth": 1,
    r"num_(attention_|key_value_|key_value_attention_|kv_)?heads|n_(kv_)?heads|dit_heads": HEADS,
    r".*(ffn?_(hidden_size|dim|inner_dim)|intermediate_(size|dim))|vocab_size|(text_)?ff_dim(_a)?": 64,
    r"num_experts": 4,
}
RELEVANT = r".*(rope|rotary|axes|theta|head|_type$|max_position|interpolation_scale).*|(\w+_)?dim|hidden_size"
QUERY = r"to_q|to_query|norm_q|q_(rms_)?norm|query_norm|img_attn_q_norm"


class _Seen(Exception):
    """Carries the queries out of the attention layer."""


class _Spy(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            raise _Seen((args[0] if args else kwargs["query"])[0, 0])
        if function is torch.matmul and args[0].shape[-1] == args[0].shape[-2]:  # Sana's linear attention.
            raise _Seen(args[1][0, 0].T)
        return function(*args, **kwargs or {})


def positive_probe(width: int) -> torch.Tensor:
    """Sana passes its queries through a ReLU."""
    return torch.tensor(1.5 + probe(width), dtype=torch.float32)


def turned(model: torch.nn.Module, case: Case, head: int) -> torch.Tensor:
    """`[tokens, head]`: what the first block's attention makes of queries that all equal the probe."""
    tables, tokens = case.tables(model), len(case.positions)
    if case.turn:
        return case.turn(
            sys.modules[type(model).__module__], positive_probe(head).expand(1, tokens, HEADS, head), tables
        )
    attention = (
        model.get_submodule(case.attention)
        if case.attention
        else next(
            module
            for path, module in model.named_modules()
            if hasattr(module, "processor") and not re.search("refiner|embed|text_|audio_|perceiver|adapter", path)
        )
    )
    for name, module in attention.named_children():
        if re.fullmatch(QUERY, name):
            module.register_forward_hook(
                lambda _, args, q: positive_probe(head).repeat(q.shape[-1] // head).expand(q.shape).clone()
            )
    inputs = next(module.in_features for name, module in attention.named_children() if re.search("(to_|img_.*)q", name))
    x = torch.ones(1, tokens, inputs)
    parameters = inspect.signature(attention.processor.__call__).parameters
    arguments = {next(name for name in parameters if re.search("rotary|rope|freqs", name)): tables}
    arguments |= {name: value for name, value in (("hidden_states", x), ("attention_mask", None)) if name in parameters}
    arguments |= case.arguments(x)
    with _Spy():
        try:
            attention.processor(attention, **arguments)
        except _Seen as seen:
            return seen.args[0]
    raise AssertionError("no attention was seen")


def changed(defaults: dict[str, Any]) -> dict[str, Any]:
    """Another theta and other widths, under whichever keys the class has."""
    changes = {key: 777 for key in defaults if re.fullmatch("(rope_)?theta|rope_base", key)}
    for key, widths in defaults.items():
        if re.fullmatch(r"axes_dims?(_rope)?|rope_(axes_)?dim(_list)?", key) and widths:
            changes[key] = [widths[0] + 4, widths[1] - 4, *widths[2:]]
    return changes


def record_class(name: str) -> Iterator[dict[str, Any]]:
    kind, case = getattr(diffusers, name), CASES[name]
    defaults = {key: value.default for key, value in inspect.signature(kind.__init__).parameters.items()}
    small = {key: size for key in defaults for pattern, size in SHRUNK.items() if re.fullmatch(pattern, key)}
    sparse = {key: size for key, size in small.items() if "heads" in key} | case.config
    for variant, config in {"sparse": sparse, "changed": sparse | changed(defaults | sparse) | case.changes}.items():
        model = kind(**small | case.unrelated | config).eval()
        head = case.head if variant == "sparse" else case.changed_head or case.head
        with torch.no_grad():
            rows = turned(model, case, head)[case.leading_text :][: len(case.positions)][TOKENS].double().numpy()
        assert rows.shape == (len(TOKENS), head), rows.shape
        if variant == "changed":  # As the class saves it, with every key.
            saved = json.loads(model.to_json_string())
            config = {key: value for key, value in saved.items() if re.fullmatch(RELEVANT, key)}
        positions = np.asarray(case.positions)[TOKENS].T.tolist()
        yield {"variant": variant, "config": config, "head": head, "positions": positions, "digest": digest(rows)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()
    write_cases("diffusers.jsonl", record_class, sys.argv[1:] or sorted(FAMILIES))
