"""A stack of attention layers: what the step after XLA's matmuls adds, in place of being alone.

A custom call is a fusion barrier, so a kernel that wins alone can lose here.
"""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..attention import LAYERS, Layer
from ..clocks import Sample, busy_us, complete, summarise
from ..jobs import Job
from ..shapes import LLAMA, Case, Size

_MATMULS_AND_ATTENTION = ("cudnn", "cublas", "cutlass", "gemm", "nvjet", "xmma")


def _is_matmul_or_attention(name: str) -> bool:
    return "jax_rope" not in name and any(word in name.lower() for word in _MATMULS_AND_ATTENTION)


def per_layer(samples: list[Sample]) -> dict[str, Any]:
    """Microseconds a layer: `us` while no matmul or attention kernel runs, and `step_us` in all."""
    outside = statistics.median(
        busy_us(sample) - busy_us(kernel for kernel in sample if _is_matmul_or_attention(kernel.name))
        for sample in complete(samples)
    )
    timing = summarise(samples)
    return timing | {"us": round(outside / LAYERS, 2), "step_us": round(timing["us"] / LAYERS, 1)}


def jobs(size: Size) -> Iterator[Job]:
    model = replace(LLAMA, heads=4, kv_heads=2, head_dim=16) if size.smoke else LLAMA
    for packed, norm in itertools.product((True, False), repeat=2):
        case = Case(model, size.batch, size.seq, size.dtype, norm=norm, packed=packed)
        layer = Layer(case, model.heads * model.head_dim)
        name, about = ("packed", "one packed projection") if packed else ("separate", "three projections")
        about += ", QK-norm and RoPE" if norm else ", RoPE"
        job = layer.stack(name + "-norm" * norm, about, layer.after_matmuls())
        yield replace(job, rivals={"neither": layer.plain_stack()}, compiled_first=("neither",), summary=per_layer)
