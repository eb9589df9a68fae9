"""The CUDA planner gives real models' shapes a tiled kernel. The general one is as right, and several times slower.

The planner is plain C++ that the CPU module holds too, so this needs no GPU. It plans for an H100.
"""

import dataclasses
import functools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from ffi_calls import Section
from helpers import spec

from jax_rope import RMSNorm, _cpu, apply_rope
from jax_rope._jax import ffi

sys.path.append(str(Path(__file__).parents[1]))  # last, so that an installed jax_rope is still the one tested

from benchmarks.jobs import case_job
from benchmarks.shapes import FULL, MODELS, Case
from benchmarks.suites import caches, core, steps

jax.ffi.register_ffi_target("jax_rope_gpu_plan", _cpu.gpu_plan)

KERNELS = ("general", "forward", "backward")


def hashable(value):
    return Section({name: hashable(inner) for name, inner in value.items()}) if isinstance(value, dict) else value


def plan(call):
    """Each buffer's shape is among the attributes, so a placeholder of its dtype stands in for it."""
    results = [spec(8, dtype="int32"), *(spec(64, dtype=like.dtype) for like in call.results)]
    aliases = {arg: 1 + result for arg, result in call.aliases.items()}
    planner = jax.ffi.ffi_call("jax_rope_gpu_plan", results, input_output_aliases=aliases)
    report, *_ = planner(*(np.zeros(64, dtype) for dtype in call.args), **hashable(call.attributes))
    return [KERNELS[number] for number in np.asarray(report) if number >= 0]


@pytest.fixture
def launches(monkeypatch):
    """Gives the kernel of each launch that a program would make, from a function that lowers it."""
    calls, emit = [], ffi._emit

    def record(call, **options):
        calls.append(dataclasses.replace(call, args=[arg.dtype for arg in call.args]))
        return emit(call, **options)

    def find(lower):
        calls.clear()
        with jax.default_device(jax.devices("cpu")[0]):
            lower()
            return [kernel for call in calls for kernel in plan(call)]

    monkeypatch.setattr(ffi, "_emit", record)
    return find


def assert_tiled(launches, job):
    """Without a norm, the backward pass is a rotation, and runs the forward kernel."""
    normed, joined = any("weight" in name for name in job.inputs), "text" in job.inputs
    programs = {phase: program for (phase, name), program in job.programs().items() if name == "ours"}
    assert list(programs) == ["forward", "backward"][: 1 + bool(job.differentiated)]
    for phase, program in programs.items():
        assert launches(program.lower) == [phase if normed else "forward"] * (1 + joined), phase


JOBS = {
    f"{suite.__name__.split('.')[-1]}/{job.name}": job for suite in (core, steps, caches) for job in suite.jobs(FULL)
}


@pytest.mark.parametrize("name", JOBS)
def test_a_benchmark_is_one_tiled_launch_for_each_input(launches, name):
    assert_tiled(launches, JOBS[name])


@pytest.mark.parametrize(
    "options",
    [
        dict(batch=1, seq=131_072, layout="bhsd"),
        dict(batch=4, seq=4096, norm=True),
        dict(batch=1, seq=1024, dtype="float32", layout="bhsd", norm=True),
        dict(batch=1, seq=1, dtype="float16"),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.parametrize("model", MODELS)
def test_so_is_every_named_model(launches, model, options):
    if MODELS[model].k_head_dim:  # Latent attention has no norm over q or k.
        options = options | {"norm": False}
    assert_tiled(launches, case_job(model, model, Case(MODELS[model], **options)))


@pytest.mark.parametrize(("width", "kernel"), [(128, "forward"), (126, "general")])
def test_an_odd_number_of_pairs_gets_the_general_kernel(launches, width, kernel):
    function = jax.jit(functools.partial(apply_rope, norm=RMSNorm(), implementation="native"))
    assert launches(lambda: function.lower(spec(4, 4096, 8, width))) == [kernel]
