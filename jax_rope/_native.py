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
_VERSIONS = {"rotate": (1, 2), "packed_positions": (1,), "grid_positions": (1,), "project": (1, 2)}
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
    versions = f"it was built for XLA FFI {built[0]}.{built[1]}, and this jaxlib has {running[0]}.{running[1]}"
    if built > running:
        raise ImportError(f"{versions}. Upgrade jax, or rebuild jax_rope against this jaxlib")
    try:
        for (target, version), handler in module.handlers.items():
            stages = {"execute": handler} | ({"initialize": module.initialize} if platform == "cuda" else {})
            for partitioned in (False, True):
                name = target_name(target, partitioned=partitioned, version=version)
                jax.ffi.register_ffi_target(name, stages, platform=_XLA_PLATFORMS[platform])
    except jax.errors.JaxRuntimeError as error:  # Only XLA knows the oldest version that it still takes.
        raise ImportError(f"{versions}, which refused it ({error}). Upgrade jax_rope") from error
    return module


# The CPU goes first: XLA checks its handlers at once, and a GPU's later, when a refusal takes down the backend.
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
    # JAX lowers a program without saying which GPU it is for, so the kernels must suit them all.
    reasons = (_why_not_on(_cuda, gpu) for gpu in local_gpus())
    return _why_not_this_driver(_cuda) or next(filter(None, reasons), None)


def local_gpus() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # There is no such backend, but a program may still be exported for one.
        return []


def _why_not_this_driver(module: ModuleType) -> str | None:
    driver = module.driver_version()
    if not 0 < driver // 1000 < module.runtime_version // 1000:
        return None
    rebuild = ", or in a clone of jax_rope run `tools/with_cuda12.sh pip install '.[cuda12]'`" * (driver >= 12_000)
    return (
        f"the kernels were built for CUDA {_dotted(module.runtime_version)} but the driver supports "
        f"{_dotted(driver)}; upgrade the driver{rebuild}"
    )


def _why_not_on(module: ModuleType, gpu: jax.Device) -> str | None:
    if not (error := module.load_error(gpu.local_hardware_id)):
        return None
    architecture = int(gpu.compute_capability.replace(".", ""))
    mend = f"reinstall jax_rope with {architecture} among CUDAARCHS" if architecture >= 80 else "they need 8.0 or newer"
    return (
        f"the kernels do not load on GPU {gpu.local_hardware_id}, {gpu.device_kind}, of compute capability "
        f"{gpu.compute_capability} ({error}); {mend}"
        + ", or else hide that GPU with CUDA_VISIBLE_DEVICES"
        * (len(local_gpus()) > 1)
    )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def why_no_projection(platforms: Sequence[str], accelerators: Sequence[jax.Device]) -> str | None:
    """Return the reason that the fused projection cannot run on these, or None if nothing is known against it."""
    if list(platforms) != ["cuda"]:
        return f"it runs on Hopper GPUs, and this program is for {', '.join(platforms)}"
    if others := {each.device_kind for each in accelerators if getattr(each, "compute_capability", None) != "9.0"}:
        return f"it runs on Hopper GPUs, of compute capability 9.0, and not on {', '.join(sorted(others))}"
    if isinstance(_cuda, ModuleType) and ("project", 2) not in _cuda.handlers:
        return "this build left it out; reinstall jax_rope with 90 among CUDAARCHS"
    return why_unusable("cuda")


def status(platform: str) -> str:
    if reason := why_unusable(platform):
        return f"unavailable, as {reason}"
    module = importlib.import_module(f"jax_rope._{platform}")
    return f"loaded ({module.variant() if platform == 'cpu' else 'CUDA ' + _dotted(module.runtime_version)})"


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
