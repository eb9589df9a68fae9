"""What the host pays: tracing and compiling a 32-layer training step, and one eager call."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..clocks import RUN_LENGTH, WARM_UPS, Clock, describe, summarise
from ..jobs import case_job
from ..results import Row
from ..runner import Options
from ..shapes import LLAMA, Case
from ..targets import Cost
from . import layers

TRACE, COMPILE, CALL = "trace", "compile", "call"
_SMALL = replace(LLAMA, heads=8, kv_heads=2)
_RIVAL = "jnp/split"  # the spelling of fewest operations


def _mix(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """In attention's place, whose own compile time would hide the difference."""
    return q + jnp.repeat(k * v, q.shape[2] // k.shape[2], 2)


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), round((time.perf_counter() - start) * 1e6)


def _build(case: Case, depth: int) -> dict[str, dict[str, Any]]:
    times: dict[str, dict[str, Any]] = {TRACE: {}, COMPILE: {}}
    contenders = layers.contenders(case)
    # One layer first: imports and the tuning of matmuls happen once, and are nobody's cost.
    for name in ("ours", _RIVAL):
        layers.stack(case, contenders[name], 1, _mix)[layers.TRAINING].lower().compile(layers.LIBRARY_MATMULS)
    for name in ("ours", _RIVAL):
        traces = []
        for _ in range(3):
            jax.clear_caches()
            lowered, us = _timed(layers.stack(case, contenders[name], depth, _mix)[layers.TRAINING].lower)
            traces.append(us)
        times[TRACE][name] = {"us": statistics.median(traces)}
        times[COMPILE][name] = {"us": _timed(functools.partial(lowered.compile, layers.LIBRARY_MATMULS))[1]}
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
    small = Case(_SMALL, 1, 128)
    jobs = {
        "build": (f"{depth} layers, `apply_rope`", lambda: _build(small, depth)),
        "build-qkv-norm": (
            f"{depth} layers, `apply_rope_qkv` with QK-norm",
            lambda: _build(replace(small, packed=True, norm=True), depth),
        ),
        "eager": ("one eager `apply_rope`, 16 tokens", lambda: _call(Case(LLAMA, 1, 16), rounds)),
    }
    for name, (about, measure) in jobs.items():
        if not options.wants(name):
            continue
        row = {"job": name, "about": about}
        try:
            times = measure()
        except Exception as error:
            yield row | {"error": describe(error)}
        else:
            yield row | {"times": times, "checks": [Cost("jnp", 1, (phase,)).check(times) for phase in times]}
