"""The core jobs beside torch.compile, and beside Liger's Triton kernel where it applies."""

import dataclasses
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..clocks import describe
from ..jobs import Job
from ..results import Row
from ..runner import Options, measure
from ..shapes import Case
from ..targets import BOTH, FORWARD, Cost, Speedup
from ..timing import current_device
from . import core

_COMPILE_LIMIT_S = 120
_TURN_LIMIT_S = 20
# One core each, and a profiler that stays loaded between sessions.
_WORKER_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1", "TEARDOWN_CUPTI": "0"}


class _Worker:
    """A `torch_worker` process. It starts to compile at once."""

    def __init__(self, job: Job, liger: bool) -> None:
        device = "cpu" if current_device().platform == "cpu" else "cuda"
        arguments = [json.dumps(dataclasses.asdict(job.case)), device, str(job.rounds), *["liger"] * liger]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.torch_worker", *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | _WORKER_ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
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
        self._log.close()

    def _reply(self) -> dict[str, Any]:
        for line in self._process.stdout:
            if line.startswith("reply:"):
                return json.loads(line.removeprefix("reply:"))
        status = self._process.wait()
        self._log.seek(0)
        ending = "was killed, for time or memory" if status == -9 else f"ended with status {status}"
        raise RuntimeError(f"the PyTorch worker {ending}: {self._log.read()[-300:]}")


def _liger_applies(case: Case) -> bool:
    return case.inplace and case.model.pairing == "half" and case.model.span != "back"


def _why_not_liger() -> str | None:
    if current_device().platform == "cpu":
        return "Liger needs a GPU"
    return None if importlib.util.find_spec("liger_kernel") else "liger-kernel is not installed"


def _add_peers(row: Row, job: Job, worker: _Worker) -> Row:
    try:
        for phase, timings in worker.take_turn().items():
            if timings:
                row["times"][phase] |= timings
    except Exception as error:
        row["times"][FORWARD]["torch"] = {"error": describe(error)}
    phases = BOTH if job.differentiated else (FORWARD,)
    targets = [Speedup("torch", 1, (phase,)) for phase in phases]
    if _liger_applies(job.case):
        if reason := _why_not_liger():
            row["skipped"] = reason
        else:
            targets += [Cost("liger", 1.02, (phase,)) for phase in phases]
    return row | {"checks": [target.check(row["times"]) for target in targets]}


def run(options: Options) -> Iterator[Row]:
    if importlib.util.find_spec("torch") is None:
        yield {"job": "all", "skipped": "PyTorch is not installed"}
        return
    jobs = {
        job.name: dataclasses.replace(job, contenders={"ours": job.contenders["ours"]}, moved_bytes={}, targets=())
        for job in core.jobs(options.size)
        if options.wants(job.name)
    }
    # Our side goes first, while the GPU is still ours alone.
    rows = list(measure(jobs.values(), options))
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(_Worker(job, _liger_applies(job.case) and not _why_not_liger())))
            for name, job in jobs.items()
        }
        deadline = time.monotonic() + _COMPILE_LIMIT_S * math.ceil(len(jobs) / (os.cpu_count() or 1))
        for worker in workers.values():
            worker.wait_until_compiled(deadline)
        for row in rows:
            yield _add_peers(row, jobs[row["job"]], workers[row["job"]]) if "times" in row else row
