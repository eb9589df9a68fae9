"""The core jobs and the models' steps on the CPU, at 2048 tokens, by wall time."""

import ctypes
import platform
from collections.abc import Iterator
from dataclasses import replace

from ..jobs import Job, case_job
from ..results import Row
from ..runner import Options, measure
from ..shapes import Size
from . import core, steps

_TRAINING = ("half", "interleaved", "norm", "qkv-norm")
_DECODING = ("decode", "decode-cache")


def jobs(size: Size) -> Iterator[Job]:
    for dtype in ("bfloat16", "float16", "float32"):
        for job in core.jobs(replace(size, dtype=dtype)):
            name, about = f"{job.name}-{dtype}", f"{job.about}, {dtype}"
            if job.name in _TRAINING:
                case = replace(job.case, batch=1, seq=size.seq // 2)
                yield replace(case_job(name, about, case), rounds=4)
            elif job.name in _DECODING:
                yield replace(job, name=name, about=about, rounds=50)
    for name, step in steps.STEPS.items():
        if not step.tables:
            job = steps.step_job(name, step, 1, size.seq // 2, size.dtype)
            yield replace(job, about=f"{job.about}, {size.dtype}", rounds=3)


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. It would map them afresh for some calls, whose time is then mostly page faults."""
    trim_threshold, mmap_max = -1, -4
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def run(options: Options) -> Iterator[Row]:
    keep_freed_memory()
    return measure(jobs(options.size), options)
