"""Loads the compiled modules, registers their handlers with XLA, and says why one is missing."""

import functools
import importlib
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import jax

# Exported programs hold these names, so every version stays registered and keeps its meaning. Calls use the last.
_VERSIONS = {"rotate": (1, 2), "packed_positions": (1,), "grid_positions": (1,), "project": (1,)}
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
PLATFORMS = tuple(_XLA_PLATFORMS)


def target_name(target: str, *, partitioned: bool, version: int | None = None) -> str:
    return f"jax_rope_{target}{'_sharded' if partitioned else ''}_v{version or _VERSIONS[target][-1]}"


def _all_names(*, partitioned: bool) -> list[str]:
    return [
        target_name(target, partitioned=partitioned, version=version)
        for target, versions in _VERSIONS.items()
        if not partitioned or target != "project"  # XLA's batch partitioner cannot split a matmul.
        for version in versions
    ]


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Return the checks to disable so that `jax.export` accepts this library's kernels.

    The process that runs the exported program must import `jax_rope` first.

    Example:
        ```python
        exported = jax.export.export(jax.jit(apply_rope), disabled_checks=export_checks())(x)
        ```
    """
    names = _all_names(partitioned=False) + _all_names(partitioned=True)
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]


def _runtime_ffi_version() -> tuple[int, ...]:
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _load(platform: str) -> ModuleType:
    module = importlib.import_module(f"jax_rope._{platform}")
    built, running = tuple(module.ffi_version), _runtime_ffi_version()
    if built[0] != running[0] or built > running:  # Registering it would take down JAX's whole backend.
        raise ImportError(
            f"it was built for XLA FFI {built[0]}.{built[1]}, but this jaxlib has {running[0]}.{running[1]}. "
            "Upgrade jax and jax_rope, or rebuild jax_rope against this jaxlib"
        )
    for (target, version), handler in module.handlers.items():
        for partitioned in (False, True):
            name = target_name(target, partitioned=partitioned, version=version)
            jax.ffi.register_ffi_target(name, handler, platform=_XLA_PLATFORMS[platform])
    return module


try:
    _load("cpu")
except ModuleNotFoundError as error:
    raise ImportError(
        f"jax_rope was imported from {Path(__file__).parent}, which holds no compiled kernels. If that is a "
        "source checkout, it hides the installed package: start Python in another folder, or install the checkout "
        "with `pip install -e .`."
    ) from error
except ImportError as error:
    raise ImportError(f"jax_rope's CPU module did not load: {error}.") from error

_cuda: ModuleType | ImportError
try:
    _cuda = _load("cuda")
except ImportError as error:  # Kept for `why_unusable`: it matters only once a program is compiled for a GPU.
    _cuda = error

for _name in _all_names(partitioned=True):
    jax.ffi.register_ffi_target_as_batch_partitionable(_name)


@functools.cache
def why_unusable(platform: str | None) -> str | None:
    """Return the reason that the kernels cannot run on `platform`, or None if they can."""
    if platform == "cpu":
        return None
    if platform != "cuda":
        return "there are kernels for the CPU and CUDA only"
    if isinstance(_cuda, ModuleNotFoundError):
        return "this build has no CUDA module; reinstall jax_rope on Linux without JAX_ROPE_CPU_ONLY"
    if isinstance(_cuda, ImportError):
        return f"the CUDA module did not load: {_cuda}"
    return _cuda.why_unusable() or None


def why_no_projection(platforms: Sequence[str], accelerators: Sequence[jax.Device]) -> str | None:
    """Return the reason that the fused projection cannot run on these, or None if nothing is known against it."""
    if list(platforms) != ["cuda"]:
        return f"it runs on Hopper GPUs, and this program is for {', '.join(platforms)}"
    if others := {each.device_kind for each in accelerators if getattr(each, "compute_capability", None) != "9.0"}:
        return f"it runs on Hopper GPUs, of compute capability 9.0, and not on {', '.join(sorted(others))}"
    if isinstance(_cuda, ModuleType) and ("project", 1) not in _cuda.handlers:
        return "this build left it out; reinstall jax_rope with 90 among CUDAARCHS"
    return why_unusable("cuda")


def status(platform: str) -> str:
    if reason := why_unusable(platform):
        return f"unavailable, as {reason}"
    return f"loaded ({importlib.import_module(f'jax_rope._{platform}').variant()})"


def require(platform: str | None) -> None:
    if reason := why_unusable(platform):
        raise ValueError(f"implementation='native' is unavailable: {reason}. Pass implementation='xla' or None.")


@functools.cache
def usable_or_warn(platform: str | None) -> bool:
    """Whether the kernels can run. Where they should but cannot, warn once."""
    reason = why_unusable(platform)
    if reason and platform in PLATFORMS:
        warnings.warn(f"jax_rope is using jax.numpy on the GPU, which is slower: {reason}.", RuntimeWarning, 2)
    return reason is None
