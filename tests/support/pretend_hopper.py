"""Lets a machine with no GPU see the programs that a Hopper GPU would get. They cannot be run."""

import contextlib
import dataclasses
import types
from unittest import mock

import jax

from jax_rope import _native
from jax_rope._jax.op import CompileTarget
from jax_rope._native import availability


@contextlib.contextmanager
def built_for_hopper():
    """Any build will do where nothing is launched."""
    module = types.SimpleNamespace(handlers={("project", 2): None})
    with (
        mock.patch.object(availability, "why_unusable", return_value=None),
        mock.patch.object(_native, "cuda_module", module),
    ):
        yield


@contextlib.contextmanager
def as_if_on_hopper():
    """Only the two looks at the devices are replaced, so every other obstacle to the fused kernel still counts."""
    real_target = CompileTarget.of

    def target(*args):
        return dataclasses.replace(real_target(*args), accelerators=jax.devices())

    jax.clear_caches()
    try:
        with (
            mock.patch.object(availability, "why_no_projection", return_value=None),
            mock.patch.object(CompileTarget, "of", target),
        ):
            yield
    finally:
        jax.clear_caches()
