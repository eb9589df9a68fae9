"""A stack of attention layers: what RoPE adds between the projection and attention, in place of being alone.

A custom call is a fusion barrier, so a kernel that wins alone can lose here.
"""

import functools
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax

from .. import baselines
from ..clocks import WALL, Sample, busy_us, complete, kernel_times, summarise
from ..inputs import Input, Noise, rope_inputs
from ..jobs import ours
from ..results import Row
from ..runner import Options, tabulate
from ..shapes import LLAMA, Case
from ..targets import Cost
from ..timing import Arrays, Contest, Function, Program, compile_all, current_device, time_all

LAYERS = 4
INFERENCE, TRAINING = "inference", "training"
# With every matmul in cuBLAS, none hides part of a rotation, and kernel names tell the two apart.
LIBRARY_MATMULS = {"xla_gpu_enable_triton_gemm": False}
_MATMULS_AND_ATTENTION = ("cudnn", "cublas", "cutlass", "gemm", "nvjet", "xmma")
_SPELLINGS = ("jnp/split", "jnp/rotate_half")
_TARGETS = (Cost("neither", 1.05, (INFERENCE,)), Cost("neither", 1.15, (TRAINING,)))


def _projections(case: Case) -> dict[str, int]:
    """Heads by name."""
    heads, kv_heads = case.model.heads, case.model.kv_heads
    return {"qkv": heads + 2 * kv_heads} if case.packed else {"q": heads, "k": kv_heads, "v": kv_heads}


def parameters(case: Case, layers: int) -> dict[str, Input]:
    """The input and the weights: all that training differentiates."""
    head_dim = case.model.head_dim
    width = case.model.heads * head_dim
    arrays: dict[str, Input] = {"x": Noise((case.batch, case.seq, width), case.dtype, 0)}
    for layer in range(layers):
        for name, heads in (_projections(case) | {"out": case.model.heads}).items():
            arrays[f"{layer}/{name}"] = Noise((width, heads * head_dim), case.dtype, len(arrays), width**-0.5)
        for name in ("q_weight", "k_weight") if case.norm else ():
            arrays[f"{layer}/{name}"] = Noise((head_dim,), "float32", len(arrays))
    return arrays


def _neither(case: Case, inputs: Arrays) -> tuple[jax.Array, ...]:
    return tuple(baselines.split_qkv(case.model, inputs["qkv"])) if case.packed else (inputs["q"], inputs["k"])


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    implementation = "xla" if current_device().platform == "cpu" else "cudnn"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)


def infer(case: Case, layers: int, rotate: Function, attend: Any, inputs: Arrays) -> tuple[jax.Array, ...]:
    x = inputs["x"]
    for layer in range(layers):
        weights = {name.partition("/")[2]: inputs[name] for name in inputs if name.startswith(f"{layer}/")}
        projected = {name: x @ weights[name] for name in _projections(case)}
        if case.packed:
            q, k, v = rotate({**inputs, **weights, **projected})
        else:
            heads = {name: y.reshape(*x.shape[:2], -1, case.model.head_dim) for name, y in projected.items()}
            q, k, v = *rotate({**inputs, **weights, **heads}), heads["v"]
        x = attend(q, k, v).reshape(x.shape) @ weights["out"]
    return (x,)


def _train(forward: Function, names: tuple[str, ...], inputs: Arrays) -> tuple[jax.Array, ...]:
    outputs, pullback = jax.vjp(lambda trained: forward({**inputs, **trained}), {x: inputs[x] for x in names})
    return *outputs, *pullback((inputs["cotangent"],))[0].values()


def stack(case: Case, rotate: Function, layers: int = LAYERS, attend: Any = attention) -> dict[str, Program]:
    """An inference step and a training step."""
    trained = parameters(case, layers)
    arrays = trained | rope_inputs(case.model, case.token_shape, case.dtype)
    inputs = (*arrays.items(), ("cotangent", replace(trained["x"], seed=100)))
    forward = functools.partial(infer, case, layers, rotate, attend)
    training = functools.partial(_train, forward, tuple(trained))
    return {INFERENCE: Program(forward, inputs), TRAINING: Program(training, inputs)}


def contenders(case: Case) -> dict[str, Function]:
    spellings = baselines.spellings(case)
    return {"ours": functools.partial(ours, case)} | {name: spellings[name] for name in _SPELLINGS}


def _is_matmul_or_attention(name: str) -> bool:
    return "jax_rope" not in name and any(word in name.lower() for word in _MATMULS_AND_ATTENTION)


def per_layer(samples: list[Sample]) -> dict[str, Any]:
    """Microseconds a layer: `us` while no matmul or attention kernel runs, and `step_us` in all."""
    samples = complete(samples)
    shared = [[kernel for kernel in sample if _is_matmul_or_attention(kernel.name)] for sample in samples]
    outside = statistics.median(busy_us(all_) - busy_us(some) for all_, some in zip(samples, shared, strict=True))
    timing = {"us": round(outside / LAYERS, 2), "step_us": round(summarise(samples)["us"] / LAYERS, 1)}
    if samples[0][0].name != WALL:
        timing |= {"kernel_us": {}, "left_out_us": {}}
        for name, us in kernel_times(samples).items():
            timing["left_out_us" if _is_matmul_or_attention(name) else "kernel_us"][name] = round(us / LAYERS, 1)
    return timing


def run(options: Options) -> Iterator[Row]:
    size = options.size
    model = replace(LLAMA, heads=4, kv_heads=2) if options.smoke else LLAMA
    plain = {packed: Case(model, size.batch, size.seq, size.dtype, packed=packed) for packed in (True, False)}
    neither = {packed: stack(case, functools.partial(_neither, case)) for packed, case in plain.items()}
    jobs = {}
    for packed, norm in itertools.product((True, False), repeat=2):
        name = ("packed" if packed else "separate") + "-norm" * norm
        case = replace(plain[packed], norm=norm)
        stacks = {"neither": neither[packed]} | {key: stack(case, f) for key, f in contenders(case).items()}
        if options.wants(name):
            jobs[name] = case, {(phase, key): step for key in stacks for phase, step in stacks[key].items()}

    # Matmuls are tuned on the GPU, slowly. The plain stacks go first, and the rest reuse their choices.
    steps = [(key, step) for _, programs in jobs.values() for (_, key), step in programs.items()]
    executables = compile_all((step for key, step in steps if key == "neither"), LIBRARY_MATMULS)
    executables |= compile_all((step for key, step in steps if key != "neither"), LIBRARY_MATMULS)
    contests = [Contest(list(programs.values()), rounds=3) for _, programs in jobs.values()]
    for (name, (case, programs)), outcomes in zip(jobs.items(), time_all(contests, executables), strict=True):
        times = tabulate(programs, outcomes, executables, per_layer)
        about = "one packed projection" if case.packed else "three projections"
        checks = [target.check(times) for target in _TARGETS if case.packed and case.norm]
        about += ", QK-norm and RoPE" if case.norm else ", RoPE"
        yield {"job": name, "about": about, "times": times, "checks": checks}
