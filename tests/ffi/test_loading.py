"""Kernels that cannot run here are named with a mend, and never reach a launch or take down JAX."""

import ctypes
import sys
import types

import jax
import pytest
from helpers import spec

from jax_rope import __main__ as command
from jax_rope import _cpu, _native, apply_rope
from jax_rope._native import availability

NO_CODE = "no kernel image is available for execution on the device"


def gpu(number, kind, compute_capability):
    return types.SimpleNamespace(local_hardware_id=number, device_kind=kind, compute_capability=compute_capability)


A100, A10, T4 = gpu(0, "A100", "8.0"), gpu(1, "A10", "8.6"), gpu(2, "T4", "7.5")


@pytest.fixture
def machine(monkeypatch):
    """Stands in for these GPUs and their driver, and a CUDA module that has code for the A10 alone."""

    def forget():
        availability.why_unusable.cache_clear()
        availability.usable_or_warn.cache_clear()
        jax.clear_caches()

    def install(*gpus, driver=13_000, runtime=13_000):
        module = types.ModuleType("_cuda")
        module.runtime_version, module.driver_version = runtime, lambda: driver
        module.load_error = lambda number: "" if number == A10.local_hardware_id else NO_CODE
        monkeypatch.setattr(_native, "cuda_module", module)
        monkeypatch.setattr(availability, "local_gpus", lambda: gpus)
        forget()

    yield install
    forget()


def calls_a_kernel(implementation=None):
    traced = jax.jit(lambda x: apply_rope(x, implementation=implementation)).trace(spec(1, 2, 3, 8))
    return "@jax_rope_rotate" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("gpus", "versions"),
    [([A10], {}), ([A10], {"runtime": 12_090}), ([A10], {"runtime": 12_090, "driver": 12_040}), ([], {"driver": 0})],
    ids=["the same CUDA", "a newer driver", "an older minor version", "no GPU, as in an export"],
)
def test_kernels_that_load_are_used(machine, gpus, versions):
    machine(*gpus, **versions)
    assert calls_a_kernel()


@pytest.mark.parametrize(
    ("gpus", "versions", "words"),
    [
        ([A100], {}, r"GPU 0, A100, .*no kernel image.* with 80 among CUDAARCHS\."),
        ([A10, A100], {}, "GPU 0, A100, .*CUDA_VISIBLE_DEVICES"),
        ([T4, A10], {}, "GPU 2, T4, .*8.0 or newer.*CUDA_VISIBLE_DEVICES"),
        ([A10], {"driver": 12_040}, r"CUDA 13.0 but the driver supports 12.4.*with_cuda12.sh pip install"),
        ([A10], {"driver": 11_080}, r"supports 11.8; upgrade the driver\."),
    ],
    ids=["no code", "no code for one of two", "too old a GPU", "a CUDA 12 driver", "a CUDA 11 driver"],
)
def test_others_get_a_warning_and_the_fallback(machine, gpus, versions, words):
    machine(*gpus, **versions)
    with pytest.warns(RuntimeWarning, match=words):
        assert not calls_a_kernel()
    with pytest.raises(ValueError, match=words):
        calls_a_kernel("native")


@pytest.mark.gpu
def test_the_probe_tells_this_gpu_from_one_that_is_not_there():
    assert _native.cuda_module.load_error(jax.devices()[0].local_hardware_id) == ""
    assert "invalid device" in _native.cuda_module.load_error(10**6)


@pytest.mark.gpu
def test_a_program_loads_every_kernel_before_it_launches_any():
    """Loading one later could hang beside a collective. Hopper's load on no other GPU."""
    jax.block_until_ready(apply_rope(jax.numpy.ones((1, 2, 3, 8)), implementation="native"))
    device, listed = jax.devices()[0], _native.cuda_module.kernel_count
    loaded = _native.cuda_module.count_preloaded(device.local_hardware_id)
    assert loaded == listed if device.compute_capability == "9.0" else loaded > listed / 2


# Asked for its FFI version, it leaves the answer at 0.0, which no supported XLA takes.
ANCIENT_HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)


@pytest.mark.parametrize(
    ("version", "words"), [((0, 0), "FFI 0.0.*refused.*Upgrade jax_rope"), ((99, 0), "FFI 99.0.*Upgrade jax,")]
)
def test_a_module_for_another_ffi_version_is_not_loaded(monkeypatch, version, words):
    module = types.SimpleNamespace(ffi_version=version, handlers={("old", 1): jax.ffi.pycapsule(ANCIENT_HANDLER)})
    monkeypatch.setitem(sys.modules, _cpu.__name__, module)
    with pytest.raises(ImportError, match=words):
        _native._load("cpu")


def test_the_command_checks_each_implementation(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jax_rope"])
    assert command.main() == 0
    assert capsys.readouterr().out.count(": ok") == (2 if jax.default_backend() == "cpu" else 4)


def test_the_command_names_the_recipe_for_an_old_driver(machine, monkeypatch, capsys):
    machine(driver=12_040)
    monkeypatch.setattr(sys, "argv", ["jax_rope"])
    command.main()
    assert "with_cuda12.sh pip install" in capsys.readouterr().out
