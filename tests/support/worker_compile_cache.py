"""Compiles and runs programs with a persistent cache, and reports which of them it held.

Usage: worker_compile_cache.py CACHE_DIRECTORY CASE:MODE...   (the mode "single" is one default device)
"""

import hashlib
import sys

import jax
from helpers import compile_for, kernel_calls
from sharding_cases import CASES, Sharded

directory, *jobs = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_compilation_cache_dir", directory)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

for job in jobs:
    name, mode = job.split(":")
    arguments = CASES[name].arguments()
    events.clear()
    if mode == "single":
        compiled = compile_for(CASES[name].forward_and_backward(), *arguments)
    else:
        sharded = Sharded.named(name, mode)
        compiled, arguments = sharded.compile(), jax.device_put(arguments, sharded.argument_shardings)
    assert kernel_calls(compiled)
    outcomes = {event.rpartition("/")[2] for event in events} & {"cache_hits", "cache_misses"}
    values = b"".join(x.tobytes() for x in jax.device_get(jax.tree.leaves(compiled(*arguments))))
    print("result", job, "+".join(sorted(outcomes)), hashlib.sha256(values).hexdigest())
