"""Time one case in PyTorch: `python -m benchmarks.torch_worker CASE_JSON DEVICE ROUNDS [liger]`.

The worker compiles, says so, and keeps off the GPU until a line on stdin gives it its turn. So many workers
can compile at once while only one is timed. It imports no JAX.
"""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .clocks import RUN_LENGTH, WARM_UPS, AttributionError, Clock, DeviceClock, Kernel, describe, summarise
from .results import BACKWARD, FORWARD
from .shapes import Case, Model

Tensor = torch.Tensor
Tensors = dict[str, Tensor]
Spelling = Callable[[Tensor, Tensors], Tensor]
Trial = Callable[[], Callable[[], object]]  # does what must not be timed, and returns what must


def split(x: Tensor, a: Tensors) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = a["cos"], a["sin"]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def rotate_half(x: Tensor, a: Tensors) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * a["wide_cos"] + torch.cat([-second, first], -1) * a["wide_sin"]


def strided(x: Tensor, a: Tensors) -> Tensor:
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = a["cos"], a["sin"]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2).to(x.dtype)


def rotate_every_two(x: Tensor, a: Tensors) -> Tensor:
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * a["wide_cos"] + torch.stack([-second, first], -1).flatten(-2) * a["wide_sin"]


SPELLINGS = {"half": (split, rotate_half), "interleaved": (strided, rotate_every_two)}


def spell(case: Case, spelling: Spelling, mutate: bool) -> Callable[[Tensors], tuple[Tensor, ...]]:
    """The whole of a case, in layout bshd, with tables `[B or 1, S, 1, columns]`."""
    model, packed, norm, cached = case.model, case.packed, case.norm, bool(case.cache_rows)
    heads = [model.heads, model.kv_heads, model.kv_heads]
    head_dim, rotary_dim, back = model.head_dim, model.rotary_dim, model.span == "back"

    def turn(x: Tensor, weight: str, a: Tensors) -> Tensor:
        if norm:
            wide = x.float()
            x = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * a[weight]).to(x.dtype)
        start = x.shape[-1] - rotary_dim if back else 0
        span = spelling(x[..., start : start + rotary_dim], a)
        if mutate:
            x[..., start : start + rotary_dim] = span
            return x
        if rotary_dim == x.shape[-1]:
            return span
        return torch.cat([x[..., :start], span] if back else [span, x[..., rotary_dim:]], -1)

    def function(a: Tensors) -> tuple[Tensor, ...]:
        if not packed:
            return turn(a["q"], "q_weight", a), turn(a["k"], "k_weight", a)
        q, k, v = a["qkv"].unflatten(-1, (-1, head_dim)).split(heads, 2)
        q, k = turn(q, "q_weight", a), turn(k, "k_weight", a)
        if not cached:
            return q, k, v.contiguous()
        rows = torch.arange(q.shape[0], device=q.device)
        a["k_cache"][rows, a["cache_index"]] = k[:, 0]
        a["v_cache"][rows, a["cache_index"]] = v[:, 0]
        return q, a["k_cache"], a["v_cache"]

    return function


def _inputs(case: Case, device: str) -> tuple[Tensors, Tensors]:
    """Those that are differentiated, and the rest."""
    model, dtype = case.model, getattr(torch, case.dtype)
    arrays = {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in case.activations.items()}
    if case.norm:
        arrays |= {f"{x}_weight": torch.randn(model.head_dim, device=device) for x in "qk"}
    angles = 6.3 * torch.rand(*case.token_shape, 1, model.rotary_dim // 2, device=device)
    wide = torch.cat([angles, angles], -1) if model.pairing == "half" else angles.repeat_interleave(2, -1)
    rest = dict(cos=angles.cos(), sin=angles.sin(), wide_cos=wide.cos().to(dtype), wide_sin=wide.sin().to(dtype))
    if case.cache_rows:
        rest |= {f"{x}_cache": torch.randn(case.cache_shape, dtype=dtype, device=device) for x in "kv"}
        rest["cache_index"] = torch.arange(case.batch, device=device) * 13 % case.cache_rows
    return arrays, rest


def _compiled(case: Case, spelling: Spelling, mutate: bool, device: str) -> dict[str, Trial]:
    function = torch.compile(spell(case, spelling, mutate), dynamic=False, fullgraph=True)
    arrays, rest = _inputs(case, device)
    infer = torch.no_grad()(function)
    trials = {FORWARD: lambda: functools.partial(infer, arrays | rest)}
    if case.inplace:
        # Autograd would copy. The gradient is the opposite rotation, which can work in place too.
        opposite = rest | {"sin": -rest["sin"], "wide_sin": -rest["wide_sin"]}
        trials[BACKWARD] = lambda: functools.partial(infer, arrays | opposite)
    elif case.seq > 1:
        leaves = {name: array.clone().requires_grad_() for name, array in arrays.items()}
        cotangents = [torch.randn_like(output) for output in function(leaves | rest)]
        trials[BACKWARD] = lambda: functools.partial(
            torch.autograd.grad, function(leaves | rest), list(leaves.values()), cotangents
        )
    return trials


def _liger(case: Case, device: str) -> dict[str, Trial]:
    from liger_kernel.ops.rope import rope_backward, rope_forward

    arrays, rest = _inputs(case, device)
    # It takes bhsd views of bshd storage, and overwrites them. The tables' width is the span's.
    views = [arrays[name].transpose(1, 2) for name in "qk"]
    tables = [rest[name][:, :, 0] for name in ("wide_cos", "wide_sin")]
    expected = spell(case, split, mutate=False)(arrays | rest)
    rope_forward(*views, *tables)
    for name, values in zip("qk", expected, strict=True):
        torch.testing.assert_close(arrays[name], values, rtol=0.05, atol=0.1)
    return {
        FORWARD: lambda: functools.partial(rope_forward, *views, *tables),
        BACKWARD: lambda: functools.partial(rope_backward, *views, *tables),
    }


def _contenders(case: Case, device: str, liger: bool) -> dict[str, Callable[[], dict[str, Trial]]]:
    spellings = SPELLINGS[case.model.pairing]
    choices = [(spelling, case.inplace) for spelling in spellings] + [(spellings[0], False)] * case.inplace
    contenders = {
        f"torch/{spelling.__name__}{'+set' * mutate}": functools.partial(_compiled, case, spelling, mutate, device)
        for spelling, mutate in choices
    }
    return contenders | ({"liger": functools.partial(_liger, case, device)} if liger else {})


@contextmanager
def _profile() -> Iterator[list[Kernel]]:
    kernels: list[Kernel] = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        yield kernels
    kernels += [
        Kernel(event.name, event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]


def _wait(device: str, call: Callable[[], object] = lambda: None) -> None:
    call()
    if device == "cuda":
        torch.cuda.synchronize()


def _time(trials: dict[tuple[str, str], Trial], device: str, rounds: int) -> Clock:
    bits = torch.arange(32, device=device)
    markers = [functools.partial(_wait, device, op) for op in (bits.bitwise_not_, lambda: bits.bitwise_xor_(bits))]
    for marker in markers:
        marker()
    clock = DeviceClock(_profile, *markers) if device == "cuda" else Clock()
    with clock.session():
        for _ in range(rounds):
            for key, trial in trials.items():
                for _ in range(RUN_LENGTH):
                    call = trial()
                    _wait(device)
                    clock.time(key, functools.partial(_wait, device, call))
    return clock


def main(case_json: str, device: str, rounds: str, *peers: str) -> None:
    fields = json.loads(case_json)
    case = Case(**fields | {"model": Model(**fields["model"])})
    times: dict[str, dict[str, Any]] = {FORWARD: {}, BACKWARD: {}}
    trials: dict[tuple[str, str], Trial] = {}
    for name, build in _contenders(case, device, "liger" in peers).items():
        try:
            built = build()
            for trial in [*built.values()] * WARM_UPS:
                _wait(device, trial())
            trials |= {(phase, name): trial for phase, trial in built.items()}
        except Exception as error:
            times[FORWARD][name] = {"error": describe(error)}
    with _profile() if device == "cuda" else Clock().session():  # the profiler is slow to start, once
        _wait(device, lambda: torch.ones(1, device=device))
    print("\nreply: {}", flush=True)

    sys.stdin.readline()
    try:
        clock = _time(trials, device, int(rounds))
    except AttributionError:
        clock = _time(trials, device, int(rounds))
    for (phase, name), samples in clock.samples.items():
        times[phase][name] = summarise(samples)
    print("\nreply:", json.dumps(times), flush=True)
    sys.stdin.read()  # leaving would free GPU memory during another worker's turn


if __name__ == "__main__":
    main(*sys.argv[1:])
