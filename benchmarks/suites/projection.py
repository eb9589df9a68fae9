"""`project_qkv` with three weights against cuBLAS's bare matmul, alone and back to back."""

from collections.abc import Iterator
from dataclasses import replace

from ..attention import Layer, back_to_back
from ..jobs import Job
from ..shapes import Size

# Long enough for the power limit to set the clock, at about a millisecond a call for the largest.
_FLOPS_BACK_TO_BACK = 5e13


def _against_matmul(layer: Layer) -> Job:
    weights = layer.weights() | {"packed": layer.matrix(9, layer.hidden, sum(layer.widths.values()))}
    steps = layer.default_and_unfused() | layer.by_hand() | layer.by_hand(apart=True)
    steps["matmul"] = lambda inputs: (inputs["x"] @ inputs["packed"],)
    return replace(layer.job(f"matmul/{layer.hidden}", layer.title, steps, weights), cublas_matmuls=True)


def _repeated(layer: Layer, smoke: bool) -> Job:
    flops = 2 * layer.case.tokens * layer.hidden * sum(layer.widths.values())
    job = _against_matmul(layer)
    steps = {name: job.contenders[name] for name in ("ours", "matmul")}
    job = replace(job, name=f"{job.name}/repeated", about=f"{job.about}, back to back", contenders=steps)
    return back_to_back(job, 2 if smoke else round(_FLOPS_BACK_TO_BACK / flops))


def jobs(size: Size) -> Iterator[Job]:
    layers = [Layer.with_qk_norm(hidden, size) for hidden in size.hidden_widths(4096, 2048, 1024)]
    yield from map(_against_matmul, layers)
    yield from (_repeated(layer, size.smoke) for layer in layers)
