"""Turn jobs into result rows."""

import itertools
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .clocks import AttributionError, Sample, describe, list_kernels
from .jobs import Job
from .results import Row
from .shapes import FULL, TINY, Size
from .timing import Contest, Executables, Program, compile_all, time_all

# Enough to keep every core compiling, and few enough that a run cut short loses little.
_JOBS_A_BATCH = 25
_Programs = dict[tuple[str, str], Program]  # by phase and contender


@dataclass(frozen=True)
class Options:
    smoke: bool = False
    only: str = ""
    contenders: str = ""
    kernels: bool = False

    @property
    def size(self) -> Size:
        return TINY if self.smoke else FULL

    def wants(self, job: str) -> bool:
        return re.search(self.only, job) is not None


def measure(jobs: Iterable[Job], options: Options) -> Iterator[Row]:
    """A row for each job that the options select. A failure is recorded in its row."""
    for by_wall, group in itertools.groupby(jobs, lambda job: job.by_wall):
        wanted = [job for job in group if options.wants(job.name)]
        for start in range(0, len(wanted), _JOBS_A_BATCH):
            yield from _measure_batch(wanted[start : start + _JOBS_A_BATCH], by_wall, options)


def _measure_batch(jobs: Sequence[Job], by_wall: bool, options: Options) -> Iterator[Row]:
    planned: list[tuple[Job, _Programs]] = []
    for job in jobs:
        try:
            programs = {key: each for key, each in job.programs().items() if re.search(options.contenders, key[1])}
            planned += [(job, programs)] if programs else []
        except Exception as error:
            yield {"job": job.name, "about": job.about, "error": describe(error)}
    executables = _compile(planned)
    contests = [Contest(list(programs.values()), job.rounds, job.around) for job, programs in planned]
    for (job, programs), outcomes in zip(planned, time_all(contests, executables, by_wall=by_wall), strict=True):
        times: dict[str, dict[str, Any]] = {}
        for (phase, name), program in programs.items():
            times.setdefault(phase, {})[name] = _timing(job, outcomes[program], executables[program])
        yield {"job": job.name, "about": job.about, "moved_bytes": dict(job.moved_bytes), "times": times}
    if options.kernels:
        _print_kernels(planned, executables)


def _compile(planned: Sequence[tuple[Job, _Programs]]) -> Executables:
    """XLA tunes each matmul on the GPU, slowly, and programs that compile together would each tune it again."""
    start = time.perf_counter()
    first = [each for job, programs in planned for (_, name), each in programs.items() if name in job.compiled_first]
    executables = compile_all(first)
    executables |= compile_all(each for _, programs in planned for each in programs.values() if each not in executables)
    print(f"compiled {len(executables)} programs in {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return executables


def _print_kernels(planned: Sequence[tuple[Job, _Programs]], executables: Executables) -> None:
    """From a profile of its own, since jobs that are timed by the wall clock have none."""
    contests = [Contest(list(programs.values()), rounds=1) for _, programs in planned]
    for (job, programs), outcomes in zip(planned, time_all(contests, executables), strict=True):
        print(f"{job.name}: launches x name, and µs a launch")
        for (phase, name), program in programs.items():
            samples = outcomes[program]
            found = describe(samples) if isinstance(samples, Exception) else list_kernels(samples[-1], job.repeats)
            print(f"  {name}, {phase}: {found}", flush=True)


def _timing(job: Job, samples: list[Sample] | Exception, executable: jax.stages.Compiled) -> dict[str, Any]:
    if isinstance(samples, Exception):
        return {"error": describe(samples)}
    try:
        timing = job.summary(samples)
    except AttributionError as error:
        return {"error": describe(error)}
    if job.repeats > 1:
        timing |= {key: round(timing[key] / job.repeats, 3) for key in ("us", "kernels") if key in timing}
    return timing | {"temp_bytes": executable.memory_analysis().temp_size_in_bytes}
