"""What the host pays: tracing and compiling a 32-layer training step, and one eager call."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..attention import Layer
from ..clocks import RUN_LENGTH, WARM_UPS, Clock, summarise
from ..jobs import case_job
from ..results import TRAINING, Row
from ..runner import Options
from ..shapes import LLAMA, Case

TRACE, COMPILE, CALL = "trace", "compile", "call"
_SMALL = replace(LLAMA, heads=8, kv_heads=2)
_RIVAL = "jnp/split"  # the spelling of fewest operations


def _mix(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """In attention's place, whose own compile time would hide the difference."""
    return q + jnp.repeat(k * v, q.shape[2] // k.shape[2], 2)


def _build(case: Case, depth: int) -> dict[str, dict[str, Any]]:
    times: dict[str, dict[str, Any]] = {TRACE: {}, COMPILE: {}}
    layer = Layer(case, case.model.heads * case.model.head_dim)
    # One layer first: imports and the tuning of matmuls happen once, and are nobody's cost.
    for layers, name in itertools.product((1, depth), ("ours", _RIVAL)):
        program = layer.stack("", "", layer.after_matmuls(), layers, _mix).programs()[TRAINING, name]
        jax.clear_caches()
        start = time.perf_counter()
        lowered = program.lower()
        traced = time.perf_counter()
        lowered.compile(program.options)
        times[COMPILE][name] = {"us": round((time.perf_counter() - traced) * 1e6)}
        times[TRACE][name] = {"us": round((traced - start) * 1e6)}
    return times


def _call(case: Case, rounds: int) -> dict[str, dict[str, Any]]:
    job = case_job("", "", case, few_spellings=True)
    inputs = {name: array.make() for name, array in job.inputs.items()}
    clock = Clock()
    for _ in range(WARM_UPS + rounds):
        for name, function in job.contenders.items():
            for _ in range(RUN_LENGTH):
                clock.time(name, lambda function=function: jax.block_until_ready(function(inputs)))
    return {CALL: {name: summarise(samples[WARM_UPS * RUN_LENGTH :]) for name, samples in clock.samples.items()}}


def run(options: Options) -> Iterator[Row]:
    depth, rounds = (2, 2) if options.smoke else (32, 40)
    builds = {"build": ("`apply_rope`", False), "build-qkv-norm": ("`apply_rope_qkv` with QK-norm", True)}
    for name, (call, fused) in builds.items():
        if options.wants(name):
            case = Case(_SMALL, 1, 128, norm=fused, packed=fused)
            yield {"job": name, "about": f"{depth} layers, {call}", "times": _build(case, depth)}
    if options.wants("eager"):
        yield {"job": "eager", "about": "one eager `apply_rope`, 16 tokens", "times": _call(Case(LLAMA, 1, 16), rounds)}
