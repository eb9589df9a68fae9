"""Records what diffusers' transformers hand to attention, for every class that `diffusion_positions` accepts.

    python tools/record_pipelines.py [CLASS ...]

It needs what record_diffusers.py does, with Pillow and OpenCV, and rewrites tests/fixtures/pipelines.jsonl. A tiny
model runs at several sizes, with its own pipeline's ids. Every token's projections are replaced by the same fixed
values, and the norms' parameters are fixed too, so the record depends only on the positions, the rope and the norms.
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
from pipeline_cases import CASES, WIDTH, Call, Case, common
from record_diffusers import SHRUNK
from record_families import write_cases

NARROW = {
    r"(in|out)_channels": 4,
    r"joint_attention_dim|pooled_projection_dim|(text|image)_(embed_|emb_|hidden_|encoder_)?(2_)?dim|cap_feat_dim|"
    r"caption_channels|context_in_dim|cross_attention_dim(_t5)?|(motion|face)_\w*(style|encoder|hidden)_dim": WIDTH,
}
# Attention that does not see the whole sequence.
ASIDE = r"refiner|embed|text_fusion|attn2|cross|face_adapter|perceiver"
PROJECTION = r"(?:to|add)_([qkv]+)(?:_proj|_t|_mlp_proj)?|(?:img|txt)(?:_attn)?_([qkv]+)(?:_proj)?|(qkv)"
NORM = r"norm_(?:added_)?([qk])|([qk])_rms_norm(?:_t)?|(?:img|txt)_attn_([qk])_norm"


def fixed(name: str, size: int) -> np.ndarray:
    return np.random.default_rng(list(name.encode())).uniform(0.5, 1.5, size)


def projected(name: str, size: int) -> np.ndarray:
    """Small enough for eps to show, and positive, since Sana passes it through a ReLU."""
    return fixed(name, size) * 2e-3


def digest(x: torch.Tensor) -> list[float]:
    """Of `[S, heads, D]`: sums that any wrong token or channel disturbs. Each is about 1 for each token."""
    rows = x.flatten(1).double().numpy()
    rng = np.random.default_rng(0)
    tokens, channels = (rng.choice([-1, 1], (4, size)) for size in rows.shape)
    size = np.linalg.norm(rows[0])
    return [float(f"{value:.7g}") for value in (size, *np.einsum("ns,sc,nc->n", tokens, rows / size, channels))]


def fix(attention: torch.nn.Module, norms: dict[str, list[int]]) -> None:
    """Fixes a layer's projections and norms, in both streams, and notes the shapes of the norms' parameters."""
    for path, part in attention.named_children():
        if found := re.fullmatch(PROJECTION, path):

            def replace(part: Any, args: tuple, output: torch.Tensor, names: str = found[found.lastindex]) -> Any:
                fused_mlp = getattr(attention, "mlp_hidden_dim", 0)
                size = attention.inner_dim if fused_mlp else output.shape[-1] // len(names)
                output[..., : size * len(names)] = torch.tensor(np.concatenate([projected(n, size) for n in names]))
                return output

            part.register_forward_hook(replace)
        elif found := re.fullmatch(NORM, path):
            for kind, tensor in part.named_parameters():
                name = f"{found[found.lastindex]}_norm_{kind}"
                tensor.copy_(torch.tensor(fixed(name, tensor.numel())))
                norms[name] = list(tensor.shape)


class Spy(torch.overrides.TorchFunctionMode):
    """Notes what the watched layers attend to. The attention itself is skipped."""

    def __init__(self) -> None:
        super().__init__()
        self.watching, self.seen = False, []

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            q, k, v = args[:3] or (kwargs[name] for name in ("query", "key", "value"))
            self.note(**{name: x[0].transpose(0, 1) for name, x in zip("qkv", (q, k, v), strict=True)})
            return torch.ones_like(q)
        if function is torch.Tensor.bfloat16:  # SANA-WM rounds what it attends to.
            return args[0]
        if function is torch.matmul and args[0].ndim == 4:  # Sana's linear attention starts with v times k.
            self.note(k=args[1][0].transpose(0, 1))
        return function(*args, **kwargs or {})

    def note(self, **arrays: torch.Tensor) -> None:
        if self.watching:
            self.seen.append({name: {"shape": list(x.shape), "digest": digest(x)} for name, x in arrays.items()})
        self.watching = False


def run(model: torch.nn.Module, case: Case, call: Call) -> dict[str, Any]:
    spy, norms = Spy(), {}
    for path, part in model.named_modules():
        if (hasattr(part, "processor") or hasattr(part, "qkv")) and not re.search(ASIDE, path):
            fix(part, norms)
            part.register_forward_pre_hook(lambda *_: setattr(spy, "watching", True))
    inputs = common(model, call) | case.inputs(model, call)
    accepted = inspect.signature(model.forward).parameters
    with spy:
        model(**{name: value for name, value in inputs.items() if name in accepted})
    first, *others = spy.seen
    for other in others:  # Double-stream and single-stream blocks must agree.
        for name, seen in first.items():
            np.testing.assert_allclose(other[name]["digest"], seen["digest"], atol=1e-4)
    return {"norms": norms, **first}


def record_class(name: str) -> Iterator[dict[str, Any]]:
    kind, case = getattr(diffusers, name), CASES[name]
    keys = inspect.signature(kind.__init__).parameters
    small = {key: size for key in keys for pattern, size in (SHRUNK | NARROW).items() if re.fullmatch(pattern, key)}
    small.pop("image_dim", None)
    sparse = {key: size for key, size in small.items() if "heads" in key} | case.config
    # A class may take an eps and keep it from these norms.
    new_eps = case.calls[1]._replace(config=case.calls[1].config | {key: 3e-5 for key in keys if key.endswith("eps")})
    for call in [*case.calls, new_eps]:
        config = sparse | call.config
        model = kind(**small | case.unrelated | config).eval()
        with torch.no_grad():
            seen = run(model, case, call)
        if call is new_eps:  # As the class saves it, with every key.
            config = {key: value for key, value in json.loads(model.to_json_string()).items() if key[0] != "_"}
        arguments = {key: value for key, value in call._asdict().items() if value and key != "config"}
        yield {"config": config, "arguments": arguments, **seen}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()
    write_cases("pipelines.jsonl", record_class, sys.argv[1:] or sorted(CASES))
