"""Loads the compiled modules, and registers their handlers as XLA FFI targets."""

import importlib
import re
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
        if not partitioned or target != "project"  # XLA's batch partitioner cannot shard a matmul.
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


# The CPU goes first, to find a version mismatch early: XLA checks a GPU's handlers later, and then loses the backend.
try:
    _load("cpu")
except ModuleNotFoundError as error:
    raise ImportError(
        f"jax_rope was imported from {Path(__file__).parents[1]}, which holds no compiled kernels. If that is a "
        "source checkout, it hides the installed package: start Python in another folder, or install the checkout "
        "with `pip install -e .`."
    ) from error
except ImportError as error:
    raise ImportError(f"jax_rope's CPU module did not load: {error}.") from error

cuda_module: ModuleType | ImportError
try:
    cuda_module = _load("cuda")
except ImportError as error:  # Kept for `availability.py`: it matters only once a program is compiled for a GPU.
    cuda_module = error

for _name in _all_names(partitioned=True):
    jax.ffi.register_ffi_target_as_batch_partitionable(_name)
