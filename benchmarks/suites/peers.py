"""The core jobs beside torch.compile, and beside Liger's Triton kernel where it applies."""

import dataclasses
import importlib.util
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..clocks import describe
from ..jobs import Job
from ..results import FORWARD, Row
from ..runner import Options, measure
from ..timing import current_device
from . import core

_COMPILE_LIMIT_S = 120
_TURN_LIMIT_S = 20
# One core each, and a profiler that stays loaded between sessions.
_WORKER_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1", "TEARDOWN_CUPTI": "0"}


class _Worker:
    """A `torch_worker` process. It starts to compile at once."""

    def __init__(self, job: Job) -> None:
        device = "cpu" if current_device().platform == "cpu" else "cuda"
        has_liger = device == "cuda" and importlib.util.find_spec("liger_kernel") is not None
        liger = has_liger and job.case.inplace and job.case.model.pairing == "half"
        arguments = [json.dumps(dataclasses.asdict(job.case)), device, str(job.rounds), *["liger"] * liger]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.torch_worker", *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | _WORKER_ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._reader = ThreadPoolExecutor(1)
        self._compiled = self._reader.submit(self._reply)

    def wait_until_compiled(self, deadline: float) -> None:
        """A worker that is late is stopped, or it would use the GPU during another's turn."""
        try:
            self._compiled.exception(max(0.0, deadline - time.monotonic()))
        except TimeoutError:
            self._process.kill()

    def take_turn(self) -> dict[str, Any]:
        self._compiled.result()
        print(file=self._process.stdin, flush=True)
        try:
            return self._reader.submit(self._reply).result(_TURN_LIMIT_S)
        except TimeoutError:
            self._process.kill()
            raise

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._reader.shutdown(wait=False)

    def _reply(self) -> dict[str, Any]:
        for line in self._process.stdout:
            if line.startswith("reply:"):
                return json.loads(line.removeprefix("reply:"))
        raise RuntimeError(f"the PyTorch worker ended with status {self._process.wait()}; -9 is for time or memory")


def _add_peers(row: Row, worker: _Worker) -> Row:
    try:
        for phase, timings in worker.take_turn().items():
            if timings:
                row["times"][phase] |= timings
    except Exception as error:
        row["times"][FORWARD]["torch"] = {"error": describe(error)}
    return row


def run(options: Options) -> Iterator[Row]:
    if importlib.util.find_spec("torch") is None:
        yield {"job": "all", "skipped": "PyTorch is not installed"}
        return
    jobs = {
        job.name: dataclasses.replace(job, contenders={"ours": job.contenders["ours"]}, moved_bytes={})
        for job in core.jobs(options.size)
        if options.wants(job.name)
    }
    # Our side goes first, while the GPU is still ours alone.
    rows = list(measure(jobs.values(), options))
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(_Worker(job))) for name, job in jobs.items()}
        deadline = time.monotonic() + _COMPILE_LIMIT_S * math.ceil(len(jobs) / (os.cpu_count() or 1))
        for worker in workers.values():
            worker.wait_until_compiled(deadline)
        for row in rows:
            yield _add_peers(row, workers[row["job"]]) if "times" in row else row
