"""`project_qkv` with three weights: against the bare matmul, in a stack of layers, and at each size."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax

from ..attention import LAYERS, Layer
from ..clocks import Sample, summarise
from ..jobs import Job
from ..shapes import Case, Model, Size
from ..timing import Arrays, Function, current_device

# Long enough for the power limit to set the clock, at about a millisecond a call for the largest.
_FLOPS_BACK_TO_BACK = 5e13


def _title(layer: Layer) -> str:
    model = layer.case.model
    return f"hidden {layer.hidden}, {model.heads} + {model.kv_heads} + {model.kv_heads} heads"


def _steps(layer: Layer) -> dict[str, Function]:
    ours = {name: functools.partial(layer.project, fuse) for name, fuse in (("ours", None), ("unfused", False))}
    return ours | layer.by_hand() | layer.by_hand(apart=True)


def _per_call(calls: int, samples: list[Sample]) -> dict[str, Any]:
    timing = summarise(samples)
    return timing | {"us": round(timing["us"] / calls, 2)}


def _against_matmul(layer: Layer) -> Job:
    weights = layer.weights() | {"packed": layer.matrix(9, layer.hidden, sum(layer.widths.values()))}
    steps = _steps(layer) | {"matmul": lambda inputs: (inputs["x"] @ inputs["packed"],)}
    return replace(layer.job(f"matmul/{layer.hidden}", _title(layer), steps, weights), differentiated=())


def _back_to_back(layer: Layer, smoke: bool) -> Job:
    flops = 2 * layer.case.tokens * layer.hidden * sum(layer.widths.values())
    calls = 2 if smoke else round(_FLOPS_BACK_TO_BACK / flops)

    def repeated(step: Function, inputs: Arrays) -> tuple[jax.Array, ...]:
        def again(_: jax.Array, outputs: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            x, _ = jax.lax.optimization_barrier((inputs["x"], outputs))  # or the call would be hoisted out of the loop
            return step({**inputs, "x": x})

        return jax.lax.fori_loop(1, calls, again, step(inputs))

    job = _against_matmul(layer)
    steps = {name: functools.partial(repeated, job.contenders[name]) for name in ("ours", "matmul")}
    job = replace(job, name=f"{job.name}/repeated", about=f"{job.about}, back to back", contenders=steps)
    return replace(job, by_wall=True, summary=functools.partial(_per_call, calls))


def _in_a_stack(layer: Layer) -> Job:
    steps = {"ours": functools.partial(layer.project, None), **layer.by_hand()}
    job = layer.stack(f"stack/{layer.hidden}", _title(layer), steps)
    rivals = {"neither": layer.plain_stack(), "apart": layer.plain_stack(apart=True)}
    return replace(job, rivals=rivals, summary=functools.partial(_per_call, LAYERS))


def _at_one_size(layer: Layer, tokens: int, norm: bool) -> Job:
    layer = Layer(replace(layer.case, batch=1, seq=tokens, norm=norm), layer.hidden)
    on_hopper = getattr(current_device(), "compute_capability", None) == "9.0"
    can_fuse = on_hopper and layer.case.dtype != "float32"
    steps = _steps(layer) | ({"fused": functools.partial(layer.project, True)} if can_fuse else {})
    name, about = f"size/{layer.hidden}/{tokens}", f"hidden {layer.hidden}, {tokens:,} token{'s' * (tokens > 1)}"
    return layer.job(name + "/norm" * norm, about + ", QK-norm" * norm, steps, layer.weights())


def jobs(size: Size) -> Iterator[Job]:
    shapes = [(2, 1, 64)] if size.smoke else [(32, 8, 4096), (16, 8, 2048), (16, 8, 1024)]
    layers = [
        Layer(Case(Model(heads, kv_heads, 128, 1e6), size.batch, size.seq, size.dtype, norm=True), hidden)
        for heads, kv_heads, hidden in shapes
    ]
    yield from map(_against_matmul, layers)
    yield from map(_in_a_stack, layers[::2])
    # Each number of tokens has the norm at one width and none at the other.
    for first, layer in enumerate(layers[::2]):
        for turn, tokens in enumerate((8,) if size.smoke else (1, 256, 4096, 65536), first):
            yield _at_one_size(layer, tokens, norm=turn % 2 == 0)
    yield from (_back_to_back(layer, size.smoke) for layer in layers)
