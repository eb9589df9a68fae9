"""Turn jobs into result rows."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .clocks import AttributionError, Sample, describe
from .jobs import Job
from .results import Row
from .shapes import FULL, TINY, Size
from .timing import Contest, compile_all, time_all

# Enough to keep every core compiling, and few enough that a run cut short loses little.
_JOBS_A_BATCH = 25


@dataclass(frozen=True)
class Options:
    smoke: bool = False
    only: str = ""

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
            yield from _measure_batch(wanted[start : start + _JOBS_A_BATCH], by_wall)


def _measure_batch(jobs: Sequence[Job], by_wall: bool) -> Iterator[Row]:
    planned = []
    for job in jobs:
        try:
            planned.append((job, job.programs()))
        except Exception as error:
            yield {"job": job.name, "about": job.about, "error": describe(error)}
    # Matmuls are tuned on the GPU, slowly. The layers without RoPE go first, and the rest reuse their choices.
    named = [(name, program) for _, programs in planned for (_, name), program in programs.items()]
    executables = compile_all(program for name, program in named if name == "neither")
    executables |= compile_all(program for name, program in named if name != "neither")
    contests = [Contest(list(programs.values()), job.rounds) for job, programs in planned]
    for (job, programs), outcomes in zip(planned, time_all(contests, executables, by_wall=by_wall), strict=True):
        times: dict[str, dict[str, Any]] = {}
        for (phase, name), program in programs.items():
            times.setdefault(phase, {})[name] = _timing(job, outcomes[program], executables[program])
        yield {"job": job.name, "about": job.about, "moved_bytes": dict(job.moved_bytes), "times": times}


def _timing(job: Job, samples: list[Sample] | Exception, executable: jax.stages.Compiled) -> dict[str, Any]:
    if isinstance(samples, Exception):
        return {"error": describe(samples)}
    try:
        return job.summary(samples) | {"temp_bytes": executable.memory_analysis().temp_size_in_bytes}
    except AttributionError as error:
        return {"error": describe(error)}
