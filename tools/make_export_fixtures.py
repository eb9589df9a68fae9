"""Writes the `jax.export` artifacts in tests/exported/ and their results, which every later release must still give.

Run it under the oldest supported JAX. It needs no GPU. It writes only the files that are missing, since
replacing one would hide a break in the stored format.
"""

import argparse
import functools
import pathlib
import sys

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

    sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))
    from export_programs import PROGRAMS, VARIANTS, allowing_dtypes_of, path_of, results_path, shardings_for

    for program, args in PROGRAMS.items():
        function = jax.jit(functools.partial(program, "native"))
        with allowing_dtypes_of(program):
            if not results_path(program).exists():
                np.savez(results_path(program), *(np.float64(leaf) for leaf in jax.tree.leaves(function(*args))))
            for platform, device_count in VARIANTS:
                path = path_of(program, platform, device_count)
                if path.exists():
                    continue
                placed = jax.device_put(args, shardings_for(args, jax.devices("cpu")[:device_count]))
                export = jax.export.export(function, platforms=[platform], disabled_checks=jax_rope.export_checks())
                print(f"{path.name}: {path.write_bytes(export(*placed).serialize())} bytes")


if __name__ == "__main__":
    main()
