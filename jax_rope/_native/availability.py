"""Says why the kernels cannot run on a platform or a device, and what would mend it."""

import functools
import importlib
import re
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import TypeAlias

import jax
from jax.sharding import AbstractDevice

from jax_rope import _native as native

Device: TypeAlias = jax.Device | AbstractDevice


@functools.cache
def why_unusable(platform: str | None) -> str | None:
    """Return the reason that the kernels cannot run on `platform`, or None if they can."""
    if platform == "cpu":
        return None
    if platform != "cuda":
        return "there are kernels for the CPU and CUDA only"
    if isinstance(module := native.cuda_module, ModuleNotFoundError):
        return "this build has no CUDA module; reinstall jax_rope on Linux without JAX_ROPE_CPU_ONLY"
    if isinstance(module, ImportError):
        return f"the CUDA module did not load: {module}"
    # JAX lowers a program without saying which GPU it is for, so the kernels must suit them all.
    reasons = (_why_not_on(module, gpu) for gpu in local_gpus())
    return _why_not_this_driver(module) or next(filter(None, reasons), None)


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
    hide = ", or else hide that GPU with CUDA_VISIBLE_DEVICES" if len(local_gpus()) > 1 else ""
    return (
        f"the kernels do not load on GPU {gpu.local_hardware_id}, {gpu.device_kind}, of compute capability "
        f"{gpu.compute_capability} ({error}); {mend}{hide}"
    )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _is_hopper(device: Device) -> bool:
    """A device that a mesh describes, for compiling ahead of time, has only a name."""
    if capability := getattr(device, "compute_capability", None):
        return str(capability) == "9.0"
    return bool(re.search(r"\b(H100|H800|H20|G?H200)\b", device.device_kind))


def why_no_projection(platforms: Sequence[str], accelerators: Sequence[Device]) -> str | None:
    """Return the reason that the fused projection cannot run on these, or None if nothing is known against it."""
    if list(platforms) != ["cuda"]:
        return f"it runs on Hopper GPUs, and this program is for {', '.join(platforms)}"
    if others := {each.device_kind for each in accelerators if not _is_hopper(each)}:
        return f"it runs on Hopper GPUs, of compute capability 9.0, and not on {', '.join(sorted(others))}"
    if isinstance(native.cuda_module, ModuleType) and ("project", 2) not in native.cuda_module.handlers:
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
    if reason and platform in native.PLATFORMS:
        warnings.warn(f"jax_rope is using jax.numpy on the GPU, which is slower: {reason}.", RuntimeWarning, 2)
    return reason is None
