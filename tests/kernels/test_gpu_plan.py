"""The CUDA planner gives real models' shapes a tiled kernel. The general one is as right, and several times slower."""

import functools
import sys

import jax
import numpy as np
import pytest
from checks import Norm, check_cache, check_qkv, check_rope
from gpu_plans import launches, launches_of_check
from helpers import spec
from kernel_cases import CACHE, NORM, ROPE, STEPS, sized
from paths import ROOT

from jax_rope import RMSNorm, _cpu, apply_rope
from jax_rope.compat import apex

sys.path.append(str(ROOT))  # last, so that an installed jax_rope is still the one tested

from benchmarks.jobs import case_job
from benchmarks.shapes import FULL, MODELS, Case
from benchmarks.suites import caches, core, steps

KERNELS = ("general", "forward", "backward")


def kernels(lower):
    return [KERNELS[launch["kernel"]] for launch in launches(lower)]


def assert_tiled(job):
    """Without a norm, the backward pass is a rotation, and runs the forward kernel."""
    normed, joined = any("weight" in name for name in job.inputs), "text" in job.inputs
    programs = {phase: program for (phase, name), program in job.programs().items() if name == "ours"}
    assert list(programs) == ["forward", "backward"][: 1 + bool(job.differentiated)]
    for phase, program in programs.items():
        assert kernels(program.lower) == [phase if normed else "forward"] * (1 + joined), phase


JOBS = {
    f"{suite.__name__.split('.')[-1]}/{job.name}": job for suite in (core, steps, caches) for job in suite.jobs(FULL)
}


@pytest.mark.parametrize("name", JOBS)
def test_a_benchmark_is_one_tiled_launch_for_each_input(name):
    assert_tiled(JOBS[name])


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
def test_so_is_every_named_model(model, options):
    if MODELS[model].k_head_dim:  # Latent attention has no norm over q or k.
        options = options | {"norm": False}
    assert_tiled(case_job(model, model, Case(MODELS[model], **options)))


@pytest.mark.parametrize(("width", "kernel"), [(128, "forward"), (126, "general")])
def test_an_odd_number_of_pairs_gets_the_general_kernel(width, kernel):
    function = jax.jit(functools.partial(apply_rope, norm=RMSNorm(), implementation="native"))
    assert kernels(lambda: function.lower(spec(4, 4096, 8, width))) == [kernel]


@pytest.mark.parametrize(
    ("name", "in_turn", "blocks_per_multiprocessor"),
    [("olmo-2", 0, 1), ("wan", 3, 2), ("qwen3.5", 4, 2), ("gemma-4", 0, 2), ("cohere", 0, 2)],
)
def test_a_backward_pass_keeps_warps_busy(name, in_turn, blocks_per_multiprocessor):
    [launch] = launches(JOBS[f"steps/{name}"].programs()["backward", "ours"].lower)
    assert (launch["separate_jobs"], round(launch["blocks"] / 132)) == (in_turn, blocks_per_multiprocessor)


def test_the_kernels_tests_reach_each_listed_build_at_its_narrowest_and_widest_vector():
    checks = [
        *((check_rope, case) for case in ROPE.values()),
        *((check_rope, {"norm": Norm(), **case}) for case in NORM.values()),
        *((check_cache, case) for case in CACHE.values()),
        *((check_qkv, sized(case, (1, 3))) for case in STEPS.values()),
    ]
    found = launches(lambda: jax.jit(apex.fused_apply_rotary_pos_emb).lower(spec(5, 2, 3, 64), np.zeros((5, 1, 1, 64))))
    for check, case in checks:
        if case.get("s", 1) < 100:
            found += launches_of_check("checks.run", functools.partial(check, "native", **case))
    reached = {(KERNELS[each["kernel"]], each["features"], each["vector_bytes"]) for each in found}
    for kernel, builds in ("forward", _cpu.forward_builds), ("backward", _cpu.backward_builds):
        listed = {(kernel, features, width) for features, narrowest in builds for width in (narrowest, 16)}
        assert listed - reached == set()
