"""`python -m jax_rope`: says what is loaded and checks it, or prints the attention step of a model's config."""

import argparse
import importlib.metadata
import platform
import sys

import jax
import numpy as np

import jax_rope
from jax_rope._api.describe import describe
from jax_rope._base.checks import Implementation
from jax_rope._native import PLATFORMS, availability

_TOLERANCE = 1e-5


def _rotation_error(device: jax.Device, implementation: Implementation) -> float:
    x = np.random.default_rng(0).uniform(-1, 1, (1, 3, 2, 128)).astype(np.float32)
    positions = np.array([0, 1, 131_071], np.int32)
    pairs = x[..., :64] + 1j * x[..., 64:].astype(np.float64)
    expected = pairs * np.exp(1j * positions[:, None, None] * np.float64(jax_rope.Rope(128).inv_freq()))
    found = jax_rope.apply_rope(jax.device_put(x, device), positions, implementation=implementation)
    return float(np.abs(np.asarray(found) - np.concatenate([expected.real, expected.imag], -1)).max())


def _check(device: jax.Device, implementation: Implementation) -> bool:
    label = f"{device.platform} ({device.device_kind}), {implementation}"
    try:
        error = _rotation_error(device, implementation)
    except Exception as failure:  # Whatever went wrong is the report, and the other checks should still run.
        print(f"{label}: FAILED: {failure}")
        return False
    print(f"{label}: {'ok' if error < _TOLERANCE else 'FAILED'}, largest error {error:.1e}")
    return error < _TOLERANCE


def _report() -> bool:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy"))
    print(f"jax_rope {jax_rope.__version__}, {versions}, Python {platform.python_version()}")
    for name in PLATFORMS:
        print(f"{name.upper()} kernels: {availability.status(name)}")
    passed = []
    gpus = availability.local_gpus()
    one_of_each_kind = {each.device_kind: each for each in (*jax.local_devices(backend="cpu"), *jax.local_devices())}
    for device in one_of_each_kind.values():
        has_kernels = device.platform == "cpu" or device in gpus
        passed += [not has_kernels or _check(device, "native"), _check(device, "xla")]
    if jax.default_backend() == "cpu":
        print("JAX sees no GPU. To use one, install 'jax[cuda13]', or 'jax[cuda12]' on a driver below 580.")
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jax_rope",
        description="Check the installed kernels or, given a config, print its Rope and attention step as code.",
    )
    parser.add_argument("config", nargs="?", help="a model's config.json or params.json, or its folder")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="KEY", help="a key for ignore=; give it once for each"
    )
    arguments = parser.parse_args()
    if arguments.config is None:
        return 0 if _report() else 1
    try:
        print(describe(arguments.config, arguments.ignore))
    except (OSError, TypeError, ValueError) as error:
        hint = ". On the command line, that is --ignore KEY" if "pass ignore=" in str(error) else ""
        print(f"error: {error}{hint}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
