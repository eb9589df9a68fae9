"""Writes the `jax.export` artifacts in tests/exported/ and their results, which every later release must still give.

Run it under the oldest supported JAX. It needs no GPU. It writes only the files that are missing, since
replacing one would hide a break in the stored format.
"""

import argparse
import functools
import pathlib
import sys
from collections.abc import Callable, Sequence

import jax
import numpy as np

import jax_rope

OLDEST_JAX = "0.10.2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if jax.__version__ != OLDEST_JAX:
        parser.error(f"needs JAX {OLDEST_JAX}, which may not read what JAX {jax.__version__} writes")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps local paths out of the files

    sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests" / "support"))
    import export_programs as programs

    def store_results(program: Callable[..., object], option: object, args: Sequence[object]) -> None:
        if not (path := programs.results_path(program)).exists():
            results = jax.jit(functools.partial(program, option))(*args)
            np.savez_compressed(path, *(np.float64(leaf) for leaf in jax.tree.leaves(results)))

    def store(
        program: Callable[..., object], option: object, args: Sequence[object], platform: str, path: pathlib.Path
    ) -> None:
        if not path.exists():
            function = jax.jit(functools.partial(program, option))
            export = jax.export.export(function, platforms=[platform], disabled_checks=jax_rope.export_checks())
            print(f"{path.name}: {path.write_bytes(export(*args).serialize())} bytes")

    for program, args in programs.PROGRAMS.items():
        with programs.allowing_dtypes_of(program):
            store_results(program, "native", args)
            for platform, device_count in programs.VARIANTS:
                placed = jax.device_put(args, programs.shardings_for(args, jax.devices("cpu")[:device_count]))
                store(program, "native", placed, platform, programs.path_of(program, platform, device_count))

    # No CPU runs the fused kernel, so its results are those of XLA's matmul, before any rounding to 16 bits.
    for program, args in programs.ALL_FUSED_PROGRAMS.items():
        store_results(program, False, jax.tree.map(lambda x: np.float32(x) if x.itemsize == 2 else x, args))
        store(program, True, args, "cuda", programs.fused_path_of(program, version=2))


if __name__ == "__main__":
    main()
