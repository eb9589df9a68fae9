"""Run benchmark suites, print their tables and write their results."""

import argparse
import contextlib
import datetime
import importlib
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

# PyTorch shares the card in one suite, and the sweep needs most of it. JAX reads these when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")

import jax

from . import results, tables
from .clocks import describe
from .runner import Options, measure

# In running order. JAX never returns memory to the card, so the large suites come after the peers.
_FUSED_SUITES = ("projection", "variants", "busy", "training", "decode_step", "decode_sweep", "decode_loop")
_LARGE_SUITES = ("steps", "caches", "layers", *_FUSED_SUITES, "generate", "sweep")
GPU_SUITES = ("core", "compat", "peers", "fallback", *_LARGE_SUITES, "overhead", "accuracy")
CPU_SUITES = ("cpu", "fallback", "overhead", "accuracy")
SUITES = tuple(dict.fromkeys(GPU_SUITES + CPU_SUITES))

_PACKAGES = ("jax", "jaxlib", "jax_rope", "torch", "triton", "liger-kernel")


def _device_name(device: jax.Device) -> str:
    if device.platform != "cpu":
        return device.device_kind
    name = platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = found[1] if found else name
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} cores"


def _new_result(suite: str, device: jax.Device, options: Options) -> results.Result:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "suite": suite,
        "device": _device_name(device),
        "platform": device.platform,
        "date": datetime.date.today().isoformat(),
        "versions": versions,
        "smoke": options.smoke,
        "complete": False,
        "rows": [],
    }


def run_suite(suite: str, options: Options, folder: Path) -> results.Result:
    """Rows are saved as they come. With `only`, the file's other rows stay."""
    device = jax.devices("cpu")[0] if suite == "cpu" else jax.devices()[0]
    result = _new_result(suite, device, options)
    path = results.path_of(result, folder)
    earlier = results.load(path) if options.only and path.exists() else {"rows": [], "complete": True}
    rows = {row["job"]: row for row in earlier["rows"]}

    def save(complete: bool) -> None:
        rows.update((row["job"], row) for row in result["rows"])
        if result["rows"]:
            results.save(result | {"rows": list(rows.values()), "complete": complete}, folder)

    try:
        with jax.default_device(device):
            module = importlib.import_module(f"{__package__}.suites.{suite}")
            for row in module.run(options) if hasattr(module, "run") else measure(module.jobs(options.size), options):
                result["rows"].append(row)
                save(complete=False)
        result["complete"] = True
    except Exception as error:
        traceback.print_exc()
        result["rows"].append({"job": "the suite", "error": describe(error)})
    save(result["complete"] and earlier["complete"])
    return result


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: all that fit")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the jobs whose names match")
    parser.add_argument("--contenders", default="", metavar="REGEX", help="time those that match; needs --out to keep")
    parser.add_argument("--kernels", action="store_true", help="print the kernels that each contender ran on a GPU")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: benchmarks/results")
    parser.add_argument("--smoke", action="store_true", help="tiny shapes, to check that everything runs")
    arguments = parser.parse_args(argv)
    fitting = SUITES if arguments.smoke or jax.default_backend() != "cpu" else CPU_SUITES
    for suite in arguments.suites:
        if suite not in fitting:
            parser.error(f"no suite {suite!r} runs here: choose from {', '.join(fitting)}. Others need a GPU")
    for flag in ("only", "contenders"):
        try:
            re.compile(getattr(arguments, flag))
        except re.error as error:
            parser.error(f"--{flag} is not a regular expression: {error}")

    default = GPU_SUITES if jax.default_backend() != "cpu" and not arguments.smoke else fitting
    options = Options(arguments.smoke, arguments.only, arguments.contenders, arguments.kernels)
    folder = arguments.out or (Path(tempfile.mkdtemp()) if options.smoke or options.contenders else results.RESULTS)
    rows = []
    for suite in sorted(set(arguments.suites or default), key=SUITES.index):
        start = time.perf_counter()
        result = run_suite(suite, options, folder)
        if result["rows"]:
            print(f"## {suite} ({time.perf_counter() - start:.0f} s)\n\n{tables.render(result)}\n", flush=True)
        rows += result["rows"]
    if not rows:
        parser.error(f"no job matches --only {arguments.only!r} and --contenders {arguments.contenders!r}")
    failed = sum(bool(results.problems(row)) for row in rows)
    print(f"{failed} of {len(rows)} jobs had a failure; results are in {folder}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
