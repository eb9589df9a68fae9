"""The core jobs and the models' steps on the CPU, at 2048 tokens, by wall time."""

from collections.abc import Iterator
from dataclasses import replace

from ..jobs import Job, case_job
from ..results import Row
from ..runner import Options, measure
from ..shapes import Size
from ..targets import FORWARD, Speedup
from . import core, steps

_SPEEDUPS = {"bfloat16": 4, "float16": 4, "float32": 2}
_TRAINING = ("half", "interleaved", "norm", "qkv-norm")
_DECODING = ("decode", "decode-cache")


def jobs(size: Size) -> Iterator[Job]:
    for dtype, speedup in _SPEEDUPS.items():
        for job in core.jobs(replace(size, dtype=dtype)):
            name, about = f"{job.name}-{dtype}", f"{job.about}, {dtype}"
            if job.name in _TRAINING:
                case = replace(job.case, batch=1, seq=size.seq // 2)
                yield replace(case_job(name, about, case, Speedup("jnp", speedup)), rounds=4)
            elif job.name in _DECODING:
                yield replace(job, name=name, about=about, targets=(Speedup("jnp", 1, (FORWARD,)),), rounds=50)
    for name, step in steps.STEPS.items():
        if not step.tables:
            job = steps.step_job(name, step, 1, size.seq // 2, size.dtype)
            yield replace(job, about=f"{job.about}, {size.dtype}", targets=(Speedup("jnp", 4),), rounds=3)


def run(options: Options) -> Iterator[Row]:
    return measure(jobs(options.size), options)
