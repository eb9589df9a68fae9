"""Turn jobs into result rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .clocks import AttributionError, Sample, complete, describe, kernel_times, summarise
from .jobs import Job
from .results import Row
from .shapes import FULL, TINY, Size
from .targets import Limit
from .timing import Contest, Executables, Outcomes, Program, compile_all, time_all

# Enough to keep every core compiling, and few enough that a run cut short loses little.
_JOBS_A_BATCH = 25


@dataclass(frozen=True)
class Options:
    smoke: bool = False
    only: str = ""
    tuning: bool = False  # no jax.numpy spelling is timed, and every kernel of ours is named

    @property
    def size(self) -> Size:
        return TINY if self.smoke else FULL

    def wants(self, job: str) -> bool:
        return re.search(self.only, job) is not None


def measure(jobs: Iterable[Job], options: Options, *, by_wall: bool = False) -> Iterator[Row]:
    """A row for each job that the options select. A failure is recorded in its row."""
    wanted = [_without_jnp(job) if options.tuning else job for job in jobs if options.wants(job.name)]
    for start in range(0, len(wanted), _JOBS_A_BATCH):
        yield from _measure_batch(wanted[start : start + _JOBS_A_BATCH], options, by_wall)


def _without_jnp(job: Job) -> Job:
    contenders = {name: function for name, function in job.contenders.items() if not name.startswith("jnp/")}
    targets = tuple(target for target in job.targets if isinstance(target, Limit) or target.rival != "jnp")
    return replace(job, contenders=contenders, targets=targets)


def _measure_batch(jobs: Sequence[Job], options: Options, by_wall: bool) -> Iterator[Row]:
    planned = []
    for job in jobs:
        try:
            planned.append((job, job.programs()))
        except Exception as error:
            yield {"job": job.name, "about": job.about, "error": describe(error)}
    executables = compile_all(program for _, programs in planned for program in programs.values())
    contests = [Contest(list(programs.values()), job.rounds) for job, programs in planned]
    for (job, programs), outcomes in zip(planned, time_all(contests, executables, by_wall=by_wall), strict=True):
        times = tabulate(programs, outcomes, executables, name_lone_kernels=options.tuning)
        row = {"job": job.name, "about": job.about, "moved_bytes": dict(job.moved_bytes), "times": times}
        yield row | {"checks": [target.check(times) for target in job.targets]}


def tabulate(
    programs: dict[tuple[str, str], Program],
    outcomes: Outcomes,
    executables: Executables,
    summary: Callable[[list[Sample]], dict[str, Any]] = summarise,
    *,
    name_lone_kernels: bool = False,
) -> dict[str, dict[str, dict[str, Any]]]:
    """Timings by phase and contender."""
    times: dict[str, dict[str, dict[str, Any]]] = {}
    for (phase, name), program in programs.items():
        samples = outcomes[program]
        if isinstance(samples, Exception):
            timing = {"error": describe(samples)}
        else:
            try:
                timing = summary(samples)
                timing["temp_bytes"] = executables[program].memory_analysis().temp_size_in_bytes
                if name == "ours" and timing.get("kernels", 0) > (0 if name_lone_kernels else 1):
                    timing.setdefault("kernel_us", kernel_times(complete(samples)))
            except AttributionError as error:
                timing = {"error": describe(error)}
        times.setdefault(phase, {})[name] = timing
    return times
