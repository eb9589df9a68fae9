"""How an H100 would run a program. The readers and planners are plain C++ that the CPU module holds too."""

import dataclasses
import itertools
import json
import re
from unittest import mock

import jax
import numpy as np
import pytest
from ffi_calls import Section
from helpers import spec

from jax_rope import _cpu
from jax_rope._jax import ffi

for (name, version), handler in _cpu.gpu_plans.items():
    # The CPU has no projection of its own, so there the planner can take the real name, and stored programs reach it.
    jax.ffi.register_ffi_target(f"jax_rope_{name}_v{version}" + "_plan" * (name != "project"), handler)


def plan_from(run):
    """A planner answers by failing, with a list of its launches."""
    try:
        # A mesh that the caller set would outrank the default device.
        with jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
            jax.block_until_ready(run())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if found := re.search(r"the plan is (\[.*\])", str(error)):
            return json.loads(found[1])
        raise
    raise AssertionError("No planner ran.")


def _hashable(value):
    return Section({name: _hashable(inner) for name, inner in value.items()}) if isinstance(value, dict) else value


def _plan(call):
    """Each buffer's shape is among the attributes, so a placeholder of its dtype stands in for it."""
    target = "jax_rope_project_v2" if call.target == "project" else "jax_rope_rotate_v2_plan"
    results = [spec(64, dtype=like.dtype) for like in call.results]
    planner = jax.ffi.ffi_call(target, results, input_output_aliases=dict(call.aliases))
    return plan_from(lambda: planner(*(np.zeros(64, dtype) for dtype in call.args), **_hashable(call.attributes)))


def launches(lower):
    """The launches that a program would make, from a function that lowers it."""
    calls, emit = [], ffi.emit

    def record(call):
        calls.append(dataclasses.replace(call, args=[arg.dtype for arg in call.args]))
        return emit(call)

    with mock.patch.object(ffi, "emit", record), jax.default_device(jax.devices("cpu")[0]):
        lower()
    return [launch for call in calls for launch in _plan(call)]


def launches_of_check(runner, check, platform="cpu"):
    """Those of the program of a check, which is stopped where it calls the function named `runner`."""

    class Stopped(Exception):
        pass

    def stop(*args, **_):
        program, *args = itertools.dropwhile(lambda arg: not callable(arg), args)
        jax.clear_caches()
        raise Stopped(launches(lambda: jax.jit(program).trace(*args).lower(lowering_platforms=(platform,))))

    with mock.patch(runner, stop), pytest.raises(Stopped) as stopped:
        check()
    return stopped.value.args[0]
